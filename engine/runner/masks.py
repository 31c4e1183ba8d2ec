"""Fills a step's token masks for structured output, and bounds the time that slow grammars take from other requests.

llguidance limits the work in one mask, but a mask within those limits can take 100 ms, and a step has one for each row.
Ordinary schemas and patterns take from 0.01 to 2 ms.
"""

from collections.abc import Iterable, Sequence
from time import thread_time  # This clock stands still while the system runs other threads.
from typing import NamedTuple

from chairlift.engine.errors import RequestError
from chairlift.engine.runner.constraint import Constraint, Mask
from chairlift.engine.runner.in_flight import RequestState

SLOW_SECONDS = 0.01  # The time allowed for each mask. A mask that takes longer counts as slow.
MAX_OVERDRAWN_SECONDS = 0.25  # A request fails once its masks, in total, have exceeded their allowance by this much.
# Once slow masks have taken this long in one step, a request whose next mask is likely to be slow fails at once.
MAX_SLOW_SECONDS_IN_STEP = 0.1


class MaskTask(NamedTuple):
    state: RequestState
    draft: Sequence[int]  # The mask is for the token that follows these drafted tokens.
    mask: Mask


class MaskFiller:
    """Make a new filler for each forward pass, because it adds up that pass's slow masks."""

    def __init__(self) -> None:
        self._slow_seconds = 0.0
        self._slow_grammars: set[str | None] = set()

    def fill(self, tasks: Iterable[MaskTask]) -> None:
        for task in tasks:
            state = task.state
            if state.constraint and not state.failure:
                with state.failing_alone():
                    self._fill(task, state.constraint)

    def _fill(self, task: MaskTask, constraint: Constraint) -> None:
        if self._slow_seconds > MAX_SLOW_SECONDS_IN_STEP and self._is_likely_slow(constraint):
            raise too_slow()
        began = thread_time()
        constraint.fill(task.state.tokens, task.mask, task.draft)
        seconds = thread_time() - began
        if seconds > SLOW_SECONDS:
            self._slow_seconds += seconds
            self._slow_grammars.add(constraint.grammar)
        constraint.overdrawn_seconds = max(0.0, constraint.overdrawn_seconds + seconds - SLOW_SECONDS)
        if constraint.overdrawn_seconds > MAX_OVERDRAWN_SECONDS:
            raise too_slow()

    def _is_likely_slow(self, constraint: Constraint) -> bool:
        return constraint.overdrawn_seconds > 0 or constraint.grammar in self._slow_grammars


def too_slow() -> RequestError:
    return RequestError("The grammar takes too long to follow. Make it simpler or less ambiguous.")
