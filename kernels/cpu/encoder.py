"""The kernels that only an encoder needs: LayerNorm, exact GELU, bidirectional attention and mean pooling."""

import functools
import math
from collections.abc import Callable

import torch
from numpy import float32

from chairlift.kernels.cpu.attention import (
    NO_WINDOW,
    SPAN_QUERIES,
    lay_out_workspace,
    read_queries,
    workspace_floats,
    write_results,
)
from chairlift.kernels.cpu.codegen.compiler import named_for
from chairlift.kernels.cpu.codegen.instructions import InstructionSet
from chairlift.kernels.cpu.codegen.intrinsics import LANES, as_floats, as_shorts, float_of_bits
from chairlift.kernels.cpu.codegen.signature import FloatBits, Floats, Ints, Stride
from chairlift.kernels.cpu.codegen.vectors import exp, fma, lane_sum, load, maximum, splat, store
from chairlift.kernels.cpu.kv_cache import key_elements, padded_head_size, store_key_and_value
from chairlift.kernels.cpu.online_softmax import QuerySpan, head_attention, start_softmax
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import Recorder
from chairlift.kernels.interface import Heads, Rows
from chairlift.kernels.paging import BLOCK_SIZE

# The normal distribution's tail, to within 1e-7: formula 26.2.17 of Abramowitz and Stegun. The highest power is first.
TAIL_SLOPE = 0.2316419  # The series is a polynomial in t = 1 / (1 + TAIL_SLOPE * |x|).
TAIL_SERIES = tuple(
    term / math.sqrt(2 * math.pi) for term in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
)


def add_layer_norm(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    update: Floats,
    update_stride: Stride,
    width: int,
    weight: Floats,
    bias: Floats,
    epsilon: FloatBits,
) -> None:
    """x = LayerNorm(x + update). The width must be a multiple of `LANES`."""
    for index in range(begin, end):
        row = x + index * x_stride
        sums = splat(0)
        for k in range(0, width, LANES):
            store(row + k, load(row + k) + load(update + (index * update_stride + k)))
            sums += load(row + k)
        mean = float32(lane_sum(sums) / width)
        squares = splat(0)
        for k in range(0, width, LANES):
            centred = load(row + k) - mean
            squares = fma(centred, centred, squares)
        scale = float32(1 / math.sqrt(lane_sum(squares) / width + float_of_bits(epsilon)))
        for k in range(0, width, LANES):
            store(row + k, fma((load(row + k) - mean) * scale, load(weight + k), load(bias + k)))


def gelu(begin: int, end: int, part: int, scratch: Floats, x: Floats, x_stride: Stride, width: int) -> None:
    """GELU(x) is max(x, 0) - |x| * tail(|x|), where tail is the upper tail of the normal distribution."""
    for row in range(begin, end):
        for k in range(row * x_stride, row * x_stride + width, LANES):
            values = load(x + k)
            magnitude = maximum(splat(0) - values, values)
            t = splat(1) / fma(magnitude, TAIL_SLOPE, 1)
            series = splat(TAIL_SERIES[0])
            for power in range(1, len(TAIL_SERIES)):
                series = fma(series, t, TAIL_SERIES[power])
            tail = series * t * exp(values * values * -0.5)
            store(x + k, maximum(0, values) - magnitude * tail)


def average_rows(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    width: int,
    ranges: Ints,
    out: Floats,
    out_stride: Stride,
) -> None:
    for index in range(begin, end):
        first_row = ranges[2 * index]  # `ranges` has a (first row, row count) pair for each row of `out`.
        row_count = ranges[2 * index + 1]
        for k in range(0, width, LANES):
            sums = splat(0)
            for row in range(first_row, first_row + row_count):
                sums += load(x + (row * x_stride + k))
            store(out + (index * out_stride + k), sums / float32(row_count))


@functools.cache
def bidirectional_kernel(instructions: InstructionSet) -> Callable[..., None]:
    attend_head = head_attention(instructions)

    def attend_bidirectional(
        begin: int,
        end: int,
        head: int,
        scratch: Floats,
        qkv: Floats,
        qkv_stride: Stride,
        width: int,
        size: int,
        padded_size: int,
        scale: FloatBits,
        runs: Ints,
        blocks: Ints,
        cache_offset: int,
        out: Floats,
        out_stride: Stride,
    ) -> None:
        """Compute one head of one sequence. Its keys and values are copied to `scratch`, laid out as a KV cache."""
        first_token = runs[2 * begin]  # `runs` has a (first token, token count) pair for each sequence.
        length = runs[2 * begin + 1]
        queries = qkv + (first_token * qkv_stride + head * size)
        results = out + (first_token * out_stride + head * size)
        cache = as_shorts(scratch + cache_offset)
        block_stride = 2 * key_elements(padded_size)
        for position in range(length):
            key = queries + (position * qkv_stride + width)
            block = cache + position // BLOCK_SIZE * block_stride
            store_key_and_value(key, key + width, size, padded_size, position % BLOCK_SIZE, block, as_shorts(scratch))
        for position in range(0, length, SPAN_QUERIES):  # A span is the queries that attention takes at once.
            span = QuerySpan(
                position=position,
                tokens=min(SPAN_QUERIES, length - position),
                context=length,
                causal=False,
                group=1,
                size=size,
                padded_size=padded_size,
                window=NO_WINDOW,
                blocks=blocks,
                block_stride=block_stride,
            )
            work = lay_out_workspace(scratch, span.tokens, padded_size)
            read_queries(span, queries + position * qkv_stride, qkv_stride, scale, work.queries)
            start_softmax(span, work, sinks=as_floats(0), first_head=0)
            attend_head(span, work, cache, next_keys=cache)
            write_results(span, work.sums, results + position * out_stride, out_stride)

    return named_for(instructions.name, attend_bidirectional)


def record_attend_bidirectional(
    recorder: Recorder, instructions: InstructionSet, *, qkv: Rows, heads: Heads, runs: Rows, out: Rows
) -> None:
    blocks = math.ceil(len(qkv.data) / BLOCK_SIZE)
    cache_floats = blocks * key_elements(padded_head_size(heads))  # Keys and values together: 2 float16s per float.
    recorder.add(
        bidirectional_kernel(instructions),
        Grid(runs.live, task_size=1, parts=heads.queries, scratch_floats=workspace_floats(heads) + cache_floats),
        qkv=qkv.data,
        width=heads.queries * heads.size,
        size=heads.size,
        padded_size=padded_head_size(heads),
        scale=heads.score_scale,
        runs=runs.data,
        blocks=torch.arange(blocks, dtype=torch.int32),
        cache_offset=workspace_floats(heads),
        out=out.data,
    )
