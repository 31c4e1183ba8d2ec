"""The inner loop of both attention kernels: FlashAttention's online softmax, over a paged cache."""

import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import Pointer, jit
from chairlift.kernels.gpu.formats import widen
from chairlift.kernels.gpu.kv_cache import key_offset
from chairlift.kernels.gpu.tables import BLOCK
from chairlift.kernels.interface import Heads, Rows

NO_SCORE = tl.constexpr(-1e30)  # Finite, so that the difference of two is zero and not NaN.


class Operands(NamedTuple):
    qkv: Pointer
    cache: Pointer
    out: Pointer
    score_scale: float  # It includes the change to base 2.

    @classmethod
    def of(cls, qkv: Rows, heads: Heads, cache: Tensor, out: Rows) -> "Operands":
        return cls(qkv=qkv.data, cache=cache, out=out.data, score_scale=math.log2(math.e) * heads.score_scale)


class Span(NamedTuple):
    """Consecutive tokens of one sequence, for one KV head. Its query q is head q % group of token q // group."""

    token: tl.tensor  # The first one's index in the batch.
    tokens: tl.tensor
    position: tl.tensor  # The first one's position in the sequence.
    blocks: tl.tensor  # A pointer to the sequence's block table.
    kv_head: tl.tensor


class Softmax(NamedTuple):
    """Each query's attention over the keys so far."""

    sums: tl.tensor  # [queries, size]: the values, each weighted by 2 ** (its score - the peak)
    peaks: tl.tensor  # [queries]: the highest score
    totals: tl.tensor  # [queries]: the sum of the weights


@jit
def empty_softmax(QUERIES: tl.constexpr, SIZE: tl.constexpr) -> Softmax:
    return Softmax(
        sums=tl.zeros((QUERIES, SIZE), tl.float32),
        peaks=tl.full((QUERIES,), NO_SCORE, tl.float32),
        totals=tl.zeros((QUERIES,), tl.float32),
    )


@jit
def oldest_seen(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The first position that a query at this one attends to."""
    return tl.zeros_like(position) if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)


@jit
def _query_offsets(span: Span, query: tl.tensor, STRIDE: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """Where these queries lie in a matrix with a row for each token, and which of the elements exist."""
    k = tl.arange(0, SHAPE.padded_size)[None, :]
    token = span.token + query // SHAPE.group
    head = span.kv_head * SHAPE.group + query % SHAPE.group
    inside = (query < span.tokens * SHAPE.group)[:, None] & (k < SHAPE.size)
    return (token * STRIDE + head * SHAPE.size)[:, None] + k, inside


@jit
def load_queries(operands: Operands, span: Span, SHAPE: tl.constexpr, QUERIES: tl.constexpr) -> tl.tensor:
    offsets, inside = _query_offsets(span, tl.arange(0, QUERIES), SHAPE.qkv_stride, SHAPE)
    return tl.load(operands.qkv + offsets, inside, 0.0)


@jit
def store_output(operands: Operands, span: Span, query: tl.tensor, values: tl.tensor, SHAPE: tl.constexpr) -> None:
    offsets, inside = _query_offsets(span, query, SHAPE.kv_heads * SHAPE.group * SHAPE.size, SHAPE)
    tl.store(operands.out + offsets, values, inside)


@jit
def accumulate(
    softmax: Softmax,
    queries: tl.tensor,
    operands: Operands,
    span: Span,
    begin: tl.tensor,
    end: tl.tensor,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> Softmax:
    """Fold in the keys at positions [begin, end). Unless MASKED, every query sees them all."""
    sums, peaks, totals = softmax
    k = tl.arange(0, SHAPE.padded_size)[None, :]
    own_position = span.position + tl.minimum(tl.arange(0, queries.shape[0]) // SHAPE.group, span.tokens - 1)
    oldest = oldest_seen(span.position, SHAPE.window)
    for start in range(begin, end, KEYS):
        position = start + tl.arange(0, KEYS)
        if MASKED:  # Unwritten slots can hold NaN, which a weight of zero would not hide, so they are not read.
            written = (position >= oldest) & (position < span.position + span.tokens)
        else:
            written = tl.full((KEYS,), True, tl.int1)
        block = tl.load(span.blocks + position // BLOCK, written, 0)
        slots = operands.cache + key_offset(block, span.kv_head, position, SHAPE)[:, None] + k
        inside = written[:, None] & (k < SHAPE.size)

        keys = widen(tl.load(slots, inside, 0)).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * operands.score_scale
        if MASKED:
            seen = position[None, :] <= own_position[:, None]
            if SHAPE.window is not None:
                seen &= position[None, :] > own_position[:, None] - SHAPE.window
            scores = tl.where(seen, scores, -math.inf)

        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peaks[:, None])
        decay = tl.exp2(peaks - new_peaks)
        values = widen(tl.load(slots + BLOCK * SHAPE.size, inside, 0)).to(queries.dtype)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee")
        totals = totals * decay + tl.sum(weights, 1)
        peaks = new_peaks
    return Softmax(sums=sums, peaks=peaks, totals=totals)
