"""Reads embeddings out of a packed weight, so that a table that is tied to the LM head is stored once.

A token's embedding is one column of a panel (32 columns of the weight). A level is a stored value before scaling.
`layouts.py` defines the other terms: element, plane, K step and section.
"""

import functools
from collections.abc import Callable

from chairlift.kernels.cpu.codegen.compiler import inlined, named_for
from chairlift.kernels.cpu.codegen.intrinsics import as_bytes
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats, Ints, Longs, Stride
from chairlift.kernels.cpu.codes import code_gatherer
from chairlift.kernels.cpu.dequantize import column_dequantizer
from chairlift.kernels.cpu.layouts import (
    K_STEPS,
    PANEL,
    STEP_WORDS,
    WORD_BYTES,
    Layout,
    descriptor_of,
    line_address,
    place_in_line,
    plane_of,
    scales_address,
)
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import ROWS_IN_A_TASK, Recorder
from chairlift.kernels.interface import Batch, Linear, Rows


def element_gatherer(layout: Layout) -> Callable[..., None]:
    element_bytes = layout.element_bytes
    weight_offset = layout.weight_offset

    @inlined
    def gather_elements(weight: Longs, panel: int, column: int, out: Bytes) -> None:
        """Copy one column's levels to `out` in input order. The XOR removes `weight_offset`, which is 0 or 128."""
        for word in range(STEP_WORDS * weight[K_STEPS]):
            line = as_bytes(line_address(weight, plane_of(word, column), panel, word // STEP_WORDS))
            for byte in range(WORD_BYTES):
                line_offset = place_in_line(byte // element_bytes, column) * element_bytes + byte % element_bytes
                out[word * WORD_BYTES + byte] = line[line_offset] ^ weight_offset

    return gather_elements


@functools.cache
def embed_kernel(layout: Layout) -> Callable[..., None]:
    dequantize_column = column_dequantizer(layout)
    gather_column = code_gatherer(layout) if layout.format.is_coded else element_gatherer(layout)
    step_inputs = layout.step_inputs

    def embed(
        begin: int,
        end: int,
        part: int,
        scratch: Floats,
        weight: Longs,
        rows: Ints,
        positions: Ints,
        token_table: Ints,
        token_table_stride: Stride,
        out: Floats,
        out_stride: Stride,
    ) -> None:
        """Gather the levels of each token's column into scratch memory, and then dequantize them."""
        gathered = as_bytes(scratch)
        k_steps = weight[K_STEPS]
        for index in range(begin, end):
            token = token_table[rows[index] * token_table_stride + positions[index]]
            panel = token // PANEL
            column = token % PANEL
            gather_column(weight, panel, column, gathered)
            sections = as_bytes(scales_address(weight, panel))
            dequantize_column(gathered, k_steps * step_inputs, sections, column, out + index * out_stride)

    return named_for(layout.name, embed)


def record_embed(recorder: Recorder, layout: Layout, table: Linear, batch: Batch, out: Rows) -> None:
    recorder.add(
        embed_kernel(layout),
        Grid(out.live, ROWS_IN_A_TASK, scratch_floats=out.data.stride(0)),
        weight=descriptor_of(table),
        rows=batch.rows,
        positions=batch.positions,
        token_table=batch.token_table,
        out=out.data,
    )
