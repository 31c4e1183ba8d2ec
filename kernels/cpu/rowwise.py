"""Operations that take each row by itself: norms, RoPE and the cache write."""

import math
from typing import Any

from numpy import float32

from chairlift.kernels.cpu.codegen.compiler import Floats, Halves, Ints, subroutine
from chairlift.kernels.cpu.codegen.vectors import (
    LANES,
    as_halves,
    exp,
    float_of_bits,
    fma,
    is_null,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_halves,
)
from chairlift.kernels.cpu.layouts import STRIP
from chairlift.kernels.interface import BLOCK_SIZE, GELU, SIGMOID

GELU_SLOPE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@subroutine
def activate(x: Any, activation: int) -> Any:
    """All three are built on the sigmoid."""
    argument = x * (x * x * GELU_CUBIC + 1) * GELU_SLOPE if activation == GELU else x
    return (splat(1) if activation == SIGMOID else x) / (exp(splat(0) - maximum(-80, argument)) + 1)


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
    carry_bits: int,
) -> None:  # fmt: skip
    for start in range(begin * stride, end * stride, stride):
        for k in range(start, start + width, LANES):
            store(total + k, (load(residual + k) + load(update + k)) * float_of_bits(carry_bits))
        normalise(total + start, width, weight, epsilon_bits, update + start)


def normalise_stretches(
    begin: int, end: int, part: int, scratch: Floats,
    x: Floats, stride: int, width: int, stretch: int, weight: Floats, epsilon_bits: int,
) -> None:  # fmt: skip
    for row in range(begin, end):
        for start in range(row * stride, row * stride + width, stretch):
            normalise(x + start, stretch, weight, epsilon_bits, x + start)


def modulate(
    begin: int, end: int, part: int, scratch: Floats,
    x: Floats, stride: int, width: int, by: Floats, by_stride: int, activation: int, plus: Floats,
) -> None:  # fmt: skip
    for row in range(begin, end):
        for k in range(0, width, LANES):
            values = load(x + (row * stride + k))
            if not is_null(plus):
                values += load(plus + (row * stride + k))
            store(x + (row * stride + k), values * activate(load(by + (row * by_stride + k)), activation))


def cap(begin: int, end: int, part: int, scratch: Floats, x: Floats, stride: int, width: int, limit_bits: int) -> None:
    limit = float_of_bits(limit_bits)
    for row in range(begin, end):
        for k in range(row * stride, row * stride + width, LANES):
            store(x + k, (activate(load(x + k) * (2 / limit), SIGMOID) * 2 - 1) * limit)


def gather(begin: int, end: int, part: int, scratch: Floats, x: Floats, index: Ints, out: Floats, stride: int) -> None:
    for row in range(begin, end):
        for k in range(0, stride, LANES):
            store(out + (row * stride + k), load(x + (index[row] * stride + k)))


@subroutine
def rotate(head: Floats, size: int, angles: Floats, pairs: int, norm: Floats, epsilon_bits: int) -> None:
    if not is_null(norm):
        normalise(head, size, norm, epsilon_bits, head)
    half, whole = size // 2, pairs - pairs % LANES
    for k in range(0, whole, LANES):
        first, second, cos, sin = load(head + k), load(head + (half + k)), load(angles + k), load(angles + (pairs + k))
        store(head + k, first * cos - second * sin)
        store(head + (half + k), second * cos + first * sin)
    for k in range(whole, pairs):
        x, y = head[k], head[half + k]
        head[k], head[half + k] = x * angles[k] - y * angles[pairs + k], y * angles[k] + x * angles[pairs + k]


def rotate_and_store(
    begin: int, end: int, kv_head: int, scratch: Floats,
    qkv: Floats, stride: int, kv_heads: int, group: int, size: int, padded_size: int,
    table: Floats, pairs: int, query_norm: Floats, key_norm: Floats, value_norm: Floats, epsilon_bits: int,
    rows: Ints, positions: Ints, block_table: Ints, table_stride: int, cache: Halves, block_stride: int,
) -> None:  # fmt: skip
    """The cache is [blocks, KV heads, 2, 32 * padded size]: first the keys, and then the values.

    Keys lie as [size, 32 positions], and values as [padded size / 32, 32 positions, 32].
    """
    rounded = as_halves(scratch)
    for token in range(begin, end):
        position = positions[token]
        angles = table + position * 2 * pairs
        for head in range(kv_head * group, (kv_head + 1) * group):
            rotate(qkv + (token * stride + head * size), size, angles, pairs, query_norm, epsilon_bits)
        if is_null(cache):
            continue
        key = qkv + (token * stride + (kv_heads * group + kv_head) * size)
        value = key + kv_heads * size
        rotate(key, size, angles, pairs, key_norm, epsilon_bits)
        rotate(value, size, angles, 0, value_norm, epsilon_bits)

        block = block_table[rows[token] * table_stride + position // BLOCK_SIZE]
        keys = cache + (block * block_stride + kv_head * 2 * BLOCK_SIZE * padded_size)
        slot = position % BLOCK_SIZE
        values = keys + (BLOCK_SIZE * padded_size + slot * STRIP)
        for k in range(0, size, LANES):
            store_halves(rounded + k, load(key + k))
            store_halves(values + (k // STRIP * STRIP * BLOCK_SIZE + k % STRIP), load(value + k))
        for k in range(size):
            keys[k * BLOCK_SIZE + slot] = rounded[k]
