"""Tile sizes by chip. They are fixed rules, so that nothing is tuned while serving."""

from typing import NamedTuple

import torch


class Chip(NamedTuple):
    capability: int  # 80 is the A100; 86 and 89 are the other Ampere cards and Ada; 90 is Hopper.
    multiprocessors: int

    @classmethod
    def current(cls) -> "Chip":
        card = torch.cuda.get_device_properties()
        return cls(10 * card.major + card.minor, card.multi_processor_count)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one program may use."""
        return {80: 163, 90: 227, 100: 227}.get(self.capability, 99) << 10


class Tiles(NamedTuple):
    queries: int  # Pairs of a token and a head.
    keys: int
    warps: int
    stages: int  # Looking up the block takes half of them, so five give two buffers of keys and values.
    programs: int = 0  # For each multiprocessor, where the grid is fixed.


def prompt_tiles(chip: Chip, head_bytes: int, group: int) -> Tiles:
    """The query tile and each stage's keys and values all live in shared memory."""
    if head_bytes <= 128:
        tiles = Tiles(128, 64, 8, 5)
    elif head_bytes <= 256:
        tiles = {90: Tiles(128, 64, 8, 5), 80: Tiles(128, 32, 8, 5)}.get(chip.capability, Tiles(64, 32, 4, 5))
    else:
        tiles = Tiles(32, 32, 8, 3) if head_bytes <= 512 else Tiles(16, 16, 8, 3)
    return tiles._replace(queries=max(tiles.queries, power_of_two(group)))


def decode_tiles(chip: Chip, head_bytes: int, group: int) -> Tiles:
    """Two programs share a multiprocessor, so that one loads while the other moves to its next sequence."""
    stage_bytes = (32 if chip.shared_bytes > 128 << 10 else 16) << 10
    keys = max(16, min(64, stage_bytes // (2 * head_bytes)))
    return Tiles(max(16, power_of_two(group)), keys, 4 if head_bytes <= 256 else 8, 5, programs=2)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
