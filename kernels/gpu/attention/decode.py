"""Attention for short spans, such as decodes. A span is some consecutive query tokens of one sequence.

The work list (see `plan.py`) holds all spans' tiles of keys, end to end. A lane is a set of programs, one for each KV
head, and takes an equal share of that list. A span that is split between lanes gets a part (partial result) from each.
A tile is QUERIES queries by KEYS keys. `rope.py` defines PAIRS and STORES, and `merge.py` the MERGED_ sizes.
"""

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.attention.merge import Parts, Split, finish, merge_constants
from chairlift.kernels.gpu.attention.online_softmax import (
    AttentionOperands,
    accumulate,
    empty_softmax,
    load_queries,
    read_span,
    tile_range,
    to_product_dtype,
)
from chairlift.kernels.gpu.attention.plan import AttentionLaunches, AttentionPlan
from chairlift.kernels.gpu.compiler import jit, next_power_of_2
from chairlift.kernels.gpu.indexing import Table
from chairlift.kernels.gpu.kv_cache import HeadShape
from chairlift.kernels.gpu.rope import RopeArguments, rope_arguments, rotated_queries, store_key_and_value
from chairlift.kernels.interface import Rotation, Rows

NO_ROPE = {"rope": None, "PAIRS": None, "STORES": False}  # The arguments if RoPE has already been applied.


@jit
def _attend_decodes(
    operands: AttentionOperands,
    block_table: Table,
    spans: tl.tensor,
    plan: AttentionPlan,
    parts: Parts,
    rope: RopeArguments,
    PAIRS: tl.constexpr,
    STORES: tl.constexpr,
    SHAPE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MERGED_QUERIES: tl.constexpr,
    MERGED_PARTS: tl.constexpr,
) -> None:
    lane = tl.program_id(1)
    tiles_per_lane = tl.load(plan.share)
    for index in range(tl.load(plan.lane_spans + 2 * lane), tl.load(plan.lane_spans + 2 * lane + 1)):
        begin = tl.load(plan.tile_starts + index)
        end = tl.load(plan.tile_starts + index + 1)
        span = read_span(operands, spans, index, block_table, kv_head=tl.program_id(0))
        if begin < end:
            first_tile, _ = tile_range(span.position, span.newest_key, SHAPE.window, KEYS)
            list_to_sequence = first_tile - begin  # Added to a tile's index in the work list.
            first_key = (tl.maximum(begin, lane * tiles_per_lane) + list_to_sequence) * KEYS
            end_key = (tl.minimum(end, (lane + 1) * tiles_per_lane) + list_to_sequence) * KEYS
            if PAIRS is None:  # This tests for `rope is None`, which Triton 3.6 cannot evaluate for a tuple.
                queries = load_queries(operands, span, SHAPE, QUERIES)
            else:
                row = operands.qkv + span.token * SHAPE.qkv_stride
                if STORES:
                    # Only the lane with the last tile reads the new key and value, so that lane stores them.
                    if end <= (lane + 1) * tiles_per_lane:
                        store_key_and_value(
                            row,
                            span.kv_head,
                            rope,
                            span.token,
                            span.position,
                            span.blocks,
                            operands.cache,
                            PAIRS,
                            SHAPE,
                        )
                    tl.debug_barrier()
                rotated = rotated_queries(row, span.kv_head, rope, span.token, PAIRS, SHAPE, QUERIES)
                queries = to_product_dtype(rotated, operands)
            softmax = empty_softmax(QUERIES, SHAPE.padded_size)
            softmax = accumulate(softmax, queries, operands, span, first_key, end_key, SHAPE, KEYS, MASKED=True)

            # A split span needs a counter of its finished parts. At most one split span starts in each lane, so its
            # first lane can index the counter. Its parts are numbered from 2 * first_lane. The next split span starts
            # no earlier than this span's last lane, so the numbers of their parts cannot overlap.
            first_lane = begin // tiles_per_lane
            last_lane = (end - 1) // tiles_per_lane
            split = Split(
                own_part=first_lane + lane,
                first_part=2 * first_lane,
                parts=last_lane - first_lane + 1,
                counter=first_lane,
            )
            finish(softmax, operands, parts, span, split, SHAPE, MERGED_QUERIES, MERGED_PARTS)


def attend_decodes(
    launches: AttentionLaunches,
    plan: AttentionPlan,
    qkv: Rows,
    cache: Tensor,
    out: Rows,
    rotation: Rotation | None = None,
) -> None:
    """With a `rotation`, the kernel applies RoPE and writes the cache itself. Every span must then be one token."""
    heads = launches.heads
    batch = launches.batch
    tiles = launches.decode_tiles
    lanes = launches.lanes(tiles)
    _attend_decodes[heads.kv, lanes](
        operands=AttentionOperands.of(qkv, heads, batch, cache, out),
        block_table=Table.of(batch.block_table, batch),
        spans=batch.spans if batch.has_prompts else None,
        plan=plan,
        parts=Parts.allocate(2 * lanes, heads, tiles, plan),
        **(rope_arguments(rotation, batch) if rotation else NO_ROPE),
        SHAPE=HeadShape.of(heads, qkv, cache),
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        **merge_constants(heads, tiles, max_queries=next_power_of_2(heads.group)),
        **tiles.launch_options,
    )
