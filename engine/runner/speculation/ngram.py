"""N-gram speculative decoding, also called prompt lookup: a sequence's own earlier text is the draft."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LONGEST_NGRAM = 4  # That is searched for. A match grows longer than this for as long as it goes on being right.
PRIOR_CHANCES = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.87)  # That a match of each length goes on.
LONGEST_LEARNT = len(PRIOR_CHANCES) - 1  # Longer matches share the chance of this length.
LEARNING_RATE = 0.1
MOST_LEARNT_TOKENS = 16  # In one call. Tokens before those, such as a prompt's, are only added to the text.


class Guess(NamedTuple):
    token: int
    chance: float  # That it is right, if the tokens before it are.


class Match(NamedTuple):
    """The text before `end` ends as the sequence does, for `length` tokens."""

    end: int = 0
    length: int = 0


class NgramMatcher:
    """Finds the latest place where one sequence's last tokens occurred before, and guesses that it goes on the same.

    How often matches of each length go on is learnt from the sequence itself, whether or not they were drafted.
    """

    def __init__(self) -> None:
        self._text = ""  # A character for each token, since strings are searched quickly.
        self._match = Match()
        self._chances = list(PRIOR_CHANCES)

    def look_ahead(self, tokens: Sequence[int], max_searched: int) -> "Lookahead":
        """Take in the tokens that are new. If `max_searched` is too few for all the text, its end is searched."""
        first = len(self._text)
        if len(tokens) - first > MOST_LEARNT_TOKENS:
            self._text += as_text(tokens[first:])
            self._match = Match()
            first = len(tokens) - MOST_LEARNT_TOKENS
        else:
            self._text += "".join(map(chr, tokens[first:]))
        for position in range(first, len(tokens)):
            self._learn(position)
            self._match = next_match(self._text, position, self._match, max_searched // (len(tokens) - first))
        return Lookahead(self._text, self._match, self._chances, max_searched)

    def _learn(self, position: int) -> None:
        """From whether the match foretold the token at this position."""
        if self._match.length:
            length = min(self._match.length, LONGEST_LEARNT)
            outcome = 1.0 if self._text[self._match.end] == self._text[position] else 0.0
            self._chances[length] += LEARNING_RATE * (outcome - self._chances[length])


class Lookahead:
    """Follows a draft past the sequence's end, whoever guessed its tokens."""

    def __init__(self, text: str, match: Match, chances: list[float], lookback: int) -> None:
        self._text = text
        self._match = match
        self._chances = chances
        self._lookback = lookback

    def guess(self) -> Guess:
        """Without a match, its chance is zero."""
        end, length = self._match
        return Guess(ord(self._text[end]), self._chances[min(length, LONGEST_LEARNT)])

    def follow(self, token: int) -> None:
        self._text += chr(token)
        self._match = next_match(self._text, len(self._text) - 1, self._match, self._lookback)


def next_match(text: str, position: int, match: Match, lookback: int) -> Match:
    """From the match for the text before this position, the one that ends with the token there.

    A longer n-gram cannot occur later than a shorter one did, so all lengths together take one pass.
    """
    if match.length >= LONGEST_NGRAM and text[match.end] == text[position]:
        return Match(match.end + 1, match.length + 1)
    end = position + 1
    start = max(0, end - lookback)
    match_end = position
    length = 0
    while length < LONGEST_NGRAM and (found := text.rfind(text[position - length : end], start, match_end)) >= 0:
        length += 1
        match_end = found + length
    return Match(match_end, length)


def as_text(tokens: Sequence[int]) -> str:
    """Each token as the character with its number, without a Python loop."""
    text: str = np.array(tokens, np.uint32).view(f"U{len(tokens)}").item()
    return text.ljust(len(tokens), "\0")  # NumPy drops zeros at the end.
