"""Operations that take each row by itself. A program whose row is padding does nothing."""

import math

import triton
import triton.language as tl
from torch import Tensor

from chairlift.kernels import interface
from chairlift.kernels.gpu.compiler import MOST_REGISTERS, jit
from chairlift.kernels.gpu.formats import load_weights
from chairlift.kernels.gpu.tiles import power_of_two
from chairlift.kernels.interface import Batch, Linear, Norm, Rows

COLUMNS = 1024
GELU_SLOPE, GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi)), tl.constexpr(0.044715)


@jit
def _embed(
    table: tl.tensor, scales: tl.tensor, KIND: tl.constexpr, GROUP: tl.constexpr,
    token_table: tl.tensor, table_stride: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    live: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    if index < tl.load(live):
        token = tl.load(token_table + tl.load(rows + index).to(tl.int64) * table_stride + tl.load(positions + index))
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        values = load_weights(table, scales, token.to(tl.int64), column, column < WIDTH, WIDTH, KIND, GROUP)
        tl.store(out + index * WIDTH + column, values, column < WIDTH)


def embed(table: Linear, batch: Batch, out: Rows) -> None:
    rows, width = out.data.shape
    _embed[rows, triton.cdiv(width, COLUMNS)](
        table.weight, table.scales, table.format.kind, table.format.group,
        batch.token_table, batch.token_table.stride(0), batch.rows, batch.positions, out.live, out.data, width, COLUMNS,
    )  # fmt: skip


@jit
def _gather(
    x: tl.tensor, index: tl.tensor, live: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row < tl.load(live):
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        values = tl.load(x + tl.load(index + row) * WIDTH + column, column < WIDTH)
        tl.store(out + row * WIDTH + column, values, column < WIDTH)


def gather(x: Rows, index: Tensor, out: Rows) -> None:
    rows, width = out.data.shape
    _gather[rows, triton.cdiv(width, COLUMNS)](x.data, index, out.live, out.data, width, COLUMNS)


@jit
def _add_norm(
    residual: tl.tensor, update: tl.tensor, total: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, carry: tl.tensor,
    live: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Without a residual it only normalises, and a row can then be several stretches."""
    if tl.program_id(0) < tl.load(live):
        column = tl.arange(0, PADDED)
        place, inside = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * WIDTH + column, column < WIDTH
        x = tl.load(update + place, inside, 0.0).to(tl.float32)
        if residual is not None:
            x = (x + tl.load(residual + place, inside, 0.0)) * carry
            tl.store(total + place, x, inside)
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
        tl.store(update + place, x * scale * tl.load(weight + column, inside), inside)


def add_norm(residual: Rows | None, update: Rows, total: Rows | None, norm: Norm) -> None:
    (rows, width), stretch = update.data.shape, len(norm.weight)
    _add_norm[rows, width // stretch](
        residual and residual.data, update.data, total and total.data, norm.weight, norm.epsilon, norm.carry,
        update.live, stretch, power_of_two(stretch), num_warps=min(8, power_of_two(-(-stretch // 512))),
        maxnreg=MOST_REGISTERS,
    )  # fmt: skip


@jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """All three are built on the sigmoid."""
    argument = x * (1 + GELU_CUBIC * x * x) * GELU_SLOPE if ACTIVATION == interface.GELU else x
    return tl.sigmoid(argument) if ACTIVATION == interface.SIGMOID else x * tl.sigmoid(argument)


@jit
def _modulate(
    x: tl.tensor, plus: tl.tensor, by: tl.tensor, live: tl.tensor, out: tl.tensor, X_STRIDE: tl.constexpr,
    BY_STRIDE: tl.constexpr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        values = tl.load(x + row * X_STRIDE + column, column < WIDTH, 0.0).to(tl.float32)
        if plus is not None:
            values += tl.load(plus + row * WIDTH + column, column < WIDTH, 0.0)
        gates = tl.load(by + row * BY_STRIDE + column, column < WIDTH, 0.0).to(tl.float32)
        tl.store(out + row * WIDTH + column, values * activate(gates, ACTIVATION), column < WIDTH)


def modulate(x: Tensor, by: Tensor, activation: int, out: Rows, plus: Tensor | None = None) -> None:
    """out = (x + plus) * activation(by)"""
    rows, width = out.data.shape
    _modulate[rows, triton.cdiv(width, COLUMNS)](
        x, plus, by, out.live, out.data, x.stride(0), by.stride(0), width, int(activation), COLUMNS
    )


@jit
def _cap(x: tl.tensor, limit: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if row < tl.load(live):
        values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0)
        tl.store(x + row * WIDTH + column, (2 * tl.sigmoid(2 * values / limit) - 1) * limit, column < WIDTH)


def cap(x: Rows, limit: float) -> None:
    rows, width = x.data.shape
    _cap[rows, triton.cdiv(width, COLUMNS)](x.data, limit, x.live, width, COLUMNS)
