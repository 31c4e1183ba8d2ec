"""Paged attention. Prompt chunks and decodes have a kernel each, over the same batch and around the same inner loop.

A tile's rows are all the query heads of one KV head, for as many tokens as fit, so keys are read once for the group.
"""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, jit
from chairlift.kernels.gpu.formats import load_cached
from chairlift.kernels.gpu.tiles import Chip, Tiles, power_of_two
from chairlift.kernels.interface import BLOCK_SIZE, Batch, Heads, Rows

NO_SCORE = tl.constexpr(-1e30)  # Finite, so that the difference of two is zero.
MERGED_AT_ONCE = 16


@jit
def _accumulate(
    queries: tl.tensor, query_positions: tl.tensor, sums: tl.tensor, peaks: tl.tensor, totals: tl.tensor,
    head: tl.tensor, blocks: tl.tensor, begin: tl.tensor, end: tl.tensor, oldest: tl.tensor, context: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Fold positions [begin, end) into a running softmax, in base 2. Unless MASKED, every query sees them all."""
    k = tl.arange(0, PADDED_SIZE)[None, :]
    for start in range(begin, end, KEYS):
        position = start + tl.arange(0, KEYS)
        written = (position >= oldest) & (position < context) if MASKED else tl.full((KEYS,), True, tl.int1)
        block = tl.load(blocks + position // BLOCK, written, 0).to(tl.int64)
        slots = head + (block * (KV_HEADS * 2 * BLOCK * SIZE) + position % BLOCK * SIZE)[:, None] + k
        inside = written[:, None] & (k < SIZE)  # Unwritten slots can hold NaN, which a weight of zero would not hide.
        scores = tl.dot(queries, tl.trans(load_cached(slots, inside, queries)), input_precision="ieee") * scale
        if MASKED:
            seen = position[None, :] <= query_positions[:, None]
            if WINDOW is not None:
                seen &= position[None, :] > query_positions[:, None] - WINDOW
            scores = tl.where(seen, scores, -math.inf)
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peaks[:, None]), tl.exp2(peaks - new_peaks)
        values = load_cached(slots + BLOCK * SIZE, inside, queries)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee")
        peaks, totals = new_peaks, totals * decay + tl.sum(weights, 1)
    return sums, peaks, totals


@jit
def _oldest_seen(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return position * 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)


@jit
def _attend_prompts(
    qkv: tl.tensor, cache: tl.tensor, out: tl.tensor, scale: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    block_table: tl.tensor, table_stride: tl.tensor, decode_count: tl.tensor, span_count: tl.tensor, spans: tl.tensor,
    STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, span = tl.program_id(0), tl.load(span_count) - 1 - tl.program_id(1)  # The longest start first.
    if span >= tl.load(decode_count):
        token, tokens = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
        first, blocks = tl.load(positions + token), block_table + tl.load(rows + token).to(tl.int64) * table_stride
        query, k = tl.arange(0, QUERIES), tl.arange(0, PADDED_SIZE)[None, :]
        offset, column = query // GROUP, (kv_head * GROUP + query % GROUP)[:, None] * SIZE + k
        inside = (offset < tokens)[:, None] & (k < SIZE)
        queries = tl.load(qkv + (token + offset)[:, None] * STRIDE + column, inside, 0.0)

        sums = tl.zeros((QUERIES, PADDED_SIZE), tl.float32)
        peaks, totals = tl.full((QUERIES,), NO_SCORE, tl.float32), tl.zeros((QUERIES,), tl.float32)
        head, oldest, context = cache + kv_head * (2 * BLOCK * SIZE), _oldest_seen(first, WINDOW), first + tokens
        query_positions, masked_from = first + tl.minimum(offset, tokens - 1), oldest // KEYS * KEYS
        if WINDOW is None:
            masked_from = first // KEYS * KEYS
            sums, peaks, totals = _accumulate(
                queries, query_positions, sums, peaks, totals, head, blocks, 0, masked_from, oldest, context, scale,
                KV_HEADS, SIZE, PADDED_SIZE, WINDOW, BLOCK, KEYS, MASKED=False,
            )  # fmt: skip
        sums, peaks, totals = _accumulate(
            queries, query_positions, sums, peaks, totals, head, blocks, masked_from, context, oldest, context, scale,
            KV_HEADS, SIZE, PADDED_SIZE, WINDOW, BLOCK, KEYS, MASKED=True,
        )  # fmt: skip
        tl.store(out + (token + offset)[:, None] * (KV_HEADS * GROUP * SIZE) + column, sums / totals[:, None], inside)


@jit
def _plan_decodes(
    positions: tl.tensor, decode_count: tl.tensor, plan: tl.tensor,
    WINDOW: tl.constexpr, KEYS: tl.constexpr, SEQUENCES: tl.constexpr,
) -> None:  # fmt: skip
    """The work list: lay all sequences' key tiles end to end. Sequence s has [plan[s], plan[s + 1]) of them."""
    sequence = tl.arange(0, SEQUENCES)
    live = sequence < tl.load(decode_count)
    position = tl.load(positions + sequence, live, 0)
    tiles = tl.where(live, position // KEYS - _oldest_seen(position, WINDOW) // KEYS + 1, 0)
    tl.store(plan, 0)
    tl.store(plan + 1 + sequence, tl.cumsum(tiles, 0))


@jit
def _attend_decodes(
    qkv: tl.tensor, cache: tl.tensor, out: tl.tensor, scale: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    block_table: tl.tensor, table_stride: tl.tensor, plan: tl.tensor, partial_values: tl.tensor,
    partial_scores: tl.tensor,
    STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, SEQUENCES: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane takes an equal stretch of the work list. A sequence that crosses lanes leaves a part in each."""
    kv_head, lane = tl.program_id(0), tl.program_id(1)
    all_tiles, ends = tl.load(plan + SEQUENCES), tl.load(plan + 1 + tl.arange(0, SEQUENCES))
    share = tl.cdiv(all_tiles, LANES)
    lane_begin, lane_end = lane * share, tl.minimum((lane + 1) * share, all_tiles)
    first_sequence = tl.sum((ends <= lane_begin).to(tl.int32))
    end_sequence = tl.where(lane_begin < lane_end, tl.sum((ends < lane_end).to(tl.int32)) + 1, 0)

    member, k = tl.arange(0, QUERIES), tl.arange(0, PADDED_SIZE)[None, :]
    query_head, inside = kv_head * GROUP + member, (member < GROUP)[:, None] & (k < SIZE)
    column, head = query_head[:, None] * SIZE + k, cache + kv_head * (2 * BLOCK * SIZE)
    for sequence in range(first_sequence, end_sequence):
        begin, end = tl.load(plan + sequence), tl.load(plan + sequence + 1)
        position = tl.load(positions + sequence)
        blocks = block_table + tl.load(rows + sequence).to(tl.int64) * table_stride
        oldest = _oldest_seen(position, WINDOW)
        shift = oldest // KEYS - begin  # From the work list's tiles to the sequence's own.
        sums, peaks, totals = _accumulate(
            tl.load(qkv + sequence * STRIDE + column, inside, 0.0),
            position + tl.zeros((QUERIES,), tl.int32), tl.zeros((QUERIES, PADDED_SIZE), tl.float32),
            tl.full((QUERIES,), NO_SCORE, tl.float32), tl.zeros((QUERIES,), tl.float32),
            head, blocks, (tl.maximum(begin, lane_begin) + shift) * KEYS, (tl.minimum(end, lane_end) + shift) * KEYS,
            oldest, position + 1, scale, KV_HEADS, SIZE, PADDED_SIZE, WINDOW, BLOCK, KEYS, MASKED=True,
        )  # fmt: skip
        values = sums / totals[:, None]
        if (begin >= lane_begin) & (end <= lane_end):
            tl.store(out + sequence * (KV_HEADS * GROUP * SIZE) + column, values, inside)
        else:
            part = (lane + sequence) * (KV_HEADS * GROUP)  # Both only grow along the list, so the sum is unique.
            tl.store(partial_values + part * SIZE + column, values, inside)
            tl.store(partial_scores + part + query_head, peaks + tl.log2(totals), member < GROUP)


@jit
def _merge_decodes(
    out: tl.tensor, plan: tl.tensor, partial_values: tl.tensor, partial_scores: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, SEQUENCES: tl.constexpr, LANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    sequence, head = tl.program_id(0), tl.program_id(1)
    begin, end = tl.load(plan + sequence), tl.load(plan + sequence + 1)
    share = tl.maximum(tl.cdiv(tl.load(plan + SEQUENCES), LANES), 1)
    first_lane, last_lane = begin // share, (end - 1) // share
    if (begin < end) & (first_lane < last_lane):
        k = tl.arange(0, PADDED_SIZE)
        sums, peak, total = tl.zeros((PADDED_SIZE,), tl.float32), tl.full((), NO_SCORE, tl.float32), 0.0
        for start in range(first_lane, last_lane + 1, AT_ONCE):
            lane = start + tl.arange(0, AT_ONCE)
            part, present = (lane + sequence) * HEADS + head, lane <= last_lane
            scores = tl.load(partial_scores + part, present, -math.inf)
            values = tl.load(partial_values + part[:, None] * SIZE + k[None, :], present[:, None] & (k < SIZE), 0.0)
            new_peak = tl.maximum(peak, tl.max(scores))
            weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
            sums = sums * decay + tl.sum(weights[:, None] * values, 0)
            peak, total = new_peak, total * decay + tl.sum(weights)
        tl.store(out + (sequence * HEADS + head) * SIZE + k, sums / total, k < SIZE)


def padded_size(heads: Heads) -> int:
    return max(16, power_of_two(heads.size))


def common_arguments(qkv: Rows, heads: Heads, batch: Batch, cache: Tensor, out: Rows) -> dict[str, Any]:
    return {
        "qkv": qkv.data, "cache": cache, "out": out.data, "scale": math.log2(math.e) * heads.score_scale,
        "rows": batch.rows, "positions": batch.positions,
        "block_table": batch.block_table, "table_stride": batch.block_table.stride(0),
        "KV_HEADS": heads.kv, "GROUP": heads.group, "SIZE": heads.size, "PADDED_SIZE": padded_size(heads),
        "STRIDE": qkv.data.stride(0), "WINDOW": heads.window, "BLOCK": BLOCK_SIZE,
    }  # fmt: skip


def tile_arguments(tiles: Tiles) -> dict[str, int]:
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": MOST_REGISTERS}
    return {"QUERIES": tiles.queries, "KEYS": tiles.keys, **options}


def attend_prompts(qkv: Rows, heads: Heads, batch: Batch, cache: Tensor, out: Rows, tiles: Tiles) -> None:
    _attend_prompts[heads.kv, len(batch.spans)](
        decode_count=batch.decode_count, span_count=batch.span_count, spans=batch.spans,
        **common_arguments(qkv, heads, batch, cache, out), **tile_arguments(tiles),
    )  # fmt: skip


def plan_decodes(heads: Heads, batch: Batch, tiles: Tiles) -> Tensor:
    sequences = power_of_two(batch.most_decodes)
    plan = batch.rows.new_empty(1 + sequences)
    _plan_decodes[(1,)](batch.positions, batch.decode_count, plan, heads.window, tiles.keys, sequences)
    return plan


def attend_decodes(
    qkv: Rows, heads: Heads, batch: Batch, plan: Tensor, cache: Tensor, out: Rows, tiles: Tiles, chip: Chip
) -> None:
    lanes, most = max(1, tiles.programs * chip.multiprocessors // heads.kv), min(len(qkv.data), batch.most_decodes)
    scores = plan.new_empty((lanes + most, heads.queries), dtype=torch.float32)
    shared = {
        "plan": plan, "partial_scores": scores, "partial_values": scores.new_empty((*scores.shape, heads.size)),
        "SEQUENCES": len(plan) - 1, "LANES": lanes,
    }  # fmt: skip
    _attend_decodes[heads.kv, lanes](
        **shared, **common_arguments(qkv, heads, batch, cache, out), **tile_arguments(tiles)
    )
    _merge_decodes[most, heads.queries](
        out=out.data, HEADS=heads.queries, SIZE=heads.size, PADDED_SIZE=padded_size(heads), AT_ONCE=MERGED_AT_ONCE,
        num_warps=2, **shared,
    )  # fmt: skip
