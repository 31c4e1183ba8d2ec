"""First come, first served."""

from collections import OrderedDict

from chairlift.engine.scheduling.policies import Policy
from chairlift.engine.scheduling.sequence import Sequence


class FirstCome:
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

    def prefill_order(self, sequence: Sequence, now: float) -> float:
        return now


def make(max_num_seqs: int) -> Policy:
    return FirstCome()
