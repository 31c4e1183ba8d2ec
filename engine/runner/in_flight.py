"""What the host remembers of the sequences in the batch, and of the steps that the device has been given."""

import contextlib
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.errors import as_request_error
from chairlift.engine.messages import Step, StepResult
from chairlift.engine.protocol import Failure, Options
from chairlift.engine.runner.constraint import Constraint
from chairlift.engine.runner.input_batch import PreparedInputs
from chairlift.kernels.devices import Mark


@dataclass(slots=True, eq=False)
class RequestState:
    request: int
    tokens: "array[int]"  # The prompt, and the output that the host has read. The device may have more.
    eos_token_ids: list[int]
    options: Options
    constraint: Constraint | None = None
    failure: Failure | None = None

    def fail(self, error: Exception) -> None:
        """The next step result reports the failure. The sequence keeps running until the scheduler ends it."""
        self.failure = as_request_error(error, "executor", self.request).as_event(None)

    @contextlib.contextmanager
    def isolating_errors(self) -> Iterator[None]:
        """An exception inside the block fails this request, and no other."""
        try:
            yield
        except Exception as error:
            self.fail(error)


class InFlightStep(NamedTuple):
    """A step that the device has been given, and whose result the host has not read yet."""

    step: Step
    states: list[RequestState]  # Decodes, then prefills. Kept here because batch rows may have been reassigned.
    inputs: PreparedInputs
    output: NDArray[np.float32]  # The samples, or the pooled output. Valid only once the device has passed `end`.
    # The host does not see a GPU start or end a step, so steps are timed by marks (CUDA events) in its queue.
    previous_end: Mark
    start: Mark
    end: Mark
    tower_end: Mark | None = None  # Set if the step began with work of the vision tower.

    def wait_for_end(self) -> StepResult:
        """Wait for the device to finish the step. The result has the step's timings, and no tokens yet."""
        self.end.synchronize()
        tower_seconds = self.start.elapsed_time(self.tower_end) / 1e3 if self.tower_end else 0.0
        return StepResult(
            number=self.step.number,
            tokens=[],
            seconds=self.start.elapsed_time(self.end) / 1e3 - tower_seconds,
            tower_seconds=tower_seconds,
            idle_seconds=self.previous_end.elapsed_time(self.start) / 1e3,
            ended=time.time(),
        )

    def settle(self, result: StepResult) -> None:
        """Add the result's tokens to the sequences, and the sequences' failures to the result."""
        for index, state in enumerate(self.states):
            state.tokens.fromlist(result.tokens[index])
            if state.failure:
                result.failures[state.request] = state.failure
                if index not in result.broken:  # `broken` lists the sequences that the scheduler must end.
                    result.broken.append(index)
