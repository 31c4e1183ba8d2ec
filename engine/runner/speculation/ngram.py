"""N-gram speculative decoding, also called prompt lookup: a sequence's own earlier text is the draft."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_NGRAM = 4  # The longest n-gram that is searched for. A match grows longer if new tokens keep matching.
# The initial chance that a match of each length predicts the next token. Longer matches share the last entry.
PRIOR_CHANCES = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.87)
MAX_LEARNT_LENGTH = len(PRIOR_CHANCES) - 1
LEARNING_RATE = 0.1
MAX_LEARNT_TOKENS = 16  # `look_ahead` learns from at most this many new tokens, so that a long prompt costs little.


class Guess(NamedTuple):
    token: int
    chance: float  # The probability that the token is accepted, given that the tokens before it are.


class Match(NamedTuple):
    """The `length` tokens before position `end` equal the sequence's last `length` tokens."""

    end: int = 0
    length: int = 0


class NgramMatcher:
    """Finds the latest place where one sequence's last tokens occurred before, and guesses the token that followed.

    The matcher learns from the sequence itself how often a match of each length predicts the next token.
    """

    def __init__(self) -> None:
        self._text = ""  # A character for each token, since strings are searched quickly.
        self._match = Match()
        self._chance_by_length = list(PRIOR_CHANCES)

    def look_ahead(self, tokens: Sequence[int], max_searched: int) -> "Lookahead":
        """Take in the sequence's new tokens. The searches cover at most `max_searched` tokens, at the text's end."""
        first_new = len(self._text)
        if len(tokens) - first_new > MAX_LEARNT_TOKENS:
            self._text += as_text(tokens[first_new:])
            self._match = Match()
            first_new = len(tokens) - MAX_LEARNT_TOKENS
        else:
            self._text += "".join(map(chr, tokens[first_new:]))
        for position in range(first_new, len(tokens)):
            self._update_chance(position)
            self._match = next_match(self._text, position, self._match, max_searched // (len(tokens) - first_new))
        return Lookahead(self._text, self._match, self._chance_by_length, max_searched)

    def _update_chance(self, position: int) -> None:
        if self._match.length:
            length = min(self._match.length, MAX_LEARNT_LENGTH)
            was_right = 1.0 if self._text[self._match.end] == self._text[position] else 0.0
            self._chance_by_length[length] += LEARNING_RATE * (was_right - self._chance_by_length[length])


class Lookahead:
    """A copy of the matcher's state that advances over drafted tokens, whether n-grams or a model guessed them."""

    def __init__(self, text: str, match: Match, chances: list[float], max_searched: int) -> None:
        self._text = text
        self._match = match
        self._chance_by_length = chances
        self._max_searched = max_searched

    def guess(self) -> Guess:
        """If there is no match, the guess has a chance of zero."""
        end, length = self._match
        return Guess(ord(self._text[end]), self._chance_by_length[min(length, MAX_LEARNT_LENGTH)])

    def follow(self, token: int) -> None:
        self._text += chr(token)
        self._match = next_match(self._text, len(self._text) - 1, self._match, self._max_searched)


def next_match(text: str, position: int, match: Match, max_searched: int) -> Match:
    """Given the match for the text before `position`, return the match for the text that includes `position`.

    An n-gram's last occurrence is no later than that of its own suffix, so one backward pass covers all lengths.
    """
    if match.length >= MAX_NGRAM and text[match.end] == text[position]:
        return Match(match.end + 1, match.length + 1)
    end = position + 1
    start = max(0, end - max_searched)
    match_end = position
    length = 0
    while length < MAX_NGRAM and (found := text.rfind(text[position - length : end], start, match_end)) >= 0:
        length += 1
        match_end = found + length
    return Match(match_end, length)


def as_text(tokens: Sequence[int]) -> str:
    """A string with the character `chr(token)` for each token, made without a Python loop."""
    text: str = np.array(tokens, np.uint32).view(f"U{len(tokens)}").item()
    return text.ljust(len(tokens), "\0")  # NumPy drops zeros at the end.
