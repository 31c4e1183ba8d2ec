"""Writes and reads codes, which are stored weights of 2 to 6 bits. `layouts.py` defines panel, plane and K step.

A K step is four quads. A quad is four consecutive inputs of one column, and is decoded at once, into the four bytes of
a 32-bit SIMD lane.

A code is cut into fields of 4, 2 or 1 bits, which fill bytes without a gap. For example, a code of 3 bits has a field
of 2 bits and then a field of 1. A field of w bits takes w planes. Read byte i of lane c from each of those planes, as
one string of 8w bits with the first plane lowest. That string holds eight fields, each for input i of a quad: column
c's four quads, and then column c + 16's.

Codes of 6 bits are not cut into fields. A column's four quads share three planes, as `six_bits.py` describes.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from chairlift.kernels.cpu.codegen.compiler import also_compiled, inlined
from chairlift.kernels.cpu.codegen.gemm import Gemm
from chairlift.kernels.cpu.codegen.instructions import as_vector_of, unpack_integer
from chairlift.kernels.cpu.codegen.intrinsics import FLOAT, INT8, INT16, INT32, as_ints, emit_load
from chairlift.kernels.cpu.codegen.loops import Constants
from chairlift.kernels.cpu.codegen.signature import Bytes, Longs
from chairlift.kernels.cpu.layouts import HALF_PANEL, K_STEPS, WORD_BYTES, Layout, line_address
from chairlift.kernels.cpu.six_bits import (
    LOW_SIX_BITS,
    LOW_TWO_BITS,
    SIX_BIT_WORDS,
    emit_six_bit_quad,
    fourth_quad_bits,
)

QUAD = 4
STEP_QUADS = 4
EACH_BYTE = 0x01010101  # Multiplying a byte by this repeats it in all four bytes of a lane.


def code_fields(bits: int) -> tuple[tuple[int, int], ...]:
    """For each field of a code: its lowest bit, which is also the number of its first plane, and its width."""
    widths = [width for width in (4, 2, 1) if bits & width]
    return tuple((sum(widths[:index]), width) for index, width in enumerate(widths))


@also_compiled
def locate_field(low_bit: int, width: int, quad: int, column: int) -> tuple[int, int]:
    """The plane that holds this field of a column's quad, and the field's lowest bit in each byte of the lane."""
    bit = (column // HALF_PANEL * STEP_QUADS + quad) * width
    return low_bit + bit // 8, bit % 8


@also_compiled
def six_bit_plane(word: int, column: int) -> int:
    """The plane that holds one of the three words of a column's 6-bit codes."""
    return column // HALF_PANEL * SIX_BIT_WORDS + word


@also_compiled
def in_lane_order(quad: int, lane_inputs: int) -> int:
    """A 16-bit instruction (2 inputs per lane) takes a quad's even bytes first, so the two middle bytes swap places."""
    if lane_inputs != 2:
        return quad
    return quad & 0xFF0000FF | quad >> 8 & 0xFF00 | quad << 8 & 0xFF0000


def code_spreader(layout: Layout) -> Callable[..., None]:
    fields = code_fields(layout.format.bits)
    lane_inputs = layout.arithmetic.depth

    @inlined
    def spread_codes(staged: Bytes, staged_stride: int, weight: Longs, panel: int, first_column: int) -> None:
        """Write half a panel into its zeroed planes. `staged` has a row of codes for each column.

        Two quads are moved at once, because their fields always share a plane.
        """
        for low_bit, width in fields:
            mask = ((1 << width) - 1) * EACH_BYTE
            for index in range(0, STEP_QUADS * weight[K_STEPS], 2):
                plane, shift = locate_field(low_bit, width, index % STEP_QUADS, first_column)
                line = as_ints(line_address(weight, plane, panel, index // STEP_QUADS))
                for column in range(HALF_PANEL):
                    quads = as_ints(staged + column * staged_stride) + index
                    two_fields = quads[0] >> low_bit & mask | (quads[1] >> low_bit & mask) << width
                    line[column] |= in_lane_order(two_fields << shift, lane_inputs)

    @inlined
    def spread_six_bit_codes(staged: Bytes, staged_stride: int, weight: Longs, panel: int, first_column: int) -> None:
        for k_step in range(weight[K_STEPS]):
            for word in range(SIX_BIT_WORDS):
                line = as_ints(line_address(weight, six_bit_plane(word, first_column), panel, k_step))
                for column in range(HALF_PANEL):
                    quads = as_ints(staged + column * staged_stride) + k_step * STEP_QUADS
                    line[column] = in_lane_order(quads[word] | fourth_quad_bits(quads[3], word), lane_inputs)

    return spread_six_bit_codes if layout.format.bits == 6 else spread_codes


def code_gatherer(layout: Layout) -> Callable[..., None]:
    fields = code_fields(layout.format.bits)
    lane_inputs = layout.arithmetic.depth
    levels = tuple(layout.format.levels)

    @inlined
    def join_fields(weight: Longs, panel: int, column: int, k_step: int, quad: int) -> int:
        codes = 0
        for low_bit, width in fields:
            plane, shift = locate_field(low_bit, width, quad, column)
            lane = as_ints(line_address(weight, plane, panel, k_step))[column % HALF_PANEL]
            codes |= (lane >> shift & ((1 << width) - 1) * EACH_BYTE) << low_bit
        return codes

    @inlined
    def unpack_six_bits(weight: Longs, panel: int, column: int, k_step: int, quad: int) -> int:
        fourth_quad = 0
        for word in range(SIX_BIT_WORDS):
            lane: int = as_ints(line_address(weight, six_bit_plane(word, column), panel, k_step))[column % HALF_PANEL]
            if word == quad:
                return lane & LOW_SIX_BITS
            fourth_quad |= (lane >> 6 & LOW_TWO_BITS) << 2 * word
        return fourth_quad

    read_quad = unpack_six_bits if layout.format.bits == 6 else join_fields

    @inlined
    def gather_levels(weight: Longs, panel: int, column: int, out: Bytes) -> None:
        """Write the integers that one column's codes stand for (`format.levels`) to `out`, as int8 in input order."""
        for index in range(STEP_QUADS * weight[K_STEPS]):
            codes = read_quad(weight, panel, column, index // STEP_QUADS, index % STEP_QUADS)
            as_ints(out)[index] = in_lane_order(codes, lane_inputs)
        for k in range(QUAD * STEP_QUADS * weight[K_STEPS]):
            out[k] = levels[out[k]]

    return gather_levels


def emit_code_operand(
    builder: Any, gemm: Gemm, constants: Constants, address_of: Callable[[int, int], Any], index: int, column: int
) -> Any:
    """Decode one register of weights, from input `index` of a K step on, into the type that the instruction takes.

    `address_of(plane, byte)` gives the address of a byte of the K step's cache line in that plane.
    """
    layout = gemm.layout
    register = ir.VectorType(INT32, gemm.instructions.lanes)
    quad, within_quad = divmod(index, QUAD)

    def read_plane(plane: int) -> Any:
        return emit_load(builder, address_of(plane, column % HALF_PANEL * WORD_BYTES), register)

    def read_field(low_bit: int, width: int) -> Any:
        """The field's bits, moved to their place in a code."""
        plane, stored_bit = locate_field(low_bit, width, quad, column)
        words = read_plane(plane)
        shift = builder.lshr if stored_bit > low_bit else builder.shl
        moved = shift(words, words.type(abs(stored_bit - low_bit)))
        return builder.and_(moved, constants.read(words.type((2**width - 1 << low_bit) * EACH_BYTE)))

    if layout.format.bits == 6:
        quads = emit_six_bit_quad(builder, constants, lambda word: read_plane(six_bit_plane(word, column)), quad)
    else:
        quads = functools.reduce(builder.or_, [read_field(*field) for field in code_fields(layout.format.bits)])
    codes = as_vector_of(builder, quads, INT8)
    value_of_code = [level + layout.weight_offset for level in layout.format.levels]
    if layout.format.table:
        numbers = gemm.instructions.emit_look_up(builder, value_of_code, codes, constants.read)
    elif value_of_code[0]:
        numbers = builder.add(codes, constants.read(codes.type(value_of_code[0])))
    else:
        numbers = codes
    if layout.arithmetic.bits == 16:
        numbers = unpack_integer(builder, as_vector_of(builder, numbers, INT16), 8, within_quad // 2)
    if layout.arithmetic.bits == 32:
        integers = unpack_integer(builder, as_vector_of(builder, numbers, INT32), 8, within_quad)
        numbers = builder.sitofp(integers, ir.VectorType(FLOAT, register.count))
    return builder.bitcast(numbers, register)
