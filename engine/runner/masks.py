"""Fills a step's token masks for structured output, and bounds the time that slow grammars take from other requests.

llguidance limits the work in one mask, but a mask within those limits can take 100 ms, and a step has one for each row.
Ordinary schemas and patterns take from 0.01 to 2 ms.
"""

from collections.abc import Iterable, Sequence
from time import thread_time  # This clock stands still while the system runs other threads.
from typing import NamedTuple

from chairlift.engine.errors import RequestError
from chairlift.engine.runner.constraint import Mask
from chairlift.engine.runner.in_flight import RequestState

SLOW_MASK_SECONDS = 0.01  # The time allowed for each mask. A mask that takes longer counts as slow.
MAX_EXCESS_SECONDS = 0.25  # A request fails once its masks, in total, have exceeded their allowance by this much.
# Once slow masks have taken this long in one step, a request whose next mask is likely to be slow fails at once.
MAX_SLOW_SECONDS_IN_STEP = 0.1
TOO_SLOW_MESSAGE = "The grammar takes too long to follow. Make it simpler or less ambiguous."


class MaskTask(NamedTuple):
    state: RequestState
    draft: Sequence[int]  # The mask is for the token that follows these drafted tokens.
    mask: Mask


def fill_masks(tasks: Iterable[MaskTask]) -> None:
    """Fill all the masks of one forward pass. A request whose masks are too slow fails."""
    slow_seconds = 0.0
    slow_grammars: set[str | None] = set()
    for state, draft, mask in tasks:
        constraint = state.constraint
        if not constraint or state.failure:
            continue
        with state.isolating_errors():
            is_likely_slow = constraint.excess_mask_seconds > 0 or constraint.grammar in slow_grammars
            if is_likely_slow and slow_seconds > MAX_SLOW_SECONDS_IN_STEP:
                raise RequestError(TOO_SLOW_MESSAGE)
            started_at = thread_time()
            constraint.fill(state.tokens, mask, draft)
            seconds = thread_time() - started_at
            if seconds > SLOW_MASK_SECONDS:
                slow_seconds += seconds
                slow_grammars.add(constraint.grammar)
            constraint.excess_mask_seconds = max(0.0, constraint.excess_mask_seconds + seconds - SLOW_MASK_SECONDS)
            if constraint.excess_mask_seconds > MAX_EXCESS_SECONDS:
                raise RequestError(TOO_SLOW_MESSAGE)
