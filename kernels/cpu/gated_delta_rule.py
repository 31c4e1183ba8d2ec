"""The gated delta rule and its causal convolution.

Both go token by token, so the results do not depend on how a prompt is chunked.

A block of the cache holds each head's state as [value size / 16, key size, 16], and then the convolution's history:
its last inputs, as [tap count - 1, channels], with rows padded like those of `DeltaRule.taps`.
A tap is the convolution's weight for one position. A run is one sequence's tokens in a step.
"""

import math
from typing import NamedTuple

from numpy import float32
from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import subroutine
from chairlift.kernels.cpu.codegen.intrinsics import LANES
from chairlift.kernels.cpu.codegen.signature import Floats, Ints, Stride
from chairlift.kernels.cpu.codegen.vectors import fma, lane_sum, load, splat, store
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import Recorder
from chairlift.kernels.cpu.rowwise import activate
from chairlift.kernels.interface import SILU, Batch, DeltaRule, Rows
from chairlift.kernels.paging import BLOCK_SIZE
from chairlift.kernels.weight_format import ceil_div, round_up

# The bounds on the channels in one task of the convolution. Longer tasks read memory more efficiently.
MIN_CHANNELS_IN_A_TASK = 128
MAX_CHANNELS_IN_A_TASK = 1024
NORM_EPSILON = 1e-6


def state_floats(rule: DeltaRule) -> int:
    """The size of all heads' states together."""
    return rule.value_heads * rule.key_size * round_up(rule.value_size, LANES)


def block_floats(rule: DeltaRule) -> int:
    return state_floats(rule) + (len(rule.taps) - 1) * rule.taps.stride(0)


class RecurrentRun(NamedTuple):
    """A run is one sequence's tokens in this step."""

    first_token: int
    length: int
    source_block: int  # The block that holds the state from before the run.
    target_block: int  # The block that gets the state from after the run. It may be the source block.
    starts_sequence: bool  # If true, there is no earlier state.


@subroutine
def find_run(
    index: int, runs: Ints, rows: Ints, positions: Ints, block_table: Ints, block_table_stride: int
) -> RecurrentRun:
    first_token = runs[2 * index]
    length = runs[2 * index + 1]
    position = positions[first_token]
    blocks = block_table + rows[first_token] * block_table_stride
    target = blocks[(position + length - 1) // BLOCK_SIZE]
    source = blocks[(position - 1) // BLOCK_SIZE] if position > 0 else target
    return RecurrentRun(first_token, length, source_block=source, target_block=target, starts_sequence=position == 0)


def convolve(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    taps: Floats,
    taps_stride: Stride,
    tap_count: int,
    channels: int,
    part_channels: int,
    runs: Ints,
    kept_run_count: Ints,  # [1]: this many leading runs save their state. The rest verify draft tokens.
    rows: Ints,
    positions: Ints,
    block_table: Ints,
    block_table_stride: Stride,
    histories: Floats,
    histories_stride: Stride,
    out: Floats,
    out_stride: Stride,
) -> None:
    """Convolve run number `begin`, for the `part`-th group of `part_channels` channels.

    `source` is an input token's index in the run, and is negative for a token of the history.
    """
    run = find_run(begin, runs, rows, positions, block_table, block_table_stride)
    first_channel = part * part_channels
    end_channel = min(channels, first_channel + part_channels)
    history_length = tap_count - 1
    inputs = x + run.first_token * x_stride
    history_end = histories + (run.source_block * histories_stride + history_length * taps_stride)
    for token in range(run.length):
        for k in range(first_channel, end_channel, LANES):
            total = splat(0)
            for tap in range(tap_count):
                source = token + tap - history_length
                if source >= 0 or not run.starts_sequence:
                    value = load(
                        inputs + (source * x_stride + k) if source >= 0 else history_end + (source * taps_stride + k)
                    )
                    total = fma(load(taps + (tap * taps_stride + k)), value, total)
            store(out + ((run.first_token + token) * out_stride + k), activate(total, SILU))

    if begin >= kept_run_count[0]:  # The run holds drafts, so its history is not saved.
        return
    new_history = histories + run.target_block * histories_stride
    for index in range(history_length):
        source = run.length - history_length + index
        for k in range(first_channel, end_channel, LANES):
            value = load(inputs + (source * x_stride + k) if source >= 0 else history_end + (source * taps_stride + k))
            store(new_history + (index * taps_stride + k), splat(0) if run.starts_sequence and source < 0 else value)


@subroutine
def l2_normalise(x: Floats, size: int, target_norm: float, out: Floats) -> None:
    whole_vectors = size - size % LANES
    squares = splat(0)
    for k in range(0, whole_vectors, LANES):
        squares = fma(load(x + k), load(x + k), squares)
    total = lane_sum(squares)
    for k in range(whole_vectors, size):
        total += x[k] * x[k]
    factor = float32(target_norm / math.sqrt(total + NORM_EPSILON))
    for k in range(size):
        out[k] = x[k] * factor


@subroutine
def update_state(
    state: Floats,
    new_state: Floats,
    key_size: int,
    query: Floats,
    key: Floats,
    value: Floats,
    decay: float32,
    beta: float32,
    out: Floats,
) -> None:
    """Update 16 value dimensions of a head's state with one token. Partial sums hide the latency of an addition.

    new_state = decay * state + outer(key, beta * (value - decay * key @ state)), and out = query @ new_state
    """
    sum0 = sum1 = sum2 = sum3 = splat(0)
    for k in range(0, key_size, 4):
        sum0 = fma(key[k], load(state + k * LANES), sum0)
        sum1 = fma(key[k + 1], load(state + (k + 1) * LANES), sum1)
        sum2 = fma(key[k + 2], load(state + (k + 2) * LANES), sum2)
        sum3 = fma(key[k + 3], load(state + (k + 3) * LANES), sum3)
    recalled = (sum0 + sum1) + (sum2 + sum3)
    delta = (load(value) - recalled * decay) * beta
    even_sum = odd_sum = splat(0)
    for k in range(0, key_size, 2):
        even = fma(key[k], delta, load(state + k * LANES) * decay)
        odd = fma(key[k + 1], delta, load(state + (k + 1) * LANES) * decay)
        store(new_state + k * LANES, even)
        store(new_state + (k + 1) * LANES, odd)
        even_sum = fma(query[k], even, even_sum)
        odd_sum = fma(query[k + 1], odd, odd_sum)
    store(out, even_sum + odd_sum)


def gated_delta_rule(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    qkv: Floats,
    qkv_stride: Stride,
    rates: Floats,  # For each token: every value head's beta before its sigmoid, then every head's forget rate.
    rates_stride: Stride,
    key_heads: int,
    value_heads: int,
    key_size: int,
    value_size: int,
    slice_size: int,
    decays: Floats,
    rate_bias: Floats,  # transformers' `dt_bias`
    runs: Ints,
    kept_run_count: Ints,  # [1]: this many leading runs save their state. The rest verify draft tokens.
    rows: Ints,
    positions: Ints,
    block_table: Ints,
    block_table_stride: Stride,
    states: Floats,
    states_stride: Stride,
    out: Floats,
    out_stride: Stride,
) -> None:
    """Compute one slice of one value head, for run number `begin`.

    A slice is `slice_size` of the head's value dimensions, whose states are independent of the other dimensions'.
    A run with drafts keeps its new state in `scratch`, not in the cache.
    """
    run = find_run(begin, runs, rows, positions, block_table, block_table_stride)
    slices = (value_size + slice_size - 1) // slice_size
    head = part // slices
    first_value = part % slices * slice_size
    end_value = min(value_size, first_value + slice_size)
    head_floats = key_size * ((value_size + LANES - 1) // LANES * LANES)
    state = states + (run.source_block * states_stride + head * head_floats)
    new_state = states + (run.target_block * states_stride + head * head_floats)
    if begin >= kept_run_count[0]:
        new_state = scratch
    if run.starts_sequence:
        for k in range(first_value * key_size, min(head_floats, (first_value + slice_size) * key_size), LANES):
            store(new_state + k, splat(0))
    query = scratch + head_floats
    key = query + key_size
    result = key + key_size
    key_head = head // (value_heads // key_heads)
    for token in range(run.first_token, run.first_token + run.length):
        row = qkv + token * qkv_stride
        l2_normalise(row + key_head * key_size, key_size, 1 / math.sqrt(key_size), query)
        l2_normalise(row + (key_heads + key_head) * key_size, key_size, 1.0, key)
        value = row + (2 * key_heads * key_size + head * value_size)
        token_rates = rates + token * rates_stride
        forget_rate = token_rates[value_heads + head] + rate_bias[head]
        softplus = max(forget_rate, 0.0) + math.log1p(math.exp(-abs(forget_rate)))
        decay = float32(math.exp(decays[head] * softplus))
        beta = float32(1 / (1 + math.exp(-token_rates[head])))
        for k in range(first_value, end_value, LANES):
            offset = k * key_size
            update_state(state + offset, new_state + offset, key_size, query, key, value + k, decay, beta, result + k)
        for k in range(first_value, end_value):
            out[token * out_stride + head * value_size + k] = result[k]
        state = new_state


def choose_slice_size(rule: DeltaRule, threads: int) -> int:
    """The slice with which the threads finish one run soonest. Results do not depend on it."""

    def estimated_cost(vectors: int) -> int:
        """Each task also normalises the queries and keys, which costs about as much as one vector of values."""
        tasks = rule.value_heads * ceil_div(rule.value_size, vectors * LANES)
        return ceil_div(tasks, threads) * (vectors + 1)

    return LANES * min(range(1, ceil_div(rule.value_size, LANES) + 1), key=estimated_cost)


def record_gated_delta_rule(
    recorder: Recorder, *, qkv: Rows, rates: Rows, rule: DeltaRule, batch: Batch, cache: Tensor, out: Rows
) -> None:
    tap_count, channels = rule.taps.shape
    convolved = recorder.temporary("convolved", len(qkv.data), channels)
    threads = recorder.team.threads
    channels_per_thread = round_up(ceil_div(channels, threads), LANES)
    part_channels = min(max(channels_per_thread, MIN_CHANNELS_IN_A_TASK), MAX_CHANNELS_IN_A_TASK)
    slice_size = choose_slice_size(rule, threads)
    slices = rule.value_heads * ceil_div(rule.value_size, slice_size)
    run_arguments = {
        "runs": batch.runs,
        "kept_run_count": batch.kept_run_count,
        "rows": batch.rows,
        "positions": batch.positions,
        "block_table": batch.block_table,
    }
    recorder.add(
        convolve,
        Grid(batch.run_count, task_size=1, parts=ceil_div(channels, part_channels)),
        x=qkv.data,
        taps=rule.taps,
        tap_count=tap_count,
        channels=channels,
        part_channels=part_channels,
        histories=cache[:, state_floats(rule) :],
        out=convolved,
        **run_arguments,
    )
    scratch_floats = 2 * rule.key_size + (rule.key_size + 1) * round_up(rule.value_size, LANES)
    recorder.add(
        gated_delta_rule,
        Grid(batch.run_count, task_size=1, parts=slices, scratch_floats=scratch_floats),
        qkv=convolved,
        rates=rates.data,
        key_heads=rule.key_heads,
        value_heads=rule.value_heads,
        key_size=rule.key_size,
        value_size=rule.value_size,
        slice_size=slice_size,
        decays=rule.decay,
        rate_bias=rule.rate_bias,
        states=cache,
        out=out.data,
        **run_arguments,
    )
