"""Divides a step's attention into tasks, once for all layers of one shape. No choice made here changes any result.

A span is consecutive tokens of one sequence: a decode, or a piece of a prompt. A tile is `KEY_TILE` keys. An item is
some tokens, which are its members, and a range of keys that they read together. A task is an item and some KV heads.

A span is normally one item, whose task walks all its tiles and writes the output. A span is instead split, into an item
for each tile, if it is too much work for one thread or shares a prefix with another span. Split spans that have the
same blocks in a tile join the same item, which reads those blocks once. Each member of such an item leaves its partial
result in a buffer, and a second operation merges them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from chairlift.kernels.cpu.attention.online_softmax import KEY_TILE, SUMS
from chairlift.kernels.cpu.codegen.compiler import inlined, subroutine
from chairlift.kernels.cpu.codegen.signature import Floats, Ints, Stride
from chairlift.kernels.cpu.kv_cache import padded_head_size
from chairlift.kernels.cpu.layouts import FLOAT_BYTES
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import Recorder, fixed_count
from chairlift.kernels.devices import lazy_zeros
from chairlift.kernels.interface import Batch, Heads
from chairlift.kernels.paging import BLOCK_SIZE
from chairlift.kernels.weight_format import ceil_div

ITEM_QUERIES = 96  # The most queries that an item has for one KV head.
NO_WINDOW = 1 << 30
# The buffer of partial results has this many bytes for each thread, within these bounds. Only the part in use takes
# memory. Spans that do not fit are not split.
PARTIAL_BYTES_PER_THREAD = 16 << 20
MIN_PARTIAL_BYTES = 64 << 20
MAX_PARTIAL_BYTES = 512 << 20

# The unit of cost is one query's attention to one block. Reading the block from memory costs `READ_COST`.
READ_COST = 16
TASKS_PER_THREAD = 4  # With at least this many tasks for each thread, the threads end at similar times.
LARGE_TASK_COST = 2048  # Giving a task more KV heads saves overhead only up to this cost.

# A plan is tables of int32 records. Every record has this many entries.
RECORD = 8
NONE = -1
# The entries of the header.
TASK_COUNT = 0
HEADS_PER_TASK = 1
MERGE_COUNT = 2
# Items and members both begin with their range of keys.
FIRST_KEY = 0
END_KEY = 1  # The position after the last key.
# The other entries of an item.
FIRST_MEMBER = 2
MEMBER_COUNT = 3
TABLE_OFFSET = 4  # Where the sequence's blocks start in the flattened block table.
# The other entries of a member, and the entries of a merge, which is a token of a split span.
TOKEN = 2
PARTIAL = 3  # The row of the buffer for a member's partial results, or NONE. For a merge, the row of its first tile.
TILE_COUNT = 4


class AttentionTables(NamedTuple):
    """Views of the one tensor that `plan_attention` returns."""

    header: Tensor  # [RECORD]
    items: Tensor  # [records, RECORD]
    members: Tensor
    merges: Tensor

    @classmethod
    def of(cls, plan: Tensor) -> "AttentionTables":
        return cls(plan[0, 0], *plan[1:])


def empty_plan(records: int) -> Tensor:
    return lazy_zeros((len(AttentionTables._fields), records, RECORD), torch.int32)


def span_tokens(heads: Heads) -> int:
    """The most tokens in a span, and in an item."""
    return max(1, ITEM_QUERIES // heads.group)


def partial_floats(heads: Heads) -> int:
    """The size of one token's partial results for one tile."""
    return heads.queries * (SUMS + padded_head_size(heads.size))


def partial_buffer_floats(threads: int) -> int:
    return min(max(MIN_PARTIAL_BYTES, threads * PARTIAL_BYTES_PER_THREAD), MAX_PARTIAL_BYTES) // FLOAT_BYTES


class Step(NamedTuple):
    """What the planner knows of a step. The planner itself fills the last two arrays."""

    spans: Ints  # [spans, 2]: first token and token count
    span_count: int
    rows: Ints  # [tokens]: the row of each token's sequence in `block_table`
    positions: Ints
    last_visible: Ints  # [tokens]: the position of the last key that each token attends to
    block_table: Ints
    block_table_stride: int
    window: int
    skipped_keys: int  # The leading keys that later queries ignore: 1 with `Heads.skips_first_key`, or else 0.
    group: int  # The query heads for each KV head.
    max_tokens: int  # The most tokens in an item.
    first_partials: Ints  # [spans]: the first row that a split span has in the buffer of partial results, or NONE
    next_tiles: Ints  # [spans]: the first tile of a split span that no item has yet


@inlined
def tokens_of(step: Step, span: int) -> int:
    return int(step.spans[2 * span + 1])


@subroutine
def keys_of(step: Step, span: int) -> tuple[int, int]:
    """The first position that any token of the span sees, and the position after the last."""
    first_token = step.spans[2 * span]
    last_token = first_token + tokens_of(step, span) - 1
    return max(0, step.positions[first_token] + 1 - step.window), step.last_visible[last_token] + 1


@subroutine
def tiles_of(step: Step, span: int) -> tuple[int, int]:
    first_key, end_key = keys_of(step, span)
    return first_key // KEY_TILE, (end_key + KEY_TILE - 1) // KEY_TILE


@inlined
def table_offset(step: Step, span: int) -> int:
    return int(step.rows[step.spans[2 * span]] * step.block_table_stride)


@subroutine
def cost_of(first_key: int, end_key: int, queries: int) -> int:
    """The cost of attention to these keys, for one KV head."""
    return ((end_key - 1) // BLOCK_SIZE + 1 - first_key // BLOCK_SIZE) * (queries + READ_COST)


@subroutine
def cost_of_span(step: Step, span: int) -> int:
    first_key, end_key = keys_of(step, span)
    return cost_of(first_key, end_key, tokens_of(step, span) * step.group)


@subroutine
def blocks_in_tile(step: Step, span: int, tile: int) -> tuple[int, int]:
    """The range of the span's block table that it reads in a tile."""
    first_key, end_key = keys_of(step, span)
    return max(first_key, tile * KEY_TILE) // BLOCK_SIZE, (min(end_key, (tile + 1) * KEY_TILE) - 1) // BLOCK_SIZE + 1


@subroutine
def read_same_blocks(step: Step, span: int, other: int, tile: int) -> bool:
    first, end = blocks_in_tile(step, span, tile)
    blocks = step.block_table + table_offset(step, span)
    other_blocks = step.block_table + table_offset(step, other)
    for index in range(first, end):
        if blocks[index] != other_blocks[index]:
            return False
    return first < end and blocks_in_tile(step, other, tile) == (first, end)


@subroutine
def shares_a_prefix(step: Step, span: int) -> bool:
    """Whether another span reads this span's first whole tile, and both spans fit in one item."""
    first_key, end_key = keys_of(step, span)
    tile = (first_key + KEY_TILE - 1) // KEY_TILE
    if end_key < (tile + 1) * KEY_TILE:
        return False
    room = step.max_tokens - tokens_of(step, span)
    for other in range(step.span_count):
        if other != span and tokens_of(step, other) <= room and read_same_blocks(step, span, other, tile):
            return True
    return False


@subroutine
def start_item(item: Ints, first_member: int, offset: int) -> None:
    item[FIRST_KEY] = NO_WINDOW
    item[END_KEY] = 0
    item[FIRST_MEMBER] = first_member
    item[MEMBER_COUNT] = 0
    item[TABLE_OFFSET] = offset


@subroutine
def add_member(item: Ints, members: Ints, token: int, first_key: int, end_key: int, partial: int) -> None:
    member = members + (item[FIRST_MEMBER] + item[MEMBER_COUNT]) * RECORD
    member[FIRST_KEY] = first_key
    member[END_KEY] = end_key
    member[TOKEN] = token
    member[PARTIAL] = partial
    item[FIRST_KEY] = min(item[FIRST_KEY], first_key)
    item[END_KEY] = max(item[END_KEY], end_key)
    item[MEMBER_COUNT] += 1


@subroutine
def add_span(item: Ints, members: Ints, step: Step, span: int) -> None:
    """Make the span's tokens members of the item. If the span is split, the item is for the span's next tile."""
    first_tile, end_tile = tiles_of(step, span)
    for index in range(tokens_of(step, span)):
        token = step.spans[2 * span] + index
        partial = NONE
        if step.first_partials[span] != NONE:
            partial = step.first_partials[span] + index * (end_tile - first_tile) + step.next_tiles[span] - first_tile
        position = step.positions[token]
        first_key = max(min(step.skipped_keys, position), position + 1 - step.window)
        add_member(item, members, token, first_key, step.last_visible[token] + 1, partial)
    step.next_tiles[span] += 1


@subroutine
def choose_splits(step: Step, kv_heads: int, threads: int, max_partials: int, merges: Ints) -> int:
    """Give the spans that are to be split their rows for partial results. Write their merges, and return how many."""
    total_cost = 0
    for span in range(step.span_count):
        total_cost += kv_heads * cost_of_span(step, span)
    partials = 0
    merge_count = 0
    for span in range(step.span_count):
        first_tile, end_tile = tiles_of(step, span)
        tiles = end_tile - first_tile
        step.first_partials[span] = NONE
        step.next_tiles[span] = first_tile
        if tiles == 1 or partials + tokens_of(step, span) * tiles > max_partials:
            continue
        is_too_large = threads > 1 and cost_of_span(step, span) * TASKS_PER_THREAD * threads > total_cost
        if is_too_large or shares_a_prefix(step, span):
            step.first_partials[span] = partials
            for index in range(tokens_of(step, span)):
                merge = merges + merge_count * RECORD
                merge[TOKEN] = step.spans[2 * span] + index
                merge[PARTIAL] = partials
                merge[TILE_COUNT] = tiles
                merge_count += 1
                partials += tiles
    return merge_count


@subroutine
def fill_tile_item(item: Ints, members: Ints, step: Step, span: int) -> None:
    """Make the item for a split span's next tile. Later split spans that read the same blocks there join it."""
    tile = step.next_tiles[span]
    add_span(item, members, step, span)
    for other in range(span + 1, step.span_count):
        is_waiting = step.first_partials[other] != NONE and step.next_tiles[other] == tile
        fits = item[MEMBER_COUNT] + tokens_of(step, other) <= step.max_tokens
        if is_waiting and fits and read_same_blocks(step, span, other, tile):
            add_span(item, members, step, other)
    item[FIRST_KEY] = max(item[FIRST_KEY], tile * KEY_TILE)
    item[END_KEY] = min(item[END_KEY], (tile + 1) * KEY_TILE)


@subroutine
def write_items(step: Step, items: Ints, members: Ints) -> int:
    """Return the number of items. The largest come first, so that the threads end on small tasks."""
    item_count = 0
    member_count = 0
    last_tile = 0
    for span in range(step.span_count - 1, -1, -1):  # The last spans have the longest contexts.
        if step.first_partials[span] != NONE:
            last_tile = max(last_tile, tiles_of(step, span)[1] - 1)
            continue
        item = items + item_count * RECORD
        start_item(item, member_count, table_offset(step, span))
        add_span(item, members, step, span)
        item_count += 1
        member_count += item[MEMBER_COUNT]
    for tile in range(last_tile + 1):
        for span in range(step.span_count):
            if step.first_partials[span] != NONE and step.next_tiles[span] == tile < tiles_of(step, span)[1]:
                item = items + item_count * RECORD
                start_item(item, member_count, table_offset(step, span))
                fill_tile_item(item, members, step, span)
                item_count += 1
                member_count += item[MEMBER_COUNT]
    return item_count


@subroutine
def count_tasks(header: Ints, items: Ints, item_count: int, kv_heads: int, group: int, threads: int) -> None:
    """Give each task as many KV heads as leaves enough tasks. A task prefetches one head while it computes another."""
    total_cost = 0
    largest_cost = 0
    for index in range(item_count):
        item = items + index * RECORD
        cost = cost_of(item[FIRST_KEY], item[END_KEY], item[MEMBER_COUNT] * group)
        total_cost += kv_heads * cost
        largest_cost = max(largest_cost, cost)
    max_task_cost = min(LARGE_TASK_COST, total_cost // (TASKS_PER_THREAD * threads))
    heads_per_task = 1
    for count in range(2, kv_heads + 1):
        if kv_heads % count == 0 and count * largest_cost <= max_task_cost:
            heads_per_task = count
    header[HEADS_PER_TASK] = heads_per_task
    header[TASK_COUNT] = item_count * (kv_heads // heads_per_task)


def plan_attention(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    spans: Ints,
    span_count: Ints,
    rows: Ints,
    positions: Ints,
    last_visible: Ints,
    block_table: Ints,
    block_table_stride: Stride,
    window: int,
    skipped_keys: int,
    kv_heads: int,
    group: int,
    max_tokens: int,
    threads: int,
    max_partials: int,
    span_state: Ints,
    header: Ints,
    items: Ints,
    members: Ints,
    merges: Ints,
) -> None:
    step = Step(
        spans=spans,
        span_count=int(span_count[0]),
        rows=rows,
        positions=positions,
        last_visible=last_visible,
        block_table=block_table,
        block_table_stride=block_table_stride,
        window=window,
        skipped_keys=skipped_keys,
        group=group,
        max_tokens=max_tokens,
        first_partials=span_state,
        next_tiles=span_state + span_count[0],
    )
    header[MERGE_COUNT] = choose_splits(step, kv_heads, threads, max_partials, merges)
    count_tasks(header, items, write_items(step, items, members), kv_heads, group, threads)


def record_plan(recorder: Recorder, heads: Heads, batch: Batch) -> Tensor:
    threads = recorder.team.threads
    tokens = len(batch.positions)
    max_tiles = ceil_div(batch.block_table.shape[1] * BLOCK_SIZE, KEY_TILE)
    max_partials = min(tokens * max_tiles, partial_buffer_floats(threads) // partial_floats(heads))
    plan = empty_plan(records=tokens + max_partials)
    recorder.add(
        plan_attention,
        Grid(fixed_count(1), task_size=1),
        spans=batch.spans,
        span_count=batch.span_count,
        rows=batch.rows,
        positions=batch.positions,
        last_visible=batch.last_visible(heads),
        block_table=batch.block_table,
        window=heads.window or NO_WINDOW,
        skipped_keys=int(heads.skips_first_key),
        kv_heads=heads.kv,
        group=heads.group,
        max_tokens=span_tokens(heads),
        threads=threads,
        max_partials=max_partials,
        span_state=torch.zeros(2 * len(batch.spans), dtype=torch.int32),
        **AttentionTables.of(plan)._asdict(),
    )
    return plan
