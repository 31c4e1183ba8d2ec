"""Prefix-aware routing, as a Ray Serve request router. The choice itself is in `engine/requests/affinity.py`."""

import random
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from chairlift.engine.requests.affinity import Affinity


class PrefixRouter(RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._affinity = Affinity[ReplicaID]()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Groups of replicas, the best group first. Within a group, Ray takes the one with the shortest queue."""
        preferred = []
        if pending_request:
            pending_request.routing_context.should_backoff = True  # Pause between attempts if every replica is full.
            queue_lengths = {
                replica.replica_id: self.replica_queue_len_cache.get(replica.replica_id) or 0
                for replica in candidate_replicas
            }
            prefix_hashes = pending_request.args[0]  # The first argument of every call to a `Replica`.
            chosen = self._affinity.choose(prefix_hashes, queue_lengths)
            preferred = [replica for replica in candidate_replicas if replica.replica_id == chosen]
        shuffled = random.sample(candidate_replicas, len(candidate_replicas))
        return [preferred, shuffled]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        prefix_hashes = pending_request.args[0]
        self._affinity.remember(prefix_hashes, replica_id)
