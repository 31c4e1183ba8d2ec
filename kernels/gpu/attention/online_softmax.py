"""The inner loop of both attention kernels: FlashAttention's online softmax, over a paged cache.

SHAPE is a `kv_cache.HeadShape`, and a tile is QUERIES queries by KEYS keys. An FP8 cache, which is one with `scales`,
stores each element times STORED_PEAK / its scale.
"""

import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import Pointer, jit
from chairlift.kernels.gpu.dequantize import widen
from chairlift.kernels.gpu.indexing import BLOCK, Table, row_of
from chairlift.kernels.gpu.kv_cache import STORED_PEAK, Cache, key_page, scale_pointer, slot_pointer
from chairlift.kernels.interface import Batch, Heads, Rows

NO_SCORE = tl.constexpr(-1e30)  # Stands for -infinity. It is finite so that NO_SCORE - NO_SCORE is zero, not NaN.
TO_BASE_2 = tl.constexpr(math.log2(math.e))
SMALLEST_TOTAL = tl.constexpr(1e-30)  # The lower bound of the softmax's denominator.
LARGEST_FLOAT16 = tl.constexpr(65504.0)


class AttentionOperands(NamedTuple):
    qkv: Pointer
    cache: Cache
    out: Pointer
    score_scale: float  # Includes the factor log2(e), because the softmax uses exp2.
    sinks: Pointer | None
    last_visible: Pointer | None  # `Batch.last_visible`, or None if no query sees a key after its own.

    @classmethod
    def of(cls, qkv: Rows, heads: Heads, batch: Batch, cache: Tensor, out: Rows) -> "AttentionOperands":
        return cls(
            qkv=qkv.data,
            cache=Cache.of(cache),
            out=out.data,
            score_scale=TO_BASE_2.value * heads.score_scale,
            sinks=heads.sinks,
            last_visible=batch.last_visible(heads) if heads.sees_whole_images and batch.has_prompts else None,
        )


class AttentionSpan(NamedTuple):
    """Consecutive tokens of one sequence, for one KV head.

    Query number i is head i % group of token i // group, where `group` is the number of query heads per KV head.
    """

    token: tl.tensor  # The first token's index in the batch.
    tokens: tl.tensor  # The number of tokens.
    position: tl.tensor  # The first token's position in the sequence.
    newest_key: tl.tensor  # The last position that any of the span's queries attends to.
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
def read_span(
    operands: AttentionOperands, spans: tl.tensor, index: tl.tensor, blocks: Table, kv_head: tl.tensor
) -> AttentionSpan:
    """If `spans` is None, the step has only decodes, so span i is token i."""
    if spans is None:
        token = index
        tokens = 1
    else:
        token = tl.load(spans + 2 * index)
        tokens = tl.load(spans + 2 * index + 1)
    position = tl.load(blocks.positions + token)
    if operands.last_visible is None:
        newest_key = position + tokens - 1
    else:
        newest_key = tl.load(operands.last_visible + token + tokens - 1)
    return AttentionSpan(
        token=token,
        tokens=tokens,
        position=position,
        newest_key=newest_key,
        blocks=row_of(blocks, token),
        kv_head=kv_head,
    )


@jit
def _first_visible(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The first position that a query at `position` attends to."""
    return tl.zeros_like(position) if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)


@jit
def tile_range(position: tl.tensor, newest_key: tl.tensor, WINDOW: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """The first tile of keys that a span attends to, and the tile after the last."""
    return _first_visible(position, WINDOW) // KEYS, newest_key // KEYS + 1


@jit
def _query_offsets(span: AttentionSpan, query: tl.tensor, STRIDE: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """Where these queries lie in a matrix with a row for each token, and which of the elements exist."""
    dim = tl.arange(0, SHAPE.padded_size)[None, :]
    token = span.token + query // SHAPE.group
    head = span.kv_head * SHAPE.group + query % SHAPE.group
    inside = (query < span.tokens * SHAPE.group)[:, None] & (dim < SHAPE.size)
    return (token * STRIDE + head * SHAPE.size)[:, None] + dim, inside


@jit
def load_queries(
    operands: AttentionOperands, span: AttentionSpan, SHAPE: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tensor:
    offsets, inside = _query_offsets(span, tl.arange(0, QUERIES), SHAPE.qkv_stride, SHAPE)
    return to_product_dtype(tl.load(operands.qkv + offsets, inside, 0.0), operands)


@jit
def to_product_dtype(queries: tl.tensor, operands: AttentionOperands) -> tl.tensor:
    """Converts queries to the activations' dtype, or to float16 with an FP8 cache: a GPU widens FP8 only to float16."""
    queries = queries.to(operands.qkv.dtype.element_ty)
    if operands.cache.scales is not None and queries.dtype == tl.bfloat16:
        queries = tl.clamp(queries.to(tl.float32), -LARGEST_FLOAT16, LARGEST_FLOAT16, tl.PropagateNan.ALL)
        queries = queries.to(tl.float16)
    return queries


@jit
def store_output(
    operands: AttentionOperands, span: AttentionSpan, query: tl.tensor, values: tl.tensor, SHAPE: tl.constexpr
) -> None:
    offsets, inside = _query_offsets(span, query, SHAPE.kv_heads * SHAPE.group * SHAPE.size, SHAPE)
    tl.store(operands.out + offsets, values, inside)


@jit
def accumulate(
    softmax: Softmax,
    queries: tl.tensor,
    operands: AttentionOperands,
    span: AttentionSpan,
    begin: tl.tensor,
    end: tl.tensor,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> Softmax:
    """Fold in the keys at positions [begin, end). MASKED may be false only if every query sees all those keys."""
    sums, peaks, totals = softmax
    dim = tl.arange(0, SHAPE.padded_size)[None, :]
    token_in_span = tl.minimum(tl.arange(0, queries.shape[0]) // SHAPE.group, span.tokens - 1)
    query_position = span.position + token_in_span
    if operands.last_visible is None:
        last_visible = query_position
    else:
        last_visible = tl.load(operands.last_visible + span.token + token_in_span)
    oldest_key = _first_visible(span.position, SHAPE.window)
    key_in_tile = tl.arange(0, KEYS)
    newest_key = span.newest_key
    for start in range(begin, end, KEYS):
        position = start + key_in_tile
        # Tiles are aligned to their size, so `start` and `key_in_tile` can be divided separately. The compiler then
        # moves most of the addressing out of the loop.
        block_index = start // BLOCK + key_in_tile // BLOCK
        offset = key_in_tile % BLOCK if KEYS >= BLOCK else (start + key_in_tile) % BLOCK
        if MASKED:  # Unwritten slots are not read, because they can hold NaN, and 0 * NaN is NaN.
            is_written = (position >= oldest_key) & (position <= newest_key)
            block_index = tl.minimum(tl.maximum(block_index, oldest_key // BLOCK), newest_key // BLOCK)
        else:
            is_written = tl.full((KEYS,), True, tl.int1)
        page = key_page(tl.load(span.blocks + block_index), span.kv_head, SHAPE)
        key_pointers = slot_pointer(operands.cache, page, offset, SHAPE)[:, None] + dim
        inside = is_written[:, None] & (dim < SHAPE.size)

        keys = widen(tl.load(key_pointers, inside, 0.0)).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if operands.cache.scales is None:
            scores *= operands.score_scale
        else:
            key_scales = tl.load(scale_pointer(operands.cache, page, offset, SHAPE))
            scores *= (key_scales * (operands.score_scale / STORED_PEAK))[None, :]
        if MASKED:
            is_visible = position[None, :] <= last_visible[:, None]
            if SHAPE.window is not None:
                is_visible &= position[None, :] > query_position[:, None] - SHAPE.window
            if SHAPE.skips_first_key:
                is_visible &= position[None, :] >= tl.minimum(query_position, 1)[:, None]
            scores = tl.where(is_visible, scores, -math.inf)

        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peaks[:, None])
        rescale = tl.exp2(peaks - new_peaks)
        totals = totals * rescale + tl.sum(weights, 1)
        peaks = new_peaks
        # `normalise` divides by STORED_PEAK at the end. Dividing here would make small weights underflow.
        if operands.cache.scales is not None:  # The page after a page of keys holds their values.
            value_scales = tl.load(scale_pointer(operands.cache, page + 1, offset, SHAPE))
            weights *= tl.where(is_written, value_scales, 0.0)[None, :]
        values = widen(tl.load(key_pointers + SHAPE.page_elements, inside, 0.0)).to(queries.dtype)
        sums = tl.dot(weights.to(values.dtype), values, sums * rescale[:, None], input_precision="ieee")
    return Softmax(sums=sums, peaks=peaks, totals=totals)


@jit
def add_sinks(
    softmax: Softmax, operands: AttentionOperands, span: AttentionSpan, is_first_part: tl.tensor, SHAPE: tl.constexpr
) -> Softmax:
    """Fold in each head's sink: one more score, whose value is zero. Of a split span, only the first part does so."""
    head = span.kv_head * SHAPE.group + tl.arange(0, softmax.peaks.shape[0]) % SHAPE.group
    scores = tl.where(is_first_part, tl.load(operands.sinks + head) * TO_BASE_2, -math.inf)
    peaks = tl.maximum(softmax.peaks, scores)
    rescale = tl.exp2(softmax.peaks - peaks)
    totals = softmax.totals * rescale + tl.exp2(scores - peaks)
    return Softmax(sums=softmax.sums * rescale[:, None], peaks=peaks, totals=totals)


@jit
def normalise(softmax: Softmax, operands: AttentionOperands) -> tl.tensor:
    """Each query's output, and the log-sum-exp of its scores in base 2.

    If the keys are split among programs, a query may see no key in this program, so its total is clamped above zero.
    """
    totals = tl.maximum(softmax.totals, SMALLEST_TOTAL, tl.PropagateNan.ALL)
    factors = 1 / totals
    if operands.cache.scales is not None:
        factors /= STORED_PEAK
    return softmax.sums * factors[:, None], softmax.peaks + tl.log2(totals)
