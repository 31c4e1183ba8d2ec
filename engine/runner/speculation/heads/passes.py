"""Guesses tokens with a draft head. A pass computes one position of each row (running sequence) that drafts.

A head reads a token and the hidden state before it. `HeadFeed.rings` holds each row's latest hidden states.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.messages import Capacity, NewRequest
from chairlift.engine.model.draft_head import DraftHead
from chairlift.engine.model.model import Model
from chairlift.engine.runner.image_positions import shift_after
from chairlift.engine.runner.in_flight import RequestState
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.runner.packed_inputs import upload
from chairlift.engine.runner.recordings import Recordings, shared_buffers
from chairlift.engine.runner.speculation.guessing_model import DraftRun, GuessingModel
from chairlift.engine.runner.speculation.heads.feed import HeadFeed, ring_slots
from chairlift.engine.runner.speculation.heads.vocabulary import DraftVocabulary
from chairlift.kernels.interface import Rows


class PassIndices(NamedTuple):
    """For each token of a pass, on the device."""

    last_keys: Tensor  # The position of the last key that the token attends to.
    rope_positions: Tensor
    from_ring: Tensor  # Where `HeadFeed.rings` has the state of the position before the token.
    to_ring: Tensor


class HeadPasses(GuessingModel):
    """A pass writes its key, value and state where the model's step will later write the true ones."""

    def __init__(
        self, head: DraftHead, model: Model, target_batch: InputBatch, capacity: Capacity, vocab_size: int
    ) -> None:
        super().__init__(model, target_batch, capacity, vocab_size)
        kernels = model.kernels
        max_rows = capacity.max_num_seqs
        self._head = head
        self._kernels = kernels
        self._feed = HeadFeed(self._head, kernels, capacity)
        self._buffers = shared_buffers(kernels, max_rows)
        self._hidden = kernels.matrix(max_rows, len(self._head.decoder.final_norm.weight), kernels.dtype)
        self._vocabulary = DraftVocabulary(self._head, Rows(self._hidden, self.sampler.batch.token_count), self.sampler)
        self._recordings = Recordings(kernels, max_rows)
        self._indices = PassIndices(*(self.device.zeros((max_rows,), torch.int32) for _ in PassIndices._fields))
        self._requests: dict[int, RequestState] = {}  # The sequence in each row.
        self._rope_shifts = np.zeros(max_rows, np.int32)  # For each row: what its images add to later RoPE positions.
        self._first_positions = np.zeros(max_rows, np.int32)  # For each row: its position in the step's first pass.
        self._computed_tokens = 0  # How many tokens the latest pass computes.

    def instrument(self, target: Model) -> Model:
        return self._feed.instrument(target)

    def add_request(self, new: NewRequest, state: RequestState) -> None:
        self._requests[new.row] = state
        if self._head.first_attention.mrope_section:
            self._rope_shifts[new.row] = sum(map(shift_after, new.tiles))

    def record(self, caches: list[Tensor], draft_caches: list[Tensor], is_memory_trial: bool) -> None:
        self._recordings.record(functools.partial(self._run_layers, caches), is_memory_trial)
        self._vocabulary.record(is_memory_trial)
        self.sampler.record(is_memory_trial)

    def _load(
        self, runs: Sequence[DraftRun], is_tentative: bool, for_host: bool, rejections: Tensor | None
    ) -> NDArray[np.float32]:
        runs = [run for run in runs if run.samples]
        if not is_tentative:  # The model's own steps have fed the head everything before a sequence's last token.
            runs = [last_token(run, back=0) for run in runs]
            self._first_positions[[run.row for run in runs]] = [run.position for run in runs]
            self._vocabulary.choose([self._requests[run.row].tokens for run in runs])
        self._computed_tokens = sum(run.tokens for run in runs)
        # If n-grams or a grammar have added tokens to a draft, the head takes those one at a time, and guesses nothing.
        for back in reversed(range(1, max((run.tokens for run in runs), default=0))):
            self._send_tokens([last_token(run, back) for run in runs if run.tokens > back], for_host, rejections)
            self._recordings.replay(self.inputs.tokens)
        return self._send_tokens([last_token(run, back=0) for run in runs], for_host, rejections)

    def _forward(self, host_work: Callable[[], None] | None) -> int:
        self._recordings.replay(self.inputs.tokens, host_work)
        self._vocabulary.compute_logits(self.inputs.tokens)
        return self._computed_tokens

    def _send_tokens(self, runs: list[DraftRun], for_host: bool, rejections: Tensor | None) -> NDArray[np.float32]:
        sampling = self._send(runs, is_tentative=True, for_host=for_host)
        if rejections is not None:
            self.inputs.rewind_positions(rejections)
        host_rows = self.inputs.token_rows
        key_offsets = np.zeros(len(runs), np.int32)
        rope_offsets = self._rope_shifts[host_rows]
        if self._head.spec.kind == "assistant":  # Gemma 4's head guesses every token from the first pass's position.
            rope_offsets = self._first_positions[host_rows] - self.inputs.token_positions
            key_offsets = rope_offsets - 1
        rows, positions = self.sampler.batch.rows[: len(runs)], self.sampler.batch.positions[: len(runs)]
        last_keys, rope_positions = positions + upload(self.device, np.stack([key_offsets, rope_offsets]))
        values = PassIndices(last_keys, rope_positions, ring_slots(rows, positions - 1), ring_slots(rows, positions))
        for buffer, value in zip(self._indices, values, strict=True):
            buffer[: len(runs)].copy_(value)
        return sampling

    def _run_layers(self, caches: list[Tensor], bucket: int) -> Tensor:
        kernels = self._kernels
        batch = self.inputs.batch(bucket, has_prompts=False)
        indices = PassIndices(*(each[:bucket] for each in self._indices))
        attention_batch = replace(batch, positions=indices.last_keys, rope_positions=indices.rope_positions)
        previous_states = Rows(
            self._buffers("states", self._head.state_width, kernels.dtype)[:bucket], batch.token_count
        )
        kernels.gather(Rows(self._feed.rings, batch.token_count), indices.from_ring, previous_states)
        hidden = Rows(self._hidden[:bucket], batch.token_count)
        states = self._head.forward(batch, attention_batch, previous_states, caches, self._buffers, out=hidden)
        kernels.scatter(states, indices.to_ring, self._feed.rings)
        return self._hidden


def last_token(run: DraftRun, back: int) -> DraftRun:
    """A run of one token: the token that lies `back` positions before the end of `run`."""
    return DraftRun(run.row, run.position + run.tokens - 1 - back, tokens=1)
