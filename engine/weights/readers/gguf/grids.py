"""Decodes GGUF's IQ1, IQ2 and IQ3 types, without rounding, to codes: small indices into a table of weight values.

A block of these types holds indices into a grid, which is a fixed list of vectors of 4 or 8 weights. A grid lookup
inside a matrix product is slow, so it is done once, here. All of a grid's vectors are made of the same few values,
called levels, so each weight becomes a code of 2 to 4 bits. The grids come from the `gguf` package.

Each decoder takes the file's bytes as [rows, blocks, bytes].
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gguf import quants
from torch import Tensor

from chairlift.kernels.bit_packing import NIBBLES
from chairlift.kernels.weight import Weight, concatenate
from chairlift.kernels.weight_format import WeightFormat, ceil_div

BLOCKS_AT_ONCE = 4096
EACH_NIBBLE = 0x1111_1111  # Multiplying a number by this repeats the number in all eight nibbles.
# For each byte: an int32 whose nibbles are that byte's bits.
BITS_AS_NIBBLES = torch.tensor([int(f"{byte:b}", 16) for byte in range(256)], dtype=torch.int32)
# For each seven bits: the byte that starts with them and has an even number of ones.
EVEN_PARITY = torch.tensor([bits | bits.bit_count() % 2 << 7 for bits in range(128)], dtype=torch.int32)


class DecodedBlocks(NamedTuple):
    codes: Tensor  # Integers with one code in each nibble.
    scales: Tensor  # An integer for each group of 16 or 32 weights.
    super_scales: Tensor  # A float for each block of 256 weights. A weight is level * scale * super-scale.


class GridLayout(NamedTuple):
    format: WeightFormat
    decode: Callable[[Tensor], DecodedBlocks]

    def read(self, blocks: Tensor) -> Weight:
        """A few rows are decoded at a time, so that the temporary tensors stay in the processor's cache."""
        rows_at_once = ceil_div(BLOCKS_AT_ONCE, blocks.shape[1])
        return concatenate([self._read_rows(rows) for rows in torch.split(blocks, rows_at_once)])

    def _read_rows(self, blocks: Tensor) -> Weight:
        codes, scales, super_scales = (each.flatten(1) for each in self.decode(blocks))
        return Weight(
            self.format, codes.view(torch.uint8), scales.to(torch.int8), super_scales=super_scales, packing=NIBBLES
        )


def numbers_at(blocks: Tensor, start: int, end: int, dtype: torch.dtype) -> Tensor:
    """Bytes `start` to `end` of each block, as `dtype`. They are copied, because they may be unaligned."""
    return blocks[..., start:end].clone(memory_format=torch.contiguous_format).view(dtype)


def block_scales(blocks: Tensor) -> Tensor:
    return numbers_at(blocks, 0, 2, torch.float16).float()


def split_bits(numbers: Tensor, width: int, count: int) -> Tensor:
    """Replaces each number by its lowest `count` fields of `width` bits, as int32, which torch shifts fastest."""
    numbers = numbers.int()
    return torch.stack([numbers >> (index * width) for index in range(count)], -1).flatten(-2) & ((1 << width) - 1)


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.int().flatten()).view(indices.shape)


def join_nibbles(nibbles: Tensor) -> Tensor:
    """Packs each row of 4 or 8 nibbles into one integer."""
    pairs = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).to(torch.uint8)
    return pairs.view(torch.int32 if pairs.shape[1] == 4 else torch.int16).flatten()


@functools.cache
def grid_codes(grid_type: Any) -> Tensor:
    """An integer for each vector of the grid. Each nibble is the index of a weight's level in the list `grid_map`."""
    grid_type.init_grid()
    vectors = torch.tensor(grid_type.grid).reshape(grid_type.grid_shape)
    return join_nibbles(torch.searchsorted(torch.tensor(grid_type.grid_map), vectors))


def signed_codes(grid_type: Any, indices: Tensor, signs: Tensor) -> Tensor:
    """`signs` has a byte for each eight weights. A weight's sign becomes the top bit of its code."""
    sign_bit = (len(grid_type.grid_map) - 1).bit_length()
    return look_up(grid_codes(grid_type), indices).view(torch.int32) | look_up(BITS_AS_NIBBLES << sign_bit, signs)


def with_eighth_sign(signs: Tensor) -> Tensor:
    """Some types store only seven signs of eight. The eighth sign makes the count of negative weights even."""
    return look_up(EVEN_PARITY, signs)


def decode_scales(stored: Tensor) -> Tensor:
    """In every type, a stored group scale of n stands for 2n + 1."""
    return 2 * stored + 1


def decode_iq2_xxs(blocks: Tensor) -> DecodedBlocks:
    groups = numbers_at(blocks, 2, 66, torch.int32)
    indices = split_bits(groups[..., ::2], 8, 4)
    signs_and_scales = groups[..., 1::2]
    codes = signed_codes(quants.IQ2_XXS, indices, with_eighth_sign(split_bits(signs_and_scales, 7, 4)))
    return DecodedBlocks(codes, decode_scales(signs_and_scales >> 28 & 0xF), block_scales(blocks) / 8)


def decode_iq2_xs(blocks: Tensor) -> DecodedBlocks:
    vectors = numbers_at(blocks, 2, 66, torch.int16).int()
    codes = signed_codes(quants.IQ2_XS, vectors & 0x1FF, with_eighth_sign(vectors >> 9 & 0x7F))
    return DecodedBlocks(codes, decode_scales(split_bits(blocks[..., 66:74], 4, 2)), block_scales(blocks) / 8)


def decode_iq2_s(blocks: Tensor) -> DecodedBlocks:
    indices = blocks[..., 2:34] | split_bits(blocks[..., 66:74], 2, 4) << 8
    codes = signed_codes(quants.IQ2_S, indices, signs=blocks[..., 34:66])
    return DecodedBlocks(codes, decode_scales(split_bits(blocks[..., 74:82], 4, 2)), block_scales(blocks) / 8)


def decode_iq3_xxs(blocks: Tensor) -> DecodedBlocks:
    signs_and_scales = numbers_at(blocks, 66, 98, torch.int32)
    codes = signed_codes(quants.IQ3_XXS, blocks[..., 2:66], with_eighth_sign(split_bits(signs_and_scales, 7, 4)))
    return DecodedBlocks(codes, decode_scales(signs_and_scales >> 28 & 0xF), block_scales(blocks) / 4)


def decode_iq3_s(blocks: Tensor) -> DecodedBlocks:
    indices = blocks[..., 2:66] | split_bits(blocks[..., 66:74], 1, 8) << 8
    codes = signed_codes(quants.IQ3_S, indices, signs=blocks[..., 74:106])
    return DecodedBlocks(codes, decode_scales(split_bits(blocks[..., 106:110], 4, 2)), block_scales(blocks))


def decode_iq1_s(blocks: Tensor) -> DecodedBlocks:
    """All the weights of a group are shifted in one direction, up or down.

    Since v - shift = -(-v + shift), a group that is shifted down is stored with its vectors and its scale negated.
    Then every group is shifted up, and three levels are enough.
    """
    groups = numbers_at(blocks, 34, 50, torch.int16)
    indices = blocks[..., 2:34] | split_bits(groups, 3, 4) << 8
    is_shifted_down = groups < 0
    codes = torch.unflatten(look_up(grid_codes(quants.IQ1_S), indices), -1, (-1, 4))
    codes = torch.where(is_shifted_down[..., None], 2 * EACH_NIBBLE - codes, codes)
    scales = decode_scales(groups >> 12 & 7)
    return DecodedBlocks(codes, torch.where(is_shifted_down, -scales, scales), block_scales(blocks) / 8)


def decode_iq1_m(blocks: Tensor) -> DecodedBlocks:
    """Each vector has its own shift, in the top bit of its index. That bit becomes the top bit of its codes."""
    shifted_up = grid_codes(quants.IQ1_M)
    indices = blocks[..., :32] | split_bits(blocks[..., 32:48], 4, 2) << 8
    codes = look_up(torch.cat([shifted_up, shifted_up | 4 * EACH_NIBBLE]), indices)
    scales = numbers_at(blocks, 48, 56, torch.int16)
    # The top nibbles of those four numbers make up the block's float16 scale.
    super_scales = join_nibbles((scales >> 12 & 0xF).view(-1, 4)).view(torch.float16).view(len(blocks), -1)
    return DecodedBlocks(codes, decode_scales(split_bits(scales, 3, 4)), super_scales.float() / 8)


def table_format(levels: tuple[int, ...], group: int) -> WeightFormat:
    """The super-scales are float32, because a small float16 that is divided by 8 would lose bits."""
    bits = (len(levels) - 1).bit_length()
    return WeightFormat("table", bits, group, scale_dtype=torch.int8, super_dtype=torch.float32, table=levels)


def with_negatives(magnitudes: tuple[int, ...]) -> tuple[int, ...]:
    return (*magnitudes, *(-each for each in magnitudes))


# The zeros below only pad a table's length to a power of two. No weight has the level zero.
IQ2_LEVELS = with_negatives((*quants.IQ2_S.grid_map, 0))
# An IQ1 weight is -1, 0 or 1, shifted by an eighth. The levels below count in eighths.
IQ1_SHIFTED_UP = (-7, 1, 9, 0)
IQ1_SHIFTED_DOWN = (-9, -1, 7, 0)

GRID_LAYOUTS = {
    "IQ3_S": GridLayout(table_format(with_negatives(quants.IQ3_S.grid_map), group=32), decode_iq3_s),
    "IQ3_XXS": GridLayout(table_format(with_negatives(quants.IQ3_XXS.grid_map), group=32), decode_iq3_xxs),
    "IQ2_S": GridLayout(table_format(IQ2_LEVELS, group=16), decode_iq2_s),
    "IQ2_XS": GridLayout(table_format(IQ2_LEVELS, group=16), decode_iq2_xs),
    "IQ2_XXS": GridLayout(table_format(IQ2_LEVELS, group=32), decode_iq2_xxs),
    "IQ1_M": GridLayout(table_format(IQ1_SHIFTED_UP + IQ1_SHIFTED_DOWN, group=16), decode_iq1_m),
    "IQ1_S": GridLayout(table_format(IQ1_SHIFTED_UP, group=32), decode_iq1_s),
}
