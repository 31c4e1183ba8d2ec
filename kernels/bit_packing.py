"""Describes how a checkpoint packs each weight's bits, so that its bytes can go to the kernels unchanged.

A "number" is one quantized weight. An "input" is a column of the weight matrix.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class BitField(NamedTuple):
    """Where a block keeps one group of bits, such as the low four, of each of its numbers.

    The first `run` numbers have those bits in the lowest bits of `run` consecutive bytes, and the next `run` numbers in
    the next bits of the same bytes. When those bytes are full, the following bytes are filled in the same way. So with
    4 bits and a run of 16, byte i holds number i in its low nibble, and number 16 + i in its high nibble.
    """

    bits: int  # 1, 2, 4 or 8.
    run: int = 1
    start: int = 0  # The block's byte at which the field begins.

    def locate(self, index: int) -> tuple[int, int]:
        """The byte that holds this field of the block's index-th number, and the field's lowest bit in that byte."""
        run_index, within_run = divmod(index, self.run)
        full_runs, bit = divmod(run_index * self.bits, 8)
        return self.start + full_runs * self.run + within_run, bit


@dataclass(frozen=True)
class BitPacking:
    """A row of weights is stored as whole blocks. Bytes outside the fields, such as scales, are skipped."""

    block_inputs: int  # The number of weights in a block, which is a power of two.
    block_bytes: int
    fields: tuple[BitField, ...]  # Ordered from a number's lowest bits to its highest.

    def unpack(self, rows: Tensor) -> Tensor:
        """Turn [rows, bytes] into [rows, inputs], with one number in each byte. Both are uint8."""
        blocks = rows.reshape(-1, self.block_bytes)
        numbers = blocks.new_zeros(len(blocks), self.block_inputs)
        for field in reversed(self.fields):
            end = field.start + self.block_inputs * field.bits // 8
            runs = blocks[:, field.start : end].reshape(len(blocks), -1, 1, field.run)
            shifts = torch.arange(0, 8, field.bits, dtype=torch.uint8, device=rows.device)
            bits = (runs >> shifts[:, None]) & (2**field.bits - 1)
            numbers = (numbers << field.bits) | bits.flatten(1)
        return numbers.view(len(rows), -1)


NIBBLES = BitPacking(block_inputs=2, block_bytes=1, fields=(BitField(bits=4),))
"""Two 4-bit numbers in each byte, the first in its low half. An int32 of eight numbers has the same layout."""
