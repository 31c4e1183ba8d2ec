"""Feeds the tokenizer a few tasks at a time, so that one tenant (an API key or a client) cannot delay the others."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from chairlift.engine.encoded import PackedRequest
from chairlift.engine.messages import Task
from chairlift.engine.requests.entry import Entry
from chairlift.engine.requests.suspects import Suspects

HUGE_BYTES = 1 << 20


class Lane:
    """The queue for one size of task. Tenants take turns, and at most `max_sent` tasks are in the tokenizer at once."""

    def __init__(self, max_sent: int, max_per_tenant: int) -> None:
        self._max_sent = max_sent
        self._max_per_tenant = max_per_tenant
        self._waiting: OrderedDict[Hashable, OrderedDict[Entry, None]] = OrderedDict()
        self._sent: Counter[Hashable] = Counter()  # How many of each tenant's tasks are in the tokenizer.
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
        if self._total_sent >= self._max_sent:
            return None
        for tenant, queue in self._waiting.items():
            if self._sent[tenant] < self._max_per_tenant:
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


class SentTask(NamedTuple):
    entry: Entry
    lane: Lane | None  # None for a task suspected of a crash, which is retried alone.


class TokenizerQueue:
    """A task holds its place in the tokenizer until it is answered, even if its client has aborted it.

    After a crash, the tasks that were in the tokenizer go back one at a time, which shows whether one is the cause.
    """

    def __init__(self) -> None:
        self._light = Lane(max_sent=256, max_per_tenant=64)  # Short prompts without a schema.
        self._medium = Lane(max_sent=8, max_per_tenant=2)  # Other tasks of up to HUGE_BYTES.
        self._huge = Lane(max_sent=1, max_per_tenant=1)  # Reading a huge task can take hundreds of megabytes.
        self._images = Lane(max_sent=4, max_per_tenant=2)  # Decoding or fetching a task's images can take seconds.
        self._sent: dict[int, SentTask] = {}
        self.suspects = Suspects()

    def add(self, entry: Entry) -> None:
        self._lane_of(entry).add(entry)

    def discard(self, entry: Entry) -> None:
        self._lane_of(entry).discard(entry)
        self.suspects.clear(entry)

    def release(self) -> list[Task]:
        """The tasks to send now."""
        released = []
        if not self.suspects.records:
            for lane in (self._light, self._medium, self._huge, self._images):
                while entry := lane.next():
                    released.append(SentTask(entry, lane))
        elif not self._sent:
            released.append(SentTask(next(iter(self.suspects.records)), lane=None))
        self._sent.update((each.entry.request, each) for each in released)
        return [task_of(each.entry) for each in released]

    def answered(self, request: int) -> Entry | None:
        """Note the tokenizer's answer. Returns the request's entry, unless the request has ended meanwhile."""
        sent = self._sent.pop(request, None)
        if sent is None:
            return None
        if sent.lane:
            sent.lane.done(sent.entry)
        self.suspects.clear(sent.entry)
        return None if sent.entry.ended else sent.entry

    def take_back(self) -> None:
        """Put the sent tasks back at the front of their lanes, because their answers will never come."""
        for entry, lane in reversed(self._sent.values()):
            if lane:
                lane.done(entry)
                if not entry.ended:
                    lane.add(entry, first=True)
        self._sent.clear()

    def crashed(self) -> bool:
        """Take back the tasks that the tokenizer had. Returns whether any is suspected of the crash."""
        involved = [sent.entry for sent in self._sent.values() if not sent.entry.ended]
        self.suspects.note_crash(dict.fromkeys(involved), alone=len(self._sent) == 1)
        self.take_back()
        for entry in involved:
            self._lane_of(entry).discard(entry)
        return bool(involved)

    def _lane_of(self, entry: Entry) -> Lane:
        task = task_of(entry)
        if task.light:
            return self._light
        if task.has_images and len(task.options) <= HUGE_BYTES:
            return self._images
        return self._huge if len(task.prompt) + len(task.options) > HUGE_BYTES else self._medium


def task_of(entry: Entry) -> Task:
    assert not isinstance(entry.message, PackedRequest)
    return entry.message
