"""Turns stored weights back into numbers: weight = (level - zero point) * scale + minimum.

The level is the stored number's value, and the other three are coefficients. A sum group is the inputs that are summed
before a scale is applied, and a record has its coefficients. `layouts.py` defines column, element, header and section.

A matrix product never dequantizes a whole weight. Its micro-kernel widens one register of weights at a time to the
instruction's type (`emit_weight_operand`, or `codes.emit_code_operand`), and applies the scales to each group's
finished sums (`GroupScaler`). Some coefficients are applied only once for each section (`SectionScaler`). Only an
embedding lookup writes weights out as float32 (`column_dequantizer`).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types

from chairlift.kernels.cpu.codegen.compiler import inlined
from chairlift.kernels.cpu.codegen.decoded_weights import DecodedWeights
from chairlift.kernels.cpu.codegen.gemm import Gemm
from chairlift.kernels.cpu.codegen.instructions import FLOAT32_DOT
from chairlift.kernels.cpu.codegen.intrinsics import (
    ANY_TYPE,
    FLOAT,
    INT8,
    INT16,
    INT32,
    INT64,
    LANES,
    LLVM_FLOAT16,
    VECTOR,
    broadcast,
    emit_load,
    instruction,
)
from chairlift.kernels.cpu.codegen.loops import Constants, Cursor
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats
from chairlift.kernels.cpu.codegen.vectors import emit_fma, emit_unpack_bfloat16, store
from chairlift.kernels.cpu.layouts import SUM_SHIFT, SUM_START, WORD_BYTES, X_SCALE, X_TOTAL, Layout
from chairlift.kernels.cpu.minimums import QUAD_GROUPS, emit_minimum_quads
from chairlift.kernels.cpu.six_bits import LARGEST_SIX_BITS
from chairlift.kernels.weight_format import BFLOAT16, WeightFormat

# `emit_to_float32` gives FP8 values that are this many times too small. The packer multiplies their scales to match.
FLOAT8_FACTOR = 256


def emit_to_float32(builder: Any, stored: WeightFormat, address: Any, lanes: int) -> Any:
    """Read consecutive numbers as float32, without their scales."""
    floats = ir.VectorType(FLOAT, lanes)
    float16s = ir.VectorType(LLVM_FLOAT16, lanes)
    numbers = emit_load(builder, address, ir.VectorType(ir.IntType(stored.bits), lanes))
    match stored.kind, stored.bits:
        case "int", _:
            return builder.sitofp(numbers, floats)
        case "bfloat", 16:
            wide = ir.VectorType(INT32, lanes)
            return builder.bitcast(builder.shl(builder.zext(numbers, wide), wide(16)), floats)
        case "float", 16:
            return builder.fpext(builder.bitcast(numbers, float16s), floats)
        case "float", 8:
            # The sign, exponent and mantissa move to their places in a float16, whose exponent has one bit more.
            wide = ir.VectorType(INT16, lanes)
            moved = builder.shl(builder.sext(numbers, wide), wide(7))
            extra_bit_cleared = builder.and_(moved, wide(~0x4000))
            return builder.fpext(builder.bitcast(extra_bit_cleared, float16s), floats)
    return builder.bitcast(numbers, floats)


def float32_reader(stored: WeightFormat) -> Any:
    """Wrap `emit_to_float32`, so that compiled code can call it to read one vector."""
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


class Coefficients:
    """Emits code that reads one sum group's coefficients as float32, for `lanes` columns from `column` on."""

    def __init__(
        self, builder: Any, layout: Layout, constants: Constants, lanes: int, record: Any, header: Any
    ) -> None:
        self._builder = builder
        self._layout = layout
        self._constants = constants
        self._lanes = lanes
        self._record = record
        self._header = header

    def emit_scale(self, column: Any) -> Any:
        return self._read_with_super_factor("scales", column)

    def emit_integer_scale(self, column: Any) -> Any:
        """An int8 scale without its super-scale, as int16. Each scale is repeated, to fill a 32-bit lane."""
        builder = self._builder
        scales = self._read_int8("scales", column)
        each_twice = ir.VectorType(INT32, 2 * self._lanes)([index // 2 for index in range(2 * self._lanes)])
        return builder.sext(builder.shuffle_vector(scales, scales, each_twice), ir.VectorType(INT16, 2 * self._lanes))

    def emit_minimum(self, column: Any) -> Any:
        """The number that is added to each scaled level. For a zero point it is -zero_point * scale."""
        if self._layout.format.offset == "minimum":
            return self._read_with_super_factor("minimums", column)
        zero_points = self.read("zero_points", column)
        negated = self._builder.fsub(zero_points.type(0), zero_points)  # `fneg` needs a register for a sign mask.
        return self._builder.fmul(negated, self.emit_scale(column))

    def emit_six_bit_minimum(self, column: Any, group: Any) -> Any:
        """`emit_minimum` for a format with six-bit minimums. `group` counts from the start of the section."""
        builder = self._builder
        first, second = (
            emit_minimum_quads(builder, self._layout, self._constants, self._header, column, self._lanes, quad)
            for quad in (0, 1)
        )
        quads = builder.select(builder.icmp_signed("<", group, INT32(QUAD_GROUPS)), first, second)
        shift = builder.mul(builder.urem(group, INT32(QUAD_GROUPS)), INT32(8))
        minimums = builder.and_(builder.lshr(quads, broadcast(builder, shift, self._lanes)), quads.type(0xFF))
        super_minimums = self.read("super_minimums", column)
        return builder.fmul(builder.sitofp(minimums, super_minimums.type), super_minimums)

    def read(self, name: str, column: Any) -> Any:
        """One coefficient as it is stored, without its super factor."""
        builder = self._builder
        dtype = self._layout.format.coefficients[name].dtype
        if dtype == torch.int8:
            return builder.sitofp(self._read_int8(name, column), ir.VectorType(FLOAT, self._lanes))
        value = emit_to_float32(builder, WeightFormat.of(dtype), self._address(name, column), self._lanes)
        return builder.fmul(value, value.type(FLOAT8_FACTOR)) if dtype == torch.float8_e4m3fn else value

    def _read_with_super_factor(self, name: str, column: Any) -> Any:
        value = self.read(name, column)
        if self._layout.format.super_dtype:
            return self._builder.fmul(value, self.read(f"super_{name}", column))
        return value

    def _read_int8(self, name: str, column: Any) -> Any:
        numbers = emit_load(self._builder, self._address(name, column), ir.VectorType(INT8, self._lanes))
        if self._layout.format.has_six_bit_coefficients:  # The top two bits belong to the minimums.
            return self._builder.and_(numbers, self._constants.read(numbers.type(LARGEST_SIX_BITS)))
        return numbers

    def _address(self, name: str, column: Any) -> Any:
        builder = self._builder
        if name in self._layout.header.starts:
            first = builder.gep(self._header, [INT64(self._layout.header.starts[name])])
        else:
            first = builder.gep(self._record, [INT64(self._layout.record.starts[name])])
        return builder.gep(first, [builder.mul(column, INT64(self._layout.format.coefficients[name].dtype.itemsize))])


class GroupScaler:
    """Emits code that turns the sums of one sum group into outputs. Each number is loaded once, at its first use."""

    def __init__(
        self,
        builder: Any,
        gemm: Gemm,
        constants: Constants,
        decoded: DecodedWeights,
        metadata: Cursor,
        records: Cursor,
        header: Any,
    ) -> None:
        """`metadata` points to the activations' per-group numbers, such as scales, for the first row being computed."""
        self._builder = builder
        self._gemm = gemm
        self._layout = gemm.layout
        self._constants = constants
        self._metadata = metadata
        self._records = records
        self._header = header
        self._floats = ir.VectorType(FLOAT, gemm.instructions.lanes)
        self._row_metadata = functools.cache(self._read_metadata)
        read_scale = Coefficients.emit_integer_scale if gemm.layout.scales_in_integers else Coefficients.emit_scale
        self.emit_scale = functools.cache(lambda column: decoded.share(read_scale(self._coefficients(), INT64(column))))
        self._minimum = functools.cache(lambda column: decoded.share(self._coefficients().emit_minimum(INT64(column))))

    @property
    def record(self) -> Any:
        return self._records.at(0)

    def advance(self) -> None:
        self._records.advance(INT64(self._layout.record.size))
        self._metadata.advance(INT64(WORD_BYTES))

    def emit_initial_sum(self, row: int) -> Any:
        return self._read_metadata(SUM_START, row, INT32)

    def emit_add_scaled(self, sums: Any, row: int, column: int, out: Any) -> Any:
        """The dequantized sums, plus what is at `out`. With `Layout.scales_in_integers` they lack the super-scale."""
        builder = self._builder
        layout = self._layout
        scale = self.emit_scale(column)
        if layout.scales_in_integers:
            floats = builder.sitofp(self._gemm.instructions.emit_add_pairs(builder, sums, scale), self._floats)
            return emit_fma(builder, floats, self._row_metadata(X_SCALE, row), emit_load(builder, out, self._floats))
        if layout.arithmetic.sum_bits == 16:
            ones = self._constants.read(ir.VectorType(INT16, 2 * self._floats.count)(1))
            sums = self._gemm.instructions.emit_add_pairs(builder, sums, ones)
        if layout.sums_in_mantissa:
            sums = builder.fsub(builder.bitcast(sums, self._floats), self._row_metadata(X_SCALE, row))
        elif layout.arithmetic.integer:
            floats = builder.sitofp(sums, self._floats)
            if layout.centre == layout.weight_offset:
                sums = builder.fmul(floats, self._row_metadata(X_SCALE, row))
            else:
                sums = emit_fma(builder, floats, self._row_metadata(X_SCALE, row), self._row_metadata(SUM_SHIFT, row))
        return emit_fma(builder, sums, scale, emit_load(builder, out, self._floats))

    def emit_add_minimum(self, outputs: Any, row: int, column: int) -> Any:
        return emit_fma(self._builder, self._minimum(column), self._row_metadata(X_TOTAL, row), outputs)

    def _coefficients(self) -> Coefficients:
        return Coefficients(self._builder, self._layout, self._constants, self._floats.count, self.record, self._header)

    def _read_metadata(self, array: int, row: int, kind: Any = FLOAT) -> Any:
        address = self._metadata.at(row * self._gemm.x_row_bytes + self._layout.metadata_offset(array))
        return broadcast(self._builder, emit_load(self._builder, address, kind), self._floats.count)


class SectionScaler:
    """Emits the code that ends a section: it applies six-bit minimums, or a super-scale that the groups left out.

    A minimum is multiplied by the total of its group's activations. So the minimums of a section make a small matrix
    product, whose eight inputs are those totals.
    """

    def __init__(
        self, builder: Any, gemm: Gemm, constants: Constants, decoded: DecodedWeights, metadata: Any, header: Any
    ) -> None:
        """`metadata` is the address that `GroupScaler` had for the section's first group."""
        self._builder = builder
        self._gemm = gemm
        self._constants = constants
        self._decoded = decoded
        self._metadata = metadata
        self._header = header
        self._floats = ir.VectorType(FLOAT, gemm.instructions.lanes)
        self._coefficients = Coefficients(builder, gemm.layout, constants, self._floats.count, None, header)

    def emit_super_scale(self, column: int) -> Any:
        return self._coefficients.read("super_scales", INT64(column))

    def emit_super_minimum(self, column: int) -> Any:
        return self._decoded.share(self._coefficients.read("super_minimums", INT64(column)))

    def emit_minimum_quads(self, column: int, quad: int) -> Any:
        layout = self._gemm.layout
        lanes = self._floats.count
        quads = emit_minimum_quads(self._builder, layout, self._constants, self._header, INT64(column), lanes, quad)
        return self._decoded.share(quads)

    def total_address(self, row: int, word: int) -> Any:
        """The address of one of the eight words that a row has for this section in its `X_TOTAL` array."""
        offset = row * self._gemm.x_row_bytes + self._gemm.layout.metadata_offset(X_TOTAL) + word * WORD_BYTES
        return self._builder.gep(self._metadata, [INT64(offset)])

    def emit_total(self, row: int, word: int) -> Any:
        value = emit_load(self._builder, self.total_address(row, word), FLOAT)
        return broadcast(self._builder, value, self._floats.count)


def column_dequantizer(layout: Layout) -> Callable[..., None]:
    stored = layout.format
    levels = WeightFormat.of(torch.int8) if stored.is_coded else stored
    read_float32 = float32_reader(levels)
    level_bytes = levels.bits // 8
    group = layout.sum_group
    section = layout.section
    section_bytes = layout.section_bytes
    header_bytes = layout.header.size
    record_bytes = layout.record.size

    @instruction(VECTOR, VECTOR, ANY_TYPE, ANY_TYPE, types.int64, types.int32)
    def apply_coefficients(builder: Any, values: Any, record: Any, header: Any, column: Any, group_index: Any) -> Any:
        def in_every_lane(single: Any) -> Any:
            return broadcast(builder, builder.extract_element(single, INT32(0)), LANES)

        coefficients = Coefficients(builder, layout, Constants(builder, on_stack=False), 1, record, header)
        scaled = builder.fmul(values, in_every_lane(coefficients.emit_scale(column)))
        if stored.offset == "none":
            return scaled
        if stored.has_six_bit_coefficients:
            return builder.fadd(scaled, in_every_lane(coefficients.emit_six_bit_minimum(column, group_index)))
        return builder.fadd(scaled, in_every_lane(coefficients.emit_minimum(column)))

    def widen_column(numbers: Bytes, count: int, sections: Bytes, column: int, out: Floats) -> None:
        for k in range(0, count, LANES):
            store(out + k, read_float32(numbers + k * level_bytes))

    def dequantize_column(numbers: Bytes, count: int, sections: Bytes, column: int, out: Floats) -> None:
        """`numbers` has a column's levels in input order. Lanes stored past a group's end are rewritten next."""
        for k in range(0, count, min(group, LANES)):
            header = sections + k // section * section_bytes
            group_index = k % section // group
            record = header + (header_bytes + group_index * record_bytes)
            values = read_float32(numbers + k * level_bytes)
            store(out + k, apply_coefficients(values, record, header, column, group_index))

    return inlined(dequantize_column if group else widen_column)
