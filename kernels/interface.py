"""The operations that a decoder is written in, and the values that they work on.

Operations write into buffers that the caller owns, and run only inside `Kernels.record`. A recording (on a GPU, a
CUDA graph) is replayed for every step, so whatever changes between steps, row counts included, is read from a tensor.
A "kernel set" is an implementation of `Kernels`. A "row" of activations is one token.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from chairlift.kernels.devices import Device
from chairlift.kernels.lora import Lora, LoraTiles
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import WeightFormat

EXPERT_ALIGNMENT = 32  # Each expert's outputs are padded to a multiple of this number.

# Activation functions.
NO_ACTIVATION = 0
SILU = 1
GELU = 2  # The tanh approximation.
SIGMOID = 3
CLAMPED_SWIGLU = 4  # For gated MLPs: gate * sigmoid(alpha * gate) * (up + 1), with gate and |up| clamped at the limit.
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0


class Replay(Protocol):
    def __call__(self, meanwhile: Callable[[], None] | None = None) -> None:
        """Run the recorded operations. `meanwhile` is host work to overlap, called once they have started."""


@dataclass(frozen=True)
class Rows:
    """A matrix of activations, padded to a bucket: the row count that a recording was made for."""

    data: Tensor  # [bucket, width]
    live: Tensor  # [1] int32: how many rows are in use. Later rows are padding, and change no result.

    def last(self, columns: int) -> "Rows":
        """A view of the last `columns` columns."""
        return Rows(self.data[:, -columns:], self.live)


@dataclass(frozen=True)
class Linear:
    """A linear layer, in the layout of the kernel set that packed it. `inputs` and `outputs` count its features."""

    format: WeightFormat
    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    inputs: int
    outputs: int
    gate_activation: int  # SILU, GELU, ... if the weights are two matrices that give activation(gate) * up, or zero.
    order: Tensor | None = None  # If the weights' columns are permuted, column i multiplies input order[i].


@dataclass(frozen=True)
class Norm:
    """RMSNorm."""

    weight: Tensor  # [width] float32
    epsilon: float
    residual_scale: float = 1.0  # A factor for the residual stream, which `add_norm` applies before the norm.

    @classmethod
    def identity(cls, ones: Tensor) -> "Norm":
        """A norm that changes nothing: its epsilon dwarfs any mean square, and its weight undoes that exactly."""
        return cls(ones * 2.0**30, 2.0**60)


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor  # [width] float32
    bias: Tensor
    epsilon: float


class CacheBlock(NamedTuple):
    """The memory that one layer takes in each block of its cache. Only that layer's kernels know the layout."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention."""

    queries: int  # Query heads.
    kv: int  # KV heads.
    size: int  # The size of one head.
    window: int | None = None  # For sliding-window attention: how many keys a query sees, counting its own.
    scale: float | None = None  # The factor for the attention scores. The default is 1 / sqrt(size).
    # [queries] float32: attention sinks. `==` ignores them, so that layers of one shape share `plan_attention`.
    sinks: Tensor | None = field(default=None, compare=False, repr=False)
    sees_whole_images: bool = False  # An image's tokens also attend to the later tokens of the same image.
    keeps_kv_unquantized: bool = False  # The layer's cache is never 8-bit, whatever the kernel set's other caches are.
    skips_first_key: bool = False  # No later query attends to position 0, where a draft head's cache has no entry.

    @property
    def score_scale(self) -> float:
        return self.scale or math.sqrt(1 / self.size)

    @property
    def group(self) -> int:
        """How many query heads share a KV head, in grouped-query attention."""
        return self.queries // self.kv


@dataclass(frozen=True)
class Rotation:
    """What is done to each head before attention: an optional norm, then RoPE for queries and keys."""

    table: Tensor  # [positions, 2 * pairs] float32: cosines, then sines. Pair i is elements i and i + size / 2.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    writes_kv_cache: bool = True  # False if the layer has only queries, and reads another layer's KV cache.
    query_scales: Tensor | None = None  # float32: entry `rope_position // positions_per_scale` multiplies a query.
    positions_per_scale: int = 1

    @property
    def norm_arguments(self) -> tuple[Tensor | None, Tensor | None, Tensor | None, float]:
        """The weights of the query, key and value norms, and the epsilon that they share."""
        query = self.query_norm.weight if self.query_norm else None
        key = self.key_norm.weight if self.key_norm else None
        value = self.value_norm.weight if self.value_norm else None
        epsilon = self.query_norm.epsilon if self.query_norm else 0.0
        return query, key, value, epsilon


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """The parameters of a gated delta rule, whose queries, keys and values first go through a causal convolution."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: Tensor  # [taps, channels] float32: the convolution's weights, with the oldest position first
    decay: Tensor  # [value heads]: each token multiplies the state by exp(decay * softplus(rate + rate_bias))
    rate_bias: Tensor  # [value heads]: transformers' `dt_bias`. `rate` is projected from the token.


@dataclass(frozen=True)
class Experts:
    """The experts of an MoE layer. Each projection holds the outputs of all experts, end to end."""

    gate_up: Linear
    down: Linear
    count: int  # The number of routed experts.
    top_k: int  # How many routed experts each row goes through.
    # How many shared experts follow the routed ones. Every row goes through them, weighted by the sigmoid of the last
    # column of the row's router scores.
    shared: int
    normalised: bool  # Whether the chosen experts' weights are scaled to add up to one.
    scales: Tensor | None = None  # [count] float32: a factor for each routed expert's weight, applied last.


@dataclass(frozen=True)
class Batch:
    """One step's work. The tokens of all sequences lie end to end, and those that decode come first.

    A run is one sequence's tokens in the step: a decode, a prompt chunk, or a last token with its drafts. A span is
    what attention takes at once: a whole run, or a piece of a long run. Tensors are int32, apart from `sampling`.
    """

    token_count: Tensor  # [1]
    decode_count: Tensor  # [1]
    span_count: Tensor  # [1]
    run_count: Tensor  # [1]
    kept_run_count: Tensor  # [1]: this many leading runs save their recurrent state. The rest verify drafts.
    sample_count: Tensor  # [1]
    rows: Tensor  # [tokens]: for each token, its sequence's row in `token_table`, `block_tables` and `bias_table`
    positions: Tensor  # [tokens]: each token's index in its sequence, which also gives its slot in the cache
    rope_positions: Tensor  # [tokens]: each token's row in `Rotation.table`
    spans: Tensor  # [spans, 2]: first token and token count
    runs: Tensor  # [runs, 2]: first token and token count. Only filled for a model with recurrent layers.
    sample_at: Tensor  # [samples]: the indices of the tokens whose logits are sampled
    sampling: Tensor  # [samples, fields.INPUTS] float32
    masks: Tensor  # [samples, vocabulary / 32]: a bit for each token id, set if the grammar allows it
    token_table: Tensor  # [sequences, positions]: the token ids of each sequence
    block_tables: Sequence[Tensor]  # [sequences, blocks] for each KV cache group
    block_table: Tensor  # The entry of `block_tables` that the kernels read. `for_group` selects it.
    bias_table: Tensor  # [sequences, 2 * entries]: logit biases, as pairs of a token id and the bits of a float32
    has_prompts: (
        bool  # Whether a span may have several tokens (prompt or drafts) in a step that replays this recording.
    )
    # [tokens]: the position of the last token of each token's image. For a text token, it is the token's own position.
    # A run never ends inside an image. None if no layer has `Heads.sees_whole_images`.
    image_ends: Tensor | None = None
    # [tokens]: each image token's row in `image_embeddings`, and -1 for a text token. None if no step can have images.
    image_rows: Tensor | None = None
    image_embeddings: Sequence[Tensor] = ()  # [image tokens, hidden size]: the vision tower's cached outputs.

    def last_visible(self, heads: Heads) -> Tensor:
        """[tokens]: the position of the last key that each token's query attends to. It never decreases in a run."""
        return self.image_ends if heads.sees_whole_images and self.image_ends is not None else self.positions

    def for_group(self, cache_group: int) -> Self:
        """The same batch, with the block table of the given cache group selected."""
        return replace(self, block_table=self.block_tables[cache_group])


class Kernels(Protocol):
    """A kernel set: the operations, for one kind of device."""

    device: Device
    dtype: torch.dtype  # The type of activations. The residual stream and the logits are always float32.
    lora_dtype: torch.dtype  # The type of adapters' weights.

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """A zeroed buffer for activations."""

    def pack(
        self,
        weights: Sequence[Weight],
        biases: Sequence[Tensor],
        gate_activation: int = 0,
        to: WeightFormat | None = None,
    ) -> Linear:
        """Join matrices that read the same input, in the format `to` if given. Either all have a bias, or none does."""

    def describe(self) -> str:
        """Say, for the console, which kernels multiply the weights that have been packed."""

    def caches(self, blocks: int, layers: Sequence[CacheBlock]) -> list[Tensor]:
        """Allocate a zeroed cache, [blocks, *shape], for each of `layers`, which share a block table."""

    def kv_block(self, heads: Heads) -> CacheBlock:
        """The block in which attention keeps the keys and values of `BLOCK_SIZE` positions."""

    def delta_rule_block(self, rule: DeltaRule) -> CacheBlock:
        """The block in which `gated_delta_rule` keeps one sequence's state."""

    def span_tokens(self, heads: Heads) -> int:
        """The most tokens that one span may hold."""

    def buckets(self, max_batch_tokens: int) -> list[int]:
        """The token counts to make recordings for, in ascending order. A step is padded to the smallest that fits."""

    def record(self, operations: Callable[[], None]) -> Replay:
        """Capture the operations that the function calls."""

    def progress(self) -> int:
        """A number that keeps changing as long as a replay makes progress. Any thread may ask."""

    def limit_threads(self, limit: Callable[[], int]) -> None:
        """Before each replay, `limit` gives the number of CPU threads to use. Results do not depend on the number."""

    def embed(self, table: Linear, batch: Batch, out: Rows) -> None:
        """out[t] = table[the batch's t-th token]"""

    def gather(self, x: Rows, index: Tensor, out: Rows) -> None:
        """out[i] = x[index[i]]. Where the index is negative, out[i] is left as it is."""

    def scatter(self, x: Rows, index: Tensor, out: Tensor) -> None:
        """out[index[i]] = the leading columns of x[i]. Where the index is negative, nothing is written."""

    def project(self, x: Rows, linear: Linear, out: Rows) -> None:
        """out = linear(x)"""

    def add_lora(self, x: Rows, lora: Lora, tiles: LoraTiles, out: Rows) -> None:
        """out += B(A(x)), with each row's adapter. `tiles` groups the rows by adapter. Other rows stay unchanged."""

    def add_norm(self, residual: Rows, update: Rows, total: Rows, norm: Norm) -> None:
        """total = (residual + update) * norm.residual_scale; update = norm(total)"""

    def normalise(self, x: Rows, norm: Norm, out: Rows | None = None) -> None:
        """out = norm(x), in place by default. A row wider than the norm is normalised in pieces of the norm's width."""

    def modulate(self, x: Rows, by: Rows, activation: int, plus: Rows | None = None) -> None:
        """Act-and-mul: x = (x + plus) * activation(by)"""

    def cap(self, x: Rows, limit: float) -> None:
        """Soft-capping: x = limit * tanh(x / limit)"""

    def clamp(self, x: Rows, low: float, high: float, out: Rows) -> None:
        """out = min(max(x, low), high). `out` may be `x`."""

    def mix_experts(self, x: Rows, scores: Rows, experts: Experts, out: Rows, plus: Rows | None = None) -> None:
        """Each row goes through the experts with its highest scores, weighted by the softmax of the scores.

        `plus`, such as the output of a dense MLP beside the experts, is added to the result. `out` may be `x`.
        """

    def gated_delta_rule(self, qkv: Rows, rates: Rows, rule: DeltaRule, batch: Batch, cache: Tensor, out: Rows) -> None:
        """Run the recurrence. `rates` is [rows, 2 * value heads]: raw write strengths (beta), then decay rates.

        A run reads the state from the block of the position before the run, and writes to its last position's block.
        """

    def call(self, function: Callable[[], object]) -> None:
        """Run other work on the device at this point of every replay, such as an exchange between ranks."""

    def add_norm_project(
        self, residual: Rows, update: Rows, total: Rows, norm: Norm, linear: Linear, out: Rows
    ) -> None:
        """`add_norm`, then out = linear(the norm). This may overwrite `update`."""

    def plan_attention(self, heads: Heads, batch: Batch) -> Tensor:
        """Divide the step's attention work among threads or GPU blocks, once for all layers of this shape."""

    def rotate_and_attend(
        self, qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, plan: Tensor, cache: Tensor, out: Rows
    ) -> None:
        """Apply RoPE, write the keys and values to the cache, and run PagedAttention. This may overwrite `qkv`.

        Each query attends to its own sequence in the cache, up to the position that `Batch.last_visible` gives.
        """

    def rotate_and_store(self, qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor) -> None:
        """The first half of `rotate_and_attend`. It leaves the rotated queries in `qkv`."""

    def attend(self, qkv: Rows, heads: Heads, batch: Batch, plan: Tensor, cache: Tensor, out: Rows) -> None:
        """The second half of `rotate_and_attend`. It reads only the queries' columns of `qkv`."""

    def add_layer_norm(self, x: Rows, update: Rows, norm: LayerNorm, keeps_sum: bool = False) -> None:
        """x = norm(x + update). With `keeps_sum`, for a pre-norm model: x = x + update, and then update = norm(x)."""

    def gelu(self, x: Rows, approximate: bool = False) -> None:
        """x = gelu(x), in the exact form with erf, or in the approximate form with tanh."""

    def attend_bidirectional(self, qkv: Rows, heads: Heads, runs: Rows, out: Rows) -> None:
        """Each query attends to its whole run, with no cache. `runs` holds int32 pairs: first token, token count."""

    def average(self, x: Rows, ranges: Tensor, out: Rows) -> None:
        """out[i] = the mean of x[first : first + count], where (first, count) = ranges[i]"""

    def sample(self, logits: Rows, batch: Batch, out: Tensor) -> None:
        """Draw a token for each row of logits, into `out` and into the token table.

        `kernels/fields.py` names the columns of `out` and of `batch.sampling`.
        Penalties, biases and the mask come first, then temperature, top-k, top-p and min-p, which keep ties.
        Log-probabilities come from the raw logits. If no token can be drawn, because the logits hold NaN or +infinity
        or the mask allows nothing, the token's log-probability is NaN, even if the request did not ask for it.
        """
