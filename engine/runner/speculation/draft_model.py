"""Runs the draft model. It has its own cache, but shares the target's tables of each row's token ids and KV blocks.

Block N of the draft cache holds the same tokens as the target's block N, so prefix sharing, eviction and preemption
cover both. A recurrent state is too large to keep for every block, so there is one for each row (running sequence).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.messages import Capacity, DraftPass
from chairlift.engine.model.model import Model
from chairlift.engine.runner.flat_batch import FlatBatch
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.runner.recordings import RecordedDecoder, RecordedSampler
from chairlift.engine.weights.checkpoint import Checkpoint, read_checkpoint, read_tokenizer_json
from chairlift.engine.weights.tokenizer_files import TokenizerFile
from chairlift.kernels import fields
from chairlift.kernels.devices import Mark
from chairlift.kernels.interface import Batch


class DraftRun(NamedTuple):
    """Consecutive tokens of one row, in a pass of the draft model."""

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


class DraftModel:
    """For each forward pass, call `load`, then change `self.inputs` if needed, then call `run`."""

    def __init__(self, model: Model, target_batch: InputBatch, capacity: Capacity, vocab_size: int) -> None:
        self.device = model.kernels.device
        self.is_recurrent = capacity.draft_cache == "recurrent"
        self.inputs = FlatBatch(self.device, capacity, target_batch.tables, vocab_size, model.span_tokens)
        self._options = target_batch.sampling_options
        full_table = target_batch.tables.blocks[0]  # A layer with a sliding window reads only the end of this table.
        self._block_tables = [block_per_row(full_table) if group.is_recurrent else full_table for group in model.groups]
        self.sampler = RecordedSampler(model, self._batch(capacity.max_num_batched_tokens, True), capacity, vocab_size)
        self._decoder = RecordedDecoder(model, self._batch, self.sampler.compute_logits, capacity, generates=True)
        self._passes: list[TimedPass] = []
        self._start = self.device.mark()

    def record(self, caches: list[Tensor], is_memory_trial: bool) -> None:
        self._decoder.record(caches, is_memory_trial)
        self.sampler.record(is_memory_trial)

    def load(self, runs: Sequence[DraftRun], is_tentative: bool, for_host: bool) -> NDArray[np.float32]:
        """Send a pass's inputs. Returns its sampling options: the requests' own, so both models sample alike.

        A tentative pass computes drafted tokens, which may be rejected, so it leaves the recurrent states unchanged.
        Only a pass `for_host`, whose guesses the host will read, applies grammar masks and reports probabilities.
        """
        self._start = self.device.mark()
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

    def run(self, host_work: Callable[[], None] | None = None) -> Tensor:
        """Calls `host_work` during the pass. Returns the sampler's output, and adds each guess to its row's tokens."""
        inputs = self.inputs
        self._decoder.forward(inputs.tokens, inputs.has_chunks_or_drafts, host_work)
        output = self.sampler.sample(inputs.samples)
        self._passes.append(TimedPass(inputs.tokens, inputs.runs, self._start, end=self.device.mark()))
        return output

    def take_passes(self) -> list[TimedPass]:
        passes, self._passes = self._passes, []
        return passes

    def _batch(self, tokens: int, has_prompts: bool) -> Batch:
        return replace(self.inputs.batch(tokens, has_prompts), block_tables=self._block_tables)


def block_per_row(template: Tensor) -> Tensor:
    """A block table in which every entry of row N is block N."""
    rows, blocks = template.shape
    return torch.arange(rows, dtype=template.dtype, device=template.device)[:, None].repeat(1, blocks)


def allocate_draft_caches(model: Model, blocks: int, rows: int) -> list[Tensor]:
    return model.allocate_caches([rows if group.is_recurrent else blocks for group in model.groups])


def read_draft_checkpoint(path: Path, target: Checkpoint) -> Checkpoint:
    """The draft model is given the target's context length. Past its own trained length, it only guesses worse."""
    checkpoint = read_checkpoint(path)
    check_vocabulary(read_tokenizer(checkpoint), read_tokenizer(target))
    return msgspec.structs.replace(checkpoint, max_model_len=target.max_model_len)


def read_tokenizer(checkpoint: Checkpoint) -> TokenizerFile:
    return msgspec.json.decode(read_tokenizer_json(checkpoint.tokenizer_path), type=TokenizerFile)


def check_vocabulary(draft: TokenizerFile, target: TokenizerFile) -> None:
    """Added tokens may differ, because the models of one family name their unused token ids differently."""
    draft_tokens = {number: repr(token) for token, number in draft.model.ids.items()}
    target_tokens = {number: repr(token) for token, number in target.model.ids.items()}
    added = {token.id for token in draft.added_tokens + target.added_tokens}
    for number in sorted((draft_tokens.keys() | target_tokens.keys()) - added):
        in_draft = draft_tokens.get(number, "missing")
        in_target = target_tokens.get(number, "missing")
        if in_draft != in_target:
            difference = f"token {number} is {in_draft} in the draft model, and {in_target} in the model"
            raise StartError(f"--draft-model has another vocabulary: {difference}.")
