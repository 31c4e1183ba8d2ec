"""One token's projection, fused with the norm before it and the gate after it. Memory bandwidth limits its speed.

A "tile" is the weights that a program loads at once. A "piece" is a set of inputs whose products one thread sums, and
all its weights share one scale. A "code" is a quantized weight of 2 to 6 bits.
"""

import math
from typing import NamedTuple

import triton.language as tl

from chairlift.kernels.gpu import codes
from chairlift.kernels.gpu.compiler import MAX_REGISTERS, Pointer, cdiv, jit, next_power_of_2
from chairlift.kernels.gpu.dequantize import Matrix, MatrixShape, WeightTile, levels_of, load_tile, repeat_columns
from chairlift.kernels.gpu.packing import BLOCK_INPUTS
from chairlift.kernels.gpu.rowwise import apply_gate
from chairlift.kernels.gpu.tiles import Chip
from chairlift.kernels.interface import Linear, Norm, Rows
from chairlift.kernels.weight_format import round_up

LOAD_WIDTH = tl.constexpr(8)  # How many 16-bit activations fit in the widest load that one thread can make.
WARPS = 4
MAX_PIECE_INPUTS = 32  # How many 4-bit codes fit in the widest load that one thread can make.


class RowTiles(NamedTuple):
    """The tile sizes for projecting one row (token)."""

    columns: int  # Outputs that one program computes.
    depth: int  # Inputs in one pass of the loop.
    piece: int  # Inputs whose products one thread sums before it scales them.
    activations_per_load: int  # How many activations a thread reads in one load.


def row_tiles(linear: Linear, chip: Chip) -> RowTiles:
    """Sizes tiles at about 16 KB, so that all programs together have enough loads in flight to saturate memory."""
    weight_format = linear.format
    if weight_format.is_coded:
        depth = min(2048, next_power_of_2(round_up(linear.inputs, BLOCK_INPUTS)))
        # Wider codes, and codes that index a table, need more registers for each weight.
        tile_weights = 32768 if weight_format.bits <= 4 and not weight_format.table else 16384
        piece = min(MAX_PIECE_INPUTS, weight_format.group // 2)
        # Four float32 values of the residual stream fill one load. A wider read would not help, because activations
        # pass through shared memory anyway.
        activations_per_load = 4
    else:
        depth = min(1024, next_power_of_2(linear.inputs))
        tile_weights = 8192
        piece = activations_per_load = math.gcd(depth, LOAD_WIDTH.value)
    max_columns = tile_weights // depth // (2 if linear.gate_activation else 1)
    min_programs = 2 * chip.multiprocessors
    columns = min(max_columns, max(WARPS, next_power_of_2(cdiv(linear.outputs, min_programs))))
    return RowTiles(columns=columns, depth=depth, piece=piece, activations_per_load=activations_per_load)


class AddNorm(NamedTuple):
    """The arguments of `Kernels.add_norm`, apart from `update`, which the kernel takes as `x`."""

    residual: Pointer
    total: Pointer
    weight: Pointer
    epsilon: float
    residual_scale: float

    @classmethod
    def of(cls, residual: Rows, total: Rows, norm: Norm) -> "AddNorm":
        return cls(
            residual=residual.data,
            total=total.data,
            weight=norm.weight,
            epsilon=norm.epsilon,
            residual_scale=norm.residual_scale,
        )


@jit
def _sum_pieces(values: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    """Sums each piece: [rows, inputs] becomes [rows, pieces].

    A piece that is longer than one load is not contiguous. In the layout of `packing.py`, a thread's words hold the
    first half, or the second half, of each of several runs of 16 inputs.
    """
    rows: tl.constexpr = values.shape[0]
    pieces: tl.constexpr = values.shape[1] // PIECE
    if PIECE > LOAD_WIDTH:
        values = tl.permute(
            tl.reshape(values, (rows, pieces // 2, PIECE // LOAD_WIDTH, 2, LOAD_WIDTH)), (0, 1, 3, 2, 4)
        )
    return tl.sum(tl.reshape(values, (rows, pieces, PIECE)), 2)


@jit
def _multiply(tile: WeightTile, values: tl.tensor, SHAPE: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    """Returns each piece's sum of weights times `values`. A piece has one scale, so the sum is scaled only once."""
    pieces: tl.constexpr = values.shape[1] // PIECE
    if SHAPE.levels == "consecutive":  # A code stands for the integer `code + lowest_level`.
        # To skip a conversion, the codes' bits are read as subnormal floats, and `lift` scales `values` to match.
        subnormals = codes.as_subnormals(tile.stored, tile.high_bits, SHAPE)
        sums = _sum_pieces(subnormals * codes.lift(values), PIECE) * (1 / codes.SUBNORMAL_UNIT)
        if SHAPE.lowest_level:
            sums += _sum_pieces(values, PIECE) * SHAPE.lowest_level
    else:
        sums = _sum_pieces(levels_of(tile, SHAPE, tl.float16).to(tl.float32) * values, PIECE)
    if SHAPE.group:
        sums *= repeat_columns(tile.scales, pieces).to(tl.float32)
    if SHAPE.has_minimums:
        sums += _sum_pieces(values, PIECE) * repeat_columns(tile.minimums, pieces).to(tl.float32)
    return sums


@jit
def _finish(sums: tl.tensor, scale: tl.tensor, matrix: Matrix, output: tl.tensor) -> tl.tensor:
    result = tl.sum(sums, 1) * scale
    if matrix.bias is not None:
        result += tl.load(matrix.bias + output).to(tl.float32)
    return result


@jit
def _project_row(
    x: tl.tensor,
    norm: AddNorm,
    matrix: Matrix,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECE: tl.constexpr,
    ACTIVATIONS_PER_LOAD: tl.constexpr,
) -> None:
    """The norm's 1 / RMS is a factor of every output, so each program computes it in the loop and applies it last."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    output = tl.minimum(column, SHAPE.outputs - 1).to(tl.int64)
    sums = tl.zeros((COLUMNS, DEPTH // PIECE), tl.float32)
    up_sums = tl.zeros((COLUMNS, DEPTH // PIECE), tl.float32)
    squares = tl.zeros((1, DEPTH), tl.float32)
    for start in range(0, SHAPE.inputs, DEPTH):
        k = start + tl.max_contiguous(tl.arange(0, DEPTH), ACTIVATIONS_PER_LOAD)[None, :]
        inside = k < SHAPE.inputs
        # Start all loads before the first barrier, so that they overlap. The activations are loaded first, because
        # otherwise Triton would move the weights between threads.
        values = tl.load(x + k, inside, 0.0).to(tl.float32)
        if norm is not None:
            residual = tl.load(norm.residual + k, inside, 0.0)
            norm_weight = tl.load(norm.weight + k, inside, 0.0)
        tile = load_tile(matrix, output, k, start, SHAPE)
        if SHAPE.activation:
            up_tile = load_tile(matrix, SHAPE.outputs + output, k, start, SHAPE)
        if norm is not None:
            values = (values + residual) * norm.residual_scale
            stored_end = tl.where(tl.program_id(0) == 0, SHAPE.inputs, 0)  # Only the first program stores the total.
            tl.store(norm.total + k, values, k < stored_end)
            squares += values * values
            values *= norm_weight
        sums += _multiply(tile, values, SHAPE, PIECE)
        if SHAPE.activation:
            up_sums += _multiply(up_tile, values, SHAPE, PIECE)

    scale = 1.0
    if norm is not None:
        scale = tl.rsqrt(tl.sum(squares) / SHAPE.inputs + norm.epsilon)
    result = _finish(sums, scale, matrix, output)
    if SHAPE.activation:
        result = apply_gate(result, _finish(up_sums, scale, matrix, SHAPE.outputs + output), SHAPE.activation)
    tl.store(out + column, result, column < SHAPE.outputs)


def project_row(x: Rows, linear: Linear, out: Rows, chip: Chip, norm: AddNorm | None = None) -> None:
    """Computes out = linear(x). With a `norm`, does what `Kernels.add_norm_project` describes."""
    tiles = row_tiles(linear, chip)
    _project_row[(cdiv(linear.outputs, tiles.columns),)](
        x=x.data,
        norm=norm,
        matrix=Matrix.of(linear),
        out=out.data,
        SHAPE=MatrixShape.of(linear),
        COLUMNS=tiles.columns,
        DEPTH=tiles.depth,
        PIECE=tiles.piece,
        ACTIVATIONS_PER_LOAD=tiles.activations_per_load,
        num_warps=WARPS,
        maxnreg=MAX_REGISTERS,
    )
