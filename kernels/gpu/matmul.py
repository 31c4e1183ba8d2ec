"""Projections of several rows. They go to cuBLAS through torch, unless the weights are quantized."""

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import cdiv, jit
from chairlift.kernels.gpu.dequantize import Matrix, MatrixShape, load_weights
from chairlift.kernels.gpu.rowwise import apply_gate, modulate
from chairlift.kernels.gpu.tile_table import TileChooser
from chairlift.kernels.interface import Linear, Rows


@jit
def _split_inputs(tile: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """From [rows, inputs] to [splits, rows, inputs of a split]."""
    return tl.permute(tl.reshape(tile, (tile.shape[0], SPLITS, tile.shape[1] // SPLITS)), (1, 0, 2))


@jit
def _add_product(
    sums: tl.tensor, x: tl.tensor, matrix: Matrix, output: tl.tensor, start: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """The weights are the left operand, because Hopper's tensor cores read only that one from registers."""
    weights = load_weights(matrix, output, start, x.shape[1], SHAPE, x.dtype)
    if len(sums.shape) == 2:
        sums = tl.dot(weights, tl.trans(x), sums, input_precision="ieee")
    else:
        x_splits = tl.permute(_split_inputs(x, sums.shape[0]), (0, 2, 1))
        sums = tl.dot(_split_inputs(weights, sums.shape[0]), x_splits, sums, input_precision="ieee")
    return sums


@jit
def _finish(sums: tl.tensor, matrix: Matrix, output: tl.tensor) -> tl.tensor:
    if len(sums.shape) == 3:
        sums = tl.sum(sums, 0)
    if matrix.bias is not None:
        sums += tl.load(matrix.bias + output).to(tl.float32)[:, None]
    return sums


@jit
def multiply_tile(
    rows: tl.tensor,
    present: tl.tensor,
    matrix: Matrix,
    output: tl.tensor,
    SHAPE: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """These outputs of the projection, as [outputs, rows]. `rows` points at each row of activations."""
    if SPLITS == 1:
        sums = tl.zeros((output.shape[0], rows.shape[0]), tl.float32)
    else:
        sums = tl.zeros((SPLITS, output.shape[0], rows.shape[0]), tl.float32)
    up_sums = tl.zeros_like(sums)
    for start in range(0, SHAPE.inputs, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(rows[:, None] + k, present[:, None] & (k < SHAPE.inputs), 0.0)
        sums = _add_product(sums, x, matrix, output, start, SHAPE)
        if SHAPE.activation:
            up_sums = _add_product(up_sums, x, matrix, SHAPE.outputs + output, start, SHAPE)
    sums = _finish(sums, matrix, output)
    if SHAPE.activation:
        sums = apply_gate(sums, _finish(up_sums, matrix, SHAPE.outputs + output), SHAPE.activation)
    return sums


@jit
def _project_quantized(
    x: tl.tensor,
    live: tl.tensor,
    matrix: Matrix,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    present = row < tl.load(live)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    output = tl.minimum(column, SHAPE.outputs - 1).to(tl.int64)
    sums = multiply_tile(x + row * SHAPE.inputs, present, matrix, output, SHAPE, DEPTH, SPLITS)
    inside = present[None, :] & (column < SHAPE.outputs)[:, None]
    tl.store(out + row[None, :] * OUT_STRIDE + column[:, None], sums, inside)


def in_order(x: Tensor, linear: Linear) -> Tensor:
    """The activations, in the order of the matrix's columns."""
    return x if linear.order is None else x.index_select(1, linear.order)


def project_quantized(x: Rows, linear: Linear, out: Rows, chooser: TileChooser) -> None:
    rows = len(out.data)
    tiles = chooser.product(rows, linear)
    _project_quantized[cdiv(rows, tiles.rows), cdiv(linear.outputs, tiles.columns)](
        x=x.data,
        live=x.live,
        matrix=Matrix.of(linear),
        out=out.data,
        OUT_STRIDE=out.data.stride(0),
        SHAPE=MatrixShape.of(linear),
        **tiles.arguments(linear, x.data.dtype),
    )


def project_dense(x: Rows, linear: Linear, out: Rows) -> None:
    weight = linear.weight.T
    result = x.data.new_empty(len(x.data), weight.shape[1]) if linear.gated else out.data
    if linear.bias is not None and result.dtype == weight.dtype:
        torch.addmm(linear.bias, x.data, weight, out=result)
    elif result.dtype == weight.dtype:
        torch.mm(x.data, weight, out=result)
    elif result.is_cpu:  # Under the interpreter. Only CUDA has products with a wider result.
        torch.mm(x.data.float(), weight.float(), out=result)
    else:
        torch.mm(x.data, weight, out_dtype=result.dtype, out=result)
    if linear.bias is not None and result.dtype != weight.dtype:
        result += linear.bias
    if linear.gated:
        gates, ups = result.chunk(2, dim=1)
        modulate(ups, by=gates, activation=linear.gated, out=out)
