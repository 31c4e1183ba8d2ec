"""A mixture of experts (MoE). Rows are sorted by expert, so that each chosen expert's weights are read once.

`moe_routing.py` does the sorting. A pair is a row and one of its experts. A pair's place is its index after sorting,
and a segment is up to `ROWS_IN_A_PASS` consecutive places of one expert, which are multiplied together. A panel is the
weights of 32 outputs. A `record_` function adds kernels to a recording, which is replayed at every step.
"""

import functools
from collections.abc import Callable, Mapping

from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import named_for
from chairlift.kernels.cpu.codegen.instructions import InstructionSet
from chairlift.kernels.cpu.codegen.intrinsics import LANES, is_null
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats, Ints, Longs, OptionalFloats, Stride
from chairlift.kernels.cpu.codegen.vectors import fma, load, splat, store
from chairlift.kernels.cpu.layouts import PANEL, PANELS, Layout, descriptor_of
from chairlift.kernels.cpu.matmul import ROWS_IN_A_PASS, panel_range_multiplier, part_bounds
from chairlift.kernels.cpu.moe_routing import EXPERT, FIRST_PLACE, ROWS, SEGMENT_COUNT, record_routing, segment_at
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.quantize import record_quantize, record_reorder
from chairlift.kernels.cpu.recorder import ALL_ROWS, ROWS_IN_A_TASK, Recorder
from chairlift.kernels.interface import Experts, Linear, Rows
from chairlift.kernels.weight_format import WeightFormat

# The list of all panels to multiply is cut into this many equal slices for each thread. A task, whose number is `part`,
# takes one or more slices.
SLICES_PER_THREAD = 64


def scatter(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    width: int,
    experts_per_row: int,
    places: Ints,
    out: Floats,
    out_stride: Stride,
) -> None:
    """Copy each row to the places of its pairs."""
    for pair in range(begin * experts_per_row, end * experts_per_row):
        for k in range(0, width, LANES):
            store(out + (places[pair] * out_stride + k), load(x + (pair // experts_per_row * x_stride + k)))


@functools.cache
def project_experts_kernel(instructions: InstructionSet, layout: Layout) -> Callable[..., None]:
    multiply_panel_range = panel_range_multiplier(instructions, layout)
    row_bytes = layout.packed_row_bytes

    def project_experts(
        begin: int,
        end: int,
        part: int,
        scratch: Floats,
        activations: Bytes,  # Quantized, as [blocks of 1024 inputs, rows end to end].
        activations_stride: Stride,
        descriptor: Longs,  # The weight's address and shape, from `descriptor_of`.
        experts: int,
        segments: Ints,
        bounds: Longs,
        slices: int,
        out: Floats,
        out_stride: Stride,
    ) -> None:
        """A grouped GEMM. The work is a list of panels: for each segment in turn, all the panels of its expert.

        The list's length depends on the routing, so a part's `bounds` are counted in slices of the list, not in panels.
        """
        expert_panels = descriptor[PANELS] // experts
        total_panels = segments[SEGMENT_COUNT] * expert_panels
        cursor = total_panels * bounds[part] // slices
        stop = total_panels * bounds[part + 1] // slices
        while cursor < stop:
            segment = segment_at(segments, cursor // expert_panels)
            first_panel = segment[EXPERT] * expert_panels
            start = first_panel + cursor % expert_panels
            count = min(stop - cursor, expert_panels - cursor % expert_panels)
            multiply_panel_range(
                rows=segment[ROWS],
                x=activations + segment[FIRST_PLACE] * row_bytes,
                k_block_bytes=activations_stride,
                weight=descriptor,
                begin=start,
                end=start + count,
                first_panel=first_panel,
                sums=scratch,
                out=out + segment[FIRST_PLACE] * out_stride,
                out_stride=out_stride,
            )
            cursor += count

    return named_for(f"{instructions.name}_{layout.name}", project_experts)


def combine_results(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    results: Floats,
    results_stride: Stride,
    experts_per_row: int,
    places: Ints,
    weights: Floats,  # The router's weight for each pair.
    plus: OptionalFloats,
    plus_stride: Stride,
    out: Floats,
    out_stride: Stride,
    width: int,
) -> None:
    """Each row is the weighted sum of its pairs' results, added to that row of `plus` if `plus` is given."""
    for row in range(begin, end):
        for k in range(0, width, LANES):
            total = splat(0) if is_null(plus) else load(plus + (row * plus_stride + k))
            for pair in range(row * experts_per_row, (row + 1) * experts_per_row):
                total = fma(weights[pair], load(results + (places[pair] * results_stride + k)), total)
            store(out + (row * out_stride + k), total)


def record_mix_experts(
    recorder: Recorder,
    instructions: InstructionSet,
    layouts: Mapping[WeightFormat, Layout],
    *,
    x: Rows,
    scores: Rows,
    experts: Experts,
    out: Rows,
    plus: Rows | None,
) -> None:
    rows, width = x.data.shape
    experts_per_row = experts.top_k + experts.shared
    routing = record_routing(recorder, scores, experts)
    grid = Grid(x.live, ROWS_IN_A_TASK)  # `live` holds the number of rows that are not padding.
    slices = SLICES_PER_THREAD * recorder.team.threads
    bounds = part_bounds(slices, recorder.team.threads)

    def record_project(source: Tensor, linear: Linear, target: Tensor) -> None:
        layout = layouts[linear.format]
        in_act_order = record_reorder(recorder, Rows(source, x.live), linear, repeats=experts_per_row)
        activations = record_quantize(recorder, in_act_order, linear, layout, repeats=experts_per_row)
        recorder.add(
            project_experts_kernel(instructions, layout),
            Grid(x.live, ALL_ROWS, parts=len(bounds) - 1, scratch_floats=ROWS_IN_A_PASS * PANEL),
            activations=activations,
            descriptor=descriptor_of(linear),
            experts=experts.count + experts.shared,
            segments=routing.segments,
            bounds=bounds,
            slices=slices,
            out=target,
        )

    sorted_rows = recorder.temporary("sorted", rows * experts_per_row, width)
    intermediate = recorder.temporary("intermediate", rows * experts_per_row, experts.down.inputs)
    recorder.add(
        scatter, grid, x=x.data, width=width, experts_per_row=experts_per_row, places=routing.places, out=sorted_rows
    )
    record_project(sorted_rows, experts.gate_up, intermediate)
    record_project(intermediate, experts.down, sorted_rows)
    recorder.add(
        combine_results,
        grid,
        results=sorted_rows,
        experts_per_row=experts_per_row,
        places=routing.places,
        weights=routing.weights,
        plus=plus.data if plus else None,
        out=out.data,
        width=out.data.shape[1],
    )
