"""Attention's arithmetic: some queries over one tile of keys, and the merge of the tiles' results.

A tile is `KEY_TILE` keys, and starts at a multiple of that. Each query gets a partial result from each tile, which
depends on nothing but that query and that tile: a key that the query cannot see adds an exact zero. A query's partial
results are then merged from the first tile to the last. So the bits are the same whichever thread computes a tile, and
whichever other queries are computed with it.

Scores are in base 2: a key's softmax weight is 2^(score - peak).
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import float32

from chairlift.kernels.cpu.attention.products import OUT_STRIDE, multiplier, x_row_bytes
from chairlift.kernels.cpu.codegen.compiler import inlined, named_for, subroutine
from chairlift.kernels.cpu.codegen.intrinsics import LANES, as_floats, float_of_bits, is_null
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats, Ints, Longs, OptionalFloats
from chairlift.kernels.cpu.codegen.vectors import (
    EXPONENT_BIAS,
    LOWEST_EXPONENT,
    MANTISSA_BITS,
    exp2,
    fill_outside,
    fma,
    lane_max,
    lane_sum,
    load,
    mask_outside,
    maximum,
    splat,
    store,
    store_uint16_pairs,
)
from chairlift.kernels.cpu.kv_cache import KEY_SCALES, KEYS, VALUE_SCALES, KvFormat, padded_head_size, values_offset
from chairlift.kernels.cpu.layouts import LARGEST_INT16, PANEL
from chairlift.kernels.paging import BLOCK_SIZE

TILE_BLOCKS = 8
KEY_TILE = TILE_BLOCKS * BLOCK_SIZE
TO_BASE_2 = 1 / math.log(2)
NO_SCORE = -1e30  # Used in place of -infinity, because -infinity minus itself would be NaN.
MIN_WEIGHT_SCALE = 1e-30  # For a query that sees no key of a tile.

# A query's result, over one tile or over several, is an array of floats with these entries.
PEAK = 0  # The highest score, rounded up to an integer.
TOTAL = 1  # The sum of the softmax weights.
SUMS_SCALE = 2  # Only in a tile's partial result: the factor that turns its sums from fixed point into real numbers.
SUMS = LANES  # From here on, [padded head size]: the sum of the values, each times its softmax weight.


class Queries(NamedTuple):
    """Queries that belong to one KV head."""

    rows: Bytes  # [queries, `x_row_bytes`], in the type that the instruction takes
    scales: Floats  # [queries]: the factor that turns a query's product with a key into a score
    visible: Ints  # [queries, 2]: the first position that a query sees, and the position after its last


class Tile(NamedTuple):
    """One KV head's keys and values in a tile, and the scratch memory for attending to them."""

    shares: Longs  # [TILE_BLOCKS]: where this head's keys, values and scales start in each cache block
    next_shares: Longs  # The same for the tile that will be computed next, which is only prefetched.
    key_scales: Floats  # [KEY_TILE]
    value_scales: Floats  # [KEY_TILE]
    scores: Floats  # [rows, OUT_STRIDE], where rows is the instruction set's `tile_rows`
    weights: Bytes  # [rows, `x_row_bytes`]: each softmax weight times its value's scale
    partials: Floats  # [rows, OUT_STRIDE]: each query's result over this tile


@subroutine
def gather_scales(tile: Tile, begin: int, end: int) -> None:
    """Copy the scales of the tile's keys [begin, end) from their blocks. Other slots may hold NaN, and get a 1."""
    for block in range(begin // BLOCK_SIZE, (end + BLOCK_SIZE - 1) // BLOCK_SIZE):
        for slot in range(0, BLOCK_SIZE, LANES):
            k = block * BLOCK_SIZE + slot
            key_scales = load(as_floats(tile.shares[block] + KEY_SCALES) + slot)
            value_scales = load(as_floats(tile.shares[block] + VALUE_SCALES) + slot)
            store(tile.key_scales + k, fill_outside(key_scales, begin - k, end - k, 1))
            store(tile.value_scales + k, fill_outside(value_scales, begin - k, end - k, 1))


@inlined
def find_peak(scores: Floats, key_scales: Floats, begin: int, end: int, seen_begin: int, seen_end: int) -> float32:
    """Scale one query's scores[begin:end], mask them outside [seen_begin, seen_end), and return the highest."""
    peaks = splat(-math.inf)
    sees_all = seen_begin <= begin and end <= seen_end
    for k in range(begin, end, BLOCK_SIZE):
        first = load(scores + k) * load(key_scales + k)
        second = load(scores + (k + LANES)) * load(key_scales + (k + LANES))
        if not sees_all:
            first = mask_outside(first, seen_begin - k, seen_end - k)
            second = mask_outside(second, seen_begin - k - LANES, seen_end - k - LANES)
        store(scores + k, first)
        store(scores + (k + LANES), second)
        peaks = maximum(maximum(first, second), peaks)
    return float32(lane_max(peaks))


@functools.cache
def tile_attention(kv: KvFormat) -> Callable[..., None]:
    multiply = multiplier(kv)
    is_fixed_point = kv.dot.arithmetic.integer
    depth = kv.dot.arithmetic.depth
    element_bytes = kv.element.itemsize
    operand_bytes = kv.operand.itemsize
    row_bytes = x_row_bytes(kv)
    # A query's rounded weights add up to at most this much, so that their product with the values fits an int32.
    max_weight_sum = 2**31 // kv.largest_value - KEY_TILE

    @inlined
    def exponentiate(
        scores: Floats, scale: float32, value_scales: Floats, begin: int, end: int, out: Floats, partial: Floats
    ) -> None:
        """Write each softmax weight times its value's scale to `out`, and fill `partial`'s TOTAL and SUMS_SCALE."""
        shift = splat(-partial[PEAK])
        totals = splat(0)
        scaled_totals = splat(0)
        scaled_peaks = splat(0)
        for k in range(begin, end, BLOCK_SIZE):
            first = exp2(fma(load(scores + k), scale, shift))
            second = exp2(fma(load(scores + (k + LANES)), scale, shift))
            totals += first + second
            first = first * load(value_scales + k)
            second = second * load(value_scales + (k + LANES))
            store(out + k, first)
            store(out + (k + LANES), second)
            scaled_totals += first + second
            scaled_peaks = maximum(maximum(first, second), scaled_peaks)
        partial[TOTAL] = lane_sum(totals)
        partial[SUMS_SCALE] = 1
        if is_fixed_point:
            scale_for_sum = lane_sum(scaled_totals) * float32(1 / max_weight_sum)
            scale_for_peak = lane_max(scaled_peaks) * float32(1 / LARGEST_INT16)
            nan_or_zero = float32(0) * scale_for_sum  # A NaN value has a NaN scale, which `max` could drop.
            partial[SUMS_SCALE] = max(scale_for_sum, scale_for_peak, float32(MIN_WEIGHT_SCALE)) + nan_or_zero

    @subroutine
    def scores_to_weights(tile: Tile, queries: Queries, rows: int, tile_start: int, begin: int, end: int) -> None:
        """Each stage has its own loop over the rows, so that one row's slow reduction overlaps the next row's work."""
        for row in range(rows):
            seen_begin = queries.visible[2 * row] - tile_start
            seen_end = queries.visible[2 * row + 1] - tile_start
            peak = find_peak(tile.scores + row * OUT_STRIDE, tile.key_scales, begin, end, seen_begin, seen_end)
            tile.partials[row * OUT_STRIDE + PEAK] = max(float32(NO_SCORE), np.ceil(peak * queries.scales[row]))
        for row in range(rows):
            scores = tile.scores + row * OUT_STRIDE
            out = scores if is_fixed_point else as_floats(tile.weights + row * row_bytes)
            partial = tile.partials + row * OUT_STRIDE
            exponentiate(scores, queries.scales[row], tile.value_scales, begin, end, out, partial)
        if is_fixed_point:
            for row in range(rows):
                scores = tile.scores + row * OUT_STRIDE
                inverse = float32(1) / tile.partials[row * OUT_STRIDE + SUMS_SCALE]
                for k in range(begin, end, BLOCK_SIZE):
                    pairs = tile.weights + (row * row_bytes + k * operand_bytes)
                    store_uint16_pairs(pairs, load(scores + k), load(scores + (k + LANES)), inverse)

    def attend_tile(tile: Tile, queries: Queries, rows: int, size: int, tile_start: int, begin: int, end: int) -> None:
        """Compute `tile.partials` for the first `rows` queries, over the blocks that hold the tile's keys [begin, end).

        The values are prefetched while the keys are multiplied, and the next tile's keys while the values are.
        """
        first_block = begin // BLOCK_SIZE
        end_block = (end + BLOCK_SIZE - 1) // BLOCK_SIZE
        values = values_offset(size, element_bytes)
        for block in range(first_block, end_block):
            shares = tile.shares + block
            scores = tile.scores + block * BLOCK_SIZE
            multiply(rows, queries.rows, shares, KEYS, size // depth, size // depth, scores, shares, values)

        scores_to_weights(tile, queries, rows, tile_start, first_block * BLOCK_SIZE, end_block * BLOCK_SIZE)

        # A slot that was never written may hold any bits. As integers they are harmless, but a float may be NaN.
        slots = (end_block * BLOCK_SIZE if is_fixed_point else end) - first_block * BLOCK_SIZE
        for k in range(0, size, PANEL):
            panel_offset = k * BLOCK_SIZE * element_bytes
            multiply(
                rows,
                tile.weights + first_block * BLOCK_SIZE * operand_bytes,
                tile.shares + first_block,
                values + panel_offset,
                slots // depth,
                BLOCK_SIZE // depth,
                tile.partials + (SUMS + k),
                tile.next_shares + first_block,
                KEYS + panel_offset,
            )

    return subroutine(named_for(kv.name, attend_tile))


@subroutine
def start_result(result: Floats, size: int, sinks: OptionalFloats, head: int) -> None:
    """Set a query's result to what it is before any key. An attention sink is a first score with a value of zero."""
    for k in range(0, padded_head_size(size), LANES):
        store(result + (SUMS + k), splat(0))
    result[PEAK] = NO_SCORE
    result[TOTAL] = 0
    if not is_null(sinks):
        score = sinks[head] * float32(TO_BASE_2)
        result[PEAK] = np.ceil(score)
        result[TOTAL] = lane_max(exp2(splat(score - result[PEAK])))


@inlined
def power_of_two(exponent: float32) -> float32:
    """The exponent must be an integer, and not positive."""
    if exponent >= LOWEST_EXPONENT:
        return float32(float_of_bits((int(exponent) + EXPONENT_BIAS) << MANTISSA_BITS))
    return float32(0)


@subroutine
def merge_partial(result: Floats, partial: Floats, size: int) -> None:
    """Add the next tile's partial result to a query's result, as the online softmax of FlashAttention does."""
    peak = max(result[PEAK], partial[PEAK])
    result_factor = power_of_two(result[PEAK] - peak)
    partial_factor = power_of_two(partial[PEAK] - peak)
    result[PEAK] = peak
    result[TOTAL] = result[TOTAL] * result_factor + partial[TOTAL] * partial_factor
    sums_factor = partial[SUMS_SCALE] * partial_factor
    for k in range(SUMS, SUMS + size, LANES):
        store(result + k, fma(load(partial + k), sums_factor, load(result + k) * result_factor))


@subroutine
def finish_result(result: Floats, size: int, out: Floats) -> None:
    """Write the query's output, which is the weighted mean of the values."""
    inverse = float32(1) / result[TOTAL]
    whole_vectors = size - size % LANES
    for k in range(0, whole_vectors, LANES):
        store(out + k, load(result + (SUMS + k)) * inverse)
    for k in range(whole_vectors, size):
        out[k] = result[SUMS + k] * inverse
