"""The default admission policy: fair between tenants (clients), with priorities and a preference for short prompts."""

import heapq
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from chairlift.engine.scheduling.sequence import Sequence, Status


class QueuedSequence(NamedTuple):
    due_at: float  # The arrival time plus the handicap. The earliest goes first.
    request: int
    sequence: Sequence


@dataclass(slots=True, eq=False)
class Tenant:
    last_turn_end: float  # When the tenant's last turn ends, which may be in the future. At first, its arrival time.
    queue: list[QueuedSequence] = field(default_factory=list)  # A heap. Ended requests stay until they reach its top.
    waiting_count: int = 0  # The requests in the queue that have not ended.

    @property
    def head(self) -> Sequence:
        return self.queue[0].sequence


class TenantTurn(NamedTuple):
    due_at: float
    serial: int  # Breaks ties.
    tenant: Tenant


class Fair:
    """Tenants take turns, and each tenant's requests go in order of arrival plus a delay, the handicap.

    A longer prompt or a less urgent priority gives a larger handicap. Handicaps are finite, so every request ends up
    ahead of all newcomers, and none starves. A turn admits one request, and lasts for that prompt's estimated compute
    time. A tenant's next turn is due at the end of its last turn plus its next request's handicap.
    Within a tenant, a request's own `priority` counts. Between tenants, its `tenant_priority` counts.
    """

    PROMPT_WEIGHT = 4  # A prompt's handicap is this many times the estimated seconds to compute the prompt.
    PRIORITY_SECONDS = 5.0  # Each level of priority adds this much to the handicap.

    def __init__(self) -> None:
        self._tenants: dict[int, Tenant] = {}
        self._turns: list[TenantTurn] = []  # A heap. Outdated turns stay until they reach its top.
        self._current_turns: dict[Tenant, TenantTurn] = {}
        self._serials = itertools.count()

    def add(self, sequence: Sequence) -> None:
        tenant = self._tenants.setdefault(sequence.source.tenant, Tenant(sequence.arrived))
        due_at = sequence.arrived + self._handicap_seconds(sequence, sequence.source.priority)
        heapq.heappush(tenant.queue, QueuedSequence(due_at, sequence.request, sequence))
        tenant.waiting_count += 1
        if tenant.head is sequence:
            self._renew_turn(tenant)

    def peek(self, running: int) -> Sequence | None:
        while self._turns:
            turn = self._turns[0]
            if self._current_turns.get(turn.tenant) is turn:
                return turn.tenant.head
            heapq.heappop(self._turns)
        return None

    def admit(self, sequence: Sequence, now: float) -> None:
        tenant = self._tenants[sequence.source.tenant]
        heapq.heappop(tenant.queue)
        tenant.last_turn_end = now + sequence.prompt_seconds
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        tenant = self._tenants[sequence.source.tenant]
        tenant.waiting_count -= 1
        if not tenant.waiting_count:
            tenant.queue.clear()
            del self._current_turns[tenant]
            del self._tenants[sequence.source.tenant]
            return
        if len(tenant.queue) > 2 * tenant.waiting_count:  # Most entries have ended, so rebuild the heap.
            tenant.queue = sorted(each for each in tenant.queue if each.sequence.status is not Status.FINISHED)
        while tenant.head.status is Status.FINISHED:
            heapq.heappop(tenant.queue)
        self._renew_turn(tenant)

    def prefill_due(self, sequence: Sequence, now: float) -> float:
        return now + self._handicap_seconds(sequence, sequence.tenant_priority)

    def _handicap_seconds(self, sequence: Sequence, priority: int) -> float:
        return self.PROMPT_WEIGHT * sequence.prompt_seconds + self.PRIORITY_SECONDS * priority

    def _renew_turn(self, tenant: Tenant) -> None:
        turn = TenantTurn(self.prefill_due(tenant.head, tenant.last_turn_end), next(self._serials), tenant)
        self._current_turns[tenant] = turn
        heapq.heappush(self._turns, turn)
        if len(self._turns) > 2 * len(self._tenants) + 64:  # Most turns are outdated, so rebuild the heap.
            self._turns = sorted(self._current_turns.values())
