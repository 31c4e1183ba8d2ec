"""Head norms, RoPE and the cache write, in one kernel."""

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, jit
from chairlift.kernels.gpu.formats import narrow_to
from chairlift.kernels.gpu.tiles import power_of_two
from chairlift.kernels.interface import BLOCK_SIZE, Batch, Heads, Rotation, Rows


@jit
def _rotate(
    source: tl.tensor, target: tl.tensor, inside: tl.tensor, angles: tl.tensor, norm: tl.tensor, epsilon: tl.tensor,
    PAIRS: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
) -> None:  # fmt: skip
    """`source`, `target` and `inside` are [heads, 1]."""
    k = tl.arange(0, PADDED_HALF)[None, :]
    inside &= k < HALF
    first = tl.load(source + k, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF + k, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + epsilon)
        first *= scale * tl.load(norm + k, k < HALF, 0.0)
        second *= scale * tl.load(norm + HALF + k, k < HALF, 0.0)
    if PAIRS > 0:
        cos, sin = tl.load(angles + k, k < PAIRS, 1.0), tl.load(angles + PAIRS + k, k < PAIRS, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.debug_barrier()  # Small tiles are held by several warps at once, and all must read before one writes.
    tl.store(target + k, narrow_to(first, target), inside)
    tl.store(target + HALF + k, narrow_to(second, target), inside)


@jit
def _rotate_and_store(
    qkv: tl.tensor, table: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, value_norm: tl.tensor,
    epsilon: tl.tensor, rows: tl.tensor, positions: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    live: tl.tensor, cache: tl.tensor,
    STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
    PAIRS: tl.constexpr, SIZE: tl.constexpr, PADDED_HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, kv_head = tl.program_id(0), tl.program_id(1)
    if token < tl.load(live):
        position, member = tl.load(positions + token), tl.arange(0, PADDED_GROUP)[:, None]
        row, angles = qkv + token * STRIDE, table + position * (2 * PAIRS)
        queries = row + (kv_head * GROUP + member) * SIZE
        _rotate(queries, queries, member < GROUP, angles, query_norm, epsilon, PAIRS, SIZE // 2, PADDED_HALF)
        if cache is not None:
            block = tl.load(block_table + tl.load(rows + token).to(tl.int64) * table_stride + position // BLOCK)
            one = tl.zeros((1, 1), tl.int32)
            slot = cache + ((block.to(tl.int64) * KV_HEADS + kv_head) * 2 * BLOCK + position % BLOCK) * SIZE + one
            key = row + (KV_HEADS * GROUP + kv_head) * SIZE + one
            _rotate(key, slot, one == 0, angles, key_norm, epsilon, PAIRS, SIZE // 2, PADDED_HALF)
            value, value_slot = key + KV_HEADS * SIZE, slot + BLOCK * SIZE
            _rotate(value, value_slot, one == 0, angles, value_norm, epsilon, 0, SIZE // 2, PADDED_HALF)


def rotate_and_store(qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor) -> None:
    """The cache is [blocks, KV heads, 2, 32, size]: a block's keys, then its values."""
    _rotate_and_store[len(qkv.data), heads.kv](
        qkv.data, rotation.table, *rotation.norm_arguments, batch.rows, batch.positions,
        batch.block_table, batch.block_table.stride(0), qkv.live, cache if rotation.stores else None,
        qkv.data.stride(0), heads.kv, heads.group, power_of_two(heads.group), rotation.table.shape[1] // 2, heads.size,
        power_of_two(heads.size // 2), BLOCK_SIZE,
        num_warps=1 if heads.group * heads.size <= 1024 else 4, maxnreg=MOST_REGISTERS,
    )  # fmt: skip
