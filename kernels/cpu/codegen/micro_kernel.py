"""The one inner loop of every matrix product: a few rows times a strip of 32 columns, summed in registers.

It is generated as LLVM IR, for a layout and an instruction set. Each output is one chain of multiply-adds in input
order. The tile's shape only decides which chains advance together, so a row gets the same bits at any row count.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from chairlift.kernels.cpu.codegen.compiler import Floats, Words, named_for, subroutine
from chairlift.kernels.cpu.codegen.instructions import FLOAT32_DOT, InstructionSet, Term
from chairlift.kernels.cpu.codegen.loops import Cursor, count_down, pin
from chairlift.kernels.cpu.codegen.vectors import (
    FLOAT,
    INT8,
    INT16,
    INT32,
    INT64,
    as_bytes,
    broadcast,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_store,
    emit_unpack_bfloat16,
    instruction,
)
from chairlift.kernels.cpu.layouts import (
    CACHE_LINE,
    FIELD_BYTES,
    HALF,
    INPUT_ALIGNMENT,
    STREAMS,
    STRIP,
    Layout,
    emit_decode,
)
from chairlift.kernels.formats import BFLOAT16, WeightFormat

Cell = tuple[int, int]  # A row, and the first column of a register.


@dataclass(frozen=True)
class Product:
    """out = x @ weights, or out += x @ weights: all that is known of it when it is compiled."""

    instructions: InstructionSet
    layout: Layout
    x_row_bytes: int
    out_stride: int
    accumulates: bool = True

    @property
    def name(self) -> str:
        return f"{self.instructions.name}_{self.layout.name}_{self.x_row_bytes}_{self.out_stride}"


class Operands(NamedTuple):
    x: Any
    weights: Any
    plane_bytes: Any
    lines: Any
    scales: Any  # [groups, 32], for a format that has them.
    out: Any
    prefetch: Any  # Memory from here on is fetched meanwhile, in each plane or stream,
    prefetch_step: Any  # and this many bytes of it for each line.
    streams: Any  # For a layout without planes: the streams' offsets from `prefetch`. They take turns.


OPERAND_TYPES = Operands(None, None, types.int64, types.int64, None, None, None, types.int64, None)


class Prefetcher:
    """Fetches what a later tile will read, a little in each turn of the inner loop."""

    def __init__(self, builder: Any, layout: Layout, operands: Operands, columns: range) -> None:
        self._builder = builder
        self._layout = layout
        self._operands = operands
        self._cursor = Cursor(builder, operands.prefetch)
        # The two halves of a strip share the work, and each keeps all streams going.
        self._halves = STRIP // (columns.stop - columns.start)
        if columns.start:
            self._cursor.advance(builder.udiv(builder.mul(operands.lines, operands.prefetch_step), INT64(2)))

    def emit_turn(self, lines_left: Any) -> None:
        builder, operands, lines = self._builder, self._operands, self._layout.lines_at_once
        if self._layout.planes == 1:
            stream = builder.and_(lines_left, INT64(STREAMS - 1))
            offsets = [builder.load(builder.gep(builder.bitcast(operands.streams, INT64.as_pointer()), [stream]))]
        else:
            offsets = [builder.mul(operands.plane_bytes, INT64(plane)) for plane in range(self._layout.planes)]
        rounds = max(1, lines // self._halves)
        step = builder.udiv(builder.mul(operands.prefetch_step, INT64(lines)), INT64(self._halves * rounds))
        for _ in range(rounds):
            for offset in offsets:
                emit_prefetch(builder, self._cursor.at(0, offset))
            self._cursor.advance(step)


class Tile:
    """Emits the code for one count of rows and one range of columns."""

    def __init__(self, builder: Any, product: Product, operands: Operands, rows: int, columns: range) -> None:
        self._builder = builder
        self._product = product
        self._layout = product.layout
        self._operands = operands
        self._columns = columns
        self._lanes = product.instructions.lanes
        self._floats = ir.VectorType(FLOAT, self._lanes)
        self._words = ir.VectorType(INT32, self._lanes)
        self._sum_type = self._words if self._layout.arithmetic.integer else self._floats
        # The shorter side's operands stay in registers, while each of the longer side's serves one batch of cells.
        if rows >= len(columns):
            self._batches = [[(row, column) for column in columns] for row in range(rows)]
        else:
            self._batches = [[(row, column) for row in range(rows)] for column in columns]
        self._cells = [cell for cells in self._batches for cell in cells]
        self._sums = {cell: cgutils.alloca_once(builder, self._sum_type) for cell in self._cells}
        self._planes = [builder.mul(operands.plane_bytes, INT64(plane)) for plane in range(self._layout.planes)]
        self._x = Cursor(builder, operands.x)
        self._weights = Cursor(builder, operands.weights)
        self._prefetch = Prefetcher(builder, self._layout, operands, columns)

    def emit(self) -> None:
        if self._layout.format.group:
            self._emit_groups()
            return
        builder = self._builder
        for cell, total in self._sums.items():
            builder.store(self._load_out(cell) if self._product.accumulates else self._floats(None), total)
        self._add_lines(self._operands.lines)
        for cell, total in self._sums.items():
            emit_store(builder, self._out(cell), builder.load(total))

    def _emit_groups(self) -> None:
        """Each group is summed by itself, then scaled and added to the output."""
        builder, layout = self._builder, self._layout
        scales, fields = Cursor(builder, self._operands.scales), Cursor(builder, self._x.at(layout.fields_at))
        group_lines = INT64(layout.format.group // layout.line_inputs)
        with count_down(builder, self._operands.lines, group_lines) as left:
            self._start_group(fields)
            if layout.format.group > INPUT_ALIGNMENT:  # Only then can the last group be short.
                self._add_lines(builder.select(builder.icmp_signed("<", left, group_lines), left, group_lines))
            else:
                self._add_lines(group_lines)
            self._finish_group(scales, fields)
            scales.advance(INT64(STRIP * layout.format.scale_dtype.itemsize))
            fields.advance(INT64(FIELD_BYTES))

    def _start_group(self, fields: Cursor) -> None:
        for (row, _), total in self._sums.items():
            start = self._sum_type(None)
            if self._layout.dot.weight_offset:
                start = self._broadcast(fields.at(row * self._product.x_row_bytes + 4), INT32)
            self._builder.store(self._pin(start), total)

    def _finish_group(self, scales: Cursor, fields: Cursor) -> None:
        builder = self._builder
        scale_format = WeightFormat.of(self._layout.format.scale_dtype)
        weight_scale = functools.cache(
            lambda column: emit_decode(builder, scale_format, scales.at(column * scale_format.bits // 8), self._lanes)
        )
        x_scale = functools.cache(lambda row: self._broadcast(fields.at(row * self._product.x_row_bytes), FLOAT))
        for row, column in self._cells:
            total, scale = builder.load(self._sums[row, column]), weight_scale(column)
            if self._layout.arithmetic.integer:
                total = builder.fmul(builder.sitofp(total, self._floats), scale)
                scale = x_scale(row)
            total = emit_fma(builder, total, scale, self._load_out((row, column)))
            emit_store(builder, self._out((row, column)), self._pin(total))

    def _add_lines(self, count: Any) -> None:
        layout = self._layout
        unroll = layout.lines_at_once
        with count_down(self._builder, count, INT64(unroll)) as left:
            self._prefetch.emit_turn(left)
            for line in range(unroll):
                for index in range(0, layout.line_inputs, layout.arithmetic.depth):
                    self._multiply(line, index)
            self._weights.advance(INT64(unroll * CACHE_LINE))
            self._x.advance(INT64(unroll * layout.line_inputs * layout.arithmetic.bits // 8))

    def _multiply(self, line: int, index: int) -> None:
        """One instruction for each sum."""
        builder = self._builder
        weights = functools.cache(lambda column: self._pin(self._load_weights(line, index, column)))
        activations = functools.cache(lambda row: self._load_activations(row, line * self._layout.line_inputs + index))
        for cells in self._batches:
            terms = [
                Term(builder.load(self._sums[row, column]), weights(column), activations(row)) for row, column in cells
            ]
            for cell, result in zip(cells, self._layout.dot.emit(builder, terms), strict=True):
                builder.store(self._pin(result), self._sums[cell])

    def _load_weights(self, line: int, index: int, column: int) -> Any:
        builder, layout = self._builder, self._layout
        plane, byte = layout.locate(index, column)
        address = self._weights.at(line * CACHE_LINE + byte, self._planes[plane])
        if layout.format.bits == layout.arithmetic.bits:
            return emit_load(builder, address, self._words)
        if layout.arithmetic != FLOAT32_DOT:
            narrow = emit_load(builder, address, ir.VectorType(INT8, 2 * self._lanes))
            wide = builder.sext(narrow, ir.VectorType(INT16, 2 * self._lanes))
        elif layout.format == BFLOAT16:
            wide = emit_unpack_bfloat16(builder, emit_load(builder, address, self._words), index % 2)
        else:
            wide = emit_decode(builder, layout.format, address, self._lanes)
        return builder.bitcast(wide, self._words)

    def _load_activations(self, row: int, index: int) -> Any:
        builder, lane_type = self._builder, self._sum_type.element
        address = self._x.at(row * self._product.x_row_bytes + index * self._layout.arithmetic.bits // 8)
        if not self._product.instructions.by_element:
            return self._broadcast(address, lane_type)
        lanes = builder.insert_element(self._sum_type(ir.Undefined), emit_load(builder, address, lane_type), INT32(0))
        lanes = self._pin(lanes)
        return builder.shuffle_vector(lanes, lanes, self._words([0] * self._lanes))

    def _out(self, cell: Cell) -> Any:
        row, column = cell
        return self._builder.gep(self._operands.out, [INT64(row * self._product.out_stride + column)])

    def _load_out(self, cell: Cell) -> Any:
        return emit_load(self._builder, self._out(cell), self._floats)

    def _broadcast(self, address: Any, kind: Any) -> Any:
        return broadcast(self._builder, emit_load(self._builder, address, kind), self._lanes)

    def _pin(self, vector: Any) -> Any:
        constraint = self._product.instructions.constraint
        return pin(self._builder, vector, constraint) if constraint else vector


def tile_width(product: Product, rows: int) -> int:
    """A tile that is too tall for the registers takes the strip in two halves."""
    instructions = product.instructions
    across = STRIP // instructions.lanes
    held = min(rows, across)
    passing = 1 if product.layout.dot.accumulates else max(2, held)
    masks = 1 if product.layout.format.name == "float8" else 0
    return STRIP if rows * across + held + passing + masks <= instructions.registers else HALF


def emit_tiles(builder: Any, product: Product, rows: Any, operands: Operands) -> None:
    """Branch to the tile for this row count."""
    done = builder.append_basic_block("done")
    switch = builder.switch(rows, done)
    for count in range(1, product.instructions.tile_rows + 1):
        switch.add_case(INT64(count), block := builder.append_basic_block(f"rows_{count}"))
        builder.position_at_end(block)
        width = tile_width(product, count)
        for start in range(0, STRIP, width):
            Tile(builder, product, operands, count, range(start, start + width, product.instructions.lanes)).emit()
        builder.branch(done)
    builder.position_at_end(done)


def strip_product(product: Product) -> Callable[..., None]:
    tile_rows, x_row_bytes, out_stride = product.instructions.tile_rows, product.x_row_bytes, product.out_stride
    line_step = CACHE_LINE // STREAMS if product.layout.planes == 1 else CACHE_LINE
    tile = instruction(types.void, types.int64, *OPERAND_TYPES)(
        lambda builder, rows, *values: emit_tiles(builder, product, rows, Operands(*values))
    )

    def multiply(
        rows: int, x: Any, weights: Any, plane_bytes: int, lines: int, scales: Any, out: Floats,
        upcoming: Any, streams: Words,
    ) -> None:  # fmt: skip
        """Any number of rows, in tiles of about equal height.

        Between them the tiles fetch as many lines from `upcoming` on, so memory stays busy while they all compute.
        """
        tiles = (rows + tile_rows - 1) // tile_rows
        height = rows // tiles
        taller = rows - height * tiles
        step = (line_step + tiles - 1) // tiles
        row = 0
        for index in range(tiles):
            count = height + 1 if index < taller else height
            prefetch = as_bytes(upcoming) + index * lines * step
            own_x, own_out = as_bytes(x) + row * x_row_bytes, out + row * out_stride
            tile(count, own_x, weights, plane_bytes, lines, scales, own_out, prefetch, step, streams)
            row += count

    return subroutine(named_for(product.name, multiply))
