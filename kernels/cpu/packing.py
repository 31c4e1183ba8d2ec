"""Puts matrices into their layouts, once, as they are loaded. Weights that become integers are quantized on the way."""

import functools
from collections.abc import Callable, Sequence

import torch
from numba import types
from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import named_for, subroutine
from chairlift.kernels.cpu.codegen.intrinsics import LANES, as_bytes, copy_bytes, pointer_to, zero_bytes
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats, Words
from chairlift.kernels.cpu.codegen.vectors import store
from chairlift.kernels.cpu.dequantize import FLOAT8_FACTOR, float32_reader
from chairlift.kernels.cpu.layouts import (
    CACHE_LINE,
    HALF_PANEL,
    K_ALIGNMENT,
    K_STEPS,
    PANEL,
    PLANES,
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
from chairlift.kernels.cpu.quantize import weights_to_int8, weights_to_int16
from chairlift.kernels.cpu.recorder import Recorder, fixed_count
from chairlift.kernels.devices import untouched
from chairlift.kernels.formats import Weight, WeightFormat, ceil_div, round_up
from chairlift.kernels.interface import Linear

ARENA_BYTES = 1 << 26
PANELS_IN_A_TASK = 4


def in_panel_order(parts: Sequence[Tensor], gated: int) -> Tensor:
    """Join [outputs, n] matrices, padded to whole panels. A gated panel holds 16 gates, then the 16 that they gate."""
    if gated:
        halves = [torch.unflatten(pad_rows(part, HALF_PANEL), 0, (-1, HALF_PANEL)) for part in parts]
        return torch.stack(halves, dim=1).flatten(0, 2)
    return pad_rows(torch.cat(list(parts)), PANEL)


def pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, 0, -len(tensor) % multiple))


def row_addresses(matrix: Tensor) -> Tensor:
    """[rows, 1]"""
    row_bytes = matrix.stride(0) * matrix.itemsize
    return (matrix.data_ptr() + torch.arange(len(matrix)) * row_bytes)[:, None]


@functools.cache
def column_converter(source: WeightFormat, layout: Layout) -> Callable[..., None]:
    """Writes one output's weights in the layout's format, in input order, and padded with zeros."""
    source_bytes = source.bits // 8
    stored_bytes = layout.format.bits // 8
    read_float32 = float32_reader(source)
    group = layout.format.group
    group_scale_bytes = layout.group_scale_bytes
    quantize_group = weights_to_int8 if layout.format.bits == 8 else weights_to_int16

    def copy_column(given: Bytes, inputs: int, padded: int, out: Bytes, scales: Bytes, scratch: Floats) -> None:
        copy_bytes(out, given, inputs * source_bytes)
        zero_bytes(out + inputs * source_bytes, (padded - inputs) * source_bytes)

    def quantize_column(given: Bytes, inputs: int, padded: int, out: Bytes, scales: Bytes, scratch: Floats) -> None:
        if inputs < padded:
            longer = as_bytes(scratch + padded)
            copy_bytes(longer, given, inputs * source_bytes)
            zero_bytes(longer + inputs * source_bytes, (padded - inputs) * source_bytes)
            given = longer
        for k in range(0, padded, LANES):
            store(scratch + k, read_float32(given + k * source_bytes))
        for start in range(0, padded, group):
            scale_at = scales + start // group * group_scale_bytes
            quantize_group(scratch + start, min(group, padded - start), out + start * stored_bytes, scale_at)

    convert_column = copy_column if source == layout.format else quantize_column
    return subroutine(named_for(f"{source.name}_{layout.name}", convert_column))


@functools.cache
def pack_kernel(source: WeightFormat, layout: Layout) -> Callable[..., None]:
    convert_column = column_converter(source, layout)
    stored_bytes = layout.format.bits // 8
    scale_bytes = layout.format.scale_dtype.itemsize
    step_inputs = layout.step_inputs
    as_elements = pointer_to(types.Integer.from_bitwidth(8 * layout.element_bytes, signed=False))
    word_elements = WORD_BYTES // layout.element_bytes
    offset_bits = layout.dot.weight_offset * 0x01010101  # To add 128 to a byte is to flip its top bit.

    def pack(begin: int, end: int, part: int, scratch: Floats, addresses: Words, inputs: int, weight: Words) -> None:
        """Panels [begin, end). `addresses` has where each output's weights are, or zero if it is padding.

        Half a panel at a time is converted into scratch memory, and then spread over its cache lines.
        """
        k_steps = weight[K_STEPS]
        padded = k_steps * step_inputs
        staged = as_bytes(scratch + 2 * padded)  # `convert_column` uses what comes before.
        staged_stride = padded * stored_bytes + CACHE_LINE
        for half in range(2 * begin, 2 * end):
            panel = half // 2
            first_column = half % 2 * HALF_PANEL
            for column in range(HALF_PANEL):
                address = addresses[half * HALF_PANEL + column]
                convert_column(
                    given=as_bytes(address),
                    inputs=inputs if address else 0,
                    padded=padded,
                    out=staged + column * staged_stride,
                    scales=as_bytes(scales_address(weight, panel) + (first_column + column) * scale_bytes),
                    scratch=scratch,
                )
            for word in range(STEP_WORDS * k_steps):
                line = as_elements(line_address(weight, plane_of(word, first_column), panel, word // STEP_WORDS))
                for column in range(HALF_PANEL):
                    elements = as_elements(staged + (column * staged_stride + word * WORD_BYTES))
                    for element in range(word_elements):
                        line[place_in_line(element, column)] = elements[element] ^ offset_bits

    return named_for(f"{source.name}_{layout.name}", pack)


class Packer:
    """Packed weights lie end to end on huge pages, because every step streams through all of them."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weights: Sequence[Weight], biases: Sequence[Tensor], gated: int, layout: Layout) -> Linear:
        """The weights have one format: the layout's, or one without groups that is to be quantized to it."""
        inputs = weights[0].shape[1]
        padded = round_up(inputs, K_ALIGNMENT)
        matrices = [each.values if each.values.stride(1) == 1 else each.values.contiguous() for each in weights]
        addresses = in_panel_order([row_addresses(matrix) for matrix in matrices], gated)
        panels = len(addresses) // PANEL
        scales = self._scales(weights, gated, layout.format, panels, padded) if layout.format.group else None
        linear = Linear(
            format=layout.format,
            weight=self._allocate((PLANES, panels, padded // layout.step_inputs, CACHE_LINE), torch.uint8),
            scales=scales,
            bias=in_panel_order([bias[:, None].float() for bias in biases], gated) if biases else None,
            inputs=inputs,
            outputs=len(matrices[0]) if gated else sum(map(len, matrices)),
            gated=gated,
        )
        scratch_floats = 2 * padded + HALF_PANEL * (padded + CACHE_LINE)
        self._recorder.run_now(
            pack_kernel(weights[0].format, layout),
            Grid(fixed_count(panels), PANELS_IN_A_TASK, scratch_floats=scratch_floats),
            addresses=addresses,
            inputs=inputs,
            weight=descriptor_of(linear),
        )
        return linear

    def _scales(self, weights: Sequence[Weight], gated: int, stored: WeightFormat, panels: int, padded: int) -> Tensor:
        """[panels, groups, 32]: the weights' own if they come quantized. If not, the kernel fills them in."""
        scales = self._allocate((panels, ceil_div(padded, stored.group), PANEL), stored.scale_dtype)
        if weights[0].format == stored:
            given = in_panel_order([each.scales for each in weights if each.scales is not None], gated)
            factor = FLOAT8_FACTOR if stored.kind == "float" else 1
            scales[:, : given.shape[1]] = torch.unflatten(given * factor, 0, (-1, PANEL)).transpose(1, 2)
        return scales

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._arena):
            self._arena = untouched((max(size, ARENA_BYTES),), torch.uint8, huge_pages=True)
        taken = self._arena[:size]
        self._arena = self._arena[size:]
        return taken.view(dtype).view(shape)
