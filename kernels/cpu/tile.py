"""The one inner loop of every matrix product: a few rows times a strip of 32 columns, summed in registers.

Each output is one chain of multiply-adds in depth order. The tile's shape only decides which chains advance together,
so a row's result is the same bits at any row count and any vector width.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from chairlift.kernels.cpu.compiler import Floats, named_for, subroutine
from chairlift.kernels.cpu.storage import HALF, INT8, INT16, STRIP, Storage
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

Cell = tuple[int, int]  # A row, and the first column of a register.


@dataclass(frozen=True)
class Registers:
    lanes: int
    accumulators: int  # Registers left for sums, once the operands have theirs.
    most_rows: int
    constraint: str  # How inline assembly asks for one.
    pair_product: str | None = None  # The instruction that multiplies 16-bit integers and adds neighbours.

    @classmethod
    def of(cls, features: str) -> "Registers":
        if "+avx512bw" in features:
            return cls(16, 24, 12, "v", "llvm.x86.avx512.pmaddw.d.512")
        if "+neon" in features:
            return cls(4, 24, 6, "w")
        return cls(8, 12, 6, "x", "llvm.x86.avx2.pmadd.wd") if "+avx2" in features else cls(4, 8, 2, "x")


HOST = Registers.of(config.CPU_FEATURES or binding.get_host_cpu_features().flatten())


class Operands(NamedTuple):
    """c = a @ b. Strides are in elements, and the layout of b in bytes."""

    a: Any
    a_stride: Any
    b: Any
    plane_bytes: Any
    line_bytes: Any
    lines: Any
    ahead: Any  # Memory this far past each line is fetched meanwhile.
    scales: Any  # [groups, 32], for a format that has them,
    group_lines: Any  # and the lines in each group.
    c: Any
    c_stride: Any
    accumulate: Any  # Add to c.


class Tile:
    """Emits the code for one count of rows and one range of columns."""

    def __init__(self, builder: Any, storage: Storage, registers: Registers, rows: int, columns: range) -> None:
        self._builder, self._storage, self._registers, self._columns = builder, storage, registers, columns
        cells = [(row, column) for row in range(rows) for column in columns]
        # The shorter side's operands stay in registers while the longer side's pass through one.
        self._cells = cells if rows >= len(columns) else sorted(cells, key=lambda cell: cell[::-1])
        self._floats = ir.VectorType(FLOAT, registers.lanes)

    def emit(self, operands: Operands) -> None:
        builder, totals = self._builder, self._zeros(self._floats)
        places = {cell: self._element(operands.c, operands.c_stride, cell[0], INT64(cell[1])) for cell in self._cells}
        with builder.if_then(operands.accumulate):
            for cell, place in places.items():
                builder.store(emit_load(builder, place, self._floats), totals[cell])
        if self._storage.scale:
            with cgutils.for_range(builder, builder.sdiv(operands.lines, operands.group_lines)) as loop:
                self._add_group(operands, loop.index, totals)
        else:
            self._add_lines(operands, INT64(0), operands.lines, totals)
        for cell, place in places.items():
            emit_store(builder, place, builder.load(totals[cell]))

    def _add_group(self, operands: Operands, group: Any, totals: dict[Cell, Any]) -> None:
        builder, storage, lanes = self._builder, self._storage, self._registers.lanes
        sums = self._zeros(ir.VectorType(INT32, lanes) if storage.integer else self._floats)
        self._add_lines(operands, builder.mul(group, operands.group_lines), operands.group_lines, sums)
        first = builder.gep(
            builder.bitcast(operands.scales, storage.scale.as_pointer()), [builder.mul(group, INT64(STRIP))]
        )
        for cell in self._cells:
            scale = emit_load(builder, builder.gep(first, [INT64(cell[1])]), ir.VectorType(storage.scale, lanes))
            total = (
                builder.sitofp(builder.load(sums[cell]), self._floats) if storage.integer else builder.load(sums[cell])
            )
            total = emit_fma(builder, total, builder.fpext(scale, self._floats), builder.load(totals[cell]))
            builder.store(total, totals[cell])

    def _add_lines(self, operands: Operands, first: Any, count: Any, sums: dict[Cell, Any]) -> None:
        builder, storage, lanes = self._builder, self._storage, self._registers.lanes
        planes = sorted({storage.locate(step, column)[0] for step in range(storage.depth) for column in self._columns})
        with cgutils.for_range(builder, count) as loop:
            index = builder.add(first, loop.index)
            line = builder.gep(
                builder.bitcast(operands.b, INT8.as_pointer()), [builder.mul(index, operands.line_bytes)]
            )
            starts = {plane: builder.gep(line, [builder.mul(operands.plane_bytes, INT64(plane))]) for plane in planes}
            for start in starts.values():  # To read, to keep, and as data.
                call(
                    builder,
                    "llvm.prefetch.p0",
                    ir.VoidType(),
                    builder.gep(start, [operands.ahead]),
                    *map(INT32, (0, 3, 1)),
                )
            for step in range(storage.depth):
                depth = builder.add(builder.mul(index, INT64(storage.depth)), INT64(step))
                left: dict[int, Any] = {}
                right: dict[int, Any] = {}
                for row, column in self._cells:
                    if column not in right:
                        plane, byte = storage.locate(step, column)
                        right[column] = storage.widen(builder, builder.gep(starts[plane], [INT64(byte)]), lanes, step)
                    if row not in left:
                        place = self._element(operands.a, operands.a_stride, row, depth)
                        left[row] = broadcast(
                            builder, emit_load(builder, place, INT32 if storage.integer else FLOAT), lanes
                        )
                    self._multiply_add(left[row], right[column], sums[row, column])
                # Without this fence LLVM keeps a line's words for their second use, and spills sums to make room.
                builder.fence("seq_cst", "singlethread")

    def _multiply_add(self, left: Any, right: Any, total: Any) -> None:
        builder, lanes = self._builder, self._registers.lanes
        if not self._storage.integer:
            builder.store(emit_fma(builder, left, right, builder.load(total)), total)
            return
        pairs = builder.bitcast(left, ir.VectorType(INT16, 2 * lanes))
        if self._registers.pair_product:
            product = call(builder, self._registers.pair_product, left.type, pairs, right)
        else:
            wide = builder.mul(*(builder.sext(each, ir.VectorType(INT32, 2 * lanes)) for each in (pairs, right)))
            even, odd = (ir.VectorType(INT32, lanes)(list(range(start, 2 * lanes, 2))) for start in (0, 1))
            product = builder.add(builder.shuffle_vector(wide, wide, even), builder.shuffle_vector(wide, wide, odd))
        # An empty instruction pins the sum to a register. LLVM would reorder integer additions, and then spill.
        pin = ir.FunctionType(left.type, [left.type]), "", f"={self._registers.constraint},0"
        builder.store(builder.asm(*pin, [builder.add(builder.load(total), product)], side_effect=True), total)

    def _zeros(self, kind: Any) -> dict[Cell, Any]:
        return {cell: cgutils.alloca_once_value(self._builder, kind(None)) for cell in self._cells}

    def _element(self, base: Any, stride: Any, row: int, column: Any) -> Any:
        return self._builder.gep(self._builder.gep(base, [self._builder.mul(stride, INT64(row))]), [column])


def emit_tiles(builder: Any, storage: Storage, registers: Registers, rows: Any, operands: Operands) -> None:
    """Branch to the tile for this row count. One too tall for the registers takes the strip in two halves."""
    for count in range(1, registers.most_rows + 1):
        width = STRIP if count * STRIP <= registers.accumulators * registers.lanes else HALF
        with builder.if_then(builder.icmp_signed("==", rows, INT64(count))):
            for start in range(0, STRIP, width):
                Tile(builder, storage, registers, count, range(start, start + width, registers.lanes)).emit(operands)


def strip_product(storage: Storage) -> Callable[..., None]:
    word, most_rows = types.int64, HOST.most_rows
    parameters = Operands(None, word, None, word, word, word, word, None, word, None, word, types.boolean)
    tile = instruction(types.void, word, *parameters)(
        lambda builder, rows, *values: emit_tiles(builder, storage, HOST, rows, Operands(*values))
    )

    def multiply(
        rows: int, a: Floats, a_stride: int, b: Any, plane_bytes: int, line_bytes: int, lines: int, ahead: int,
        scales: Any, group_lines: int, c: Floats, c_stride: int, accumulate: bool,
    ) -> None:  # fmt: skip
        """Any number of rows, in tiles of about equal height. `Operands` describes the rest."""
        row = 0
        for tiles_left in range((rows + most_rows - 1) // most_rows, 0, -1):
            count = (rows - row + tiles_left - 1) // tiles_left
            tile(
                count, a + row * a_stride, a_stride, b, plane_bytes, line_bytes, lines, ahead, scales, group_lines,
                c + row * c_stride, c_stride, accumulate,
            )  # fmt: skip
            row += count

    return subroutine(named_for(storage.name, multiply))
