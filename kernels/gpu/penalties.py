"""Applies grammar masks, penalties and logit biases to a copy of the logits. Rows that use none are skipped.

A "sample" is one row of logits. `options` points to its settings, whose columns `kernels/fields.py` names. `history`
is its sequence's token ids, `sample_at` gives its token's index in the batch, and `live` points to the sample count.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels import fields
from chairlift.kernels.gpu.compiler import jit
from chairlift.kernels.gpu.indexing import Table, row_of
from chairlift.kernels.interface import Batch, Rows

# Tokens in one pass of a loop. `_add_biases` makes only one pass, so a row of the bias table must fit.
TOKENS_AT_ONCE = tl.constexpr(4096)


@jit
def _copy_allowed(
    logits: tl.tensor, out: tl.tensor, mask: tl.tensor, options: tl.tensor, VOCABULARY: tl.constexpr
) -> None:
    """Copies the logits to `out`. Tokens whose bit in the grammar mask is clear get -infinity."""
    masked_end = tl.where(tl.load(options + fields.MASKED) != 0, VOCABULARY, 0)
    for start in tl.range(0, VOCABULARY, TOKENS_AT_ONCE, num_stages=3):
        token = start + tl.arange(0, TOKENS_AT_ONCE)
        word = tl.load(mask + token // 32, token < masked_end, -1)
        is_allowed = ((word >> (token % 32)) & 1) != 0
        values = tl.load(logits + token, token < VOCABULARY)
        tl.store(out + token, tl.where(is_allowed, values, -math.inf), token < VOCABULARY)


@jit
def _penalise_once(
    logits: tl.tensor,
    out: tl.tensor,
    history: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    repetition: tl.tensor,
    presence: tl.tensor,
) -> None:
    """Penalises each token of history[begin:end]. Repeats of a token store the same value, so they count once."""
    for start in range(begin, end, TOKENS_AT_ONCE):
        position = start + tl.arange(0, TOKENS_AT_ONCE)
        token = tl.load(history + position, position < end, 0)
        logit = tl.load(logits + token)
        is_allowed = tl.load(out + token) > -math.inf
        penalised = tl.where(logit > 0, logit / repetition, logit * repetition) - presence
        tl.store(out + token, penalised, is_allowed & (position < end))


@jit
def _penalise(logits: tl.tensor, out: tl.tensor, history: tl.tensor, length: tl.tensor, options: tl.tensor) -> None:
    """The repetition penalty counts the prompt too. The presence and frequency penalties count only the output."""
    repetition = tl.load(options + fields.REPETITION)
    prompt_end = tl.load(options + fields.PROMPT_LENGTH).to(tl.int32)
    prompt_begin = tl.where(repetition == 1, prompt_end, 0)
    _penalise_once(logits, out, history, prompt_begin, prompt_end, repetition, presence=0.0)
    tl.debug_barrier()
    _penalise_once(logits, out, history, prompt_end, length, repetition, tl.load(options + fields.PRESENCE))
    tl.debug_barrier()
    frequency = tl.load(options + fields.FREQUENCY) + tl.zeros((TOKENS_AT_ONCE,), tl.float32)
    for start in range(prompt_end, length, TOKENS_AT_ONCE):
        position = start + tl.arange(0, TOKENS_AT_ONCE)
        token = tl.load(history + position, position < length, 0)
        tl.atomic_add(out + token, -frequency, position < length)


@jit
def _add_biases(out: tl.tensor, token_bias_pairs: tl.tensor, options: tl.tensor) -> None:
    entry = tl.arange(0, TOKENS_AT_ONCE)
    present = entry < tl.load(options + fields.BIASES).to(tl.int32)
    token = tl.load(token_bias_pairs + 2 * entry, present, 0)
    bias = tl.load(token_bias_pairs + 2 * entry + 1, present, 0).to(tl.float32, bitcast=True)
    tl.atomic_add(out + token, bias, present)


@jit
def _adjust(
    all_logits: tl.tensor,
    all_out: tl.tensor,
    all_options: tl.tensor,
    live: tl.tensor,
    masks: tl.tensor,
    sample_at: tl.tensor,
    token_table: Table,
    bias_table: Table,
    VOCABULARY: tl.constexpr,
    MASK_WORDS: tl.constexpr,
) -> None:
    """Barriers separate the stages, because each stage changes logits that other threads wrote in the previous one."""
    sample = tl.program_id(0).to(tl.int64)
    options = all_options + sample * fields.INPUTS
    if (sample < tl.load(live)) & (tl.load(options + fields.ADJUSTED) != 0):
        logits = all_logits + sample * VOCABULARY
        out = all_out + sample * VOCABULARY
        token = tl.load(sample_at + sample)
        _copy_allowed(logits, out, masks + sample * MASK_WORDS, options, VOCABULARY)
        tl.debug_barrier()
        _penalise(logits, out, row_of(token_table, token), tl.load(token_table.positions + token) + 1, options)
        tl.debug_barrier()
        _add_biases(out, row_of(bias_table, token), options)


def adjust(logits: Rows, batch: Batch) -> Tensor:
    """Returns the adjusted logits. The row of a sample with no mask, penalty or bias is left unwritten."""
    out = torch.empty_like(logits.data)
    _adjust[(len(out),)](
        all_logits=logits.data,
        all_out=out,
        all_options=batch.sampling,
        live=logits.live,
        masks=batch.masks,
        sample_at=batch.sample_at,
        token_table=Table.of(batch.token_table, batch),
        bias_table=Table.of(batch.bias_table, batch),
        VOCABULARY=out.shape[1],
        MASK_WORDS=batch.masks.shape[1],
        num_warps=16,
        maxnreg=128,
    )
    return out
