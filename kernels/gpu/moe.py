"""A mixture of experts (MoE). The host never reads the routing, so the whole layer can run inside a CUDA graph.

A "pair" is a row (a token) and one of its experts. The router lists each expert's pairs. One grouped matrix product
then runs over tiles, which are small sets of pairs that share an expert, so only the chosen experts are read.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import Pointer, cdiv, jit, next_power_of_2
from chairlift.kernels.gpu.dequantize import Matrix
from chairlift.kernels.gpu.indexing import find_tile
from chairlift.kernels.gpu.matmul import in_weight_order, multiply_tile, tile_arguments
from chairlift.kernels.gpu.rowwise import COLUMNS, own_columns
from chairlift.kernels.gpu.tile_table import TileChooser
from chairlift.kernels.interface import Experts, Linear, Rows

# Triton compiles one variant for integer arguments that are multiples of 16, and another for the rest. Rounding
# `Routing.capacity` up avoids the second variant.
CAPACITY_MULTIPLE = 16


@dataclass(frozen=True)
class RouterShape:
    routed: int  # How many experts the router chooses from. The shared experts are numbered after them.
    padded_routed: int  # Each padded count is rounded up to a power of two.
    top_k: int
    pairs_per_row: int  # The chosen experts, then the shared ones.
    padded_pairs: int
    normalised: bool  # Whether the chosen experts' weights are scaled to add up to one.


class Routing(NamedTuple):
    weights: Pointer  # [pairs]: each pair's weight in its row's sum
    counts: Pointer  # [experts, padded to a power of two]: how many pairs each expert has
    # [experts, capacity]: each expert's pairs. Their order varies from launch to launch, but changes no result.
    pairs: Pointer
    capacity: int  # The most pairs that one expert can have.


@jit
def _route(
    all_scores: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,  # Points to the number of rows in use. Later rows are padding.
    routing: Routing,
    STRIDE: tl.constexpr,
    ROUTER: tl.constexpr,
) -> None:
    """Takes the softmax and then the top-k of one row's scores, and adds the row's pairs to their experts' lists."""
    row = tl.program_id(0)
    if row < tl.load(live):
        expert = tl.arange(0, ROUTER.padded_routed)
        scores = tl.load(all_scores + row * STRIDE + expert, expert < ROUTER.routed, -math.inf)
        exps = tl.exp(scores - tl.max(scores))
        total = tl.sum(exps)
        exps = tl.where(exps > 0, exps, 0.0)  # NaN becomes 0, or else the loop could choose one expert twice.

        slot = tl.arange(0, ROUTER.padded_pairs)
        # The slots after the first `top_k` get the shared experts' numbers here. The loop fills in the others.
        chosen = slot + (ROUTER.routed - ROUTER.top_k)
        weights = tl.zeros(slot.shape, tl.float32)
        for choice in range(ROUTER.top_k):
            best_exp, best = tl.max(exps, 0, return_indices=True)
            chosen = tl.where(slot == choice, best, chosen)
            weights = tl.where(slot == choice, best_exp, weights)
            exps = tl.where(expert == best, -1.0, exps)
        weights /= tl.sum(weights) if ROUTER.normalised else total
        if scales is not None:
            weights *= tl.load(scales + chosen, slot < ROUTER.top_k, 0.0)
        if ROUTER.pairs_per_row > ROUTER.top_k:
            shared_weight = tl.sigmoid(tl.load(all_scores + row * STRIDE + ROUTER.routed))
            weights = tl.where(slot < ROUTER.top_k, weights, shared_weight)

        pair = row * ROUTER.pairs_per_row + slot
        present = slot < ROUTER.pairs_per_row
        tl.store(routing.weights + pair, weights, present)
        earlier_pairs = tl.atomic_add(routing.counts + chosen, 1, present, sem="relaxed")
        tl.store(routing.pairs + chosen * routing.capacity + earlier_pairs, pair, present)


@jit
def _project_experts(
    x: tl.tensor,
    routing: Routing,
    matrix: Matrix,
    out: tl.tensor,
    SHAPE: tl.constexpr,  # A `MatrixShape`.
    PADDED_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # The outputs of one expert.
    PAIRS_PER_X_ROW: tl.constexpr,  # 1 if `x` has a row for each pair. More if `x` has a row for each token.
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOOP: tl.constexpr,  # A `ProductLoop`: how `multiply_tile` steps through the inputs.
) -> None:
    expert, first = find_tile(tl.load(routing.counts + tl.arange(0, PADDED_EXPERTS)), tl.program_id(1), ROWS)
    if expert < PADDED_EXPERTS:
        index_in_expert = first + tl.arange(0, ROWS)
        present = index_in_expert < tl.load(routing.counts + expert)
        pair = tl.load(routing.pairs + expert * routing.capacity + index_in_expert, present, 0).to(tl.int64)
        column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        output = expert.to(tl.int64) * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
        sums = multiply_tile(x + pair // PAIRS_PER_X_ROW * SHAPE.inputs, present, matrix, output, 0, SHAPE, LOOP)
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
    """Each row becomes the weighted sum of its pairs' results, added to its row of `plus` if that is given."""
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


def route(scores: Rows, experts: Experts) -> Routing:
    rows = len(scores.data)
    count = experts.count + experts.shared
    pairs_per_row = experts.top_k + experts.shared
    capacity = rows + -rows % CAPACITY_MULTIPLE  # Every row may choose the same expert.
    routing = Routing(
        weights=scores.data.new_empty(rows * pairs_per_row, dtype=torch.float32),
        counts=scores.live.new_zeros(next_power_of_2(count)),
        pairs=scores.live.new_empty(count, capacity),
        capacity=capacity,
    )
    shape = RouterShape(
        routed=experts.count,
        padded_routed=next_power_of_2(experts.count),
        top_k=experts.top_k,
        pairs_per_row=pairs_per_row,
        padded_pairs=next_power_of_2(pairs_per_row),
        normalised=experts.normalised,
    )
    _route[(rows,)](
        all_scores=scores.data,
        scales=experts.scales,
        live=scores.live,
        routing=routing,
        STRIDE=scores.data.stride(0),
        ROUTER=shape,
        num_warps=1,
    )
    return routing


def project_experts(x: Tensor, linear: Linear, routing: Routing, chooser: TileChooser) -> Tensor:
    """Projects each pair through its expert, and returns a row for each pair. `x` has a row for each token or pair."""
    pairs = len(routing.weights)
    experts = len(routing.pairs)
    outputs = linear.outputs // experts
    tiles = chooser.experts(cdiv(pairs, experts), linear)
    max_tiles = min(pairs, experts + pairs // tiles.rows)
    out = x.new_empty(pairs, outputs)
    _project_experts[cdiv(outputs, tiles.columns), max_tiles](
        x=in_weight_order(x, linear),
        routing=routing,
        matrix=Matrix.of(linear),
        out=out,
        PADDED_EXPERTS=len(routing.counts),
        OUTPUTS=outputs,
        PAIRS_PER_X_ROW=pairs // len(x),
        **tile_arguments(tiles, linear, x.dtype, chooser.chip),
    )
    return out


def mix_experts(x: Rows, scores: Rows, experts: Experts, out: Rows, plus: Rows | None, chooser: TileChooser) -> None:
    rows, width = x.data.shape
    routing = route(scores, experts)
    intermediate = project_experts(x.data, experts.gate_up, routing, chooser)
    results = project_experts(intermediate, experts.down, routing, chooser)
    _combine[rows, cdiv(width, COLUMNS.value)](
        results=results,
        weights=routing.weights,
        plus=plus.data if plus else None,
        live=x.live,
        out=out.data,
        PAIRS_PER_ROW=experts.top_k + experts.shared,
        STRIDE=results.shape[1],
        WIDTH=width,
    )
