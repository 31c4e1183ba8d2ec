"""The sequences that are not in the batch, and which of them is next."""

from collections import OrderedDict, deque

from chairlift.engine.scheduling.policies import Policy
from chairlift.engine.scheduling.prerequisites import Prerequisite
from chairlift.engine.scheduling.sequence import Sequence, Status

MAX_HELD_AT_ONCE = 256  # One `peek` hands at most this many sequences to prerequisites, which bounds its time.


class WaitingQueue:
    """Preempted sequences go first, and then new sequences in the policy's order.

    A prerequisite holds a sequence back until something is loaded. An `on_arrival` prerequisite (a compiled grammar) is
    met before the sequence joins the policy's queue. An `at_front` prerequisite (a slot for a LoRA adapter) is scarce,
    so it is sought only when the policy picks the sequence. Being picked uses up the sequence's turn, so once that
    prerequisite is met, the sequence goes ahead of the queue.
    """

    def __init__(self, policy: Policy, on_arrival: list[Prerequisite], at_front: list[Prerequisite], rows: int) -> None:
        self.policy = policy
        self.length = 0
        self._on_arrival = on_arrival
        self._at_front = at_front
        self._prerequisites = on_arrival + at_front
        self._max_num_seqs = rows
        self._preempted: deque[Sequence] = deque()
        self._released: OrderedDict[Sequence, None] = OrderedDict()  # Given back by an `at_front` prerequisite.

    def add_new(self, sequence: Sequence, running: list[Sequence]) -> None:
        self.length += 1
        self._enqueue(sequence, running)

    def add_preempted(self, sequence: Sequence, running: list[Sequence], first: bool) -> None:
        self.length += 1
        sequence.status = Status.PREEMPTED
        if first:
            self._preempted.appendleft(sequence)
        else:
            self._preempted.append(sequence)
        for prerequisite in self._on_arrival:
            prerequisite.check_or_load(sequence, running)

    def release_arrivals(self, running: list[Sequence]) -> None:
        """Queue the sequences whose `on_arrival` prerequisites are met, before later arrivals can overtake them."""
        for prerequisite in self._on_arrival:
            while group := prerequisite.release(running):
                for sequence in group:
                    self._enqueue(sequence, running)

    def peek(self, running: list[Sequence], now: float) -> Sequence | None:
        """The sequence to admit next, if any may be admitted. All of its prerequisites are met."""
        head = self._preempted[0] if self._preempted else self._peek_new(running, now)
        return head if head and all(each.check_or_load(head, running) for each in self._prerequisites) else None

    def pop(self, sequence: Sequence, now: float) -> None:
        """Remove the sequence that `peek` returned, because it has been admitted."""
        if self._remove_outside_policy(sequence, sequence.status):
            self.policy.admit(sequence, now)

    def discard(self, sequence: Sequence, status: Status) -> None:
        """Remove a sequence that has ended while it waited with this status."""
        if self._remove_outside_policy(sequence, status):
            self.policy.discard(sequence)

    def _remove_outside_policy(self, sequence: Sequence, status: Status) -> bool:
        """Returns whether the sequence is in the policy's queue, from which the caller must then remove it."""
        self.length -= 1
        holders = [each for each in self._prerequisites if each.remove(sequence)]
        if status is Status.PREEMPTED:
            self._preempted.remove(sequence)
        elif sequence in self._released:
            del self._released[sequence]
        else:
            return not holders
        return False

    def _enqueue(self, sequence: Sequence, running: list[Sequence]) -> None:
        if not any(each.hold_back(sequence, running) for each in self._on_arrival):
            self.policy.add(sequence)

    def _peek_new(self, running: list[Sequence], now: float) -> Sequence | None:
        self._take_released(running)
        if self._released:
            return next(iter(self._released))
        for _ in range(MAX_HELD_AT_ONCE):
            head = self.policy.peek(len(running))
            if head is None or not any(each.hold_back(head, running) for each in self._at_front):
                return head
            self.policy.admit(head, now)  # The prerequisite now holds `head`, so take it off the policy's queue.
        return None

    def _take_released(self, running: list[Sequence]) -> None:
        self.release_arrivals(running)
        for prerequisite in self._at_front:
            while group := prerequisite.release([*running, *self._released]):
                # At most a batch of released sequences skips the queue, so that one adapter cannot fill the engine.
                self._released.update(dict.fromkeys(group[: self._max_num_seqs]))
                for sequence in group[self._max_num_seqs :]:
                    self.policy.add(sequence)
