"""Turns the blocks of GGUF's quantized types into `Weight`s.

A block holds a small integer, called a code, for each weight, and the coefficients that the codes share: scales,
minimums, and super-scales that multiply the scales. For most types, the codes stay packed as stored.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from gguf import quants
from torch import Tensor

from chairlift.engine.weights.gguf.tensors import TensorType
from chairlift.engine.weights.readers.gguf.grids import GRID_LAYOUTS
from chairlift.engine.weights.readers.quantized import MXFP4, NVFP4
from chairlift.kernels.bit_packing import BitField, BitPacking
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import INT8, LONGEST_GROUP, SUPER_GROUP, WeightFormat, ceil_div

Coefficients = dict[str, Tensor]

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
IQ4_LEVELS = quants.IQ4_NL.kvalues
TERNARY = WeightFormat("table", 2, group=LONGEST_GROUP, scale_dtype=torch.float16, table=(-1, 0, 1, 2))
Q3_K_SCALES = BitPacking(block_inputs=16, block_bytes=12, fields=(BitField(4, run=8), BitField(2, run=4, start=8)))
IQ4_XS_SCALES = BitPacking(block_inputs=8, block_bytes=6, fields=(BitField(4, start=2), BitField(2, start=0)))


def float16_at(blocks: Tensor, byte: int) -> Tensor:
    return blocks[..., byte : byte + 2].view(torch.float16)


def read_scale(blocks: Tensor) -> Coefficients:
    return {"scales": float16_at(blocks, 0)}


def read_scale_and_minimum(blocks: Tensor) -> Coefficients:
    return {"scales": float16_at(blocks, 0), "minimums": float16_at(blocks, 2)}


def read_q4_k_scales(blocks: Tensor) -> Coefficients:
    """In Q4_K and Q5_K, eight scales and eight minimums, of 6 bits each, lie in 12 bytes.

    Scales 0-3 and minimums 0-3 have a byte each. Numbers 4-7 have their low bits in the final four bytes, and their
    high bits in the top two bits of the first eight bytes. The bytes are handled as int32s, which is much faster.
    """
    super_pair, scales, minimums, low_bits = blocks[..., :16].view(torch.int32).movedim(-1, 0).contiguous()
    super_scales, super_minimums = super_pair[..., None].view(torch.float16).unbind(-1)

    def six_bits(first_four: Tensor, low: Tensor) -> Tensor:
        last_four = (low & 0x0F0F0F0F) | (first_four >> 2 & 0x30303030)
        return torch.stack([first_four & 0x3F3F3F3F, last_four], -1).view(torch.int8)

    return {
        "scales": six_bits(scales, low_bits),
        "minimums": six_bits(minimums, low_bits >> 4),
        "super_scales": super_scales,
        "super_minimums": -super_minimums,  # GGUF subtracts the minimums, and our kernels add them.
    }


def read_q6_k_scales(blocks: Tensor) -> Coefficients:
    return {"scales": blocks[..., 192:208].view(torch.int8), "super_scales": float16_at(blocks, 208)}


def read_q3_k_scales(blocks: Tensor) -> Coefficients:
    codes = Q3_K_SCALES.unpack(blocks[..., 96:108].flatten(1))
    return {"scales": codes.view(torch.int8) - 32, "super_scales": float16_at(blocks, 108)}


def read_q2_k_scales(blocks: Tensor) -> Coefficients:
    pairs = blocks[..., :16]
    return {
        "scales": (pairs & 0xF).view(torch.int8),
        "minimums": (pairs >> 4).view(torch.int8),
        "super_scales": float16_at(blocks, 80),
        "super_minimums": -float16_at(blocks, 82),
    }


def read_ternary_scale(blocks: Tensor) -> Coefficients:
    """A block ends with its one scale. Our kernels' longest group is half a block, so the scale is repeated."""
    return {"scales": float16_at(blocks, blocks.shape[-1] - 2).expand(-1, -1, 2)}


def read_nvfp4_scales(blocks: Tensor) -> Coefficients:
    """The scales are FP8, but the byte for NaN means zero. Super-scales of 0.5 undo our doubled FP4 values."""
    rows, row_blocks, _ = blocks.shape
    scales = blocks[..., :4].masked_fill(blocks[..., :4] == 0x7F, 0)
    super_groups = ceil_div(row_blocks * 4 * NVFP4.group, SUPER_GROUP)
    return {
        "scales": scales.flatten(1).view(torch.float8_e4m3fn),
        "super_scales": torch.full((rows, super_groups), 0.5),
    }


def read_iq4_xs_scales(blocks: Tensor) -> Coefficients:
    codes = IQ4_XS_SCALES.unpack(blocks[..., 2:8].flatten(1))
    return {"scales": codes.view(torch.int8) - 32, "super_scales": float16_at(blocks, 0)}


def read_exponent(blocks: Tensor) -> Coefficients:
    """The scale is 2 ** (byte - 127), halved because `FLOAT4_LEVELS` holds twice the true FP4 values."""
    return {"scales": torch.exp2(blocks[..., 0].float() - 128).bfloat16()}


class BlockLayout(NamedTuple):
    """Where a GGUF type's codes lie in a block's bits, and how its coefficients are read."""

    format: WeightFormat
    fields: tuple[BitField, ...]
    read_coefficients: Callable[[Tensor], Coefficients]  # Takes the file's bytes as [rows, blocks, bytes].


LAYOUTS = {
    "Q8_0": BlockLayout(INT8, (BitField(8, run=32, start=2),), read_scale),
    "Q4_0": BlockLayout(
        WeightFormat("int", 4, group=32, scale_dtype=torch.float16),
        (BitField(4, run=16, start=2),),
        read_scale,
    ),
    "Q4_1": BlockLayout(
        WeightFormat("uint", 4, group=32, scale_dtype=torch.float16, offset="minimum"),
        (BitField(4, run=16, start=4),),
        read_scale_and_minimum,
    ),
    "Q5_0": BlockLayout(
        WeightFormat("int", 5, group=32, scale_dtype=torch.float16),
        (BitField(4, run=16, start=6), BitField(1, start=2)),
        read_scale,
    ),
    "Q5_1": BlockLayout(
        WeightFormat("uint", 5, group=32, scale_dtype=torch.float16, offset="minimum"),
        (BitField(4, run=16, start=8), BitField(1, start=4)),
        read_scale_and_minimum,
    ),
    "Q4_K": BlockLayout(
        WeightFormat("uint", 4, group=32, scale_dtype=torch.int8, offset="minimum", super_dtype=torch.float16),
        (BitField(4, run=32, start=16),),
        read_q4_k_scales,
    ),
    "Q5_K": BlockLayout(
        WeightFormat("uint", 5, group=32, scale_dtype=torch.int8, offset="minimum", super_dtype=torch.float16),
        (BitField(4, run=32, start=48), BitField(1, run=32, start=16)),
        read_q4_k_scales,
    ),
    "Q6_K": BlockLayout(
        WeightFormat("int", 6, group=16, scale_dtype=torch.int8, super_dtype=torch.float16),
        (BitField(4, run=64, start=0), BitField(2, run=32, start=128)),
        read_q6_k_scales,
    ),
    "Q3_K": BlockLayout(
        WeightFormat("int", 3, group=16, scale_dtype=torch.int8, super_dtype=torch.float16),
        (BitField(2, run=32, start=32), BitField(1, run=32, start=0)),
        read_q3_k_scales,
    ),
    "Q2_K": BlockLayout(
        WeightFormat("uint", 2, group=16, scale_dtype=torch.int8, offset="minimum", super_dtype=torch.float16),
        (BitField(2, run=32, start=16),),
        read_q2_k_scales,
    ),
    "IQ4_NL": BlockLayout(
        WeightFormat("table", 4, group=32, scale_dtype=torch.float16, table=IQ4_LEVELS),
        (BitField(4, run=16, start=2),),
        read_scale,
    ),
    "IQ4_XS": BlockLayout(
        WeightFormat("table", 4, group=32, scale_dtype=torch.int8, super_dtype=torch.float16, table=IQ4_LEVELS),
        (BitField(4, run=16, start=8),),
        read_iq4_xs_scales,
    ),
    "MXFP4": BlockLayout(MXFP4, (BitField(4, run=16, start=1),), read_exponent),
    "NVFP4": BlockLayout(NVFP4, (BitField(4, run=8, start=4),), read_nvfp4_scales),
    "TQ2_0": BlockLayout(TERNARY, (BitField(2, run=32),), read_ternary_scale),
    "Q2_0": BlockLayout(replace(TERNARY, group=64), (BitField(2, start=2),), read_scale),
    "Q1_0": BlockLayout(replace(TERNARY, table=(-1, 1, 0, 0)), (BitField(1, start=2),), read_scale),
}
FORMATS = {name: layout.format for name, layout in (LAYOUTS | GRID_LAYOUTS).items()} | {"TQ1_0": TERNARY}


def read_base_3_codes(blocks: Tensor) -> Tensor:
    """TQ1_0's codes. A byte is a fraction of 256, whose first four or five digits in base 3 are codes.

    Multiplying a byte by 3 drops its first digit, because the product wraps.
    """
    runs = [(blocks[..., :32], 5), (blocks[..., 32:48], 5), (blocks[..., 48:52], 4)]
    fractions = torch.cat([run * 3**digit for run, digits in runs for digit in range(digits)], -1)
    return ((fractions > 256 // 3).view(torch.uint8) + (fractions > 2 * 256 // 3)).flatten(1)


def as_weight(rows: Tensor, tensor_type: TensorType) -> Weight:
    """`rows` is the file's bytes, as [rows, bytes]."""
    name = tensor_type.name
    if name in FLOAT_TYPES:
        return Weight.dense(rows.view(FLOAT_TYPES[name]))
    blocks = rows.view(len(rows), -1, tensor_type.block_bytes)
    if name in GRID_LAYOUTS:
        return GRID_LAYOUTS[name].read(blocks)
    if name == "TQ1_0":
        return Weight(TERNARY, read_base_3_codes(blocks), read_ternary_scale(blocks)["scales"].flatten(1))
    layout = LAYOUTS[name]
    coefficients: dict[str, Any] = {kind: each.flatten(1) for kind, each in layout.read_coefficients(blocks).items()}
    packing = BitPacking(tensor_type.block_inputs, tensor_type.block_bytes, layout.fields)
    return Weight(layout.format, rows, packing=packing, **coefficients)
