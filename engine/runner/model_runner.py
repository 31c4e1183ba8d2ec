"""Runs the scheduler's steps: prepares the inputs, replays the model and the sampler, and reads the results."""

import functools
from array import array
from collections import deque

import numpy as np
from msgspec import structs
from torch import Tensor

from chairlift.engine.encoded import Rules
from chairlift.engine.messages import Capacity, NewRequest, Step, StepResult
from chairlift.engine.model.model import Model
from chairlift.engine.protocol import Options
from chairlift.engine.runner.drafters.interface import Drafter
from chairlift.engine.runner.grammars import Grammars
from chairlift.engine.runner.input_batch import NO_DRAFTS, InputBatch, PreparedInputs
from chairlift.engine.runner.masks import MaskFiller
from chairlift.engine.runner.recorded_model import RecordedModel
from chairlift.engine.runner.request_state import RequestState
from chairlift.engine.runner.results import InFlightStep
from chairlift.engine.runner.speculation import Speculator
from chairlift.kernels import fields


class ModelRunner:
    """`launch` returns as soon as a GPU has been given the step. Only drafts and masks wait for the step before."""

    def __init__(
        self, model: Model, capacity: Capacity, vocabulary: int, grammars: Grammars, drafter: Drafter | None = None
    ) -> None:
        self.kernels = model.kernels
        self.grammars = grammars
        self._device = model.kernels.device
        self._input_batch = InputBatch(self._device, capacity, vocabulary, model.span_tokens)
        self._recorded = RecordedModel(model, self._input_batch, capacity, vocabulary)
        self._states: dict[int, RequestState] = {}  # By row.
        self._speculator = Speculator(drafter, self._states) if drafter else None
        self._in_flight: deque[InFlightStep] = deque()
        self._results: list[StepResult] = []
        self._last_end = self._device.mark()

    def rehearse(self, caches: list[Tensor]) -> None:
        self._recorded.rehearse(caches)

    def record(self, caches: list[Tensor]) -> None:
        self._recorded.record(caches)

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def launch(self, step: Step) -> None:
        waited = False
        drafts = NO_DRAFTS
        if self._speculator:
            self._speculator.drafter.begin_step(step)
            waited = self._wait_for_drafts(self._speculator, step)
            if step.draft_budget and not self._in_flight:
                drafts = self._speculator.draft(step)
        for new in step.new_requests:
            self._add_request(new)
        inputs = self._input_batch.prepare(step, drafts)

        start = self._device.mark()  # Any time that the device has spent waiting for the above counts as idle.
        has_masks = inputs.sampling[:, fields.MASKED].any()
        fill_masks = functools.partial(self._fill_masks, inputs) if has_masks else None
        self._recorded.forward(inputs.tokens, inputs.has_spans, meanwhile=fill_masks)
        samples = len(inputs.sampling)
        if samples:
            self._sample(samples)
        output = self._device.read_back(self._recorded.output[:samples])
        end = self._device.mark()

        rows = step.decodes + [row for row, _ in step.chunks]
        in_flight = InFlightStep(
            step=step,
            states=[self._states[row] for row in rows],
            drafts=drafts,
            inputs=inputs,
            output=output,
            waited=waited,
            previous_end=self._last_end,
            start=start,
            end=end,
        )
        self._in_flight.append(in_flight)
        self._last_end = end

    def collect(self, wait: bool = False) -> list[StepResult]:
        """The results that are ready, in order. With `wait`, that is all of them."""
        self._finish_steps(wait)
        results = self._results
        self._results = []
        return results

    def _add_request(self, new: NewRequest) -> None:
        state = RequestState(new.request, array("i", new.tokens), new.rules.eos_token_ids)
        self._states[new.row] = state
        try:
            state.constraint = self.grammars.constraint_for(new)
            self._input_batch.add_request(new)
        except Exception as error:
            state.fail(error)
            # Its chunks must still be computed, because the prefix cache already offers their blocks to others.
            self._input_batch.add_request(structs.replace(new, options=Options(), rules=Rules()))

    def _wait_for_drafts(self, speculator: Speculator, step: Step) -> bool:
        """Wait for the running step if it checks drafts, or in order to draft for this one. Returns whether it did."""
        self._finish_steps(wait=False)
        if not self._in_flight:
            return False
        if self._in_flight[-1].drafts or (step.draft_budget and speculator.is_worth_waiting(step)):
            self._finish_steps(wait=True)
            return True
        return False

    def _fill_masks(self, inputs: PreparedInputs) -> None:
        """A mask depends on the last step's token. It is filled while the forward pass runs."""
        self._finish_steps(wait=True)
        is_masked = np.logical_and(inputs.sampling[:, fields.MASKED], inputs.sampling[:, fields.ADJUSTED])
        MaskFiller().fill(
            (self._states[inputs.sample_rows.item(sample)], self._input_batch.masks[sample])
            for sample in np.flatnonzero(is_masked).tolist()
        )
        self._input_batch.send_masks(len(inputs.sampling))

    def _sample(self, samples: int) -> None:
        self._recorded.sample(samples)

    def _finish_steps(self, wait: bool) -> None:
        while self._in_flight and (wait or self._in_flight[0].end.query()):
            in_flight = self._in_flight.popleft()
            result = in_flight.finish()
            self._results.append(result)
            for row in in_flight.drafts:  # Take back the tokens that were rejected.
                self._input_batch.computed[row] = len(self._states[row].tokens) - 1
            if self._speculator:
                self._speculator.observe(in_flight.step, result, in_flight.waited)
