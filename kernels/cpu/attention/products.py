"""The inner loop of attention's two products: queries times keys, and softmax weights times values.

Both multiply a few rows by 32 columns, and sum the results in registers. For keys the columns are a block's slots, and
for values they are 32 dimensions of the head. A step is one dot-product instruction for each sum. The code is generated
as LLVM IR. Each output is summed in the order of its inputs, so a row's result does not depend on the other rows.
A share is the part of a KV cache block that belongs to one KV head. A slot is one position in a block.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from chairlift.kernels.cpu.codegen.compiler import named_for, subroutine
from chairlift.kernels.cpu.codegen.instructions import Term
from chairlift.kernels.cpu.codegen.intrinsics import (
    ANY_TYPE,
    FLOAT,
    INT8,
    INT16,
    INT32,
    INT64,
    LANES,
    LLVM_FLOAT16,
    broadcast,
    emit_load,
    emit_store,
    instruction,
)
from chairlift.kernels.cpu.codegen.loops import Cursor, at_most, count_down, pin
from chairlift.kernels.cpu.codegen.prefetch import emit_prefetch
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats, Longs
from chairlift.kernels.cpu.kv_cache import KvFormat
from chairlift.kernels.cpu.layouts import CACHE_LINE, HALF_PANEL, PANEL

LARGEST_HEAD = 512
# Rows are an odd number of cache lines apart, so that they fall in different cache sets.
OUT_STRIDE = LARGEST_HEAD + LANES  # In floats.
SPARE_REGISTERS = 3  # For a row's input, and for products that wait to be added.


def x_row_bytes(kv: KvFormat) -> int:
    """The distance between two rows of queries, or of softmax weights."""
    return LARGEST_HEAD * kv.operand.itemsize + CACHE_LINE


class ProductOperands(NamedTuple):
    """The inner loop's run-time arguments, as LLVM values."""

    x: Any  # The rows: queries or softmax weights.
    shares: Any  # int64: the addresses of the head's share in each of the blocks that are summed over.
    offset: Any  # Where the first step lies in each share, in bytes.
    steps: Any  # The steps in all those blocks together.
    block_steps: Any  # The steps in each block. The last block may have fewer.
    out: Any
    upcoming_shares: Any  # With `upcoming_offset`, the memory to prefetch: as much as is read, for each block.
    upcoming_offset: Any


OPERAND_TYPES = ProductOperands(
    x=ANY_TYPE,
    shares=ANY_TYPE,
    offset=types.int64,
    steps=types.int64,
    block_steps=types.int64,
    out=ANY_TYPE,
    upcoming_shares=ANY_TYPE,
    upcoming_offset=types.int64,
)


class Product:
    """Emits the code for one number of rows, and one range of columns."""

    def __init__(self, builder: Any, kv: KvFormat, operands: ProductOperands, rows: int, columns: range) -> None:
        """`columns` has the first column of each register."""
        self._builder = builder
        self._kv = kv
        self._operands = operands
        self._rows = rows
        self._columns = columns
        self._lanes = kv.instructions.lanes
        self._floats = ir.VectorType(FLOAT, self._lanes)
        self._ints = ir.VectorType(INT32, self._lanes)
        self._sum_type = self._ints if kv.dot.arithmetic.integer else self._floats
        self._column_bytes = kv.dot.arithmetic.depth * kv.element.itemsize  # What a step reads for each column.
        self._sums = {
            (row, column): cgutils.alloca_once(builder, self._sum_type) for row in range(rows) for column in columns
        }

    def emit(self) -> None:
        builder = self._builder
        operands = self._operands
        for total in self._sums.values():
            builder.store(self._pin(self._sum_type(None)), total)
        x = Cursor(builder, operands.x)
        shares = Cursor(builder, operands.shares)
        upcoming_shares = Cursor(builder, operands.upcoming_shares)
        with count_down(builder, operands.steps, operands.block_steps) as steps_left:
            stored = self._enter_next(shares, operands.offset)
            upcoming = self._enter_next(upcoming_shares, operands.upcoming_offset)
            with count_down(builder, at_most(builder, steps_left, operands.block_steps), INT64(1)):
                for column in range(self._columns.start, self._columns.stop, CACHE_LINE // self._column_bytes):
                    emit_prefetch(builder, upcoming.at(column * self._column_bytes))
                self._emit_step(x, stored)
                x.advance(INT64(INT32.width // 8))
                stored.advance(INT64(PANEL * self._column_bytes))
                upcoming.advance(INT64(PANEL * self._column_bytes))
        for (row, column), total in self._sums.items():
            result = builder.load(total)
            if self._kv.dot.arithmetic.integer:
                result = builder.sitofp(result, self._floats)
            emit_store(builder, builder.gep(operands.out, [INT64(row * OUT_STRIDE + column)]), result)

    def _enter_next(self, shares: Cursor, offset: Any) -> Cursor:
        """Take the next address from a list of shares, and point `offset` bytes into that share."""
        builder = self._builder
        share = emit_load(builder, shares.at(0), INT64)
        shares.advance(INT64(INT64.width // 8))
        return Cursor(builder, builder.inttoptr(builder.add(share, offset), INT8.as_pointer()))

    def _emit_step(self, x: Cursor, stored: Cursor) -> None:
        builder = self._builder
        columns = [self._pin(self._read_columns(stored.at(column * self._column_bytes))) for column in self._columns]
        for row in range(self._rows):
            inputs = self._read_row(x.at(row * x_row_bytes(self._kv)))
            totals = [self._sums[row, column] for column in self._columns]
            terms = [Term(builder.load(total), each, inputs) for total, each in zip(totals, columns, strict=True)]
            for total, result in zip(totals, self._kv.dot.emit(builder, terms), strict=True):
                builder.store(self._pin(result), total)

    def _read_columns(self, address: Any) -> Any:
        """Load a register's worth of stored elements, and widen them to the type that the instruction takes."""
        builder = self._builder
        if self._kv.element == torch.int16:
            return emit_load(builder, address, self._ints)
        if self._kv.element == torch.float16:
            return builder.fpext(emit_load(builder, address, ir.VectorType(LLVM_FLOAT16, self._lanes)), self._floats)
        count = self._lanes * self._kv.dot.arithmetic.depth
        elements = emit_load(builder, address, ir.VectorType(INT8, count))
        if self._kv.dot.arithmetic.integer:
            return builder.bitcast(builder.sext(elements, ir.VectorType(INT16, count)), self._ints)
        return builder.sitofp(elements, self._floats)

    def _read_row(self, address: Any) -> Any:
        """Load 32 bits of a row into every lane."""
        builder = self._builder
        value = emit_load(builder, address, self._sum_type.element)
        if not self._kv.instructions.multiplies_by_lane:
            return broadcast(builder, value, self._lanes)
        # Pinning the loaded value to a register makes LLVM fold the shuffle into the multiplication, not the load.
        register = self._pin(builder.insert_element(self._sum_type(ir.Undefined), value, INT32(0)))
        return builder.shuffle_vector(register, register, self._ints([0] * self._lanes))

    def _pin(self, vector: Any) -> Any:
        """Hold the vector in a register, so that LLVM does not reorder the loop and spill its sums."""
        constraint = self._kv.instructions.constraint
        return pin(self._builder, vector, constraint) if constraint else vector


def emit_products(builder: Any, kv: KvFormat, rows: Any, operands: ProductOperands) -> None:
    """Emit a product for each row count up to the instruction set's `tile_rows`, and a switch on `rows`."""
    instructions = kv.instructions
    done = builder.append_basic_block("done")
    switch = builder.switch(rows, done)
    for count in range(1, instructions.tile_rows + 1):
        case = builder.append_basic_block(f"rows_{count}")
        switch.add_case(INT64(count), case)
        builder.position_at_end(case)
        registers_needed = (count + 1) * PANEL // instructions.lanes + SPARE_REGISTERS
        width = PANEL if registers_needed <= instructions.registers else HALF_PANEL
        for start in range(0, PANEL, width):
            Product(builder, kv, operands, count, range(start, start + width, instructions.lanes)).emit()
        builder.branch(done)
    builder.position_at_end(done)


@functools.cache
def multiplier(kv: KvFormat) -> Callable[..., None]:
    @instruction(types.void, types.int64, *OPERAND_TYPES)
    def products(builder: Any, rows: Any, *operands: Any) -> None:
        emit_products(builder, kv, rows, ProductOperands(*operands))

    def multiply(
        rows: int,
        x: Bytes,
        shares: Longs,
        offset: int,
        steps: int,
        block_steps: int,
        out: Floats,
        upcoming_shares: Longs,
        upcoming_offset: int,
    ) -> None:
        """out[rows, 32] = x @ the stored elements, without their scales. `ProductOperands` describes the arguments."""
        products(rows, x, shares, offset, steps, block_steps, out, upcoming_shares, upcoming_offset)

    return subroutine(named_for(kv.name, multiply))
