"""Gives a program its tile of a ragged batch: groups, such as experts or runs, that each have some number of items."""

import triton.language as tl

from chairlift.kernels.gpu.compiler import jit


@jit
def find_tile(sizes: tl.tensor, tile: tl.tensor, TILE_SIZE: tl.constexpr) -> tl.tensor:
    """Cut each group into tiles, and count them in order. Returns this tile's group, and its first item there.

    Past the last tile, the group is the length of `sizes`.
    """
    tiles = tl.cdiv(sizes, TILE_SIZE)
    before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * TILE_SIZE
