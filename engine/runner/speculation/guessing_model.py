"""What a draft model and a draft head have in common: forward passes that each guess one token for some rows.

A row is a sequence's place in the batch, and the target is the served model. The passes share the target's tables of
each row's token ids and KV blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.messages import Capacity, DraftPass, NewRequest
from chairlift.engine.model.model import Model
from chairlift.engine.runner.flat_batch import FlatBatch
from chairlift.engine.runner.in_flight import RequestState
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.runner.recordings import RecordedSampler
from chairlift.kernels import fields
from chairlift.kernels.devices import Mark


class DraftRun(NamedTuple):
    """Consecutive tokens of one row, in a pass."""

    row: int
    position: int
    tokens: int
    samples: int = 1  # 1 to guess the token that follows, or 0 only to fill the cache.


class TimedPass(NamedTuple):
    tokens: int
    rows: int
    start: Mark  # A point in the device's queue of work, such as a CUDA event.
    end: Mark

    def measured(self) -> DraftPass:
        return DraftPass(self.tokens, self.rows, seconds=self.start.elapsed_time(self.end) / 1e3)


class GuessingModel(ABC):
    """For each forward pass, call `load` and then `run`."""

    def __init__(self, model: Model, target_batch: InputBatch, capacity: Capacity, vocab_size: int) -> None:
        self.device = model.kernels.device
        self.is_recurrent = capacity.draft_cache == "recurrent"
        self.inputs = FlatBatch(self.device, capacity, target_batch.tables, vocab_size, model.span_tokens)
        batch = self.inputs.batch(capacity.max_num_batched_tokens, has_prompts=True)
        self.sampler = RecordedSampler(model, batch, capacity, vocab_size)
        self._options = target_batch.sampling_options
        self._passes: list[TimedPass] = []
        self._start = self.device.mark()

    def instrument(self, target: Model) -> Model:
        """Returns the target, or for a head a copy of it that saves the hidden states that the head reads."""
        return target

    def add_request(self, new: NewRequest, state: RequestState) -> None:  # noqa: B027
        """Called when a sequence takes a row."""

    @abstractmethod
    def record(self, caches: list[Tensor], draft_caches: list[Tensor], is_memory_trial: bool) -> None:
        """Capture the passes, as CUDA graphs on a GPU. `caches` are the target's. A memory trial only sizes memory."""

    def load(
        self, runs: Sequence[DraftRun], is_tentative: bool, for_host: bool, rejections: Tensor | None = None
    ) -> NDArray[np.float32]:
        """Send a pass's inputs. Returns its sampling options: the requests' own, so both models sample alike.

        A tentative pass computes drafted tokens, which may be rejected, so it leaves the recurrent states unchanged.
        Only a pass `for_host`, whose guesses the host will read, applies grammar masks and reports probabilities.
        `rejections` counts each row's rejected tokens that the host has not read yet. Its run ends that much earlier.
        """
        self._start = self.device.mark()
        return self._load(runs, is_tentative, for_host, rejections)

    def run(self, host_work: Callable[[], None] | None = None) -> Tensor:
        """Calls `host_work` during the pass. Returns the sampler's output, and adds each guess to its row's tokens."""
        tokens = self._forward(host_work)
        output = self.sampler.sample(self.inputs.samples)
        self._passes.append(TimedPass(tokens, self.inputs.runs, self._start, end=self.device.mark()))
        return output

    def take_passes(self) -> list[TimedPass]:
        passes, self._passes = self._passes, []
        return passes

    @abstractmethod
    def _load(
        self, runs: Sequence[DraftRun], is_tentative: bool, for_host: bool, rejections: Tensor | None
    ) -> NDArray[np.float32]: ...

    @abstractmethod
    def _forward(self, host_work: Callable[[], None] | None) -> int:
        """Write the logits to the sampler's buffer. Returns how many tokens the pass has computed."""

    def _send(self, runs: Sequence[DraftRun], is_tentative: bool, for_host: bool) -> NDArray[np.float32]:
        are_decodes = all(run.tokens == run.samples for run in runs)
        decodes = np.array(runs if are_decodes else [], np.int32).reshape(-1, len(DraftRun._fields))
        self.inputs.begin(rows=decodes[:, 0], positions=decodes[:, 1])
        for run in runs[len(decodes) :]:
            self.inputs.add_run(*run)
        sampling = self._options.for_samples(*self.inputs.sample_rows_and_positions())
        sampling[:, fields.TOP_LOGPROBS] = 0
        sampling[:, fields.WANTS_LOGPROB] = for_host
        if not for_host:
            sampling[:, fields.MASKED] = 0
        self.inputs.send(sampling, tentative_runs=len(runs) if is_tentative else 0)
        return sampling
