"""The inner loop of every matrix product: a few rows times one panel, summed in registers. `layouts` has the terms.

The outputs that are summed at once are a tile. The code is generated as LLVM IR, for a layout and an instruction set.
Each output is one chain of multiply-adds in input order. The tile's shape only decides which chains advance together,
so a row gets the same bits at any row count.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from chairlift.kernels.cpu.codegen.compiler import named_for, subroutine
from chairlift.kernels.cpu.codegen.gemm import Gemm, Operands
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
from chairlift.kernels.cpu.codegen.loops import Cursor, count_down, pin
from chairlift.kernels.cpu.codegen.prefetch import Prefetcher
from chairlift.kernels.cpu.codegen.signature import Floats, Words
from chairlift.kernels.cpu.codegen.vectors import emit_fma
from chairlift.kernels.cpu.dequantize import GroupScales, emit_weight_operand
from chairlift.kernels.cpu.layouts import CACHE_LINE, K_ALIGNMENT, KV_STREAMS, METADATA_BYTES, METADATA_START_AT, PANEL

OPERAND_TYPES = Operands(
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


class Cell(NamedTuple):
    """The outputs of a tile that one register sums."""

    row: int
    column: int  # The first.


class MicroKernel:
    """Emits the code for one shape of tile."""

    def __init__(self, builder: Any, gemm: Gemm, operands: Operands, rows: int, columns: range) -> None:
        """`columns` has the first column of each register."""
        self._builder = builder
        self._gemm = gemm
        self._layout = gemm.layout
        self._operands = operands
        self._lanes = gemm.instructions.lanes
        self._floats = ir.VectorType(FLOAT, self._lanes)
        self._ints = ir.VectorType(INT32, self._lanes)
        self._sum_type = self._ints if self._layout.arithmetic.integer else self._floats
        # The shorter side's operands stay in registers, while each of the longer side's serves one sweep of cells.
        if rows >= len(columns):
            self._sweeps = [[Cell(row, column) for column in columns] for row in range(rows)]
        else:
            self._sweeps = [[Cell(row, column) for row in range(rows)] for column in columns]
        self._sums = {cell: cgutils.alloca_once(builder, self._sum_type) for sweep in self._sweeps for cell in sweep}
        self._plane_offsets = [builder.mul(operands.plane_bytes, INT64(plane)) for plane in range(self._layout.planes)]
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
            builder.store(self._read_out(cell) if self._gemm.accumulates else self._floats(None), total)
        self._add_steps(self._operands.k_steps)
        for cell, total in self._sums.items():
            emit_store(builder, self._out(cell), builder.load(total))

    def _emit_with_groups(self) -> None:
        """Each quantization group is summed by itself, then scaled and added to the output."""
        builder = self._builder
        layout = self._layout
        scales = Cursor(builder, self._operands.scales)
        metadata = Cursor(builder, self._x.at(layout.metadata_at))
        group_steps = INT64(layout.format.group // layout.step_inputs)
        with count_down(builder, self._operands.k_steps, group_steps) as left:
            self._start_group(metadata)
            if layout.format.group > K_ALIGNMENT:  # Only then can the last group be short.
                self._add_steps(builder.select(builder.icmp_signed("<", left, group_steps), left, group_steps))
            else:
                self._add_steps(group_steps)
            self._finish_group(scales, metadata)
            scales.advance(INT64(layout.group_scale_bytes))
            metadata.advance(INT64(METADATA_BYTES))

    def _start_group(self, metadata: Cursor) -> None:
        for cell, total in self._sums.items():
            start = self._sum_type(None)
            if self._layout.dot.weight_offset:
                start = self._broadcast(metadata.at(cell.row * self._gemm.x_row_bytes + METADATA_START_AT), INT32)
            self._builder.store(self._pin(start), total)

    def _finish_group(self, scales: Cursor, metadata: Cursor) -> None:
        builder = self._builder
        group_scales = GroupScales(
            builder,
            self._layout,
            self._lanes,
            weight_scales=scales,
            x_metadata=metadata,
            x_row_bytes=self._gemm.x_row_bytes,
        )
        for cell, total in self._sums.items():
            sums, scale = group_scales.emit_factors(builder.load(total), cell.row, cell.column)
            result = emit_fma(builder, sums, scale, self._read_out(cell))
            emit_store(builder, self._out(cell), self._pin(result))

    def _add_steps(self, count: Any) -> None:
        """The inner loop: add the products of the next `count` K steps to the sums."""
        layout = self._layout
        unrolled = layout.unrolled_steps
        with count_down(self._builder, count, INT64(unrolled)) as left:
            self._prefetcher.emit_iteration(left)
            for step in range(unrolled):
                for index in range(0, layout.step_inputs, layout.arithmetic.depth):
                    self._multiply(step, index)
            self._weights.advance(INT64(unrolled * CACHE_LINE))
            self._x.advance(INT64(unrolled * layout.step_inputs * layout.arithmetic.bits // 8))

    def _multiply(self, step: int, index: int) -> None:
        """One instruction for each sum, on the inputs from `index` of a K step. Each operand is read once."""
        builder = self._builder
        weights = functools.cache(lambda column: self._pin(self._read_weights(step, index, column)))
        activations = functools.cache(lambda row: self._read_activations(row, step * self._layout.step_inputs + index))
        for sweep in self._sweeps:
            terms = [
                Term(builder.load(self._sums[cell]), weights(cell.column), activations(cell.row)) for cell in sweep
            ]
            for cell, result in zip(sweep, self._layout.dot.emit(builder, terms), strict=True):
                builder.store(self._pin(result), self._sums[cell])

    def _read_weights(self, step: int, index: int, column: int) -> Any:
        plane, byte = self._layout.locate(index, column)
        address = self._weights.at(step * CACHE_LINE + byte, self._plane_offsets[plane])
        return emit_weight_operand(self._builder, self._layout, address, index, self._lanes)

    def _read_activations(self, row: int, index: int) -> Any:
        """The same 32 bits of one row, in every lane."""
        builder = self._builder
        lane_type = self._sum_type.element
        address = self._x.at(row * self._gemm.x_row_bytes + index * self._layout.arithmetic.bits // 8)
        if not self._gemm.instructions.by_element:
            return self._broadcast(address, lane_type)
        # With a pin between the load and the shuffle, LLVM folds the shuffle into the instruction that uses it.
        value = emit_load(builder, address, lane_type)
        register = self._pin(builder.insert_element(self._sum_type(ir.Undefined), value, INT32(0)))
        return builder.shuffle_vector(register, register, self._ints([0] * self._lanes))

    def _out(self, cell: Cell) -> Any:
        return self._builder.gep(self._operands.out, [INT64(cell.row * self._gemm.out_stride + cell.column)])

    def _read_out(self, cell: Cell) -> Any:
        return emit_load(self._builder, self._out(cell), self._floats)

    def _broadcast(self, address: Any, kind: Any) -> Any:
        return broadcast(self._builder, emit_load(self._builder, address, kind), self._lanes)

    def _pin(self, vector: Any) -> Any:
        constraint = self._gemm.instructions.constraint
        return pin(self._builder, vector, constraint) if constraint else vector


def emit_micro_kernels(builder: Any, gemm: Gemm, rows: Any, operands: Operands) -> None:
    """A micro-kernel for each row count that a tile can have, and a branch to the one for `rows`."""
    done = builder.append_basic_block("done")
    switch = builder.switch(rows, done)
    for count in range(1, gemm.instructions.tile_rows + 1):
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
    tile_rows = gemm.instructions.tile_rows
    x_row_bytes = gemm.x_row_bytes
    out_stride = gemm.out_stride
    step_bytes = CACHE_LINE // KV_STREAMS if gemm.layout.planes == 1 else CACHE_LINE  # In each stream or plane.

    @instruction(types.void, types.int64, *OPERAND_TYPES)
    def multiply_tile(builder: Any, rows: Any, *operands: Any) -> None:
        emit_micro_kernels(builder, gemm, rows, Operands(*operands))

    def multiply_panel(
        rows: int,
        x: Any,
        weights: Any,
        k_steps: int,
        out: Floats,
        upcoming: Any,
        plane_bytes: int = 0,
        scales: Any = None,
        streams: Words = None,
    ) -> None:
        """Any number of rows, in tiles of about equal height. `Operands` says which layouts take the last three.

        Between them the tiles prefetch `k_steps` more from `upcoming` on, so memory stays busy while they all compute.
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
