"""Puts matrices into their layouts, once, as they are loaded. Weights that become integers are rounded on the way."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numba import types
from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import Floats, Words, named_for, subroutine
from chairlift.kernels.cpu.codegen.vectors import LANES, as_bytes, copy_bytes, pointer_to, store, zero_bytes
from chairlift.kernels.cpu.layouts import (
    CACHE_LINE,
    FLOAT8_FACTOR,
    HALF,
    INPUT_ALIGNMENT,
    PLANES,
    STRIP,
    Layout,
    decoder_for,
)
from chairlift.kernels.cpu.matmul import LINES, SCALE_BYTES, SCALES, STRIPS, WEIGHT, describe
from chairlift.kernels.cpu.quantize import weights_to_int8, weights_to_int16
from chairlift.kernels.devices import untouched
from chairlift.kernels.formats import Weight, WeightFormat
from chairlift.kernels.interface import Linear

ARENA_BYTES = 1 << 26


def join(parts: Sequence[Tensor], gated: int) -> Tensor:
    """Put [outputs, n] matrices into strip order. A gated strip holds 16 gates, then the 16 outputs that they gate."""
    if gated:
        halves = [torch.unflatten(pad_rows(part, HALF), 0, (-1, HALF)) for part in parts]
        return torch.stack(halves, dim=1).flatten(0, 2)
    return pad_rows(torch.cat(list(parts)), STRIP)


def pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, 0, -len(tensor) % multiple))


def row_addresses(matrix: Tensor) -> Tensor:
    return (matrix.data_ptr() + torch.arange(len(matrix)) * (matrix.stride(0) * matrix.itemsize))[:, None]


@functools.cache
def row_reader(source: WeightFormat, stored: WeightFormat) -> Callable[..., None]:
    source_bytes, stored_bytes = source.bits // 8, stored.bits // 8
    decode, group = decoder_for(source), stored.group
    round_group = weights_to_int8 if stored.bits == 8 else weights_to_int16
    group_scale_bytes = STRIP * stored.scale_dtype.itemsize

    def copy_row(row: Any, inputs: int, padded: int, out: Any, scales: Any, scratch: Floats) -> None:
        copy_bytes(out, row, inputs * source_bytes)
        zero_bytes(out + inputs * source_bytes, (padded - inputs) * source_bytes)

    def round_row(row: Any, inputs: int, padded: int, out: Any, scales: Any, scratch: Floats) -> None:
        if inputs < padded:
            longer = as_bytes(scratch + padded)
            copy_bytes(longer, row, inputs * source_bytes)
            zero_bytes(longer + inputs * source_bytes, (padded - inputs) * source_bytes)
            row = longer
        for k in range(0, padded, LANES):
            store(scratch + k, decode(row + k * source_bytes))
        for start in range(0, padded, group):
            scale_at = scales + start // group * group_scale_bytes
            round_group(scratch + start, min(group, padded - start), out + start * stored_bytes, scale_at)

    return subroutine(named_for(f"{source.name}_{stored.name}", copy_row if source == stored else round_row))


@functools.cache
def pack_kernel(source: WeightFormat, layout: Layout) -> Callable[..., None]:
    read_row = row_reader(source, layout.format)
    stored_bytes, scale_bytes = layout.format.bits // 8, layout.format.scale_dtype.itemsize
    element_bits = layout.together * layout.format.bits  # An element is a column's inputs that lie together.
    as_elements, per_word = pointer_to(types.Integer.from_bitwidth(element_bits, signed=False)), 32 // element_bits
    line_inputs = layout.line_inputs
    offset_bits = layout.dot.weight_offset * 0x01010101  # To add 128 to a byte is to flip its top bit.

    def pack(begin: int, end: int, part: int, scratch: Floats, rows: Words, inputs: int, linear: Words) -> None:
        """Strips [begin, end), 16 columns at a time. `rows` has each column's address, which is zero for padding."""
        lines = linear[LINES]
        padded = lines * line_inputs
        staged, stride = as_bytes(scratch + 2 * padded), padded * stored_bytes + CACHE_LINE
        for half in range(2 * begin, 2 * end):
            strip = half // 2
            for column in range(HALF):
                row = rows[half * HALF + column]
                scales = linear[SCALES] + strip * linear[SCALE_BYTES] + (half % 2 * HALF + column) * scale_bytes
                read_row(
                    as_bytes(row), inputs if row else 0, padded, staged + column * stride, as_bytes(scales), scratch
                )
            for word in range(2 * lines):
                plane = word % 2 * 2 + half % 2
                line = as_elements(linear[WEIGHT] + ((plane * linear[STRIPS] + strip) * lines + word // 2) * CACHE_LINE)
                for column in range(HALF):
                    elements = as_elements(staged + (column * stride + 4 * word))
                    for index in range(per_word):
                        line[index * HALF + column] = elements[index] ^ offset_bits

    return named_for(f"{source.name}_{layout.name}", pack)


class Packer:
    """Weights lie end to end on huge pages, because every step streams through all of them."""

    def __init__(self, run: Callable[..., None]) -> None:
        """`run(kernel, strips, scratch_floats, *arguments)` calls a kernel for all strips, on all threads."""
        self._run = run
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weights: Sequence[Weight], biases: Sequence[Tensor], gated: int, layout: Layout) -> Linear:
        """The weights have one format: the layout's, or one without groups that is to be rounded to it."""
        source, stored, inputs = weights[0].format, layout.format, weights[0].shape[1]
        matrices = [each.values if each.values.stride(1) == 1 else each.values.contiguous() for each in weights]
        addresses = join(list(map(row_addresses, matrices)), gated)
        strips, padded = len(addresses) // STRIP, inputs + -inputs % INPUT_ALIGNMENT
        scales = None
        if stored.group:
            scales = self._allocate((strips, -(-padded // stored.group), STRIP), stored.scale_dtype)
        if scales is not None and source == stored:
            given = join([each.scales for each in weights if each.scales is not None], gated)
            factor = FLOAT8_FACTOR if stored.kind == "float" else 1
            scales[:, : given.shape[1]] = torch.unflatten(given * factor, 0, (-1, STRIP)).transpose(1, 2)
        linear = Linear(
            format=stored,
            weight=self._allocate((PLANES, strips, padded // layout.line_inputs, CACHE_LINE), torch.uint8),
            scales=scales,
            bias=join([bias[:, None].float() for bias in biases], gated) if biases else None,
            inputs=inputs,
            outputs=len(matrices[0]) if gated else sum(map(len, matrices)),
            gated=gated,
        )
        scratch_floats = 2 * padded + HALF * (padded + CACHE_LINE)
        self._run(pack_kernel(source, layout), strips, scratch_floats, addresses, inputs, describe(linear))
        return linear

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._arena):
            self._arena = untouched((max(size, ARENA_BYTES),), torch.uint8, huge_pages=True)
        taken, self._arena = self._arena[:size], self._arena[size:]
        return taken.view(dtype).view(shape)
