"""The one inner loop of every matrix product: a few rows times a strip of 32 columns, summed in registers.

Each output is one chain of fused multiply-adds in depth order. The tile's shape only decides which chains advance
together, so a row's result is the same bits at any row count and any vector width.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from chairlift.kernels.cpu.compiler import Floats, subroutine
from chairlift.kernels.cpu.vectors import (
    FLOAT,
    INT32,
    INT64,
    broadcast,
    call,
    emit_fma,
    emit_load,
    emit_store,
    instruction,
)

STRIP = 32
HALF = STRIP // 2
PLANES = 4
CACHE_LINE = 64


@dataclass(frozen=True)
class Registers:
    lanes: int
    accumulators: int  # Registers left for sums, once the operands have theirs.
    most_rows: int

    @classmethod
    def of(cls, features: str) -> "Registers":
        if "+avx512f" in features:
            return cls(lanes=16, accumulators=24, most_rows=12)
        if "+neon" in features:
            return cls(lanes=4, accumulators=24, most_rows=6)
        return cls(lanes=8, accumulators=12, most_rows=6)


HOST = Registers.of(config.CPU_FEATURES or binding.get_host_cpu_features().flatten())


@dataclass(frozen=True)
class Storage:
    """How a strip's numbers are stored. The loop takes one line at a time: `depth` numbers of every column."""

    name: str
    depth: int
    locate: Callable[[int, int], tuple[int, int]]  # (k within the line, column) -> (plane, byte within the line)
    widen: Callable[[Any, Any, int, int], Any]  # (builder, address, lanes, k) -> floats


def widen_bfloat16(builder: Any, address: Any, lanes: int, k: int) -> Any:
    """A bfloat16 is the high half of a float32, so a shift or a mask widens either half of a pair."""
    words = ir.VectorType(INT32, lanes)
    pairs = emit_load(builder, address, words)
    wide = builder.and_(pairs, words([-(1 << 16)] * lanes)) if k % 2 else builder.shl(pairs, words([16] * lanes))
    return builder.bitcast(wide, ir.VectorType(FLOAT, lanes))


def widen_float16(builder: Any, address: Any, lanes: int, k: int) -> Any:
    return builder.fpext(emit_load(builder, address, ir.VectorType(ir.HalfType(), lanes)), ir.VectorType(FLOAT, lanes))


def widen_float32(builder: Any, address: Any, lanes: int, k: int) -> Any:
    return emit_load(builder, address, ir.VectorType(FLOAT, lanes))


# A line of weights is one cache line in each of several planes, which lie far apart: a core draws a third more from
# memory through four streams than through one. Each cache line holds 16 columns, of two depths if they are 16-bit.
BFLOAT16 = Storage("bfloat16", PLANES, lambda k, c: (k // 2 * 2 + c // HALF, c % HALF * 4), widen_bfloat16)
FLOAT16 = Storage("float16", PLANES, lambda k, c: (k // 2 * 2 + c // HALF, k % 2 * 32 + c % HALF * 2), widen_float16)
FLOAT32 = Storage("float32", PLANES // 2, lambda k, c: (k * 2 + c // HALF, c % HALF * 4), widen_float32)
CACHE = Storage("cache", 1, lambda k, c: (0, c * 2), widen_float16)


def emit_tile(builder: Any, storage: Storage, lanes: int, rows: int, columns: range, operands: tuple[Any, ...]) -> None:
    """c[rows, columns] = a[rows, :] @ b[:, columns], or += if `accumulate`. `columns` steps by one register."""
    a, a_stride, b, plane_bytes, line_bytes, lines, ahead, c, c_stride, accumulate = operands
    floats = ir.VectorType(FLOAT, lanes)

    def element(base: Any, stride: Any, row: int, column: Any) -> Any:
        return builder.gep(builder.gep(base, [builder.mul(stride, INT64(row))]), [column])

    places = {(row, column): element(c, c_stride, row, INT64(column)) for row in range(rows) for column in columns}
    sums = {key: cgutils.alloca_once_value(builder, floats([0.0] * lanes)) for key in places}
    with builder.if_then(accumulate):
        for key, place in places.items():
            builder.store(emit_load(builder, place, floats), sums[key])

    strip = builder.bitcast(b, ir.IntType(8).as_pointer())
    with cgutils.for_range(builder, lines) as loop:
        line = builder.gep(strip, [builder.mul(loop.index, line_bytes)])
        planes = {storage.locate(k, column)[0] for k in range(storage.depth) for column in columns}
        starts = {plane: builder.gep(line, [builder.mul(plane_bytes, INT64(plane))]) for plane in sorted(planes)}
        for start in starts.values():
            later = builder.gep(start, [ahead])
            call(builder, "llvm.prefetch.p0", ir.VoidType(), later, INT32(0), INT32(3), INT32(1))  # read, keep, data
        for k in range(storage.depth):
            depth = builder.add(builder.mul(loop.index, INT64(storage.depth)), INT64(k))
            left: dict[int, Any] = {}
            right: dict[int, Any] = {}
            # The shorter side's operands stay in registers while the longer side's pass through one.
            for row, column in sorted(places, key=lambda key: key if rows >= len(columns) else key[::-1]):
                if column not in right:
                    plane, byte = storage.locate(k, column)
                    right[column] = storage.widen(builder, builder.gep(starts[plane], [INT64(byte)]), lanes, k)
                if row not in left:
                    left[row] = broadcast(builder, builder.load(element(a, a_stride, row, depth)), lanes)
                total = sums[row, column]
                builder.store(emit_fma(builder, left[row], right[column], builder.load(total)), total)
            # Without this fence LLVM keeps a line's words for their second use, and spills sums to make room.
            builder.fence("seq_cst", "singlethread")

    for key, place in places.items():
        emit_store(builder, place, builder.load(sums[key]))


def emit_tiles(builder: Any, storage: Storage, registers: Registers, rows: Any, *operands: Any) -> None:
    """Branch to the tile for this row count. One too tall for the registers takes the strip in two halves."""
    for count in range(1, registers.most_rows + 1):
        width = STRIP if count * STRIP <= registers.accumulators * registers.lanes else HALF
        with builder.if_then(builder.icmp_signed("==", rows, INT64(count))):
            for start in range(0, STRIP, width):
                columns = range(start, start + width, registers.lanes)
                emit_tile(builder, storage, registers.lanes, count, columns, operands)


def strip_product(storage: Storage) -> Callable[..., None]:
    integer, most_rows = types.int64, HOST.most_rows
    parameters = (integer, None, integer, None, integer, integer, integer, integer, None, integer, types.boolean)
    tile = instruction(types.void, *parameters)(lambda builder, *values: emit_tiles(builder, storage, HOST, *values))

    def multiply(
        rows: int, a: Floats, a_stride: int, b: Any, plane_bytes: int, line_bytes: int, lines: int, ahead: int,
        c: Floats, c_stride: int, accumulate: bool,
    ) -> None:  # fmt: skip
        """c[rows, 32] = a[rows, :] @ b, or +=. Memory `ahead` bytes past each line of b is fetched meanwhile."""
        row = 0
        for tiles_left in range((rows + most_rows - 1) // most_rows, 0, -1):
            count = (rows - row + tiles_left - 1) // tiles_left
            left, out = a + row * a_stride, c + row * c_stride
            tile(count, left, a_stride, b, plane_bytes, line_bytes, lines, ahead, out, c_stride, accumulate)
            row += count

    # Numba names machine code after the function, and code loaded from its cache is linked by those names.
    multiply.__qualname__ += storage.name
    return subroutine(multiply)


multiply_bfloat16 = strip_product(BFLOAT16)
multiply_float16 = strip_product(FLOAT16)
multiply_float32 = strip_product(FLOAT32)
multiply_cache = strip_product(CACHE)
