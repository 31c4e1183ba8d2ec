"""Decides when a request is blamed for crashing an actor, which is one of the engine's processes."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from chairlift.engine.requests.entry import Entry

LONE_CRASHES_TO_BLAME = 2  # A lone crash is one at which the actor was working on only one request.


@dataclass(slots=True)
class Suspicion:
    progress: Hashable  # How far the request had got at these crashes.
    crashes: int = 0
    lone_crashes: int = 0


class Suspects:
    """The requests that an actor was working on when it crashed.

    A request is to blame once it has been through `min_crashes` crashes with no progress in between, and was the
    actor's only work in LONE_CRASHES_TO_BLAME of those crashes.
    """

    def __init__(self, min_crashes: int = LONE_CRASHES_TO_BLAME) -> None:
        self.records: dict[Entry, Suspicion] = {}
        self._min_crashes = min_crashes

    @property
    def to_blame(self) -> list[Entry]:
        return [
            entry
            for entry, record in self.records.items()
            if record.crashes >= self._min_crashes and record.lone_crashes >= LONE_CRASHES_TO_BLAME
        ]

    def note_crash(self, involved: Mapping[Entry, Hashable], alone: bool) -> None:
        """`involved` gives each request's progress. A request that has advanced since its last crash starts afresh."""
        for entry, progress in involved.items():
            if entry not in self.records or self.records[entry].progress != progress:
                self.records[entry] = Suspicion(progress)
            self.records[entry].crashes += 1
            if alone:
                self.records[entry].lone_crashes += 1

    def clear(self, entry: Entry) -> None:
        self.records.pop(entry, None)
