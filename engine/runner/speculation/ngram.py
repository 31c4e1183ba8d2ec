"""Guesses that a sequence will go on as it did where its last tokens occurred before.

Two texts are searched: the sequence's own tokens (prompt lookup), and the outputs of earlier requests (suffix
decoding). A text is a string with a character for each token, since strings are searched quickly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_NGRAM = 4  # The longest n-gram that is searched for. A match grows longer if new tokens keep matching.
# The initial chance that a match of each length predicts the next token. Longer matches share the last entry.
PRIOR_CHANCES = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.87)
MAX_LEARNT_LENGTH = len(PRIOR_CHANCES) - 1
LEARNING_RATE = 0.1
MAX_LEARNT_TOKENS = 16  # `look_ahead` learns from at most this many new tokens, so that a long prompt costs little.
# Earlier outputs are long even when the running sequences are short, so they get only this share of `max_searched`.
EARLIER_SEARCH_SHARE = 1 / 8
END_OF_TEXT = chr(0x10FFFF)  # No token has this id. It follows each earlier output.


class Guess(NamedTuple):
    token: int
    chance: float  # The probability that the token is accepted, given that the tokens before it are.


NO_GUESS = Guess(token=0, chance=0.0)


class Match(NamedTuple):
    """The searched text's `length` tokens before position `end` equal the sequence's last `length` tokens."""

    end: int
    length: int


NO_MATCH = Match(end=0, length=0)


@dataclass(slots=True)
class Search:
    """Follows a sequence's longest and latest match in one text. The argument `text` is always the sequence's."""

    earlier_outputs: str  # The text to search. If it is empty, the sequence's own text is searched.
    chance_by_length: list[float]  # How often a match of each length has predicted this sequence's next token.
    match: Match = NO_MATCH

    def guess(self, text: str) -> Guess:
        end, length = self.match
        if not length or (following := (self.earlier_outputs or text)[end]) == END_OF_TEXT:
            return NO_GUESS
        return Guess(ord(following), self.chance_by_length[min(length, MAX_LEARNT_LENGTH)])

    def learn(self, text: str, position: int) -> None:
        """Compare the guess with the token that has really come, at `position`."""
        if (guess := self.guess(text)) is not NO_GUESS:
            was_right = 1.0 if guess.token == ord(text[position]) else 0.0
            length = min(self.match.length, MAX_LEARNT_LENGTH)
            self.chance_by_length[length] += LEARNING_RATE * (was_right - guess.chance)

    def advance(self, text: str, position: int, max_searched: int) -> None:
        """Go from the match for the text before `position` to the match for the text that includes `position`.

        An n-gram's last occurrence is no later than that of its own suffix, so one backward pass covers all lengths.
        """
        searched = self.earlier_outputs or text
        end, length = self.match
        if length and searched[end] == text[position]:
            self.match = Match(end + 1, length + 1)
            return
        end = len(searched) if self.earlier_outputs else position
        start = max(0, end - max_searched)
        length = 0
        while length < min(MAX_NGRAM, position + 1):
            found = searched.rfind(text[position - length : position + 1], start, end)
            if found < 0:
                break
            length += 1
            end = found + length
        self.match = Match(end, length)

    def limit(self, max_searched: int, new_tokens: int = 1) -> int:
        """How many tokens `advance` may search, for each of these new tokens."""
        return int(EARLIER_SEARCH_SHARE * max_searched) if self.earlier_outputs else max_searched // new_tokens


class NgramMatcher:
    """The searches for one sequence. Each learns from the sequence itself how far its guesses can be trusted."""

    def __init__(self, earlier_outputs: str = "") -> None:
        self._text = ""
        self._searches = [Search("", list(PRIOR_CHANCES))]
        if earlier_outputs:
            self._searches.append(Search(earlier_outputs, list(PRIOR_CHANCES)))

    def look_ahead(self, tokens: Sequence[int], max_searched: int) -> "Lookahead":
        """Take in the sequence's new tokens. The searches cover about `max_searched` tokens, at the texts' ends."""
        first_new = len(self._text)
        if len(tokens) - first_new > MAX_LEARNT_TOKENS:
            self._text += as_text(tokens[first_new:])
            first_new = len(tokens) - MAX_LEARNT_TOKENS
            for search in self._searches:
                search.match = NO_MATCH
        else:
            self._text += "".join(map(chr, tokens[first_new:]))
        for search in self._searches:
            for position in range(first_new, len(tokens)):
                search.learn(self._text, position)
                search.advance(self._text, position, search.limit(max_searched, len(tokens) - first_new))
        copies = [Search(each.earlier_outputs, each.chance_by_length, each.match) for each in self._searches]
        return Lookahead(self._text, copies, max_searched)


class Lookahead:
    """A copy of the matcher's state that advances over drafted tokens, whether n-grams or a model guessed them."""

    def __init__(self, text: str, searches: list[Search], max_searched: int) -> None:
        self._text = text
        self._searches = searches
        self._max_searched = max_searched

    def guess(self) -> Guess:
        """The likeliest guess of all searches. If there is no match, the guess has a chance of zero."""
        return max([search.guess(self._text) for search in self._searches], key=lambda guess: guess.chance)

    def follow(self, token: int) -> None:
        self._text += chr(token)
        for search in self._searches:
            search.advance(self._text, len(self._text) - 1, search.limit(self._max_searched))


def as_text(tokens: Sequence[int]) -> str:
    """A string with the character `chr(token)` for each token, made without a Python loop."""
    text: str = np.array(tokens, np.uint32).view(f"U{len(tokens)}").item()
    return text.ljust(len(tokens), "\0")  # NumPy drops zeros at the end.
