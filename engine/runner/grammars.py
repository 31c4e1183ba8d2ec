"""Compiles grammars for structured output on background threads, and keeps each until its sequence is admitted."""

import functools
import threading

import llguidance
import numpy as np

from chairlift.engine.encoded import unpack_tokens
from chairlift.engine.errors import RequestError, first_line
from chairlift.engine.lru_cache import LruCache
from chairlift.engine.messages import LoadGrammar, NewRequest
from chairlift.engine.runner.constraint import CompiledGrammar, Constraint
from chairlift.engine.weights.checkpoint import Checkpoint, read_tokenizer_json

# llguidance's default of 50,000 parser items for each step is too few for a recursive GBNF grammar with 100 keywords.
PARSER_LIMITS = llguidance.LLParserLimits(verbose_errors=False, step_max_items=250_000)
CACHE_BYTES = 64 << 20


def estimate_compiled_bytes(grammar: str) -> int:
    """A compiled grammar's estimated size. Small schemas took 110 KB, and large ones 30 to 110 times their text."""
    return (128 << 10) + 110 * len(grammar)


def can_rewind(matcher: llguidance.LLMatcher, mask: bytes) -> bool:
    """Whether tokens can be rolled back. A rule with `stop` or `max_tokens` forbids that, and only trying it tells."""
    allowed_token = int.from_bytes(mask, "little").bit_length() - 1
    copy = matcher.deep_copy()
    return copy.consume_token(allowed_token) and copy.rollback(1)


class Grammars:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.loaded: dict[int, Constraint] = {}  # The constraints of sequences not yet admitted, by request number.
        # Each compiled grammar is stored with its estimated size in bytes.
        self._cache: LruCache[tuple[CompiledGrammar, int]] = LruCache(CACHE_BYTES, size_of=lambda entry: entry[1])
        self._tokenizer_lock = threading.Lock()

    def load(self, message: LoadGrammar) -> Constraint:
        """This is slow, and may be called on any thread. The caller puts the result in `loaded`."""
        options, rules = message.sampling.unpacked
        assert rules.grammar
        grammar = rules.grammar
        compiled, _ = self._cache.get(grammar, lambda: (self._compile(grammar), estimate_compiled_bytes(grammar)))
        if compiled.matcher.is_error():
            raise RequestError.invalid(options.grammar_field, first_line(compiled.matcher.get_error()))
        constraint = Constraint(options, rules, compiled._replace(matcher=compiled.matcher.deep_copy()))
        if message.output:  # A request that continues an earlier answer has output tokens, which must fit the grammar.
            mask = np.zeros(-(-self._checkpoint.config.vocab_size // 32), np.uint32)
            constraint.fill(unpack_tokens(message.output), mask)
            if not mask.any():
                raise RequestError.invalid("resume", "these tokens do not fit the grammar")
        return constraint

    def constraint_for(self, new: NewRequest) -> Constraint | None:
        if not Constraint.needed(new):
            return None
        # Nothing is loaded for a request without a grammar, or on a tensor-parallel rank that does not sample.
        constraint = self.loaded.pop(new.request, None) or Constraint(new.options, new.rules, compiled=None)
        constraint.prompt_tokens = len(new.tokens) - new.generated
        return constraint

    def _compile(self, grammar: str) -> CompiledGrammar:
        """The returned matcher goes into the cache, so each sequence must use a copy of it."""
        with self._tokenizer_lock:
            tokenizer = self._tokenizer
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
        first_mask = matcher.compute_bitmask()  # The first mask is the slowest, and some grammars fail only here.
        return CompiledGrammar(matcher, can_rewind=not matcher.is_error() and can_rewind(matcher, first_mask))

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        source = read_tokenizer_json(self._checkpoint.tokenizer_path)
        try:
            return llguidance.LLTokenizer(source, self._checkpoint.config.vocab_size, self._checkpoint.eos_token_ids)
        except ValueError as error:
            raise RequestError(f"This model's tokenizer cannot be used with a grammar: {error}") from None
