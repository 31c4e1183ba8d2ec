"""Which tokens a row may draw next: its grammar, and its budget for thinking."""

import functools
import threading
from pathlib import Path

import llguidance
import numpy as np
from numpy.typing import NDArray

from chairlift.engine.errors import RequestError, first_line
from chairlift.engine.messages import Encoded, NewRequest
from chairlift.engine.weights.checkpoint import Checkpoint

KEPT_GRAMMARS = 256
MOST_LINE_BREAKS = 2  # Tokens between the end of thinking and the start of the grammar.
LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammars:
    """Compiles grammars, on any thread, and keeps the latest so that taking a row only copies one."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._lock, self._tokenizer = threading.Lock(), functools.cache(self._load_tokenizer)
        self._compiled = functools.lru_cache(KEPT_GRAMMARS)(self._compile)

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        return self._compiled(grammar).deep_copy()

    def prepare(self, request: Encoded) -> None:
        options = request.options
        if request.rules.grammar and (error := self._compiled(request.rules.grammar).get_error()):
            has_form = options.response_format or options.structured_outputs
            field = options.answer_field if has_form and options.tool_choice in ("auto", "none") else "tools"
            raise RequestError.invalid(field, first_line(error))
        for output in filter(None, request.outputs.values()):
            mask = np.zeros(-(-self._checkpoint.config.vocab_size // 32), np.uint32)
            Constraint(NewRequest(0, output, 0, options, request.rules, len(output)), self).fill(output, mask)
            if not mask.any():
                raise RequestError.invalid("resume", "these tokens do not fit the grammar")

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        with self._lock:
            tokenizer = self._tokenizer()
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # The first is the slowest, and some grammars only fail here.
        return matcher

    def _load_tokenizer(self) -> llguidance.LLTokenizer:
        source = Path(self._checkpoint.folder, "tokenizer.json").read_text(encoding="utf-8")
        try:
            return llguidance.LLTokenizer(source, self._checkpoint.config.vocab_size, self._checkpoint.eos_token_ids)
        except ValueError as error:
            raise RequestError(f"This model's tokenizer cannot be used with a grammar: {error}") from None


class Constraint:
    """Follows one choice's output. Thinking is free, up to its budget, and the grammar starts after it."""

    def __init__(self, admission: NewRequest, grammars: Grammars) -> None:
        rules = admission.rules
        self._grammar, self._grammars = rules.grammar, grammars
        self._thinking, self._eos_token_ids = rules.thinking, rules.eos_token_ids
        self._state: str | None = rules.thinking.state if rules.thinking else None
        self._budget, self._seen = admission.options.thinking_token_budget, len(admission.tokens) - admission.generated
        self._thought = 0
        self._line_breaks_left = 0

    @functools.cached_property
    def _matcher(self) -> llguidance.LLMatcher | None:
        return self._grammars.matcher(self._grammar) if self._grammar else None

    @staticmethod
    def needed(admission: NewRequest) -> bool:
        rules = admission.rules
        return bool(rules.grammar or (rules.thinking and admission.options.thinking_token_budget is not None))

    def fill(self, tokens: list[int], mask: NDArray[np.uint32]) -> None:
        """Set a bit for each token that may follow the sequence so far."""
        for token in tokens[self._seen :]:
            self._follow(token)
        self._seen = len(tokens)
        if self._thinking and self._state == "open":
            spent = self._budget is not None and self._thought >= self._budget
            mask[:] = 0 if spent else ~np.uint32(0)
            owes_an_answer = self._matcher and not self._matcher.is_accepting()
            for token in self._eos_token_ids if owes_an_answer else ():
                mask[token // 32] &= ~np.uint32(1 << token % 32)
            allow(mask, self._thinking.end)
        elif self._matcher is None:
            mask[:] = ~np.uint32(0)
        else:
            self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if self._matcher.is_error():  # It would allow the end token, and pass off a broken output as whole.
                mask[:] = 0
            elif self._thinking and self._state == "possible":
                allow(mask, self._thinking.start)
            elif self._thinking and self._line_breaks_left:
                for token in self._thinking.line_breaks:
                    allow(mask, token)

    def _follow(self, token: int) -> None:
        if self._thinking and self._state == "open":
            self._thought += 1
            if token == self._thinking.end:
                self._state = None
                self._line_breaks_left = MOST_LINE_BREAKS
        elif self._thinking and self._state == "possible" and token == self._thinking.start:
            self._state = "open"
        elif self._thinking and self._line_breaks_left and token in self._thinking.line_breaks:
            self._line_breaks_left -= 1
        else:
            self._state = None
            self._line_breaks_left = 0
            if self._matcher:
                self._matcher.consume_token(token)


def allow(mask: NDArray[np.uint32], token: int) -> None:
    mask[token // 32] |= np.uint32(1 << token % 32)
