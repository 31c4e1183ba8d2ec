"""The projection of a single row, fused with the norm before it and the gate after it. Memory bandwidth limits it."""

from typing import NamedTuple

import triton.language as tl

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, Pointer, cdiv, jit, next_power_of_2
from chairlift.kernels.gpu.formats import Matrix, MatrixShape, load_weights
from chairlift.kernels.gpu.rowwise import activate
from chairlift.kernels.interface import Linear, Norm, Rows

TILE_WEIGHTS = 8192  # Read by a program at once: enough in flight, over all programs, to saturate memory.
MOST_DEPTH = 1024


class AddNorm(NamedTuple):
    """The arguments of `Kernels.add_norm`, apart from the row itself."""

    residual: Pointer
    total: Pointer
    weight: Pointer
    epsilon: float
    carry: float

    @classmethod
    def of(cls, residual: Rows, total: Rows, norm: Norm) -> "AddNorm":
        return cls(residual=residual.data, total=total.data, weight=norm.weight, epsilon=norm.epsilon, carry=norm.carry)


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
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The norm's scale is a factor of every output, so each program finds it on the way and applies it last."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    output = tl.minimum(column, SHAPE.outputs - 1).to(tl.int64)
    sums = tl.zeros((COLUMNS, DEPTH), tl.float32)
    up_sums = tl.zeros((COLUMNS, DEPTH), tl.float32)
    squares = tl.zeros((1, DEPTH), tl.float32)
    for start in range(0, SHAPE.inputs, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        inside = k < SHAPE.inputs
        tile = load_weights(matrix, output[:, None], k, SHAPE)  # The slowest reads go first.
        if SHAPE.activation:
            up_tile = load_weights(matrix, SHAPE.outputs + output[:, None], k, SHAPE)
        values = tl.load(x + k, inside, 0.0).to(tl.float32)
        if norm is not None:
            values = (values + tl.load(norm.residual + k, inside, 0.0)) * norm.carry
            stored_end = tl.where(tl.program_id(0) == 0, SHAPE.inputs, 0)  # Only the first program stores the total.
            tl.store(norm.total + k, values, k < stored_end)
            squares += values * values
            values *= tl.load(norm.weight + k, inside, 0.0)
        sums += values * tile.to(tl.float32)
        if SHAPE.activation:
            up_sums += values * up_tile.to(tl.float32)

    scale = 1.0
    if norm is not None:
        scale = tl.rsqrt(tl.sum(squares) / SHAPE.inputs + norm.epsilon)
    result = _finish(sums, scale, matrix, output)
    if SHAPE.activation:
        result = activate(result, SHAPE.activation) * _finish(up_sums, scale, matrix, SHAPE.outputs + output)
    tl.store(out + column, result, column < SHAPE.outputs)


def project_row(x: Rows, linear: Linear, out: Rows, norm: AddNorm | None = None) -> None:
    """out = linear(x), or with a norm, `Kernels.add_norm_project`"""
    depth = min(MOST_DEPTH, next_power_of_2(linear.inputs))
    tile_weights = TILE_WEIGHTS // 2 if linear.gated else TILE_WEIGHTS
    columns = min(tile_weights // depth, next_power_of_2(linear.outputs))
    _project_row[(cdiv(linear.outputs, columns),)](
        x=x.data,
        norm=norm,
        matrix=Matrix.of(linear),
        out=out.data,
        SHAPE=MatrixShape.of(linear),
        DEPTH=depth,
        COLUMNS=columns,
        num_warps=4 if linear.format.bits == 16 else 8,
        maxnreg=MOST_REGISTERS,
    )
