"""Which tokens a row may draw next: its grammar, and its budget for thinking."""

import enum
from collections.abc import Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from chairlift.engine.encoded import Rules, Thinking
from chairlift.engine.messages import NewRequest
from chairlift.engine.protocol import Options

MOST_LINE_BREAKS = 2  # Tokens between the end of thinking and the start of the grammar.
ALL_ALLOWED = ~np.uint32(0)
Mask = NDArray[np.uint32]  # A bit for each token.


class Phase(enum.Enum):
    MAY_THINK = enum.auto()
    THINKING = enum.auto()
    AFTER_THINKING = enum.auto()  # A blank line may come before the answer.
    ANSWERING = enum.auto()


class Constraint:
    """Follows one choice's output. Thinking is free, up to its budget, and the grammar starts after it."""

    def __init__(self, options: Options, rules: Rules, matcher: llguidance.LLMatcher | None) -> None:
        self.prompt_tokens = 0  # Before the output, in the tokens that `fill` is given.
        self.grammar = rules.grammar
        self.overdrawn_seconds = 0.0  # How far its masks have been slower than `masks.py` allows.
        self._matcher = matcher
        self._thinking = rules.thinking
        self._eos_token_ids = np.array(rules.eos_token_ids, np.uint32)
        self._thinking_budget = options.thinking_token_budget
        self._phase = Phase.ANSWERING
        if rules.thinking:
            self._phase = Phase.THINKING if rules.thinking.state == "open" else Phase.MAY_THINK
        self._followed = 0
        self._thinking_tokens = 0
        self._line_breaks = 0

    @staticmethod
    def needed(new: NewRequest) -> bool:
        has_budget = new.rules.thinking and new.options.thinking_token_budget is not None
        return bool(new.rules.grammar or has_budget)

    def fill(self, tokens: Sequence[int], mask: Mask) -> None:
        """Set a bit for each token that may follow the sequence so far."""
        for token in tokens[self.prompt_tokens + self._followed :]:
            self._follow(token)
            self._followed += 1
        if self._thinking and self._phase is Phase.THINKING:
            self._fill_while_thinking(self._thinking, mask)
        elif self._matcher:
            self._fill_from_grammar(self._matcher, mask)
        else:
            mask[:] = ALL_ALLOWED

    def _fill_while_thinking(self, thinking: Thinking, mask: Mask) -> None:
        budget_spent = self._thinking_budget is not None and self._thinking_tokens >= self._thinking_budget
        mask[:] = 0 if budget_spent else ALL_ALLOWED
        if self._matcher and not self._matcher.is_accepting():  # An answer must follow.
            forbid(mask, self._eos_token_ids)
        allow(mask, thinking.end)

    def _fill_from_grammar(self, matcher: llguidance.LLMatcher, mask: Mask) -> None:
        matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if matcher.is_error():  # It would allow the end token, and pass off a broken output as whole.
            mask[:] = 0
        elif self._thinking and self._phase is Phase.MAY_THINK:
            allow(mask, self._thinking.start)
        elif self._thinking and self._phase is Phase.AFTER_THINKING:
            for token in self._thinking.line_breaks:
                allow(mask, token)

    def _follow(self, token: int) -> None:
        thinking = self._thinking
        if thinking and self._phase is Phase.THINKING:
            self._thinking_tokens += 1
            if token == thinking.end:
                self._phase = Phase.AFTER_THINKING
        elif thinking and self._phase is Phase.MAY_THINK and token == thinking.start:
            self._phase = Phase.THINKING
        elif thinking and self._phase is Phase.AFTER_THINKING and token in thinking.line_breaks:
            self._line_breaks += 1
            if self._line_breaks == MOST_LINE_BREAKS:
                self._phase = Phase.ANSWERING
        else:
            self._phase = Phase.ANSWERING
            if self._matcher:
                self._matcher.consume_token(token)


def allow(mask: Mask, token: int) -> None:
    mask[token // 32] |= np.uint32(1 << token % 32)


def forbid(mask: Mask, tokens: NDArray[np.uint32]) -> None:
    np.bitwise_and.at(mask, tokens // 32, ~(np.uint32(1) << tokens % 32))
