"""Feeds the tokenizer a few tasks at a time, so that no tenant's requests can bury another's there."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from chairlift.engine.encoded import PackedRequest
from chairlift.engine.messages import Task
from chairlift.engine.requests.entry import Entry

LARGE_BYTES = 1 << 20
CRASHES_TO_BLAME = 2  # With no other task in the tokenizer.


class Lane:
    """Tasks of one size. Tenants take turns."""

    def __init__(self, most: int, most_per_tenant: int) -> None:
        self._most = most
        self._most_per_tenant = most_per_tenant
        self._waiting: OrderedDict[Hashable, OrderedDict[Entry, None]] = OrderedDict()
        self._sent: Counter[Hashable] = Counter()  # By tenant.
        self._total_sent = 0

    def add(self, entry: Entry, first: bool = False) -> None:
        queue = self._waiting.setdefault(entry.tenant, OrderedDict())
        queue[entry] = None
        queue.move_to_end(entry, last=not first)

    def discard(self, entry: Entry) -> None:
        queue = self._waiting.get(entry.tenant)
        if queue and entry in queue:
            del queue[entry]
            if not queue:
                del self._waiting[entry.tenant]

    def next(self) -> Entry | None:
        if self._total_sent >= self._most:
            return None
        for tenant, queue in self._waiting.items():
            if self._sent[tenant] < self._most_per_tenant:
                entry = next(iter(queue))
                self._waiting.move_to_end(tenant)
                self.discard(entry)
                self._sent[tenant] += 1
                self._total_sent += 1
                return entry
        return None

    def done(self, entry: Entry) -> None:
        self._total_sent -= 1
        self._sent[entry.tenant] -= 1
        if not self._sent[entry.tenant]:
            del self._sent[entry.tenant]


class Sent(NamedTuple):
    entry: Entry
    lane: Lane | None  # None for a suspect.


class TokenizerQueue:
    """A task counts as sent until it is answered, even if its client has given it up.

    After a crash, the tasks that were in the tokenizer go back one at a time, which shows if one of them is the cause.
    """

    def __init__(self) -> None:
        self._light = Lane(most=256, most_per_tenant=64)
        self._heavy = Lane(most=8, most_per_tenant=2)
        self._large = Lane(most=1, most_per_tenant=1)  # One can take hundreds of megabytes while it is read.
        self._sent: dict[int, Sent] = {}
        self._suspects: dict[Entry, int] = {}  # With the crashes that each has had to itself.

    def add(self, entry: Entry) -> None:
        self._lane_of(entry).add(entry)

    def discard(self, entry: Entry) -> None:
        self._lane_of(entry).discard(entry)
        self._suspects.pop(entry, None)

    def release(self) -> list[Task]:
        """The tasks to send now."""
        if self._suspects:
            released = [] if self._sent else [Sent(next(iter(self._suspects)), None)]
        else:
            released = []
            for lane in (self._light, self._heavy, self._large):
                while entry := lane.next():
                    released.append(Sent(entry, lane))
        self._sent.update((each.entry.request, each) for each in released)
        return [task_of(each.entry) for each in released]

    def answered(self, request: int) -> Entry | None:
        """The entry, unless it has ended meanwhile."""
        sent = self._sent.pop(request, None)
        if sent is None:
            return None
        if sent.lane:
            sent.lane.done(sent.entry)
        self._suspects.pop(sent.entry, None)
        return None if sent.entry.ended else sent.entry

    def take_back(self) -> None:
        """No answer will come, through no fault of the tasks."""
        for entry, lane in reversed(self._sent.values()):
            if lane:
                lane.done(entry)
                if not entry.ended:
                    lane.add(entry, first=True)
        self._sent.clear()

    def crashed(self) -> list[Entry]:
        """Returns the tasks that are under suspicion for it."""
        involved = [sent.entry for sent in self._sent.values() if not sent.entry.ended]
        alone = len(self._sent) == 1
        self.take_back()
        for entry in involved:
            self._lane_of(entry).discard(entry)
            self._suspects.setdefault(entry, 0)
            if alone:
                self._suspects[entry] += 1
        return involved

    def is_to_blame(self, entry: Entry) -> bool:
        return self._suspects.get(entry, 0) >= CRASHES_TO_BLAME

    def _lane_of(self, entry: Entry) -> Lane:
        task = task_of(entry)
        if task.light:
            return self._light
        return self._large if len(task.prompt) + len(task.options) > LARGE_BYTES else self._heavy


def task_of(entry: Entry) -> Task:
    assert not isinstance(entry.message, PackedRequest)
    return entry.message
