"""The order in which requests go back to the scheduler after a crash, and how one that causes crashes is singled out.

Live streams go first, all together. Then come the suspects, one at a time: those that had been admitted and had got no
token out of it when the engine crashed. Each group must get a token before the next goes. Last comes the queue, in
order of arrival, for the scheduler's policy to arrange.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from chairlift.engine.requests.entry import Entry

# A request is blamed after this many crashes with no token in between, if it was the only suspect in enough of them.
CRASHES_TO_BLAME = 3
LONE_CRASHES_TO_BLAME = 2
RELEASED_AT_ONCE = 64  # From the queue, so that a deep one does not hold up the streams' tokens.


@dataclass(slots=True)
class Suspicion:
    generated: int  # At the last crash.
    crashes: int = 0
    lone_crashes: int = 0


class Recovery:
    def __init__(self) -> None:
        self.running: dict[Entry, int] = {}  # Those admitted since the last crash, with their tokens at that time.
        self._suspicions: dict[Entry, Suspicion] = {}
        self._groups: deque[list[Entry]] = deque()
        self._awaited: dict[Entry, int] = {}  # The last group, with their tokens when they were released.
        self._queue: OrderedDict[Entry, None] = OrderedDict()

    @property
    def can_release(self) -> bool:
        self._awaited = {entry: count for entry, count in self._awaited.items() if entry.generated == count}
        return not self._awaited and bool(self._groups or self._queue)

    def add(self, entry: Entry) -> None:
        self._queue[entry] = None

    def admitted(self, entry: Entry) -> None:
        self.running.setdefault(entry, entry.generated)

    def discard(self, entry: Entry) -> None:
        for collection in (self.running, self._suspicions, self._awaited, self._queue):
            collection.pop(entry, None)

    def release(self) -> list[Entry]:
        """The next requests for the scheduler. Call it again while `can_release` is true."""
        if not self.can_release:
            return []
        if self._groups:
            group = [entry for entry in self._groups.popleft() if not entry.ended]
            self._awaited = {entry: entry.generated for entry in group}
            return group
        return [self._queue.popitem(last=False)[0] for _ in range(min(len(self._queue), RELEASED_AT_ONCE))]

    def crashed(self, accepted: Iterable[Entry]) -> list[Entry]:
        """Everything is to be released again. Returns the requests that are under suspicion for this crash."""
        self._suspicions = {
            entry: each for entry, each in self._suspicions.items() if each.generated == entry.generated
        }
        involved = [entry for entry, generated in self.running.items() if entry.generated == generated]
        for entry in involved:
            suspicion = self._suspicions.setdefault(entry, Suspicion(entry.generated))
            suspicion.crashes += 1
            if len(involved) == 1:
                suspicion.lone_crashes += 1
        cleared = [entry for entry in accepted if entry not in self._suspicions]
        suspects = sorted(self._suspicions, key=self._trial_order)
        self._groups = deque([[entry for entry in cleared if entry.streaming], *([entry] for entry in suspects)])
        self._queue = OrderedDict.fromkeys(entry for entry in cleared if not entry.streaming)
        self._awaited = {}
        self.running = {}
        return involved

    def is_to_blame(self, entry: Entry) -> bool:
        suspicion = self._suspicions[entry]
        return suspicion.crashes >= CRASHES_TO_BLAME and suspicion.lone_crashes >= LONE_CRASHES_TO_BLAME

    def _trial_order(self, entry: Entry) -> tuple[bool, int, int]:
        return not entry.streaming, self._suspicions[entry].lone_crashes, entry.request
