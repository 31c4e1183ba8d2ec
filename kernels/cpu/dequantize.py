"""Where stored weights become numbers again.

A matrix product never dequantizes a whole weight. Its micro-kernel widens one register of weights at a time to the
instruction's type (`emit_weight_operand`), and applies the scales to each group's finished sums (`GroupScales`). Only
an embedding lookup writes weights out as float32 (`column_dequantizer`).
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from chairlift.kernels.cpu.codegen.compiler import inlined
from chairlift.kernels.cpu.codegen.instructions import FLOAT32_DOT
from chairlift.kernels.cpu.codegen.intrinsics import (
    ANY_TYPE,
    FLOAT,
    HALF_FLOAT,
    INT8,
    INT16,
    INT32,
    LANES,
    VECTOR,
    as_floats,
    as_halves,
    broadcast,
    emit_load,
    float_of_half,
    instruction,
)
from chairlift.kernels.cpu.codegen.loops import Cursor
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats
from chairlift.kernels.cpu.codegen.vectors import emit_unpack_bfloat16, store
from chairlift.kernels.cpu.layouts import PANEL, Layout
from chairlift.kernels.formats import BFLOAT16, WeightFormat

FLOAT8_FACTOR = (
    256  # `emit_to_float32` gives FP8 values that are this many times too small. Their scales make up for it.
)


def emit_to_float32(builder: Any, stored: WeightFormat, address: Any, lanes: int) -> Any:
    """Read consecutive numbers as float32, without their scales."""
    floats = ir.VectorType(FLOAT, lanes)
    halves = ir.VectorType(HALF_FLOAT, lanes)
    numbers = emit_load(builder, address, ir.VectorType(ir.IntType(stored.bits), lanes))
    match stored.kind, stored.bits:
        case "int", _:
            return builder.sitofp(numbers, floats)
        case "bfloat", 16:
            wide = ir.VectorType(INT32, lanes)
            return builder.bitcast(builder.shl(builder.zext(numbers, wide), wide([16] * lanes)), floats)
        case "float", 16:
            return builder.fpext(builder.bitcast(numbers, halves), floats)
        case "float", 8:
            # Its sign, exponent and mantissa move to their places in a float16, whose exponent has one bit more.
            wide = ir.VectorType(INT16, lanes)
            moved = builder.shl(builder.sext(numbers, wide), wide([7] * lanes))
            extra_bit_cleared = builder.and_(moved, wide([~0x4000] * lanes))
            return builder.fpext(builder.bitcast(extra_bit_cleared, halves), floats)
    return builder.bitcast(numbers, floats)


def float32_reader(stored: WeightFormat) -> Any:
    """`emit_to_float32` for one vector, callable from compiled code."""
    return instruction(VECTOR, ANY_TYPE)(lambda builder, address: emit_to_float32(builder, stored, address, LANES))


def emit_weight_operand(builder: Any, layout: Layout, address: Any, input_index: int, lanes: int) -> Any:
    """Read one element of each of `lanes` columns, as the 32-bit lanes that the layout's instruction takes."""
    register = ir.VectorType(INT32, lanes)
    if layout.format.bits == layout.arithmetic.bits:
        return emit_load(builder, address, register)
    if layout.arithmetic != FLOAT32_DOT:  # int8 weights, for a 16-bit instruction.
        narrow = emit_load(builder, address, ir.VectorType(INT8, 2 * lanes))
        wide = builder.sext(narrow, ir.VectorType(INT16, 2 * lanes))
    elif layout.format == BFLOAT16:
        wide = emit_unpack_bfloat16(builder, emit_load(builder, address, register), input_index % 2)
    else:
        wide = emit_to_float32(builder, layout.format, address, lanes)
    return builder.bitcast(wide, register)


class GroupScales:
    """Emits the scaling of one quantization group's sums. Each scale is read once, when it is first needed."""

    def __init__(
        self, builder: Any, layout: Layout, lanes: int, weight_scales: Cursor, x_metadata: Cursor, x_row_bytes: int
    ) -> None:
        self._builder = builder
        self._layout = layout
        self._lanes = lanes
        self._weight_scales = weight_scales
        self._x_metadata = x_metadata
        self._x_row_bytes = x_row_bytes
        self._by_column: dict[int, Any] = {}
        self._by_row: dict[int, Any] = {}

    def emit_factors(self, sums: Any, row: int, column: int) -> tuple[Any, Any]:
        """Two float32 vectors whose product is the dequantized sums, so that one FMA can add it to the output."""
        weight_scale = self._weight_scale(column)
        if not self._layout.arithmetic.integer:
            return sums, weight_scale
        floats = self._builder.sitofp(sums, ir.VectorType(FLOAT, self._lanes))
        return self._builder.fmul(floats, weight_scale), self._x_scale(row)

    def _weight_scale(self, column: int) -> Any:
        if column not in self._by_column:
            dtype = self._layout.format.scale_dtype
            address = self._weight_scales.at(column * dtype.itemsize)
            self._by_column[column] = emit_to_float32(self._builder, WeightFormat.of(dtype), address, self._lanes)
        return self._by_column[column]

    def _x_scale(self, row: int) -> Any:
        if row not in self._by_row:
            scale = emit_load(self._builder, self._x_metadata.at(row * self._x_row_bytes), FLOAT)
            self._by_row[row] = broadcast(self._builder, scale, self._lanes)
        return self._by_row[row]


def column_dequantizer(stored: WeightFormat) -> Callable[..., None]:
    read_float32 = float32_reader(stored)
    stored_bytes = stored.bits // 8
    group = stored.group
    scales_are_halves = stored.scale_dtype.itemsize == 2

    @inlined
    def dequantize_column(numbers: Bytes, count: int, panel_scales: int, column: int, out: Floats) -> None:
        """`numbers` has a column's stored numbers in input order, and `panel_scales` is an address."""
        for k in range(0, count, LANES):
            store(out + k, read_float32(numbers + k * stored_bytes))
        if group:
            for k in range(count):
                at = k // group * PANEL + column
                out[k] *= (
                    float_of_half(as_halves(panel_scales)[at]) if scales_are_halves else as_floats(panel_scales)[at]
                )

    return dequantize_column
