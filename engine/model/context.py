"""The parts that a decoder is a chain of. Each reads the residual stream, and leaves what is to be added to it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from chairlift.kernels.interface import (
    GELU,
    SIGMOID,
    SILU,
    Batch,
    DeltaRule,
    Experts,
    Heads,
    Kernels,
    Linear,
    Norm,
    Rotation,
    Rows,
)

Allocator = Callable[[str, int, torch.dtype], Tensor]  # Gives the same buffer for the same name, width and format.


class ForwardContext:
    """One set of rows on its way through the blocks, while it is being recorded."""

    update: Rows  # What is next added to the residual stream.
    _stream: Rows
    _streams: list[Rows]

    def __init__(self, kernels: Kernels, batch: Batch, caches: list[Tensor], allocate: Allocator, hidden: int) -> None:
        self.kernels, self.batch, self.caches = kernels, batch, caches
        self._allocate, self._hidden, self._live = allocate, hidden, batch.token_count
        self._start()
        self.plan = functools.cache(lambda heads: kernels.plan_attention(heads, batch))

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Rows:
        return Rows(self._allocate(name, width, dtype or self.kernels.dtype)[: len(self.batch.rows)], self._live)

    def read(self, norm: Norm, linear: Linear, out: Rows | None = None) -> Rows:
        """Add the last update to the stream, and project its norm."""
        out = out or self.buffer("projected", linear.outputs)
        self.kernels.add_norm_project(*self._advance(), norm, linear, out)
        return out

    def read_plain(self, norm: Norm) -> Rows:
        """The same, without a projection. The result is in `update`."""
        self.kernels.add_norm(*self._advance(), norm)
        return self.update

    def in_group(self, group: int) -> Batch:
        return replace(self.batch, block_table=self.batch.block_tables[group])

    def keep_samples(self, allocate: Allocator) -> None:
        """Go on with only the rows whose logits are wanted."""
        stream, update = self._stream, self.update
        self._allocate, self._live = allocate, self.batch.sample_count
        self._start()
        self._stream = self._streams[1]
        self.kernels.gather(stream, self.batch.sample_at, self._stream)
        self.kernels.gather(update, self.batch.sample_at, self.update)

    def _start(self) -> None:
        self._stream, *self._streams = (self.buffer(name, self._hidden, torch.float32) for name in ("zero", "a", "b"))
        self.update = self.buffer("update", self._hidden)

    def _advance(self) -> tuple[Rows, Rows, Rows]:
        """The stream alternates between two buffers, because a fused kernel cannot update it in place."""
        before, self._stream = self._stream, self._streams[0]
        self._streams.reverse()
        return before, self.update, self._stream


@dataclass(frozen=True)
class Attention:
    norm: Norm
    qkv: Linear  # Queries, then keys and values if it has its own, then the gate if it has one.
    heads: Heads
    rotation: Rotation
    gated: bool
    output: Linear
    cache: int
    group: int

    def run(self, x: ForwardContext) -> None:
        kernels, batch, cache = x.kernels, x.in_group(self.group), x.caches[self.cache]
        qkv, attended = x.read(self.norm, self.qkv), x.buffer("mixed", self.output.inputs)
        kernels.rotate_and_store(qkv, self.heads, self.rotation, batch, cache)
        kernels.attend(qkv, self.heads, batch, x.plan(self.heads), cache, attended)
        if self.gated:
            kernels.modulate(attended, qkv.last(self.output.inputs), SIGMOID)
        kernels.project(attended, self.output, x.update)


@dataclass(frozen=True)
class DeltaNet:
    """A recurrent mixer. Each head keeps a matrix that maps keys to values, and corrects it at every token."""

    norm: Norm
    qkv_gate: Linear
    rates: Linear  # For each head, how much to write and how much to forget.
    rule: DeltaRule
    head_norm: Norm
    output: Linear
    cache: int
    group: int

    def run(self, x: ForwardContext) -> None:
        kernels, normed, width = x.kernels, x.read_plain(self.norm), self.output.inputs
        projected, rates = x.buffer("projected", self.qkv_gate.outputs), x.buffer("rates", self.rates.outputs)
        mixed = x.buffer("mixed", width)
        kernels.project(normed, self.qkv_gate, projected)
        kernels.project(normed, self.rates, rates)
        kernels.gated_delta_rule(projected, rates, self.rule, x.in_group(self.group), x.caches[self.cache], mixed)
        kernels.normalise(mixed, self.head_norm)
        kernels.modulate(mixed, projected.last(width), SILU)
        kernels.project(mixed, self.output, x.update)


@dataclass(frozen=True)
class Mlp:
    norm: Norm
    gate_up: Linear
    down: Linear

    def run(self, x: ForwardContext) -> None:
        x.kernels.project(x.read(self.norm, self.gate_up), self.down, x.update)


@dataclass(frozen=True)
class SharedExpert:
    """One that every row takes. It runs by itself only if its format keeps it from being stacked with the others."""

    gate_up: Linear
    weight: Linear  # Its one score, once for each of its inner values.
    down: Linear

    def run(self, x: ForwardContext, normed: Rows) -> Rows:
        inner, scores = x.buffer("projected", self.down.inputs), x.buffer("mixed", self.down.inputs)
        out = x.buffer("shared", self.down.outputs)
        x.kernels.project(normed, self.gate_up, inner)
        x.kernels.project(normed, self.weight, scores)
        x.kernels.modulate(inner, scores, SIGMOID)
        x.kernels.project(inner, self.down, out)
        return out


@dataclass(frozen=True)
class MoE:
    norm: Norm
    router: Linear
    experts: Experts
    shared: SharedExpert | None = None

    def run(self, x: ForwardContext) -> None:
        normed, scores = x.read_plain(self.norm), x.buffer("scores", self.router.outputs, torch.float32)
        x.kernels.project(normed, self.router, scores)
        x.kernels.mix_experts(
            normed, scores, self.experts, x.update, self.shared.run(x, normed) if self.shared else None
        )


@dataclass(frozen=True)
class LayerInput:
    """Gemma's per-layer embedding: the token once more, by a table and by a projection, gated by the stream."""

    norm: Norm
    gate: Linear
    table: Linear
    projection: Linear
    projection_norm: Norm
    output: Linear
    embedding: Linear

    def run(self, x: ForwardContext) -> None:
        kernels, gates, size = x.kernels, x.read(self.norm, self.gate), self.gate.outputs
        projected, looked_up = x.buffer("mixed", size), x.buffer("looked up", size)
        kernels.embed(self.embedding, x.batch, x.update)
        kernels.project(x.update, self.projection, projected)
        kernels.normalise(projected, self.projection_norm)
        kernels.embed(self.table, x.batch, looked_up)
        kernels.modulate(projected, gates, GELU, plus=looked_up)
        kernels.project(projected, self.output, x.update)


Block = Attention | DeltaNet | Mlp | MoE | LayerInput
