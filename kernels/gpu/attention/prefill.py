"""Prefill attention: a Triton program for each KV head and long span.

A span is consecutive query tokens of one sequence. It is long if it has too many tokens for the decode kernel.
If those programs are too few to fill the GPU, as for a short chunk after a long context, a span's keys are split into
parts, whose results are merged. A tile is `KEYS` keys. `LANES` counts programs, not a warp's threads: it is how
many the GPU runs at once per KV head. The merge takes `MERGED_QUERIES` queries and `MERGED_PARTS` parts at a time.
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
)
from chairlift.kernels.gpu.attention.plan import AttentionLaunches, AttentionPlan
from chairlift.kernels.gpu.compiler import jit
from chairlift.kernels.gpu.indexing import Table
from chairlift.kernels.gpu.kv_cache import HeadShape
from chairlift.kernels.interface import Rows

# Storing and merging a part moves as many bytes as 256 keys and their values. A part has at least twice that many keys.
MIN_PART_KEYS = tl.constexpr(512)


@jit
def _attend_prefill(
    operands: AttentionOperands,
    blocks: Table,
    spans: tl.tensor,
    plan: AttentionPlan,
    parts: Parts,
    SHAPE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    LANES: tl.constexpr,
    MERGED_QUERIES: tl.constexpr,
    MERGED_PARTS: tl.constexpr,
) -> None:
    long_count = tl.load(plan.long_count)
    max_parts = tl.maximum(LANES // tl.maximum(long_count, 1), 1)
    long_index = tl.program_id(1) // max_parts
    part = tl.program_id(1) % max_parts
    if long_index < long_count:
        span = read_span(operands, spans, tl.load(plan.long_spans + long_index), blocks, kv_head=tl.program_id(0))
        first_tile, end_tile = tile_range(span.position, span.newest_key, SHAPE.window, KEYS)
        tiles_per_part = tl.maximum(tl.cdiv(end_tile - first_tile, max_parts), MIN_PART_KEYS // KEYS)
        begin = (first_tile + part * tiles_per_part) * KEYS
        end = tl.minimum(begin + tiles_per_part * KEYS, end_tile * KEYS)
        if begin < end:
            first_part = long_index * max_parts
            split = Split(
                own_part=tl.program_id(1),
                first_part=first_part,
                parts=tl.cdiv(end_tile - first_tile, tiles_per_part),
                counter=first_part,  # Chooses the atomic counter of this span's finished parts.
            )
            queries = load_queries(operands, span, SHAPE, QUERIES)
            softmax = empty_softmax(QUERIES, SHAPE.padded_size)
            masked_from = begin
            # Tiles that end before the span need no causal mask. For heads over 128, this extra loop would spill.
            # A draft head has no key at position 0, so with `skips_first_key` it needs the mask from the start.
            if (SHAPE.window is None and not SHAPE.skips_first_key) and SHAPE.padded_size <= 128:
                masked_from = tl.minimum(tl.maximum(span.position // KEYS * KEYS, begin), end)
                softmax = accumulate(softmax, queries, operands, span, begin, masked_from, SHAPE, KEYS, MASKED=False)
            softmax = accumulate(softmax, queries, operands, span, masked_from, end, SHAPE, KEYS, MASKED=True)
            finish(softmax, operands, parts, span, split, SHAPE, MERGED_QUERIES, MERGED_PARTS)


def attend_prefill(launches: AttentionLaunches, plan: AttentionPlan, qkv: Rows, cache: Tensor, out: Rows) -> None:
    heads = launches.heads
    batch = launches.batch
    tiles = launches.prefill_tiles  # The kernel's block sizes.
    lanes = launches.lanes(tiles)
    _attend_prefill[heads.kv, max(launches.max_long_spans, lanes)](
        operands=AttentionOperands.of(qkv, heads, batch, cache, out),
        blocks=Table.of(batch.block_table, batch),
        spans=batch.spans,
        plan=plan,
        parts=Parts.allocate(lanes, heads, tiles, plan),
        SHAPE=HeadShape.of(heads, qkv, cache),
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        LANES=lanes,
        **merge_constants(heads, tiles, max_queries=tiles.queries),
        **tiles.launch_options,
    )
