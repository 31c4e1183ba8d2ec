"""Attention for one KV head over the paged cache, with an online softmax as in FlashAttention.

The context is walked in tiles of `KEY_TILE` keys, which start at fixed positions. A key that a query cannot see adds an
exact zero, so the query's result does not depend on how its prompt was cut into spans.

A tile's values are prefetched while its keys are multiplied, and the next tile's keys while its values are multiplied.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from numpy import float32

from chairlift.kernels.cpu.codegen.compiler import inlined, named_for, subroutine
from chairlift.kernels.cpu.codegen.gemm import Gemm
from chairlift.kernels.cpu.codegen.instructions import InstructionSet
from chairlift.kernels.cpu.codegen.intrinsics import LANES, is_null
from chairlift.kernels.cpu.codegen.micro_kernel import panel_multiplier
from chairlift.kernels.cpu.codegen.signature import Float16s, Floats, Ints, Longs, OptionalFloats
from chairlift.kernels.cpu.codegen.vectors import exp, lane_max, lane_sum, load, mask_outside, maximum, splat, store
from chairlift.kernels.cpu.kv_cache import FLOAT16_BYTES, key_elements
from chairlift.kernels.cpu.layouts import FLOAT_BYTES, KV_STREAMS, PANEL, kv_layout
from chairlift.kernels.paging import BLOCK_SIZE

KEY_TILE = 8 * BLOCK_SIZE  # The keys in one tile.
LARGEST_HEAD = 512
# Neither stride is a power of two, so that rows fall in different cache sets.
SCORE_STRIDE = KEY_TILE + LANES
QUERY_STRIDE = LARGEST_HEAD + LANES
NO_SCORE = -1e30  # Used in place of -infinity, because -infinity minus itself would be NaN.

# A query's softmax state is these two floats.
RUNNING_MAX = 0
RUNNING_SUM = 1
STATE_FLOATS = 2


class QuerySpan(NamedTuple):
    """Consecutive tokens of one sequence, and how they attend."""

    position: int  # The position of the first token.
    tokens: int
    context: int  # The number of positions that have keys.
    causal: bool  # Whether keys after a query's own position are hidden from that query.
    group: int  # Query heads for each KV head.
    size: int  # The size of a head.
    padded_size: int
    window: int
    blocks: Ints  # The sequence's row of the block table.
    block_stride: int


class Workspace(NamedTuple):
    """A task's scratch memory. There is a query for each token and each head of the group."""

    streams: Longs  # [KV_STREAMS]: the byte offsets at which the micro-kernel prefetches
    queries: Floats  # [queries, QUERY_STRIDE], already scaled
    sums: Floats  # [padded size / 32, queries, 32]: the weighted values so far, and in the end the result
    scores: Floats  # [queries, SCORE_STRIDE]
    states: Floats  # [queries, STATE_FLOATS]


def kv_gemms(instructions: InstructionSet) -> tuple[Gemm, Gemm]:
    """The two products of attention: queries times keys, and softmax weights times values."""
    layout = kv_layout(instructions)
    return (
        Gemm(instructions, layout, x_row_bytes=FLOAT_BYTES * QUERY_STRIDE, out_stride=SCORE_STRIDE, accumulates=False),
        Gemm(instructions, layout, x_row_bytes=FLOAT_BYTES * SCORE_STRIDE, out_stride=PANEL),
    )


@inlined
def start_softmax(span: QuerySpan, work: Workspace, sinks: OptionalFloats, first_head: int) -> None:
    """Set each query's state to what it is before any key. An attention sink is a first score with a value of zero."""
    queries = span.tokens * span.group
    for k in range(0, queries * span.padded_size, LANES):
        store(work.sums + k, splat(0))
    for query in range(queries):
        state = work.states + query * STATE_FLOATS
        if is_null(sinks):
            state[RUNNING_MAX] = NO_SCORE
            state[RUNNING_SUM] = 0
        else:
            state[RUNNING_MAX] = sinks[first_head + query % span.group]
            state[RUNNING_SUM] = 1


@subroutine
def update_softmax(scores: Floats, begin: int, end: int, seen_begin: int, seen_end: int, state: Floats) -> float32:
    """Turn one query's scores[begin:end] into unnormalised weights, with zeros outside [seen_begin, seen_end).

    Returns the factor by which the query's earlier sums must shrink, which is 1 unless the maximum has grown.
    """
    if seen_begin > begin or seen_end < end:
        for k in range(begin, end, LANES):
            if k < seen_begin or k + LANES > seen_end:
                store(scores + k, mask_outside(load(scores + k), seen_begin - k, seen_end - k))
    peaks = splat(state[RUNNING_MAX])
    for k in range(begin, end, 2 * LANES):
        peaks = maximum(load(scores + (k + LANES)), maximum(load(scores + k), peaks))
    peak = lane_max(peaks)
    totals = splat(0)
    for k in range(begin, end, 2 * LANES):
        first = exp(load(scores + k) - peak)
        second = exp(load(scores + (k + LANES)) - peak)
        store(scores + k, first)
        store(scores + (k + LANES), second)
        totals = totals + first + second
    factor: float32 = float32(1) if peak == state[RUNNING_MAX] else lane_max(exp(splat(state[RUNNING_MAX] - peak)))
    state[RUNNING_MAX] = peak
    state[RUNNING_SUM] = state[RUNNING_SUM] * factor + lane_sum(totals)
    return factor


@subroutine
def scale_sums(sums: Floats, query: int, queries: int, padded_size: int, factor: float32) -> None:
    for k in range(query * PANEL, queries * padded_size, queries * PANEL):
        store(sums + k, load(sums + k) * factor)
        store(sums + (k + LANES), load(sums + (k + LANES)) * factor)


@inlined
def scores_to_weights(span: QuerySpan, work: Workspace, tile_start: int, first_block: int, block_count: int) -> None:
    """The online softmax's update for one key tile, for every query."""
    begin = first_block * BLOCK_SIZE - tile_start
    end = begin + block_count * BLOCK_SIZE
    for token in range(span.tokens):
        seen_end = (span.position + token + 1 if span.causal else span.context) - tile_start
        for query in range(token * span.group, (token + 1) * span.group):
            scores = work.scores + query * SCORE_STRIDE
            state = work.states + query * STATE_FLOATS
            factor = update_softmax(scores, begin, end, seen_end - span.window, seen_end, state)
            if factor != 1:
                scale_sums(work.sums, query, span.tokens * span.group, span.padded_size, factor)


@subroutine
def plan_prefetch(streams: Longs, blocks: Ints, count: int, index: int, block_stride: int, float16s: int) -> None:
    """Choose what to prefetch while block number `index` of a tile is multiplied.

    The keys or values of `count` blocks are cut into `KV_STREAMS` equal streams, and each stream into `count` pieces.
    `streams` gets the byte offset of each stream's piece `index`. `float16s` is the size of a block's keys or values.
    """
    for stream in range(KV_STREAMS):
        piece = stream * count + min(index, count - 1)
        offset = blocks[piece // KV_STREAMS] * block_stride + piece % KV_STREAMS * (float16s // KV_STREAMS)
        streams[stream] = offset * FLOAT16_BYTES


@subroutine
def blocks_of_tile(tile_start: int, oldest_key: int, context: int) -> tuple[int, int]:
    """The first index and the count of the tile's blocks that hold any of the positions [oldest_key, context)."""
    first = max(tile_start, oldest_key) // BLOCK_SIZE
    end = (min(tile_start + KEY_TILE, context) + BLOCK_SIZE - 1) // BLOCK_SIZE
    return first, end - first


@functools.cache
def head_attention(instructions: InstructionSet) -> Callable[..., None]:
    multiply_keys, multiply_values = map(panel_multiplier, kv_gemms(instructions))

    def attend_head(span: QuerySpan, work: Workspace, keys: Float16s, next_keys: Float16s) -> None:
        """Compute `work.sums` from `work.queries`. `keys` points to this head's keys in block 0 of the cache.

        `next_keys` belongs to the head that will be computed next, and is only prefetched.
        """
        queries = span.tokens * span.group
        float16s = key_elements(span.padded_size)
        values = keys + float16s
        oldest_key = max(0, span.position + 1 - span.window)
        context = span.context
        first_tile_start = oldest_key - oldest_key % KEY_TILE
        for tile_start in range(first_tile_start, context, KEY_TILE):
            first, count = blocks_of_tile(tile_start, oldest_key, context)
            for index in range(count):
                plan_prefetch(work.streams, span.blocks + first, count, index, span.block_stride, float16s)
                multiply_keys(
                    rows=queries,
                    x=work.queries,
                    weights=keys + span.blocks[first + index] * span.block_stride,
                    k_steps=span.size,
                    out=work.scores + ((first + index) * BLOCK_SIZE - tile_start),
                    upcoming=values,
                    streams=work.streams,
                )

            scores_to_weights(span, work, tile_start, first, count)

            is_last_tile = tile_start + KEY_TILE >= context
            next_tile_start = first_tile_start if is_last_tile else tile_start + KEY_TILE
            next_first, next_count = blocks_of_tile(next_tile_start, oldest_key, context)
            for index in range(count):
                plan_prefetch(work.streams, span.blocks + next_first, next_count, index, span.block_stride, float16s)
                start = max(oldest_key, (first + index) * BLOCK_SIZE)
                stop = min(context, (first + index + 1) * BLOCK_SIZE)
                block_values = values + (span.blocks[first + index] * span.block_stride + start % BLOCK_SIZE * PANEL)
                for k in range(0, span.padded_size, PANEL):
                    multiply_values(
                        rows=queries,
                        x=work.scores + (start - tile_start),
                        weights=block_values + k * BLOCK_SIZE,
                        k_steps=stop - start,
                        out=work.sums + k * queries,
                        upcoming=(next_keys if is_last_tile else keys) + k * BLOCK_SIZE // KV_STREAMS,
                        streams=work.streams,
                    )
        for query in range(queries):
            total = work.states[query * STATE_FLOATS + RUNNING_SUM]
            scale_sums(work.sums, query, queries, span.padded_size, float32(1) / total)

    return subroutine(named_for(instructions.name, attend_head))
