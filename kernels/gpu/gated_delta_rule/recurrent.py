"""The delta rule for short runs, token by token. A program keeps some rows of one head's state in registers.

A "run" is all the tokens that one sequence has in this step: `run.tokens` of them, from index `run.token` of the batch.
"""

import triton.language as tl

from chairlift.kernels.gpu.compiler import MAX_REGISTERS, cdiv, jit
from chairlift.kernels.gpu.gated_delta_rule.runs import (
    MIN_CHUNKED_TOKENS,
    NORM_EPSILON,
    DeltaRuleOperands,
    RuleShape,
    SequenceRun,
    StepRuns,
    head_columns,
    load_gates,
    load_state,
    read_run,
    store_state,
)
from chairlift.kernels.interface import Batch, DeltaRule

STATE_ROWS = tl.constexpr(16)  # Rows of the state for each program.


@jit
def _step_through(
    operands: DeltaRuleOperands, run: SequenceRun, head: tl.tensor, state_rows: tl.tensor, SHAPE: tl.constexpr
) -> None:
    key_dim = tl.arange(0, SHAPE.padded_key_size)
    state = load_state(operands, run, head, state_rows, SHAPE)
    query_column, key_column, value_column = head_columns(head, SHAPE)
    for token_in_run in tl.range(run.tokens, num_stages=3):
        token = run.token + token_in_run
        row = operands.qkv + token * SHAPE.channels
        query = tl.load(row + query_column + key_dim, key_dim < SHAPE.key_size, 0.0).to(tl.float32)
        key = tl.load(row + key_column + key_dim, key_dim < SHAPE.key_size, 0.0).to(tl.float32)
        value = tl.load(row + value_column + state_rows, state_rows < SHAPE.value_size, 0.0).to(tl.float32)
        beta, log_decay = load_gates(operands, token, head, SHAPE)
        query *= tl.rsqrt((tl.sum(query * query) + NORM_EPSILON) * SHAPE.key_size)
        key *= tl.rsqrt(tl.sum(key * key) + NORM_EPSILON)

        state *= tl.exp(log_decay)
        correction = (value - tl.sum(state * key[None, :], 1)) * beta
        state += correction[:, None] * key[None, :]
        out = operands.out + (token * SHAPE.value_heads + head) * SHAPE.value_size
        tl.store(out + state_rows, tl.sum(state * query[None, :], 1), state_rows < SHAPE.value_size)
    if run.is_kept:  # A run that verifies draft tokens stores no state, because some may be rejected.
        store_state(operands, run, head, state_rows, state, SHAPE)


@jit
def _run_recurrent(operands: DeltaRuleOperands, runs: StepRuns, SHAPE: tl.constexpr) -> None:
    if tl.program_id(2) < tl.load(runs.live):  # `live` points to the number of runs, without padding.
        run = read_run(runs, tl.program_id(2), SHAPE)
        if run.tokens < MIN_CHUNKED_TOKENS:
            state_rows = tl.program_id(0) * STATE_ROWS + tl.arange(0, STATE_ROWS)
            _step_through(operands, run, head=tl.program_id(1), state_rows=state_rows, SHAPE=SHAPE)


def run_recurrent(operands: DeltaRuleOperands, rule: DeltaRule, batch: Batch) -> None:
    _run_recurrent[cdiv(rule.value_size, STATE_ROWS.value), rule.value_heads, len(batch.runs)](
        operands=operands,
        runs=StepRuns.of(batch),
        SHAPE=RuleShape.of(rule),
        num_warps=1,
        maxnreg=MAX_REGISTERS,
    )
