"""Projections of several rows. They go to cuBLAS through torch, unless the weights are quantized."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, cdiv, jit
from chairlift.kernels.gpu.formats import Matrix, MatrixShape, load_weights
from chairlift.kernels.gpu.rowwise import modulate
from chairlift.kernels.interface import Linear, Rows


class ProductTiles(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int  # Of each row of activations, in one pass of the loop.


@jit
def multiply_tile(
    rows: tl.tensor, present: tl.tensor, matrix: Matrix, output: tl.tensor, SHAPE: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """`rows` points at each row of activations, and `output` holds the matrix's rows. Returns [outputs, rows].

    The weights are the left operand, because Hopper's tensor cores read only that one from registers.
    """
    sums = tl.zeros((output.shape[0], rows.shape[0]), tl.float32)
    for start in range(0, SHAPE.inputs, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(rows[:, None] + k, present[:, None] & (k < SHAPE.inputs), 0.0)
        tile = load_weights(matrix, output[:, None], k, SHAPE)
        sums = tl.dot(tile.to(x.dtype), tl.trans(x), sums, input_precision="ieee")
    return sums


@jit
def _project_quantized(
    x: tl.tensor,
    live: tl.tensor,
    matrix: Matrix,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    present = row < tl.load(live)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    output = tl.minimum(column, OUTPUTS - 1).to(tl.int64)
    sums = multiply_tile(x + row * SHAPE.inputs, present, matrix, output, SHAPE, DEPTH)
    if matrix.bias is not None:
        sums += tl.load(matrix.bias + output).to(tl.float32)[:, None]
    tl.store(out + row[None, :] * OUTPUTS + column[:, None], sums, present[None, :] & (column < OUTPUTS)[:, None])


def product_tiles(rows: int) -> ProductTiles:
    """Few rows take narrow tiles, so that enough programs draw on memory."""
    if rows <= 16:
        return ProductTiles(rows=16, columns=32, depth_bytes=256)
    return ProductTiles(rows=64 if rows <= 256 else 128, columns=64, depth_bytes=128)


def project_quantized(x: Rows, linear: Linear, out: Tensor) -> None:
    rows, outputs = out.shape
    tiles = product_tiles(rows)
    _project_quantized[cdiv(rows, tiles.rows), cdiv(outputs, tiles.columns)](
        x=x.data,
        live=x.live,
        matrix=Matrix.of(linear),
        out=out,
        SHAPE=MatrixShape.of(linear),
        OUTPUTS=outputs,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        DEPTH=tiles.depth_bytes // x.data.itemsize,
        num_warps=4,
        num_stages=3,
        maxnreg=MOST_REGISTERS,
    )


def project_rows(x: Rows, linear: Linear, out: Rows) -> None:
    weight = linear.weight.T
    result = x.data.new_empty(len(x.data), weight.shape[1]) if linear.gated else out.data
    if linear.scales is not None:
        project_quantized(x, linear, result)
    elif linear.bias is not None:
        torch.addmm(linear.bias, x.data, weight, out=result)
    elif result.dtype == weight.dtype:
        torch.mm(x.data, weight, out=result)
    elif result.is_cpu:  # Under the interpreter. Only CUDA has products with a wider result.
        torch.mm(x.data.float(), weight.float(), out=result)
    else:
        torch.mm(x.data, weight, out_dtype=result.dtype, out=result)
    if linear.gated:
        gates, ups = result.chunk(2, dim=1)
        modulate(ups, by=gates, activation=linear.gated, out=out)
