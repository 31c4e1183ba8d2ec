"""The first step in rearranging a matrix for the CPU kernels: each column is copied, unpacked or quantized.

A column is one output's weights. A converter reads `inputs` weights at `column`, writes them in order to `out` in the
target layout's format, and pads them with zeros to `padded` weights. In `out`, a weight under 8 bits takes a byte.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from chairlift.kernels.bit_packing import BitField, BitPacking
from chairlift.kernels.cpu.codegen.cache import short_hash
from chairlift.kernels.cpu.codegen.compiler import named_for, subroutine
from chairlift.kernels.cpu.codegen.intrinsics import (
    ANY_TYPE,
    INT8,
    INT32,
    INT64,
    LANES,
    as_bytes,
    copy_bytes,
    emit_load,
    emit_store,
    instruction,
    zero_bytes,
)
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats
from chairlift.kernels.cpu.codegen.vectors import store
from chairlift.kernels.cpu.dequantize import float32_reader
from chairlift.kernels.cpu.layouts import K_ALIGNMENT, Layout
from chairlift.kernels.cpu.quantize_weights import weight_quantizer
from chairlift.kernels.weight_format import WeightFormat

BYTE_VECTOR = ir.VectorType(INT8, LANES)


class SourceFormat(NamedTuple):
    """A matrix's format before conversion, and how its weights share bytes (`packing`), if they do."""

    format: WeightFormat
    packing: BitPacking | None

    @property
    def name(self) -> str:
        return f"{self.format.name}_{short_hash(repr(self).encode())}"


def column_converter(source: SourceFormat, layout: Layout) -> Callable[..., None]:
    if source.format != layout.format:
        convert_column = column_quantizer(source.format, layout)
    elif source.packing:
        convert_column = column_unpacker(source.packing)
    else:
        convert_column = column_copier(source.format.dtype.itemsize)
    return subroutine(named_for(f"{source.name}_{layout.name}", convert_column))


def column_copier(item_bytes: int) -> Callable[..., None]:
    def copy_column(column: Bytes, inputs: int, padded: int, out: Bytes, scales: Bytes, scratch: Floats) -> None:
        copy_bytes(out, column, inputs * item_bytes)
        zero_bytes(out + inputs * item_bytes, (padded - inputs) * item_bytes)

    return copy_column


def column_quantizer(source: WeightFormat, layout: Layout) -> Callable[..., None]:
    source_bytes = source.dtype.itemsize
    read_float32 = float32_reader(source)
    quantize_weights = weight_quantizer(layout)

    def quantize_column(column: Bytes, inputs: int, padded: int, out: Bytes, scales: Bytes, scratch: Floats) -> None:
        if inputs < padded:
            padded_copy = as_bytes(scratch + padded)
            copy_bytes(padded_copy, column, inputs * source_bytes)
            zero_bytes(padded_copy + inputs * source_bytes, (padded - inputs) * source_bytes)
            column = padded_copy
        for k in range(0, padded, LANES):
            store(scratch + k, read_float32(column + k * source_bytes))
        quantize_weights(scratch, padded, out, scales)

    return quantize_column


def column_unpacker(packing: BitPacking) -> Callable[..., None]:
    piece_inputs = max(packing.block_inputs, K_ALIGNMENT)  # Unpacked at once: whole stored blocks and vectors.
    piece_bytes = piece_inputs // packing.block_inputs * packing.block_bytes

    @instruction(types.void, ANY_TYPE, ANY_TYPE)
    def unpack_piece(builder: Any, column: Any, out: Any) -> None:
        for start in range(0, piece_inputs, LANES):
            numbers = BYTE_VECTOR(None)
            lowest_bit = 0
            for field in packing.fields:
                bits = emit_field(builder, packing, field, column, range(start, start + LANES))
                numbers = builder.or_(numbers, builder.shl(bits, bits.type(lowest_bit)))
                lowest_bit += field.bits
            emit_store(builder, builder.gep(out, [INT64(start)]), numbers)

    def unpack_column(column: Bytes, inputs: int, padded: int, out: Bytes, scales: Bytes, scratch: Floats) -> None:
        for piece in range(inputs // piece_inputs):
            unpack_piece(column + piece * piece_bytes, out + piece * piece_inputs)
        zero_bytes(out + inputs, padded - inputs)

    return unpack_column


def emit_field(builder: Any, packing: BitPacking, field: BitField, blocks: Any, inputs: range) -> Any:
    """Load one field (a group of bits, such as the low four) of each given input, into the low bits of a byte."""
    byte_offsets = []
    shifts = []
    for index in inputs:
        block, within_block = divmod(index, packing.block_inputs)
        byte, shift = field.locate(within_block)
        byte_offsets.append(block * packing.block_bytes + byte)
        shifts.append(shift)
    first = min(byte_offsets)
    loaded = emit_load(builder, builder.gep(blocks, [INT64(first)]), ir.VectorType(INT8, max(byte_offsets) - first + 1))
    indices = ir.VectorType(INT32, len(byte_offsets))([offset - first for offset in byte_offsets])
    moved = builder.lshr(builder.shuffle_vector(loaded, loaded, indices), BYTE_VECTOR(shifts))
    return builder.and_(moved, moved.type(2**field.bits - 1))
