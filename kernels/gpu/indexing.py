"""Index arithmetic for Triton kernels: finds a token's row in a per-sequence table, or which group a tile is in."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import Pointer, jit
from chairlift.kernels.interface import Batch
from chairlift.kernels.paging import BLOCK_SIZE

BLOCK = tl.constexpr(BLOCK_SIZE)  # A kernel can only read a global that is wrapped like this.


class Table(NamedTuple):
    """A table with a row for each sequence (of token ids, cache blocks or logit biases), and each token's place."""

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
    """Groups of `sizes` items, such as each expert's tokens, are cut into tiles of up to TILE_SIZE items.

    Returns the group that holds tile number `tile`, and the index of the tile's first item within that group. For a
    number past the last tile, the returned group is the length of `sizes`.
    """
    tiles = tl.cdiv(sizes, TILE_SIZE)
    ends_before_tile = tl.cumsum(tiles, 0) <= tile
    return tl.sum(ends_before_tile.to(tl.int32)), (tile - tl.sum(tl.where(ends_before_tile, tiles, 0))) * TILE_SIZE
