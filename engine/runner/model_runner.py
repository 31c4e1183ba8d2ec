"""Runs the scheduler's steps. For each step, it prepares the inputs, runs the forward pass, and samples.

The runner is made of three parts. The backbone is the decoder or the encoder, with its inputs. The head turns the
backbone's output into tokens, embeddings or scores. The drafter adds guessed tokens, for speculative decoding.
A model that takes images also has a vision tower, which runs before the backbone.
"""

from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import structs
from torch import Tensor

from chairlift.engine.encoded import OutputRules
from chairlift.engine.messages import NewRequest, Step, StepResult
from chairlift.engine.model.lora import LoraSlots
from chairlift.engine.protocol import Options
from chairlift.engine.runner.grammars import Grammars
from chairlift.engine.runner.in_flight import InFlightStep, RequestState
from chairlift.engine.runner.input_batch import PreparedInputs
from chairlift.engine.runner.speculation.drafter import Drafter, Drafts
from chairlift.engine.runner.tower_runner import TowerRunner
from chairlift.kernels.interface import Kernels


class Backbone(Protocol):
    kernels: Kernels
    lora: LoraSlots | None

    def record(self, caches: list[Tensor], is_memory_trial: bool) -> None: ...

    def add_request(self, new: NewRequest) -> None: ...

    def set_blocks(self, step: Step) -> None: ...

    def prepare(self, step: Step, drafts: Drafts) -> PreparedInputs:
        """Send the step's inputs to the device."""

    def forward(self, inputs: PreparedInputs, host_work: Callable[[], None] | None) -> Tensor:
        """Start the forward pass, then call `host_work`. Returns a row for each position to sample, plus padding."""


class Head(Protocol):
    def record(self, is_memory_trial: bool) -> None: ...

    def work_during_forward(
        self, inputs: PreparedInputs, drafts: Drafts, states: Mapping[int, RequestState], wait: Callable[[], None]
    ) -> Callable[[], None] | None:
        """What the host must do while the forward pass runs. `wait` brings `states` up to date with earlier steps."""

    def run(self, model_output: Tensor, inputs: PreparedInputs) -> Tensor:
        """Turn the backbone's output into what the host will read: [samples, width] float32."""

    def read(self, in_flight: InFlightStep, accepted_samples: Mapping[int, range], result: StepResult) -> None:
        """Fill in an ended step's result. `accepted_samples`, from `Drafter.accept`, says which output rows to keep."""


class ModelRunner:
    """`launch` returns as soon as a GPU has been given the step, and `collect` gives the result later."""

    def __init__(
        self, backbone: Backbone, head: Head, drafter: Drafter, grammars: Grammars, tower: TowerRunner | None = None
    ) -> None:
        self.kernels = backbone.kernels
        self.lora = backbone.lora
        self.grammars = grammars
        self.tower = tower
        # What the cache on disk stores: each cache group's tensors, and then the vision tower's embedding cache.
        self.caches_by_group: list[list[Tensor]] = []
        self._backbone = backbone
        self._head = head
        self._drafter = drafter
        self._device = self.kernels.device
        self._states: dict[int, RequestState] = {}  # By row: the place in the batch that a running sequence holds.
        self._in_flight: deque[InFlightStep] = deque()
        self._results: list[StepResult] = []
        self._last_end = self._device.mark()

    def record(self, caches: list[Tensor], draft_caches: Sequence[Tensor] = (), is_memory_trial: bool = False) -> None:
        """Capture the work that steps replay (CUDA graphs on a GPU). `is_memory_trial` only measures their memory."""
        self._backbone.record(caches, is_memory_trial)
        self._head.record(is_memory_trial)
        self._drafter.record(caches, list(draft_caches), is_memory_trial)

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def launch(self, step: Step) -> None:
        inputs, drafts = self._prepare(step)

        start = self._device.mark()  # Marked after `_prepare`, so that the wait for the inputs counts as idle time.
        tower_end = None
        if self.tower and step.tower_pieces:
            self.tower.run(step.tower_pieces)
            tower_end = self._device.mark()
        host_work = self._head.work_during_forward(inputs, drafts, self._states, self._wait_for_all_steps)
        model_output = self._backbone.forward(inputs, host_work)

        output = self._head.run(model_output, inputs)
        self._drafter.verify(inputs, output)

        host_output = self._device.read_back(output)
        end = self._device.mark()
        states = [self._states[row] for row in step.decodes + [row for row, _ in step.chunks]]
        self._in_flight.append(InFlightStep(step, states, inputs, host_output, self._last_end, start, end, tower_end))
        self._last_end = end

    def collect(self, wait: bool = False) -> list[StepResult]:
        """The results that are ready, in order. With `wait`, the results of all steps that have been launched."""
        self._finish_steps(wait)
        results, self._results = self._results, []
        return results

    def _prepare(self, step: Step) -> tuple[PreparedInputs, Drafts]:
        self._finish_steps(wait=False)
        if self._in_flight and self._drafter.must_wait(step):
            self._wait_for_all_steps()
        for new in step.new_requests:
            self._add_request(new)
        self._backbone.set_blocks(step)
        drafts = self._drafter.draft(step)
        return self._backbone.prepare(step, drafts), drafts

    def _add_request(self, new: NewRequest) -> None:
        state = RequestState(new.request, array("i", new.tokens), new.rules.eos_token_ids, new.options)
        self._states[new.row] = state
        self._drafter.add_request(new, state)
        try:
            state.constraint = self.grammars.constraint_for(new)
            self._backbone.add_request(new)
        except Exception as error:
            state.fail(error)
            # The prompt must still be computed, because the prefix cache already offers its blocks to other requests.
            self._backbone.add_request(structs.replace(new, options=Options(), rules=OutputRules()))

    def _wait_for_all_steps(self) -> None:
        self._finish_steps(wait=True)

    def _finish_steps(self, wait: bool) -> None:
        while self._in_flight and (wait or self._in_flight[0].end.query()):
            in_flight = self._in_flight.popleft()
            result = in_flight.wait_for_end()
            accepted_samples = self._drafter.accept(in_flight, result)
            self._head.read(in_flight, accepted_samples, result)
            in_flight.settle(result)
            self._results.append(result)
