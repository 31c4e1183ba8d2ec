"""Attention for decodes, with split-K.

All sequences' tiles of keys lie end to end in a work list, and each "lane" of programs takes an equal stretch of it.
A sequence that crosses lanes leaves a part in each, and the parts are merged.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.attention.online_softmax import (
    NO_SCORE,
    Operands,
    Span,
    accumulate,
    empty_softmax,
    load_queries,
    oldest_seen,
    store_output,
)
from chairlift.kernels.gpu.compiler import jit, next_power_of_2
from chairlift.kernels.gpu.kv_cache import HeadShape
from chairlift.kernels.gpu.tables import Table, row_of
from chairlift.kernels.gpu.tiles import Chip, Tiles
from chairlift.kernels.interface import Batch, Heads, Rows

MERGED_AT_ONCE = tl.constexpr(16)


@jit
def _plan_decodes(
    positions: tl.tensor,
    decode_count: tl.tensor,
    plan: tl.tensor,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    SEQUENCES: tl.constexpr,
) -> None:
    """Sequence s has the tiles [plan[s], plan[s + 1]) of the work list."""
    sequence = tl.arange(0, SEQUENCES)
    live = sequence < tl.load(decode_count)
    position = tl.load(positions + sequence, live, 0)
    tiles = tl.where(live, position // KEYS - oldest_seen(position, WINDOW) // KEYS + 1, 0)
    tl.store(plan, 0)
    tl.store(plan + 1 + sequence, tl.cumsum(tiles, 0))


def plan_decodes(heads: Heads, batch: Batch, tiles: Tiles) -> Tensor:
    sequences = next_power_of_2(batch.most_decodes)
    plan = batch.rows.new_empty(1 + sequences)
    _plan_decodes[(1,)](
        positions=batch.positions,
        decode_count=batch.decode_count,
        plan=plan,
        WINDOW=heads.window,
        KEYS=tiles.keys,
        SEQUENCES=sequences,
    )
    return plan


@jit
def _attend_decodes(
    operands: Operands,
    blocks: Table,
    plan: tl.tensor,
    part_values: tl.tensor,
    part_scores: tl.tensor,
    SHAPE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SEQUENCES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    lane = tl.program_id(1)
    all_tiles = tl.load(plan + SEQUENCES)
    share = tl.cdiv(all_tiles, LANES)
    lane_begin = lane * share
    lane_end = tl.minimum(lane_begin + share, all_tiles)
    ends = tl.load(plan + 1 + tl.arange(0, SEQUENCES))
    first_sequence = tl.sum((ends <= lane_begin).to(tl.int32))
    end_sequence = tl.where(lane_begin < lane_end, tl.sum((ends < lane_end).to(tl.int32)) + 1, 0)

    query = tl.arange(0, QUERIES)
    for sequence in range(first_sequence, end_sequence):
        begin = tl.load(plan + sequence)
        end = tl.load(plan + sequence + 1)
        position = tl.load(blocks.positions + sequence)
        span = Span(token=sequence, tokens=1, position=position, blocks=row_of(blocks, sequence), kv_head=kv_head)
        shift = oldest_seen(position, SHAPE.window) // KEYS - begin  # From the work list's tiles to the sequence's.
        first_key = (tl.maximum(begin, lane_begin) + shift) * KEYS
        end_key = (tl.minimum(end, lane_end) + shift) * KEYS
        queries = load_queries(operands, span, SHAPE, QUERIES)
        softmax = empty_softmax(QUERIES, SHAPE.padded_size)
        softmax = accumulate(softmax, queries, operands, span, first_key, end_key, SHAPE, KEYS, MASKED=True)
        values = softmax.sums / softmax.totals[:, None]
        if (begin >= lane_begin) & (end <= lane_end):
            store_output(operands, span, query, values, SHAPE)
        else:
            # The lane and the sequence both only grow along the list, so their sum is unique.
            part = ((lane + sequence) * SHAPE.kv_heads + kv_head) * SHAPE.group + query
            k = tl.arange(0, SHAPE.padded_size)[None, :]
            present = query < SHAPE.group
            tl.store(part_values + part[:, None] * SHAPE.size + k, values, present[:, None] & (k < SHAPE.size))
            tl.store(part_scores + part, softmax.peaks + tl.log2(softmax.totals), present)


@jit
def _merge_decodes(
    out: tl.tensor,
    plan: tl.tensor,
    part_values: tl.tensor,
    part_scores: tl.tensor,
    SHAPE: tl.constexpr,
    SEQUENCES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    heads: tl.constexpr = SHAPE.kv_heads * SHAPE.group
    begin = tl.load(plan + sequence)
    end = tl.load(plan + sequence + 1)
    share = tl.maximum(tl.cdiv(tl.load(plan + SEQUENCES), LANES), 1)
    first_lane = begin // share
    last_lane = (end - 1) // share
    if (begin < end) & (first_lane < last_lane):
        k = tl.arange(0, SHAPE.padded_size)
        sums = tl.zeros(k.shape, tl.float32)
        peak = tl.full((), NO_SCORE, tl.float32)
        total = 0.0
        for start in range(first_lane, last_lane + 1, MERGED_AT_ONCE):
            lane = start + tl.arange(0, MERGED_AT_ONCE)
            part = (lane + sequence) * heads + head
            present = lane <= last_lane
            scores = tl.load(part_scores + part, present, -math.inf)
            inside = present[:, None] & (k < SHAPE.size)
            values = tl.load(part_values + part[:, None] * SHAPE.size + k[None, :], inside, 0.0)
            new_peak = tl.maximum(peak, tl.max(scores))
            weights = tl.exp2(scores - new_peak)
            decay = tl.exp2(peak - new_peak)
            sums = sums * decay + tl.sum(weights[:, None] * values, 0)
            total = total * decay + tl.sum(weights)
            peak = new_peak
        tl.store(out + (sequence * heads + head) * SHAPE.size + k, sums / total, k < SHAPE.size)


def attend_decodes(
    qkv: Rows, heads: Heads, batch: Batch, plan: Tensor, cache: Tensor, out: Rows, tiles: Tiles, chip: Chip
) -> None:
    lanes = max(1, tiles.programs * chip.multiprocessors // heads.kv)
    most_decodes = min(len(qkv.data), batch.most_decodes)
    scores = plan.new_empty((lanes + most_decodes, heads.queries), dtype=torch.float32)
    shared = {
        "plan": plan,
        "part_scores": scores,
        "part_values": scores.new_empty((*scores.shape, heads.size)),
        "SHAPE": HeadShape.of(heads, qkv),
        "SEQUENCES": len(plan) - 1,
        "LANES": lanes,
    }
    _attend_decodes[heads.kv, lanes](
        operands=Operands.of(qkv, heads, cache, out),
        blocks=Table.of(batch.block_table, batch),
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        **shared,
        **tiles.launch_options,
    )
    _merge_decodes[most_decodes, heads.queries](out=out.data, num_warps=2, **shared)
