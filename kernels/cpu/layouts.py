"""How the operands of a matrix product lie in memory.

Weights are cut into strips of 32 columns (outputs). A line of a strip is one cache line in each of four planes, which
lie far apart: a core draws a third more from memory through four streams than through one. Each of those cache lines
holds 16 columns, and as many of their inputs as fit.

Activations are cut into chunks of inputs, and lie as [chunks, rows, record]. So a tile reads its rows from one place.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from chairlift.kernels.cpu.codegen.instructions import (
    BFLOAT16_DOT,
    FLOAT32_DOT,
    INT8_DOT,
    INT16_DOT,
    Arithmetic,
    Dot,
    InstructionSet,
)
from chairlift.kernels.cpu.codegen.vectors import FLOAT, HALF_FLOAT, INT16, INT32, LANES, VECTOR, emit_load, instruction
from chairlift.kernels.formats import BFLOAT16, FLOAT16, WeightFormat

STRIP = 32
HALF = STRIP // 2
PLANES = 4
STREAMS = 4  # Through which keys and values are prefetched, for the same reason.
CACHE_LINE = 64
CHUNK = 1024  # Every group divides it.
INPUT_ALIGNMENT = 32  # A matrix's inputs are padded to a multiple of this.
UNROLL = 4  # Instructions for each sum, in one turn of the inner loop.
FIELD_BYTES = 8  # For each group of integer activations: a float32 scale, and the int32 from which its sums start.
FLOAT8_FACTOR = 256  # `emit_decode` gives FP8 values that are this many times too small.

FIXED_POINT = WeightFormat("int", 16, group=256)
"""16-bit floats, as they are kept for an instruction that takes 16-bit integers."""


@dataclass(frozen=True)
class Layout:
    """A format, arranged for the instruction that multiplies it."""

    format: WeightFormat
    dot: Dot

    planes = PLANES

    @property
    def name(self) -> str:
        return f"{self.format.name}_{self.format.group}_{self.dot.mnemonic}"

    @property
    def arithmetic(self) -> Arithmetic:
        return self.dot.arithmetic

    @property
    def together(self) -> int:
        """Inputs that lie side by side for each column. bfloat16 always has pairs, since those widen fastest."""
        return 2 if self.format == BFLOAT16 else self.arithmetic.depth

    @property
    def line_inputs(self) -> int:
        return 2 * 32 // self.format.bits

    @property
    def lines_at_once(self) -> int:
        """In one turn of the inner loop."""
        return max(1, UNROLL * self.arithmetic.depth // self.line_inputs)

    def locate(self, input_index: int, column: int) -> tuple[int, int]:
        """The plane and the byte, within a line, of the inputs that lie together with this one."""
        which, within = divmod(input_index, self.line_inputs // 2)
        element = within // self.together * HALF + column % HALF
        return 2 * which + column // HALF, element * self.together * self.format.bits // 8

    @property
    def fields_at(self) -> int:
        """A record holds a chunk of one row. For integers, each group's fields follow."""
        return CHUNK * self.arithmetic.bits // 8

    @property
    def record_bytes(self) -> int:
        """An odd number of cache lines, so that rows fall in different cache sets."""
        groups = CHUNK // self.format.group if self.arithmetic.integer else 0
        return (-(-(self.fields_at + FIELD_BYTES * groups) // CACHE_LINE) | 1) * CACHE_LINE


@dataclass(frozen=True)
class CacheLayout(Layout):
    """Keys or values: one cache line holds 32 columns of one input."""

    planes = 1
    line_inputs = 1
    lines_at_once = 1

    def locate(self, input_index: int, column: int) -> tuple[int, int]:
        return 0, 2 * column


def cache_layout(instructions: InstructionSet) -> Layout:
    """Attention is always float32, over a float16 cache."""
    return CacheLayout(FLOAT16, choose_layout(FLOAT16, instructions, exact=True).dot)


def choose_layout(weights: WeightFormat, instructions: InstructionSet, exact: bool = False) -> Layout:
    """The fastest way to multiply such weights. If `exact`, activations are not rounded."""
    choices = []
    if weights == BFLOAT16:
        choices += [(weights, BFLOAT16_DOT)]
    if weights in (BFLOAT16, FLOAT16):
        choices += [(FIXED_POINT, INT16_DOT)]
    if weights.kind == "int":
        choices += [(weights, INT8_DOT)] if weights.bits == 8 else []
        choices += [(weights, INT16_DOT)]
    choices = [*([] if exact else choices), (weights, FLOAT32_DOT)]
    return next(Layout(stored, dot) for stored, arithmetic in choices if (dot := instructions.dot(arithmetic)))


def emit_decode(builder: Any, stored: WeightFormat, address: Any, lanes: int) -> Any:
    """Load consecutive numbers as float32, without their scales."""
    floats, halves = ir.VectorType(FLOAT, lanes), ir.VectorType(HALF_FLOAT, lanes)
    numbers = emit_load(builder, address, ir.VectorType(ir.IntType(stored.bits), lanes))
    match stored.kind, stored.bits:
        case "int", _:
            return builder.sitofp(numbers, floats)
        case "bfloat", 16:
            words = ir.VectorType(INT32, lanes)
            return builder.bitcast(builder.shl(builder.zext(numbers, words), words([16] * lanes)), floats)
        case "float", 16:
            return builder.fpext(builder.bitcast(numbers, halves), floats)
        case "float", 8:
            # Its sign, exponent and mantissa move to their places in a float16, whose exponent has one bit more.
            words = ir.VectorType(INT16, lanes)
            moved = builder.shl(builder.sext(numbers, words), words([7] * lanes))
            return builder.fpext(builder.bitcast(builder.and_(moved, words([~0x4000] * lanes)), halves), floats)
    return builder.bitcast(numbers, floats)


def decoder_for(stored: WeightFormat) -> Any:
    """`emit_decode` for one vector, callable from compiled code."""
    return instruction(VECTOR, None)(lambda builder, address: emit_decode(builder, stored, address, LANES))
