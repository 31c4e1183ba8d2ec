"""Prefix-aware routing: a request goes to the replica that has seen its longest prefix, if that replica has room."""

import zlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

SHORTEST_PREFIX_BYTES = 128
REMEMBERED_PREFIXES = 100_000

# A replica is too busy if it has more than IMBALANCE_REQUESTS + IMBALANCE_FACTOR * (the least busy replica's requests).
IMBALANCE_REQUESTS = 4
IMBALANCE_FACTOR = 1.5

# The size of a msgpack header, by its first byte. Short strings and arrays have a header of one byte.
HEADER_BYTES = {
    0xD9: 2,  # str 8
    0xDA: 3,  # str 16
    0xDB: 5,  # str 32
    0xDC: 3,  # array 16
    0xDD: 5,  # array 32
}

Replica = TypeVar("Replica", bound=Hashable)


def hash_prefixes(key: str, prompt: bytes) -> list[int]:
    """Hashes of the first 128, 256, 512, ... bytes of a prompt in msgpack, seeded with the API key's name.

    msgpack's header is skipped, as it holds the whole prompt's length. A collision does no harm: it only sends a
    request to a replica that has nothing cached for it.
    """
    body = prompt[HEADER_BYTES.get(prompt[0], 1) :]
    key_hash = zlib.crc32(key.encode())
    hashes = []
    length = SHORTEST_PREFIX_BYTES
    while length <= len(body):
        hashes.append(zlib.crc32(body[:length], key_hash))
        length *= 2
    return hashes


class Affinity(Generic[Replica]):
    """Remembers which replica each recent prefix was last sent to."""

    def __init__(self) -> None:
        self._replica_of: OrderedDict[int, Replica] = OrderedDict()  # The least recently used hash is first.

    def choose(self, prefix_hashes: list[int], queue_lengths: Mapping[Replica, int]) -> Replica | None:
        """The replica with the longest prefix, among the replicas that are alive and not too busy."""
        max_queue_length = IMBALANCE_REQUESTS + IMBALANCE_FACTOR * min(queue_lengths.values())
        for prefix_hash in reversed(prefix_hashes):
            replica = self._replica_of.get(prefix_hash)
            if replica is not None and replica in queue_lengths and queue_lengths[replica] <= max_queue_length:
                return replica
        return None

    def remember(self, prefix_hashes: list[int], replica: Replica) -> None:
        for prefix_hash in prefix_hashes:
            self._replica_of[prefix_hash] = replica
            self._replica_of.move_to_end(prefix_hash)
        while len(self._replica_of) > REMEMBERED_PREFIXES:
            self._replica_of.popitem(last=False)
