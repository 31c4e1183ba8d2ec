"""Turns the latency target into decisions: how large a chunk, how full a batch, and when to send the next step."""

import bisect
import math

from chairlift.engine.scheduling.costs import CostModel, Work

DEFAULT_GAP_SECONDS = 0.1
DECODE_MULTIPLE = 2.5  # Where decoding alone is slow, the default gap is this many decode-only steps.
MARGIN = 0.9  # Aim below the target, since a step's time is not known exactly.
LEAST_CHUNK = 8  # Prompts advance, whatever the target.
TRUSTED_TOKENS = 32  # A step beside streams holds this many tokens, or twice the most so far, at most.
LEAD_SECONDS, LEAD_SHARE = 0.01, 0.15
GATHER_SHARE, LEAST_GATHER_SECONDS, MOST_GATHER_SECONDS = 0.03, 0.002, 0.025
MOST_DRAFTS = 7
DRAFT_PREMIUM = 1.3  # A token is worth less than plain decoding says, since drafts make the others cheaper too.
HIGHEST_FLOOR = 0.9


class Pacer:
    def __init__(self, token_budget: int, target_seconds: float | None = None, run_ahead: bool = True) -> None:
        self.model = CostModel()
        self._token_budget, self._target, self._run_ahead = token_budget, target_seconds, run_ahead

    def seconds(self, work: Work) -> float:
        return self.model.costs.seconds(work)

    def chunk(self, decodes: Work, planned: Work, start: int, wanted: int) -> int:
        """How many of the wanted prompt tokens to add to a step that has `planned` in it, decodes included."""
        most = min(wanted, self._token_budget - planned.tokens)
        if not decodes.rows:
            return most
        allowed = self._allowed_seconds(decodes)
        trusted = max(TRUSTED_TOKENS, 2 * self.model.most_tokens) - planned.tokens
        counts = range(1, min(most, trusted) + 1)
        fitting = bisect.bisect(counts, allowed, key=lambda count: self.seconds(planned.with_chunk(start, count)))
        return max(fitting, min(most, LEAST_CHUNK)) if planned == decodes else fitting

    def allows(self, rows: int, context: int) -> bool:
        """Whether this many could decode together inside an explicit target. One always may."""
        return self._target is None or rows == 1 or self.seconds(Work(rows, rows, context)) <= MARGIN * self._target

    def min_acceptance(self, decodes: Work, spare_samples: int) -> list[float]:
        """For a row's first, second, ... drafted token, the chance of acceptance at which it pays for itself."""
        floors, plain = [], self.seconds(decodes)
        before, allowed = plain, self._allowed_seconds(decodes)
        for count in range(1, min(MOST_DRAFTS, spare_samples // decodes.rows) + 1):
            after = self.seconds(decodes.with_drafts(count * decodes.rows))
            if after > allowed or DRAFT_PREMIUM * (after - before) >= HIGHEST_FLOOR * plain:
                break
            floors.append(DRAFT_PREMIUM * (after - before) / plain)
            before = after
        return floors

    def gather(self, prompt_tokens: int) -> float:
        """How long an idle engine waits for the rest of a burst, which can then share its first step.

        Once one request streams, the target holds every later prompt to small chunks, and the batch stays ragged.
        """
        if not self._run_ahead or prompt_tokens >= self._token_budget or not self.model.most_tokens:
            return 0.0
        seconds = GATHER_SHARE * self.seconds(Work().with_chunk(0, prompt_tokens))
        return min(seconds, MOST_GATHER_SECONDS) if seconds >= LEAST_GATHER_SECONDS else 0.0

    def hold(self, running: Work) -> float:
        """How long after this step starts to wait before deciding the next, so that a late arrival can join."""
        if not self._run_ahead:
            return math.inf
        seconds = self.seconds(running)
        return max(0.0, seconds - max(LEAD_SECONDS, LEAD_SHARE * seconds))

    def _allowed_seconds(self, decodes: Work) -> float:
        return MARGIN * (self._target or max(DEFAULT_GAP_SECONDS, DECODE_MULTIPLE * self.seconds(decodes)))
