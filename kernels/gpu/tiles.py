"""The default tile sizes of attention and of matrix multiplications (products), as fixed rules for each chip.

Nothing is tuned while serving. A table that was measured on a card can override these rules: see `tile_table.py`.
"""

from typing import ClassVar, NamedTuple, Self

import torch
from msgspec import Struct, structs

from chairlift.kernels.gpu.compiler import MAX_REGISTERS, cdiv, next_power_of_2
from chairlift.kernels.gpu.dequantize import MatrixShape
from chairlift.kernels.interface import Linear

SMALLEST_DOT = 16  # The smallest matrix dimension that `tl.dot` accepts.
SHORT_SPAN_TOKENS = 8  # The decode kernel takes up to this many tokens of a sequence, enough to verify a draft.
# With a shorter K range, a split-K program would spend most of its time on launch and on writing its partial sums.
MIN_PART_INPUTS = 512
PRODUCT_WARPS = 12  # A multiprocessor has enough registers for this many warps of a product.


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
    def has_async_mma(self) -> bool:
        """Whether tensor cores read large tiles straight from shared memory: with `wgmma`, or with `tcgen05`."""
        return self.capability in (90, 100, 103)

    @property
    def float8_dtype(self) -> torch.dtype:
        """The dtype that holds FP8. Chips before Ada cannot convert FP8, so their kernels read it as plain bytes."""
        return torch.float8_e4m3fn if self.capability >= 89 else torch.uint8


class Tunable(Struct, frozen=True, forbid_unknown_fields=True):
    """The sizes of one kernel's launch, which `bin/gpu-check --sweep` varies to find the fastest."""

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
    """The launch sizes of an attention kernel."""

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
    stages: int  # The depth of the load pipeline. Block table lookups use half of the stages.
    programs: int = 1  # How many programs share a multiprocessor.
    registers: int = MAX_REGISTERS  # The limit for each thread.

    @property
    def launch_options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class ProductTiles(Tunable, frozen=True):
    """The launch sizes of `matmul.multiply_tile`, which the experts and the quantized projections share."""

    CHOICES: ClassVar = {
        "rows": (16, 32, 64, 128),
        "columns": (32, 64, 128, 256),
        "depth_bytes": (128, 256, 512),
        "warps": (4, 8),
        "stages": (2, 3, 4, 5),
        "splits": (1, 4),
    }

    rows: int  # Tokens.
    columns: int  # Output features.
    depth_bytes: int  # How many bytes of each row of activations one loop iteration reads: the tile's depth.
    warps: int
    stages: int
    # How many warps share the K range of one loop iteration. Each computes partial sums for the whole tile.
    # This is not split-K among programs, which is `ProjectionTiles.parts`.
    splits: int = 1


class ProjectionTiles(ProductTiles, frozen=True):
    """The launch sizes of a quantized projection, which can use split-K if it has too few tiles to fill the chip."""

    CHOICES: ClassVar = ProductTiles.CHOICES | {"parts": (1, 2, 4, 8)}

    parts: int = 1  # The inputs are cut into this many parts (split-K), and a second kernel adds the parts' sums.


def prefill_tiles(chip: Chip, head_size: int, dtype: torch.dtype, float8_cache: bool) -> AttentionTiles:
    """The queries, and each stage's keys and values, must all fit in shared memory."""
    if chip.has_async_mma and dtype != torch.float32 and head_size <= 256:
        return async_mma_prefill_tiles(chip, head_size, float8_cache)
    return mma_sync_prefill_tiles(chip, head_size * dtype.itemsize)


def async_mma_prefill_tiles(chip: Chip, head_size: int, float8_cache: bool) -> AttentionTiles:
    """Tiles for `wgmma` and `tcgen05`. Both need 64 queries, so heads larger than 256 would spill registers."""
    # Two programs fit on a multiprocessor at 128 registers. Larger heads, the FP8 cache and the B200 would spill at
    # that limit.
    if head_size <= 64 and chip.capability == 90 and not float8_cache:
        return AttentionTiles(queries=128, keys=64, warps=8, stages=5, programs=2, registers=128)
    if head_size <= 128:
        return AttentionTiles(queries=128, keys=64, warps=8, stages=5)
    if chip.capability == 90:
        return AttentionTiles(queries=128, keys=64, warps=8, stages=3)
    return AttentionTiles(queries=128, keys=32, warps=8, stages=5)


def mma_sync_prefill_tiles(chip: Chip, head_bytes: int) -> AttentionTiles:
    """Tiles for `mma.sync`, which holds its operands in registers. Consumer Blackwell takes the same tiles as Ada."""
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

    If `has_prompts`, the tile grows to hold up to SHORT_SPAN_TOKENS tokens of one sequence, as far as registers allow.
    """
    head_bytes = head_size * dtype.itemsize
    queries = max(SMALLEST_DOT, next_power_of_2(group))
    if has_prompts:
        max_queries = min(64, (16 << 10) // head_bytes)
        queries = max(queries, min(max_queries, next_power_of_2(SHORT_SPAN_TOKENS * group)))
    # On consumer Blackwell, 64 x 64 scores would spill registers.
    max_keys = 32 if queries >= 64 and chip.capability == 120 else 64
    stage_bytes = (32 if chip.has_large_shared_memory else 16) << 10
    return AttentionTiles(
        queries=queries,
        keys=max(SMALLEST_DOT, min(max_keys, stage_bytes // (2 * head_bytes))),
        warps=4 if head_bytes <= 256 else 8,
        stages=5,
        programs=2,
    )


def product_tiles(rows: int, linear: Linear, chip: Chip) -> ProductTiles:
    """Few rows get narrow tiles, so that enough programs read memory at once. Many rows get the widest that fit."""
    # Coded weights have under 8 bits, so a deeper tile is needed to keep as many bytes in flight from memory.
    if rows <= 16 and linear.format.is_coded:
        return ProductTiles(rows=16, columns=32, depth_bytes=512, warps=4, stages=4, splits=4)
    if rows <= 16:
        return ProductTiles(rows=16, columns=32, depth_bytes=256, warps=4, stages=3, splits=4)
    # Triton prefetches scales only if each thread loads enough of them, which takes a deep tile. Only Hopper has the
    # registers for such a tile.
    has_deep_tile = chip.capability == 90 and MatrixShape.of(linear).levels in ("consecutive", "float4")
    depth_bytes = 256 if has_deep_tile else 128
    if rows <= 128:
        return ProductTiles(rows=64, columns=64, depth_bytes=depth_bytes, warps=4, stages=3)
    # A fused gate doubles the sums and weights of a program. At 128 rows they fit only on Hopper, without a bias.
    needs_fewer_rows = linear.gate_activation and (chip.capability != 90 or linear.bias is not None)
    return ProductTiles(rows=64 if needs_fewer_rows else 128, columns=128, depth_bytes=depth_bytes, warps=8, stages=3)


def projection_tiles(rows: int, linear: Linear, chip: Chip) -> ProjectionTiles:
    """Adds split-K to `product_tiles`: as many parts as the chip can run at once, or one part if `splits` > 1."""
    tiles = product_tiles(rows, linear, chip)
    # The 32-row tile is chosen here, not in `product_tiles`, because experts must not use it: their tile is sized for
    # the mean number of rows per expert, and many experts have more.
    if 16 < rows <= 32:
        tiles = structs.replace(tiles, rows=32)
    programs = cdiv(rows, tiles.rows) * cdiv(linear.outputs * (2 if linear.gate_activation else 1), tiles.columns)
    max_programs = PRODUCT_WARPS // tiles.warps * chip.multiprocessors
    max_parts = 1 if tiles.splits > 1 else min(max_programs // programs, linear.inputs // MIN_PART_INPUTS)
    parts = max((parts for parts in ProjectionTiles.CHOICES["parts"] if parts <= max_parts), default=1)
    return ProjectionTiles(**structs.asdict(tiles), parts=parts)
