"""Lets the tiles of a long prompt share the work of decoding low-bit weights. `layouts.py` defines the terms.

A tile is a few rows, and every tile multiplies its rows by the same K block of a panel. So the first tile saves each
vector of weights or scales that it decodes to a buffer, and the later tiles load those vectors from the buffer. The
tiles have one shape, so they need the vectors in one order. The arithmetic, and so the result, stays the same.
"""

import enum
from typing import Any

from llvmlite import ir
from numba import types

from chairlift.kernels.cpu.codegen.intrinsics import INT8, INT64, emit_load, emit_store, instruction
from chairlift.kernels.cpu.codegen.loops import Cursor
from chairlift.kernels.cpu.layouts import CACHE_LINE, K_BLOCK, PANEL

# A decoded weight takes one byte. Its share of the float32 scales and minimums takes less than another.
BUFFER_BYTES = 2 * K_BLOCK * PANEL


class Decoding(enum.Enum):
    """Where a tile gets its decoded weights."""

    ALONE = "decodes them for itself"
    SAVES = "decodes them, and saves them in the buffer"
    REUSES = "loads them from the buffer"


@instruction(types.CPointer(types.int8))
def buffer_on_stack(builder: Any) -> Any:
    """Numba's `alloca_once` would fill the buffer with zeros, byte by byte, and LLVM takes minutes to compile that."""
    with builder.goto_entry_block():
        buffer = builder.alloca(ir.ArrayType(INT8, BUFFER_BYTES))
    buffer.align = CACHE_LINE
    return builder.bitcast(buffer, INT8.as_pointer())


class DecodedWeights:
    """Emits one tile's accesses to the buffer. Each vector must fill a cache line, as an AVX-512 register does."""

    def __init__(self, builder: Any, decoding: Decoding, buffer: Any) -> None:
        self._builder = builder
        self._decoding = decoding
        self._cursor = Cursor(builder, buffer)
        self._offset = 0  # The bytes that have been used since the cursor last advanced.

    def share(self, decoded: Any) -> Any:
        """Returns the vector to use. If that is loaded from the buffer, LLVM deletes the code that made `decoded`."""
        if self._decoding == Decoding.ALONE:
            return decoded
        address = self._cursor.at(self._offset)
        self._offset += CACHE_LINE
        if self._decoding == Decoding.REUSES:
            return emit_load(self._builder, address, decoded.type)
        emit_store(self._builder, address, decoded)
        return decoded

    def advance(self) -> None:
        """Move past the vectors that have been shared. Every loop that shares a vector must end with this call."""
        if self._offset:
            self._cursor.advance(INT64(self._offset))
            self._offset = 0
