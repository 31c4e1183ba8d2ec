"""Head norms, RoPE and the write to the KV cache, in one kernel. A program takes one token's heads for one KV head."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, Pointer, jit, next_power_of_2
from chairlift.kernels.gpu.dequantize import narrow_to
from chairlift.kernels.gpu.kv_cache import (
    STORED_PEAK,
    Cache,
    HeadShape,
    key_page,
    scale_for,
    scale_pointer,
    slot_pointer,
)
from chairlift.kernels.gpu.tables import BLOCK, Table, row_of
from chairlift.kernels.interface import Batch, Heads, Rotation, Rows

ELEMENTS_FOR_ONE_WARP = 1024


class HeadNorms(NamedTuple):
    query: Pointer | None
    key: Pointer | None
    value: Pointer | None
    epsilon: float


@jit
def _load_rotated(
    heads: tl.tensor,
    present: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    PAIRS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """The two halves of each head, after its norm and RoPE. `heads` and `present` are [heads, 1]."""
    half: tl.constexpr = SHAPE.size // 2
    k = tl.arange(0, SHAPE.padded_size // 2)[None, :]
    first = tl.load(heads + k, present & (k < half), 0.0).to(tl.float32)
    second = tl.load(heads + half + k, present & (k < half), 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / SHAPE.size + epsilon)
        first *= scale * tl.load(norm + k, k < half, 0.0)
        second *= scale * tl.load(norm + half + k, k < half, 0.0)
    if PAIRS > 0:
        cos = tl.load(angles + k, k < PAIRS, 1.0)
        sin = tl.load(angles + PAIRS + k, k < PAIRS, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    return first, second


@jit
def _store_halves(
    heads: tl.tensor, present: tl.tensor, first: tl.tensor, second: tl.tensor, SHAPE: tl.constexpr
) -> None:
    half: tl.constexpr = SHAPE.size // 2
    k = tl.arange(0, SHAPE.padded_size // 2)[None, :]
    tl.store(heads + k, narrow_to(first, heads), present & (k < half))
    tl.store(heads + half + k, narrow_to(second, heads), present & (k < half))


@jit
def _store_in_cache(
    cache: Cache, page: tl.tensor, offset: tl.tensor, first: tl.tensor, second: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """One key or value. `page` is [1, 1]."""
    if cache.scales is not None:
        scale = scale_for(tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1, keep_dims=True))
        tl.store(scale_pointer(cache, page, offset, SHAPE), scale)
        first *= STORED_PEAK / scale
        second *= STORED_PEAK / scale
    _store_halves(slot_pointer(cache, page, offset, SHAPE), tl.full((1, 1), True, tl.int1), first, second, SHAPE)


@jit
def _rotate_and_store(
    qkv: tl.tensor,
    rope_table: tl.tensor,
    norms: HeadNorms,
    blocks: Table,
    live: tl.tensor,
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
        angles = rope_table + position * (2 * PAIRS)
        row = qkv + token * SHAPE.qkv_stride

        member = tl.arange(0, PADDED_GROUP)[:, None]
        queries = row + (kv_head * SHAPE.group + member) * SHAPE.size
        first, second = _load_rotated(queries, member < SHAPE.group, norms.query, norms.epsilon, angles, PAIRS, SHAPE)
        tl.debug_barrier()  # Several warps can hold the same element, and all must read it before one overwrites it.
        _store_halves(queries, member < SHAPE.group, first, second, SHAPE)

        if STORES:
            one_head = tl.zeros((1, 1), tl.int32)
            present = one_head == 0
            page = key_page(tl.load(row_of(blocks, token) + position // BLOCK), kv_head, SHAPE) + one_head
            key = row + (SHAPE.kv_heads * SHAPE.group + kv_head) * SHAPE.size + one_head
            value = key + SHAPE.kv_heads * SHAPE.size
            key_first, key_second = _load_rotated(key, present, norms.key, norms.epsilon, angles, PAIRS, SHAPE)
            value_first, value_second = _load_rotated(value, present, norms.value, norms.epsilon, angles, 0, SHAPE)
            _store_in_cache(cache, page, position % BLOCK, key_first, key_second, SHAPE)
            _store_in_cache(cache, page + 1, position % BLOCK, value_first, value_second, SHAPE)


def rotate_and_store(qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor) -> None:
    _rotate_and_store[len(qkv.data), heads.kv](
        qkv=qkv.data,
        rope_table=rotation.table,
        norms=HeadNorms(*rotation.norm_arguments),
        blocks=Table.of(batch.block_table, batch),
        live=qkv.live,
        cache=Cache.of(cache),
        SHAPE=HeadShape.of(heads, qkv, cache),
        PADDED_GROUP=next_power_of_2(heads.group),
        PAIRS=rotation.table.shape[1] // 2,
        STORES=rotation.stores,
        num_warps=1 if heads.group * heads.size <= ELEMENTS_FOR_ONE_WARP else 4,
        maxnreg=MOST_REGISTERS,
    )
