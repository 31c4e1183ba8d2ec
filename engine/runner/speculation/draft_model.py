"""Runs the draft model. It has its own cache, but shares the target's tables of each row's token ids and KV blocks.

Block N of the draft cache holds the same tokens as the target's block N, so prefix sharing, eviction and preemption
cover both. A recurrent state is too large to keep for every block, so there is one for each row (running sequence).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.messages import Capacity
from chairlift.engine.model.model import Model
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.runner.recordings import RecordedDecoder
from chairlift.engine.runner.speculation.guessing_model import DraftRun, GuessingModel
from chairlift.engine.weights.checkpoint import Checkpoint, read_checkpoint, read_tokenizer_json
from chairlift.engine.weights.tokenizer_files import TokenizerFile
from chairlift.kernels.interface import Batch


class DraftModel(GuessingModel):
    def __init__(self, model: Model, target_batch: InputBatch, capacity: Capacity, vocab_size: int) -> None:
        super().__init__(model, target_batch, capacity, vocab_size)
        full_table = target_batch.tables.blocks[0]  # A layer with a sliding window reads only the end of this table.
        self._block_tables = [block_per_row(full_table) if group.is_recurrent else full_table for group in model.groups]
        self._decoder = RecordedDecoder(model, self._batch, self.sampler.compute_logits, capacity, generates=True)

    def record(self, caches: list[Tensor], draft_caches: list[Tensor], is_memory_trial: bool) -> None:
        self._decoder.record(draft_caches, is_memory_trial)
        self.sampler.record(is_memory_trial)

    def _load(
        self, runs: Sequence[DraftRun], is_tentative: bool, for_host: bool, rejections: Tensor | None
    ) -> NDArray[np.float32]:
        sampling = self._send(runs, is_tentative, for_host)
        if rejections is not None and is_tentative:
            self.inputs.rewind_positions(rejections)
        elif rejections is not None:  # The run starts where the cache ends, which is known.
            self.inputs.shorten_runs(rejections)
        return sampling

    def _forward(self, host_work: Callable[[], None] | None) -> int:
        self._decoder.forward(self.inputs.tokens, self.inputs.has_chunks_or_drafts, host_work)
        return self.inputs.tokens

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
