"""Turns the latency target (the longest gap between a stream's tokens) into chunk sizes, batch sizes and timing."""

import bisect
import math
from collections.abc import Callable

from chairlift.engine.scheduling.costs import CostModel, Work

DEFAULT_GAP_SECONDS = 0.1
DEFAULT_GAP_DECODE_STEPS = 2.5  # The default target is at least the time of this many decode-only steps.
TARGET_FRACTION = 0.9  # Aim below the target, since a step's time is not known exactly.
MIN_CHUNK_TOKENS = 8  # A prompt advances by at least this many tokens in a step, whatever the target.
# The cost model is not trusted far past the sizes it has measured. So a step that has decodes is limited to twice the
# tokens of the largest step so far, or to MIN_TRUSTED_TOKENS if that is more.
MIN_TRUSTED_TOKENS = 32
MIN_TRUSTED_TOWER_MULTIPLY_ADDS = 10**9  # The same lower limit for the vision tower's work (`Work.tower_size`).

# Planning the next step starts before the running step should end: LEAD_SECONDS before, or LEAD_FRACTION of the running
# step's time if that is longer.
LEAD_SECONDS = 0.01
LEAD_FRACTION = 0.15

# When a request reaches an idle engine, the engine waits in case more follow. The wait is this fraction of that
# request's prefill time, and is skipped if it would be very short.
BURST_WAIT_FRACTION = 0.03
MIN_BURST_WAIT_SECONDS = 0.002
MAX_BURST_WAIT_SECONDS = 0.025


class Pacer:
    def __init__(self, token_budget: int, target_seconds: float | None, run_ahead: bool) -> None:
        self.model = CostModel()  # Predicts a step's time. It is not the language model.
        self._token_budget = token_budget
        self._target_seconds = target_seconds
        self._may_run_ahead = run_ahead  # Whether the next step may be planned while a step is still running.

    def seconds(self, work: Work) -> float:
        return self.model.costs.seconds(work)

    def chunk_size(self, decodes: Work, planned: Work, start: int, wanted: int) -> int:
        """How many of the wanted prompt tokens, from position `start`, fit in the step.

        `planned` is all that the step holds so far, and `decodes` is the part of that which is decoding.
        """
        max_tokens = min(wanted, self._token_budget - planned.tokens)
        if not decodes.rows:
            return max_tokens
        trusted_tokens = max(MIN_TRUSTED_TOKENS, 2 * self.model.largest_step_tokens) - planned.tokens
        fitting_tokens = bisect.bisect(
            range(1, min(max_tokens, trusted_tokens) + 1),
            self.allowed_seconds(decodes),
            key=lambda count: self.seconds(planned.with_chunk(start, count)),
        )
        is_first_chunk = planned == decodes
        return max(fitting_tokens, min(max_tokens, MIN_CHUNK_TOKENS)) if is_first_chunk else fitting_tokens

    def piece_size(self, decodes: Work, planned: Work, with_piece: Callable[[int], Work], wanted: int) -> int:
        """How many of the wanted image tokens can go through one layer of the vision tower in this step.

        That work is a piece, and `with_piece(count)` is `planned` plus the piece. A step without decodes keeps to the
        target too: small pieces lose almost no throughput, and let a new request join sooner.
        """
        allowed_seconds = self.allowed_seconds(decodes)
        trusted_multiply_adds = max(MIN_TRUSTED_TOWER_MULTIPLY_ADDS, 2 * self.model.largest_tower_size)

        def is_too_large(count: int) -> bool:
            work = with_piece(count)
            return work.tower_size > trusted_multiply_adds or self.seconds(work) > allowed_seconds

        fitting_tokens = (
            bisect.bisect(range(1, wanted + 1), False, key=is_too_large) if is_too_large(wanted) else wanted
        )
        return max(fitting_tokens, min(wanted, MIN_CHUNK_TOKENS)) if planned == decodes else fitting_tokens

    def allows_batch(self, rows: int, context: int) -> bool:
        """Whether `rows` sequences, with `context` tokens in all, decode within --target-gap-ms. True for one row."""
        if self._target_seconds is None or rows == 1:
            return True
        return self.seconds(Work(tokens=rows, rows=rows, context=context)) <= TARGET_FRACTION * self._target_seconds

    def burst_wait(self, prompt_tokens: int) -> float:
        """How many seconds an idle engine waits for the rest of a burst, which can then share its first step.

        Otherwise the first request would start to decode, and the target would force later prompts into small chunks.
        """
        if not self._may_run_ahead or prompt_tokens >= self._token_budget or not self.model.largest_step_tokens:
            return 0.0
        seconds = BURST_WAIT_FRACTION * self.seconds(Work().with_chunk(0, prompt_tokens))
        return min(seconds, MAX_BURST_WAIT_SECONDS) if seconds >= MIN_BURST_WAIT_SECONDS else 0.0

    def next_step_delay(self, running: Work) -> float:
        """The seconds to wait, from this step's start, before deciding the next, so that a late arrival can join."""
        if not self._may_run_ahead:
            return math.inf
        seconds = self.seconds(running)
        return max(0.0, seconds - max(LEAD_SECONDS, LEAD_FRACTION * seconds))

    def allowed_seconds(self, decodes: Work) -> float:
        """How long a step that carries these decodes may take."""
        target_seconds = self._target_seconds or max(
            DEFAULT_GAP_SECONDS, DEFAULT_GAP_DECODE_STEPS * self.seconds(decodes)
        )
        return TARGET_FRACTION * target_seconds
