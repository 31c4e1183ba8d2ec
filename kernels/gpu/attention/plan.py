"""Divides a step's attention among Triton programs. The plan is made on the device, once for all layers of one shape.

A span is consecutive query tokens of one sequence, and a tile is the keys that a program reads at once.
Short spans (decodes, and the few tokens that verify a draft) are limited by reading the cache. Their tiles of keys lie
end to end in a work list, and each "lane" takes an equal share of that list. A lane is a set of programs, one for each
KV head. Long spans are limited by arithmetic, so the plan only lists them, and each gets its own programs.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.attention.online_softmax import tile_range
from chairlift.kernels.gpu.compiler import Pointer, jit, next_power_of_2
from chairlift.kernels.gpu.tiles import AttentionTiles, Chip
from chairlift.kernels.interface import Batch, Heads

# The span count is a compile-time constant. Padding it to at least this lets most batch sizes share a compiled kernel.
MIN_PADDED_SPANS = 512


class AttentionLaunches(NamedTuple):
    """What decides the launch sizes of a layer's attention kernels, at one padded batch size."""

    heads: Heads
    batch: Batch
    chip: Chip
    decode_tiles: AttentionTiles
    prefill_tiles: AttentionTiles

    def lanes(self, tiles: AttentionTiles) -> int:
        """The number of lanes that the GPU can run at once, with `tiles.programs` programs on each multiprocessor."""
        return max(1, tiles.programs * self.chip.multiprocessors // self.heads.kv)

    @property
    def max_short_tokens(self) -> int:
        """The most tokens that a short span can have."""
        return self.decode_tiles.queries // self.heads.group

    @property
    def max_long_spans(self) -> int:
        return min(len(self.batch.spans), len(self.batch.rows) // (self.max_short_tokens + 1))

    @property
    def padded_spans(self) -> int:
        return max(MIN_PADDED_SPANS, next_power_of_2(len(self.batch.spans)))


class AttentionPlan(NamedTuple):
    """Views of the one tensor that `plan_attention` returns."""

    share: Pointer  # [1]: how many tiles of the work list each lane takes
    lane_spans: Pointer  # [lanes, 2]: the range of spans that each lane has tiles of
    tile_starts: Pointer  # [spans + 1]: where each span starts in the work list. A long span takes no room there.
    long_count: Pointer  # [1]: the number of long spans
    long_spans: Pointer  # [spans]: the long spans' indices, reversed so that a prompt's costlier last spans go first
    arrivals: Pointer  # [lanes, KV heads]: `merge.py` counts finished partial results here. Zero between launches.

    @staticmethod
    def sizes(launches: AttentionLaunches) -> list[int]:
        """The length of each field, rounded up so that every view is aligned to 16 bytes."""
        lanes = max(launches.lanes(launches.decode_tiles), launches.lanes(launches.prefill_tiles))
        spans = launches.padded_spans
        sizes = AttentionPlan(
            share=1,
            lane_spans=2 * lanes,
            tile_starts=spans + 1,
            long_count=1,
            long_spans=spans,
            arrivals=lanes * launches.heads.kv,
        )
        return [size + -size % 4 for size in sizes]

    @classmethod
    def of(cls, plan: Tensor, launches: AttentionLaunches) -> "AttentionPlan":
        return cls(*torch.split(plan, cls.sizes(launches)))


@jit
def _plan(
    plan: AttentionPlan,
    span_count: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    MAX_SHORT_TOKENS: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """Runs one program for each lane. Every program computes the whole work list, and only the first stores it."""
    index = tl.arange(0, SPANS)
    present = index < tl.load(span_count)
    tokens = tl.load(spans + 2 * index + 1, present, 0)
    first_token = tl.load(spans + 2 * index, present, 0)
    position = tl.load(positions + first_token, present, 0)
    newest_key = tl.load(last_visible + first_token + tokens - 1, present, 0)
    first_tile, end_tile = tile_range(position, newest_key, WINDOW, KEYS)
    is_long = tokens > MAX_SHORT_TOKENS
    tiles = tl.where(present & ~is_long, end_tile - first_tile, 0)
    ends = tl.cumsum(tiles, 0)
    total_tiles = tl.sum(tiles)

    # Each lane that reads a span leaves a partial result, of GROUP / KEYS times a tile's bytes, and one program merges
    # them all. With a share below `smallest_share`, merging the longest span would take longer than reading a share.
    smallest_share = tl.sqrt(tl.max(tiles) * (GROUP / KEYS)).to(tl.int32) + 1
    share = tl.maximum(tl.cdiv(total_tiles, tl.num_programs(0)), smallest_share)

    lane = tl.program_id(0)
    is_in_lane = (tiles > 0) & (ends > lane * share) & (ends - tiles < (lane + 1) * share)
    tl.store(plan.lane_spans + 2 * lane, tl.min(tl.where(is_in_lane, index, SPANS)))
    tl.store(plan.lane_spans + 2 * lane + 1, tl.max(tl.where(is_in_lane, index + 1, 0)))
    if lane == 0:
        tl.store(plan.share, share)
        tl.store(plan.tile_starts + 1 + index, ends)
        long_count = tl.sum(is_long.to(tl.int32))
        tl.store(plan.long_count, long_count)
        tl.store(plan.long_spans + long_count - tl.cumsum(is_long.to(tl.int32), 0), index, is_long)


def plan_attention(launches: AttentionLaunches) -> Tensor:
    heads = launches.heads
    batch = launches.batch
    plan = batch.rows.new_zeros(sum(AttentionPlan.sizes(launches)))
    _plan[(launches.lanes(launches.decode_tiles),)](
        plan=AttentionPlan.of(plan, launches),
        span_count=batch.span_count,
        spans=batch.spans,
        positions=batch.positions,
        last_visible=batch.last_visible(heads),
        MAX_SHORT_TOKENS=launches.max_short_tokens,
        WINDOW=heads.window,
        KEYS=launches.decode_tiles.keys,
        GROUP=heads.group,
        SPANS=launches.padded_spans,
        num_warps=8 if launches.padded_spans >= 4096 else 4,  # With 4 warps, so many spans would spill registers.
    )
    return plan
