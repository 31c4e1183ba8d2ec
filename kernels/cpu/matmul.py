"""Products of activations and packed weights. Each layout has a kernel of its own, compiled when it is first used."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import Bytes, Floats, Words, named_for, subroutine
from chairlift.kernels.cpu.codegen.instructions import InstructionSet
from chairlift.kernels.cpu.codegen.micro_kernel import Product, strip_product, tile_width
from chairlift.kernels.cpu.codegen.vectors import LANES, as_bytes, as_floats, as_words, is_null, load, splat, store
from chairlift.kernels.cpu.layouts import CACHE_LINE, CHUNK, STRIP, Layout
from chairlift.kernels.cpu.quantize import row_rounder
from chairlift.kernels.cpu.rowwise import activate
from chairlift.kernels.interface import Linear

PREFETCH_BYTES = 512  # How far ahead a single tile fetches.
FEW_ROWS = 4  # Each task rounds this many for itself, which is quicker than waiting for one thread to.
ROUND_SHARE = 0.75  # Of the strips that are left, for each round of one part for every thread.
# The words that describe a packed weight to a kernel.
WEIGHT, STRIPS, LINES, SCALES, SCALE_BYTES, BIAS, GATED = range(7)


def describe(linear: Linear) -> Tensor:
    _, strips, lines, _ = linear.weight.shape
    scales = (0, 0) if linear.scales is None else (linear.scales.data_ptr(), linear.scales[0].nbytes)
    bias = 0 if linear.bias is None else linear.bias.data_ptr()
    return torch.tensor([linear.weight.data_ptr(), strips, lines, *scales, bias, linear.gated])


def cut_into_parts(strips: int, threads: int) -> Tensor:
    """The parts' bounds. Long runs stream well, so they come first, and short ones then let threads end together."""
    bounds = [0]
    while bounds[-1] < strips:
        length = max(1, math.ceil(ROUND_SHARE * (strips - bounds[-1]) / threads))
        bounds += [min(strips, bounds[-1] + length * turn) for turn in range(1, threads + 1)]
    return torch.tensor(list(dict.fromkeys(bounds)))


@subroutine
def finish_strip(rows: int, sums: Floats, bias: Floats, gated: int, out: Floats, out_stride: int) -> None:
    for row in range(rows):
        first, second = load(sums + row * STRIP), load(sums + (row * STRIP + LANES))
        if not is_null(bias):
            first += load(bias)
            second += load(bias + LANES)
        if gated:
            store(out + row * out_stride, activate(first, gated) * second)
        else:
            store(out + row * out_stride, first)
            store(out + (row * out_stride + LANES), second)


def weight_product(instructions: InstructionSet, layout: Layout) -> Product:
    return Product(instructions, layout, layout.record_bytes, STRIP)


@functools.cache
def strips_product(instructions: InstructionSet, layout: Layout) -> Callable[..., None]:
    product = weight_product(instructions, layout)
    multiply = strip_product(product)
    one_pass_rows = max(rows for rows in range(1, instructions.tile_rows + 1) if tile_width(product, rows) == STRIP)
    chunk_lines = CHUNK // layout.line_inputs
    chunk_scale_bytes = (
        layout.format.group and CHUNK // layout.format.group * STRIP * layout.format.scale_dtype.itemsize
    )

    def multiply_strips(
        rows: int, x: Any, chunk_bytes: int, linear: Words, begin: int, end: int, first: int, sums: Floats,
        out: Floats, out_stride: int,
    ) -> None:  # fmt: skip
        """Strips [begin, end) of the weight. The output's columns count from strip `first`.

        A chunk of a strip stays in the cache while all rows pass over it, and the next chunk is fetched meanwhile.
        """
        lines, gated = linear[LINES], linear[GATED]
        plane_bytes = linear[STRIPS] * lines * CACHE_LINE
        ahead = PREFETCH_BYTES if rows <= one_pass_rows else chunk_lines * CACHE_LINE
        for strip in range(begin, end):
            for k in range(0, rows * STRIP, LANES):
                store(sums + k, splat(0))
            for chunk in range((lines + chunk_lines - 1) // chunk_lines):
                line = chunk * chunk_lines
                weights = as_bytes(linear[WEIGHT] + (strip * lines + line) * CACHE_LINE)
                scales = as_bytes(linear[SCALES] + strip * linear[SCALE_BYTES] + chunk * chunk_scale_bytes)
                count = min(chunk_lines, lines - line)
                multiply(
                    rows,
                    x + chunk * chunk_bytes,
                    weights,
                    plane_bytes,
                    count,
                    scales,
                    sums,
                    weights + ahead,
                    as_words(0),
                )
            bias = as_floats(linear[BIAS] and linear[BIAS] + 4 * strip * STRIP)
            finish_strip(rows, sums, bias, gated, out + (strip - first) * (LANES if gated else STRIP), out_stride)

    return subroutine(named_for(product.name, multiply_strips))


@functools.cache
def project_kernel(instructions: InstructionSet, layout: Layout) -> Callable[..., None]:
    multiply_strips, record_bytes = strips_product(instructions, layout), layout.record_bytes
    round_row = row_rounder(layout)

    def project(
        begin: int, end: int, part: int, scratch: Floats,
        rows: Floats, row_stride: int, width: int, records: Bytes, chunk_bytes: int, linear: Words, bounds: Words,
        out: Floats, out_stride: int,
    ) -> None:  # fmt: skip
        """Rows [begin, end) times one part's strips. `records` has them rounded, unless there are only a few."""
        x, target = records + begin * record_bytes, out + begin * out_stride
        if end <= FEW_ROWS:
            x, chunk_bytes = as_bytes(scratch + FEW_ROWS * STRIP), FEW_ROWS * record_bytes
            for row in range(end):
                round_row(rows + row * row_stride, width, x + row * record_bytes, chunk_bytes)
        multiply_strips(
            end - begin, x, chunk_bytes, linear, bounds[part], bounds[part + 1], 0, scratch, target, out_stride
        )

    return named_for(f"{instructions.name}_{layout.name}", project)
