"""Runs the scheduler's steps for an embedder or a reranker. It takes the place of `ModelRunner`."""

from collections import deque
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.errors import RequestError
from chairlift.engine.messages import NewRequest, Step, StepResult
from chairlift.engine.protocol import Options
from chairlift.engine.runner.grammars import Grammars
from chairlift.engine.runner.step_marks import StepMarks
from chairlift.engine.weights.pooling_config import Pooling
from chairlift.kernels.interface import Kernels

SMALLEST_LENGTH = 1e-12  # As in torch's `normalize`.
NOT_FINITE = RequestError("The model's output for this request was not finite.", "internal")


class PoolingModel(Protocol):
    def load(self, step: Step) -> list[int]:
        """Send the step to the device. Returns the indices of the chunks that end their prompts."""

    def forward(self) -> Tensor:
        """The first rows of the result are for those chunks."""


class InFlightStep(NamedTuple):
    step: Step
    ending: dict[int, NewRequest]  # By chunk. By the time of the result, their rows may have other holders.
    output: NDArray[np.float32]  # Once the device has passed `marks.end`.
    marks: StepMarks


class PoolingRunner:
    def __init__(self, model: PoolingModel, pooling: Pooling, kernels: Kernels, grammars: Grammars) -> None:
        self.kernels = kernels
        self.grammars = grammars
        self._model = model
        self._pooling = pooling
        self._requests: dict[int, NewRequest] = {}  # By row.
        self._in_flight: deque[InFlightStep] = deque()
        self._last_end = kernels.device.mark()

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def launch(self, step: Step) -> None:
        device = self.kernels.device
        self._requests.update((new.row, new) for new in step.new_requests)
        rows = [row for row, _ in step.chunks]
        ending = {chunk: self._requests.pop(rows[chunk]) for chunk in self._model.load(step)}
        start = device.mark()
        output = device.read_back(self._model.forward()[: len(ending)].float())
        end = device.mark()
        marks = StepMarks(previous_end=self._last_end, start=start, end=end)
        self._in_flight.append(InFlightStep(step, ending, output, marks))
        self._last_end = end

    def collect(self, wait: bool = False) -> list[StepResult]:
        """The results that are ready, in order. With `wait`, that is all of them."""
        results = []
        while self._in_flight and (wait or self._in_flight[0].marks.end.query()):
            results.append(self._finish(self._in_flight.popleft()))
        return results

    def _finish(self, in_flight: InFlightStep) -> StepResult:
        result = in_flight.marks.wait_for_result(in_flight.step.number)
        result.tokens = [[] for _ in in_flight.step.chunks]
        for (chunk, new), values in zip(in_flight.ending.items(), in_flight.output, strict=True):
            if np.isfinite(values).all():
                result.pooled[chunk] = self._answer(values, new.options)
            else:
                result.broken.append(chunk)
                result.failures[new.request] = NOT_FINITE.as_event(None)
        return result

    def _answer(self, output: NDArray[np.float32], options: Options) -> bytes:
        pooling = self._pooling
        values = output[: options.dimensions or None].astype(np.float64)
        normalise = pooling.normalise if options.use_activation is UNSET else options.use_activation
        if normalise and pooling.task == "embed":
            values /= max(np.sqrt(np.square(values).sum()), SMALLEST_LENGTH)
        if not options.dimensions:
            values = values[: pooling.truncate_dim]
        if pooling.sigmoid and options.use_activation is not False:
            values = np.exp(-np.logaddexp(0, -values))  # This form cannot overflow.
        return values.astype("<f4").tobytes()
