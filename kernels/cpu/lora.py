"""Adds B(A(x)) to a projection's output, where each row (token) may use the A and B of a different LoRA adapter.

A tile is up to 16 rows that use one adapter, and a task multiplies one tile by A and then by B. `kernels/lora.py` has
the weights' layout. Sums are float32 and in a fixed order, so a row's result does not depend on the other rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from chairlift.kernels.cpu.codegen.compiler import inlined, named_for
from chairlift.kernels.cpu.codegen.prefetch import prefetch
from chairlift.kernels.cpu.codegen.signature import Float16s, Floats, Ints, Stride
from chairlift.kernels.cpu.codegen.vectors import fma, load, splat, store
from chairlift.kernels.cpu.dequantize import float32_reader
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import Recorder
from chairlift.kernels.interface import Rows
from chairlift.kernels.lora import (
    FIRST_COLUMN,
    FIRST_PANEL,
    PANEL,
    PART_WORDS,
    ROW_COUNT,
    ROWS,
    SLOT,
    TILE_WORDS,
    WIDTH,
    Lora,
    LoraTiles,
)
from chairlift.kernels.weight_format import WeightFormat

ROWS_AT_ONCE = 4  # Rows processed at once. Their sums are independent, which hides the latency of each addition.
PREFETCH_DISTANCE_WEIGHTS = 1024  # How many weights ahead to prefetch.


@inlined
def row_pointers(matrix: Floats, stride: int, rows: Ints, last: int) -> Any:
    """Pointers to the first `ROWS_AT_ONCE` rows that `rows` lists. Past index `last`, the last row is repeated."""
    return (
        matrix + rows[0] * stride,
        matrix + rows[min(1, last)] * stride,
        matrix + rows[min(2, last)] * stride,
        matrix + rows[min(3, last)] * stride,
    )


@functools.cache
def add_lora_kernel(dtype: torch.dtype) -> Callable[..., None]:
    Weights: Any = Float16s if dtype == torch.float16 else Floats
    load_weights = float32_reader(WeightFormat.of(dtype))

    @inlined
    def multiply_rows(x: Any, inputs: int, panel: Weights) -> Any:
        """Multiply `ROWS_AT_ONCE` rows by a panel, which is 16 outputs' weights. Returns a vector for each row."""
        first = second = third = fourth = splat(0)
        for k in range(inputs):
            prefetch(panel + (k * PANEL + PREFETCH_DISTANCE_WEIGHTS))
            weights = load_weights(panel + k * PANEL)
            first = fma(x[0][k], weights, first)
            second = fma(x[1][k], weights, second)
            third = fma(x[2][k], weights, third)
            fourth = fma(x[3][k], weights, fourth)
        return first, second, third, fourth

    def add_lora(
        begin: int,
        end: int,
        part: int,
        scratch: Floats,
        tiles: Ints,
        x: Floats,
        x_stride: Stride,
        inputs: int,
        shrink: Weights,
        shrink_stride: Stride,
        expand: Weights,
        expand_stride: Stride,
        max_rank: int,
        ranks: Ints,
        parts: Ints,
        part_count: int,
        out: Floats,
        out_stride: Stride,
    ) -> None:
        """Runs tile number `begin`. `shrink` is A, `expand` is B, and `parts` lists a fused layer's projections.

        One thread does all of q, k and v, because the last SIMD store of one may overlap the start of the next.
        """
        tile = tiles + begin * TILE_WORDS
        slot = tile[SLOT]
        shrunk_rows = (scratch, scratch + max_rank, scratch + 2 * max_rank, scratch + 3 * max_rank)
        for index in range(part_count):
            rank = ranks[slot * part_count + index]
            if rank == 0:
                continue
            part_entry = parts + index * PART_WORDS
            a = shrink + (slot * shrink_stride + index * max_rank * inputs)
            b = expand + (slot * expand_stride + part_entry[FIRST_PANEL] * max_rank * PANEL)
            for first in range(0, tile[ROW_COUNT], ROWS_AT_ONCE):
                last = tile[ROW_COUNT] - 1 - first
                x_rows = row_pointers(x, x_stride, tile + (ROWS + first), last)
                out_rows = row_pointers(out + part_entry[FIRST_COLUMN], out_stride, tile + (ROWS + first), last)
                for column in range(0, rank, PANEL):
                    sums = multiply_rows(x_rows, inputs, a + column * inputs)
                    for row in range(ROWS_AT_ONCE):
                        store(shrunk_rows[row] + column, sums[row])
                for column in range(0, part_entry[WIDTH], PANEL):
                    sums = multiply_rows(shrunk_rows, rank, b + column * max_rank)
                    for row in range(ROWS_AT_ONCE):
                        if row <= last:
                            store(out_rows[row] + column, load(out_rows[row] + column) + sums[row])

    return named_for(str(dtype), add_lora)


def record_add_lora(recorder: Recorder, x: Rows, lora: Lora, tiles: LoraTiles, out: Rows) -> None:
    max_rank = lora.expand.shape[2]
    recorder.add(
        add_lora_kernel(lora.shrink.dtype),
        Grid(tiles.count, task_size=1, scratch_floats=ROWS_AT_ONCE * max_rank),
        tiles=tiles.table,
        x=x.data,
        inputs=x.data.shape[1],
        shrink=lora.shrink,
        expand=lora.expand,
        max_rank=max_rank,
        ranks=lora.ranks,
        parts=lora.parts,
        part_count=len(lora.parts),
        out=out.data,
    )
