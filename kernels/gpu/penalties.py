"""Penalties, biases and grammar masks, applied to a copy of the logits of the rows that have any."""

import math

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels import fields
from chairlift.kernels.gpu.compiler import jit
from chairlift.kernels.interface import Batch, Rows

AT_ONCE = 4096


@jit
def _penalise(
    logits: tl.tensor, out: tl.tensor, history: tl.tensor, begin: tl.tensor, end: tl.tensor, repetition: tl.tensor,
    presence: tl.tensor, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Every occurrence of a token writes the same value, so each is penalised once without being counted."""
    for start in range(begin, end, AT_ONCE):
        position = start + tl.arange(0, AT_ONCE)
        token = tl.load(history + position, position < end, 0)
        logit, allowed = tl.load(logits + token), tl.load(out + token) > -math.inf
        penalised = tl.where(logit > 0, logit / repetition, logit * repetition) - presence
        tl.store(out + token, penalised, allowed & (position < end))
    tl.debug_barrier()


@jit
def _adjust(
    all_logits: tl.tensor, all_out: tl.tensor, sampling: tl.tensor, live: tl.tensor, masks: tl.tensor,
    sample_at: tl.tensor, rows: tl.tensor, positions: tl.tensor, token_table: tl.tensor, bias_table: tl.tensor,
    table_stride: tl.tensor, VOCABULARY: tl.constexpr, MASK_WORDS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    options = sampling + sample * fields.INPUTS
    if (sample < tl.load(live)) & (tl.load(options + fields.ADJUSTED) != 0):
        logits, out, at = all_logits + sample * VOCABULARY, all_out + sample * VOCABULARY, tl.load(sample_at + sample)
        row, length = tl.load(rows + at).to(tl.int64) * table_stride, tl.load(positions + at) + 1
        masked_end = tl.where(tl.load(options + fields.MASKED) != 0, VOCABULARY, 0)
        for start in tl.range(0, VOCABULARY, AT_ONCE, num_stages=3):
            token = start + tl.arange(0, AT_ONCE)
            bits = tl.load(masks + sample * MASK_WORDS + token // 32, token < masked_end, -1) >> token % 32
            values = tl.load(logits + token, token < VOCABULARY)
            tl.store(out + token, tl.where(bits & 1 != 0, values, -math.inf), token < VOCABULARY)
        tl.debug_barrier()

        repetition, prompt_length = tl.load(options + fields.REPETITION), tl.load(options + fields.PROMPT_LENGTH)
        history, prompt_end, presence = (
            token_table + row,
            prompt_length.to(tl.int32),
            tl.load(options + fields.PRESENCE),
        )
        _penalise(logits, out, history, tl.where(repetition == 1, prompt_end, 0), prompt_end, repetition, 0.0, AT_ONCE)
        _penalise(logits, out, history, prompt_end, length, repetition, presence, AT_ONCE)
        frequency = tl.load(options + fields.FREQUENCY) + tl.zeros((AT_ONCE,), tl.float32)
        for start in range(prompt_end, length, AT_ONCE):
            position = start + tl.arange(0, AT_ONCE)
            tl.atomic_add(out + tl.load(history + position, position < length, 0), -frequency, position < length)
        tl.debug_barrier()

        entry = tl.arange(0, AT_ONCE)
        pairs, counts = bias_table + row + 2 * entry, entry < tl.load(options + fields.BIASES).to(tl.int32)
        tl.atomic_add(
            out + tl.load(pairs, counts, 0), tl.load(pairs + 1, counts, 0).to(tl.float32, bitcast=True), counts
        )


def adjust(logits: Rows, batch: Batch) -> Tensor:
    """The other rows of the result are left unwritten."""
    out = torch.empty_like(logits.data)
    _adjust[(len(out),)](
        logits.data, out, batch.sampling, logits.live, batch.masks, batch.sample_at, batch.rows, batch.positions,
        batch.token_table, batch.bias_table, batch.bias_table.stride(0), out.shape[1], batch.masks.shape[1], AT_ONCE,
        num_warps=16, maxnreg=128,
    )  # fmt: skip
    return out
