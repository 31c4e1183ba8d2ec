"""The delta rule for long runs, in its chunked (WY) form: a chunk of tokens at a time, on tensor cores.

A "run" is all the tokens that one sequence has in this step. It starts at index `run.token` of the batch, and has
`run.tokens` tokens. RUNS is the padded number of runs. A "product" is a matrix multiplication.
Take a chunk's normalised queries Q and keys K, its values V and write strengths b, and the state S before it. Let g be
the running sum of the log decays, and D[i, j] = exp(g[i] - g[j]). The corrections U that the tokens write to S solve

    (I + strictly_lower(b D * K K^T)) U = b (V - exp(g) K S)

and after that

    output = exp(g) Q S + lower(D * Q K^T) U
    next S = exp(g[-1]) S + (exp(g[-1] - g) K)^T U

The two square matrices do not depend on S, so `_prepare_chunks` makes them for all chunks at once. Only
`_scan_chunks` goes through a run in order.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from chairlift.kernels.gpu.compiler import MAX_REGISTERS, Pointer, cdiv, jit
from chairlift.kernels.gpu.gated_delta_rule.runs import (
    MIN_CHUNKED_TOKENS,
    NORM_EPSILON,
    DeltaRuleOperands,
    RuleShape,
    SequenceRun,
    StepRuns,
    find_chunk,
    find_long_run,
    head_columns,
    load_gates,
    load_state,
    max_chunks,
    max_runs,
    padded_runs,
    read_run,
    store_state,
)
from chairlift.kernels.interface import Batch, DeltaRule

# No product here has more than 32 rows, so every chip uses `mma.sync`. With 64 rows, Hopper would use `wgmma` and the
# B200 `tcgen05`, and Triton is known to miscompile both in chains of products like these (docs/gpu.md has the list).
CHUNK = tl.constexpr(32)
STATE_ROWS = tl.constexpr(32)  # Rows of the state for each program of the scan.


class ChunkTerms(NamedTuple):
    """The terms of the module's formulas that do not depend on the state, for each token and value head."""

    solver: Pointer  # [tokens, heads, chunk]: the token's row of inverse(I + strictly_lower(b D * K K^T)), times b
    attention: Pointer  # [tokens, heads, chunk]: the token's row of lower(D * Q K^T)
    log_decays: Pointer  # [tokens, heads]: g
    query_factors: Pointer  # [tokens, heads]: the factor that normalises and scales the token's query
    key_factors: Pointer  # [tokens, heads]: the factor that normalises the token's key


@jit
def _load_head(
    operands: DeltaRuleOperands, token: tl.tensor, present: tl.tensor, column: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """The queries or keys of one head, not yet normalised."""
    k = tl.arange(0, SHAPE.padded_key_size)[None, :]
    inside = present[:, None] & (k < SHAPE.key_size)
    return tl.load(operands.qkv + token[:, None] * SHAPE.channels + column + k, inside, 0.0)


@jit
def _inverse_norm(vectors: tl.tensor) -> tl.tensor:
    floats = vectors.to(tl.float32)
    return tl.rsqrt(tl.sum(floats * floats, 1) + NORM_EPSILON)


@jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The inverse of I + lower, by block forward substitution: each round doubles the inverted blocks' size.

    Summing a series in powers of `lower` takes fewer products, but would lose all precision when keys repeat.
    """
    precision: tl.constexpr = "ieee" if tl.float32 == DTYPE else "tf32"
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    size = 2
    while size < CHUNK:
        joining = tl.where(((i ^ j) >= size) & ((i ^ j) < 2 * size), lower, 0.0)  # Between the halves of a new block.
        inverse -= tl.dot(tl.dot(inverse, joining, input_precision=precision), inverse, input_precision=precision)
        size *= 2
    return inverse


@jit
def _prepare_chunks(
    operands: DeltaRuleOperands, runs: StepRuns, prepared: ChunkTerms, SHAPE: tl.constexpr, RUNS: tl.constexpr
) -> None:
    head = tl.program_id(0)
    index, start = find_chunk(runs, tl.program_id(1), MIN_CHUNKED_TOKENS, RUNS, CHUNK)
    if index < RUNS:
        run = read_run(runs, index, SHAPE)
        index_in_chunk = tl.arange(0, CHUNK)
        present = start + index_in_chunk < run.tokens
        token = run.token + tl.minimum(start + index_in_chunk, run.tokens - 1)
        query_column, key_column, _ = head_columns(head, SHAPE)
        queries = _load_head(operands, token, present, query_column, SHAPE)
        keys = _load_head(operands, token, present, key_column, SHAPE)
        query_factors = _inverse_norm(queries) * SHAPE.key_size**-0.5
        key_factors = _inverse_norm(keys)
        betas, own_log_decays = load_gates(operands, token, head, SHAPE)
        log_decays = tl.cumsum(own_log_decays, 0)

        offsets = token * SHAPE.value_heads + head
        tl.store(prepared.log_decays + offsets, log_decays, present)
        tl.store(prepared.query_factors + offsets, query_factors, present)
        tl.store(prepared.key_factors + offsets, key_factors, present)

        square_offsets = offsets[:, None] * CHUNK + index_in_chunk[None, :]
        log_gaps = tl.where(
            index_in_chunk[:, None] >= index_in_chunk[None, :], log_decays[:, None] - log_decays[None, :], -math.inf
        )
        decayed = tl.exp(log_gaps) * key_factors[None, :]
        attention = tl.dot(queries, tl.trans(keys), input_precision="ieee") * decayed * query_factors[:, None]
        tl.store(prepared.attention + square_offsets, attention, present[:, None])
        overlaps = tl.dot(keys, tl.trans(keys), input_precision="ieee") * decayed * (betas * key_factors)[:, None]
        inverse = _invert(tl.where(index_in_chunk[:, None] > index_in_chunk[None, :], overlaps, 0.0), keys.dtype)
        tl.store(prepared.solver + square_offsets, inverse * betas[None, :], present[:, None])


@jit
def _scan_chunk(
    state: tl.tensor,
    operands: DeltaRuleOperands,
    prepared: ChunkTerms,
    run: SequenceRun,
    start: tl.tensor,
    head: tl.tensor,
    v: tl.tensor,  # The indices of the state's rows (value dimensions) that this program handles.
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Store one chunk's outputs, and return the state after it.

    The formulas are transposed here, so that every product has a row for each value. The state is [values, key size].
    """
    index_in_chunk = tl.arange(0, CHUNK)
    present = start + index_in_chunk < run.tokens
    token = run.token + start + index_in_chunk
    offsets = token * SHAPE.value_heads + head
    square_offsets = offsets[:, None] * CHUNK + index_in_chunk[None, :]
    inside = present[:, None] & (v < SHAPE.value_size)[None, :]
    query_column, key_column, value_column = head_columns(head, SHAPE)
    queries = _load_head(operands, token, present, query_column, SHAPE)
    keys = _load_head(operands, token, present, key_column, SHAPE)
    values = tl.load(operands.qkv + token[:, None] * SHAPE.channels + value_column + v[None, :], inside, 0.0)
    solver = tl.load(prepared.solver + square_offsets, present[:, None], 0.0)
    attention = tl.load(prepared.attention + square_offsets, present[:, None], 0.0)
    log_decays = tl.load(prepared.log_decays + offsets, present, 0.0)
    query_factors = tl.load(prepared.query_factors + offsets, present, 0.0)
    key_factors = tl.load(prepared.key_factors + offsets, present, 0.0)
    last_token = run.token + tl.minimum(start + CHUNK, run.tokens) - 1
    whole_log_decay = tl.load(prepared.log_decays + last_token * SHAPE.value_heads + head)

    rounded_state = state.to(keys.dtype)
    decays = tl.exp(log_decays)
    predicted_values = tl.dot(rounded_state, tl.trans(keys), input_precision="ieee") * (decays * key_factors)[None, :]
    corrections = tl.dot((tl.trans(values) - predicted_values).to(keys.dtype), tl.trans(solver), input_precision="ieee")

    outputs = tl.dot(rounded_state, tl.trans(queries), input_precision="ieee") * (decays * query_factors)[None, :]
    outputs = tl.dot(corrections.to(keys.dtype), tl.trans(attention), outputs, input_precision="ieee")
    tl.store(operands.out + offsets[:, None] * SHAPE.value_size + v[None, :], tl.trans(outputs), inside)

    state_updates = corrections * (tl.exp(whole_log_decay - log_decays) * key_factors)[None, :]
    state *= tl.exp(whole_log_decay)
    return tl.dot(state_updates.to(keys.dtype), keys, state, input_precision="ieee")


@jit
def _scan_chunks(
    operands: DeltaRuleOperands, runs: StepRuns, prepared: ChunkTerms, SHAPE: tl.constexpr, RUNS: tl.constexpr
) -> None:
    head = tl.program_id(1)
    index = find_long_run(runs, tl.program_id(2), RUNS)
    if index < RUNS:
        run = read_run(runs, index, SHAPE)
        v = tl.program_id(0) * STATE_ROWS + tl.arange(0, STATE_ROWS)
        state = load_state(operands, run, head, v, SHAPE)
        for start in range(0, run.tokens, CHUNK):
            state = _scan_chunk(state, operands, prepared, run, start, head, v, SHAPE)
        store_state(operands, run, head, v, state, SHAPE)


def run_chunked(operands: DeltaRuleOperands, rule: DeltaRule, batch: Batch) -> None:
    qkv = operands.qkv
    per_head_shape = (len(qkv), rule.value_heads)
    shared_arguments = {
        "operands": operands,
        "runs": StepRuns.of(batch),
        "prepared": ChunkTerms(
            solver=qkv.new_empty(*per_head_shape, CHUNK.value),
            attention=qkv.new_empty(*per_head_shape, CHUNK.value),
            log_decays=qkv.new_empty(per_head_shape, dtype=torch.float32),
            query_factors=qkv.new_empty(per_head_shape, dtype=torch.float32),
            key_factors=qkv.new_empty(per_head_shape, dtype=torch.float32),
        ),
        "SHAPE": RuleShape.of(rule),
        "RUNS": padded_runs(batch),
        "maxnreg": MAX_REGISTERS,
    }
    shortest = MIN_CHUNKED_TOKENS.value
    _prepare_chunks[rule.value_heads, max_chunks(batch, shortest, CHUNK.value)](**shared_arguments)
    value_tiles = cdiv(rule.value_size, STATE_ROWS.value)
    _scan_chunks[value_tiles, rule.value_heads, max_runs(batch, shortest)](num_stages=2, **shared_arguments)
