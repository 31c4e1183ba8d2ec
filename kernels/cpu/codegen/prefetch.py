"""Software prefetching, mostly in a matrix product's micro-kernel, so that reading memory overlaps the arithmetic.

A panel is 32 outputs of a weight. A weight is read as several sequential planes.
"""

from typing import Any

from llvmlite import ir
from numba import types

from chairlift.kernels.cpu.codegen.compiler import inlined
from chairlift.kernels.cpu.codegen.decoded_weights import Decoding
from chairlift.kernels.cpu.codegen.gemm import Gemm, MicroKernelOperands
from chairlift.kernels.cpu.codegen.intrinsics import ANY_TYPE, INT32, INT64, as_bytes, emit_call, instruction
from chairlift.kernels.cpu.codegen.loops import Cursor
from chairlift.kernels.cpu.layouts import CACHE_LINE, PANEL

COEFFICIENT_BYTES_AHEAD = 1024


def emit_prefetch(builder: Any, address: Any) -> None:
    for_reading = INT32(0)
    into_every_level = INT32(3)
    as_data = INT32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_every_level, as_data)


prefetch = instruction(types.void, ANY_TYPE)(emit_prefetch)


@inlined
def prefetch_range(start: Any, size: int) -> None:
    """Prefetch `size` bytes from `start` on."""
    for offset in range(0, size, CACHE_LINE):
        prefetch(as_bytes(start) + offset)


class Prefetcher:
    """Emits prefetches of the weights that a later micro-kernel call reads, a few in each inner-loop iteration."""

    def __init__(self, builder: Any, gemm: Gemm, operands: MicroKernelOperands, columns: range) -> None:
        self._builder = builder
        self._layout = gemm.layout
        # Tiles that share their decoding are so many that each tile needs to prefetch only one plane.
        self._planes = gemm.layout.planes if gemm.decoding == Decoding.ALONE else 1
        self._reads_coefficients = gemm.decoding != Decoding.REUSES
        self._operands = operands
        self._cursor = Cursor(builder, operands.prefetch)
        # If the micro-kernel needs two passes for a panel, each pass prefetches half of every plane.
        self._passes = PANEL // (columns.stop - columns.start)
        if columns.start:
            total_bytes = builder.mul(operands.k_steps, operands.prefetch_step)
            self._cursor.advance(builder.udiv(total_bytes, INT64(2)))

    def emit_iteration(self) -> None:
        builder = self._builder
        offsets = [builder.mul(self._operands.plane_bytes, INT64(plane)) for plane in range(self._planes)]
        steps = self._layout.unrolled_steps
        repeats = max(1, steps // self._passes)
        iteration_bytes = builder.mul(self._operands.prefetch_step, INT64(steps))
        distance = builder.udiv(iteration_bytes, INT64(self._passes * repeats))
        for _ in range(repeats):
            for offset in offsets:
                emit_prefetch(builder, self._cursor.at(0, offset))
            self._cursor.advance(distance)

    def emit_coefficients(self, address: Any, size: int) -> None:
        """Prefetch `size` bytes of scales, a fixed distance ahead of those that are being read at `address`."""
        for offset in range(0, size if self._reads_coefficients else 0, CACHE_LINE):
            emit_prefetch(self._builder, self._builder.gep(address, [INT64(COEFFICIENT_BYTES_AHEAD + offset)]))
