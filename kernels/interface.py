"""The operations that a decoder is written in, and the values that they work on.

Operations write into buffers that the caller owns, and run only inside `Kernels.record`. A recording is replayed for
every step, so whatever changes between steps, row counts included, is read from a tensor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from chairlift.kernels.devices import Device

BLOCK_SIZE = 32
"""Positions in one block of the KV cache."""


class Replay(Protocol):
    def __call__(self, meanwhile: Callable[[], None] | None = None) -> None:
        """Run the recorded operations. `meanwhile` is called once they have been started."""


@dataclass(frozen=True)
class Rows:
    """A matrix of activations that is padded to a bucket."""

    data: Tensor  # [bucket, width]
    live: Tensor  # [1] int32: the rows that count. Later rows hold anything, and change no result.


@dataclass(frozen=True)
class Scaled:
    """An 8-bit matrix: each value is to be multiplied by the scale of its group of inputs."""

    values: Tensor  # [outputs, inputs] int8 or float8_e4m3fn
    scales: Tensor  # [outputs, groups]
    group: int  # A multiple of 32. The last group may be short.

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


Matrix = Tensor | Scaled


@dataclass(frozen=True)
class Linear:
    """A projection, in the layout of the kernel set that packed it."""

    weight: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool  # The weight holds a gate and an up projection, and the result is silu(gate) * up.
    scales: Tensor | None = None
    group: int = 0


@dataclass(frozen=True)
class Norm:
    """RMS normalisation."""

    weight: Tensor  # [width] float32
    epsilon: float


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention."""

    queries: int
    kv: int
    size: int
    window: int | None = None  # Keys that a query sees, counting its own.

    @property
    def group(self) -> int:
        return self.queries // self.kv


@dataclass(frozen=True)
class Rotation:
    """What is done to queries and keys before they meet: an optional norm of each head, then RoPE."""

    table: Tensor  # [positions, head size] float32: the cosines, then the sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class Batch:
    """One step's work. The tokens of all sequences lie end to end, and those that decode come first."""

    token_count: Tensor  # [1]
    decode_count: Tensor  # [1]
    span_count: Tensor  # [1]
    sample_count: Tensor  # [1]
    rows: Tensor  # [tokens]: each token's row in the tables below
    positions: Tensor  # [tokens]
    spans: Tensor  # [spans, 2]: first token and token count. One for each decode, then the prompt chunks, cut up.
    sample_at: Tensor  # [samples]: the tokens whose logits are sampled
    sampling: Tensor  # [samples, fields.INPUTS] float32
    masks: Tensor  # [samples, vocabulary / 32]: a bit for each token that is allowed
    token_table: Tensor  # [rows, positions]
    block_table: Tensor  # [rows, blocks]
    bias_table: Tensor  # [rows, 2 * entries]: pairs of a token and the bits of a float32
    most_decodes: int  # In any step. A row that checks drafted tokens has a decode for each.
    has_prompts: bool  # If false, no span is longer than one token in any step that replays this recording.


def split_scales(matrices: Sequence[Matrix]) -> tuple[list[Tensor], list[Tensor], int]:
    """The values, the scales if there are any, and their group."""
    scaled = [matrix for matrix in matrices if isinstance(matrix, Scaled)]
    values = [matrix.values if isinstance(matrix, Scaled) else matrix for matrix in matrices]
    return values, [matrix.scales for matrix in scaled], scaled[0].group if scaled else 0


class Kernels(Protocol):
    """One implementation of the operations."""

    device: Device
    dtype: torch.dtype  # of activations, apart from the residual stream and the logits, which are float32

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """A zeroed buffer for activations."""

    def pack(self, weights: Sequence[Matrix], biases: Sequence[Tensor], gated: bool = False) -> Linear:
        """Join [outputs, inputs] matrices of one format that read the same input. Each has a bias, or none."""

    def cache(self, blocks: int, heads: Heads) -> Tensor:
        """One layer's keys and values, [blocks, ...]. The other dimensions are the kernel set's own."""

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

    def add_norm_project(
        self, residual: Rows, update: Rows, total: Rows, norm: Norm, linear: Linear, out: Rows
    ) -> None:
        """total = residual + update; out = linear(norm(total)). `update` may be overwritten."""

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
