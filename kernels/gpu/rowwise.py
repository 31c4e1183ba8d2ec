"""RMS norms, activations, clamping and the logit soft cap, which treat each row independently.

`live` points to the number of rows in use. Later rows are padding, and their Triton programs do nothing.
"""

import math

import triton.language as tl
from torch import Tensor

from chairlift.kernels import interface
from chairlift.kernels.gpu.compiler import MAX_REGISTERS, cdiv, jit, next_power_of_2
from chairlift.kernels.interface import Norm, Rows

COLUMNS = tl.constexpr(1024)  # The columns that one program handles, in kernels that divide a row among programs.
NORM_COLUMNS_PER_WARP = 512
GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(0.044715)
SWIGLU_ALPHA = tl.constexpr(interface.SWIGLU_ALPHA)
SWIGLU_LIMIT = tl.constexpr(interface.SWIGLU_LIMIT)


@jit
def own_columns() -> tl.tensor:
    """The columns that this program handles, in a grid of (rows, parts of a row)."""
    return tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)


@jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    residual_scale: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """If there is no residual, a row may hold several heads of WIDTH elements, and each is normalised separately."""
    row = tl.program_id(0)
    if row < tl.load(live):
        column = tl.arange(0, PADDED_WIDTH)
        inside = column < WIDTH
        offsets = (row * tl.num_programs(1) + tl.program_id(1)) * WIDTH + column
        x = tl.load(update + offsets, inside, 0.0).to(tl.float32)
        if residual is not None:
            x = (x + tl.load(residual + offsets, inside, 0.0)) * residual_scale
            tl.store(total + offsets, x, inside)
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
        tl.store(out + offsets, x * scale * tl.load(weight + column, inside), inside)


def add_norm(residual: Rows | None, update: Rows, total: Rows | None, norm: Norm, out: Rows | None = None) -> None:
    """total = (residual + update) * residual_scale, and out = RMSNorm(total). `out` defaults to `update`."""
    rows, row_width = update.data.shape
    width = len(norm.weight)
    _add_norm[rows, row_width // width](
        residual=residual.data if residual else None,
        update=update.data,
        total=total.data if total else None,
        out=(out or update).data,
        weight=norm.weight,
        epsilon=norm.epsilon,
        residual_scale=norm.residual_scale,
        live=update.live,
        WIDTH=width,
        PADDED_WIDTH=next_power_of_2(width),
        num_warps=min(8, next_power_of_2(cdiv(width, NORM_COLUMNS_PER_WARP))),
        maxnreg=MAX_REGISTERS,
    )


@jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == interface.NO_ACTIVATION:
        result = x
    elif ACTIVATION == interface.SIGMOID:
        result = tl.sigmoid(x)
    elif ACTIVATION == interface.GELU:  # GELU's tanh approximation, written with a sigmoid.
        result = x * tl.sigmoid(x * (1 + GELU_CUBIC * x * x) * GELU_SLOPE)
    else:
        result = x * tl.sigmoid(x)
    return result


@jit
def apply_gate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The output of a gated projection: activation(gate) * up, or gpt-oss's clamped form of it."""
    if ACTIVATION == interface.CLAMPED_SWIGLU:
        gate = tl.minimum(gate, SWIGLU_LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -SWIGLU_LIMIT, SWIGLU_LIMIT, tl.PropagateNan.ALL)
        result = gate * tl.sigmoid(gate * SWIGLU_ALPHA) * (up + 1)
    else:
        result = activate(gate, ACTIVATION) * up
    return result


@jit
def _multiply_by_gate(
    x: tl.tensor,
    plus: tl.tensor,
    by: tl.tensor,
    live: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    BY_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        column = own_columns()
        inside = column < WIDTH
        values = tl.load(x + row * X_STRIDE + column, inside, 0.0).to(tl.float32)
        if plus is not None:
            values += tl.load(plus + row * WIDTH + column, inside, 0.0)
        gates = tl.load(by + row * BY_STRIDE + column, inside, 0.0).to(tl.float32)
        tl.store(out + row * WIDTH + column, apply_gate(gates, values, ACTIVATION), inside)


def modulate(x: Tensor, by: Tensor, activation: int, out: Rows, plus: Tensor | None = None) -> None:
    """Act-and-mul: out = (x + plus) * activation(by)"""
    rows, width = out.data.shape
    _multiply_by_gate[rows, cdiv(width, COLUMNS.value)](
        x=x,
        plus=plus,
        by=by,
        live=out.live,
        out=out.data,
        X_STRIDE=x.stride(0),
        BY_STRIDE=by.stride(0),
        WIDTH=width,
        ACTIVATION=activation,
    )


@jit
def _cap(x: tl.tensor, limit: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        column = own_columns()
        values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0)
        tanh = 2 * tl.sigmoid(2 * values / limit) - 1
        tl.store(x + row * WIDTH + column, tanh * limit, column < WIDTH)


def cap(x: Rows, limit: float) -> None:
    rows, width = x.data.shape
    _cap[rows, cdiv(width, COLUMNS.value)](x=x.data, limit=limit, live=x.live, WIDTH=width)


@jit
def _clamp(
    x: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    live: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        column = own_columns()
        values = tl.load(x + row * X_STRIDE + column, column < WIDTH, 0.0).to(tl.float32)
        tl.store(out + row * OUT_STRIDE + column, tl.clamp(values, low, high, tl.PropagateNan.ALL), column < WIDTH)


def clamp(x: Rows, low: float, high: float, out: Rows) -> None:
    rows, width = x.data.shape
    _clamp[rows, cdiv(width, COLUMNS.value)](
        x=x.data,
        low=low,
        high=high,
        live=x.live,
        out=out.data,
        X_STRIDE=x.data.stride(0),
        OUT_STRIDE=out.data.stride(0),
        WIDTH=width,
    )
