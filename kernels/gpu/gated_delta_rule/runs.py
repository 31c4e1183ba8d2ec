"""What the delta rule's kernels share. A "run" is all the tokens that one sequence has in the step.

A block of the cache holds each head's state as [value size, key size], and then the convolution's last inputs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from chairlift.kernels.gpu.compiler import Pointer, jit, next_power_of_2
from chairlift.kernels.gpu.indexing import BLOCK, Table, find_tile, row_of
from chairlift.kernels.gpu.tiles import SMALLEST_DOT
from chairlift.kernels.interface import Batch, DeltaRule

NORM_EPSILON = tl.constexpr(1e-6)
MIN_CHUNKED_TOKENS = tl.constexpr(16)  # Shorter runs go token by token.
# The run count is a compile-time constant. Padding it to at least this lets most batch sizes share a compiled kernel.
MIN_PADDED_RUNS = 256


@dataclass(frozen=True)
class RuleShape:
    key_heads: int
    value_heads: int
    key_size: int
    padded_key_size: int
    value_size: int
    channels: int  # The width of a token's row: all queries, then all keys, then all values.
    block_floats: int  # The size of a cache block, in floats.

    @classmethod
    def of(cls, rule: DeltaRule) -> "RuleShape":
        return cls(
            key_heads=rule.key_heads,
            value_heads=rule.value_heads,
            key_size=rule.key_size,
            padded_key_size=max(SMALLEST_DOT, next_power_of_2(rule.key_size)),
            value_size=rule.value_size,
            channels=rule.taps.shape[1],
            block_floats=block_floats(rule),
        )


class DeltaRuleOperands(NamedTuple):
    qkv: Pointer  # [tokens, channels], after the convolution
    rates: Pointer  # [tokens, 2 * value heads]: the inputs of the gates, write strength (beta) and then decay
    decay: Pointer  # [value heads]: a token's log decay is decay * softplus(its decay input + rate_bias)
    rate_bias: Pointer
    states: Pointer  # The cache.
    out: Pointer


class StepRuns(NamedTuple):
    live: Pointer  # [1]: the number of runs
    # [1]: the first `kept` runs store their state. The rest verify drafts, and have under MIN_CHUNKED_TOKENS tokens.
    kept: Pointer
    ranges: Pointer  # [runs, 2]: first token and token count
    blocks: Table

    @classmethod
    def of(cls, batch: Batch) -> "StepRuns":
        return cls(
            live=batch.run_count,
            kept=batch.kept_run_count,
            ranges=batch.runs,
            blocks=Table.of(batch.block_table, batch),
        )


class SequenceRun(NamedTuple):
    token: tl.tensor  # The first token's index in the batch.
    tokens: tl.tensor  # The number of tokens.
    position: tl.tensor  # The first token's position in the sequence.
    source: tl.tensor  # The offset of the cache block with the initial state. Unused if `position` is zero.
    target: tl.tensor  # The offset of the cache block for the final state.
    is_kept: tl.tensor  # Whether the final state is stored.


def state_floats(rule: DeltaRule) -> int:
    return rule.value_heads * rule.key_size * rule.value_size


def block_floats(rule: DeltaRule) -> int:
    """The state, and one input for each position of the convolution's filter (`taps`) but the current one."""
    return state_floats(rule) + rule.taps[1:].numel()


def padded_runs(batch: Batch) -> int:
    return max(MIN_PADDED_RUNS, next_power_of_2(len(batch.runs)))


def max_runs(batch: Batch, shortest: int) -> int:
    """The most runs of at least `shortest` tokens that a step can have."""
    return min(len(batch.runs), len(batch.rows) // shortest)


def max_chunks(batch: Batch, shortest: int, chunk: int) -> int:
    """The most chunks of `chunk` tokens that a step can have, counting only runs of at least `shortest` tokens."""
    return max_runs(batch, shortest) + len(batch.rows) // chunk


@jit
def _run_lengths(runs: StepRuns, RUNS: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, RUNS)
    return tl.load(runs.ranges + 2 * index + 1, index < tl.load(runs.live), 0)


@jit
def find_chunk(
    runs: StepRuns, chunk: tl.tensor, SHORTEST: tl.constexpr, RUNS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """Returns the run of chunk number `chunk`, and the chunk's offset in that run.

    Runs shorter than SHORTEST have no chunks. If there is no such chunk, the returned run is RUNS.
    """
    tokens = _run_lengths(runs, RUNS)
    return find_tile(tl.where(tokens >= SHORTEST, tokens, 0), chunk, CHUNK)


@jit
def find_long_run(runs: StepRuns, number: tl.tensor, RUNS: tl.constexpr) -> tl.tensor:
    """Returns the index of the `number`-th run that is long enough for chunks, or RUNS if there is no such run."""
    is_long = _run_lengths(runs, RUNS) >= MIN_CHUNKED_TOKENS
    index, _ = find_tile(is_long.to(tl.int32), number, TILE_SIZE=1)
    return index


@jit
def read_run(runs: StepRuns, index: tl.tensor, SHAPE: tl.constexpr) -> SequenceRun:
    token = tl.load(runs.ranges + 2 * index)
    tokens = tl.load(runs.ranges + 2 * index + 1)
    position = tl.load(runs.blocks.positions + token)
    block_table = row_of(runs.blocks, token)
    source_block = tl.load(block_table + (position - 1) // BLOCK, position > 0, 0)
    target_block = tl.load(block_table + (position + tokens - 1) // BLOCK)
    return SequenceRun(
        token=token.to(tl.int64),
        tokens=tokens,
        position=position,
        source=source_block.to(tl.int64) * SHAPE.block_floats,
        target=target_block.to(tl.int64) * SHAPE.block_floats,
        is_kept=index < tl.load(runs.kept),
    )


@jit
def head_columns(head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The channels at which a value head's query, key and value start."""
    query_column = head // (SHAPE.value_heads // SHAPE.key_heads) * SHAPE.key_size
    key_channels: tl.constexpr = SHAPE.key_heads * SHAPE.key_size
    return query_column, query_column + key_channels, head * SHAPE.value_size + 2 * key_channels


@jit
def load_gates(operands: DeltaRuleOperands, token: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns the tokens' write strengths (beta), and the logarithms of the factors by which they decay the state."""
    rate_pointers = operands.rates + token * (2 * SHAPE.value_heads) + head
    beta = tl.sigmoid(tl.load(rate_pointers).to(tl.float32))
    rate = tl.load(rate_pointers + SHAPE.value_heads).to(tl.float32) + tl.load(operands.rate_bias + head)
    softplus = tl.maximum(rate, 0.0) + tl.log(1 + tl.exp(-tl.abs(rate)))
    return beta, tl.load(operands.decay + head) * softplus


@jit
def _state_offsets(head: tl.tensor, v: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Where the rows `v` of a head's state lie in a block, and which of the elements exist."""
    k = tl.arange(0, SHAPE.padded_key_size)[None, :]
    inside = (v < SHAPE.value_size)[:, None] & (k < SHAPE.key_size)
    return (head * SHAPE.value_size + v)[:, None] * SHAPE.key_size + k, inside


@jit
def load_state(
    operands: DeltaRuleOperands, run: SequenceRun, head: tl.tensor, v: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """The rows `v` of the state that a run starts from. At the start of a sequence it is zero."""
    offsets, inside = _state_offsets(head, v, SHAPE)
    has_earlier_tokens = tl.broadcast_to(run.position, offsets.shape) > 0
    return tl.load(operands.states + run.source + offsets, inside & has_earlier_tokens, 0.0)


@jit
def store_state(
    operands: DeltaRuleOperands, run: SequenceRun, head: tl.tensor, v: tl.tensor, state: tl.tensor, SHAPE: tl.constexpr
) -> None:
    offsets, inside = _state_offsets(head, v, SHAPE)
    tl.store(operands.states + run.target + offsets, state, inside)
