"""The gated delta rule and its convolution. Both go token by token, so where a chunk ends changes no bit.

A slot holds each head's state as [value size / 16, key size, 16], and then the convolution's last inputs.
"""

import math

from numpy import float32

from chairlift.kernels.cpu.codegen.compiler import Floats, Ints, subroutine
from chairlift.kernels.cpu.codegen.vectors import LANES, fma, load, splat, store
from chairlift.kernels.cpu.rowwise import activate
from chairlift.kernels.interface import BLOCK_SIZE, SILU, DeltaRule

CHANNELS_IN_A_TASK = 1024
NORM_EPSILON = 1e-6


def state_floats(rule: DeltaRule) -> int:
    return rule.value_heads * rule.key_size * (rule.value_size + -rule.value_size % LANES)


def slot_floats(rule: DeltaRule) -> int:
    return state_floats(rule) + (len(rule.taps) - 1) * rule.taps.stride(0)


@subroutine
def find_run(
    run: Ints, rows: Ints, positions: Ints, block_table: Ints, table_stride: int
) -> tuple[int, int, int, int, bool]:
    """Its first token, its length, the slots that it reads and writes, and whether it starts a sequence."""
    first, blocks = positions[run[0]], block_table + rows[run[0]] * table_stride
    target = blocks[(first + run[1] - 1) // BLOCK_SIZE]
    return run[0], run[1], blocks[(first - 1) // BLOCK_SIZE] if first else target, target, first == 0


def convolve(
    begin: int, end: int, part: int, scratch: Floats,
    x: Floats, x_stride: int, taps: Floats, tap_count: int, stride: int, channels: int,
    runs: Ints, rows: Ints, positions: Ints, block_table: Ints, table_stride: int,
    histories: Floats, slot_size: int, out: Floats,
) -> None:  # fmt: skip
    token, length, source, target, fresh = find_run(runs + 2 * begin, rows, positions, block_table, table_stride)
    low, high, kept = part * CHANNELS_IN_A_TASK, min(channels, (part + 1) * CHANNELS_IN_A_TASK), tap_count - 1
    before, after = histories + source * slot_size, histories + target * slot_size
    for step in range(length):
        for k in range(low, high, LANES):
            total = splat(0)
            for tap in range(tap_count):
                at = step + tap - kept
                if at >= 0 or not fresh:
                    value = load(x + ((token + at) * x_stride + k) if at >= 0 else before + ((kept + at) * stride + k))
                    total = fma(load(taps + (tap * stride + k)), value, total)
            store(out + ((token + step) * stride + k), activate(total, SILU))
    for at in range(length - kept, length):
        for k in range(low, high, LANES):
            value = load(x + ((token + at) * x_stride + k) if at >= 0 else before + ((kept + at) * stride + k))
            store(after + ((at - length + kept) * stride + k), splat(0) if fresh and at < 0 else value)


@subroutine
def to_unit_length(x: Floats, size: int, scale: float, out: Floats) -> None:
    squares = 0.0
    for k in range(size):
        squares += x[k] * x[k]
    factor = float32(scale / math.sqrt(squares + NORM_EPSILON))
    for k in range(size):
        out[k] = x[k] * factor


@subroutine
def advance(
    state: Floats, new_state: Floats, size: int, query: Floats, key: Floats, value: Floats,
    decay: float32, write: float32, out: Floats,
) -> None:  # fmt: skip
    """One token, for 16 of a head's values. Each sum has four chains, to hide the latency of an addition."""
    a = b = c = d = splat(0)
    for k in range(0, size, 4):
        a, b = fma(key[k], load(state + k * LANES), a), fma(key[k + 1], load(state + (k + 1) * LANES), b)
        c, d = fma(key[k + 2], load(state + (k + 2) * LANES), c), fma(key[k + 3], load(state + (k + 3) * LANES), d)
    correction = (load(value) - ((a + b) + (c + d)) * decay) * write
    a = b = splat(0)
    for k in range(0, size, 2):
        c = fma(key[k], correction, load(state + k * LANES) * decay)
        d = fma(key[k + 1], correction, load(state + (k + 1) * LANES) * decay)
        store(new_state + k * LANES, c)
        store(new_state + (k + 1) * LANES, d)
        a, b = fma(query[k], c, a), fma(query[k + 1], d, b)
    store(out, a + b)


def recur(
    begin: int, end: int, head: int, scratch: Floats,
    qkv: Floats, stride: int, rates: Floats, rates_stride: int, key_heads: int, heads: int, size: int, value_size: int,
    decays: Floats, rate_bias: Floats, runs: Ints, rows: Ints, positions: Ints, block_table: Ints, table_stride: int,
    states: Floats, slot_size: int, out: Floats, out_stride: int,
) -> None:  # fmt: skip
    first, length, source, target, fresh = find_run(runs + 2 * begin, rows, positions, block_table, table_stride)
    floats = size * ((value_size + LANES - 1) // LANES * LANES)
    state, new_state = states + (source * slot_size + head * floats), states + (target * slot_size + head * floats)
    for k in range(0, floats if fresh else 0, LANES):
        store(new_state + k, splat(0))
    query, key, result, key_head = scratch, scratch + size, scratch + 2 * size, head // (heads // key_heads)
    for token in range(first, first + length):
        row, own_rates = qkv + token * stride, rates + (token * rates_stride + head)
        to_unit_length(row + key_head * size, size, 1 / math.sqrt(size), query)
        to_unit_length(row + (key_heads + key_head) * size, size, 1.0, key)
        rate = own_rates[heads] + rate_bias[head]
        decay = float32(math.exp(decays[head] * (max(rate, 0.0) + math.log1p(math.exp(-abs(rate))))))
        write, value = float32(1 / (1 + math.exp(-own_rates[0]))), row + (2 * key_heads * size + head * value_size)
        for k in range(0, value_size, LANES):
            advance(state + k * size, new_state + k * size, size, query, key, value + k, decay, write, result + k)
        for k in range(value_size):
            out[token * out_stride + head * value_size + k] = result[k]
        state = new_state
