"""Ray Serve's side of prefix routing."""

import random
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from chairlift.engine.requests.affinity import Affinity


class PrefixRouter(RequestRouter):
    """Within a rank of candidates, Ray takes the one with the shortest queue."""

    def initialize_state(self, **_: Any) -> None:
        self._affinity = Affinity[ReplicaID]()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        loads = {each.replica_id: self.replica_queue_len_cache.get(each.replica_id) or 0 for each in candidate_replicas}
        preferred = None
        if pending_request:
            pending_request.routing_context.should_backoff = True  # If every replica is full.
            preferred = self._affinity.choose(pending_request.args[0], loads)
        shuffled = random.sample(candidate_replicas, len(candidate_replicas))
        return [[each for each in shuffled if each.replica_id == preferred], shuffled]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._affinity.remember(pending_request.args[0], replica_id)
