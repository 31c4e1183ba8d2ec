"""Lays weights out for the Triton kernels. `dequantize.py` reads what this module writes.

Whatever the file's format, a weight here is `level * scale + minimum`, where the level is the quantized number. Each
group of inputs (matrix columns) has one float for its scale, and perhaps one for its minimum. A level of 8 bits or more
is stored as it is, in row-major order. A narrower level is stored as a "code" of 2 to 6 bits.

Codes lie in blocks of 64 inputs, and a block is four "runs" of 16 consecutive inputs. The low four bits of a block's
codes fill eight 32-bit words. Word w holds inputs 2w and 2w + 1 of every run: for run r, they are nibble r of the
word's low half and nibble r of its high half. So one shift and one mask give a pair of 16-bit numbers. The layout also
suits the tensor cores of every chip, which need all eight inputs of a word in the same thread.

Codes of 2 or 3 bits use only two bits of each nibble, so `fold` shrinks each of their words to 16 bits. The remaining
high bits of codes of 3, 5 or 6 bits are folded in the same way, and are stored after all the low bits.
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
FOLDED_DTYPES = {4: torch.int32, 2: torch.uint16, 1: torch.uint8}  # The key is how many bits of each nibble are in use.


def packed_format(stored: WeightFormat, dtype: torch.dtype) -> WeightFormat:
    """The format in which the GPU keeps weights of the `stored` format, for activations of this `dtype`.

    The scales of codes are float16, because they are a large share of the bytes that a matrix multiplication reads.
    """
    has_float16_scales = dtype != torch.float32 and (stored.is_coded or stored.scale_dtype == torch.float16)
    return replace(
        stored,
        scale_dtype=torch.float16 if has_float16_scales else torch.float32,
        offset="none" if stored.offset == "none" else "minimum",
        super_dtype=None,
    )


def pack_scales(weights: Sequence[Weight], to: WeightFormat, device: Device) -> Tensor:
    """Returns [outputs, groups, 1], or [outputs, groups, 2] if each scale has a minimum beside it."""
    outputs = sum(weight.shape[0] for weight in weights)
    groups = ceil_div(weights[0].shape[1], to.group)
    packed = device.zeros((outputs, groups, len(to.coefficients)), to.scale_dtype)
    for rows, weight in row_slices(weights):
        source = weight.without_super_groups().coefficients
        scales = source["scales"].float()
        packed[rows, :, 0] = scales
        if to.offset == "minimum":
            packed[rows, :, 1] = source["minimums"] if "minimums" in source else -scales * source["zero_points"]
    return packed


def pack_codes(weights: Sequence[Weight], device: Device) -> Tensor:
    """Returns bytes for `low_words` and `high_bits` to read. Their shape, [bits, outputs, words], is not a layout."""
    bits = weights[0].format.bits
    low_bit_count = count_low_bits(bits)
    outputs = sum(weight.shape[0] for weight in weights)
    inputs = round_up(weights[0].shape[1], BLOCK_INPUTS)
    packed = device.zeros((bits, outputs, inputs // WORD_INPUTS), torch.uint8)
    for rows, weight in row_slices(weights):
        codes = cut_columns(weight.unpacked().values, 0, inputs)
        low_words(packed)[rows] = fold(to_words(codes & 2**low_bit_count - 1), low_bit_count)
        if bits > low_bit_count:
            high_bits(packed)[rows] = fold(to_words(codes >> low_bit_count), bits - low_bit_count)
    return packed


def count_low_bits(bits: int) -> int:
    """How many of a code's `bits` are stored in `low_words`. The rest are in `high_bits`."""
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
    """Packs [outputs, inputs] uint8 into [outputs, words] int32, in the layout that the module's docstring gives."""
    blocks = nibbles.reshape(len(nibbles), -1, RUNS, BLOCK_WORDS, 2)
    by_word = blocks.permute(0, 1, 3, 4, 2).flatten(1)
    return (by_word[:, ::2] | by_word[:, 1::2] << 4).view(torch.int32)


def fold(words: Tensor, bits: int) -> Tensor:
    """Shrinks words that use `bits` bits of each nibble, by moving the upper nibbles into the unused bits below."""
    folded = torch.zeros_like(words)
    for part in range(NIBBLE_BITS // bits):
        folded |= words >> (part * (WORD_INPUTS - 1) * bits)
    return folded


def row_slices(weights: Sequence[Weight]) -> list[tuple[slice, Weight]]:
    """Cuts the weights into pieces, to bound temporary copies. Each slice locates its piece in the stacked weights."""
    slices = []
    first = 0
    for weight in weights:
        for start in range(0, weight.shape[0], ROWS_AT_ONCE):
            count = min(ROWS_AT_ONCE, weight.shape[0] - start)
            slices.append((slice(first, first + count), weight.rows(start, count)))
            first += count
    return slices
