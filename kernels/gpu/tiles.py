"""The default tile sizes of attention and of the products, as fixed rules for each chip.

Nothing is tuned while serving. A table that was measured on a card can override these rules: see `tile_table.py`.
"""

from typing import ClassVar, NamedTuple, Self

import torch
from msgspec import Struct, structs

from chairlift.kernels.gpu.compiler import MAX_REGISTERS, cdiv, next_power_of_2
from chairlift.kernels.gpu.dequantize import MatrixShape
from chairlift.kernels.interface import Linear

SMALLEST_DOT = 16  # `tl.dot` takes no shorter side.
SHORT_SPAN_TOKENS = 8  # Enough to check a draft.
MIN_PART_INPUTS = 512  # With fewer, a program of a split product would spend most of its time starting and storing.
PRODUCT_WARPS = 12  # How many warps of a product a multiprocessor has the registers for.


class Chip(NamedTuple):
    capability: int  # 80: A100. 86: other Ampere. 89: Ada. 90: Hopper. 100: B200. 120: consumer Blackwell.
    multiprocessors: int

    @classmethod
    def current(cls) -> "Chip":
        card = torch.cuda.get_device_properties()
        return cls(capability=10 * card.major + card.minor, multiprocessors=card.multi_processor_count)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one program may use."""
        return {80: 163, 90: 227, 100: 227, 103: 227}.get(self.capability, 99) << 10

    @property
    def has_large_shared_memory(self) -> bool:
        return self.shared_bytes > 128 << 10

    @property
    def has_wide_products(self) -> bool:
        """Whether tensor cores read large tiles straight from shared memory: with `wgmma`, or with `tcgen05`."""
        return self.capability in (90, 100, 103)

    @property
    def float8_dtype(self) -> torch.dtype:
        """How FP8 is stored. From Ada on, one instruction widens two numbers. Ampere has to move their bits."""
        return torch.float8_e4m3fn if self.capability >= 89 else torch.uint8


class Tunable(Struct, frozen=True, forbid_unknown_fields=True):
    """The sizes of one kernel's launch, which a sweep may vary."""

    CHOICES: ClassVar[dict[str, tuple[int, ...]]]  # The values that each field may have, in ascending order.

    def __post_init__(self) -> None:
        for name, choices in self.CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"`{name}` is {getattr(self, name)}, and must be one of {choices}")

    def neighbours(self) -> list[Self]:
        """The candidates for a sweep. Each has the next smaller or the next larger value in one field."""
        found = []
        for name, choices in self.CHOICES.items():
            index = choices.index(getattr(self, name))
            adjacent = choices[max(0, index - 1) : index] + choices[index + 1 : index + 2]
            found += [structs.replace(self, **{name: value}) for value in adjacent]
        return found


class AttentionTiles(Tunable, frozen=True):
    """For attention."""

    CHOICES: ClassVar = {
        "queries": (16, 32, 64, 128, 256),
        "keys": (16, 32, 64, 128),
        "warps": (4, 8),
        "stages": (3, 5, 7),
        "programs": (1, 2, 3, 4),
        "registers": (128, MAX_REGISTERS),
    }

    queries: int  # A query is one head of one token.
    keys: int
    warps: int
    stages: int  # Of the load pipeline. Looking up blocks in the block table takes half of them.
    programs: int = 1  # How many share a multiprocessor.
    registers: int = MAX_REGISTERS  # For each thread.

    @property
    def launch_options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class ProductTiles(Tunable, frozen=True):
    """For the loop of `matmul.py`, which the experts and the quantized projections share."""

    CHOICES: ClassVar = {
        "rows": (16, 32, 64, 128),
        "columns": (32, 64, 128, 256),
        "depth_bytes": (128, 256, 512),
        "warps": (4, 8),
        "stages": (2, 3, 4, 5),
        "splits": (1, 4),
    }

    rows: int
    columns: int
    depth_bytes: int  # Of each row of activations, in one pass of the loop.
    warps: int
    stages: int
    splits: int = 1  # Of each pass's inputs. With several, each warp has its own, and all of the tile's outputs.


class ProjectionTiles(ProductTiles, frozen=True):
    """For one quantized matrix. Its outputs may be too few to keep the chip busy, so programs can share them."""

    CHOICES: ClassVar = ProductTiles.CHOICES | {"parts": (1, 2, 4, 8)}

    parts: int = 1  # The inputs are cut into this many parts (split-K), and a second kernel adds the parts' sums.


def prefill_tiles(chip: Chip, head_size: int, dtype: torch.dtype, float8_cache: bool) -> AttentionTiles:
    """The queries, and each stage's keys and values, must all fit in shared memory."""
    if chip.has_wide_products and dtype != torch.float32 and head_size <= 256:
        return wide_prefill_tiles(chip, head_size, float8_cache)
    return narrow_prefill_tiles(chip, head_size * dtype.itemsize)


def wide_prefill_tiles(chip: Chip, head_size: int, float8_cache: bool) -> AttentionTiles:
    """Hopper's and the B200's large products need at least 64 queries. With heads over 256, so many would spill."""
    if head_size <= 64 and chip.capability == 90 and not float8_cache:  # The others would spill at this limit.
        return AttentionTiles(queries=128, keys=64, warps=8, stages=5, programs=2, registers=128)
    if head_size <= 128:
        return AttentionTiles(queries=128, keys=64, warps=8, stages=5)
    if chip.capability == 90:
        return AttentionTiles(queries=128, keys=64, warps=8, stages=3)
    return AttentionTiles(queries=128, keys=32, warps=8, stages=5)


def narrow_prefill_tiles(chip: Chip, head_bytes: int) -> AttentionTiles:
    """For `mma.sync`, which holds its operands in registers. Consumer Blackwell takes the same tiles as Ada."""
    if head_bytes <= 128:
        return AttentionTiles(queries=128, keys=64, warps=8, stages=5)
    if head_bytes <= 256 and chip.capability == 80:
        return AttentionTiles(queries=128, keys=32, warps=8, stages=5)
    if head_bytes <= 256:
        return AttentionTiles(queries=64, keys=32, warps=4, stages=5)
    if head_bytes <= 512:
        return AttentionTiles(queries=32, keys=32, warps=8, stages=3)
    return AttentionTiles(queries=16, keys=16, warps=8, stages=3)


def decode_tiles(chip: Chip, head_size: int, group: int, dtype: torch.dtype, has_prompts: bool) -> AttentionTiles:
    """Two programs share a multiprocessor, so that one reads while the other moves to its next sequence.

    In a step with prompts, the tile has room for a short span, as far as registers allow.
    """
    head_bytes = head_size * dtype.itemsize
    queries = max(SMALLEST_DOT, next_power_of_2(group))
    if has_prompts:
        max_queries = min(64, (16 << 10) // head_bytes)
        queries = max(queries, min(max_queries, next_power_of_2(SHORT_SPAN_TOKENS * group)))
    max_keys = 32 if queries >= 64 and chip.capability == 120 else 64  # There, so many scores would spill.
    stage_bytes = (32 if chip.has_large_shared_memory else 16) << 10
    return AttentionTiles(
        queries=queries,
        keys=max(SMALLEST_DOT, min(max_keys, stage_bytes // (2 * head_bytes))),
        warps=4 if head_bytes <= 256 else 8,
        stages=5,
        programs=2,
    )


def product_tiles(rows: int, linear: Linear, chip: Chip) -> ProductTiles:
    """Few rows take narrow tiles, so that enough programs draw on memory. Many take as wide ones as fit."""
    if rows <= 16 and linear.format.is_coded:  # Deeper, to keep as many bytes on their way from memory.
        return ProductTiles(rows=16, columns=32, depth_bytes=512, warps=4, stages=4, splits=4)
    if rows <= 16:
        return ProductTiles(rows=16, columns=32, depth_bytes=256, warps=4, stages=3, splits=4)
    # Only in a deep tile does a thread have enough scales to read them ahead. Only Hopper has the registers for one.
    deep = chip.capability == 90 and MatrixShape.of(linear).levels in ("consecutive", "float4")
    depth_bytes = 256 if deep else 128
    if rows <= 128:
        return ProductTiles(rows=64, columns=64, depth_bytes=depth_bytes, warps=4, stages=3)
    # A gate doubles the sums and the weights that a program holds. Only Hopper takes that, and only without a bias.
    narrow = linear.gated and (chip.capability != 90 or linear.bias is not None)
    return ProductTiles(rows=64 if narrow else 128, columns=128, depth_bytes=depth_bytes, warps=8, stages=3)


def projection_tiles(rows: int, linear: Linear, chip: Chip) -> ProjectionTiles:
    """The inputs are split into as many parts as the chip can run at once, unless the tile's warps split them."""
    tiles = product_tiles(rows, linear, chip)
    if 16 < rows <= 32:  # The experts do not take this tile, because many of them get more rows than their mean.
        tiles = structs.replace(tiles, rows=32)
    programs = cdiv(rows, tiles.rows) * cdiv(linear.outputs * (2 if linear.gated else 1), tiles.columns)
    max_programs = PRODUCT_WARPS // tiles.warps * chip.multiprocessors
    max_parts = 1 if tiles.splits > 1 else min(max_programs // programs, linear.inputs // MIN_PART_INPUTS)
    parts = max((parts for parts in ProjectionTiles.CHOICES["parts"] if parts <= max_parts), default=1)
    return ProjectionTiles(**structs.asdict(tiles), parts=parts)
