"""Attention's tile sizes for each chip. They are fixed rules, so that nothing is tuned while serving."""

from typing import NamedTuple

import torch

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, next_power_of_2

SMALLEST_DOT = 16  # `tl.dot` takes no shorter side.


class Chip(NamedTuple):
    capability: int  # 80 is the A100; 86 and 89 are the other Ampere cards and Ada; 90 is Hopper.
    multiprocessors: int

    @classmethod
    def current(cls) -> "Chip":
        card = torch.cuda.get_device_properties()
        return cls(capability=10 * card.major + card.minor, multiprocessors=card.multi_processor_count)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one program may use."""
        return {80: 163, 90: 227, 100: 227}.get(self.capability, 99) << 10


class Tiles(NamedTuple):
    queries: int  # A query is one head of one token.
    keys: int
    warps: int
    stages: int  # Of the load pipeline. The block table takes half, so five give two buffers of keys and values.
    programs: int = 1  # How many share a multiprocessor.

    @property
    def launch_options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": MOST_REGISTERS}


def prefill_tiles(chip: Chip, head_bytes: int, group: int) -> Tiles:
    """The queries, and each stage's keys and values, must all fit in shared memory."""
    if head_bytes <= 128 or (head_bytes <= 256 and chip.capability == 90):
        tiles = Tiles(queries=128, keys=64, warps=8, stages=5)
    elif head_bytes <= 256 and chip.capability == 80:
        tiles = Tiles(queries=128, keys=32, warps=8, stages=5)
    elif head_bytes <= 256:
        tiles = Tiles(queries=64, keys=32, warps=4, stages=5)
    elif head_bytes <= 512:
        tiles = Tiles(queries=32, keys=32, warps=8, stages=3)
    else:
        tiles = Tiles(queries=16, keys=16, warps=8, stages=3)
    return tiles._replace(queries=max(tiles.queries, next_power_of_2(group)))


def decode_tiles(chip: Chip, head_bytes: int, group: int) -> Tiles:
    """Two programs share a multiprocessor, so that one reads while the other moves to its next sequence."""
    stage_bytes = (32 if chip.shared_bytes > 128 << 10 else 16) << 10
    return Tiles(
        queries=max(SMALLEST_DOT, next_power_of_2(group)),
        keys=max(SMALLEST_DOT, min(64, stage_bytes // (2 * head_bytes))),
        warps=4 if head_bytes <= 256 else 8,
        stages=5,
        programs=2,
    )
