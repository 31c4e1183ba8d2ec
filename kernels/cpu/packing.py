"""Puts matrices into their layouts, once, as they are loaded. `layouts.py` defines the terms.

Float weights that are to be stored as integers are quantized on the way.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from numba import types
from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import inlined, named_for
from chairlift.kernels.cpu.codegen.intrinsics import as_bytes, pointer_to
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats, Longs
from chairlift.kernels.cpu.codes import EACH_BYTE, code_spreader
from chairlift.kernels.cpu.column_converters import SourceFormat, column_converter
from chairlift.kernels.cpu.dequantize import FLOAT8_FACTOR
from chairlift.kernels.cpu.layouts import (
    CACHE_LINE,
    HALF_PANEL,
    K_ALIGNMENT,
    K_STEPS,
    PANEL,
    PLANE_GAP,
    STEP_WORDS,
    WORD_BYTES,
    Layout,
    descriptor_of,
    line_address,
    place_in_line,
    plane_of,
    scales_address,
)
from chairlift.kernels.cpu.minimums import pack_minimums
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import Recorder, fixed_count
from chairlift.kernels.devices import lazy_zeros
from chairlift.kernels.interface import Linear
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import ceil_div, round_up

ARENA_BYTES = 1 << 26  # Memory for packed weights is mapped in pieces of at least this size.
PANELS_IN_A_TASK = 4


def in_panel_order(parts: Sequence[Tensor], gate_activation: int) -> Tensor:
    """Join [outputs, n] matrices, padded to whole panels. A gated panel has 16 gate, then 16 up outputs."""
    if gate_activation:
        halves = [torch.unflatten(pad_rows(part, HALF_PANEL), 0, (-1, HALF_PANEL)) for part in parts]
        return torch.stack(halves, dim=1).flatten(0, 2)
    return pad_rows(torch.cat(list(parts)), PANEL)


def pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, 0, -len(tensor) % multiple))


def row_addresses(matrix: Tensor) -> Tensor:
    """The address of each row, as [rows, 1]."""
    row_bytes = matrix.stride(0) * matrix.itemsize
    return (matrix.data_ptr() + torch.arange(len(matrix)) * row_bytes)[:, None]


def element_spreader(layout: Layout) -> Callable[..., None]:
    as_elements = pointer_to(types.Integer.from_bitwidth(8 * layout.element_bytes, signed=False))
    word_elements = WORD_BYTES // layout.element_bytes
    offset_bits = layout.weight_offset * EACH_BYTE  # The offset is 0 or 128, so an XOR can add it.

    @inlined
    def spread_elements(staged: Bytes, staged_stride: int, weight: Longs, panel: int, first_column: int) -> None:
        """Write half a panel into its planes. `staged` has a row of weights for each column."""
        for word in range(STEP_WORDS * weight[K_STEPS]):
            line = as_elements(line_address(weight, plane_of(word, first_column), panel, word // STEP_WORDS))
            for column in range(HALF_PANEL):
                elements = as_elements(staged + (column * staged_stride + word * WORD_BYTES))
                for element in range(word_elements):
                    line[place_in_line(element, column)] = elements[element] ^ offset_bits

    return spread_elements


@functools.cache
def pack_kernel(source: SourceFormat, layout: Layout) -> Callable[..., None]:
    convert_column = column_converter(source, layout)
    spread = code_spreader(layout) if layout.format.is_coded else element_spreader(layout)
    staged_bytes = layout.format.dtype.itemsize
    scale_bytes = layout.format.scale_dtype.itemsize
    step_inputs = layout.step_inputs

    def pack(begin: int, end: int, part: int, scratch: Floats, addresses: Longs, inputs: int, weight: Longs) -> None:
        """Pack panels [begin, end). `addresses` has the address of each output's weights, or zero for padding.

        Half a panel at a time is converted into scratch memory, and then spread over its cache lines.
        """
        padded = weight[K_STEPS] * step_inputs
        staged = as_bytes(scratch + 2 * padded)  # The scratch memory before this is for `convert_column`.
        staged_stride = padded * staged_bytes + CACHE_LINE
        for half in range(2 * begin, 2 * end):
            panel = half // 2
            first_column = half % 2 * HALF_PANEL
            for column in range(HALF_PANEL):
                address = addresses[half * HALF_PANEL + column]
                convert_column(
                    column=as_bytes(address),
                    inputs=inputs if address else 0,
                    padded=padded,
                    out=staged + column * staged_stride,
                    scales=as_bytes(scales_address(weight, panel) + (first_column + column) * scale_bytes),
                    scratch=scratch,
                )
            spread(staged, staged_stride, weight, panel, first_column)

    return named_for(f"{source.name}_{layout.name}", pack)


@functools.cache
def coefficient_kernel(item_bytes: int) -> Callable[..., None]:
    as_items = pointer_to(types.Integer.from_bitwidth(8 * item_bytes, signed=False))

    def pack_coefficient(
        begin: int,
        end: int,
        part: int,
        scratch: Floats,
        addresses: Longs,
        strides: Longs,
        offsets: Longs,
        count: int,
        weight: Longs,
    ) -> None:
        """Copy each output's `count` coefficients into its panel's sections. `offsets` is in bytes."""
        for output in range(begin * PANEL, end * PANEL):
            source_row = as_items(addresses[output])
            stride = strides[output]
            first = scales_address(weight, output // PANEL) + output % PANEL * item_bytes
            for index in range(count if addresses[output] else 0):
                as_items(first + offsets[index])[0] = source_row[index * stride]

    return named_for(str(item_bytes), pack_coefficient)


def coefficient_offsets(layout: Layout, name: str, count: int) -> Tensor:
    """For each group, the byte offset in a panel's sections of the first column's coefficient `name`."""
    index = torch.arange(count)
    if name in layout.header.starts:
        return index * layout.section_bytes + layout.header.starts[name]
    headers = index // (layout.section // layout.sum_group) + 1
    return headers * layout.header.size + index * layout.record.size + layout.record.starts[name]


class Packer:
    """Packed weights lie end to end on huge pages, because every step streams through all of them."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weights: Sequence[Weight], biases: Sequence[Tensor], gate_activation: int, layout: Layout) -> Linear:
        """The weights must all have the layout's format, or all have one float format, which is quantized here."""
        inputs = weights[0].shape[1]
        padded = round_up(inputs, K_ALIGNMENT)
        if inputs < padded:  # The kernel unpacks only whole vectors.
            weights = [weight.unpacked() for weight in weights]
        matrices = [each.values if each.values.stride(1) == 1 else each.values.contiguous() for each in weights]
        addresses = in_panel_order([row_addresses(matrix) for matrix in matrices], gate_activation)
        panels = len(addresses) // PANEL
        scale_bytes = ceil_div(padded, layout.section) * layout.section_bytes
        k_steps = padded // layout.step_inputs
        planes = self._allocate(layout.planes, panels * k_steps * CACHE_LINE + PLANE_GAP)[:, :-PLANE_GAP]
        linear = Linear(
            format=layout.format,
            weight=planes.view(layout.planes, panels, k_steps, CACHE_LINE),
            scales=self._allocate(panels, scale_bytes) if scale_bytes else None,
            bias=in_panel_order([bias[:, None].float() for bias in biases], gate_activation) if biases else None,
            inputs=inputs,
            outputs=len(matrices[0]) if gate_activation else sum(map(len, matrices)),
            gate_activation=gate_activation,
            order=None if weights[0].order is None else weights[0].order.clone(),
        )
        scratch_floats = 2 * padded + HALF_PANEL * (padded + CACHE_LINE)
        self._recorder.run_now(
            pack_kernel(SourceFormat(weights[0].format, weights[0].packing), layout),
            Grid(fixed_count(panels), PANELS_IN_A_TASK, scratch_floats=scratch_floats),
            addresses=addresses,
            inputs=inputs,
            weight=descriptor_of(linear),
        )
        for name in weights[0].coefficients:
            self._pack_coefficient(name, [each.coefficients[name] for each in weights], linear, layout)
        return linear

    def _pack_coefficient(self, name: str, parts: Sequence[Tensor], linear: Linear, layout: Layout) -> None:
        if name == "minimums" and layout.format.has_six_bit_coefficients:
            assert linear.scales is not None
            pack_minimums(in_panel_order(parts, linear.gate_activation), linear.scales, layout)
            return
        dtype = layout.format.coefficients[name].dtype
        parts = [part.to(dtype) if layout.format.is_integer else part.to(dtype) * FLOAT8_FACTOR for part in parts]
        count = parts[0].shape[1]
        self._recorder.run_now(
            coefficient_kernel(dtype.itemsize),
            Grid(fixed_count(linear.weight.shape[1]), PANELS_IN_A_TASK),
            addresses=in_panel_order([row_addresses(part) for part in parts], linear.gate_activation),
            strides=in_panel_order(
                [torch.full((len(part), 1), part.stride(1)) for part in parts], linear.gate_activation
            ),
            offsets=coefficient_offsets(layout, name, count),
            count=count,
            weight=descriptor_of(linear),
        )

    def _allocate(self, *shape: int) -> Tensor:
        """Allocate zeroed bytes that start at a cache line."""
        size = math.prod(shape)
        if size > len(self._arena):
            self._arena = lazy_zeros((max(size, ARENA_BYTES),), torch.uint8, huge_pages=True)
        allocated = self._arena[:size]
        self._arena = self._arena[round_up(size, CACHE_LINE) :]
        return allocated.view(shape)
