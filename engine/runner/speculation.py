"""The model runner's part in speculative decoding: getting a step's drafts, and deciding whether they are worth a wait.

A GPU is given its next step while it runs one. But drafting on the host needs the last step's tokens, and the step
after it needs to know how much was accepted. The device stands idle while the host prepares such a step.
"""

from collections.abc import Iterable, Mapping

from torch import Tensor

from chairlift.engine.messages import Capacity, Step, StepResult
from chairlift.engine.runner.drafters.draft import Draft
from chairlift.engine.runner.drafters.draft_model import DraftModel
from chairlift.engine.runner.drafters.on_device import DeviceDrafter
from chairlift.engine.runner.drafters.on_host import HostDrafter
from chairlift.engine.runner.drafts import NO_DRAFTS, Drafts, HostDrafts
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.runner.request_state import RequestState
from chairlift.kernels.paging import BLOCK_SIZE

MOST_SEARCHED_TOKENS = 1 << 20  # For n-grams, by all rows together. That takes a millisecond or two.
SAMPLED_ROWS = 16  # About this many stand for a large batch, in deciding whether to wait for it.
WAIT_PREMIUM = 1.3  # The idle time leaves out a part of the wait: launching the step's graph.
LEARNING_RATE = 0.25
MOST_RISE = 0.1  # A wait counts as at most twice the usual one plus this share of a step, so a hiccup changes little.
DECAY = 0.999  # For each step that does not wait, so that a cost that has come to be too high is measured again.


def drafts_on_device(capacity: Capacity) -> bool:
    return capacity.device != "cpu"


class Speculator:
    def __init__(
        self,
        input_batch: InputBatch,
        states: Mapping[int, RequestState],
        capacity: Capacity,
        draft_model: DraftModel | None,
    ) -> None:
        """`states` is the model runner's own table, by row."""
        self._tables = input_batch.tables
        self._states = states
        # The scheduler takes a full block's recurrent state for a snapshot, so a step must end on each block's edge.
        self._stops_at_block_edges = capacity.has_recurrent_cache
        self._model_drafter: HostDrafter | DeviceDrafter | None = None
        if draft_model and drafts_on_device(capacity):
            self._model_drafter = DeviceDrafter(draft_model, input_batch, self._stops_at_block_edges)
        elif draft_model:
            self._model_drafter = HostDrafter(draft_model, self._tables, states)
        self._decode_seconds = 0.0  # Of the last step without a prompt.
        self._wait_seconds = 0.0  # How long the device idles before a step that waits. A CPU has no such steps.

    def is_worth_waiting(self, step: Step) -> bool:
        """While the last step runs: whether to wait for it, and then draft. That makes the next step wait as well.

        The drafts cannot be known yet, so they are taken to be as good as those for the tokens so far.
        """
        if step.draft_work:
            return isinstance(self._model_drafter, HostDrafter)
        if not step.draft_budget:
            return False
        stride = max(1, len(step.draft_budget) // SAMPLED_ROWS)
        sample = self._draft_on_host(step, list(step.draft_budget)[::stride])
        return stride * self._saved_seconds(step, sample) > 2 * WAIT_PREMIUM * self._wait_seconds

    def draft(self, step: Step, is_ahead: bool, rejected: Tensor | None) -> Drafts:
        """`is_ahead` says that a step is still running, and `rejected` is for the drafts that it checks."""
        if step.draft_work and isinstance(self._model_drafter, DeviceDrafter):
            budgets = {row: budget for row, budget in step.draft_budget.items() if self._states[row].can_draft}
            return self._model_drafter.draft(step.draft_work, budgets, step.min_acceptance, rejected)
        if is_ahead or not (step.draft_budget or step.draft_work):
            return NO_DRAFTS
        drafts = self._draft_on_host(step, step.draft_budget)
        if self._wait_seconds and self._saved_seconds(step, drafts) <= WAIT_PREMIUM * self._wait_seconds:
            return NO_DRAFTS  # They would not pay for the next step's wait.
        tokens = {row: draft.tokens for row, draft in drafts.items() if draft.tokens}
        for row, drafted in tokens.items():
            self._tables.set_draft(row, len(self._states[row].tokens), drafted)
        return HostDrafts(tokens)

    def observe(self, step: Step, result: StepResult, waited: bool) -> None:
        if step.draft_work and isinstance(self._model_drafter, HostDrafter):
            self._model_drafter.observe(result)
        if not step.chunks:
            self._decode_seconds = result.seconds
        if not waited:
            self._wait_seconds *= DECAY
        elif not step.chunks:
            seconds = min(result.idle_seconds, 2 * self._wait_seconds + MOST_RISE * result.seconds)
            self._wait_seconds += LEARNING_RATE * (seconds - self._wait_seconds)

    def _saved_seconds(self, step: Step, drafts: Mapping[int, Draft]) -> float:
        """For the whole batch. An accepted token saves one row's share of a step, less the cost of checking it."""
        return sum(draft.gain for draft in drafts.values()) * self._decode_seconds / len(step.decodes)

    def _draft_on_host(self, step: Step, rows: Iterable[int]) -> dict[int, Draft]:
        drafts = {}
        most_searched = MOST_SEARCHED_TOKENS // len(step.decodes)
        for row in rows:
            state = self._states[row]
            budget = step.draft_budget[row]
            if self._stops_at_block_edges:
                budget = min(budget, -len(state.tokens) % BLOCK_SIZE)
            if budget and state.can_draft:
                with state.failing_alone():
                    drafts[row] = Draft(state, step.min_acceptance[:budget], most_searched)
        if step.draft_work and isinstance(self._model_drafter, HostDrafter):
            self._model_drafter.extend(step.draft_work, drafts)
        for draft in drafts.values():
            with draft.state.failing_alone():
                draft.add_free_guesses()
        return drafts
