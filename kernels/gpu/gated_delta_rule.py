"""The gated delta rule and its convolution. A program keeps a slice of a head's state in registers for a whole run.

A slot holds each head's state as [value size, key size], and then the convolution's last inputs.
"""

import triton
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, jit
from chairlift.kernels.gpu.tiles import power_of_two
from chairlift.kernels.interface import BLOCK_SIZE, Batch, DeltaRule, Rows

CHANNELS, TOKENS, VALUES = 128, 16, 16  # In one tile.
NORM_EPSILON = tl.constexpr(1e-6)


def state_floats(rule: DeltaRule) -> int:
    return rule.value_heads * rule.key_size * rule.value_size


def slot_floats(rule: DeltaRule) -> int:
    return state_floats(rule) + rule.taps[1:].numel()


@jit
def _find_run(
    run: tl.tensor, rows: tl.tensor, positions: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    SLOT: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Its first token, its length and first position, and the offsets of the slots that it reads and writes."""
    token, length = tl.load(run), tl.load(run + 1)
    first, blocks = tl.load(positions + token), block_table + tl.load(rows + token).to(tl.int64) * table_stride
    source, target = (
        tl.load(blocks + (first - 1) // BLOCK, first > 0, 0),
        tl.load(blocks + (first + length - 1) // BLOCK),
    )
    return token.to(tl.int64), length, first, source.to(tl.int64) * SLOT, target.to(tl.int64) * SLOT


@jit
def _inputs_at(
    at: tl.tensor, own: tl.tensor, history: tl.tensor, length: tl.tensor, first: tl.tensor, inside: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, KEPT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The inputs at these places of the run. Places before it are in its history, or before the sequence."""
    recent = tl.load(own + at * STRIDE, inside & (at >= 0) & (at < length), 0.0).to(tl.float32)
    return recent + tl.load(history + (KEPT + at) * WIDTH, inside & (at < 0) & (first + at >= 0), 0.0)


@jit
def _convolve(
    x: tl.tensor, taps: tl.tensor, out: tl.tensor, histories: tl.tensor, run_count: tl.tensor, runs: tl.tensor,
    rows: tl.tensor, positions: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    SLOT: tl.constexpr, BLOCK: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr, KEPT: tl.constexpr,
    CHANNELS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    run = tl.program_id(1)
    if run < tl.load(run_count):
        token, length, first, source, target = _find_run(
            runs + 2 * run, rows, positions, block_table, table_stride, SLOT, BLOCK
        )
        channel, step = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :], tl.arange(0, TOKENS)[:, None]
        own, history, inside = x + token * STRIDE + channel, histories + source + channel, channel < WIDTH
        for start in range(0, length, TOKENS):
            total = tl.zeros((TOKENS, CHANNELS), tl.float32)
            for tap in tl.static_range(KEPT + 1):
                values = _inputs_at(start + step + tap - KEPT, own, history, length, first, inside, STRIDE, WIDTH, KEPT)
                total += values * tl.load(taps + tap * WIDTH + channel, inside, 0.0)
            place = out + (token + start + step) * WIDTH + channel
            tl.store(place, total * tl.sigmoid(total), inside & (start + step < length))
        last = _inputs_at(length - KEPT + step, own, history, length, first, inside, STRIDE, WIDTH, KEPT)
        tl.debug_barrier()  # The history that is written can be the one that is read.
        tl.store(histories + target + step * WIDTH + channel, last, inside & (step < KEPT))


@jit
def _recur(
    qkv: tl.tensor, rates: tl.tensor, decays: tl.tensor, rate_bias: tl.tensor, out: tl.tensor, states: tl.tensor,
    run_count: tl.tensor, runs: tl.tensor, rows: tl.tensor, positions: tl.tensor, block_table: tl.tensor,
    table_stride: tl.tensor, SLOT: tl.constexpr, BLOCK: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    head, run = tl.program_id(1), tl.program_id(2)
    if run < tl.load(run_count):
        token, length, first, source, target = _find_run(
            runs + 2 * run, rows, positions, block_table, table_stride, SLOT, BLOCK
        )
        k, v = tl.arange(0, PADDED_SIZE), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
        place, inside = (
            (head * VALUE_SIZE + v)[:, None] * SIZE + k[None, :],
            (v < VALUE_SIZE)[:, None] & (k < SIZE)[None, :],
        )
        state = tl.load(states + source + place, inside & (first + 0 * place > 0), 0.0)
        decay, bias, key_head = tl.load(decays + head), tl.load(rate_bias + head), head // (HEADS // KEY_HEADS)
        for step in tl.range(length, num_stages=3):
            row, own_rates = (
                qkv + (token + step) * (2 * KEY_HEADS * SIZE + HEADS * VALUE_SIZE),
                rates + (token + step) * 2 * HEADS,
            )
            query = tl.load(row + key_head * SIZE + k, k < SIZE, 0.0).to(tl.float32)
            key = tl.load(row + (KEY_HEADS + key_head) * SIZE + k, k < SIZE, 0.0).to(tl.float32)
            value = tl.load(row + 2 * KEY_HEADS * SIZE + head * VALUE_SIZE + v, v < VALUE_SIZE, 0.0).to(tl.float32)
            write, rate = (
                tl.load(own_rates + head).to(tl.float32),
                tl.load(own_rates + HEADS + head).to(tl.float32) + bias,
            )
            query *= tl.rsqrt((tl.sum(query * query) + NORM_EPSILON) * SIZE)
            key *= tl.rsqrt(tl.sum(key * key) + NORM_EPSILON)
            state *= tl.exp(decay * (tl.maximum(rate, 0.0) + tl.log(1 + tl.exp(-tl.abs(rate)))))
            state += ((value - tl.sum(state * key[None, :], 1)) * tl.sigmoid(write))[:, None] * key[None, :]
            result = tl.sum(state * query[None, :], 1)
            tl.store(out + ((token + step) * HEADS + head) * VALUE_SIZE + v, result, v < VALUE_SIZE)
        tl.store(states + target + place, state, inside)


def recur(qkv: Rows, rates: Rows, rule: DeltaRule, batch: Batch, cache: Tensor, out: Rows) -> None:
    (taps, width), runs = rule.taps.shape, len(batch.runs)
    convolved = qkv.data.new_empty(len(qkv.data), width)
    where = (
        batch.run_count, batch.runs, batch.rows, batch.positions, batch.block_table, batch.block_table.stride(0),
        cache.stride(0), BLOCK_SIZE,
    )  # fmt: skip
    _convolve[triton.cdiv(width, CHANNELS), runs](
        qkv.data, rule.taps, convolved, cache[:, state_floats(rule) :], *where, qkv.data.stride(0), width, taps - 1,
        CHANNELS, TOKENS, maxnreg=MOST_REGISTERS,
    )  # fmt: skip
    _recur[triton.cdiv(rule.value_size, VALUES), rule.value_heads, runs](
        convolved, rates.data, rule.decay, rule.rate_bias, out.data, cache, *where, rule.key_heads, rule.value_heads,
        rule.key_size, power_of_two(rule.key_size), rule.value_size, VALUES, num_warps=1, maxnreg=MOST_REGISTERS,
    )  # fmt: skip
