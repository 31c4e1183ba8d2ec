"""A mixture of experts. Rows are sorted by expert, so that each chosen expert's weights are read once.

A pair is a row and one of its choices, and its slot is its place in that order.
"""

import functools
import math
from collections.abc import Callable

from chairlift.kernels.cpu.codegen.compiler import Bytes, Floats, Ints, Words, named_for
from chairlift.kernels.cpu.codegen.instructions import InstructionSet
from chairlift.kernels.cpu.codegen.vectors import LANES, fma, is_null, load, splat, store
from chairlift.kernels.cpu.layouts import Layout
from chairlift.kernels.cpu.matmul import STRIPS, strips_product

TILE_ROWS = 96


def route(
    begin: int, end: int, part: int, scratch: Floats,
    all_scores: Floats, stride: int, count: int, chosen: int, shared: int, normalised: int,
    choices: Ints, weights: Floats,
) -> None:  # fmt: skip
    for row in range(begin, end):
        scores, first = all_scores + row * stride, row * (chosen + shared)
        peak, total, kept = scores[0], 0.0, 0.0
        for expert in range(count):
            peak = max(peak, scores[expert])
        for expert in range(count):
            scratch[expert] = math.exp(scores[expert] - peak)
            total += scratch[expert]
        for pair in range(first, first + chosen):
            best = 0
            for expert in range(count):
                if scratch[expert] > scratch[best]:
                    best = expert
            choices[pair], weights[pair], scratch[best] = best, scratch[best], -1.0
            kept += weights[pair]
        for pair in range(first, first + chosen):
            weights[pair] /= kept if normalised else total
        for extra in range(shared):
            choices[first + chosen + extra] = count + extra
            weights[first + chosen + extra] = 1 / (1 + math.exp(-scores[count]))


def sort_pairs(
    begin: int, end: int, part: int, scratch: Floats,
    choices: Ints, each: int, experts: int, next_slot: Ints, slots: Ints, tiles: Ints,
) -> None:  # fmt: skip
    """A counting sort. `tiles` gets their count, then for each its expert, its first slot and its rows."""
    for expert in range(experts):
        next_slot[expert] = 0
    for pair in range(end * each):
        next_slot[choices[pair]] += 1
    slot, tiles[0] = 0, 0
    for expert in range(experts):
        rows, next_slot[expert] = next_slot[expert], slot
        for start in range(0, rows, TILE_ROWS):
            tile = tiles + (1 + 3 * tiles[0])
            tile[0], tile[1], tile[2] = expert, slot + start, min(TILE_ROWS, rows - start)
            tiles[0] += 1
        slot += rows
    for pair in range(end * each):
        slots[pair] = next_slot[choices[pair]]
        next_slot[choices[pair]] += 1


def scatter(
    begin: int, end: int, part: int, scratch: Floats, x: Floats, stride: int, each: int, slots: Ints, out: Floats
) -> None:
    for pair in range(begin * each, end * each):
        for k in range(0, stride, LANES):
            store(out + (slots[pair] * stride + k), load(x + (pair // each * stride + k)))


@functools.cache
def project_kernel(instructions: InstructionSet, layout: Layout) -> Callable[..., None]:
    multiply_strips, record_bytes = strips_product(instructions, layout), layout.record_bytes

    def project_experts(
        begin: int, end: int, part: int, scratch: Floats,
        records: Bytes, chunk_bytes: int, linear: Words, experts: int, tiles: Ints, bounds: Words, whole: int,
        out: Floats, out_stride: int,
    ) -> None:  # fmt: skip
        """The work is only known now, so a task is a share of it: of all the tiles' strips, end to end."""
        strips = linear[STRIPS] // experts
        at, stop = tiles[0] * strips * bounds[part] // whole, tiles[0] * strips * bounds[part + 1] // whole
        while at < stop:
            tile, count = tiles + (1 + 3 * (at // strips)), min(stop - at, strips - at % strips)
            first, left, right = tile[0] * strips, records + tile[1] * record_bytes, out + tile[1] * out_stride
            start = first + at % strips
            multiply_strips(tile[2], left, chunk_bytes, linear, start, start + count, first, scratch, right, out_stride)
            at += count

    return named_for(f"{instructions.name}_{layout.name}", project_experts)


def combine(
    begin: int, end: int, part: int, scratch: Floats,
    results: Floats, each: int, slots: Ints, weights: Floats, plus: Floats, out: Floats, stride: int, width: int,
) -> None:  # fmt: skip
    for row in range(begin, end):
        for k in range(0, width, LANES):
            total = splat(0) if is_null(plus) else load(plus + (row * stride + k))
            for pair in range(row * each, (row + 1) * each):
                total = fma(weights[pair], load(results + (slots[pair] * stride + k)), total)
            store(out + (row * stride + k), total)
