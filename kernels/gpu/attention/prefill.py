"""Attention for the spans of prompt chunks: a program for each span and KV head."""

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.attention.online_softmax import (
    Operands,
    Span,
    accumulate,
    empty_softmax,
    load_queries,
    oldest_seen,
    store_output,
)
from chairlift.kernels.gpu.compiler import jit
from chairlift.kernels.gpu.kv_cache import HeadShape
from chairlift.kernels.gpu.tables import Table, row_of
from chairlift.kernels.gpu.tiles import Tiles
from chairlift.kernels.interface import Batch, Heads, Rows


@jit
def _attend_prefill(
    operands: Operands,
    blocks: Table,
    decode_count: tl.tensor,
    span_count: tl.tensor,
    spans: tl.tensor,
    SHAPE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    index = tl.load(span_count) - 1 - tl.program_id(1)  # The longest context starts first.
    if index >= tl.load(decode_count):
        token = tl.load(spans + 2 * index)
        span = Span(
            token=token,
            tokens=tl.load(spans + 2 * index + 1),
            position=tl.load(blocks.positions + token),
            blocks=row_of(blocks, token),
            kv_head=tl.program_id(0),
        )
        queries = load_queries(operands, span, SHAPE, QUERIES)
        softmax = empty_softmax(QUERIES, SHAPE.padded_size)
        masked_from = oldest_seen(span.position, SHAPE.window) // KEYS * KEYS
        if SHAPE.window is None:  # Tiles that end before the span need no causal mask.
            masked_from = span.position // KEYS * KEYS
            softmax = accumulate(softmax, queries, operands, span, 0, masked_from, SHAPE, KEYS, MASKED=False)
        end = span.position + span.tokens
        softmax = accumulate(softmax, queries, operands, span, masked_from, end, SHAPE, KEYS, MASKED=True)
        store_output(operands, span, tl.arange(0, QUERIES), softmax.sums / softmax.totals[:, None], SHAPE)


def attend_prefill(qkv: Rows, heads: Heads, batch: Batch, cache: Tensor, out: Rows, tiles: Tiles) -> None:
    _attend_prefill[heads.kv, len(batch.spans)](
        operands=Operands.of(qkv, heads, cache, out),
        blocks=Table.of(batch.block_table, batch),
        decode_count=batch.decode_count,
        span_count=batch.span_count,
        spans=batch.spans,
        SHAPE=HeadShape.of(heads, qkv),
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        **tiles.launch_options,
    )
