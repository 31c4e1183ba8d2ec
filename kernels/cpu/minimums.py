"""Writes and reads the six-bit minimums of Q4_K and Q5_K.

A section is 256 inputs that share a super-scale. It has a header, and then a record for each sum group. `layouts.py`
defines these terms. A section has eight sum groups, and a column has a scale and a minimum for each group.

These formats take no more memory than in their file, because the scales and minimums are packed by `six_bits.py`. The
packing works on whole blocks of 128 bytes, where a block has a 32-bit word for each column of the panel:

    block 0      The end of the header. A column's word has the minimums of groups 0 to 3.
    blocks 1, 2  The eight records, each with a byte for each column's scale.
    top bits     The top two bits of all those bytes make a fourth block, with the minimums of groups 4 to 7.
"""

from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from chairlift.kernels.cpu.codegen.intrinsics import INT32, INT64, emit_load
from chairlift.kernels.cpu.codegen.loops import Constants
from chairlift.kernels.cpu.layouts import PANEL, WORD_BYTES, Layout
from chairlift.kernels.cpu.six_bits import SIX_BIT_WORDS, emit_six_bit_quad, fourth_quad_bits

SECTION_GROUPS = 8
QUAD_GROUPS = 4  # A quad is the minimums of this many groups, one in each byte of a word.
BLOCK_BYTES = PANEL * WORD_BYTES


def pack_minimums(minimums: Tensor, coefficients: Tensor, layout: Layout) -> None:
    """`minimums` is [panels * 32, groups] of int8. `coefficients` is [panels, bytes], and already has the scales."""
    panels = len(coefficients)
    padded = torch.nn.functional.pad(minimums, (0, -minimums.shape[1] % SECTION_GROUPS))
    first_quads, second_quads = padded.view(torch.int32).view(panels, PANEL, -1, 2).permute(3, 0, 2, 1).contiguous()
    sections = coefficients.view(panels, -1, layout.section_bytes)
    blocks = torch.split(sections[..., layout.header.starts["minimums"] :].view(torch.int32), PANEL, dim=-1)
    blocks[0].copy_(first_quads)
    for index, block in enumerate(blocks):
        block |= fourth_quad_bits(second_quads, index)


def emit_minimum_quads(
    builder: Any, layout: Layout, constants: Constants, header: Any, column: Any, lanes: int, quad: int
) -> Any:
    """The minimums of groups 0 to 3 (`quad` 0) or 4 to 7, for `lanes` columns from `column` on. A lane is a column."""
    first_block = builder.gep(header, [INT64(layout.header.starts["minimums"])])
    first_word = builder.gep(first_block, [builder.mul(column, INT64(WORD_BYTES))])

    def read_block(index: int) -> Any:
        return emit_load(builder, builder.gep(first_word, [INT64(index * BLOCK_BYTES)]), ir.VectorType(INT32, lanes))

    return emit_six_bit_quad(builder, constants, read_block, SIX_BIT_WORDS if quad else 0)
