"""Speculative decoding with a draft model or head on a CPU, where Python sees each guess (a proposed token) at once.

So drafting can stop when the model is unsure, follow a grammar, and take an n-gram's guess where that is better.
A row is a sequence's place in the batch, and a draft is the guesses that the target model will verify for that row.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from chairlift.engine.messages import MAX_GUESSED_TOKENS, DraftWork, StepResult
from chairlift.engine.runner.in_flight import InFlightStep, RequestState
from chairlift.engine.runner.masks import MaskTask, fill_masks
from chairlift.engine.runner.row_tables import RowTables
from chairlift.engine.runner.speculation.guessing_model import DraftRun, GuessingModel
from chairlift.engine.runner.speculation.ngram import Guess
from chairlift.engine.runner.speculation.row_draft import RowDraft, common_prefix_length
from chairlift.kernels import fields

PROBABILITY_BINS = 8
LEARNING_RATE = 0.03


class GuessKind(NamedTuple):
    """The chance that a guess is accepted is learnt separately for each kind of guess."""

    probability_bin: int  # How sure the draft model was, from 0 to PROBABILITY_BINS - 1.
    is_sampled: bool  # Not greedy. Both models use the same random numbers, so even an unlikely guess may be right.
    is_masked: bool  # A grammar applies. The probability was computed before the grammar's mask, so it is too low.

    @property
    def prior_chance(self) -> float:
        """A small model agrees with a large one about as often as its own probability says."""
        probability = (self.probability_bin + 0.5) / PROBABILITY_BINS
        min_chance = 0.3 if self.is_sampled or self.is_masked else 0.05
        return min_chance + (1 - min_chance) * probability


class ModelGuess(NamedTuple):
    offset: int  # The position in the draft that the guess was for, whether or not it was added.
    token: int
    kind: GuessKind


@dataclass(slots=True)
class DraftAttempt:
    """The draft model's work on one row's draft. Not every guess joins the draft."""

    row: int
    draft: RowDraft
    length: int  # The sequence's length, without the draft.
    cached_drafts: int = 0  # How many drafted tokens are in the draft model's cache.
    guesses: list[ModelGuess] = field(default_factory=list)
    can_grow: bool = True  # False once a guess has been left out of the draft.

    @property
    def wants_guess(self) -> bool:
        return self.can_grow and len(self.draft.tokens) < MAX_GUESSED_TOKENS


class HostGuesser:
    def __init__(self, model: GuessingModel, tables: RowTables) -> None:
        self._model = model
        self._tables = tables
        self._chance_by_kind: dict[GuessKind, float] = {}
        self._attempts: list[DraftAttempt] = []  # These belong to the step that is running.
        # The scheduler does not know that the draft model's cache already holds some accepted drafted tokens.
        # This is the position where those tokens end, so that the next pass can start there.
        self._cached_draft_ends: dict[RequestState, int] = {}

    def extend(self, work: DraftWork, states: Mapping[int, RequestState], drafts: Mapping[int, RowDraft]) -> None:
        """Extend the drafts. One pass fills the draft model's cache, and more run while they are worth their time."""
        runs = [DraftRun(*chunk, samples=0) for chunk in work.chunks]
        self._attempts = []
        for row, cached_tokens in work.rows.items():
            length = len(states[row].tokens)
            start = max(cached_tokens, self._cached_draft_ends.get(states[row], 0))
            runs.append(DraftRun(row, start, length - start, samples=1 if row in drafts else 0))
            if row in drafts:
                self._attempts.append(DraftAttempt(row, drafts[row], length))
        attempts = self._attempts
        self._run_guessing_pass(runs, attempts, work.acceptance, is_tentative=False)
        while True:
            attempts = [each for each in attempts if each.wants_guess and each.draft.gain_from(work.acceptance)]
            if sum(each.draft.gain_from(work.acceptance) for each in attempts) <= work.min_gain:
                return
            runs = [self._stage_uncached_drafts(each) for each in attempts]
            self._run_guessing_pass(runs, attempts, work.acceptance, is_tentative=True)

    def observe(self, in_flight: InFlightStep, result: StepResult) -> None:
        """Learn from the tokens that the target model drew, and count the right and wrong guesses in the result."""
        tokens = in_flight.output[:, fields.TOKEN].astype(np.int64)
        self._cached_draft_ends = {}
        for attempt in self._attempts:
            drawn = tokens[in_flight.inputs.sample_rows == attempt.row].tolist()
            accepted_count = common_prefix_length(attempt.draft.tokens, drawn[:-1])
            self._cached_draft_ends[attempt.draft.state] = attempt.length + min(attempt.cached_drafts, accepted_count)
            for offset, token, kind in attempt.guesses:
                if offset > accepted_count:
                    break
                is_right = token == drawn[offset]
                self._chance_by_kind[kind] = self._chance(kind) + LEARNING_RATE * (is_right - self._chance(kind))
                result.right_guesses += is_right
                result.wrong_guesses += not is_right
        self._attempts = []

    def _chance(self, kind: GuessKind) -> float:
        return self._chance_by_kind.get(kind) or kind.prior_chance

    def _stage_uncached_drafts(self, attempt: DraftAttempt) -> DraftRun:
        """Returns the drafted tokens that the draft model has not cached, as a run. A recurrent model caches none."""
        tokens = attempt.draft.tokens
        start = attempt.cached_drafts
        if not self._model.is_recurrent:
            attempt.cached_drafts = len(tokens)
        self._tables.set_draft(attempt.row, attempt.length, tokens)
        return DraftRun(attempt.row, attempt.length + start, len(tokens) - start)

    def _run_guessing_pass(
        self, runs: list[DraftRun], attempts: list[DraftAttempt], acceptance: float, is_tentative: bool
    ) -> None:
        """Run one pass of the draft model, which gives a guess for each attempt."""
        sampling = self._model.load(runs, is_tentative, for_host=True)
        host_work = functools.partial(self._fill_masks, attempts) if sampling[:, fields.MASKED].any() else None
        output = self._model.device.read_back(self._model.run(host_work))
        self._model.device.mark().synchronize()
        tokens = output[:, fields.TOKEN].astype(np.int64).tolist()
        probabilities = np.nan_to_num(np.exp(output[:, fields.LOGPROB])).tolist()
        is_sampled = (sampling[:, fields.TEMPERATURE] > 0).tolist()
        for sample, attempt in enumerate(attempts):
            attempt.can_grow = False
            with attempt.draft.state.isolating_errors():
                self._add_best_guess(attempt, tokens[sample], probabilities[sample], is_sampled[sample])
                attempt.draft.add_guesses_without_model(min_chance=acceptance)

    def _add_best_guess(self, attempt: DraftAttempt, token: int, probability: float, is_sampled: bool) -> None:
        """Add the model's guess to the draft, unless the grammar or the n-grams have a likelier guess."""
        draft = attempt.draft
        kind = GuessKind(
            probability_bin=min(int(probability * PROBABILITY_BINS), PROBABILITY_BINS - 1),
            is_sampled=is_sampled,
            is_masked=draft.state.constraint is not None,
        )
        attempt.guesses.append(ModelGuess(len(draft.tokens), token, kind))
        from_model = Guess(token, self._chance(kind))
        without_model = draft.guess_without_model()
        attempt.can_grow = draft.add(without_model if without_model.chance > from_model.chance else from_model)

    def _fill_masks(self, attempts: list[DraftAttempt]) -> None:
        inputs = self._model.inputs
        masks = zip(attempts, inputs.masks, strict=False)
        fill_masks(MaskTask(attempt.draft.state, attempt.draft.tokens, mask) for attempt, mask in masks)
        inputs.send_masks()
