"""Projections. One row is one kernel, with all that surrounds it. More go to torch, unless the weights are 8-bit."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, jit
from chairlift.kernels.gpu.formats import load_weights
from chairlift.kernels.gpu.rowwise import activate, modulate
from chairlift.kernels.gpu.tiles import power_of_two
from chairlift.kernels.interface import Linear, Norm, Rows

TILE_WEIGHTS = 8192  # Loaded by a program at once: enough in flight, over all programs, to saturate memory.


@jit
def _project_row(
    x: tl.tensor, residual: tl.tensor, total: tl.tensor, norm: tl.tensor, epsilon: tl.tensor, carry: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The norm's scale is a factor of every output, so each program finds it on the way and applies it last."""
    output = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    line = tl.minimum(output, OUTPUTS - 1).to(tl.int64)[:, None]
    sums = tl.zeros((COLUMNS, DEPTH), tl.float32)
    up_sums = tl.zeros((COLUMNS, DEPTH), tl.float32)
    squares = tl.zeros((1, DEPTH), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        inside = k < INPUTS
        tile = load_weights(weight, scales, line, k, inside, INPUTS, KIND, GROUP)  # The slowest loads go first.
        if GATED:
            up_tile = load_weights(weight, scales, OUTPUTS + line, k, inside, INPUTS, KIND, GROUP)
        values = tl.load(x + k, inside, 0.0).to(tl.float32)
        if norm is not None:
            values = (values + tl.load(residual + k, inside, 0.0)) * carry
            tl.store(total + k, values, k < tl.where(tl.program_id(0) == 0, INPUTS, 0))
            squares += values * values
            values *= tl.load(norm + k, inside, 0.0)
        sums += values * tile.to(tl.float32)
        if GATED:
            up_sums += values * up_tile.to(tl.float32)

    scale = 1.0
    if norm is not None:
        scale = tl.rsqrt(tl.sum(squares) / INPUTS + epsilon)
    result = tl.sum(sums, 1) * scale
    if bias is not None:
        result += tl.load(bias + output, output < OUTPUTS, 0.0).to(tl.float32)
    if GATED:
        up = tl.sum(up_sums, 1) * scale
        if bias is not None:
            up += tl.load(bias + OUTPUTS + output, output < OUTPUTS, 0.0).to(tl.float32)
        result = activate(result, GATED) * up
    tl.store(out + output, result, output < OUTPUTS)


def project_row(x: Rows, linear: Linear, out: Rows, add_norm: tuple[Rows, Rows, Norm] | None = None) -> None:
    """out = linear(x), or with (residual, total, norm): `Kernels.add_norm_project`"""
    before: tuple[Any, ...] = (None, None, None, 0.0, 1.0)
    if add_norm:
        residual, total, norm = add_norm
        before = (residual.data, total.data, norm.weight, norm.epsilon, norm.carry)
    depth = min(1024, power_of_two(linear.inputs))
    columns = min(TILE_WEIGHTS // depth // (2 if linear.gated else 1), power_of_two(linear.outputs))
    _project_row[(triton.cdiv(linear.outputs, columns),)](
        x.data, *before, linear.weight, linear.scales, linear.bias, out.data,
        linear.inputs, linear.outputs, linear.format.kind, linear.format.group, int(linear.gated), depth, columns,
        num_warps=4 if linear.format.bits == 16 else 8, maxnreg=MOST_REGISTERS,
    )  # fmt: skip


@jit
def multiply_tile(
    rows: tl.tensor, present: tl.tensor, weight: tl.tensor, scales: tl.tensor, output: tl.tensor,
    INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`rows` points at each row of activations, and `output` holds the rows of the weight. Returns [outputs, rows]."""
    sums = tl.zeros((output.shape[0], rows.shape[0]), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(rows[:, None] + k, present[:, None] & (k < INPUTS), 0.0)
        tile = load_weights(weight, scales, output[:, None], k, k < INPUTS, INPUTS, KIND, GROUP)
        sums = tl.dot(
            tile.to(x.dtype), tl.trans(x), sums, input_precision="ieee"
        )  # Only the left is read from registers.
    return sums


@jit
def _project_scaled(
    x: tl.tensor, live: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    line, present = tl.minimum(output, OUTPUTS - 1).to(tl.int64), row < tl.load(live)
    sums = multiply_tile(x + row * INPUTS, present, weight, scales, line, INPUTS, KIND, GROUP, DEPTH)
    if bias is not None:
        sums += tl.load(bias + line).to(tl.float32)[:, None]
    tl.store(out + row[None, :] * OUTPUTS + output[:, None], sums, present[None, :] & (output < OUTPUTS)[:, None])


def project_scaled(x: Rows, linear: Linear, out: Tensor) -> None:
    """Few rows take narrow tiles, so that enough programs draw on memory."""
    count, outputs = out.shape
    rows, columns, depth = (16, 32, 128) if count <= 16 else (64, 64, 64) if count <= 256 else (128, 64, 64)
    _project_scaled[triton.cdiv(count, rows), triton.cdiv(outputs, columns)](
        x.data, x.live, linear.weight, linear.scales, linear.bias, out, linear.inputs, outputs,
        linear.format.kind, linear.format.group, rows, columns, depth * 2 // x.data.itemsize,
        num_warps=4, num_stages=3, maxnreg=MOST_REGISTERS,
    )  # fmt: skip


def project_rows(x: Rows, linear: Linear, out: Rows) -> None:
    weight = linear.weight.T
    result = x.data.new_empty(len(x.data), weight.shape[1]) if linear.gated else out.data
    if linear.format.group:
        project_scaled(x, linear, result)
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
        modulate(ups, gates, linear.gated, out)
