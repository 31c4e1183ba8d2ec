"""Lays weights out for the Triton kernels. `dequantize.py` reads what this writes.

Whatever the file's format, a weight here is `level * scale + minimum`, with one float for each of the two.

Numbers of 8 bits or more lie in rows, as they come. Codes lie in blocks of 64 inputs, which are four runs of 16. The
low four bits of a block's codes fill eight 32-bit words. Word w has inputs 2w and 2w + 1 of every run: run r has the
r-th nibble of the word's low half, and of its high half. So one shift and one mask give a pair of 16-bit numbers, and
the tensor cores of every chip want all of a word's inputs in one thread.

Codes of 2 or 3 bits have only two low bits, so each of their words is folded to 16 bits. The high bits of codes of 3, 5
or 6 bits are folded in the same way, and lie apart.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from chairlift.kernels.devices import Device
from chairlift.kernels.weight import ROWS_AT_ONCE, Weight, cut_columns
from chairlift.kernels.weight_format import WeightFormat, ceil_div, round_up

BLOCK_INPUTS = 64
RUNS = 4
WORD_INPUTS = 8
BLOCK_WORDS = BLOCK_INPUTS // WORD_INPUTS
NIBBLE_BITS = 4
FOLDED_DTYPES = {4: torch.int32, 2: torch.uint16, 1: torch.uint8}  # By the bits in use in each nibble of a word.


def packed_format(stored: WeightFormat, dtype: torch.dtype) -> WeightFormat:
    """`dtype` is that of the activations. Beside codes a scale is a large part of what is read, so it is kept short."""
    takes_short_scales = dtype != torch.float32 and (stored.is_coded or stored.scale_dtype == torch.float16)
    return replace(
        stored,
        scale_dtype=torch.float16 if takes_short_scales else torch.float32,
        offset="none" if stored.offset == "none" else "minimum",
        super_dtype=None,
    )


def pack_scales(weights: Sequence[Weight], to: WeightFormat, device: Device) -> Tensor:
    """[outputs, groups, 1], or with each scale's minimum beside it, [outputs, groups, 2]."""
    outputs = sum(weight.shape[0] for weight in weights)
    groups = ceil_div(weights[0].shape[1], to.group)
    packed = device.zeros((outputs, groups, len(to.coefficients)), to.scale_dtype)
    for rows, weight in row_slices(weights):
        given = weight.without_super_groups().coefficients
        scales = given["scales"].float()
        packed[rows, :, 0] = scales
        if to.offset == "minimum":
            packed[rows, :, 1] = given["minimums"] if "minimums" in given else -scales * given["zero_points"]
    return packed


def pack_codes(weights: Sequence[Weight], device: Device) -> Tensor:
    """[bits, outputs, words] bytes, for `low_words` and `high_bits` to take apart."""
    bits = weights[0].format.bits
    low_count = count_low_bits(bits)
    outputs = sum(weight.shape[0] for weight in weights)
    inputs = round_up(weights[0].shape[1], BLOCK_INPUTS)
    packed = device.zeros((bits, outputs, inputs // WORD_INPUTS), torch.uint8)
    for rows, weight in row_slices(weights):
        codes = cut_columns(weight.unpacked().values, 0, inputs)
        low_words(packed)[rows] = fold(to_words(codes & 2**low_count - 1), low_count)
        if bits > low_count:
            high_bits(packed)[rows] = fold(to_words(codes >> low_count), bits - low_count)
    return packed


def count_low_bits(bits: int) -> int:
    return NIBBLE_BITS if bits >= NIBBLE_BITS else 2


def low_words(packed: Tensor) -> Tensor:
    """[outputs, words]: for each word, the low bits of its eight codes."""
    return as_folded_words(packed[: count_low_bits(len(packed))])


def high_bits(packed: Tensor) -> Tensor:
    """[outputs, words]: for each word, the bits that its eight codes have above their low bits."""
    return as_folded_words(packed[count_low_bits(len(packed)) :])


def as_folded_words(part: Tensor) -> Tensor:
    bits, outputs, _ = part.shape
    return part.view(outputs, -1).view(FOLDED_DTYPES[bits])


def to_words(nibbles: Tensor) -> Tensor:
    """From [outputs, inputs] uint8 to [outputs, words] int32."""
    blocks = nibbles.reshape(len(nibbles), -1, RUNS, BLOCK_WORDS, 2)
    by_word = blocks.permute(0, 1, 3, 4, 2).flatten(1)
    return (by_word[:, ::2] | by_word[:, 1::2] << 4).view(torch.int32)


def fold(words: Tensor, bits: int) -> Tensor:
    """Each nibble has only this many bits in use. The word's upper parts move into the gaps of its lowest part."""
    folded = torch.zeros_like(words)
    for part in range(NIBBLE_BITS // bits):
        folded |= words >> (part * (WORD_INPUTS - 1) * bits)
    return folded


def row_slices(weights: Sequence[Weight]) -> list[tuple[slice, Weight]]:
    """A few rows at a time, which bounds the temporary copies. Each comes with its place among the rows of all."""
    slices = []
    first = 0
    for weight in weights:
        for start in range(0, weight.shape[0], ROWS_AT_ONCE):
            count = min(ROWS_AT_ONCE, weight.shape[0] - start)
            slices.append((slice(first, first + count), weight.rows(start, count)))
            first += count
    return slices
