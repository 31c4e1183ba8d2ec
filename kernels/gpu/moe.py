"""A mixture of experts, with nothing that the host has to know, so that it runs inside a graph.

A pair is a row and one of its choices. Pairs are sorted into tiles that each belong to one expert, and one product
runs over all the tiles. Only the experts that have a tile are read.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, jit
from chairlift.kernels.gpu.matmul import multiply_tile
from chairlift.kernels.gpu.rowwise import COLUMNS, activate
from chairlift.kernels.gpu.tiles import power_of_two
from chairlift.kernels.interface import Experts, Linear, Rows

PAIRS_AT_ONCE = 1024


@jit
def _route(
    all_scores: tl.tensor, live: tl.tensor, choices: tl.tensor, weights: tl.tensor, STRIDE: tl.constexpr,
    COUNT: tl.constexpr, PADDED: tl.constexpr, CHOSEN: tl.constexpr, EACH: tl.constexpr, PADDED_EACH: tl.constexpr,
    NORMALISED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row < tl.load(live):
        expert, place = tl.arange(0, PADDED), tl.arange(0, PADDED_EACH)
        scores = tl.load(all_scores + row * STRIDE + expert, expert < COUNT, -math.inf)
        shares = tl.exp(scores - tl.max(scores))
        total, picked, kept = tl.sum(shares), COUNT + place - CHOSEN, tl.zeros((PADDED_EACH,), tl.float32)
        for choice in range(CHOSEN):
            share, best = tl.max(shares, 0, return_indices=True)
            best = tl.minimum(best, COUNT - 1)  # NaN has no best, and must still name an expert.
            picked, kept = tl.where(place == choice, best, picked), tl.where(place == choice, share, kept)
            shares = tl.where(expert == best, -1.0, shares)
        kept /= tl.sum(kept) if NORMALISED else total
        if EACH > CHOSEN:
            kept = tl.where(place < CHOSEN, kept, tl.sigmoid(tl.load(all_scores + row * STRIDE + COUNT)))
        tl.store(choices + row * EACH + place, picked, place < EACH)
        tl.store(weights + row * EACH + place, kept, place < EACH)


@jit
def _sort_pairs(
    choices: tl.tensor, live: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    EACH: tl.constexpr, BINS: tl.constexpr, ROWS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Each expert finds its own pairs. `tiles` gets their count, then each one's expert and number of pairs."""
    expert, pairs, counts = tl.program_id(0), tl.load(live) * EACH, tl.zeros((BINS,), tl.int32)
    for start in range(0, pairs, AT_ONCE):
        pair = start + tl.arange(0, AT_ONCE)
        counts += tl.histogram(tl.load(choices + pair, pair < pairs, BINS - 1), BINS)
    bins, tile_counts = tl.arange(0, BINS), tl.cdiv(counts, ROWS)
    first, own = tl.sum(tl.where(bins < expert, tile_counts, 0)), tl.sum(tl.where(bins == expert, counts, 0))
    if expert == 0:
        tl.store(tiles, tl.sum(tl.where(bins < BINS - 1, tile_counts, 0)))
    for tile in range(tl.cdiv(own, ROWS)):
        tl.store(tiles + 1 + 2 * (first + tile), expert)
        tl.store(tiles + 2 + 2 * (first + tile), own - tile * ROWS)
    slot = first * ROWS
    for start in range(0, tl.where(own > 0, pairs, 0), AT_ONCE):
        pair = start + tl.arange(0, AT_ONCE)
        mine = (tl.load(choices + pair, pair < pairs, BINS - 1) == expert).to(tl.int32)
        tl.store(order + slot + tl.cumsum(mine, 0) - 1, pair, mine != 0)
        slot += tl.sum(mine)


@jit
def _project_experts(
    x: tl.tensor, order: tl.tensor, tiles: tl.tensor, weight: tl.tensor, scales: tl.tensor, out: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ALL_OUTPUTS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    tile, output = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if tile < tl.load(tiles):
        present = tl.arange(0, ROWS) < tl.load(tiles + 2 + 2 * tile)
        pair = tl.load(order + tile * ROWS + tl.arange(0, ROWS), present, 0).to(tl.int64)
        rows = x + pair // PAIRS_PER_ROW * INPUTS
        line = tl.load(tiles + 1 + 2 * tile).to(tl.int64) * OUTPUTS + tl.minimum(output, OUTPUTS - 1)
        sums = multiply_tile(rows, present, weight, scales, line, INPUTS, KIND, GROUP, DEPTH)
        if GATED:
            ups = multiply_tile(rows, present, weight, scales, ALL_OUTPUTS + line, INPUTS, KIND, GROUP, DEPTH)
            sums = activate(sums, GATED) * ups
        tl.store(out + pair[None, :] * OUTPUTS + output[:, None], sums, present[None, :] & (output < OUTPUTS)[:, None])


@jit
def _combine(
    results: tl.tensor, weights: tl.tensor, plus: tl.tensor, live: tl.tensor, out: tl.tensor,
    EACH: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if row < tl.load(live):
        total = tl.zeros((COLUMNS,), tl.float32)
        if plus is not None:
            total += tl.load(plus + row * WIDTH + column, column < WIDTH, 0.0)
        for choice in tl.static_range(EACH):
            result = tl.load(results + (row * EACH + choice) * STRIDE + column, column < WIDTH, 0.0)
            total += tl.load(weights + row * EACH + choice) * result
        tl.store(out + row * WIDTH + column, total, column < WIDTH)


def mix_experts(x: Rows, scores: Rows, experts: Experts, out: Rows, plus: Rows | None) -> None:
    (rows, width), each, count = x.data.shape, experts.chosen + experts.shared, experts.count + experts.shared
    pairs = rows * each
    tile_rows, columns = (16, 32) if pairs <= 16 * count else (64, 64)
    most_tiles = min(pairs, count + pairs // tile_rows)
    choices, order, tiles = (x.live.new_empty(size) for size in (pairs, most_tiles * tile_rows, 1 + 2 * most_tiles))
    weights = x.data.new_empty(pairs, dtype=torch.float32)

    def project(source: Tensor, pairs_per_row: int, linear: Linear) -> Tensor:
        result = x.data.new_empty(pairs, outputs := linear.outputs // count)
        _project_experts[triton.cdiv(outputs, columns), most_tiles](
            source, order, tiles, linear.weight, linear.scales, result, pairs_per_row, linear.inputs, outputs,
            linear.outputs, linear.format.kind, linear.format.group, linear.gated,
            tile_rows, columns, 4096 // columns * 2 // x.data.itemsize,
            num_warps=4, num_stages=4, maxnreg=MOST_REGISTERS,
        )  # fmt: skip
        return result

    _route[(rows,)](
        scores.data, x.live, choices, weights, scores.data.stride(0), experts.count, power_of_two(experts.count),
        experts.chosen, each, power_of_two(each), experts.normalised, num_warps=1,
    )  # fmt: skip
    bins, at_once = max(32, power_of_two(count + 1)), 128 if pairs <= 128 else PAIRS_AT_ONCE
    _sort_pairs[(count,)](choices, x.live, order, tiles, each, bins, tile_rows, at_once, maxnreg=MOST_REGISTERS)
    results = project(project(x.data, each, experts.gate_up), 1, experts.down)
    _combine[rows, triton.cdiv(width, COLUMNS)](
        results, weights, plus.data if plus else None, x.live, out.data, each, results.shape[1], width, COLUMNS
    )
