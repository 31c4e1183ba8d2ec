"""Turns the options `allowed_token_ids` and `bad_words` into the tokens that a request may sample."""

from collections.abc import Callable, Iterable

from chairlift.engine.encoded import TokenFilter
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Options

MAX_BAD_WORD_TOKENS = 4096  # For all bad words together. Building their lookup table delays the next model step.
MASK_ALIGNMENT_BITS = 32  # The mask has a bit for each token, and is padded to whole 32-bit integers.


def make_token_filter(options: Options, encode: Callable[[str], list[int]], vocab_size: int) -> TokenFilter | None:
    if options.allowed_token_ids is None and not options.bad_words:
        return None
    bad_sequences = encode_bad_words(options.bad_words, encode)
    mask_bytes = -(-vocab_size // MASK_ALIGNMENT_BITS) * MASK_ALIGNMENT_BITS // 8
    mask = bytearray(b"\0" if options.allowed_token_ids else b"\xff") * mask_bytes
    for token in options.allowed_token_ids or ():
        mask[token // 8] |= 1 << token % 8
    for token in (sequence[0] for sequence in bad_sequences if len(sequence) == 1):
        mask[token // 8] &= ~(1 << token % 8)
    # A bad word of several tokens cannot be masked here: its last token is banned only after the others.
    return TokenFilter(bytes(mask), [sequence for sequence in bad_sequences if len(sequence) > 1])


def encode_bad_words(words: Iterable[str], encode: Callable[[str], list[int]]) -> list[list[int]]:
    """A word is tokenized differently with and without a leading space, so both token sequences are banned."""
    sequences = []
    tokens = 0
    for word in words:
        bare = word.lstrip(" ") or word
        spellings = [encode(bare), encode(f" {bare}")]
        if not all(spellings):
            raise RequestError.invalid("bad_words", "each word must have at least one token")
        sequences += spellings
        tokens += sum(map(len, spellings))
        if tokens > MAX_BAD_WORD_TOKENS:
            problem = f"with and without a leading space, the words have more than {MAX_BAD_WORD_TOKENS:,} tokens"
            raise RequestError.invalid("bad_words", problem)
    return sequences
