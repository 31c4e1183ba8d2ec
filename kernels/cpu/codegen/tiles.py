"""Cuts any number of rows into tiles, and calls the micro-kernel for each tile. `gemm.py` defines the terms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from numba import types

from chairlift.kernels.cpu.codegen.compiler import named_for, subroutine
from chairlift.kernels.cpu.codegen.decoded_weights import Decoding, buffer_on_stack
from chairlift.kernels.cpu.codegen.gemm import Gemm, MicroKernelOperands
from chairlift.kernels.cpu.codegen.intrinsics import ANY_TYPE, INT64, as_bytes, instruction
from chairlift.kernels.cpu.codegen.micro_kernel import MicroKernel
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats
from chairlift.kernels.cpu.layouts import CACHE_LINE, PANEL

OPERAND_TYPES = MicroKernelOperands(
    x=ANY_TYPE,
    weights=ANY_TYPE,
    plane_bytes=types.int64,
    k_steps=types.int64,
    scales=ANY_TYPE,
    out=ANY_TYPE,
    prefetch=ANY_TYPE,
    prefetch_step=types.int64,
    decoded=ANY_TYPE,
)


def emit_tile(builder: Any, gemm: Gemm, rows: int, operands: MicroKernelOperands) -> None:
    width = gemm.tile_width(rows)
    for start in range(0, PANEL, width):
        MicroKernel(builder, gemm, operands, rows, range(start, start + width, gemm.instructions.lanes)).emit()


def emit_micro_kernels(builder: Any, gemm: Gemm, rows: Any, operands: MicroKernelOperands) -> None:
    """Emit a micro-kernel for each row count that a tile can have, and a switch on `rows` that selects one."""
    done = builder.append_basic_block("done")
    switch = builder.switch(rows, done)
    for count in range(1, gemm.tile_rows + 1):
        case = builder.append_basic_block(f"rows_{count}")
        switch.add_case(INT64(count), case)
        builder.position_at_end(case)
        emit_tile(builder, gemm, count, operands)
        builder.branch(done)
    builder.position_at_end(done)


def full_tile_multiplier(gemm: Gemm) -> Any:
    @instruction(types.void, *OPERAND_TYPES)
    def multiply_full_tile(builder: Any, *operands: Any) -> None:
        emit_tile(builder, gemm, gemm.tile_rows, MicroKernelOperands(*operands))

    return multiply_full_tile


def panel_multiplier(gemm: Gemm) -> Callable[..., None]:
    tile_rows = gemm.tile_rows
    x_row_bytes = gemm.x_row_bytes
    out_stride = gemm.out_stride
    planes = gemm.layout.planes
    can_share_decoding = gemm.can_share_decoding
    multiply_and_save = full_tile_multiplier(replace(gemm, decoding=Decoding.SAVES))
    multiply_saved = full_tile_multiplier(replace(gemm, decoding=Decoding.REUSES))

    @instruction(types.void, types.int64, *OPERAND_TYPES)
    def multiply_tile(builder: Any, rows: Any, *operands: Any) -> None:
        emit_micro_kernels(builder, gemm, rows, MicroKernelOperands(*operands))

    def multiply_panel(
        rows: int,
        x: Bytes,
        weights: Bytes,
        k_steps: int,
        out: Floats,
        upcoming: Bytes,
        plane_bytes: int,
        scales: Bytes,
    ) -> None:
        """Multiply any number of rows. See `MicroKernelOperands` for the other arguments.

        Together the tiles prefetch `k_steps` K steps from `upcoming` on, so that memory stays busy while they compute.
        """
        row = 0
        if can_share_decoding and rows >= planes * tile_rows:  # There is a tile to prefetch each plane.
            decoded = buffer_on_stack()
            multiply_and_save(x, weights, plane_bytes, k_steps, scales, out, upcoming, CACHE_LINE, decoded)
            for tile in range(1, rows // tile_rows):
                row += tile_rows
                tile_x = x + row * x_row_bytes
                tile_out = out + row * out_stride
                plane = upcoming + min(tile, planes - 1) * plane_bytes
                multiply_saved(tile_x, weights, plane_bytes, k_steps, scales, tile_out, plane, CACHE_LINE, decoded)
            row += tile_rows
            if row == rows:
                return

        # The remaining rows go in tiles of about equal height, each of which decodes the weights for itself.
        tiles = (rows - row + tile_rows - 1) // tile_rows
        height = (rows - row) // tiles
        taller_tiles = rows - row - height * tiles
        step = (CACHE_LINE + tiles - 1) // tiles
        for tile in range(tiles):
            count = height + 1 if tile < taller_tiles else height
            prefetch = upcoming + tile * k_steps * step
            tile_x = x + row * x_row_bytes
            tile_out = out + row * out_stride
            multiply_tile(count, tile_x, weights, plane_bytes, k_steps, scales, tile_out, prefetch, step, as_bytes(0))
            row += count

    return subroutine(named_for(gemm.name, multiply_panel))
