"""Operations that take each row by itself: norms, RoPE and the cache write."""

import math

from numpy import float32

from chairlift.kernels.cpu.compiler import Floats, Halves, Ints, subroutine
from chairlift.kernels.cpu.vectors import (
    LANES,
    as_halves,
    float_of_bits,
    fma,
    is_null,
    lane_sum,
    load,
    splat,
    store,
    store_halves,
)
from chairlift.kernels.interface import BLOCK_SIZE


@subroutine
def normalise(x: Floats, width: int, weight: Floats, epsilon_bits: int, out: Floats) -> None:
    whole = width - width % LANES
    squares = splat(0)
    for k in range(0, whole, LANES):
        squares = fma(load(x + k), load(x + k), squares)
    total = lane_sum(squares)
    for k in range(whole, width):
        total += x[k] * x[k]
    scale = float32(1 / math.sqrt(total / width + float_of_bits(epsilon_bits)))
    for k in range(0, whole, LANES):
        store(out + k, load(x + k) * scale * load(weight + k))
    for k in range(whole, width):
        out[k] = x[k] * scale * weight[k]


def add_norm(
    begin: int, end: int, part: int, scratch: Floats,
    residual: Floats, update: Floats, total: Floats, stride: int, width: int, weight: Floats, epsilon_bits: int,
) -> None:  # fmt: skip
    """total = residual + update; update = norm(total)"""
    for start in range(begin * stride, end * stride, stride):
        for k in range(start, start + width, LANES):
            store(total + k, load(residual + k) + load(update + k))
        normalise(total + start, width, weight, epsilon_bits, update + start)


def gather(begin: int, end: int, part: int, scratch: Floats, x: Floats, index: Ints, out: Floats, stride: int) -> None:
    for row in range(begin, end):
        for k in range(0, stride, LANES):
            store(out + (row * stride + k), load(x + (index[row] * stride + k)))


@subroutine
def rotate(head: Floats, size: int, angles: Floats, norm: Floats, epsilon_bits: int) -> None:
    if not is_null(norm):
        normalise(head, size, norm, epsilon_bits, head)
    half = size // 2
    whole = half - half % LANES
    for k in range(0, whole, LANES):
        first, second, cos, sin = load(head + k), load(head + (half + k)), load(angles + k), load(angles + (half + k))
        store(head + k, first * cos - second * sin)
        store(head + (half + k), second * cos + first * sin)
    for k in range(whole, half):
        x, y = head[k], head[half + k]
        head[k], head[half + k] = x * angles[k] - y * angles[half + k], y * angles[k] + x * angles[half + k]


def rotate_and_store(
    begin: int, end: int, kv_head: int, scratch: Floats,
    qkv: Floats, stride: int, kv_heads: int, group: int, size: int, padded_size: int,
    table: Floats, query_norm: Floats, key_norm: Floats, epsilon_bits: int,
    rows: Ints, positions: Ints, block_table: Ints, table_stride: int, cache: Halves,
) -> None:  # fmt: skip
    """The cache is [blocks, KV heads, 2, 32 * padded size]: keys as [size, 32], then values as [32, padded size]."""
    rounded = as_halves(scratch)
    for token in range(begin, end):
        position = positions[token]
        angles = table + position * size
        for head in range(kv_head * group, (kv_head + 1) * group):
            rotate(qkv + (token * stride + head * size), size, angles, query_norm, epsilon_bits)
        key = qkv + (token * stride + (kv_heads * group + kv_head) * size)
        rotate(key, size, angles, key_norm, epsilon_bits)

        block = block_table[rows[token] * table_stride + position // BLOCK_SIZE]
        keys = cache + (block * kv_heads + kv_head) * 2 * BLOCK_SIZE * padded_size
        slot = position % BLOCK_SIZE
        values = keys + (BLOCK_SIZE + slot) * padded_size
        for k in range(0, size, LANES):
            store_halves(rounded + k, load(key + k))
            store_halves(values + k, load(key + (kv_heads * size + k)))
        for k in range(size):
            keys[k * BLOCK_SIZE + slot] = rounded[k]
