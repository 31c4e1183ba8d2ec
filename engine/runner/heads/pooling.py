"""The `Head` (see `model_runner.py`) of embedders and rerankers. Their requests finish once the prompt is computed."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from msgspec import UNSET
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Capacity, StepResult
from chairlift.engine.model.decoder import HiddenStates
from chairlift.engine.model.model import Model
from chairlift.engine.protocol import Options
from chairlift.engine.runner.in_flight import InFlightStep, RequestState
from chairlift.engine.runner.input_batch import PreparedInputs
from chairlift.engine.runner.recordings import OutputHead
from chairlift.engine.runner.speculation.drafter import Drafts
from chairlift.engine.weights.pooling_config import Pooling
from chairlift.kernels.interface import Batch, Rows

MIN_NORM = 1e-12  # torch's `normalize` has the same bound, which avoids a division by zero.


class PoolingHead:
    def __init__(self, pooling: Pooling) -> None:
        self._pooling = pooling

    def record(self, is_memory_trial: bool) -> None:
        """This head's arithmetic runs on the host, so it has no CUDA graph to capture."""

    def work_during_forward(
        self, inputs: PreparedInputs, drafts: Drafts, states: Mapping[int, RequestState], wait: Callable[[], None]
    ) -> None:
        return None

    def run(self, model_output: Tensor, inputs: PreparedInputs) -> Tensor:
        return model_output[: len(inputs.sample_rows)].float()

    def read(self, in_flight: InFlightStep, accepted_samples: Mapping[int, range], result: StepResult) -> None:
        result.tokens = [[] for _ in in_flight.states]
        for index, samples in enumerate(in_flight.inputs.chunk_samples):
            if not samples.drawn:  # The chunk does not end its prompt.
                continue
            state = in_flight.states[index]
            values = in_flight.output[samples.drawn.start]
            if np.isfinite(values).all():
                result.pooled[index] = self._embedding_or_score(values, state.options)
            else:
                state.fail(RequestError("The model's output for this request was not finite.", "internal"))

    def _embedding_or_score(self, output: NDArray[np.float32], options: Options) -> bytes:
        pooling = self._pooling
        values = output[: options.dimensions or None].astype(np.float64)
        should_normalise = pooling.normalise if options.use_activation is UNSET else options.use_activation
        if should_normalise and pooling.task == "embed":
            values /= max(np.sqrt(np.square(values).sum()), MIN_NORM)
        if not options.dimensions:
            values = values[: pooling.truncate_dim]
        if pooling.sigmoid and options.use_activation is not False:
            values = np.exp(-np.logaddexp(0, -values))  # This form of the sigmoid cannot overflow.
        return values.astype("<f4").tobytes()


def last_token_readout(model: Model, capacity: Capacity) -> OutputHead:
    """A decoder's embedding is the hidden state of the last token. A reranker projects that state to one score."""
    scores = model.kernels.matrix(capacity.max_samples, 1, torch.float32)

    def readout(hidden: HiddenStates, batch: Batch) -> Tensor:
        if not model.head:
            return hidden.normalised().data
        model.head.forward(hidden, Rows(scores[: len(batch.rows)], batch.sample_count))
        return scores

    return readout
