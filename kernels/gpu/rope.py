"""Per-head RMSNorm, RoPE and the KV-cache write. A program takes one KV head of one token, with its query heads.

A step with prompts launches the kernel in this file. In a step of only decodes, the attention kernel calls the same
functions itself, which saves a launch.
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MAX_REGISTERS, Pointer, jit, next_power_of_2
from chairlift.kernels.gpu.dequantize import narrow_to
from chairlift.kernels.gpu.indexing import BLOCK, Table, row_of
from chairlift.kernels.gpu.kv_cache import (
    STORED_PEAK,
    Cache,
    HeadShape,
    key_page,
    scale_for,
    scale_pointer,
    slot_pointer,
)
from chairlift.kernels.interface import Batch, Heads, Rotation, Rows

ELEMENTS_FOR_ONE_WARP = 1024  # A program with more query elements than this gets four warps.


class RopeArguments(NamedTuple):
    """The batch's RoPE positions and the fields of a `Rotation`, in a form that a Triton kernel accepts."""

    positions: Pointer
    table: Pointer
    query_norm: Pointer | None
    key_norm: Pointer | None
    value_norm: Pointer | None
    epsilon: float
    query_scales: Pointer | None
    positions_per_scale: int


def rope_arguments(rotation: Rotation, batch: Batch) -> dict[str, Any]:
    scaling = rotation.query_scales, rotation.positions_per_scale
    return {
        "rope": RopeArguments(batch.rope_positions, rotation.table, *rotation.norm_arguments, *scaling),
        "PAIRS": rotation.table.shape[1] // 2,  # How many pairs of a head's elements RoPE rotates.
        "STORES": rotation.writes_kv_cache,  # False for a layer that reads another layer's KV cache.
    }


@jit
def _load_rotated(
    head_pointers: tl.tensor,
    present: tl.tensor,
    norm: tl.tensor,
    rope: RopeArguments,
    token: tl.tensor,
    PAIRS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Load heads as float32, and apply their norm and RoPE. `head_pointers` and the mask `present` are [heads, 1]."""
    half: tl.constexpr = SHAPE.size // 2
    dim = tl.arange(0, SHAPE.padded_size)[None, :]
    inside = dim < SHAPE.size
    x = tl.load(head_pointers + dim, present & inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SHAPE.size + rope.epsilon)
        x *= scale * tl.load(norm + dim, inside, 0.0)
    if PAIRS > 0:
        pair = dim % half
        partner = (dim + half) % SHAPE.size  # The other element of the pair.
        partner_values = tl.load(head_pointers + partner, present & inside, 0.0).to(tl.float32)
        if norm is not None:
            partner_values *= scale * tl.load(norm + partner, inside, 0.0)
        table_row = rope.table + tl.load(rope.positions + token) * (2 * PAIRS)
        cos = tl.load(table_row + pair, pair < PAIRS, 1.0)
        sin = tl.load(table_row + PAIRS + pair, pair < PAIRS, 0.0)
        x = x * cos + partner_values * tl.where(dim < half, -sin, sin)
    return x


@jit
def _store_heads(head_pointers: tl.tensor, present: tl.tensor, x: tl.tensor, SHAPE: tl.constexpr) -> None:
    dim = tl.arange(0, SHAPE.padded_size)[None, :]
    tl.store(head_pointers + dim, narrow_to(x, head_pointers), present & (dim < SHAPE.size))


@jit
def _store_in_cache(cache: Cache, page: tl.tensor, offset: tl.tensor, x: tl.tensor, SHAPE: tl.constexpr) -> None:
    """Store one key or value, with its scale if the cache is FP8. `page` is [1, 1]."""
    if cache.scales is not None:
        scale = scale_for(tl.max(tl.abs(x), 1, keep_dims=True))
        tl.store(scale_pointer(cache, page, offset, SHAPE), scale)
        x *= STORED_PEAK / scale
    _store_heads(slot_pointer(cache, page, offset, SHAPE), tl.full((1, 1), True, tl.int1), x, SHAPE)


@jit
def _query_heads(row: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr, QUERIES: tl.constexpr) -> tl.tensor:
    """Return pointers to a token's query heads for this KV head, and a mask of those that are not padding."""
    head_in_group = tl.arange(0, QUERIES)[:, None]
    return row + (kv_head * SHAPE.group + head_in_group) * SHAPE.size, head_in_group < SHAPE.group


@jit
def rotated_queries(
    row: tl.tensor,
    kv_head: tl.tensor,
    rope: RopeArguments,
    token: tl.tensor,
    PAIRS: tl.constexpr,
    SHAPE: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tl.tensor:
    """Return the token's queries for this KV head. `row` points to the token's queries, keys and values."""
    head_pointers, present = _query_heads(row, kv_head, SHAPE, QUERIES)
    queries = _load_rotated(head_pointers, present, rope.query_norm, rope, token, PAIRS, SHAPE)
    if rope.query_scales is not None:
        queries *= tl.load(rope.query_scales + tl.load(rope.positions + token) // rope.positions_per_scale)
    return queries


@jit
def store_key_and_value(
    row: tl.tensor,
    kv_head: tl.tensor,
    rope: RopeArguments,
    token: tl.tensor,
    position: tl.tensor,
    block_table: tl.tensor,
    cache: Cache,
    PAIRS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    one_head = tl.zeros((1, 1), tl.int32)  # Adding this gives a scalar the shape [heads, 1], for a single head.
    present = one_head == 0
    page = key_page(tl.load(block_table + position // BLOCK), kv_head, SHAPE) + one_head
    key_head = row + (SHAPE.kv_heads * SHAPE.group + kv_head) * SHAPE.size + one_head
    value_head = key_head + SHAPE.kv_heads * SHAPE.size
    key = _load_rotated(key_head, present, rope.key_norm, rope, token, PAIRS, SHAPE)
    value = _load_rotated(value_head, present, rope.value_norm, rope, token, 0, SHAPE)
    _store_in_cache(cache, page, position % BLOCK, key, SHAPE)
    _store_in_cache(cache, page + 1, position % BLOCK, value, SHAPE)


@jit
def _rotate_and_store(
    qkv: tl.tensor,
    rope: RopeArguments,
    blocks: Table,
    live: tl.tensor,  # Points to the number of tokens that are not padding.
    cache: Cache,
    SHAPE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PAIRS: tl.constexpr,
    STORES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    kv_head = tl.program_id(1)
    if token < tl.load(live):
        position = tl.load(blocks.positions + token)
        row = qkv + token * SHAPE.qkv_stride
        queries = rotated_queries(row, kv_head, rope, token, PAIRS, SHAPE, PADDED_GROUP)
        tl.debug_barrier()  # Several threads read each element, so all reads must end before any write.
        head_pointers, present = _query_heads(row, kv_head, SHAPE, PADDED_GROUP)
        _store_heads(head_pointers, present, queries, SHAPE)
        if STORES:
            store_key_and_value(row, kv_head, rope, token, position, row_of(blocks, token), cache, PAIRS, SHAPE)


def rotate_and_store(qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor) -> None:
    _rotate_and_store[len(qkv.data), heads.kv](
        qkv=qkv.data,
        blocks=Table.of(batch.block_table, batch),
        live=qkv.live,
        cache=Cache.of(cache),
        SHAPE=HeadShape.of(heads, qkv, cache),
        PADDED_GROUP=next_power_of_2(heads.group),
        **rope_arguments(rotation, batch),
        num_warps=1 if heads.group * heads.size <= ELEMENTS_FOR_ONE_WARP else 4,
        maxnreg=MAX_REGISTERS,
    )
