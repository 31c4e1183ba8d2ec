"""Guesses a sequence's next tokens. A guess is only ever checked, so a wrong one costs time and changes nothing."""

from collections.abc import Sequence
from typing import Protocol

LONGEST_SEARCH = 4
FIRST_CHANCES = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.87)  # That a match of each length goes on.
FORGETTING = 0.1
MOST_LEARNT_AT_ONCE = 16


class Drafter(Protocol):
    def draft(self, tokens: list[int], floors: Sequence[float]) -> list[int]:
        """Up to one token for each floor, for as long as the chance that all so far are right is above it.

        `tokens` is the whole sequence, and only ever grows.
        """


class NgramDrafter:
    """Finds the latest place where the sequence's end occurred before, and guesses that it goes on the same way.

    How often matches of each length go on is learnt from the sequence itself, whether or not they were drafted.
    """

    def __init__(self) -> None:
        self._text = ""  # One character for each token, since strings are searched quickly.
        self._source = self._length = 0  # The `length` characters before `source` are the same as the last ones.
        self._chances = list(FIRST_CHANCES)

    def draft(self, tokens: list[int], floors: Sequence[float]) -> list[int]:
        self._catch_up(tokens)
        drafted, chance, period = [], 1.0, len(tokens) - self._source
        for offset, floor in enumerate(floors if self._length else ()):
            chance *= self._chances[min(self._length + offset, len(self._chances) - 1)]
            if chance <= max(floor, FIRST_CHANCES[1] / 2):
                break
            drafted.append(tokens[self._source + offset % period])
        return drafted

    def _catch_up(self, tokens: list[int]) -> None:
        if (skipped := len(tokens) - MOST_LEARNT_AT_ONCE) > len(self._text):
            self._text, self._length = self._text + "".join(map(chr, tokens[len(self._text) : skipped])), 0
        for character in map(chr, tokens[len(self._text) :]):
            hit = self._length > 0 and self._text[self._source] == character
            if self._length:
                length = min(self._length, len(self._chances) - 1)
                self._chances[length] += FORGETTING * (hit - self._chances[length])
            self._text += character
            if hit and self._length >= LONGEST_SEARCH:
                self._source, self._length = self._source + 1, self._length + 1
            else:
                self._search()

    def _search(self) -> None:
        self._length = 0
        while (
            self._length < LONGEST_SEARCH and (place := self._text.rfind(self._text[-self._length - 1 :], 0, -1)) >= 0
        ):
            self._length += 1
            self._source = place + self._length
