"""The causal depthwise convolution of queries, keys and values, followed by SiLU."""

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, cdiv, jit
from chairlift.kernels.gpu.gated_delta_rule.runs import RuleShape, Run, read_run, state_floats
from chairlift.kernels.gpu.tables import Table
from chairlift.kernels.interface import Batch, DeltaRule, Rows

CHANNELS = tl.constexpr(128)  # In one tile.
TOKENS = tl.constexpr(16)


@jit
def _inputs_at(
    step: tl.tensor,
    channel: tl.tensor,
    x: tl.tensor,
    histories: tl.tensor,
    run: Run,
    STRIDE: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """The inputs at these steps of the run. Those before it come from the cache, or are zero before the sequence."""
    inside = channel < SHAPE.channels
    own = tl.load(x + (run.token + step) * STRIDE + channel, inside & (step >= 0) & (step < run.tokens), 0.0)
    cached = histories + run.source + (step + SHAPE.history) * SHAPE.channels + channel
    return own.to(tl.float32) + tl.load(cached, inside & (step < 0) & (run.position + step >= 0), 0.0)


@jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    histories: tl.tensor,
    run_count: tl.tensor,
    runs: tl.tensor,
    blocks: Table,
    STRIDE: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    if tl.program_id(1) < tl.load(run_count):
        run = read_run(runs, tl.program_id(1), blocks, SHAPE)
        channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        inside = channel < SHAPE.channels
        offset = tl.arange(0, TOKENS)[:, None]
        for start in range(0, run.tokens, TOKENS):
            step = start + offset
            total = tl.zeros((TOKENS, CHANNELS), tl.float32)
            for tap in tl.static_range(SHAPE.history + 1):
                values = _inputs_at(step + tap - SHAPE.history, channel, x, histories, run, STRIDE, SHAPE)
                total += values * tl.load(taps + tap * SHAPE.channels + channel, inside, 0.0)
            place = out + (run.token + step) * SHAPE.channels + channel
            tl.store(place, total * tl.sigmoid(total), inside & (step < run.tokens))
        last = _inputs_at(run.tokens - SHAPE.history + offset, channel, x, histories, run, STRIDE, SHAPE)
        tl.debug_barrier()  # The history that is written can be the one that was read.
        tl.store(histories + run.target + offset * SHAPE.channels + channel, last, inside & (offset < SHAPE.history))


def convolve(qkv: Rows, rule: DeltaRule, batch: Batch, cache: Tensor) -> Tensor:
    """Also leaves each run's last inputs in the cache."""
    shape = RuleShape.of(rule)
    out = qkv.data.new_empty(len(qkv.data), shape.channels)
    _convolve[cdiv(shape.channels, CHANNELS.value), len(batch.runs)](
        x=qkv.data,
        taps=rule.taps,
        out=out,
        histories=cache[:, state_floats(rule) :],
        run_count=batch.run_count,
        runs=batch.runs,
        blocks=Table.of(batch.block_table, batch),
        STRIDE=qkv.data.stride(0),
        SHAPE=shape,
        maxnreg=MOST_REGISTERS,
    )
    return out
