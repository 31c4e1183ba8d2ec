"""Which replica a request should go to: the one that has seen most of its prefix, unless that one is much busier."""

import zlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

FIRST_MARK_BYTES = 128
REMEMBERED_MARKS = 100_000
SPARE_REQUESTS, SPARE_FACTOR = 4, 1.5  # Much busier is more than this many plus this many times the least busy.
Replica = TypeVar("Replica", bound=Hashable)


def prefix_marks(key: str, prompt: bytes) -> list[int]:
    """Checksums of the first 128, 256, ... bytes of a prompt in msgpack, past the header that holds its length.

    A collision only sends a request to a replica that has nothing for it.
    """
    body = prompt[{0xD9: 2, 0xDA: 3, 0xDB: 5, 0xDC: 3, 0xDD: 5}.get(prompt[0], 1) :]
    lengths = [FIRST_MARK_BYTES << doublings for doublings in range((len(body) // FIRST_MARK_BYTES).bit_length())]
    return [zlib.crc32(body[:length], zlib.crc32(key.encode())) for length in lengths]


class Affinity(Generic[Replica]):
    def __init__(self) -> None:
        self._last_seen_at: OrderedDict[int, Replica] = OrderedDict()

    def choose(self, marks: list[int], loads: Mapping[Replica, int]) -> Replica | None:
        bearable = SPARE_REQUESTS + SPARE_FACTOR * min(loads.values())
        known = (self._last_seen_at[mark] for mark in reversed(marks) if mark in self._last_seen_at)
        return next((replica for replica in known if replica in loads and loads[replica] <= bearable), None)

    def remember(self, marks: list[int], replica: Replica) -> None:
        for mark in marks:
            self._last_seen_at[mark] = replica
            self._last_seen_at.move_to_end(mark)
        while len(self._last_seen_at) > REMEMBERED_MARKS:
            self._last_seen_at.popitem(last=False)
