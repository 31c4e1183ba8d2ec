"""How the numbers of a strip of 32 columns lie in memory, and how each format is widened for arithmetic.

A line of weights is one cache line in each of four planes, which lie far apart: a core draws a third more from memory
through four streams than through one. Each of those cache lines holds 16 columns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from chairlift.kernels.cpu.vectors import FLOAT, INT32, emit_load

STRIP = 32
HALF = STRIP // 2
PLANES = 4
CACHE_LINE = 64
INT8, INT16, HALF_FLOAT = ir.IntType(8), ir.IntType(16), ir.HalfType()
FLOAT8_FACTOR = 256  # `widen_float8` gives values that are this many times too small.


@dataclass(frozen=True)
class Storage:
    name: str
    depth: int  # Steps of the inner loop in one line.
    locate: Callable[[int, int], tuple[int, int]]  # (step, column) -> (plane, byte within the line)
    widen: Callable[[Any, Any, int, int], Any]  # (builder, address, lanes, step) -> a register of columns
    scale: Any = None  # The type of its groups' scales, if it has them.
    integer: bool = False  # Each step takes two inputs, as 16-bit integers.


def in_planes(element_bytes: int, sharing: int = 1) -> Callable[[int, int], tuple[int, int]]:
    """`sharing` steps read each element."""
    steps = sharing * CACHE_LINE // (HALF * element_bytes)

    def locate(step: int, column: int) -> tuple[int, int]:
        return step // steps * 2 + column // HALF, (step % steps // sharing * HALF + column % HALF) * element_bytes

    return locate


def widen_bfloat16(builder: Any, address: Any, lanes: int, step: int) -> Any:
    """A bfloat16 is the high half of a float32, so a shift or a mask widens either half of a pair."""
    words = ir.VectorType(INT32, lanes)
    pairs = emit_load(builder, address, words)
    wide = builder.and_(pairs, words([-(1 << 16)] * lanes)) if step % 2 else builder.shl(pairs, words([16] * lanes))
    return builder.bitcast(wide, ir.VectorType(FLOAT, lanes))


def widen_float16(builder: Any, address: Any, lanes: int, step: int) -> Any:
    return builder.fpext(emit_load(builder, address, ir.VectorType(HALF_FLOAT, lanes)), ir.VectorType(FLOAT, lanes))


def widen_float32(builder: Any, address: Any, lanes: int, step: int) -> Any:
    return emit_load(builder, address, ir.VectorType(FLOAT, lanes))


def widen_float8(builder: Any, address: Any, lanes: int, step: int) -> Any:
    """Its sign, exponent and mantissa are moved to their places in a float16, whose exponent has one bit more."""
    words = ir.VectorType(INT16, lanes)
    moved = builder.shl(
        builder.sext(emit_load(builder, address, ir.VectorType(INT8, lanes)), words), words([7] * lanes)
    )
    halves = builder.bitcast(builder.and_(moved, words([~0x4000] * lanes)), ir.VectorType(HALF_FLOAT, lanes))
    return builder.fpext(halves, ir.VectorType(FLOAT, lanes))


def widen_int8(builder: Any, address: Any, lanes: int, step: int) -> Any:
    return builder.sext(emit_load(builder, address, ir.VectorType(INT8, 2 * lanes)), ir.VectorType(INT16, 2 * lanes))


BFLOAT16 = Storage("bfloat16", 4, in_planes(4, sharing=2), widen_bfloat16)
FLOAT16 = Storage("float16", 4, in_planes(2), widen_float16)
FLOAT32 = Storage("float32", 2, in_planes(4), widen_float32)
FLOAT8 = Storage("float8", 8, in_planes(1), widen_float8, scale=FLOAT)
INTEGER8 = Storage("int8", 4, in_planes(2), widen_int8, scale=HALF_FLOAT, integer=True)
CACHE = Storage("cache", 1, lambda step, column: (0, 2 * column), widen_float16)
