"""The inner loop of every matrix product: a few rows times one panel of 32 columns, summed in registers.

A tile is the outputs that are summed at once. A K step is the few inputs that one cache line of each plane covers, and
the planes are the parts of a weight that are read side by side. A sum group is the inputs summed before scaling.
`layouts.py` has the details. The code is generated as LLVM IR, for a layout and an instruction set. Each output is one
chain of multiply-adds in input order, whatever the tile's shape, so a row's result is identical at any row count.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from chairlift.kernels.cpu.codegen.compiler import named_for, subroutine
from chairlift.kernels.cpu.codegen.gemm import Gemm, MicroKernelOperands
from chairlift.kernels.cpu.codegen.instructions import Term
from chairlift.kernels.cpu.codegen.intrinsics import (
    ANY_TYPE,
    FLOAT,
    INT32,
    INT64,
    as_bytes,
    broadcast,
    emit_load,
    emit_store,
    instruction,
)
from chairlift.kernels.cpu.codegen.loops import Constants, Cursor, at_most, count_down, pin
from chairlift.kernels.cpu.codegen.prefetch import Prefetcher
from chairlift.kernels.cpu.codegen.signature import Floats, Longs
from chairlift.kernels.cpu.codes import emit_code_operand
from chairlift.kernels.cpu.dequantize import GroupScaler, emit_weight_operand
from chairlift.kernels.cpu.layouts import CACHE_LINE, K_ALIGNMENT, KV_STREAMS, PANEL

OPERAND_TYPES = MicroKernelOperands(
    x=ANY_TYPE,
    weights=ANY_TYPE,
    plane_bytes=types.int64,
    k_steps=types.int64,
    scales=ANY_TYPE,
    out=ANY_TYPE,
    prefetch=ANY_TYPE,
    prefetch_step=types.int64,
    streams=ANY_TYPE,
)


class TileCell(NamedTuple):
    """The outputs of a tile that one register sums."""

    row: int
    column: int  # The first of the register's columns.


class MicroKernel:
    """Emits the code for one shape of tile."""

    def __init__(self, builder: Any, gemm: Gemm, operands: MicroKernelOperands, rows: int, columns: range) -> None:
        """`columns` has the first column of each register."""
        self._builder = builder
        self._gemm = gemm
        self._layout = gemm.layout
        self._operands = operands
        self._lanes = gemm.instructions.lanes
        self._floats = ir.VectorType(FLOAT, self._lanes)
        self._ints = ir.VectorType(INT32, self._lanes)
        self._sum_type = self._ints if self._layout.arithmetic.integer else self._floats
        # A sweep is one line of cells along the tile's shorter side. All sweeps reuse that side's operand registers.
        if rows >= len(columns):
            self._sweeps = [[TileCell(row, column) for column in columns] for row in range(rows)]
        else:
            self._sweeps = [[TileCell(row, column) for row in range(rows)] for column in columns]
        self._sums = {cell: cgutils.alloca_once(builder, self._sum_type) for sweep in self._sweeps for cell in sweep}
        self._plane_offsets = [builder.mul(operands.plane_bytes, INT64(plane)) for plane in range(self._layout.planes)]
        self._constants = Constants(builder, on_stack=2 * len(self._sums) > gemm.instructions.registers)
        # A group's first product can skip its addition only if the whole group is unrolled, as it is for 16-bit sums.
        self._starts_from_zero = self._layout.arithmetic.sum_bits == 16 and not self._layout.centre
        self._x = Cursor(builder, operands.x)
        self._weights = Cursor(builder, operands.weights)
        self._prefetcher = Prefetcher(builder, self._layout, operands, columns)

    def emit(self) -> None:
        if self._layout.format.group:
            self._emit_with_groups()
        else:
            self._emit_without_groups()

    def _emit_without_groups(self) -> None:
        builder = self._builder
        for cell, total in self._sums.items():
            start = emit_load(builder, self._out(cell), self._floats) if self._gemm.accumulates else self._floats(None)
            builder.store(start, total)
        self._add_steps(self._operands.k_steps)
        for cell, total in self._sums.items():
            emit_store(builder, self._out(cell), builder.load(total))

    def _emit_with_groups(self) -> None:
        builder = self._builder
        layout = self._layout
        records = Cursor(builder, self._operands.scales)
        metadata = Cursor(builder, self._x.at(0))
        make_scaler = functools.partial(GroupScaler, builder, self._gemm, self._constants, metadata, records)
        if not layout.header.size:
            self._add_groups(self._operands.k_steps, make_scaler(header=None))
            return
        section_steps = INT64(layout.section // layout.step_inputs)
        with count_down(builder, self._operands.k_steps, section_steps) as steps_left:
            header = records.at(0)
            self._prefetcher.emit_coefficients(header, layout.header.size)
            records.advance(INT64(layout.header.size))
            self._add_groups(at_most(builder, steps_left, section_steps), make_scaler(header))

    def _add_groups(self, steps: Any, scaler: GroupScaler) -> None:
        """Each sum group is summed by itself, then scaled and added to the output."""
        builder = self._builder
        layout = self._layout
        group_steps = INT64(layout.sum_group // layout.step_inputs)
        has_initial_sums = layout.centre or layout.sums_in_mantissa  # If so, the sums do not start at zero.
        with count_down(builder, steps, group_steps) as steps_left:
            self._prefetcher.emit_coefficients(scaler.record, layout.record.size)
            for cell, total in self._sums.items():
                start = scaler.emit_initial_sum(cell.row) if has_initial_sums else self._sum_type(None)
                builder.store(start if self._starts_from_zero else self._pin(start), total)
            may_be_short = layout.sum_group > K_ALIGNMENT
            self._add_steps(at_most(builder, steps_left, group_steps) if may_be_short else group_steps)
            self._finish_group(scaler)
            scaler.advance()

    def _finish_group(self, scaler: GroupScaler) -> None:
        """Add the scaled sums to the output. Groups' offsets (minimums) take a second pass, to save registers."""
        builder = self._builder
        has_minimums = self._layout.format.offset != "none"
        awaiting_minimum = {}
        if has_minimums:  # The results will stay in registers, so compute the scales first, while registers are free.
            for cell in self._sweeps[0]:
                scaler.emit_scale(cell.column)
        for cell, total in self._sums.items():
            result = self._pin(scaler.emit_add_scaled(builder.load(total), *cell, out=self._out(cell)))
            if has_minimums:
                awaiting_minimum[cell] = result
            else:
                emit_store(builder, self._out(cell), result)
        for cell, result in awaiting_minimum.items():
            emit_store(builder, self._out(cell), self._pin(scaler.emit_add_minimum(result, *cell)))

    def _add_steps(self, count: Any) -> None:
        """The inner loop: add the products of the next `count` K steps to the sums."""
        layout = self._layout
        unrolled = layout.unrolled_steps
        with count_down(self._builder, count, INT64(unrolled)) as steps_left:
            self._prefetcher.emit_iteration(steps_left)
            for step in range(unrolled):
                for index in range(0, layout.step_inputs, layout.arithmetic.depth):
                    self._multiply(step, index)
            self._weights.advance(INT64(unrolled * CACHE_LINE))
            self._x.advance(INT64(unrolled * layout.step_inputs * layout.arithmetic.bits // 8))

    def _multiply(self, step: int, index: int) -> None:
        """Emit one instruction for each sum, on the inputs from `index` of a K step. Each operand is read once."""
        builder = self._builder
        weights = functools.cache(lambda column: self._pin(self._read_weights(step, index, column)))
        activations = functools.cache(lambda row: self._read_activations(row, step * self._layout.step_inputs + index))
        is_first = self._starts_from_zero and step == index == 0
        for sweep in self._sweeps:
            sums = {cell: self._sum_type(None) if is_first else builder.load(self._sums[cell]) for cell in sweep}
            terms = [Term(sums[cell], weights(cell.column), activations(cell.row)) for cell in sweep]
            for cell, result in zip(sweep, self._layout.dot.emit(builder, terms), strict=True):
                builder.store(self._pin(result), self._sums[cell])

    def _read_weights(self, step: int, index: int, column: int) -> Any:
        def address_of(plane: int, byte: int) -> Any:
            return self._weights.at(step * CACHE_LINE + byte, self._plane_offsets[plane])

        if self._layout.format.is_coded:
            return emit_code_operand(self._builder, self._gemm, self._constants, address_of, index, column)
        address = address_of(*self._layout.locate(index, column))
        return emit_weight_operand(self._builder, self._layout, address, index, self._lanes)

    def _read_activations(self, row: int, index: int) -> Any:
        """Load 32 bits of one row's activations, from input `index` on, into every lane."""
        builder = self._builder
        lane_type = self._sum_type.element
        address = self._x.at(row * self._gemm.x_row_bytes + index * self._layout.arithmetic.bits // 8)
        if not self._gemm.instructions.multiplies_by_lane:
            return broadcast(builder, emit_load(builder, address, lane_type), self._lanes)
        # Pinning the loaded value to a register makes LLVM fold the shuffle into the multiplication, not the load.
        value = emit_load(builder, address, lane_type)
        register = self._pin(builder.insert_element(self._sum_type(ir.Undefined), value, INT32(0)))
        return builder.shuffle_vector(register, register, self._ints([0] * self._lanes))

    def _out(self, cell: TileCell) -> Any:
        return self._builder.gep(self._operands.out, [INT64(cell.row * self._gemm.out_stride + cell.column)])

    def _pin(self, vector: Any) -> Any:
        constraint = self._gemm.instructions.constraint
        return pin(self._builder, vector, constraint) if constraint else vector


def emit_micro_kernels(builder: Any, gemm: Gemm, rows: Any, operands: MicroKernelOperands) -> None:
    """Emit a micro-kernel for each row count that a tile can have, and a switch on `rows` that selects one."""
    done = builder.append_basic_block("done")
    switch = builder.switch(rows, done)
    for count in range(1, gemm.tile_rows + 1):
        case = builder.append_basic_block(f"rows_{count}")
        switch.add_case(INT64(count), case)
        builder.position_at_end(case)
        width = gemm.tile_width(count)
        for start in range(0, PANEL, width):
            columns = range(start, start + width, gemm.instructions.lanes)
            MicroKernel(builder, gemm, operands, count, columns).emit()
        builder.branch(done)
    builder.position_at_end(done)


def panel_multiplier(gemm: Gemm) -> Callable[..., None]:
    tile_rows = gemm.tile_rows
    x_row_bytes = gemm.x_row_bytes
    out_stride = gemm.out_stride
    step_bytes = CACHE_LINE // KV_STREAMS if gemm.layout.planes == 1 else CACHE_LINE  # Per stream or plane.

    @instruction(types.void, types.int64, *OPERAND_TYPES)
    def multiply_tile(builder: Any, rows: Any, *operands: Any) -> None:
        emit_micro_kernels(builder, gemm, rows, MicroKernelOperands(*operands))

    def multiply_panel(
        rows: int,
        x: Any,
        weights: Any,
        k_steps: int,
        out: Floats,
        upcoming: Any,
        plane_bytes: int = 0,
        scales: Any = None,
        streams: Longs = None,
    ) -> None:
        """Multiply any number of rows, in tiles of about equal height. See `MicroKernelOperands` for the rest.

        Together the tiles prefetch `k_steps` K steps from `upcoming` on, so that memory stays busy while they compute.
        """
        tiles = (rows + tile_rows - 1) // tile_rows
        height = rows // tiles
        taller_tiles = rows - height * tiles
        prefetch_step = (step_bytes + tiles - 1) // tiles
        row = 0
        for tile in range(tiles):
            count = height + 1 if tile < taller_tiles else height
            prefetch = as_bytes(upcoming) + tile * k_steps * prefetch_step
            tile_x = as_bytes(x) + row * x_row_bytes
            tile_out = out + row * out_stride
            multiply_tile(
                count, tile_x, weights, plane_bytes, k_steps, scales, tile_out, prefetch, prefetch_step, streams
            )
            row += count

    return subroutine(named_for(gemm.name, multiply_panel))
