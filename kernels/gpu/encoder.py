"""What only an encoder needs: LayerNorm, exact GELU, bidirectional attention and mean pooling.

In the kernels, `live` points to the number of rows in use. Later rows are padding.
"""

import math

import triton.language as tl
from torch import Tensor

from chairlift.kernels import interface
from chairlift.kernels.gpu.attention.online_softmax import TO_BASE_2, empty_softmax
from chairlift.kernels.gpu.compiler import MAX_REGISTERS, cdiv, jit, next_power_of_2
from chairlift.kernels.gpu.indexing import find_tile
from chairlift.kernels.gpu.rowwise import COLUMNS, activate, own_columns
from chairlift.kernels.gpu.tiles import SMALLEST_DOT
from chairlift.kernels.interface import Heads, LayerNorm, Rows

SQRT_HALF = tl.constexpr(math.sqrt(0.5))
TILE = tl.constexpr(64)  # The side of a tile, the block of queries, keys, rows or columns that is handled at once.


@jit
def _add_layer_norm(
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    KEEPS_SUM: tl.constexpr,
) -> None:
    """x = norm(x + update). With KEEPS_SUM: x = x + update, and then update = norm(x)."""
    row = tl.program_id(0)
    if row < tl.load(live):
        column = tl.arange(0, PADDED_WIDTH)
        inside = column < WIDTH
        offsets = row * WIDTH + column
        total = tl.load(x + offsets, inside, 0.0).to(tl.float32) + tl.load(update + offsets, inside, 0.0)
        centred = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
        scale = tl.rsqrt(tl.sum(centred * centred) / WIDTH + epsilon)
        normalised = centred * scale * tl.load(weight + column, inside) + tl.load(bias + column, inside)
        if KEEPS_SUM:
            tl.store(x + offsets, total, inside)
            tl.store(update + offsets, normalised, inside)
        else:
            tl.store(x + offsets, normalised, inside)


def add_layer_norm(x: Rows, update: Rows, norm: LayerNorm, keeps_sum: bool) -> None:
    rows, width = x.data.shape
    _add_layer_norm[rows,](
        x=x.data,
        update=update.data,
        weight=norm.weight,
        bias=norm.bias,
        epsilon=norm.epsilon,
        live=x.live,
        WIDTH=width,
        PADDED_WIDTH=next_power_of_2(width),
        KEEPS_SUM=keeps_sum,
    )


@jit
def _gelu(x: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, APPROXIMATE: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        column = own_columns()
        values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        result = activate(values, interface.GELU) if APPROXIMATE else 0.5 * values * (1 + tl.erf(values * SQRT_HALF))
        tl.store(x + row * WIDTH + column, result, column < WIDTH)


def gelu(x: Rows, approximate: bool) -> None:
    rows, width = x.data.shape
    _gelu[rows, cdiv(width, COLUMNS.value)](x=x.data, live=x.live, WIDTH=width, APPROXIMATE=approximate)


@jit
def _attend_bidirectional(
    qkv: tl.tensor,
    runs: tl.tensor,
    run_count: tl.tensor,
    out: tl.tensor,
    score_scale: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    PADDED_RUNS: tl.constexpr,
) -> None:
    """Computes one head for one tile of queries. A run is one prompt's tokens. Tiles are numbered across all runs."""
    every_run = tl.arange(0, PADDED_RUNS)
    lengths = tl.load(runs + 2 * every_run + 1, every_run < tl.load(run_count), 0)
    run, first_query = find_tile(lengths, tl.program_id(0), TILE)
    if run < tl.load(run_count):
        first_token = tl.load(runs + 2 * run)
        length = tl.load(runs + 2 * run + 1)
        index_in_tile = tl.arange(0, TILE)
        dim = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
        column = tl.program_id(1) * HEAD_SIZE + dim
        query = first_query + index_in_tile[:, None]
        is_query = (query < length) & (dim < HEAD_SIZE)
        queries = tl.load(qkv + (first_token + query) * (3 * WIDTH) + column, is_query, 0.0)
        weighted_values, max_scores, weight_sums = empty_softmax(TILE, PADDED_HEAD_SIZE)
        for start in range(0, length, TILE):
            key = start + index_in_tile
            is_key = (key[:, None] < length) & (dim < HEAD_SIZE)
            key_pointers = qkv + (first_token + key[:, None]) * (3 * WIDTH) + WIDTH + column
            scores = tl.dot(queries, tl.trans(tl.load(key_pointers, is_key, 0.0)), input_precision="ieee")
            scores = tl.where(key[None, :] < length, scores * score_scale, -math.inf)
            new_max_scores = tl.maximum(max_scores, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max_scores[:, None])
            rescale = tl.exp2(max_scores - new_max_scores)
            weight_sums = weight_sums * rescale + tl.sum(weights, 1)
            max_scores = new_max_scores
            values = tl.load(key_pointers + WIDTH, is_key, 0.0)
            weighted_values = tl.dot(
                weights.to(values.dtype), values, weighted_values * rescale[:, None], input_precision="ieee"
            )
        tl.store(out + (first_token + query) * WIDTH + column, weighted_values / weight_sums[:, None], is_query)


def attend_bidirectional(qkv: Rows, heads: Heads, runs: Rows, out: Rows) -> None:
    tokens, width = out.data.shape
    max_tiles = min(tokens, len(runs.data) + tokens // TILE.value)
    _attend_bidirectional[max_tiles, heads.queries](
        qkv=qkv.data,
        runs=runs.data,
        run_count=runs.live,
        out=out.data,
        score_scale=TO_BASE_2.value * heads.score_scale,
        WIDTH=width,
        HEAD_SIZE=heads.size,
        PADDED_HEAD_SIZE=max(SMALLEST_DOT, next_power_of_2(heads.size)),
        PADDED_RUNS=next_power_of_2(len(runs.data)),
        num_stages=2,
        maxnreg=MAX_REGISTERS,
    )


@jit
def _average(x: tl.tensor, ranges: tl.tensor, live: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    index = tl.program_id(0)
    if index < tl.load(live):
        first = tl.load(ranges + 2 * index)
        count = tl.load(ranges + 2 * index + 1)
        column = tl.program_id(1) * TILE + tl.arange(0, TILE)
        sums = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, count, TILE):
            row = start + tl.arange(0, TILE)[:, None]
            sums += tl.load(x + (first + row) * WIDTH + column[None, :], (row < count) & (column[None, :] < WIDTH), 0.0)
        tl.store(out + index * WIDTH + column, tl.sum(sums, 0) / count, column < WIDTH)


def average(x: Rows, ranges: Tensor, out: Rows) -> None:
    rows, width = out.data.shape
    _average[rows, cdiv(width, TILE.value)](x=x.data, ranges=ranges, live=out.live, out=out.data, WIDTH=width)
