"""PagedAttention, for decodes and prompt chunks alike: the kernels that run a step's plan, its list of work items.

An item is a range of keys, and the tokens (its members) that read them. A task is one item, for some KV heads.
Items and members are stored as `RECORD` ints each. A span is consecutive tokens of one sequence, and a tile is
`KEY_TILE` keys. A "split" span has an item for each tile, and the tiles' results are then merged. A head's share is the
part of a cache block that belongs to one KV head, and `shares` holds their addresses. `plan.py` has the details.
"""

import functools
from collections.abc import Callable

from numpy import float32
from torch import Tensor

from chairlift.kernels.cpu.attention import plan
from chairlift.kernels.cpu.attention.online_softmax import (
    KEY_TILE,
    SUMS,
    TILE_BLOCKS,
    TO_BASE_2,
    Queries,
    Tile,
    finish_result,
    gather_scales,
    merge_partial,
    start_result,
    tile_attention,
)
from chairlift.kernels.cpu.attention.plan import END_KEY, FIRST_KEY, NONE, PARTIAL, RECORD, TOKEN, AttentionTables
from chairlift.kernels.cpu.attention.products import OUT_STRIDE, x_row_bytes
from chairlift.kernels.cpu.codegen.compiler import also_compiled, inlined, named_for, subroutine
from chairlift.kernels.cpu.codegen.intrinsics import LANES, address_of, as_bytes, as_ints, as_longs, float_of_bits
from chairlift.kernels.cpu.codegen.prefetch import prefetch_range
from chairlift.kernels.cpu.codegen.signature import Bytes, FloatBits, Floats, Ints, Longs, OptionalFloats, Stride
from chairlift.kernels.cpu.codegen.vectors import load, store
from chairlift.kernels.cpu.kv_cache import KEYS, KvFormat, head_bytes, head_rounder, padded_head_size
from chairlift.kernels.cpu.layouts import FLOAT_BYTES
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import Recorder
from chairlift.kernels.interface import Heads, Rows
from chairlift.kernels.paging import BLOCK_SIZE

MERGES_IN_A_TASK = 4
TILE_HEADER_FLOATS = 4 * TILE_BLOCKS + 2 * KEY_TILE  # A `Tile`'s two lists of int64 addresses, and its scales.


@also_compiled
def result_floats(size: int) -> int:
    """A result has softmax statistics, and from the offset `SUMS` on its sums. Python and kernels both call this."""
    return SUMS + padded_head_size(size)


def workspace_floats(kv: KvFormat, heads: Heads) -> int:
    """A task's scratch memory holds a `Tile`, then each query's result, and then the `Queries`."""
    # `tile_rows` queries are multiplied at once, into three buffers whose rows are `OUT_STRIDE` floats apart.
    # `x_row_bytes` is the size of one quantized query.
    tile = TILE_HEADER_FLOATS + 3 * kv.instructions.tile_rows * OUT_STRIDE
    query = result_floats(heads.size) + x_row_bytes(kv) // FLOAT_BYTES + 3  # The 3 are a scale and two positions.
    return tile + plan.span_tokens(heads) * heads.group * query


@inlined
def lay_out_workspace(
    scratch: Floats, tile_rows: int, count: int, size: int, row_bytes: int
) -> tuple[Tile, Floats, Queries]:
    """`count` is the number of queries. `visible` gets each query's first key and end key."""
    key_scales = scratch + 4 * TILE_BLOCKS
    scores = scratch + TILE_HEADER_FLOATS
    tile = Tile(
        shares=as_longs(scratch),
        next_shares=as_longs(scratch) + TILE_BLOCKS,
        key_scales=key_scales,
        value_scales=key_scales + KEY_TILE,
        scores=scores,
        weights=as_bytes(scores + tile_rows * OUT_STRIDE),
        partials=scores + 2 * tile_rows * OUT_STRIDE,
    )
    results = scores + 3 * tile_rows * OUT_STRIDE
    rows = results + count * result_floats(size)
    scales = rows + count * (row_bytes // FLOAT_BYTES)
    return tile, results, Queries(rows=as_bytes(rows), scales=scales, visible=as_ints(scales + count))


@subroutine
def locate_tile(shares: Longs, item: Ints, tile_start: int, blocks: Ints, head_cache: Bytes, block_stride: int) -> None:
    """Find a head's share of each block of a tile, and prefetch its scales. `head_cache` is its share of block 0.

    A block outside the item's keys may not exist, so the nearest block inside stands in for it.
    """
    for index in range(TILE_BLOCKS):
        position = min(max(tile_start + index * BLOCK_SIZE, item[FIRST_KEY]), item[END_KEY] - 1)
        share = head_cache + blocks[position // BLOCK_SIZE] * block_stride
        shares[index] = address_of(share)
        prefetch_range(share, KEYS)  # The scales fill the bytes before the offset `KEYS`.


@inlined
def keys_seen(visible: Ints, rows: int, first_key: int, end_key: int) -> tuple[int, int]:
    """The part of [first_key, end_key) that any of the first `rows` queries sees. It has at least one key."""
    begin = end_key - 1
    end = first_key + 1
    for row in range(rows):
        begin = min(begin, visible[2 * row])
        end = max(end, visible[2 * row + 1])
    begin = max(begin, first_key)
    return begin, max(begin + 1, min(end, end_key))


@functools.cache
def query_loader(kv: KvFormat) -> Callable[..., None]:
    find_scale, round_query = head_rounder(kv.operand)  # Rounding is quantizing, with a scale for each head.
    row_bytes = x_row_bytes(kv)

    def load_queries(
        queries: Queries,
        source: Floats,  # Token 0's first query for this KV head.
        stride: int,
        members: Ints,
        member_count: int,
        group: int,
        size: int,
        score_scale: float32,
    ) -> None:
        """Fill `queries` with each member's queries for one KV head."""
        for index in range(member_count):  # Successive tokens lie too far apart for the hardware prefetcher.
            prefetch_range(source + members[index * RECORD + TOKEN] * stride, group * size * FLOAT_BYTES)
        for index in range(member_count):
            heads = source + members[index * RECORD + TOKEN] * stride
            for head in range(group):
                queries.scales[index * group + head] = find_scale(heads + head * size, size)
        for index in range(member_count):
            member = members + index * RECORD
            heads = source + member[TOKEN] * stride
            for head in range(group):
                query = index * group + head
                round_query(heads + head * size, size, queries.scales[query], queries.rows + query * row_bytes)
                queries.scales[query] = queries.scales[query] * score_scale * float32(TO_BASE_2)
                queries.visible[2 * query] = member[FIRST_KEY]
                queries.visible[2 * query + 1] = member[END_KEY]

    return subroutine(named_for(kv.name, load_queries))


@functools.cache
def attend_kernel(kv: KvFormat) -> Callable[..., None]:
    attend_tile = tile_attention(kv)
    load_queries = query_loader(kv)
    tile_rows = kv.instructions.tile_rows
    row_bytes = x_row_bytes(kv)
    element_bytes = kv.element.itemsize

    def attend(
        begin: int,
        end: int,
        part: int,
        scratch: Floats,
        qkv: Floats,
        qkv_stride: Stride,
        kv_heads: int,
        group: int,  # The query heads for each KV head.
        size: int,  # The size of one head.
        scale: FloatBits,
        sinks: OptionalFloats,
        header: Ints,
        items: Ints,
        members: Ints,
        block_table: Ints,
        cache: Bytes,
        cache_stride: Stride,
        partials: OptionalFloats,  # [rows, query heads, `result_floats`]: for the members of split spans
        out: Floats,
        out_stride: Stride,
    ) -> None:
        """Run one task. Every kernel gets a range of tasks from `begin` to `end`, and here it has only one."""
        heads_per_task = header[plan.HEADS_PER_TASK]
        item = items + begin * heads_per_task // kv_heads * RECORD
        first_head = begin * heads_per_task % kv_heads
        members = members + item[plan.FIRST_MEMBER] * RECORD
        member_count = item[plan.MEMBER_COUNT]
        is_split = members[PARTIAL] != NONE
        blocks = block_table + item[plan.TABLE_OFFSET]
        first_tile_start = item[FIRST_KEY] // KEY_TILE * KEY_TILE
        count = member_count * group
        result_size = result_floats(size)
        share_bytes = head_bytes(size, element_bytes)
        tile, results, queries = lay_out_workspace(scratch, tile_rows, count, size, row_bytes)
        query_sets = (count + tile_rows - 1) // tile_rows  # The sets have about equal sizes.

        locate_tile(tile.next_shares, item, first_tile_start, blocks, cache + first_head * share_bytes, cache_stride)
        for kv_head in range(first_head, first_head + heads_per_task):
            first_query = qkv + kv_head * group * size
            load_queries(queries, first_query, qkv_stride, members, member_count, group, size, float_of_bits(scale))
            if not is_split:
                for index in range(member_count):
                    for head in range(group):
                        result = results + (index * group + head) * result_size
                        start_result(result, size, sinks, kv_head * group + head)

            head_cache = cache + kv_head * share_bytes
            for tile_start in range(first_tile_start, item[END_KEY], KEY_TILE):
                for index in range(TILE_BLOCKS):
                    tile.shares[index] = tile.next_shares[index]
                if tile_start + KEY_TILE < item[END_KEY]:
                    locate_tile(tile.next_shares, item, tile_start + KEY_TILE, blocks, head_cache, cache_stride)
                elif kv_head + 1 < first_head + heads_per_task:
                    next_head_cache = head_cache + share_bytes
                    locate_tile(tile.next_shares, item, first_tile_start, blocks, next_head_cache, cache_stride)
                first_key = max(item[FIRST_KEY], tile_start)
                end_key = min(item[END_KEY], tile_start + KEY_TILE)
                gather_scales(tile, first_key - tile_start, end_key - tile_start)
                if end_key == item[END_KEY] and not is_split:
                    for index in range(member_count):
                        target = out + (members[index * RECORD + TOKEN] * out_stride + kv_head * group * size)
                        prefetch_range(target, group * size * FLOAT_BYTES)
                for index in range(query_sets):
                    first = count * index // query_sets
                    rows = count * (index + 1) // query_sets - first
                    subset = Queries(
                        queries.rows + first * row_bytes, queries.scales + first, queries.visible + 2 * first
                    )
                    seen_begin, seen_end = keys_seen(subset.visible, rows, first_key, end_key)
                    attend_tile(tile, subset, rows, size, tile_start, seen_begin - tile_start, seen_end - tile_start)
                    for query in range(first, first + rows):
                        partial = tile.partials + (query - first) * OUT_STRIDE
                        if is_split:
                            row = members[query // group * RECORD + PARTIAL]
                            saved = partials + ((row * kv_heads + kv_head) * group + query % group) * result_size
                            for k in range(0, result_size, LANES):
                                store(saved + k, load(partial + k))
                        else:
                            merge_partial(results + query * result_size, partial, size)

            if not is_split:
                for index in range(member_count):
                    target = out + (members[index * RECORD + TOKEN] * out_stride + kv_head * group * size)
                    for head in range(group):
                        finish_result(results + (index * group + head) * result_size, size, target + head * size)

    return named_for(kv.name, attend)


def merge_tiles(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    heads: int,
    parts: int,
    size: int,
    sinks: OptionalFloats,
    merges: Ints,
    partials: Floats,
    out: Floats,
    out_stride: Stride,
) -> None:
    """Merge the partial results of tokens of split spans, for one part of the query heads."""
    for index in range(begin, end):
        merge = merges + index * RECORD
        for head in range(heads * part // parts, heads * (part + 1) // parts):
            start_result(scratch, size, sinks, head)
            for row in range(merge[PARTIAL], merge[PARTIAL] + merge[plan.TILE_COUNT]):
                merge_partial(scratch, partials + (row * heads + head) * result_floats(size), size)
            finish_result(scratch, size, out + (merge[TOKEN] * out_stride + head * size))


def record_tasks(
    recorder: Recorder,
    kv: KvFormat,
    *,
    qkv: Rows,
    heads: Heads,
    tables: AttentionTables,
    block_table: Tensor,
    cache: Tensor,
    partials: Tensor | None,
    out: Rows,
) -> None:
    """Add a plan's tasks, without its merges, to the recording that each step replays, like a CUDA graph.

    `partials` may be None if the plan never splits a span.
    """
    recorder.add(
        attend_kernel(kv),
        Grid(tables.header[plan.TASK_COUNT :][:1], task_size=1, scratch_floats=workspace_floats(kv, heads)),
        qkv=qkv.data,
        kv_heads=heads.kv,
        group=heads.group,
        size=heads.size,
        scale=heads.score_scale,
        sinks=heads.sinks,
        header=tables.header,
        items=tables.items,
        members=tables.members,
        block_table=block_table,
        cache=cache,
        partials=partials,
        out=out.data,
    )


def record_attend(
    recorder: Recorder,
    kv: KvFormat,
    *,
    qkv: Rows,
    heads: Heads,
    tables: AttentionTables,
    block_table: Tensor,
    cache: Tensor,
    out: Rows,
) -> None:
    threads = recorder.team.threads
    partials = recorder.temporary("partial attention", 1, plan.partial_buffer_floats(threads))
    record_tasks(
        recorder,
        kv,
        qkv=qkv,
        heads=heads,
        tables=tables,
        block_table=block_table,
        cache=cache,
        partials=partials,
        out=out,
    )
    parts = min(heads.queries, threads)
    recorder.add(
        merge_tiles,
        Grid(tables.header[plan.MERGE_COUNT :][:1], MERGES_IN_A_TASK, parts, scratch_floats=result_floats(heads.size)),
        heads=heads.queries,
        parts=parts,
        size=heads.size,
        sinks=heads.sinks,
        merges=tables.merges,
        partials=partials,
        out=out.data,
    )
