"""The speculative tokens for one sequence (one row of the batch), while Python code is still choosing them."""

import operator
from collections.abc import Sequence
from itertools import takewhile

from chairlift.engine.runner.in_flight import RequestState
from chairlift.engine.runner.speculation.ngram import Guess, Lookahead

MIN_CHANCE = 0.075  # A token with a lower chance of acceptance is never drafted, however cheap it is to verify.


class RowDraft:
    """The draft grows a token at a time, for as long as the next token is likely enough to pay for being checked."""

    def __init__(self, state: RequestState, ngrams: Lookahead, min_acceptance: Sequence[float]) -> None:
        """`min_acceptance[i]` is the chance of acceptance at which verifying draft token i breaks even."""
        self.state = state
        self.tokens: list[int] = []
        self.gain = 0.0  # The expected accepted tokens, minus the tokens that the verifying time could have made.
        self._ngrams = ngrams
        self._min_acceptance = min_acceptance
        self._whole_draft_chance = 1.0  # The probability that the whole draft is accepted.

    def gain_from(self, chance: float) -> float:
        """What one more token with this chance would add to `gain`, or zero if the token would not pay."""
        if len(self.tokens) == len(self._min_acceptance) or self._whole_draft_chance * chance <= MIN_CHANCE:
            return 0.0
        return max(0.0, self._whole_draft_chance * chance - self._min_acceptance[len(self.tokens)])

    def add(self, guess: Guess) -> bool:
        """Returns whether the guess was added. An end token is never added, because no token can follow it."""
        state = self.state
        gain = self.gain_from(guess.chance)
        if not gain or guess.token in state.eos_token_ids:
            return False
        if state.constraint and not state.constraint.allows(state.tokens, [*self.tokens, guess.token]):
            return False
        self.tokens.append(guess.token)
        self._ngrams.follow(guess.token)
        self.gain += gain
        self._whole_draft_chance *= guess.chance
        return True

    def guess_without_model(self) -> Guess:
        """The best guess that needs no model: the token that the grammar forces, or else the n-grams' suggestion."""
        state = self.state
        forced = state.constraint.forced_tokens(state.tokens, self.tokens) if state.constraint else []
        return Guess(forced[0], chance=1.0) if forced else self._ngrams.guess()

    def add_guesses_without_model(self, min_chance: float = 0.0) -> None:
        while (guess := self.guess_without_model()).chance > min_chance and self.add(guess):
            pass


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))
