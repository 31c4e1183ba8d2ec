"""What the vision tower's layers and connectors work on in one stage.

A stage is the work from one layer's attention up to the next layer's. A tile is a rectangle of an image.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from chairlift.engine.model.context import Allocator
from chairlift.kernels.interface import Batch, Kernels, Rows


class TileState(NamedTuple):
    """What one stage leaves for the next, with a row for each patch of the tile."""

    residual: Tensor  # [patches, hidden size] float32
    queries: Tensor  # [patches, heads * head size]
    caches: list[Tensor]  # Two paged KV caches. A stage reads one while it writes the next layer's keys to the other.
    rope_table: Tensor  # [patches, 2 * rotated pairs], as `Rotation.table`


@dataclass(frozen=True)
class TowerPass:
    """The inputs and buffers of one stage's run on a range of patches."""

    kernels: Kernels
    batch: Batch  # Its tokens are the patches, and its positions are their indices in the tile.
    state: TileState
    token_count: Tensor  # [1] int32: how many image tokens the patches make.
    patch_indices: Tensor  # [patches] int32: the numbers 0, 1, 2 and so on.
    token_ranges: Tensor  # [tokens, 2] int32: the row of each image token's first patch, and the number of its patches.
    token_patches: Tensor  # [patches per token, tokens] int32: the rows of each image token's patches in the batch.
    allocate_for_patches: Allocator
    allocate_for_tokens: Allocator

    def patch_buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Rows:
        return Rows(self.allocate_for_patches(name, width, dtype or self.kernels.dtype), self.batch.token_count)

    def token_buffer(self, name: str, width: int) -> Rows:
        return Rows(self.allocate_for_tokens(name, width, self.kernels.dtype), self.token_count)

    def buffer_like(self, rows: Rows, name: str, width: int) -> Rows:
        """A buffer with a row for each patch, or with a row for each image token, whichever `rows` has."""
        return self.token_buffer(name, width) if rows.live is self.token_count else self.patch_buffer(name, width)

    def restore(self, saved: Tensor, out: Rows) -> None:
        """Copy this range's rows out of a tensor of `state`."""
        self.kernels.gather(Rows(saved, out.live), self.batch.positions, out)

    def save(self, rows: Rows, saved: Tensor) -> None:
        """Copy the leading columns of this range's rows into a tensor of `state`."""
        self.kernels.scatter(rows, self.batch.positions, saved)
