"""Finds a grammar's faults before its request is accepted, without the cost of loading the model's vocabulary."""

import functools

import llguidance

from chairlift.engine.errors import first_line

BYTE_VALUES = 256
# Precomputing speeds up the token masks of later steps, and this check computes only the first step's mask.
LIMITS = llguidance.LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)


class ByteTokenizer:
    """What llguidance needs of a tokenizer: a token for each byte, an end token, and blanks for the other ids."""

    bos_token_id = None
    eos_token_id = BYTE_VALUES
    special_token_ids = (BYTE_VALUES,)

    def __init__(self, vocab_size: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(BYTE_VALUES)] + [b"<end>"]
        self.tokens += [b""] * (vocab_size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


class GrammarChecker:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def find_fault(self, grammar: str) -> str:
        """The grammar's fault in words, or an empty string.

        Building a matcher does all that llguidance's `validate_grammar` does. It also finds an unknown token id,
        and its first mask finds a grammar that allows no first token, such as an empty character class.
        """
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.stop_reason() == "NoExtensionBias":  # llguidance's name for a mask that allows no token.
            return "no text fits it"
        return first_line(matcher.get_error())

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(ByteTokenizer(self._vocab_size)), slices=[])
