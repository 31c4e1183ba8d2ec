"""The model runner's part in speculative decoding: asking the drafter, and deciding whether drafts are worth a wait.

A GPU is given its next step while it runs one. But drafting needs the last step's tokens, and the step after a draft
needs to know how much of it was accepted. The device stands idle while the host prepares such a step.
"""

from collections.abc import Mapping

from chairlift.engine.messages import Step, StepResult
from chairlift.engine.runner.drafters.interface import Draft, Drafter, DraftRequest
from chairlift.engine.runner.request_state import RequestState

WAIT_PREMIUM = 1.3  # The idle time leaves out a part of the wait: launching the step's graph.
LEARNING_RATE = 0.25
MOST_RISE = 0.1  # A wait counts as at most twice the usual one plus this share of a step, so a hiccup changes little.
DECAY = 0.999  # For each step that does not wait, so that a cost that has come to be too high is measured again.


class Speculator:
    def __init__(self, drafter: Drafter, states: Mapping[int, RequestState]) -> None:
        """`states` is the model runner's own table, by row."""
        self.drafter = drafter
        self._states = states
        self._decode_seconds = 0.0  # Of the last step without a prompt.
        self._wait_seconds = 0.0  # How long the device idles before a step that waits. A CPU has no such steps.

    def is_worth_waiting(self, step: Step) -> bool:
        """While the last step runs: whether to wait for it, and then draft. That makes the next step wait as well.

        The drafts cannot be known yet, so they are taken to be as good as those for the tokens so far.
        """
        return self._saved_seconds(step, self._propose(step)) > 2 * WAIT_PREMIUM * self._wait_seconds

    def draft(self, step: Step) -> dict[int, list[int]]:
        """When no step runs: the drafted tokens by row, or none if they would not pay for the next step's wait."""
        drafts = self._propose(step)
        if self._wait_seconds and self._saved_seconds(step, drafts) <= WAIT_PREMIUM * self._wait_seconds:
            return {}
        return {row: draft.tokens for row, draft in drafts.items() if draft.tokens}

    def observe(self, step: Step, result: StepResult, waited: bool) -> None:
        if not step.chunks:
            self._decode_seconds = result.seconds
        if not waited:
            self._wait_seconds *= DECAY
        elif not step.chunks:
            seconds = min(result.idle_seconds, 2 * self._wait_seconds + MOST_RISE * result.seconds)
            self._wait_seconds += LEARNING_RATE * (seconds - self._wait_seconds)

    def _saved_seconds(self, step: Step, drafts: Mapping[int, Draft]) -> float:
        """For the whole batch. An accepted token saves one row's share of a step, less the cost of checking it."""
        tokens = 0.0
        for draft in drafts.values():
            tokens += sum(draft.chances) - sum(step.min_acceptance[: len(draft.chances)])
        return tokens * self._decode_seconds / len(step.decodes)

    def _propose(self, step: Step) -> dict[int, Draft]:
        requests = []
        for row, budget in step.draft_budget.items():
            state = self._states[row]
            if not state.constraint and not state.failure:
                requests.append(DraftRequest(row, state.tokens, step.min_acceptance[:budget]))
        try:
            drafts = self.drafter.propose(requests)
        except Exception:
            drafts = [self._propose_alone(request) for request in requests]
        return {request.row: draft for request, draft in zip(requests, drafts, strict=True)}

    def _propose_alone(self, request: DraftRequest) -> Draft:
        """After the drafter has raised on a batch, this finds the request that is to blame."""
        try:
            (draft,) = self.drafter.propose([request])
        except Exception as error:
            self._states[request.row].fail(error)
            return Draft(tokens=[], chances=[])
        return draft
