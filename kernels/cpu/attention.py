"""Paged attention, for decodes and prompt chunks alike.

A task is one span's queries for some of the KV heads. It walks each head's context in stretches that are fixed by
absolute position, with a running softmax. A key that a query cannot see adds an exact zero, so the query's result does
not depend on which span it came in.

While a stretch's keys are multiplied its values are prefetched, and while those are, the next stretch's keys.
"""

import functools
from collections.abc import Callable

from numpy import float32

from chairlift.kernels.cpu.codegen.compiler import Floats, Halves, Ints, Words, named_for, subroutine
from chairlift.kernels.cpu.codegen.instructions import InstructionSet
from chairlift.kernels.cpu.codegen.micro_kernel import Product, strip_product
from chairlift.kernels.cpu.codegen.vectors import (
    LANES,
    as_words,
    exp,
    float_of_bits,
    lane_max,
    lane_sum,
    load,
    mask_outside,
    maximum,
    splat,
    store,
)
from chairlift.kernels.cpu.layouts import STREAMS, STRIP, cache_layout
from chairlift.kernels.interface import BLOCK_SIZE, Heads

STRETCH = 8 * BLOCK_SIZE
# Neither stride is a power of two, so that rows fall in different cache sets.
SCORE_STRIDE = STRETCH + LANES
QUERY_STRIDE = 512 + LANES  # Room for the largest head.
SPAN_QUERIES = 48
SHORT_CONTEXT = 1024
NO_SCORE = -1e30  # Finite, so that the difference of two is zero.
HALF_BYTES = 2


def padded_size(heads: Heads) -> int:
    return -(-heads.size // STRIP) * STRIP


def block_halves(heads: Heads) -> int:
    """The size of one layer's block. `rotate_and_store` gives its layout."""
    return heads.kv * 2 * BLOCK_SIZE * padded_size(heads)


def span_tokens(heads: Heads) -> int:
    return max(1, SPAN_QUERIES // heads.group)


def heads_in_a_task(heads: Heads, threads: int) -> int:
    """Neighbouring heads lie together and stream well, so as many as leave each thread an equal task."""
    return max(count for count in range(1, max(1, heads.kv // threads) + 1) if heads.kv % count == 0)


def scratch_floats(heads: Heads) -> int:
    return LANES + span_tokens(heads) * heads.group * (QUERY_STRIDE + padded_size(heads) + SCORE_STRIDE + 2)


def cache_products(instructions: InstructionSet) -> tuple[Product, Product]:
    """Queries times keys, and weights times values."""
    layout = cache_layout(instructions)
    return (
        Product(instructions, layout, 4 * QUERY_STRIDE, SCORE_STRIDE, accumulates=False),
        Product(instructions, layout, 4 * SCORE_STRIDE, STRIP),
    )


@subroutine
def soften(scores: Floats, begin: int, end: int, seen_begin: int, seen_end: int, state: Floats) -> float32:
    """Turn scores[begin:end] into weights, with zeros outside the seen range.

    `state` is the query's largest score and its total weight so far. Returns the factor for its earlier sums.
    """
    if seen_begin > begin or seen_end < end:
        for k in range(begin, end, LANES):
            if k < seen_begin or k + LANES > seen_end:
                store(scores + k, mask_outside(load(scores + k), seen_begin - k, seen_end - k))
    peaks = splat(state[0])
    for k in range(begin, end, 2 * LANES):
        peaks = maximum(load(scores + (k + LANES)), maximum(load(scores + k), peaks))
    peak = lane_max(peaks)
    totals = splat(0)
    for k in range(begin, end, 2 * LANES):
        first, second = exp(load(scores + k) - peak), exp(load(scores + (k + LANES)) - peak)
        store(scores + k, first)
        store(scores + (k + LANES), second)
        totals = totals + first + second
    factor: float32 = float32(1) if peak == state[0] else lane_max(exp(splat(state[0] - peak)))
    state[0] = peak
    state[1] = state[1] * factor + lane_sum(totals)
    return factor


@subroutine
def plan_prefetch(streams: Words, blocks: Ints, count: int, turn: int, block_stride: int, half_block: int) -> None:
    """Cut the keys or values of `count` blocks into equal streams, and give each one's byte offset for this turn."""
    for stream in range(STREAMS):
        piece = stream * count + min(turn, count - 1)
        offset = blocks[piece // STREAMS] * block_stride + piece % STREAMS * (half_block // STREAMS)
        streams[stream] = offset * HALF_BYTES


@subroutine
def blocks_of_stretch(base: int, oldest: int, context: int) -> tuple[int, int]:
    """The index of the first block that is seen, and their count."""
    first = max(base, oldest) // BLOCK_SIZE
    return first, (min(base + STRETCH, context) + BLOCK_SIZE - 1) // BLOCK_SIZE - first


@functools.cache
def head_attention(instructions: InstructionSet) -> Callable[..., None]:
    multiply_keys, multiply_values = map(strip_product, cache_products(instructions))

    def attend_head(
        queries: Floats, sums: Floats, scratch: Floats, streams: Words, position: int, tokens: int, group: int,
        size: int, padded: int, window: int, blocks: Ints, block_stride: int, keys: Halves, next_head: Halves,
    ) -> None:  # fmt: skip
        """Attention for one KV head, whose first query is at `position`. `keys` is that head's part of block 0."""
        count, half_block = tokens * group, BLOCK_SIZE * padded
        scores = scratch  # [count, SCORE_STRIDE]
        states = scores + count * SCORE_STRIDE  # [count, 2]
        for k in range(0, count * padded, LANES):
            store(sums + k, splat(0))
        for query in range(count):
            states[2 * query], states[2 * query + 1] = NO_SCORE, 0

        values = keys + half_block
        oldest, context = max(0, position + 1 - window), position + tokens
        first_base = oldest - oldest % STRETCH
        for base in range(first_base, context, STRETCH):
            first, length = blocks_of_stretch(base, oldest, context)
            for turn in range(length):
                plan_prefetch(streams, blocks + first, length, turn, block_stride, half_block)
                block, target = blocks[first + turn] * block_stride, scores + ((first + turn) * BLOCK_SIZE - base)
                multiply_keys(count, queries, keys + block, 0, size, keys, target, values, streams)

            for token in range(tokens):
                begin, seen_end = first * BLOCK_SIZE - base, position + token + 1 - base
                for query in range(token * group, (token + 1) * group):
                    row, state = scores + query * SCORE_STRIDE, states + 2 * query
                    factor = soften(row, begin, begin + length * BLOCK_SIZE, seen_end - window, seen_end, state)
                    if factor != 1:
                        scale_sums(sums, query, count, padded, factor)

            is_last = base + STRETCH >= context
            next_first, next_length = blocks_of_stretch(first_base if is_last else base + STRETCH, oldest, context)
            for turn in range(length):
                plan_prefetch(streams, blocks + next_first, next_length, turn, block_stride, half_block)
                start, stop = max(oldest, (first + turn) * BLOCK_SIZE), min(context, (first + turn + 1) * BLOCK_SIZE)
                block = values + (blocks[first + turn] * block_stride + start % BLOCK_SIZE * STRIP)
                for k in range(0, padded, STRIP):
                    upcoming = (next_head if is_last else keys) + k * BLOCK_SIZE // STREAMS
                    multiply_values(
                        count, scores + (start - base), block + k * BLOCK_SIZE, 0, stop - start, keys,
                        sums + k * count, upcoming, streams,
                    )  # fmt: skip
        for query in range(count):
            scale_sums(sums, query, count, padded, float32(1) / states[2 * query + 1])

    return subroutine(named_for(instructions.name, attend_head))


@subroutine
def scale_sums(sums: Floats, query: int, count: int, padded: int, factor: float32) -> None:
    for k in range(query * STRIP, count * padded, count * STRIP):
        store(sums + k, load(sums + k) * factor)
        store(sums + (k + LANES), load(sums + (k + LANES)) * factor)


@functools.cache
def attend_kernel(instructions: InstructionSet) -> Callable[..., None]:
    attend_head = head_attention(instructions)

    def attend(
        begin: int, end: int, part: int, scratch: Floats,
        qkv: Floats, qkv_stride: int, kv_heads: int, task_heads: int, group: int, size: int, padded: int, window: int,
        scale_bits: int, spans: Ints, span_count: Ints, rows: Ints, positions: Ints, block_table: Ints,
        table_stride: int, many_spans: int, cache: Halves, block_stride: int, out: Floats, out_stride: int,
    ) -> None:  # fmt: skip
        span = span_count[0] - 1 - begin  # The last spans are the longest, so start them first.
        first, tokens = spans[2 * span], spans[2 * span + 1]
        blocks = block_table + rows[first] * table_stride
        count, head_stride, whole = tokens * group, 2 * BLOCK_SIZE * padded, size - size % LANES
        streams = as_words(scratch)
        queries = scratch + LANES  # [count, QUERY_STRIDE]
        sums = queries + count * QUERY_STRIDE  # [padded / 32, count, 32]
        if tokens == 1 and positions[first] < SHORT_CONTEXT and span_count[0] >= many_spans:
            task_heads = kv_heads  # There is work for every thread, and a task this small is not worth splitting.

        for kv_head in range(part * task_heads, min(kv_heads, (part + 1) * task_heads)):
            for token in range(tokens):
                for member in range(group):
                    source = qkv + ((first + token) * qkv_stride + (kv_head * group + member) * size)
                    target = queries + (token * group + member) * QUERY_STRIDE
                    for k in range(0, padded, LANES):
                        store(target + k, load(source + k) * float_of_bits(scale_bits))
            keys = cache + kv_head * head_stride
            next_head = keys + head_stride if (kv_head + 1) % task_heads else keys
            attend_head(
                queries, sums, sums + count * padded, streams, positions[first], tokens, group, size, padded, window,
                blocks, block_stride, keys, next_head,
            )  # fmt: skip
            for token in range(tokens):
                for member in range(group):
                    source = sums + (token * group + member) * STRIP
                    target = out + ((first + token) * out_stride + (kv_head * group + member) * size)
                    for k in range(0, whole, LANES):
                        store(target + k, load(source + (k // STRIP * count * STRIP + k % STRIP)))
                    for k in range(whole, size):
                        target[k] = source[k // STRIP * count * STRIP + k % STRIP]

    return named_for(instructions.name, attend)
