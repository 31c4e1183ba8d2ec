"""Masks the tokens that a sequence may sample next, by its grammar, its thinking budget, and its token filters."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray

from chairlift.engine.encoded import OutputRules, Thinking, TokenFilter
from chairlift.engine.messages import NewRequest
from chairlift.engine.protocol import Options

MAX_LINE_BREAKS = 2  # This many line-break tokens may come between the thinking and the answer.
ALL_ALLOWED = ~np.uint32(0)
Mask = NDArray[np.uint32]  # A bit for each token id, which is set if the token is allowed.


class OutputPhase(enum.Enum):
    MAY_THINK = enum.auto()  # The first token decides whether the model thinks.
    THINKING = enum.auto()
    AFTER_THINKING = enum.auto()  # A blank line may come before the answer.
    ANSWERING = enum.auto()


class OutputProgress(NamedTuple):
    phase: OutputPhase
    thinking_tokens: int = 0
    line_breaks: int = 0
    answer_tokens: int = 0  # The tokens that the grammar's matcher has consumed.


class CompiledGrammar(NamedTuple):
    matcher: llguidance.LLMatcher
    can_rewind: bool


class FilterMask:
    """Applies a request's `allowed_token_ids` and `bad_words` to masks."""

    def __init__(self, token_filter: TokenFilter) -> None:
        self._allowed = np.frombuffer(token_filter.mask, np.uint32)
        self._banned_after: dict[tuple[int, ...], list[int]] = {}
        for *prefix, last in token_filter.bad_sequences:
            self._banned_after.setdefault(tuple(prefix), []).append(last)
        self._prefix_lengths = set(map(len, self._banned_after))
        self.longest_prefix = max(self._prefix_lengths, default=0)

    def narrow(self, mask: Mask, recent: Sequence[int]) -> None:
        """`recent` is the end of the output. Tokens further back than `longest_prefix` may be left out."""
        mask &= self._allowed
        for length in self._prefix_lengths:
            if banned := self._banned_after.get(tuple(recent[-length:])):
                forbid(mask, np.array(banned, np.uint32))


class Constraint:
    """Follows one sequence's output. Thinking is unconstrained, up to its budget, and the grammar starts after it.

    The methods take `tokens`, the sequence so far, which only ever grows, and a `draft` of speculative tokens after it.
    The draft may change from call to call, and llguidance's matcher is then rewound.
    """

    def __init__(self, options: Options, rules: OutputRules, compiled: CompiledGrammar | None) -> None:
        self.prompt_tokens = 0  # The output starts at this index of `tokens`.
        self.grammar = rules.grammar
        self.excess_mask_seconds = 0.0  # The sum of each mask's time beyond `masks.SLOW_MASK_SECONDS`.
        self._matcher = compiled.matcher if compiled else None
        self._can_rewind = compiled is None or compiled.can_rewind
        self._thinking = rules.thinking
        self._filter = FilterMask(rules.token_filter) if rules.token_filter else None
        self._eos_token_ids = np.array(rules.eos_token_ids, np.uint32)
        self._thinking_budget = options.thinking_token_budget
        phase = OutputPhase.ANSWERING
        if rules.thinking:  # The state is "open" if the prompt has already begun the thinking.
            phase = OutputPhase.THINKING if rules.thinking.state == "open" else OutputPhase.MAY_THINK
        self._consumed_tokens = 0  # How many output tokens `_progress` and the matcher have consumed.
        self._progress_before_draft = OutputProgress(phase)
        self._consumed_draft: list[int] = []  # The drafted tokens that have been consumed after those output tokens.
        self._progress = self._progress_before_draft

    @staticmethod
    def needed(new: NewRequest) -> bool:
        has_budget = new.rules.thinking and new.options.thinking_token_budget is not None
        return bool(new.rules.grammar or new.rules.token_filter or has_budget)

    @property
    def can_draft(self) -> bool:
        """Each drafted token needs a mask and may be rewound, so a slow or unrewindable grammar gets no drafts."""
        return self._can_rewind and not self.excess_mask_seconds

    def fill(self, tokens: Sequence[int], mask: Mask, draft: Sequence[int] = ()) -> None:
        """Set the mask's bit for each token that may follow `tokens` and `draft`."""
        if not self.allows(tokens, draft):
            mask[:] = 0
        elif self._thinking and self._progress.phase is OutputPhase.THINKING:
            self._fill_while_thinking(self._thinking, mask)
        elif self._matcher:
            self._fill_from_grammar(self._matcher, mask)
        else:
            mask[:] = ALL_ALLOWED
        if self._filter and not self._must_end_thinking:
            start = max(self.prompt_tokens, len(tokens) - self._filter.longest_prefix)
            self._filter.narrow(mask, [*tokens[start:], *draft])

    def forced_tokens(self, tokens: Sequence[int], draft: Sequence[int]) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice about them."""
        if self._matcher and self.allows(tokens, draft) and self._progress.phase is OutputPhase.ANSWERING:
            return self._matcher.compute_ff_tokens()
        return []

    def allows(self, tokens: Sequence[int], draft: Sequence[int]) -> bool:
        """Whether the grammar allows the draft. This also moves the matcher to the draft's last allowed token."""
        new_tokens = tokens[self.prompt_tokens + self._consumed_tokens :]
        if new_tokens or list(draft[: len(self._consumed_draft)]) != self._consumed_draft:
            self._rewind()
            for token in new_tokens:
                self._consume(token, is_drafted=False)
            self._consumed_tokens += len(new_tokens)
            self._progress_before_draft = self._progress
        for token in draft[len(self._consumed_draft) :]:
            if not self._consume(token, is_drafted=True):
                return False
            self._consumed_draft.append(token)
        return True

    @property
    def _must_end_thinking(self) -> bool:
        budget = self._thinking_budget
        is_over_budget = budget is not None and self._progress.thinking_tokens >= budget
        return is_over_budget and self._progress.phase is OutputPhase.THINKING

    def _fill_while_thinking(self, thinking: Thinking, mask: Mask) -> None:
        mask[:] = 0 if self._must_end_thinking else ALL_ALLOWED
        if self._matcher and not self._matcher.is_accepting():  # The grammar requires an answer, so forbid ending.
            forbid(mask, self._eos_token_ids)
        allow(mask, thinking.end)

    def _fill_from_grammar(self, matcher: llguidance.LLMatcher, mask: Mask) -> None:
        matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if matcher.is_error():  # A failed matcher allows the end token, so a broken output would seem complete.
            mask[:] = 0
        elif self._thinking and self._progress.phase is OutputPhase.MAY_THINK:
            allow(mask, self._thinking.start)
        elif self._thinking and self._progress.phase is OutputPhase.AFTER_THINKING:
            for token in self._thinking.line_breaks:
                allow(mask, token)

    def _rewind(self) -> None:
        drafted_count = self._progress.answer_tokens - self._progress_before_draft.answer_tokens
        if self._matcher and drafted_count:
            self._matcher.rollback(drafted_count)
        self._progress = self._progress_before_draft
        self._consumed_draft = []

    def _consume(self, token: int, is_drafted: bool) -> bool:
        """Returns False if the grammar forbids a drafted token. A forbidden output token makes the matcher fail."""
        progress = progress_after(self._progress, token, self._thinking)
        if self._matcher and progress.answer_tokens > self._progress.answer_tokens:
            if not is_drafted:
                self._matcher.consume_token(token)
            elif not self._matcher.try_consume_tokens([token]):
                return False
        self._progress = progress
        return True


def progress_after(progress: OutputProgress, token: int, thinking: Thinking | None) -> OutputProgress:
    phase = progress.phase
    if thinking and phase is OutputPhase.THINKING:
        phase = OutputPhase.AFTER_THINKING if token == thinking.end else phase
        return progress._replace(phase=phase, thinking_tokens=progress.thinking_tokens + 1)
    if thinking and phase is OutputPhase.MAY_THINK and token == thinking.start:
        return progress._replace(phase=OutputPhase.THINKING)
    if thinking and phase is OutputPhase.AFTER_THINKING and token in thinking.line_breaks:
        line_breaks = progress.line_breaks + 1
        phase = OutputPhase.ANSWERING if line_breaks == MAX_LINE_BREAKS else phase
        return progress._replace(phase=phase, line_breaks=line_breaks)
    return progress._replace(phase=OutputPhase.ANSWERING, answer_tokens=progress.answer_tokens + 1)


def allow(mask: Mask, token: int) -> None:
    mask[token // 32] |= np.uint32(1 << token % 32)


def forbid(mask: Mask, tokens: NDArray[np.uint32]) -> None:
    np.bitwise_and.at(mask, tokens // 32, ~(np.uint32(1) << tokens % 32))
