"""Paged attention, for decodes and prompt chunks alike.

A task is one span's queries for one KV head. It walks the context in stretches that are fixed by absolute position,
with a running softmax. A key that a query cannot see adds an exact zero, so the query's result does not depend on
which span it came in.
"""

import functools
from collections.abc import Callable

from numpy import float32

from chairlift.kernels.cpu.compiler import Floats, Halves, Ints, named_for, subroutine
from chairlift.kernels.cpu.instructions import InstructionSet
from chairlift.kernels.cpu.layouts import STRIP, cache_layout
from chairlift.kernels.cpu.tile import Product, strip_product
from chairlift.kernels.cpu.vectors import (
    LANES,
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
from chairlift.kernels.interface import BLOCK_SIZE, Heads

STRETCH = 8 * BLOCK_SIZE
SCORE_STRIDE = STRETCH + LANES  # Not a power of two, so that rows fall in different cache sets.
SPAN_QUERIES = 48
NO_SCORE = -1e30  # Finite, so that the difference of two is zero.
QUERY_STRIDE = 512 + LANES  # Room for the largest head.


def padded_size(heads: Heads) -> int:
    return -(-heads.size // STRIP) * STRIP


def span_tokens(heads: Heads) -> int:
    return max(1, SPAN_QUERIES // heads.group)


def scratch_floats(heads: Heads) -> int:
    return span_tokens(heads) * heads.group * (QUERY_STRIDE + padded_size(heads) + SCORE_STRIDE + 2)


@subroutine
def soften(scores: Floats, begin: int, end: int, seen_begin: int, seen_end: int, state: Floats) -> float:
    """Turn scores[begin:end] into weights, with zeros outside the seen range.

    `state` is the query's largest score and its total weight so far. Returns the factor for its earlier sums.
    """
    peaks = splat(state[0])
    for k in range(begin, end, LANES):
        if k < seen_begin or k + LANES > seen_end:
            store(scores + k, mask_outside(load(scores + k), seen_begin - k, seen_end - k))
        peaks = maximum(load(scores + k), peaks)
    peak = lane_max(peaks)
    totals = splat(0)
    for k in range(begin, end, LANES):
        weights = exp(load(scores + k) - peak)
        store(scores + k, weights)
        totals += weights
    factor: float = lane_max(exp(splat(state[0] - peak)))
    state[0] = peak
    state[1] = state[1] * factor + lane_sum(totals)
    return factor


def cache_products(instructions: InstructionSet) -> tuple[Product, Product]:
    """Queries times keys, and weights times values."""
    layout = cache_layout(instructions)
    return (
        Product(instructions, layout, 4 * QUERY_STRIDE, SCORE_STRIDE, accumulates=False),
        Product(instructions, layout, 4 * SCORE_STRIDE, STRIP),
    )


@functools.cache
def attend_kernel(instructions: InstructionSet) -> Callable[..., None]:
    multiply_keys, multiply_values = map(strip_product, cache_products(instructions))

    def attend(
        begin: int, end: int, kv_head: int, scratch: Floats,
        qkv: Floats, qkv_stride: int, kv_heads: int, group: int, size: int, padded: int, window: int, scale_bits: int,
        spans: Ints, span_count: Ints, rows: Ints, positions: Ints, block_table: Ints, table_stride: int,
        cache: Halves, out: Floats, out_stride: int,
    ) -> None:  # fmt: skip
        span = span_count[0] - 1 - begin  # The last spans are the longest, so start them first.
        token, tokens = spans[2 * span], spans[2 * span + 1]
        first, blocks = positions[token], block_table + rows[token] * table_stride
        count = tokens * group
        queries = scratch  # [count, QUERY_STRIDE]
        sums = queries + count * QUERY_STRIDE  # [padded / 32, count, 32]
        scores = sums + count * padded  # [count, SCORE_STRIDE]
        states = scores + count * SCORE_STRIDE  # [count, 2]

        scale = float_of_bits(scale_bits)
        for query in range(count):
            source = qkv + ((token + query // group) * qkv_stride + (kv_head * group + query % group) * size)
            for k in range(0, padded, LANES):
                store(queries + (query * QUERY_STRIDE + k), load(source + k) * scale)
                store(sums + (query * padded + k), splat(0))
            states[2 * query], states[2 * query + 1] = NO_SCORE, 0

        half_block = BLOCK_SIZE * padded
        head, block_stride = cache + kv_head * 2 * half_block, kv_heads * 2 * half_block
        oldest, context = max(0, first + 1 - window), first + tokens
        for base in range(oldest - oldest % STRETCH, context, STRETCH):
            low, high = max(base, oldest), min(base + STRETCH, context)
            first_block, end_block = low // BLOCK_SIZE, (high + BLOCK_SIZE - 1) // BLOCK_SIZE

            # Each product fetches what the next will read: the next keys, and after the last keys the first values.
            for index in range(first_block, end_block):
                here = blocks[index] * block_stride
                after = blocks[index + 1] * block_stride
                if index + 1 == end_block:
                    after = blocks[first_block] * block_stride + half_block
                multiply_keys(
                    count, queries, head + here, 0, size, head, scores + (index * BLOCK_SIZE - base), head + after
                )

            for query in range(count):
                seen_end = first + query // group + 1 - base
                factor = soften(
                    scores + query * SCORE_STRIDE, first_block * BLOCK_SIZE - base, end_block * BLOCK_SIZE - base,
                    max(0, seen_end - window), seen_end, states + 2 * query,
                )  # fmt: skip
                for k in range(query * STRIP, count * padded, count * STRIP):
                    store(sums + k, load(sums + k) * factor)
                    store(sums + (k + LANES), load(sums + (k + LANES)) * factor)

            for index in range(first_block, end_block):
                here = blocks[index] * block_stride + half_block
                after = blocks[index + 1] * block_stride + (half_block if index + 1 < end_block else 0)
                start, stop = max(low, index * BLOCK_SIZE), min(high, (index + 1) * BLOCK_SIZE)
                for k in range(0, padded, STRIP):
                    values = head + (here + k * BLOCK_SIZE + start % BLOCK_SIZE * STRIP)
                    multiply_values(
                        count,
                        scores + (start - base),
                        values,
                        0,
                        stop - start,
                        head,
                        sums + k * count,
                        head + (after + k * BLOCK_SIZE),
                    )

        for query in range(count):
            target = out + ((token + query // group) * out_stride + (kv_head * group + query % group) * size)
            inverse = float32(1) / states[2 * query + 1]
            for k in range(size):
                target[k] = sums[(k // STRIP * count + query) * STRIP + k % STRIP] * inverse

    return named_for(instructions.name, attend)
