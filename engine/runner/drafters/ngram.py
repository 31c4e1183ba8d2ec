"""N-gram speculative decoding, also called prompt lookup: a sequence's own earlier text is the draft."""

from collections.abc import Sequence

import numpy as np

from chairlift.engine.messages import Step
from chairlift.engine.runner.drafters.interface import Draft, DraftRequest

LONGEST_NGRAM = 4  # That is searched for. A match grows longer than this for as long as it goes on being right.
PRIOR_CHANCES = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.87)  # That a match of each length goes on.
LONGEST_LEARNT = len(PRIOR_CHANCES) - 1  # Longer matches share the chance of this length.
LEAST_CHANCE = 0.075
LEARNING_RATE = 0.1
MOST_LEARNT_TOKENS = 16  # In one call. Tokens before those, such as a prompt's, are only added to the text.
MOST_SEARCHED_TOKENS = 1 << 20  # In one call, by all rows together. That takes a millisecond or two.


class NgramDrafter:
    def __init__(self) -> None:
        self._matchers: dict[int, NgramMatcher] = {}  # By row.

    def begin_step(self, step: Step) -> None:
        for new in step.new_requests:
            self._matchers[new.row] = NgramMatcher()

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        drafts = []
        for row, tokens, min_acceptance in requests:
            matcher = self._matchers[row]
            matcher.catch_up(tokens, most_searched=MOST_SEARCHED_TOKENS // len(requests))
            drafts.append(matcher.draft(tokens, min_acceptance))
        return drafts


class NgramMatcher:
    """Finds the latest place where one sequence's last tokens occurred before, and guesses that it goes on the same.

    How often matches of each length go on is learnt from the sequence itself, whether or not they were drafted.
    """

    def __init__(self) -> None:
        self._text = ""  # A character for each token, since strings are searched quickly.
        self._match_end = 0  # The text before this position ends as the sequence does,
        self._match_length = 0  # for this many tokens.
        self._chances = list(PRIOR_CHANCES)

    def catch_up(self, tokens: Sequence[int], most_searched: int) -> None:
        """Take in the tokens that are new. If `most_searched` is too few for all the text, its end is searched."""
        first = len(self._text)
        if len(tokens) - first > MOST_LEARNT_TOKENS:
            self._text += as_text(tokens[first:])
            self._match_length = 0
            first = len(tokens) - MOST_LEARNT_TOKENS
        else:
            self._text += "".join(map(chr, tokens[first:]))
        for position in range(first, len(tokens)):
            self._advance(position, lookback=most_searched // (len(tokens) - first))

    def draft(self, tokens: Sequence[int], min_acceptance: Sequence[float]) -> Draft:
        draft = Draft(tokens=[], chances=[])
        period = len(tokens) - self._match_end  # A draft that reaches the sequence's end starts over.
        chance = 1.0
        for offset, needed in enumerate(min_acceptance):
            chance *= self._chances[min(self._match_length + offset, LONGEST_LEARNT)]
            if chance <= needed or chance <= LEAST_CHANCE:
                break
            draft.tokens.append(tokens[self._match_end + offset % period])
            draft.chances.append(chance)
        return draft

    def _advance(self, position: int, lookback: int) -> None:
        """Learn whether the match foretold the token at this position, and find a match that ends with that token."""
        if self._match_length:
            went_on = self._text[self._match_end] == self._text[position]
            length = min(self._match_length, LONGEST_LEARNT)
            outcome = 1.0 if went_on else 0.0
            self._chances[length] += LEARNING_RATE * (outcome - self._chances[length])
            if went_on and self._match_length >= LONGEST_NGRAM:
                self._match_end += 1
                self._match_length += 1
                return
        self._search(position + 1, lookback)

    def _search(self, end: int, lookback: int) -> None:
        """A longer n-gram cannot occur later than a shorter one did, so all lengths together take one pass."""
        start = max(0, end - lookback)
        self._match_end = end - 1
        self._match_length = 0
        for length in range(1, min(LONGEST_NGRAM, end) + 1):
            found = self._text.rfind(self._text[end - length : end], start, self._match_end)
            if found < 0:
                return
            self._match_end = found + length
            self._match_length = length


def as_text(tokens: Sequence[int]) -> str:
    """Each token as the character with its number, without a Python loop."""
    text: str = np.array(tokens, np.uint32).view(f"U{len(tokens)}").item()
    return text.ljust(len(tokens), "\0")  # NumPy drops zeros at the end.
