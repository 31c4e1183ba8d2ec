"""The causal depthwise convolution of queries, keys and values, followed by SiLU.

A "run" is all the tokens that one sequence has in this step, and a "history" is the few inputs just before a token.
A program takes some channels of one chunk of a run, and slides a window of inputs along the chunk in registers.
`run.token` is the run's first index in the batch, and `run.tokens` its length. `run.source` and `run.target` are the
offsets of the cache blocks with the old and the new history. A "tap" is the filter's weight for one position.
"""

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MAX_REGISTERS, cdiv, jit
from chairlift.kernels.gpu.gated_delta_rule.runs import (
    RuleShape,
    SequenceRun,
    StepRuns,
    find_chunk,
    max_chunks,
    padded_runs,
    read_run,
    state_floats,
)
from chairlift.kernels.interface import Batch, DeltaRule, Rows

# Four channels per thread give 16-bit and 32-bit tensors the same layout, so no data moves between threads.
CHANNELS = tl.constexpr(512)
CHUNK = tl.constexpr(32)  # Tokens for each program.
TOKENS_AT_ONCE = 8  # Tokens in one iteration of a program's loop.


@jit
def _inputs_before(
    end: tl.tensor,
    channel: tl.tensor,
    x: tl.tensor,
    histories: tl.tensor,
    run: SequenceRun,
    STRIDE: tl.constexpr,
    SHAPE: tl.constexpr,
    HISTORY: tl.constexpr,
) -> tl.tuple:
    """Returns the HISTORY inputs before the run's token number `end`, oldest first.

    Inputs from before the run come from the cache, and inputs from before the sequence are zero.
    """
    inside = channel < SHAPE.channels
    inputs: tl.tuple = ()
    for slot in tl.static_range(HISTORY):
        index = tl.broadcast_to(end - HISTORY + slot, channel.shape)
        in_run = tl.load(x + (run.token + index) * STRIDE + channel, inside & (index >= 0), 0.0)
        history_pointers = histories + run.source + (index + HISTORY) * SHAPE.channels + channel
        is_cached = inside & (index < 0) & (run.position + index >= 0)
        inputs += (in_run.to(tl.float32) + tl.load(history_pointers, is_cached, 0.0),)
    return inputs


@jit
def _convolve(
    x: tl.tensor,
    all_taps: tl.tensor,
    out: tl.tensor,
    histories: tl.tensor,
    runs: StepRuns,
    RUNS: tl.constexpr,  # The padded number of runs, or None if every run is a single decode token.
    STRIDE: tl.constexpr,
    SHAPE: tl.constexpr,
    HISTORY: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    index = tl.program_id(1)
    first = 0
    if RUNS is not None:
        index, first = find_chunk(runs, tl.program_id(1), SHORTEST=1, RUNS=RUNS, CHUNK=CHUNK)
    if index < tl.load(runs.live):  # `live` is the number of runs, without padding.
        run = read_run(runs, index, SHAPE)
        channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
        inside = channel < SHAPE.channels
        taps: tl.tuple = ()
        for tap in tl.static_range(HISTORY + 1):
            taps += (tl.load(all_taps + tap * SHAPE.channels + channel, inside, 0.0),)

        history = _inputs_before(first, channel, x, histories, run, STRIDE, SHAPE, HISTORY)
        for start in range(first, tl.minimum(first + CHUNK, run.tokens), TOKENS):
            window = history
            for i in tl.static_range(TOKENS):  # All the reads come first, so that they are in flight together.
                input_pointers = x + (run.token + tl.minimum(start + i, run.tokens - 1)) * STRIDE + channel
                window += (tl.load(input_pointers, inside, 0.0).to(tl.float32),)
            for i in tl.static_range(TOKENS):
                total = tl.zeros((CHANNELS,), tl.float32)
                for tap in tl.static_range(HISTORY + 1):
                    total += window[i + tap] * taps[tap]
                if start + i < run.tokens:
                    tl.store(
                        out + (run.token + start + i) * SHAPE.channels + channel, total * tl.sigmoid(total), inside
                    )
            history = window[TOKENS:]

        # The new history may overwrite the old one in the same block. Only the first chunk reads the old history, so
        # its program also writes the new one, which avoids a race.
        if (first == 0) & run.is_kept:  # A run that only verifies draft tokens stores no state.
            new_history = _inputs_before(run.tokens, channel, x, histories, run, STRIDE, SHAPE, HISTORY)
            tl.debug_barrier()
            for slot in tl.static_range(HISTORY):
                tl.store(histories + run.target + slot * SHAPE.channels + channel, new_history[slot], inside)


def convolve(qkv: Rows, rule: DeltaRule, batch: Batch, cache: Tensor) -> Tensor:
    """Returns the convolved rows, and stores each run's last inputs in the cache."""
    shape = RuleShape.of(rule)
    out = qkv.data.new_empty(len(qkv.data), shape.channels)
    chunks = max_chunks(batch, shortest=1, chunk=CHUNK.value) if batch.has_prompts else len(batch.runs)
    _convolve[cdiv(shape.channels, CHANNELS.value), chunks](
        x=qkv.data,
        all_taps=rule.taps,
        out=out,
        histories=cache[:, state_floats(rule) :],
        runs=StepRuns.of(batch),
        RUNS=padded_runs(batch) if batch.has_prompts else None,
        STRIDE=qkv.data.stride(0),
        SHAPE=shape,
        HISTORY=len(rule.taps) - 1,
        TOKENS=TOKENS_AT_ONCE if batch.has_prompts else 1,
        num_warps=4,
        maxnreg=MAX_REGISTERS,
    )
    return out
