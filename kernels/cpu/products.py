"""Projections and embedding look-ups, on weights that are packed into strips of 32 outputs.

A packed weight keeps the checkpoint's own number format, and a product reads each of its planes front to back. A
gated strip holds 16 gate outputs and then the 16 up outputs that they multiply.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from chairlift.kernels.cpu.compiler import Bytes, Floats, Ints, subroutine
from chairlift.kernels.cpu.tile import (
    CACHE_LINE,
    HALF,
    PLANES,
    STRIP,
    multiply_bfloat16,
    multiply_float16,
    multiply_float32,
)
from chairlift.kernels.cpu.vectors import (
    LANES,
    as_floats,
    as_halves,
    exp,
    float_of_bits,
    float_of_half,
    is_null,
    load,
    maximum,
    splat,
    store,
)

FORMATS = (torch.bfloat16, torch.float16, torch.float32)
BFLOAT16, FLOAT16, FLOAT32 = range(len(FORMATS))
PREFETCH_BYTES = 512


def pad_to(tensor: Tensor, rows: int, columns: int = 1) -> Tensor:
    """Pad a matrix with zeros, up to multiples of the two counts."""
    padding = (0, -tensor.shape[1] % columns, 0, -tensor.shape[0] % rows)
    return torch.nn.functional.pad(tensor, padding) if any(padding) else tensor


def join(parts: Sequence[Tensor], gated: bool) -> Tensor:
    """Put [outputs, n] matrices into strip order."""
    if gated:
        halves = [torch.unflatten(pad_to(part, LANES), 0, (-1, LANES)) for part in parts]
        return torch.stack(halves, dim=1).flatten(0, 2)
    return pad_to(torch.cat(list(parts)) if len(parts) > 1 else parts[0], STRIP)


def pack_strips(weight: Tensor, allocate: Callable[[int], Tensor]) -> Tensor:
    """[outputs, inputs] -> [planes, strips, lines, one cache line], as `tile.Storage` locates them."""
    dtype, pair = weight.dtype, 4 // weight.itemsize
    weight = pad_to(weight, 1, pair * PLANES // 2)
    if dtype == torch.bfloat16:
        weight, pair = weight.view(torch.int32), 1
    pieces = weight.reshape(len(weight) // STRIP, 2, HALF, -1, PLANES // 2, pair).permute(4, 1, 0, 3, 5, 2)
    packed = allocate(weight.nbytes).view(weight.dtype).view(pieces.shape).copy_(pieces)
    return packed.view(dtype).flatten(4).flatten(0, 1)


@subroutine
def gate(sums: Floats, out: Floats) -> None:
    """out = silu(the strip's first half) * its second half"""
    x = load(sums)
    store(out, x / (exp(splat(0) - maximum(-80, x)) + 1) * load(sums + LANES))


def project(
    begin: int, end: int, part: int, scratch: Floats,
    x: Floats, x_stride: int, weight: Bytes, number_format: int, strips: int, lines: int, parts: int,
    bias: Floats, gated: int, out: Floats, out_stride: int,
) -> None:  # fmt: skip
    """Rows [begin, end) times one part's strips."""
    rows, left = end - begin, x + begin * x_stride
    plane = strips * lines * CACHE_LINE
    for strip in range(part * strips // parts, (part + 1) * strips // parts):
        right = weight + strip * lines * CACHE_LINE
        sums, stride = (scratch, STRIP) if gated else (out + (begin * out_stride + strip * STRIP), out_stride)
        operands = rows, left, x_stride, right, plane, CACHE_LINE, lines, PREFETCH_BYTES, sums, stride, False
        if number_format == BFLOAT16:
            multiply_bfloat16(*operands)
        elif number_format == FLOAT16:
            multiply_float16(*operands)
        else:
            multiply_float32(*operands)
        for row in range(rows):
            if not is_null(bias):
                for column in range(0, STRIP, LANES):
                    place = sums + (row * stride + column)
                    store(place, load(place) + load(bias + (strip * STRIP + column)))
            if gated:
                gate(sums + row * stride, out + ((begin + row) * out_stride + strip * LANES))


def embed(
    begin: int, end: int, part: int, scratch: Floats,
    weight: Bytes, number_format: int, strips: int, lines: int,
    rows: Ints, positions: Ints, token_table: Ints, table_stride: int, out: Floats, out_stride: int,
) -> None:  # fmt: skip
    """Read embeddings from a packed weight, so that a tied head is stored once."""
    for index in range(begin, end):
        token = token_table[rows[index] * table_stride + positions[index]]
        column = token % HALF
        for k in range(lines * PLANES // (2 if number_format == FLOAT32 else 1)):
            piece = k if number_format == FLOAT32 else k // 2
            plane = piece % (PLANES // 2) * 2 + token % STRIP // HALF
            line = weight + ((plane * strips + token // STRIP) * lines + piece // (PLANES // 2)) * CACHE_LINE
            if number_format == BFLOAT16:
                value = float_of_bits(as_halves(line)[2 * column + k % 2] << 16)
            elif number_format == FLOAT16:
                value = float_of_half(as_halves(line)[k % 2 * HALF + column])
            else:
                value = as_floats(line)[column]
            out[index * out_stride + k] = value
