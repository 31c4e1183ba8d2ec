"""Projections of several rows (tokens) by quantized weights, which are dequantized in registers.

`moe.py` uses the same loop, `multiply_tile`. The "inputs" are the matmul's K dimension, which can be divided in two
ways: into "splits" among the warps of one program, and into "parts" among several programs (split-K).
"""

from dataclasses import dataclass, replace

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu import rowwise
from chairlift.kernels.gpu.compiler import MAX_REGISTERS, cdiv, has_wgmma_race, jit
from chairlift.kernels.gpu.dequantize import Matrix, MatrixShape, load_weights
from chairlift.kernels.gpu.packing import BLOCK_INPUTS
from chairlift.kernels.gpu.rowwise import apply_gate, own_columns
from chairlift.kernels.gpu.tile_table import TileChooser
from chairlift.kernels.gpu.tiles import SMALLEST_DOT, Chip, ProductTiles, ProjectionTiles
from chairlift.kernels.interface import Linear, Rows
from chairlift.kernels.weight_format import round_up


@dataclass(frozen=True)
class ProductLoop:
    """The constants of the loop in `multiply_tile`. A "product" is a matrix multiplication."""

    inputs: int  # How many inputs one program covers: a multiple of `depth`, which may reach past the matrix's end.
    depth: int  # How many inputs one pass of the loop covers.
    splits: int  # How many warps share the inputs of one pass.
    must_wait: bool  # Whether to wait for each product before dequantizing the next weights. See `has_wgmma_race`.


def tile_arguments(
    tiles: ProductTiles, linear: Linear, dtype: torch.dtype, chip: Chip, parts: int = 1
) -> dict[str, object]:
    """The launch arguments for a kernel that calls `multiply_tile`. `dtype` is that of the activations."""
    # A coded format has fewer than 8 bits for each weight, and is packed in blocks of BLOCK_INPUTS inputs.
    min_inputs = max(BLOCK_INPUTS if linear.format.is_coded else 0, SMALLEST_DOT * tiles.splits)
    depth = max(tiles.depth_bytes // dtype.itemsize, min_inputs)
    loop = ProductLoop(
        inputs=round_up(cdiv(linear.inputs, parts), depth),
        depth=depth,
        splits=tiles.splits,
        # Dense weights cannot race, because `wgmma` reads them from shared memory and not from registers.
        must_wait=linear.scales is not None and has_wgmma_race(chip.capability),
    )
    return {
        "SHAPE": MatrixShape.of(linear),
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "LOOP": loop,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "maxnreg": MAX_REGISTERS,
    }


@jit
def _split_inputs(tile: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """Reshapes [rows, inputs] to [splits, rows, inputs of a split]."""
    return tl.permute(tl.reshape(tile, (tile.shape[0], SPLITS, tile.shape[1] // SPLITS)), (1, 0, 2))


@jit
def _add_product(sums: tl.tensor, weights: tl.tensor, x: tl.tensor, LOOP: tl.constexpr) -> tl.tensor:
    """Returns sums + weights @ x.T. The weights go on the left, as Hopper reads only that operand from registers."""
    if LOOP.splits == 1:
        sums = tl.dot(weights, tl.trans(x), sums, input_precision="ieee")
        # This no-op copy forces a wait: Triton cannot see into inline assembly, so it lets the asynchronous product
        # finish first. The assembler then removes the copy, and only the wait remains.
        if LOOP.must_wait:
            sums = tl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [sums], tl.float32, is_pure=True, pack=1)
    else:
        x_splits = tl.permute(_split_inputs(x, sums.shape[0]), (0, 2, 1))
        sums = tl.dot(_split_inputs(weights, sums.shape[0]), x_splits, sums, input_precision="ieee")
    return sums


@jit
def _finish(sums: tl.tensor, matrix: Matrix, output: tl.tensor) -> tl.tensor:
    """Adds up the splits, if there are several, and adds the bias."""
    if len(sums.shape) == 3:
        sums = tl.sum(sums, 0)
    if matrix.bias is not None:
        sums += tl.load(matrix.bias + output).to(tl.float32)[:, None]
    return sums


@jit
def multiply_tile(
    row_pointers: tl.tensor,
    present: tl.tensor,
    matrix: Matrix,
    output: tl.tensor,
    first_input: tl.tensor,
    SHAPE: tl.constexpr,
    LOOP: tl.constexpr,
) -> tl.tensor:
    """Computes the projection's outputs with the indices `output`, as [outputs, rows].

    `row_pointers` point to the rows of activations, and `present` says which of those rows exist.
    """
    splits: tl.constexpr = LOOP.splits
    if splits == 1:
        sums = tl.zeros((output.shape[0], row_pointers.shape[0]), tl.float32)
    else:
        sums = tl.zeros((splits, output.shape[0], row_pointers.shape[0]), tl.float32)
    up_sums = tl.zeros_like(sums)
    for offset in range(0, LOOP.inputs, LOOP.depth):
        start = first_input + offset
        k = start + tl.arange(0, LOOP.depth)[None, :]
        x = tl.load(row_pointers[:, None] + k, present[:, None] & (k < SHAPE.inputs), 0.0)
        sums = _add_product(sums, load_weights(matrix, output, start, LOOP.depth, SHAPE, x.dtype), x, LOOP)
        if SHAPE.activation:
            up_weights = load_weights(matrix, SHAPE.outputs + output, start, LOOP.depth, SHAPE, x.dtype)
            up_sums = _add_product(up_sums, up_weights, x, LOOP)
    sums = _finish(sums, matrix, output)
    if SHAPE.activation:
        sums = apply_gate(sums, _finish(up_sums, matrix, SHAPE.outputs + output), SHAPE.activation)
    return sums


@jit
def _project_quantized(
    x: tl.tensor,
    live: tl.tensor,  # Points to the number of rows that are not padding.
    matrix: Matrix,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOOP: tl.constexpr,
) -> None:
    """The grid is (rows, outputs, parts of the inputs). Each row of `out` has the parts' results side by side."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    present = row < tl.load(live)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    output = tl.minimum(column, SHAPE.outputs - 1).to(tl.int64)
    part = tl.program_id(2) if PARTS > 1 else 0
    sums = multiply_tile(x + row * SHAPE.inputs, present, matrix, output, part * LOOP.inputs, SHAPE, LOOP)
    inside = present[None, :] & (column < SHAPE.outputs)[:, None]
    tl.store(out + row[None, :] * OUT_STRIDE + part * SHAPE.outputs + column[:, None], sums, inside)


@jit
def _sum_of_parts(
    row_sums: tl.tensor, bias: tl.tensor, output: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(output.shape, tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(row_sums + part * WIDTH + output, inside, 0.0)
    if bias is not None:
        total += tl.load(bias + output, inside, 0.0).to(tl.float32)
    return total


@jit
def _add_parts(
    sums: tl.tensor,
    bias: tl.tensor,
    live: tl.tensor,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Finishes a split-K projection. The parts are added in a fixed order, so the result is deterministic."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        width: tl.constexpr = 2 * OUTPUTS if ACTIVATION else OUTPUTS
        row_sums = sums + row * (PARTS * width)
        column = own_columns()
        inside = column < OUTPUTS
        result = _sum_of_parts(row_sums, bias, column, inside, width, PARTS)
        if ACTIVATION:
            result = apply_gate(
                result, _sum_of_parts(row_sums, bias, OUTPUTS + column, inside, width, PARTS), ACTIVATION
            )
        tl.store(out + row * OUT_STRIDE + column, result, inside)


def in_weight_order(x: Tensor, linear: Linear) -> Tensor:
    """Permutes the activations to match a matrix whose columns are reordered, as by GPTQ's act-order."""
    return x if linear.order is None else x.index_select(1, linear.order)


def project_quantized(x: Rows, linear: Linear, out: Rows, chooser: TileChooser) -> None:
    rows = len(out.data)
    tiles = chooser.product(rows, linear)
    if tiles.parts == 1:
        multiply_parts(x, linear, out.data, tiles, chooser.chip)
        return
    # The bias and the gate's activation need complete sums, so they are left to `_add_parts`.
    ungated = replace(
        linear, outputs=linear.outputs * (2 if linear.gate_activation else 1), gate_activation=0, bias=None
    )
    sums = x.data.new_empty(rows, tiles.parts * ungated.outputs, dtype=torch.float32)
    multiply_parts(x, ungated, sums, tiles, chooser.chip)
    _add_parts[rows, cdiv(linear.outputs, rowwise.COLUMNS.value)](
        sums=sums,
        bias=linear.bias,
        live=x.live,
        out=out.data,
        OUT_STRIDE=out.data.stride(0),
        OUTPUTS=linear.outputs,
        ACTIVATION=linear.gate_activation,
        PARTS=tiles.parts,
    )


def multiply_parts(x: Rows, linear: Linear, out: Tensor, tiles: ProjectionTiles, chip: Chip) -> None:
    _project_quantized[cdiv(len(out), tiles.rows), cdiv(linear.outputs, tiles.columns), tiles.parts](
        x=x.data,
        live=x.live,
        matrix=Matrix.of(linear),
        out=out,
        OUT_STRIDE=out.stride(0),
        PARTS=tiles.parts,
        **tile_arguments(tiles, linear, x.data.dtype, chip, tiles.parts),
    )
