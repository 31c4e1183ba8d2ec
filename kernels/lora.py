"""LoRA's weights, and the grouping of a step's rows (tokens) by adapter, as both the CPU and GPU kernels read them.

An adapter adds B(A(x)) to a projection. `Lora.shrink` holds the A's and `Lora.expand` the B's. A slot is one loaded
adapter's index in those tensors.
"""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.kernels.devices import Device
from chairlift.kernels.weight_format import round_up

PANEL = 16  # A matrix is stored in panels of this many outputs, as [panels, inputs, PANEL].
TILE_ROWS = 16  # The most rows in a tile: a set of rows that go through the same adapter together.

# The columns of `Lora.parts`, which has a row for each part of a fused projection, such as q, k or v.
FIRST_COLUMN = 0  # The part's first output in the projection.
WIDTH = 1  # The part's number of outputs.
FIRST_PANEL = 2  # The part's first panel in `Lora.expand`.
PART_WORDS = 3  # The number of columns.

# The columns of `LoraTiles.table`, which has TILE_WORDS int32 for each tile.
SLOT = 0
ROW_COUNT = 1
ROWS = 2  # This column and the rest hold the rows' indices in the batch.
TILE_WORDS = ROWS + TILE_ROWS

NO_ADAPTER = -1  # The slot of a row that uses the base model.


@dataclass(frozen=True)
class Lora:
    """All adapters' weights for one projection. Each part of its outputs, such as q, k or v, has its own A and B."""

    shrink: Tensor  # [slots, parts, rank / PANEL, inputs, PANEL]
    expand: Tensor  # [slots, panels, rank, PANEL]
    ranks: Tensor  # [slots, parts] int32: rounded up to whole panels, and zero where the adapter leaves the part alone.
    parts: Tensor  # [parts, PART_WORDS] int32
    widths: list[int]  # The parts' widths, where the host can read them.

    @classmethod
    def empty(
        cls, device: Device, dtype: torch.dtype, *, slots: int, rank: int, inputs: int, widths: list[int]
    ) -> Self:
        rank = round_up(rank, PANEL)
        columns = [0, *itertools.accumulate(widths)]
        panels = first_panels(widths)
        return cls(
            shrink=device.zeros((slots, len(widths), rank // PANEL, inputs, PANEL), dtype),
            expand=device.zeros((slots, panels[-1], rank, PANEL), dtype),
            ranks=device.zeros((slots, len(widths)), torch.int32),
            parts=torch.tensor(list(zip(columns, widths, panels, strict=False)), dtype=torch.int32).to(device.where),
            widths=widths,
        )

    def clear(self, slot: int) -> None:
        self.ranks[slot] = 0

    def write(self, slot: int, part: int, a: Tensor, b: Tensor) -> None:
        """`a` is [rank, inputs], and `b` is [the part's width, rank]."""
        rank = round_up(len(a), PANEL)
        first, end = first_panels(self.widths)[part : part + 2]
        copy_async(self.shrink[slot, part, : rank // PANEL], as_panels(a))
        copy_async(self.expand[slot, first:end, :rank], as_panels(torch.nn.functional.pad(b, (0, rank - len(a)))))
        self.ranks[slot, part].fill_(rank)


def copy_async(destination: Tensor, values: Tensor) -> None:
    """Copy through pinned memory. Otherwise each of an adapter's hundreds of copies would wait for queued steps."""
    if destination.is_cuda:
        values = values.to(destination.dtype).contiguous().pin_memory()
    destination.copy_(values, non_blocking=True)


def first_panels(widths: list[int]) -> list[int]:
    """The index of each part's first panel, followed by the total number of panels."""
    return [0, *itertools.accumulate(round_up(width, PANEL) // PANEL for width in widths)]


def as_panels(matrix: Tensor) -> Tensor:
    """Turn [outputs, inputs] into [panels, inputs, PANEL], padded with zeros."""
    padded = torch.nn.functional.pad(matrix, (0, 0, 0, -len(matrix) % PANEL))
    return padded.view(-1, PANEL, padded.shape[1]).mT


class LoraTiles:
    """The rows of a step that have an adapter, gathered into tiles whose rows all have the same adapter."""

    def __init__(self, device: Device, max_rows: int, slots: int) -> None:
        self._device = device
        self._slot_count = slots
        # The number of tiles and the table share a tensor, so that one copy fills both.
        self._count_and_table = device.zeros((1 + self.max_tiles(max_rows), TILE_WORDS), torch.int32)
        self.count = self._count_and_table[0, :1]
        self.table = self._count_and_table[1:]

    def max_tiles(self, rows: int) -> int:
        """An upper bound on the tiles for this many rows. Each adapter can have one tile that is not full."""
        return min(rows, rows // TILE_ROWS + self._slot_count)

    def upload(self, slot_by_row: NDArray[np.int32]) -> None:
        """Build the tiles and copy them to the device. Full tiles come first, so that threads finish together."""
        tiles = []
        for slot in set(slot_by_row.tolist()) - {NO_ADAPTER}:
            rows = np.flatnonzero(slot_by_row == slot).tolist()
            for first in range(0, len(rows), TILE_ROWS):
                tile_rows = rows[first : first + TILE_ROWS]
                tiles.append([slot, len(tile_rows), *tile_rows])
        tiles.sort(key=len, reverse=True)
        staged = np.zeros((1 + len(tiles), TILE_WORDS), np.int32)
        staged[0, 0] = len(tiles)
        for table_row, tile in zip(staged[1:], tiles, strict=True):
            table_row[: len(tile)] = tile
        self._count_and_table[: len(staged)].copy_(self._device.stage(staged), non_blocking=True)
