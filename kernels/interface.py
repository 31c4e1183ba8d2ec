"""The operations that a decoder is written in, and the values that they work on.

Operations write into buffers that the caller owns, and run only inside `Kernels.record`. A recording is replayed for
every step, so whatever changes between steps, row counts included, is read from a tensor.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from chairlift.kernels.devices import Device
from chairlift.kernels.formats import Weight, WeightFormat

BLOCK_SIZE = 32
"""Positions in one block of the KV cache."""

EXPERT_ALIGNMENT = 32
"""Each expert's outputs are padded to a multiple of this."""

SILU, GELU, SIGMOID = 1, 2, 3
"""Activations. GELU is its tanh form."""


class Replay(Protocol):
    def __call__(self, meanwhile: Callable[[], None] | None = None) -> None:
        """Run the recorded operations. `meanwhile` is called once they have been started."""


@dataclass(frozen=True)
class Rows:
    """A matrix of activations that is padded to a bucket."""

    data: Tensor  # [bucket, width]
    live: Tensor  # [1] int32: the rows that count. Later rows hold anything, and change no result.

    def last(self, columns: int) -> "Rows":
        return Rows(self.data[:, -columns:], self.live)


@dataclass(frozen=True)
class Linear:
    """A projection, in the layout of the kernel set that packed it."""

    format: WeightFormat
    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: int  # If not zero, the weight holds a gate and an up projection: this activation of the one times the other.


@dataclass(frozen=True)
class Norm:
    """RMS normalisation."""

    weight: Tensor  # [width] float32
    epsilon: float
    carry: float = 1.0  # A factor for the residual stream, which `add_norm` applies before the norm.

    @classmethod
    def identity(cls, ones: Tensor) -> "Norm":
        """An epsilon that swallows any mean square, and a weight that undoes it exactly."""
        return cls(ones * 2.0**30, 2.0**60)


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention."""

    queries: int
    kv: int
    size: int
    window: int | None = None  # Keys that a query sees, counting its own.
    scale: float | None = None

    @property
    def score_scale(self) -> float:
        return self.scale or math.sqrt(1 / self.size)

    @property
    def group(self) -> int:
        return self.queries // self.kv


@dataclass(frozen=True)
class Rotation:
    """What is done to each head before attention: an optional norm, then RoPE for queries and keys."""

    table: Tensor  # [positions, 2 * pairs] float32: cosines, then sines. Pair i is elements i and i + size / 2.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    stores: bool = True  # If false there are only queries, and the cache is another layer's.

    @property
    def norm_arguments(self) -> tuple[Tensor | None, Tensor | None, Tensor | None, float]:
        query, key, value = (
            norm.weight if norm else None for norm in (self.query_norm, self.key_norm, self.value_norm)
        )
        return query, key, value, self.query_norm.epsilon if self.query_norm else 0.0


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """A gated delta rule, behind a causal convolution of its queries, keys and values."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: Tensor  # [taps, channels] float32, oldest first
    decay: Tensor  # [value heads]: the state shrinks by exp(decay * softplus(rate + rate_bias))
    rate_bias: Tensor


@dataclass(frozen=True)
class Experts:
    gate_up: Linear  # The outputs of all experts, end to end, as in `down`.
    down: Linear
    count: int
    chosen: int
    shared: int  # More experts after those, which every row takes. The sigmoid of its last score weighs them.
    normalised: bool  # The chosen ones' weights add up to one.


@dataclass(frozen=True)
class Batch:
    """One step's work. The tokens of all sequences lie end to end, and those that decode come first."""

    token_count: Tensor  # [1]
    decode_count: Tensor  # [1]
    span_count: Tensor  # [1]
    run_count: Tensor  # [1]
    sample_count: Tensor  # [1]
    rows: Tensor  # [tokens]: each token's row in the tables below
    positions: Tensor  # [tokens]
    spans: Tensor  # [spans, 2]: first token and token count. One for each decode, then the prompt chunks, cut up.
    runs: Tensor  # [runs, 2]: the same, with each chunk whole. Only filled for a model with recurrent layers.
    sample_at: Tensor  # [samples]: the tokens whose logits are sampled
    sampling: Tensor  # [samples, fields.INPUTS] float32
    masks: Tensor  # [samples, vocabulary / 32]: a bit for each token that is allowed
    token_table: Tensor  # [rows, positions]
    block_tables: Sequence[Tensor]  # [rows, blocks] for each group of caches,
    block_table: Tensor  # and the one that kernels read.
    bias_table: Tensor  # [rows, 2 * entries]: pairs of a token and the bits of a float32
    most_decodes: int  # In any step. A row that checks drafted tokens has a decode for each.
    has_prompts: bool  # If false, no span is longer than one token in any step that replays this recording.


class Kernels(Protocol):
    """One implementation of the operations."""

    device: Device
    dtype: torch.dtype  # of activations, apart from the residual stream and the logits, which are float32

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """A zeroed buffer for activations."""

    def pack(
        self, weights: Sequence[Weight], biases: Sequence[Tensor], gated: int = 0, to: WeightFormat | None = None
    ) -> Linear:
        """Join matrices that read the same input, converted to a format if one is given. Each has a bias, or none."""

    def describe(self) -> str:
        """For people: which kernels multiply the weights that have been packed."""

    def caches(self, blocks: int, shapes: Sequence[Heads | DeltaRule]) -> list[Tensor]:
        """Keys and values, or states, for layers that share a block table: [blocks, ...] for each."""

    def span_tokens(self, heads: Heads) -> int:
        """The most tokens that one span may hold."""

    def buckets(self, most_tokens: int) -> list[int]:
        """The ascending token counts that are worth a recording of their own."""

    def record(self, operations: Callable[[], None]) -> Replay:
        """Capture the operations that the function calls."""

    def progress(self) -> int:
        """A number that keeps changing while a replay gets on with its work. Any thread may ask."""

    def embed(self, table: Linear, batch: Batch, out: Rows) -> None:
        """out[t] = table[the batch's t-th token]"""

    def gather(self, x: Rows, index: Tensor, out: Rows) -> None:
        """out[i] = x[index[i]]"""

    def project(self, x: Rows, linear: Linear, out: Rows) -> None:
        """out = linear(x)"""

    def add_norm(self, residual: Rows, update: Rows, total: Rows, norm: Norm) -> None:
        """total = (residual + update) * norm.carry; update = norm(total)"""

    def normalise(self, x: Rows, norm: Norm) -> None:
        """In place. If the norm is narrower than a row, each stretch of its width is taken by itself."""

    def modulate(self, x: Rows, by: Rows, activation: int, plus: Rows | None = None) -> None:
        """x = (x + plus) * activation(by)"""

    def cap(self, x: Rows, limit: float) -> None:
        """x = limit * tanh(x / limit)"""

    def mix_experts(self, x: Rows, scores: Rows, experts: Experts, out: Rows, plus: Rows | None = None) -> None:
        """Each row goes through the experts with its highest scores, weighed by their softmax.

        `plus` is added to the result. `out` may be `x`.
        """

    def gated_delta_rule(self, qkv: Rows, rates: Rows, rule: DeltaRule, batch: Batch, cache: Tensor, out: Rows) -> None:
        """`rates` is [rows, 2 * value heads]: how much to write, then how much to forget.

        A run starts from the state in the block of the position before it, and leaves it in that of its last.
        """

    def call(self, function: Callable[[], object]) -> None:
        """Run other work on the device at this point of every replay, such as an exchange between ranks."""

    def add_norm_project(
        self, residual: Rows, update: Rows, total: Rows, norm: Norm, linear: Linear, out: Rows
    ) -> None:
        """`add_norm`, then out = linear(the norm). What `update` then holds is not defined."""

    def rotate_and_store(self, qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache."""

    def plan_attention(self, heads: Heads, batch: Batch) -> Tensor:
        """Share out the step's attention work, once for all layers of this shape."""

    def attend(self, qkv: Rows, heads: Heads, batch: Batch, plan: Tensor, cache: Tensor, out: Rows) -> None:
        """Causal attention of each query over its own sequence in the cache."""

    def sample(self, logits: Rows, batch: Batch, out: Tensor) -> None:
        """Draw a token for each row of logits, into `out` and into the token table. `fields` names the columns.

        Penalties, biases and the mask come first, then temperature, top-k, top-p and min-p, which keep ties.
        Log-probabilities are those of the logits as they came. The token's is NaN, wanted or not, if nothing could
        be drawn: the logits hold NaN or +infinity, or the mask leaves none.
        """
