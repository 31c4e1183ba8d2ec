"""What comes before attention: each head's norm, RoPE, and the write to the KV cache.

`size` is the head size, `group` the query heads per KV head, and `pairs` the element pairs that RoPE rotates in a head.
"""

import functools
from collections.abc import Callable

from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import named_for, subroutine
from chairlift.kernels.cpu.codegen.intrinsics import LANES, is_null
from chairlift.kernels.cpu.codegen.prefetch import prefetch_range
from chairlift.kernels.cpu.codegen.signature import FloatBits, Floats, Ints, OptionalBytes, OptionalFloats, Stride
from chairlift.kernels.cpu.codegen.vectors import load, store
from chairlift.kernels.cpu.kv_cache import KvFormat, head_bytes, padded_head_size, slot_writer
from chairlift.kernels.cpu.layouts import FLOAT_BYTES
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import Recorder
from chairlift.kernels.cpu.rowwise import rms_norm
from chairlift.kernels.interface import Batch, Heads, Rotation, Rows
from chairlift.kernels.paging import BLOCK_SIZE

TOKENS_AHEAD = 6  # How far ahead of the current token the heads are prefetched.


@subroutine
def prefetch_heads(qkv: Floats, kv_head: int, kv_heads: int, group: int, size: int) -> None:
    """Prefetch one token's heads. Successive tokens lie too far apart for the hardware prefetcher."""
    key = qkv + (kv_heads * group + kv_head) * size
    prefetch_range(qkv + kv_head * group * size, group * size * FLOAT_BYTES)
    prefetch_range(key, size * FLOAT_BYTES)
    prefetch_range(key + kv_heads * size, size * FLOAT_BYTES)


@subroutine
def norm_and_rotate(
    head: Floats, size: int, angles: Floats, pairs: int, norm: OptionalFloats, epsilon: FloatBits
) -> None:
    """Apply the optional norm and RoPE to one head, in place. `angles` is one position's row of `Rotation.table`."""
    if not is_null(norm):
        rms_norm(head, size, norm, epsilon, head)
    half = size // 2
    whole_vectors = pairs - pairs % LANES
    for k in range(0, whole_vectors, LANES):
        first = load(head + k)
        second = load(head + (half + k))
        cos = load(angles + k)
        sin = load(angles + (pairs + k))
        store(head + k, first * cos - second * sin)
        store(head + (half + k), second * cos + first * sin)
    for k in range(whole_vectors, pairs):
        x = head[k]
        y = head[half + k]
        cosine = angles[k]
        sine = angles[pairs + k]
        head[k] = x * cosine - y * sine
        head[half + k] = y * cosine + x * sine


@functools.cache
def rotate_and_store_kernel(kv: KvFormat) -> Callable[..., None]:
    write_slot = slot_writer(kv)
    element_bytes = kv.element.itemsize

    def rotate_and_store(
        begin: int,
        end: int,
        kv_head: int,
        scratch: Floats,
        qkv: Floats,
        qkv_stride: Stride,
        kv_heads: int,
        group: int,
        size: int,
        rope_table: Floats,
        pairs: int,
        query_norm: OptionalFloats,
        key_norm: OptionalFloats,
        value_norm: OptionalFloats,
        epsilon: FloatBits,
        query_scales: OptionalFloats,
        positions_per_scale: int,
        rows: Ints,  # For each token, its sequence's row in `block_table`.
        positions: Ints,
        rope_positions: Ints,
        block_table: Ints,
        block_table_stride: Stride,
        cache: OptionalBytes,
        cache_stride: Stride,
    ) -> None:
        """Process one KV head and its query heads, for tokens [begin, end). With no cache, only queries change."""
        for token in range(begin, min(end, begin + TOKENS_AHEAD)):
            prefetch_heads(qkv + token * qkv_stride, kv_head, kv_heads, group, size)
        for token in range(begin, end):
            if token + TOKENS_AHEAD < end:
                prefetch_heads(qkv + (token + TOKENS_AHEAD) * qkv_stride, kv_head, kv_heads, group, size)
            rope_position = rope_positions[token]
            angles = rope_table + rope_position * 2 * pairs
            for head in range(kv_head * group, (kv_head + 1) * group):
                norm_and_rotate(qkv + (token * qkv_stride + head * size), size, angles, pairs, query_norm, epsilon)
            if not is_null(query_scales):
                queries = qkv + (token * qkv_stride + kv_head * group * size)
                scale = query_scales[rope_position // positions_per_scale]
                for k in range(group * size):
                    queries[k] *= scale
            if is_null(cache):
                continue
            key = qkv + (token * qkv_stride + (kv_heads * group + kv_head) * size)
            value = key + kv_heads * size
            norm_and_rotate(key, size, angles, pairs, key_norm, epsilon)
            norm_and_rotate(value, size, angles, pairs=0, norm=value_norm, epsilon=epsilon)

            position = positions[token]
            block = block_table[rows[token] * block_table_stride + position // BLOCK_SIZE]
            head_in_block = cache + (block * cache_stride + kv_head * head_bytes(size, element_bytes))
            write_slot(key, value, size, position % BLOCK_SIZE, head_in_block, scratch)

    return named_for(kv.name, rotate_and_store)


def record_rotate_and_store(
    recorder: Recorder, kv: KvFormat, qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor
) -> None:
    query_norm, key_norm, value_norm, epsilon = rotation.norm_arguments
    recorder.add(
        rotate_and_store_kernel(kv),
        Grid(qkv.live, task_size=BLOCK_SIZE, parts=heads.kv, scratch_floats=2 * padded_head_size(heads.size)),
        qkv=qkv.data,
        kv_heads=heads.kv,
        group=heads.group,
        size=heads.size,
        rope_table=rotation.table,
        pairs=rotation.table.shape[1] // 2,
        query_norm=query_norm,
        key_norm=key_norm,
        value_norm=value_norm,
        epsilon=epsilon,
        query_scales=rotation.query_scales,
        positions_per_scale=rotation.positions_per_scale,
        rows=batch.rows,
        positions=batch.positions,
        rope_positions=batch.rope_positions,
        block_table=batch.block_table,
        cache=cache if rotation.writes_kv_cache else None,
    )
