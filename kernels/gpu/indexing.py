"""Finds a program's place in a batch: a token's row in the executor's tables, or a tile in groups of unequal size."""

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
    rows: Pointer  # [tokens]: the table's row for each token's sequence
    positions: Pointer  # [tokens]: each token's position in its sequence

    @classmethod
    def of(cls, entries: Tensor, batch: Batch) -> "Table":
        return cls(entries=entries, stride=entries.stride(0), rows=batch.rows, positions=batch.positions)


@jit
def row_of(table: Table, token: tl.tensor) -> tl.tensor:
    """A pointer to the table's row for the sequence of token number `token` of the batch."""
    return table.entries + tl.load(table.rows + token).to(tl.int64) * table.stride


@jit
def find_tile(sizes: tl.tensor, tile: tl.tensor, TILE_SIZE: tl.constexpr) -> tl.tensor:
    """Cut each group, such as an expert's rows, into tiles. Returns the group of tile number `tile`, and its start.

    The start is the index of the tile's first item within the group. For a number past the last tile, the returned
    group is the length of `sizes`.
    """
    tiles = tl.cdiv(sizes, TILE_SIZE)
    before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * TILE_SIZE
