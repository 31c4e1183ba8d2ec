"""Runs the scheduler's steps: prepares the inputs, replays the model and the sampler, and reads the results."""

import functools
from array import array
from collections import deque
from collections.abc import Sequence

import numpy as np
from msgspec import structs
from torch import Tensor

from chairlift.engine.encoded import OutputRules
from chairlift.engine.messages import Capacity, NewRequest, Step, StepResult
from chairlift.engine.model.model import Model
from chairlift.engine.protocol import Options
from chairlift.engine.runner.acceptance import Rejections, count_accepted
from chairlift.engine.runner.drafters.draft_model import DraftModel
from chairlift.engine.runner.drafts import DeviceDrafts, Drafts
from chairlift.engine.runner.grammars import Grammars
from chairlift.engine.runner.input_batch import InputBatch, PreparedInputs
from chairlift.engine.runner.masks import MaskFiller, MaskTask
from chairlift.engine.runner.recorded_model import RecordedModel
from chairlift.engine.runner.request_state import RequestState
from chairlift.engine.runner.results import InFlightStep
from chairlift.engine.runner.row_adapters import RowAdapters
from chairlift.engine.runner.speculation import Speculator
from chairlift.engine.runner.step_marks import StepMarks
from chairlift.engine.runner.tentative_states import TentativeStates
from chairlift.kernels import fields


class ModelRunner:
    """`launch` returns as soon as a GPU has been given the step. Only masks and the host's drafts wait for the last."""

    def __init__(
        self, model: Model, capacity: Capacity, vocabulary: int, grammars: Grammars, draft_model: Model | None = None
    ) -> None:
        self.kernels = model.kernels
        self.grammars = grammars
        self.lora = model.lora
        self._device = model.kernels.device
        inputs = InputBatch(self._device, capacity, vocabulary, model.span_tokens)
        self._input_batch = inputs
        self._tentative_states = None
        if capacity.can_draft and capacity.has_recurrent_cache:
            self._tentative_states = TentativeStates(model, inputs, capacity.max_samples)
            model = self._tentative_states.model
        self._recorded = RecordedModel(model, inputs.batch, capacity, vocabulary)
        self._states: dict[int, RequestState] = {}  # By row.
        self._adapters = RowAdapters(model.lora, capacity.max_num_seqs) if model.lora else None
        self._draft_model = DraftModel(draft_model, inputs, capacity, vocabulary) if draft_model else None
        self._speculator = Speculator(inputs, self._states, capacity, self._draft_model)
        self._rejections = Rejections(self._device, capacity.max_num_seqs)
        self._in_flight: deque[InFlightStep] = deque()
        self._results: list[StepResult] = []
        self._last_end = self._device.mark()

    def rehearse(self, caches: list[Tensor], draft_caches: Sequence[Tensor] = ()) -> None:
        self._recorded.rehearse(caches)
        if self._draft_model:
            self._draft_model.recorded.rehearse(list(draft_caches))

    def record(self, caches: list[Tensor], draft_caches: Sequence[Tensor] = ()) -> None:
        self._recorded.record(caches)
        if self._tentative_states:
            self._tentative_states.record(caches)
        if self._draft_model:
            self._draft_model.recorded.record(list(draft_caches))

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def launch(self, step: Step) -> None:
        waited = self._wait_for_drafts(step)
        for new in step.new_requests:
            self._add_request(new)
        self._input_batch.tables.set_blocks(step.blocks)
        rejected = self._unseen_rejections(step)
        drafts = self._speculator.draft(step, is_ahead=self.busy, rejected=rejected)
        inputs = self._input_batch.prepare(step, drafts.lengths)
        if self._adapters:
            self._adapters.send(self._input_batch.token_rows, inputs.sample_rows)
        if rejected is not None:
            self._input_batch.move_back(rejected)

        start = self._device.mark()  # Any time that the device has spent waiting for the above counts as idle.
        has_masks = inputs.sampling[:, fields.MASKED].any()
        fill_masks = functools.partial(self._fill_masks, inputs, drafts) if has_masks else None
        self._recorded.forward(inputs.tokens, inputs.has_spans, meanwhile=fill_masks)
        samples = len(inputs.sampling)
        if samples:
            self._sample(samples)
        if drafts.lengths:
            self._accept_on_device(inputs, drafts)
        output = self._device.read_back(self._recorded.output[:samples])
        end = self._device.mark()

        rows = step.decodes + [row for row, _ in step.chunks]
        in_flight = InFlightStep(
            step=step,
            states=[self._states[row] for row in rows],
            drafts=drafts,
            draft_passes=self._draft_model.take_passes() if self._draft_model else [],
            inputs=inputs,
            output=output,
            waited=waited,
            marks=StepMarks(previous_end=self._last_end, start=start, end=end),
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
            if self._adapters:
                self._adapters.add_request(new)
            state.constraint = self.grammars.constraint_for(new)
            self._input_batch.add_request(new)
        except Exception as error:
            state.fail(error)
            # Its chunks must still be computed, because the prefix cache already offers their blocks to others.
            self._input_batch.add_request(structs.replace(new, options=Options(), rules=OutputRules()))

    def _wait_for_drafts(self, step: Step) -> bool:
        """Wait for the running step if it checks the host's drafts, or in order to draft. Returns whether it did."""
        self._finish_steps(wait=False)
        if not self._in_flight:
            return False
        running = self._in_flight[-1].drafts
        if (running.lengths and not isinstance(running, DeviceDrafts)) or self._speculator.is_worth_waiting(step):
            self._finish_steps(wait=True)
            return True
        return False

    def _unseen_rejections(self, step: Step) -> Tensor | None:
        """By row, if a step that checks drafts is still running."""
        if not self._in_flight or not self._in_flight[-1].drafts.lengths:
            return None
        self._rejections.forget(new.row for new in step.new_requests)
        return self._rejections.by_row

    def _accept_on_device(self, inputs: PreparedInputs, drafts: Drafts) -> None:
        if isinstance(drafts, DeviceDrafts) or self._tentative_states:
            accepted = count_accepted(drafts, inputs.draft_samples, self._recorded.output, self._device)
            self._rejections.set(drafts.lengths, accepted)
            if self._tentative_states:
                self._tentative_states.commit(inputs.draft_samples, accepted)

    def _fill_masks(self, inputs: PreparedInputs, drafts: Drafts) -> None:
        """A mask depends on the last step's tokens. It is filled while the forward pass runs."""
        self._finish_steps(wait=True)
        drafted = drafts.read()
        is_masked = np.logical_and(inputs.sampling[:, fields.MASKED], inputs.sampling[:, fields.ADJUSTED])
        tasks = []
        for sample in np.flatnonzero(is_masked).tolist():
            row = inputs.sample_rows.item(sample)
            draft = drafted[row][: inputs.draft_samples[row].index(sample)] if row in drafted else []
            tasks.append(MaskTask(self._states[row], draft, self._input_batch.masks[sample]))
        MaskFiller().fill(tasks)
        self._input_batch.send_masks()

    def _sample(self, samples: int) -> None:
        """`ShardedRunner` overrides this, because only its first rank samples."""
        self._recorded.sample(samples)

    def _finish_steps(self, wait: bool) -> None:
        while self._in_flight and (wait or self._in_flight[0].marks.end.query()):
            in_flight = self._in_flight.popleft()
            result = in_flight.finish()
            self._results.append(result)
            for entry, rejected in in_flight.rejected.items():
                row = in_flight.step.decodes[entry]
                if self._states[row] is in_flight.states[entry]:
                    self._input_batch.computed[row] -= rejected
            self._speculator.observe(in_flight.step, result, in_flight.waited)
