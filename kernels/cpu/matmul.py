"""Products of activations and packed weights. Each layout has a kernel of its own, compiled when it is first used.

From the outside in, the loops go over ranges of rows, panels, K blocks, and then the micro-kernel's tiles. A panel is
32 outputs of the weight, and a K block is 1024 inputs. `layouts.py` defines the other terms.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import named_for, subroutine
from chairlift.kernels.cpu.codegen.gemm import Gemm
from chairlift.kernels.cpu.codegen.instructions import InstructionSet
from chairlift.kernels.cpu.codegen.intrinsics import LANES, as_bytes, as_floats, is_null
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats, Longs, OptionalFloats, Stride
from chairlift.kernels.cpu.codegen.tiles import panel_multiplier
from chairlift.kernels.cpu.codegen.vectors import load, splat, store
from chairlift.kernels.cpu.layouts import (
    BIAS_ADDRESS,
    CACHE_LINE,
    FLOAT_BYTES,
    GATE_ACTIVATION,
    HALF_PANEL,
    K_BLOCK,
    K_STEPS,
    PANEL,
    PLANE_BYTES,
    Layout,
    descriptor_of,
    line_address,
    scales_address,
)
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.quantize import record_quantize, record_reorder, row_quantizer
from chairlift.kernels.cpu.recorder import Recorder
from chairlift.kernels.cpu.rowwise import apply_gate
from chairlift.kernels.interface import Linear, Rows

ROWS_IN_A_PASS = 96  # This many rows share one pass over a panel, and stay in the second-level cache meanwhile.
# If the rows are few and short, every task quantizes its own copy, which is quicker than waiting for a shared copy.
FEW_ROWS = 4
FEW_ROWS_MAX_ELEMENTS = 2048  # The limit on rows * inputs.
# How far ahead to prefetch, if the weights are read only once. The distances were timed on Zen 3 and on Zen 5.
PREFETCH_BYTES = 512
AVX512_PREFETCH_BYTES = 2048
WAVE_SHARE = 0.75  # The fraction of the remaining panels that one round of tasks takes. See `part_bounds`.


def part_bounds(panels: int, threads: int) -> Tensor:
    """Cut the panels into parts for the threads, and return the parts' bounds.

    The parts come in waves, with one part for each thread, and a wave takes `WAVE_SHARE` of the remaining panels. Long
    parts come first because they read memory efficiently. The short parts at the end let the threads finish together.
    """
    bounds = [0]
    while bounds[-1] < panels:
        part_panels = math.ceil(WAVE_SHARE * (panels - bounds[-1]) / threads)
        for _ in range(threads):
            if bounds[-1] < panels:
                bounds.append(min(panels, bounds[-1] + part_panels))
    return torch.tensor(bounds)


@subroutine
def finish_panel(
    rows: int, sums: Floats, bias: OptionalFloats, gate_activation: int, out: Floats, out_stride: int
) -> None:
    """The epilogue: add the bias, apply the gate if there is one, and write the panel's outputs."""
    for row in range(rows):
        left_half = load(sums + row * PANEL)
        right_half = load(sums + (row * PANEL + LANES))
        if not is_null(bias):
            left_half += load(bias)
            right_half += load(bias + LANES)
        if gate_activation:
            store(out + row * out_stride, apply_gate(left_half, right_half, gate_activation))
        else:
            store(out + row * out_stride, left_half)
            store(out + (row * out_stride + LANES), right_half)


def weight_gemm(instructions: InstructionSet, layout: Layout) -> Gemm:
    return Gemm(instructions, layout, x_row_bytes=layout.packed_row_bytes, out_stride=PANEL)


@functools.cache
def panel_range_multiplier(instructions: InstructionSet, layout: Layout) -> Callable[..., None]:
    gemm = weight_gemm(instructions, layout)
    multiply_panel = panel_multiplier(gemm)
    max_single_tile_rows = max(rows for rows in range(1, gemm.tile_rows + 1) if gemm.tile_width(rows) == PANEL)
    prefetch_bytes = AVX512_PREFETCH_BYTES if instructions.lanes == LANES else PREFETCH_BYTES
    k_block_steps = K_BLOCK // layout.step_inputs
    k_block_scale_bytes = K_BLOCK // layout.section * layout.section_bytes

    def multiply_panel_range(
        rows: int,
        x: Bytes,
        k_block_bytes: int,
        weight: Longs,
        begin: int,
        end: int,
        first_panel: int,
        sums: Floats,
        out: Floats,
        out_stride: int,
    ) -> None:
        """Multiply packed rows by the weight's panels [begin, end). The output's columns count from `first_panel`.

        A panel's K block stays in the processor's cache while all rows pass over it, and the next is fetched meanwhile.
        """
        k_steps = weight[K_STEPS]
        gate_activation = weight[GATE_ACTIVATION]
        plane_bytes = weight[PLANE_BYTES]
        prefetch_distance = prefetch_bytes if rows <= max_single_tile_rows else k_block_steps * CACHE_LINE
        for panel in range(begin, end):
            for k in range(0, rows * PANEL, LANES):
                store(sums + k, splat(0))
            for k_block in range((k_steps + k_block_steps - 1) // k_block_steps):
                k_step = k_block * k_block_steps
                weights = as_bytes(line_address(weight, 0, panel, k_step))
                multiply_panel(
                    rows=rows,
                    x=x + k_block * k_block_bytes,
                    weights=weights,
                    k_steps=min(k_block_steps, k_steps - k_step),
                    out=sums,
                    upcoming=weights + prefetch_distance,
                    plane_bytes=plane_bytes,
                    scales=as_bytes(scales_address(weight, panel) + k_block * k_block_scale_bytes),
                )
            bias = weight[BIAS_ADDRESS] + panel * PANEL * FLOAT_BYTES if weight[BIAS_ADDRESS] else 0
            panel_out = out + (panel - first_panel) * (HALF_PANEL if gate_activation else PANEL)
            finish_panel(rows, sums, as_floats(bias), gate_activation, panel_out, out_stride)

    return subroutine(named_for(gemm.name, multiply_panel_range))


@functools.cache
def project_kernel(instructions: InstructionSet, layout: Layout) -> Callable[..., None]:
    multiply_panel_range = panel_range_multiplier(instructions, layout)
    quantize_row = row_quantizer(layout)
    row_bytes = layout.packed_row_bytes

    def project(
        begin: int,
        end: int,
        part: int,
        scratch: Floats,
        x: Floats,
        x_stride: Stride,
        width: int,
        max_local_rows: int,
        packed: Bytes,
        packed_stride: Stride,
        weight: Longs,
        bounds: Longs,
        out: Floats,
        out_stride: Stride,
    ) -> None:
        """Multiply rows [begin, end) by one part's panels.

        `packed` holds the quantized `x`. If `end <= max_local_rows`, the task ignores it and quantizes `x` itself.
        """
        packed_rows = packed + begin * row_bytes
        k_block_bytes = packed_stride
        if end <= max_local_rows:
            packed_rows = as_bytes(scratch + FEW_ROWS * PANEL)  # After the sums.
            k_block_bytes = FEW_ROWS * row_bytes
            for row in range(end):
                quantize_row(x + row * x_stride, width, packed_rows + row * row_bytes, k_block_bytes)
        multiply_panel_range(
            rows=end - begin,
            x=packed_rows,
            k_block_bytes=k_block_bytes,
            weight=weight,
            begin=bounds[part],
            end=bounds[part + 1],
            first_panel=0,
            sums=scratch,
            out=out + begin * out_stride,
            out_stride=out_stride,
        )

    return named_for(f"{instructions.name}_{layout.name}", project)


def record_project(
    recorder: Recorder, instructions: InstructionSet, layout: Layout, x: Rows, linear: Linear, out: Rows
) -> None:
    x = record_reorder(recorder, x, linear)
    max_local_rows = min(FEW_ROWS, FEW_ROWS_MAX_ELEMENTS // linear.inputs)
    packed = record_quantize(recorder, x, linear, layout, skip_up_to=max_local_rows)
    bounds = part_bounds(panels=linear.weight.shape[1], threads=recorder.team.threads)
    few_packed_floats = len(packed) * FEW_ROWS * layout.packed_row_bytes // FLOAT_BYTES
    scratch_floats = max(ROWS_IN_A_PASS * PANEL, FEW_ROWS * PANEL + few_packed_floats)
    recorder.add(
        project_kernel(instructions, layout),
        Grid(out.live, ROWS_IN_A_PASS, parts=len(bounds) - 1, scratch_floats=scratch_floats),
        x=x.data,
        width=x.data.shape[1],
        max_local_rows=max_local_rows,
        packed=packed,
        weight=descriptor_of(linear),
        bounds=bounds,
        out=out.data,
    )
