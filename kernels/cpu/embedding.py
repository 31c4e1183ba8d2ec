"""Reads embeddings out of a packed weight, so that a tied head is stored once."""

import functools
from collections.abc import Callable

from chairlift.kernels.cpu.codegen.compiler import Floats, Ints, Words, named_for
from chairlift.kernels.cpu.codegen.vectors import LANES, as_bytes, as_floats, as_halves, float_of_half, store
from chairlift.kernels.cpu.layouts import CACHE_LINE, HALF, STRIP, Layout, decoder_for
from chairlift.kernels.cpu.matmul import LINES, SCALE_BYTES, SCALES, STRIPS, WEIGHT


@functools.cache
def embed_kernel(layout: Layout) -> Callable[..., None]:
    decode, group = decoder_for(layout.format), layout.format.group
    stored_bytes, half_scales = layout.format.bits // 8, layout.format.scale_dtype.itemsize == 2
    element_bytes, line_inputs = layout.together * stored_bytes, layout.line_inputs
    weight_offset = layout.dot.weight_offset

    def embed(
        begin: int, end: int, part: int, scratch: Floats, table: Words,
        rows: Ints, positions: Ints, token_table: Ints, table_stride: int, out: Floats, out_stride: int,
    ) -> None:  # fmt: skip
        """A token's row is gathered from its column of a strip, and then decoded."""
        gathered, lines = as_bytes(scratch), table[LINES]
        for index in range(begin, end):
            token = token_table[rows[index] * table_stride + positions[index]]
            strip, column, target = token // STRIP, token % STRIP, out + index * out_stride
            for word in range(2 * lines):
                plane = word % 2 * 2 + column // HALF
                line = as_bytes(table[WEIGHT] + ((plane * table[STRIPS] + strip) * lines + word // 2) * CACHE_LINE)
                for byte in range(4):
                    element = byte // element_bytes * HALF + column % HALF
                    gathered[4 * word + byte] = line[element * element_bytes + byte % element_bytes] ^ weight_offset
            for k in range(0, lines * line_inputs, LANES):
                store(target + k, decode(gathered + k * stored_bytes))
            scales = table[SCALES] + strip * table[SCALE_BYTES]
            for k in range(lines * line_inputs if group else 0):
                at = k // group * STRIP + column
                target[k] *= float_of_half(as_halves(scales)[at]) if half_scales else as_floats(scales)[at]

    return named_for(layout.name, embed)
