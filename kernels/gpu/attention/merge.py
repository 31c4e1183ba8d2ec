"""Writes attention's output. If a span's keys were split among Triton programs, the last to finish merges the parts.

A span is consecutive query tokens of one sequence. A part is one program's result, over its share of the span's keys.
Merging in the same kernel saves a launch, and no program ever waits for another. Each program stores its part, passes a
barrier, and atomically increments a counter, which publishes its stores and makes earlier programs' stores visible.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from chairlift.kernels.gpu.attention.online_softmax import (
    NO_SCORE,
    AttentionOperands,
    AttentionSpan,
    Softmax,
    add_sinks,
    normalise,
    store_output,
)
from chairlift.kernels.gpu.attention.plan import AttentionPlan
from chairlift.kernels.gpu.compiler import Pointer, jit
from chairlift.kernels.gpu.kv_cache import padded_size
from chairlift.kernels.gpu.tiles import AttentionTiles
from chairlift.kernels.interface import Heads

FLOATS_PER_WARP = 1024  # How many floats a warp reads at once while merging.


class Parts(NamedTuple):
    outputs: Pointer  # [parts, KV heads, queries, padded size]: the attention over one part's keys
    log_totals: Pointer  # [parts, KV heads, queries]: the log-sum-exp of the part's scores, in base 2
    arrivals: Pointer  # [counters, KV heads]: how many of a span's parts have finished. Zero between launches.

    @classmethod
    def allocate(cls, count: int, heads: Heads, tiles: AttentionTiles, plan: AttentionPlan) -> "Parts":
        log_totals = plan.arrivals.new_empty((count, heads.kv, tiles.queries), dtype=torch.float32)
        outputs = log_totals.new_empty((*log_totals.shape, padded_size(heads)))
        return cls(outputs=outputs, log_totals=log_totals, arrivals=plan.arrivals)


class Split(NamedTuple):
    """A program's place among the programs that divide one span's keys."""

    own_part: tl.tensor  # This program's index in `Parts`.
    first_part: tl.tensor  # The span's parts are consecutive.
    parts: tl.tensor  # How many parts the span has.
    counter: tl.tensor  # A row of `arrivals` that no other split span uses.


def merge_constants(heads: Heads, tiles: AttentionTiles, max_queries: int) -> dict[str, int]:
    """How many queries and how many parts one pass of `_merge` takes."""
    vectors_per_pass = FLOATS_PER_WARP * tiles.warps // padded_size(heads)
    queries = min(max_queries, vectors_per_pass // 4)
    return {"MERGED_QUERIES": queries, "MERGED_PARTS": vectors_per_pass // queries}


@jit
def _merge(
    operands: AttentionOperands,
    parts: Parts,
    span: AttentionSpan,
    split: Split,
    query: tl.tensor,
    SHAPE: tl.constexpr,
    QUERIES: tl.constexpr,
    PARTS_AT_ONCE: tl.constexpr,
) -> None:
    """An online softmax over the parts, in which a peak is a running maximum and a total is a sum of weights.

    Loads use ".cg" to skip the L1 cache, which may lack other programs' stores.
    """
    size: tl.constexpr = SHAPE.padded_size
    sums = tl.zeros((query.shape[0], size), tl.float32)
    peaks = tl.full(query.shape, NO_SCORE, tl.float32)
    totals = tl.zeros(query.shape, tl.float32)
    exists = query < span.tokens * SHAPE.group
    for start in range(0, split.parts, PARTS_AT_ONCE):
        part = start + tl.arange(0, PARTS_AT_ONCE)[:, None]
        present = (part < split.parts) & exists[None, :]
        query_offset = ((split.first_part + part) * SHAPE.kv_heads + span.kv_head) * QUERIES + query[None, :]
        offsets = query_offset[:, :, None] * size + tl.arange(0, size)[None, None, :]
        outputs = tl.load(parts.outputs + offsets, present[:, :, None], 0.0, cache_modifier=".cg")
        scores = tl.load(parts.log_totals + query_offset, present, -math.inf, cache_modifier=".cg")
        new_peaks = tl.maximum(peaks, tl.max(scores, 0))
        weights = tl.exp2(scores - new_peaks[None, :])
        decay = tl.exp2(peaks - new_peaks)
        sums = sums * decay[:, None] + tl.sum(weights[:, :, None] * outputs, 0)
        totals = totals * decay + tl.sum(weights, 0)
        peaks = new_peaks
    store_output(operands, span, query, sums / tl.where(exists, totals, 1.0)[:, None], SHAPE)


@jit
def finish(
    softmax: Softmax,
    operands: AttentionOperands,
    parts: Parts,
    span: AttentionSpan,
    split: Split,
    SHAPE: tl.constexpr,
    MERGED_QUERIES: tl.constexpr,
    MERGED_PARTS: tl.constexpr,
) -> None:
    """Stores the output if the span has one part. Otherwise stores this part, and merges if it finished last."""
    query_count: tl.constexpr = softmax.sums.shape[0]
    query = tl.arange(0, query_count)
    if operands.sinks is not None:  # Only the span's first part adds the sinks, so that they count once.
        softmax = add_sinks(softmax, operands, span, split.own_part == split.first_part, SHAPE)
    outputs, log_totals = normalise(softmax, operands)
    if split.parts == 1:
        store_output(operands, span, query, outputs, SHAPE)
    else:
        exists = query < span.tokens * SHAPE.group
        query_offset = (split.own_part * SHAPE.kv_heads + span.kv_head) * query_count + query
        offsets = query_offset[:, None] * SHAPE.padded_size + tl.arange(0, SHAPE.padded_size)[None, :]
        tl.store(parts.outputs + offsets, outputs, exists[:, None])
        tl.store(parts.log_totals + query_offset, log_totals, exists)
        tl.debug_barrier()  # One thread performs the atomic, so every other thread must finish its stores first.
        counter = parts.arrivals + split.counter * SHAPE.kv_heads + span.kv_head
        if tl.atomic_add(counter, 1, sem="acq_rel") == split.parts - 1:
            tl.atomic_xchg(counter, 0, sem="relaxed")
            for start in range(0, span.tokens * SHAPE.group, MERGED_QUERIES):
                merged_query = start + tl.arange(0, MERGED_QUERIES)
                _merge(operands, parts, span, split, merged_query, SHAPE, query_count, MERGED_PARTS)
