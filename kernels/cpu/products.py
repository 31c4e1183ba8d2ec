"""Projections of packed weights. Each weight format has a kernel of its own, compiled when it is first used."""

import functools
from collections.abc import Callable

import torch
from numpy import float32
from torch import Tensor

from chairlift.kernels.cpu import storage
from chairlift.kernels.cpu.compiler import Floats, Words, named_for, subroutine
from chairlift.kernels.cpu.rowwise import activate
from chairlift.kernels.cpu.storage import CACHE_LINE, STRIP
from chairlift.kernels.cpu.tile import strip_product
from chairlift.kernels.cpu.vectors import (
    LANES,
    as_bytes,
    as_floats,
    as_halves,
    is_null,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_int16,
)
from chairlift.kernels.interface import Linear

STORAGES = {
    torch.bfloat16: storage.BFLOAT16, torch.float16: storage.FLOAT16, torch.float32: storage.FLOAT32,
    torch.float8_e4m3fn: storage.FLOAT8, torch.int8: storage.INTEGER8,
}  # fmt: skip
PREFETCH_BYTES = 512
LARGEST_INT16 = 32767
INPUTS_PER_8_BIT_LINE = 8
# The words that describe a packed weight to a kernel.
WEIGHT, STRIPS, LINES, SCALES, SCALE_BYTES, GROUP_LINES, BIAS, GATED = range(8)


def describe(linear: Linear) -> Tensor:
    _, strips, lines, _ = linear.weight.shape
    scales = (0, 0) if linear.scales is None else (linear.scales.data_ptr(), linear.scales[0].nbytes)
    bias = 0 if linear.bias is None else linear.bias.data_ptr()
    group_lines = linear.group // INPUTS_PER_8_BIT_LINE
    return torch.tensor([linear.weight.data_ptr(), strips, lines, *scales, group_lines, bias, linear.gated])


def cut_into_parts(strips: int, threads: int) -> Tensor:
    """The parts' bounds. Long runs stream well, so they come first, and short ones then let threads end together."""
    bounds = [0]
    while bounds[-1] < strips:
        bounds.append(bounds[-1] + max(1, 2 * (strips - bounds[-1]) // (3 * threads)))
    return torch.tensor(bounds)


def round_rows(
    begin: int, end: int, part: int, scratch: Floats,
    x: Floats, x_stride: int, width: int, repeats: int, out: Floats, out_stride: int,
) -> None:  # fmt: skip
    """For int8 weights: each row as 16-bit integers, with their scale in its last word. 16 bits need no groups."""
    for row in range(begin * repeats, end * repeats):
        source, target, peaks, poison = x + row * x_stride, out + row * out_stride, splat(0), splat(0)
        for k in range(0, width, LANES):
            peaks = maximum(maximum(load(source + k), splat(0) - load(source + k)), peaks)
            poison += load(source + k) * 0
        scale = max(lane_max(peaks), float32(1e-30)) / float32(LARGEST_INT16)
        target[out_stride - 1] = scale + lane_sum(poison)
        for k in range(0, width, LANES):
            store_int16(as_halves(target) + k, load(source + k) * (float32(1) / scale))


@functools.cache
def strips_product(dtype: torch.dtype) -> Callable[..., None]:
    multiply, rounded = strip_product(STORAGES[dtype]), STORAGES[dtype].integer

    def multiply_strips(
        rows: int, x: Floats, x_stride: int, linear: Words, begin: int, end: int, first: int, scratch: Floats,
        out: Floats, out_stride: int,
    ) -> None:  # fmt: skip
        """Strips [begin, end) of the weight. The output's columns count from strip `first`."""
        lines, bias, gated = linear[LINES], as_floats(linear[BIAS]), linear[GATED]
        for strip in range(begin, end):
            sums, stride = (scratch, STRIP) if gated else (out + (strip - first) * STRIP, out_stride)
            multiply(
                rows, x, x_stride, as_bytes(linear[WEIGHT] + strip * lines * CACHE_LINE),
                linear[STRIPS] * lines * CACHE_LINE, CACHE_LINE, lines, PREFETCH_BYTES,
                as_bytes(linear[SCALES] + strip * linear[SCALE_BYTES]), linear[GROUP_LINES], sums, stride, False,
            )  # fmt: skip
            for row in range(rows):
                for column in range(0, STRIP, LANES):
                    place = sums + (row * stride + column)
                    if rounded:
                        store(place, load(place) * x[(row + 1) * x_stride - 1])
                    if not is_null(bias):
                        store(place, load(place) + load(bias + (strip * STRIP + column)))
                if gated:
                    gates, ups = load(sums + row * stride), load(sums + (row * stride + LANES))
                    store(out + (row * out_stride + (strip - first) * LANES), activate(gates, gated) * ups)

    return subroutine(named_for(dtype, multiply_strips))


@functools.cache
def project_kernel(dtype: torch.dtype) -> Callable[..., None]:
    multiply_strips = strips_product(dtype)

    def project(
        begin: int, end: int, part: int, scratch: Floats,
        x: Floats, x_stride: int, linear: Words, bounds: Words, out: Floats, out_stride: int,
    ) -> None:  # fmt: skip
        """Rows [begin, end) times one part's strips."""
        left, right = x + begin * x_stride, out + begin * out_stride
        multiply_strips(
            end - begin, left, x_stride, linear, bounds[part], bounds[part + 1], 0, scratch, right, out_stride
        )

    return named_for(dtype, project)
