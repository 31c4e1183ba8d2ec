"""Cuts a rendered chat into sections that can be encoded one at a time.

An agent sends its whole conversation at each turn. Its earlier sections stay the same, so their ids can be cached.
"""

from collections.abc import Iterator

from tokenizers import Tokenizer

from chairlift.engine.text.structured.lark import MARKER

MIN_SECTION_CHARACTERS = 2048


def find_boundaries(tokenizer: Tokenizer) -> frozenset[str]:
    """The added tokens before which a text can be cut without changing its ids.

    A tokenizer splits its text at added tokens before it does anything else. So every added token is safe, except a
    token whose match depends on the text before it, and a token that could begin inside another added token.
    """
    added = tokenizer.get_added_tokens_decoder().values()
    inner_characters = {character for token in added for character in token.content[1:]}
    return frozenset(
        token.content
        for token in added
        if not (token.normalized or token.lstrip or token.single_word or token.content[0] in inner_characters)
    )


def split_sections(text: str, boundaries: frozenset[str]) -> Iterator[str]:
    """Where a section ends depends only on the text before, so a longer chat begins with the same sections."""
    start = 0
    position = MIN_SECTION_CHARACTERS
    while candidate := MARKER.search(text, position):  # Text that looks like an added token, such as `<|im_start|>`.
        position = candidate.end()
        if candidate[0] in boundaries:
            yield text[start : candidate.start()]
            start = candidate.start()
            position = start + MIN_SECTION_CHARACTERS
    yield text[start:]
