"""The inner loop of every matrix product: a few rows times one panel of 32 columns, summed in registers.

The code is generated as LLVM IR, for a layout and an instruction set. Each output is one chain of multiply-adds in
input order, whatever the tile's shape, so a row's result is identical at any row count. `layouts.py` has more on these:

tile        The outputs that are summed at once.
plane       One of the few regions of a packed matrix, which are read side by side as separate streams.
K step      The few inputs that one cache line of each plane covers.
sum group   The inputs that are summed before scaling. Its record holds the weights' coefficients: scale and minimum.
section     A super-block of groups, as in GGUF's K-quants. Its header holds the coefficients that its groups share.
metadata    The scales and totals of the activations. A total is the sum of one group's activations.
code        A stored weight of fewer than 8 bits.
centre      A zero point of the weights, which is subtracted by starting the sums from -centre * total.
quad        The minimums of four groups, one in each byte of a word.
pin         To force a value into a register, so that LLVM cannot rearrange the code around it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from chairlift.kernels.cpu.codegen.decoded_weights import DecodedWeights
from chairlift.kernels.cpu.codegen.gemm import Gemm, MicroKernelOperands
from chairlift.kernels.cpu.codegen.instructions import Term, unpack_integer
from chairlift.kernels.cpu.codegen.intrinsics import (
    FLOAT,
    INT32,
    INT64,
    broadcast,
    emit_load,
    emit_store,
)
from chairlift.kernels.cpu.codegen.loops import Constants, Cursor, at_most, count_down, pin
from chairlift.kernels.cpu.codegen.prefetch import Prefetcher
from chairlift.kernels.cpu.codegen.vectors import emit_fma
from chairlift.kernels.cpu.codes import emit_code_operand
from chairlift.kernels.cpu.dequantize import GroupScaler, SectionScaler, emit_weight_operand
from chairlift.kernels.cpu.layouts import (
    CACHE_LINE,
    K_ALIGNMENT,
    TOTALS_EMPTY_SUM,
    TOTALS_HIGH_BYTES,
    TOTALS_LOW_BYTES,
    TOTALS_SUM_START,
)
from chairlift.kernels.cpu.minimums import QUAD_GROUPS, SECTION_GROUPS


class TileCell(NamedTuple):
    """The outputs of a tile that one register sums."""

    row: int
    column: int  # The first of the register's columns.


Addresses = dict[TileCell, Any]
"""For each cell of a tile, the address of a vector of floats. LLVM keeps a local variable's vector in a register."""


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
        # A sweep is one row of a tall tile, whose weights stay in registers for all sweeps, or one column of a wide
        # tile, whose activations do.
        if rows >= len(columns):
            self._sweeps = [[TileCell(row, column) for column in columns] for row in range(rows)]
        else:
            self._sweeps = [[TileCell(row, column) for row in range(rows)] for column in columns]
        self._sums = {cell: cgutils.alloca_once(builder, self._sum_type) for sweep in self._sweeps for cell in sweep}
        self._plane_offsets = [builder.mul(operands.plane_bytes, INT64(plane)) for plane in range(self._layout.planes)]
        self._holds_outputs = gemm.holds_outputs(rows)  # Whether the outputs stay in registers between groups.
        self._outputs = {cell: self._out(cell) for cell in self._sums}  # Where each cell's output is being added up.
        self._constants = Constants(builder, on_stack=2 * len(self._sums) > gemm.instructions.registers)
        # Whether a group's first product overwrites the sums, which saves adding it to zero. That needs the whole group
        # unrolled, as it is for 16-bit sums, whose groups must be short so as not to overflow.
        self._starts_from_zero = self._layout.arithmetic.sum_bits == 16 and not self._layout.centre
        self._x = Cursor(builder, operands.x)
        self._weights = Cursor(builder, operands.weights)
        self._prefetcher = Prefetcher(builder, gemm, operands, columns)
        # A buffer in which the first tile of rows shares its decoded weights and scales with the later tiles. Every
        # loop that shares a vector must advance it.
        self._decoded = DecodedWeights(builder, gemm.decoding, operands.decoded)

    def emit(self) -> None:
        if self._holds_outputs:
            in_memory = self._outputs
            self._outputs = {cell: cgutils.alloca_once(self._builder, self._floats) for cell in in_memory}
            self._copy_tile(in_memory, self._outputs)
            self._emit_with_groups()
            self._copy_tile(self._outputs, in_memory)
        elif self._layout.format.group:
            self._emit_with_groups()
        else:
            self._emit_without_groups()

    def _copy_tile(self, source: Addresses, target: Addresses) -> None:
        for cell, address in source.items():
            emit_store(self._builder, target[cell], self._pin(emit_load(self._builder, address, self._floats)))

    def _emit_without_groups(self) -> None:
        builder = self._builder
        for cell, total in self._sums.items():
            builder.store(emit_load(builder, self._out(cell), self._floats), total)
        self._add_steps(self._operands.k_steps)
        for cell, total in self._sums.items():
            emit_store(builder, self._out(cell), builder.load(total))

    def _emit_with_groups(self) -> None:
        builder = self._builder
        layout = self._layout
        records = Cursor(builder, self._operands.scales)
        metadata = Cursor(builder, self._x.at(0))
        make_scaler = functools.partial(
            GroupScaler, builder, self._gemm, self._constants, self._decoded, metadata, records
        )
        if not layout.header.size:
            self._add_groups(self._operands.k_steps, make_scaler(header=None), self._outputs)
            return
        section_steps = INT64(layout.section // layout.step_inputs)
        with count_down(builder, self._operands.k_steps, section_steps) as steps_left:
            header = records.at(0)
            section = SectionScaler(builder, self._gemm, self._constants, self._decoded, metadata.at(0), header)
            self._prefetcher.emit_coefficients(header, layout.header.size)
            records.advance(INT64(layout.header.size))
            # If group scales are applied as integers, the section's own scale is applied once, after all its groups.
            outputs = self._zeros_on_stack() if layout.scales_in_integers else self._outputs
            self._add_groups(at_most(builder, steps_left, section_steps), make_scaler(header), outputs)
            if layout.scales_in_integers:
                self._add_to_outputs(lambda cell: builder.load(outputs[cell]), section.emit_super_scale)
            if layout.multiplies_minimums_by_dot:
                self._add_minimums_by_dot(section)
            elif layout.format.has_six_bit_coefficients:
                self._add_minimums_in_float32(section)
            self._decoded.advance()

    def _add_groups(self, steps: Any, scaler: GroupScaler, outputs: Addresses) -> None:
        """Each sum group is summed by itself, then scaled and added to `outputs`."""
        builder = self._builder
        layout = self._layout
        group_steps = INT64(layout.sum_group // layout.step_inputs)
        # With `sums_in_mantissa`, integers are added to the bits of a large float, which saves converting the sums.
        has_initial_sums = layout.centre or layout.sums_in_mantissa  # If so, the sums do not start at zero.
        with count_down(builder, steps, group_steps) as steps_left:
            self._prefetcher.emit_coefficients(scaler.record, layout.record.size)
            if has_initial_sums:
                self._start_sums(scaler.emit_initial_sum)
            else:
                for total in self._sums.values():
                    zeros = self._sum_type(None)
                    builder.store(zeros if self._starts_from_zero else self._pin(zeros), total)
            may_be_short = layout.sum_group > K_ALIGNMENT
            self._add_steps(at_most(builder, steps_left, group_steps) if may_be_short else group_steps)
            self._finish_group(scaler, outputs)
            scaler.advance()
            self._decoded.advance()

    def _start_sums(self, start_of_row: Callable[[int], Any]) -> None:
        """Each row's start is loaded once, and copied to the row's other registers."""
        start = functools.cache(lambda row: self._pin(self._builder.bitcast(start_of_row(row), self._ints)))
        for cell, total in self._sums.items():
            self._builder.store(start(cell.row), total)

    def _finish_group(self, scaler: GroupScaler, outputs: Addresses) -> None:
        """Add the scaled sums to `outputs`. Groups' offsets (minimums) take a second pass, to save registers."""
        builder = self._builder
        has_minimums = self._layout.has_minimums_in_groups
        awaiting_minimum = {}
        if has_minimums:  # The results will stay in registers, so compute the scales first, while registers are free.
            for cell in self._sweeps[0]:
                scaler.emit_scale(cell.column)
        for cell, total in self._sums.items():
            result = self._pin(scaler.emit_add_scaled(builder.load(total), *cell, out=outputs[cell]))
            if has_minimums:
                awaiting_minimum[cell] = result
            else:
                emit_store(builder, outputs[cell], result)
        for cell, result in awaiting_minimum.items():
            emit_store(builder, outputs[cell], self._pin(scaler.emit_add_minimum(result, *cell)))

    def _zeros_on_stack(self) -> Addresses:
        builder = self._builder
        first = cgutils.alloca_once(builder, self._floats, size=len(self._sums))
        pin(builder, first, "r")  # LLVM must now leave the vectors in memory.
        addresses = {cell: builder.gep(first, [INT64(index)]) for index, cell in enumerate(self._sums)}
        zeros = self._pin(self._floats(None))  # Without the pin, the stores would become a call of `memset`.
        for address in addresses.values():
            builder.store(zeros, address)
        return addresses

    def _add_to_outputs(self, value_of: Callable[[TileCell], Any], factor_of_column: Callable[[int], Any]) -> None:
        builder = self._builder
        factor = functools.cache(factor_of_column)
        for cell, address in self._outputs.items():
            result = emit_fma(builder, value_of(cell), factor(cell.column), emit_load(builder, address, self._floats))
            emit_store(builder, address, self._pin(result))

    def _add_minimums_by_dot(self, section: SectionScaler) -> None:
        """The totals have 16 bits. So multiply by their high bytes, shift the sums, and go on with their low bytes."""
        builder = self._builder

        def add_products(minimums: Callable[[int], Any], word: int) -> None:
            self._add_products(minimums, lambda row: self._broadcast_word(section.total_address(row, word)))

        # These sums are made in a mantissa too. `TOTALS_EMPTY_SUM` is the float that stands for zero, and
        # `TOTALS_SUM_START` is its bits before the shift.
        self._start_sums(lambda row: section.emit_total(row, TOTALS_SUM_START))
        first_quads = functools.partial(section.emit_minimum_quads, quad=0)
        second_quads = functools.cache(functools.partial(section.emit_minimum_quads, quad=1))  # Slower to unpack.
        add_products(first_quads, TOTALS_HIGH_BYTES)
        add_products(second_quads, TOTALS_HIGH_BYTES + 1)
        for total in self._sums.values():
            builder.store(self._pin(builder.shl(builder.load(total), self._ints(8))), total)
        add_products(second_quads, TOTALS_LOW_BYTES + 1)
        add_products(first_quads, TOTALS_LOW_BYTES)

        def sum_as_float(cell: TileCell) -> Any:
            in_mantissa = builder.bitcast(builder.load(self._sums[cell]), self._floats)
            return builder.fsub(in_mantissa, section.emit_total(cell.row, TOTALS_EMPTY_SUM))

        self._add_to_outputs(sum_as_float, section.emit_super_minimum)

    def _add_minimums_in_float32(self, section: SectionScaler) -> None:
        """One register of columns is taken at a time, so that its minimums and its outputs fit in the registers."""
        builder = self._builder
        for column in sorted({cell.column for cell in self._outputs}):
            cells = [cell for cell in self._outputs if cell.column == column]
            results = {cell: emit_load(builder, self._outputs[cell], self._floats) for cell in cells}
            super_minimum = section.emit_super_minimum(column)
            for quad in range(SECTION_GROUPS // QUAD_GROUPS):
                quads = section.emit_minimum_quads(column, quad)
                for byte in range(QUAD_GROUPS):
                    integers = unpack_integer(builder, quads, 8, byte, signed=False)
                    minimum = self._pin(builder.fmul(builder.sitofp(integers, self._floats), super_minimum))
                    for cell in cells:
                        total = section.emit_total(cell.row, quad * QUAD_GROUPS + byte)
                        results[cell] = self._pin(emit_fma(builder, minimum, total, results[cell]))
            for cell, result in results.items():
                emit_store(builder, self._outputs[cell], result)

    def _add_steps(self, count: Any) -> None:
        """The inner loop: add the products of the next `count` K steps to the sums."""
        layout = self._layout
        unrolled = layout.unrolled_steps
        with count_down(self._builder, count, INT64(unrolled)):
            self._prefetcher.emit_iteration()
            for step in range(unrolled):
                for index in range(0, layout.step_inputs, layout.arithmetic.depth):
                    self._multiply(step, index)
            self._decoded.advance()
            self._weights.advance(INT64(unrolled * CACHE_LINE))
            self._x.advance(INT64(unrolled * layout.step_inputs * layout.arithmetic.bits // 8))

    def _multiply(self, step: int, index: int) -> None:
        """Add the products of the inputs that one instruction takes, from input `index` of a K step on."""
        x_offset = (step * self._layout.step_inputs + index) * self._layout.arithmetic.bits // 8
        self._add_products(
            read_weights=lambda column: self._decoded.share(self._read_weights(step, index, column)),
            read_activations=lambda row: self._broadcast_word(self._x.at(row * self._gemm.x_row_bytes + x_offset)),
            is_first=self._starts_from_zero and step == index == 0,
        )

    def _add_products(
        self, read_weights: Callable[[int], Any], read_activations: Callable[[int], Any], is_first: bool = False
    ) -> None:
        """Emit one instruction for each sum. Each operand is read once. If `is_first`, the sums are overwritten."""
        builder = self._builder
        weights = functools.cache(lambda column: self._pin(read_weights(column)))
        activations = functools.cache(read_activations)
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

    def _broadcast_word(self, address: Any) -> Any:
        """Load 32 bits of one row's activations into every lane."""
        builder = self._builder
        lane_type = self._sum_type.element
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
