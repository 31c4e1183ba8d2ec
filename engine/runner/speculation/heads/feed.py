"""Feeds a draft head from inside the model's forward pass, so that the head never has to catch up with a sequence.

A token's state is the vector that the head makes from its taps, the hidden states that it reads from the model.
Every step of the model makes the state of each of its tokens, and writes the head's keys and values for them. The key
at position p needs the state of position p - 1. For the first token that a sequence has in a step, that state was made
earlier, so states are kept in two places:

- Each row (running sequence) has a ring buffer of its latest states, long enough to go back over rejected drafts.
- Each cache block has the state of its last position, for a sequence that goes on after a cached prefix.

All of this follows from the positions on the device, so the host never has to know how many drafts were accepted.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from chairlift.engine.messages import MAX_UNVERIFIED_TOKENS, Capacity
from chairlift.engine.model.context import ForwardContext
from chairlift.engine.model.decoder import Stage
from chairlift.engine.model.draft_head import DraftHead
from chairlift.engine.model.model import Model
from chairlift.kernels.interface import Batch, Kernels, Rows
from chairlift.kernels.paging import BLOCK_SIZE

RING_LENGTH = MAX_UNVERIFIED_TOKENS
NOWHERE = -1  # `gather` and `scatter` skip a token that has this index.


class StateIndices(NamedTuple):
    """For each token of a step: where its state is kept, and where to find the state of the position before it."""

    to_ring: Tensor
    to_block: Tensor
    from_step: Tensor
    from_ring: Tensor
    from_block: Tensor


@dataclass(frozen=True)
class ExtraWork:
    """A sublayer that leaves the residual stream as it is."""

    work: Callable[[ForwardContext], None]

    needs_all_tokens: ClassVar[bool] = True

    def forward(self, context: ForwardContext) -> None:
        self.work(context)


class HeadFeed:
    def __init__(self, head: DraftHead, kernels: Kernels, capacity: Capacity) -> None:
        self.rings = kernels.matrix(capacity.max_num_seqs * RING_LENGTH, head.state_width, kernels.dtype)
        self._head = head
        self._kernels = kernels
        max_tokens = capacity.max_num_batched_tokens
        self._indices = StateIndices(*(kernels.device.zeros((max_tokens,), torch.int32) for _ in StateIndices._fields))
        self._token_numbers = torch.arange(max_tokens, dtype=torch.int32, device=kernels.device.where)

    def instrument(self, model: Model) -> Model:
        """A copy of the model whose forward pass also feeds the head."""
        stages = [*model.decoder.stages, extra_stage(self._feed)]
        for index, tap in reversed(list(enumerate(self._head.taps))):
            stages.insert(tap.stage, extra_stage(functools.partial(self._read_tap, index=index)))
        return replace(model, decoder=replace(model.decoder, stages=stages))

    def _joined_taps(self, context: ForwardContext) -> Rows:
        return context.buffer("draft head's taps", sum(len(tap.norm.weight) for tap in self._head.taps))

    def _read_tap(self, context: ForwardContext, index: int) -> None:
        norm = self._head.taps[index].norm
        width = len(norm.weight)
        joined = self._joined_taps(context)
        if len(self._head.taps) == 1:
            context.peek(norm, out=joined)
            return
        tapped = context.buffer("scratch", width)
        context.peek(norm, out=tapped)
        context.copy(tapped, Rows(joined.data[:, index * width : (index + 1) * width], joined.live))

    def _feed(self, context: ForwardContext) -> None:
        kernels = self._kernels
        head = self._head
        batch = context.batch
        indices = StateIndices(*(each[: len(batch.rows)] for each in self._indices))
        kernels.call(lambda: self._find_indices(batch, indices))
        states = head.states_from_taps(context, self._joined_taps(context))
        if head.block_end_cache is not None:
            # The block ends are written first, because a sequence may go on after a block that this very step computes.
            block_ends = context.caches[head.block_end_cache][:, : head.state_width]
            kernels.scatter(states, indices.to_block, block_ends)
            previous_states = context.buffer("draft head's previous states", head.state_width)
            kernels.gather(states, indices.from_step, previous_states)
            kernels.gather(Rows(self.rings, states.live), indices.from_ring, previous_states)
            kernels.gather(Rows(block_ends, states.live), indices.from_block, previous_states)
            if not head.first_attention.mrope_section:  # Without M-RoPE, a head ignores the model's image positions.
                batch = replace(batch, rope_positions=batch.positions)
            head.store_keys(context, batch, previous_states)
        kernels.scatter(states, indices.to_ring, self.rings)

    def _find_indices(self, batch: Batch, out: StateIndices) -> None:
        """A run is one sequence's tokens in the step. Padding tokens get indices too, which no kernel reads."""
        rows, positions = batch.rows, batch.positions
        tokens = self._token_numbers[: len(rows)]
        is_near_run_end = (rows.roll(-RING_LENGTH) != rows) | (tokens >= batch.token_count - RING_LENGTH)
        out.to_ring.copy_(torch.where(is_near_run_end, ring_slots(rows, positions), NOWHERE))
        if self._head.block_end_cache is None:
            return
        # Position 0 has no state before it. It gets its own state, so that its unused key and value are finite.
        previous_positions = (positions - 1).clamp(min=0)
        starts_run = (rows.roll(1) != rows) | (tokens == 0)
        resumes_sequence = starts_run & (positions > 0)
        offsets = positions % BLOCK_SIZE
        # The block of each previous position. For a block's last position, that is also its own block.
        previous_blocks = batch.block_table[rows, previous_positions // BLOCK_SIZE]
        out.to_block.copy_(torch.where(offsets == BLOCK_SIZE - 1, previous_blocks, NOWHERE))
        out.from_step.copy_(torch.where(starts_run, tokens, tokens - 1))
        out.from_ring.copy_(torch.where(resumes_sequence, ring_slots(rows, previous_positions), NOWHERE))
        out.from_block.copy_(torch.where(resumes_sequence & (offsets == 0), previous_blocks, NOWHERE))


def ring_slots(rows: Tensor, positions: Tensor) -> Tensor:
    """Where in `HeadFeed.rings` the states of these positions lie."""
    return rows * RING_LENGTH + positions % RING_LENGTH


def extra_stage(work: Callable[[ForwardContext], None]) -> Stage:
    return Stage(ExtraWork(work), all_reduce=None, output_norm=None)
