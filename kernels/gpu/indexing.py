"""Finds a token's sequence in the executor's tables, which have a row for each sequence."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import Pointer, jit
from chairlift.kernels.interface import Batch
from chairlift.kernels.paging import BLOCK_SIZE

BLOCK = tl.constexpr(BLOCK_SIZE)  # A kernel can only read a global that is wrapped like this.


class Table(NamedTuple):
    """The token table, a block table or the bias table, and where each token of the batch belongs in it."""

    entries: Pointer
    stride: int
    rows: Pointer  # [tokens]
    positions: Pointer  # [tokens]

    @classmethod
    def of(cls, entries: Tensor, batch: Batch) -> "Table":
        return cls(entries=entries, stride=entries.stride(0), rows=batch.rows, positions=batch.positions)


@jit
def row_of(table: Table, token: tl.tensor) -> tl.tensor:
    """A pointer to the row of the sequence that this token of the batch belongs to."""
    return table.entries + tl.load(table.rows + token).to(tl.int64) * table.stride


@jit
def find_tile(sizes: tl.tensor, tile: tl.tensor, TILE_SIZE: tl.constexpr) -> tl.tensor:
    """Cut each group into tiles, and count them in order. Returns this tile's group, and its first item there.

    Past the last tile, the group is the length of `sizes`.
    """
    tiles = tl.cdiv(sizes, TILE_SIZE)
    before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * TILE_SIZE
