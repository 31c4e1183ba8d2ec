"""Admission policies: which waiting request goes next."""

import heapq
import itertools
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Protocol

from chairlift.engine.scheduling.sequence import Sequence
from chairlift.engine.settings import PolicyName


class Policy(Protocol):
    def add(self, sequence: Sequence) -> None: ...

    def peek(self, running: int) -> Sequence | None:
        """The request to admit next, if any may be, while `running` are in the batch."""

    def admit(self, sequence: Sequence, now: float) -> None:
        """The request that `peek` gave has been admitted."""

    def discard(self, sequence: Sequence) -> None:
        """A waiting request has ended."""

    def rank(self, sequence: Sequence, now: float) -> float:
        """Its place among the prompts in progress, if it were admitted now. The lowest gets tokens first."""


class FirstCome:
    """Arrival order."""

    def __init__(self) -> None:
        self._queue: OrderedDict[Sequence, None] = OrderedDict()

    def add(self, sequence: Sequence) -> None:
        self._queue[sequence] = None

    def peek(self, running: int) -> Sequence | None:
        return next(iter(self._queue), None)

    def admit(self, sequence: Sequence, now: float) -> None:
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        del self._queue[sequence]

    def rank(self, sequence: Sequence, now: float) -> float:
        return now


class Static(FirstCome):
    """The baseline: a batch is whoever waits when the last one has ended, and nobody joins it later."""

    def __init__(self, slots: int) -> None:
        super().__init__()
        self._slots = slots
        self._batch: set[Sequence] = set()

    def peek(self, running: int) -> Sequence | None:
        if not running:
            self._batch = set(itertools.islice(self._queue, self._slots))
        head = super().peek(running)
        return head if head in self._batch else None


@dataclass(slots=True, eq=False)
class Tenant:
    since: float  # When it began to wait for its next turn.
    queue: list[tuple[float, int, Sequence]] = field(default_factory=list)
    waiting: int = 0
    entry: int = 0  # The number of its one valid entry in the heap of turns.


class Fair:
    """Tenants take turns, and each one's requests go in order of arrival plus a handicap.

    The handicap is for a long prompt or a low priority. It is a fixed time, so whoever has waited that long is ahead
    of all newcomers, and nothing starves. A tenant waits for its turn in the same way, with its next request's
    handicap, from the end of its last turn.
    """

    PROMPT_WEIGHT = 4  # A prompt can be overtaken for this many times its own cost,
    PRIORITY_SECONDS = 5.0  # and for this long for each level of priority.

    def __init__(self) -> None:
        self._tenants: dict[int, Tenant] = {}
        self._turns: list[tuple[float, int, Tenant]] = []
        self._entries = itertools.count(1)

    def add(self, sequence: Sequence) -> None:
        tenant = self._tenants.setdefault(sequence.source.tenant, Tenant(sequence.arrived))
        heapq.heappush(tenant.queue, (self.rank(sequence, sequence.arrived), sequence.request, sequence))
        tenant.waiting += 1
        if tenant.queue[0][2] is sequence:
            self._take_place(tenant)

    def peek(self, running: int) -> Sequence | None:
        while self._turns:
            _, entry, tenant = self._turns[0]
            if entry == tenant.entry:
                return tenant.queue[0][2]
            heapq.heappop(self._turns)
        return None

    def admit(self, sequence: Sequence, now: float) -> None:
        tenant = self._tenants[sequence.source.tenant]
        heapq.heappop(tenant.queue)
        tenant.since = now + sequence.prompt_seconds
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        tenant = self._tenants[sequence.source.tenant]
        tenant.waiting -= 1
        if tenant.waiting:
            while tenant.queue[0][2].ended:
                heapq.heappop(tenant.queue)
            self._take_place(tenant)
        else:
            tenant.entry, tenant.queue = 0, []
            del self._tenants[sequence.source.tenant]

    def rank(self, sequence: Sequence, now: float) -> float:
        priority = sequence.source.options.priority
        return now + self.PROMPT_WEIGHT * sequence.prompt_seconds + self.PRIORITY_SECONDS * priority

    def _take_place(self, tenant: Tenant) -> None:
        tenant.entry = next(self._entries)
        heapq.heappush(self._turns, (self.rank(tenant.queue[0][2], tenant.since), tenant.entry, tenant))
        if len(self._turns) > 2 * len(self._tenants) + 64:
            self._turns = sorted(turn for turn in self._turns if turn[1] == turn[2].entry)


def make_policy(name: PolicyName, slots: int) -> Policy:
    policies: dict[PolicyName, Policy] = {"fair": Fair(), "fcfs": FirstCome(), "static": Static(slots)}
    return policies[name]
