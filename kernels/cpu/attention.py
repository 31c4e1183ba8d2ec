"""PagedAttention, for decodes and prompt chunks alike.

A span is consecutive tokens of one sequence: a decode, or a piece of a prompt. The KV heads are divided into parts, and
a task, which one thread runs, computes one part of one span. `online_softmax.py` has the arithmetic for each head.
"""

import functools
from collections.abc import Callable

from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import inlined, named_for
from chairlift.kernels.cpu.codegen.instructions import InstructionSet
from chairlift.kernels.cpu.codegen.intrinsics import LANES, as_longs, float_of_bits
from chairlift.kernels.cpu.codegen.signature import Float16s, FloatBits, Floats, Ints, OptionalFloats, Stride
from chairlift.kernels.cpu.codegen.vectors import load, store
from chairlift.kernels.cpu.kv_cache import key_elements, padded_head_size
from chairlift.kernels.cpu.layouts import PANEL
from chairlift.kernels.cpu.online_softmax import (
    QUERY_STRIDE,
    SCORE_STRIDE,
    STATE_FLOATS,
    QuerySpan,
    Workspace,
    head_attention,
    start_softmax,
)
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import Recorder
from chairlift.kernels.interface import Batch, Heads, Rows

SPAN_QUERIES = 48  # The most queries that a span has for one KV head.
NO_WINDOW = 1 << 30
# A decode with a short context is not split by heads, if the step has enough spans to keep every thread busy.
SHORT_CONTEXT = 1024
ENOUGH_SPANS_PER_THREAD = 4


def span_tokens(heads: Heads) -> int:
    return max(1, SPAN_QUERIES // heads.group)


def heads_in_a_task(heads: Heads, threads: int) -> int:
    """The most KV heads per task that still leave a task for every thread. Adjacent heads are faster to read."""
    max_heads = max(1, heads.kv // threads)
    return max(count for count in range(1, max_heads + 1) if heads.kv % count == 0)


def workspace_floats(heads: Heads) -> int:
    queries = span_tokens(heads) * heads.group
    return LANES + queries * (QUERY_STRIDE + padded_head_size(heads) + SCORE_STRIDE + STATE_FLOATS)


@inlined
def lay_out_workspace(scratch: Floats, queries: int, padded_size: int) -> Workspace:
    query_rows = scratch + LANES
    sums = query_rows + queries * QUERY_STRIDE
    scores = sums + queries * padded_size
    states = scores + queries * SCORE_STRIDE
    return Workspace(streams=as_longs(scratch), queries=query_rows, sums=sums, scores=scores, states=states)


@inlined
def read_queries(span: QuerySpan, first_query: Floats, stride: int, scale: FloatBits, queries: Floats) -> None:
    for token in range(span.tokens):
        for head in range(span.group):
            source = first_query + (token * stride + head * span.size)
            target = queries + (token * span.group + head) * QUERY_STRIDE
            for k in range(0, span.padded_size, LANES):
                store(target + k, load(source + k) * float_of_bits(scale))


@inlined
def write_results(span: QuerySpan, sums: Floats, first_result: Floats, stride: int) -> None:
    panel_floats = span.tokens * span.group * PANEL  # `sums` is stored in panels: slices of PANEL head dimensions.
    whole_vectors = span.size - span.size % LANES
    for token in range(span.tokens):
        for head in range(span.group):
            source = sums + (token * span.group + head) * PANEL
            target = first_result + (token * stride + head * span.size)
            for k in range(0, whole_vectors, LANES):
                store(target + k, load(source + (k // PANEL * panel_floats + k % PANEL)))
            for k in range(whole_vectors, span.size):
                target[k] = source[k // PANEL * panel_floats + k % PANEL]


@functools.cache
def attend_kernel(instructions: InstructionSet) -> Callable[..., None]:
    attend_head = head_attention(instructions)

    def attend(
        begin: int,
        end: int,
        part: int,
        scratch: Floats,
        qkv: Floats,
        qkv_stride: Stride,
        kv_heads: int,
        heads_per_task: int,
        group: int,  # The query heads for each KV head.
        size: int,  # The size of one head.
        padded_size: int,
        window: int,
        scale: FloatBits,
        sinks: OptionalFloats,
        spans: Ints,
        span_count: Ints,
        rows: Ints,
        positions: Ints,
        block_table: Ints,
        block_table_stride: Stride,
        enough_spans: int,
        cache: Float16s,
        cache_stride: Stride,
        out: Floats,
        out_stride: Stride,
    ) -> None:
        """Compute attention for one span, over the KV heads of one part."""
        index = span_count[0] - 1 - begin  # The last spans have the longest contexts, so start them first.
        first_token = spans[2 * index]
        span = QuerySpan(
            position=positions[first_token],
            tokens=spans[2 * index + 1],
            context=positions[first_token] + spans[2 * index + 1],
            causal=True,
            group=group,
            size=size,
            padded_size=padded_size,
            window=window,
            blocks=block_table + rows[first_token] * block_table_stride,
            block_stride=cache_stride,
        )
        work = lay_out_workspace(scratch, span.tokens * group, padded_size)
        if span.tokens == 1 and span.position < SHORT_CONTEXT and span_count[0] >= enough_spans:
            heads_per_task = kv_heads  # Part 0 takes all the heads, and the other parts none.

        head_stride = 2 * key_elements(padded_size)
        for kv_head in range(part * heads_per_task, min(kv_heads, (part + 1) * heads_per_task)):
            column = kv_head * group * size
            keys = cache + kv_head * head_stride
            is_last_head = (kv_head + 1) % heads_per_task == 0
            read_queries(span, qkv + (first_token * qkv_stride + column), qkv_stride, scale, work.queries)
            start_softmax(span, work, sinks, first_head=kv_head * group)
            attend_head(span, work, keys, next_keys=keys if is_last_head else keys + head_stride)
            write_results(span, work.sums, out + (first_token * out_stride + column), out_stride)

    return named_for(instructions.name, attend)


def record_attend(
    recorder: Recorder,
    instructions: InstructionSet,
    *,
    qkv: Rows,
    heads: Heads,
    batch: Batch,
    spans: Tensor,
    cache: Tensor,
    out: Rows,
) -> None:
    threads = recorder.team.threads
    heads_per_task = heads_in_a_task(heads, threads)
    recorder.add(
        attend_kernel(instructions),
        Grid(batch.span_count, task_size=1, parts=heads.kv // heads_per_task, scratch_floats=workspace_floats(heads)),
        qkv=qkv.data,
        kv_heads=heads.kv,
        heads_per_task=heads_per_task,
        group=heads.group,
        size=heads.size,
        padded_size=padded_head_size(heads),
        window=heads.window or NO_WINDOW,
        scale=heads.score_scale,
        sinks=heads.sinks,
        spans=spans,
        span_count=batch.span_count,
        rows=batch.rows,
        positions=batch.positions,
        block_table=batch.block_table,
        enough_spans=ENOUGH_SPANS_PER_THREAD * threads,
        cache=cache,
        out=out.data,
    )
