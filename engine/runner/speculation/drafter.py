"""All that the runner knows of speculative decoding.

A draft is a few guessed tokens that follow a sequence's last token. The step computes them too, and samples at each.
A drafted token is accepted if the sampler drew the same token in its place.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol

from torch import Tensor

from chairlift.engine.messages import NewRequest, Step, StepResult
from chairlift.engine.model.model import Model
from chairlift.engine.runner.in_flight import InFlightStep, RequestState
from chairlift.engine.runner.input_batch import PreparedInputs


class Drafts(NamedTuple):
    """One step's drafts. The drafted tokens are already appended to each request's tokens."""

    lengths: Mapping[int, int] = MappingProxyType({})  # The number of drafted tokens in each row that has a draft.
    read: Callable[[], Mapping[int, list[int]]] = dict  # Gives each row's tokens. It may have to wait for the device.
    on_device: Tensor | None = None  # [rows with a draft, length], if the tokens were guessed on the device.
    # [rows], on the device: how many drafted tokens the previous step rejected, if the host has not read that yet.
    # The host counts those tokens as computed, so this step's positions must be lowered by that many.
    rejected_counts: Tensor | None = None


NO_DRAFTS = Drafts()


class Drafter(Protocol):
    """The runner calls `draft`, `verify` and `accept` for every step, even for a step with prompts and no drafts."""

    def instrument(self, model: Model) -> Model:
        """Returns the model that the runner should run: the given one, or a copy that saves activations for drafts."""

    def record(self, caches: list[Tensor], draft_caches: list[Tensor], is_memory_trial: bool) -> None: ...

    def add_request(self, new: NewRequest, state: RequestState) -> None: ...

    def must_wait(self, step: Step) -> bool:
        """Whether the runner must wait for the step that is running before it prepares `step`."""

    def draft(self, step: Step) -> Drafts:
        """Called before the step's inputs are prepared."""

    def verify(self, inputs: PreparedInputs, output: Tensor) -> None:
        """Queue the device's work on the drafts, given the sampler's `output`. This must not wait for the device."""

    def accept(self, in_flight: InFlightStep, result: StepResult) -> Mapping[int, range]:
        """Called once the step has ended. For each drafted row, returns where the sampler's output has its tokens."""


class NoDrafter:
    def instrument(self, model: Model) -> Model:
        return model

    def record(self, caches: list[Tensor], draft_caches: list[Tensor], is_memory_trial: bool) -> None:
        pass

    def add_request(self, new: NewRequest, state: RequestState) -> None:
        pass

    def must_wait(self, step: Step) -> bool:
        return False

    def draft(self, step: Step) -> Drafts:
        return NO_DRAFTS

    def verify(self, inputs: PreparedInputs, output: Tensor) -> None:
        pass

    def accept(self, in_flight: InFlightStep, result: StepResult) -> Mapping[int, range]:
        return {}
