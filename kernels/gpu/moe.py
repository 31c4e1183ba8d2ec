"""A mixture of experts (MoE). The host needs to know nothing of the routing, so it runs inside a CUDA graph.

A "pair" is a row and one of its experts. Pairs are sorted into tiles that each belong to one expert, and one grouped
matrix product runs over all the tiles. Only the experts that have a tile are read.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, Pointer, cdiv, jit, next_power_of_2
from chairlift.kernels.gpu.formats import Matrix, MatrixShape
from chairlift.kernels.gpu.matmul import ProductTiles, multiply_tile
from chairlift.kernels.gpu.rowwise import COLUMNS, activate, own_columns
from chairlift.kernels.interface import Experts, Linear, Rows


@dataclass(frozen=True)
class RouterShape:
    routed: int  # Experts to choose from. The shared ones follow them.
    padded_routed: int
    chosen: int
    pairs_per_row: int  # The chosen experts, then the shared ones.
    padded_pairs: int
    normalised: bool


class Routing(NamedTuple):
    choices: Pointer  # [pairs]: each one's expert
    weights: Pointer  # [pairs]
    order: Pointer  # [tiles, rows of a tile]: each tile's pairs
    tiles: Pointer  # Their count, then each one's expert and number of pairs.


@jit
def _route(all_scores: tl.tensor, live: tl.tensor, routing: Routing, STRIDE: tl.constexpr, SHAPE: tl.constexpr) -> None:
    """Softmax, then top-k, for one row."""
    row = tl.program_id(0)
    if row < tl.load(live):
        expert = tl.arange(0, SHAPE.padded_routed)
        scores = tl.load(all_scores + row * STRIDE + expert, expert < SHAPE.routed, -math.inf)
        shares = tl.exp(scores - tl.max(scores))
        total = tl.sum(shares)

        place = tl.arange(0, SHAPE.padded_pairs)
        picked = place + (SHAPE.routed - SHAPE.chosen)  # Right already for the shared experts.
        weights = tl.zeros(place.shape, tl.float32)
        for choice in range(SHAPE.chosen):
            share, best = tl.max(shares, 0, return_indices=True)
            best = tl.minimum(best, SHAPE.routed - 1)  # NaN has no best, and must still name an expert.
            picked = tl.where(place == choice, best, picked)
            weights = tl.where(place == choice, share, weights)
            shares = tl.where(expert == best, -1.0, shares)
        weights /= tl.sum(weights) if SHAPE.normalised else total
        if SHAPE.pairs_per_row > SHAPE.chosen:
            shared_weight = tl.sigmoid(tl.load(all_scores + row * STRIDE + SHAPE.routed))
            weights = tl.where(place < SHAPE.chosen, weights, shared_weight)

        pair = row * SHAPE.pairs_per_row + place
        present = place < SHAPE.pairs_per_row
        tl.store(routing.choices + pair, picked, present)
        tl.store(routing.weights + pair, weights, present)


@jit
def _sort_pairs(
    live: tl.tensor,
    routing: Routing,
    PAIRS_PER_ROW: tl.constexpr,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Each expert's program finds its own pairs. The histogram's last bin counts padding."""
    expert = tl.program_id(0)
    pairs = tl.load(live) * PAIRS_PER_ROW
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, pairs, AT_ONCE):
        pair = start + tl.arange(0, AT_ONCE)
        counts += tl.histogram(tl.load(routing.choices + pair, pair < pairs, BINS - 1), BINS)
    bins = tl.arange(0, BINS)
    tile_counts = tl.cdiv(counts, ROWS)
    first_tile = tl.sum(tl.where(bins < expert, tile_counts, 0))
    own_pairs = tl.sum(tl.where(bins == expert, counts, 0))
    if expert == 0:
        tl.store(routing.tiles, tl.sum(tl.where(bins < BINS - 1, tile_counts, 0)))
    for tile in range(tl.cdiv(own_pairs, ROWS)):
        tl.store(routing.tiles + 1 + 2 * (first_tile + tile), expert)
        tl.store(routing.tiles + 2 + 2 * (first_tile + tile), own_pairs - tile * ROWS)
    place = first_tile * ROWS
    for start in range(0, tl.where(own_pairs > 0, pairs, 0), AT_ONCE):
        pair = start + tl.arange(0, AT_ONCE)
        own = (tl.load(routing.choices + pair, pair < pairs, BINS - 1) == expert).to(tl.int32)
        tl.store(routing.order + place + tl.cumsum(own, 0) - 1, pair, own != 0)
        place += tl.sum(own)


@jit
def _project_experts(
    x: tl.tensor,
    routing: Routing,
    matrix: Matrix,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    OUTPUTS: tl.constexpr,  # Of one expert.
    PAIRS_PER_ROW: tl.constexpr,  # Of `x`.
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile = tl.program_id(1)
    if tile < tl.load(routing.tiles):
        expert = tl.load(routing.tiles + 1 + 2 * tile)
        present = tl.arange(0, ROWS) < tl.load(routing.tiles + 2 + 2 * tile)
        pair = tl.load(routing.order + tile * ROWS + tl.arange(0, ROWS), present, 0).to(tl.int64)
        rows = x + pair // PAIRS_PER_ROW * SHAPE.inputs
        column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        output = expert.to(tl.int64) * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
        sums = multiply_tile(rows, present, matrix, output, SHAPE, DEPTH)
        if SHAPE.activation:
            ups = multiply_tile(rows, present, matrix, SHAPE.outputs + output, SHAPE, DEPTH)
            sums = activate(sums, SHAPE.activation) * ups
        tl.store(out + pair[None, :] * OUTPUTS + column[:, None], sums, present[None, :] & (column < OUTPUTS)[:, None])


@jit
def _combine(
    results: tl.tensor,
    weights: tl.tensor,
    plus: tl.tensor,
    live: tl.tensor,
    out: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each row becomes the weighted sum of its pairs' results."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        column = own_columns()
        total = tl.zeros((COLUMNS,), tl.float32)
        if plus is not None:
            total += tl.load(plus + row * WIDTH + column, column < WIDTH, 0.0)
        for choice in tl.static_range(PAIRS_PER_ROW):
            pair = row * PAIRS_PER_ROW + choice
            total += tl.load(weights + pair) * tl.load(results + pair * STRIDE + column, column < WIDTH, 0.0)
        tl.store(out + row * WIDTH + column, total, column < WIDTH)


def expert_tiles(pairs: int, experts: int) -> ProductTiles:
    if pairs <= 16 * experts:
        return ProductTiles(rows=16, columns=32, depth_bytes=256)
    return ProductTiles(rows=64, columns=64, depth_bytes=128)


def route(scores: Rows, experts: Experts, tiles: ProductTiles) -> Routing:
    rows = len(scores.data)
    count = experts.count + experts.shared
    pairs_per_row = experts.chosen + experts.shared
    pairs = rows * pairs_per_row
    most_tiles = min(pairs, count + pairs // tiles.rows)
    routing = Routing(
        choices=scores.live.new_empty(pairs),
        weights=scores.data.new_empty(pairs, dtype=torch.float32),
        order=scores.live.new_empty(most_tiles, tiles.rows),
        tiles=scores.live.new_empty(1 + 2 * most_tiles),
    )
    shape = RouterShape(
        routed=experts.count,
        padded_routed=next_power_of_2(experts.count),
        chosen=experts.chosen,
        pairs_per_row=pairs_per_row,
        padded_pairs=next_power_of_2(pairs_per_row),
        normalised=experts.normalised,
    )
    _route[(rows,)](
        all_scores=scores.data,
        live=scores.live,
        routing=routing,
        STRIDE=scores.data.stride(0),
        SHAPE=shape,
        num_warps=1,
    )
    _sort_pairs[(count,)](
        live=scores.live,
        routing=routing,
        PAIRS_PER_ROW=pairs_per_row,
        BINS=max(32, next_power_of_2(count + 1)),
        ROWS=tiles.rows,
        AT_ONCE=128 if pairs <= 128 else 1024,
        maxnreg=MOST_REGISTERS,
    )
    return routing


def project_experts(x: Tensor, linear: Linear, count: int, routing: Routing, tiles: ProductTiles) -> Tensor:
    """A row for each pair, through its own expert. `x` has a row for each token, or for each pair."""
    pairs = len(routing.weights)
    outputs = linear.outputs // count
    out = x.new_empty(pairs, outputs)
    _project_experts[cdiv(outputs, tiles.columns), len(routing.order)](
        x=x,
        routing=routing,
        matrix=Matrix.of(linear),
        out=out,
        SHAPE=MatrixShape.of(linear),
        OUTPUTS=outputs,
        PAIRS_PER_ROW=pairs // len(x),
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        DEPTH=tiles.depth_bytes // x.itemsize,
        num_warps=4,
        num_stages=4,
        maxnreg=MOST_REGISTERS,
    )
    return out


def mix_experts(x: Rows, scores: Rows, experts: Experts, out: Rows, plus: Rows | None) -> None:
    rows, width = x.data.shape
    count = experts.count + experts.shared
    pairs_per_row = experts.chosen + experts.shared
    tiles = expert_tiles(rows * pairs_per_row, count)
    routing = route(scores, experts, tiles)
    inner = project_experts(x.data, experts.gate_up, count, routing, tiles)
    results = project_experts(inner, experts.down, count, routing, tiles)
    _combine[rows, cdiv(width, COLUMNS.value)](
        results=results,
        weights=routing.weights,
        plus=plus.data if plus else None,
        live=x.live,
        out=out.data,
        PAIRS_PER_ROW=pairs_per_row,
        STRIDE=results.shape[1],
        WIDTH=width,
    )
