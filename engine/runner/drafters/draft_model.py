"""Runs the draft model. It reads the rows' own tokens and block tables, and keeps a cache of its own.

Its block N is for the same tokens as the target's block N, so sharing, eviction and preemption cover both caches. A
recurrent state is too large to keep one for each block, so each row has one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.messages import Capacity, DraftPass
from chairlift.engine.model.model import Model
from chairlift.engine.runner.flat_batch import FlatBatch
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.runner.recorded_model import RecordedModel
from chairlift.kernels import fields
from chairlift.kernels.devices import Mark
from chairlift.kernels.interface import Batch


class Run(NamedTuple):
    row: int
    position: int
    tokens: int
    samples: int = 1  # One to guess the token that follows, or none.


class TimedPass(NamedTuple):
    tokens: int
    rows: int
    start: Mark
    end: Mark

    def measured(self) -> DraftPass:
        return DraftPass(self.tokens, self.rows, seconds=self.start.elapsed_time(self.end) / 1e3)


def allocate_draft_caches(model: Model, blocks: int, rows: int) -> list[Tensor]:
    return model.allocate_caches([rows if group.is_recurrent else blocks for group in model.groups])


class DraftModel:
    """A pass is `load`, then any corrections to `inputs`, then `run`."""

    def __init__(self, model: Model, input_batch: InputBatch, capacity: Capacity, vocabulary: int) -> None:
        self.device = model.kernels.device
        self.is_recurrent = capacity.draft_cache == "recurrent"
        self.inputs = FlatBatch(self.device, capacity, input_batch.tables, vocabulary, model.span_tokens)
        self._options = input_batch.sampling_options
        full_table = input_batch.tables.blocks[0]  # A sliding window reads the part of it that it needs.
        self._block_tables = [own_rows(full_table) if group.is_recurrent else full_table for group in model.groups]
        self.recorded = RecordedModel(model, self._batch, capacity, vocabulary)
        self._passes: list[TimedPass] = []
        self._start = self.device.mark()

    def load(self, runs: Sequence[Run], is_tentative: bool, for_host: bool) -> NDArray[np.float32]:
        """Returns the sampler's inputs. They are the rows' own, so both models draw with the same noise.

        Only the host fills masks, and only it has a use for the guesses' probabilities.
        """
        self._start = self.device.mark()
        are_decodes = all(run.tokens == run.samples for run in runs)
        decodes = np.array(runs if are_decodes else [], np.int32).reshape(-1, len(Run._fields))
        self.inputs.begin(rows=decodes[:, 0], positions=decodes[:, 1])
        for run in runs[len(decodes) :]:
            self.inputs.add_run(*run)
        sampling = self._options.for_samples(*self.inputs.sample_places())
        sampling[:, fields.TOP_LOGPROBS] = 0
        sampling[:, fields.WANTS_LOGPROB] = for_host
        if not for_host:
            sampling[:, fields.MASKED] = 0
        self.inputs.send(sampling, tentative_runs=len(runs) if is_tentative else 0)
        return sampling

    def run(self, meanwhile: Callable[[], None] | None = None) -> Tensor:
        """Returns the sampler's output. Each guess is also written to its row's token table."""
        inputs = self.inputs
        self.recorded.forward(inputs.tokens, inputs.has_spans, meanwhile)
        if inputs.samples:
            self.recorded.sample(inputs.samples)
        self._passes.append(TimedPass(inputs.tokens, inputs.runs, self._start, end=self.device.mark()))
        return self.recorded.output[: inputs.samples]

    def take_passes(self) -> list[TimedPass]:
        """Those since the last call."""
        passes = self._passes
        self._passes = []
        return passes

    def _batch(self, tokens: int, has_prompts: bool) -> Batch:
        return replace(self.inputs.batch(tokens, has_prompts), block_tables=self._block_tables)


def own_rows(like: Tensor) -> Tensor:
    """A block table in which every entry of row N is block N."""
    rows, blocks = like.shape
    return torch.arange(rows, dtype=like.dtype, device=like.device)[:, None].repeat(1, blocks)
