"""An encoder's attention, in which each token sees its whole run. A run is one sequence's tokens.

The keys and values are copied to a temporary KV cache, in which each run has consecutive blocks. The decoder's kernel
then attends to them. That kernel's work comes as items: a range of keys, and the tokens (members) that read the keys.
"""

import functools
from collections.abc import Callable

import torch

from chairlift.kernels.cpu.attention import plan
from chairlift.kernels.cpu.attention.paged import record_tasks
from chairlift.kernels.cpu.attention.plan import NONE, RECORD, AttentionTables
from chairlift.kernels.cpu.codegen.compiler import named_for
from chairlift.kernels.cpu.codegen.prefetch import prefetch_range
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats, Ints, Stride
from chairlift.kernels.cpu.kv_cache import KvFormat, head_bytes, padded_head_size, slot_writer
from chairlift.kernels.cpu.layouts import FLOAT_BYTES
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import Recorder, fixed_count
from chairlift.kernels.interface import Heads, Rows
from chairlift.kernels.paging import BLOCK_SIZE


def plan_runs(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    runs: Ints,  # [runs, 2]: first token and token count
    run_count: Ints,
    kv_heads: int,
    group: int,  # The query heads for each KV head.
    max_tokens: int,  # The most tokens in an item.
    threads: int,
    block_count: Ints,
    block_tokens: Ints,  # [blocks, 2]: the first token and the token count of each block of the temporary cache
    header: Ints,
    items: Ints,
    members: Ints,
) -> None:
    """Give each run its blocks, and cut it into items of about equal size."""
    blocks = 0
    item_count = 0
    member_count = 0
    for run in range(run_count[0]):
        first_token = runs[2 * run]
        length = runs[2 * run + 1]
        pieces = (length + max_tokens - 1) // max_tokens
        for piece in range(pieces):
            item = items + item_count * RECORD
            plan.start_item(item, member_count, blocks)
            for position in range(length * piece // pieces, length * (piece + 1) // pieces):
                plan.add_member(item, members, first_token + position, 0, length, NONE)
            item_count += 1
            member_count += item[plan.MEMBER_COUNT]
        for position in range(0, length, BLOCK_SIZE):
            block_tokens[2 * blocks] = first_token + position
            block_tokens[2 * blocks + 1] = min(BLOCK_SIZE, length - position)
            blocks += 1
    block_count[0] = blocks
    plan.count_tasks(header, items, item_count, kv_heads, group, threads)


@functools.cache
def fill_blocks_kernel(kv: KvFormat) -> Callable[..., None]:
    write_slot = slot_writer(kv)
    element_bytes = kv.element.itemsize

    def fill_blocks(
        begin: int,
        end: int,
        part: int,
        scratch: Floats,
        keys: Floats,  # Each row has all the key heads, and then all the value heads.
        keys_stride: Stride,
        kv_heads: int,
        size: int,  # The size of one head.
        block_tokens: Ints,
        cache: Bytes,
        cache_stride: Stride,
    ) -> None:
        for block in range(begin, end):
            tokens = block_tokens[2 * block + 1]
            for slot in range(tokens):
                row = keys + (block_tokens[2 * block] + slot) * keys_stride
                for head in range(kv_heads):
                    key = row + head * size
                    value = key + kv_heads * size
                    if slot + 1 < tokens:
                        prefetch_range(key + keys_stride, size * FLOAT_BYTES)
                        prefetch_range(value + keys_stride, size * FLOAT_BYTES)
                    head_in_block = cache + (block * cache_stride + head * head_bytes(size, element_bytes))
                    write_slot(key, value, size, slot, head_in_block, scratch)

    return named_for(kv.name, fill_blocks)


def record_attend_bidirectional(
    recorder: Recorder, kv: KvFormat, *, qkv: Rows, heads: Heads, runs: Rows, out: Rows
) -> None:
    tokens = len(qkv.data)
    max_blocks = tokens // BLOCK_SIZE + len(runs.data)
    cache = recorder.temporary("encoder cache", max_blocks, kv.block_bytes(heads), torch.int8)
    block_count = torch.zeros(1, dtype=torch.int32)
    block_tokens = torch.zeros(max_blocks, 2, dtype=torch.int32)
    tables = AttentionTables.of(plan.empty_plan(tokens))
    recorder.add(
        plan_runs,
        Grid(fixed_count(1), task_size=1),
        runs=runs.data,
        run_count=runs.live,
        kv_heads=heads.kv,
        group=heads.group,
        max_tokens=plan.span_tokens(heads),
        threads=recorder.team.threads,
        block_count=block_count,
        block_tokens=block_tokens,
        header=tables.header,
        items=tables.items,
        members=tables.members,
    )
    recorder.add(
        fill_blocks_kernel(kv),
        Grid(block_count, task_size=1, scratch_floats=2 * padded_head_size(heads.size)),
        keys=qkv.data[:, heads.queries * heads.size :],
        kv_heads=heads.kv,
        size=heads.size,
        block_tokens=block_tokens,
        cache=cache,
    )
    block_table = torch.arange(max_blocks, dtype=torch.int32)
    record_tasks(
        recorder, kv, qkv=qkv, heads=heads, tables=tables, block_table=block_table, cache=cache, partials=None, out=out
    )
