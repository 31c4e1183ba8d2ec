"""Static batching, as a baseline to compare continuous batching with."""

import itertools

from chairlift.engine.scheduling.policies import Policy
from chairlift.engine.scheduling.policies.fcfs import FirstCome
from chairlift.engine.scheduling.sequence import Sequence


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


def make(max_num_seqs: int) -> Policy:
    return Static(max_num_seqs)
