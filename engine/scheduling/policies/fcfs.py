"""First come, first served: with continuous batching, and with static batching as a baseline to compare with."""

import itertools
from collections import OrderedDict

from chairlift.engine.scheduling.sequence import Sequence


class FirstCome:
    def __init__(self) -> None:
        self._queue: OrderedDict[Sequence, None] = OrderedDict()

    def add(self, sequence: Sequence) -> None:
        self._queue[sequence] = None

    def peek(self, running: int) -> Sequence | None:  # `running` is the number of sequences in the batch.
        return next(iter(self._queue), None)

    def admit(self, sequence: Sequence, now: float) -> None:
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        del self._queue[sequence]

    def prefill_due(self, sequence: Sequence, now: float) -> float:
        return now  # The prompt with the lowest value is prefilled first, so prompts go in order of admission.


class Static(FirstCome):
    """A batch is made of the requests that wait when the previous batch ends. No request joins it later."""

    def __init__(self, max_num_seqs: int) -> None:
        super().__init__()
        self._max_num_seqs = max_num_seqs
        self._batch: set[Sequence] = set()

    def peek(self, running: int) -> Sequence | None:
        if not running:
            self._batch = set(itertools.islice(self._queue, self._max_num_seqs))
        head = super().peek(running)
        return head if head in self._batch else None
