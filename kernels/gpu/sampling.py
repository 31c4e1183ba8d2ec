"""Draws one token from each row of logits, without sorting the logits. A row is cut into chunks of `CHUNK` logits.

A token's weight is its probability divided by the likeliest token's, and a mass is a sum of weights. A peak is a
highest logit or weight. The floor is the lowest weight that the filters (top-k, top-p and min-p) keep.
The first kernel computes the peak and the mass of every chunk of every row. The second kernel has a program for each
row. It draws a chunk from those summaries and then a token from that chunk, so it reads no other logits unless a filter
needs them.
"""

import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from chairlift.kernels import fields, noise
from chairlift.kernels.gpu.compiler import MAX_REGISTERS, Pointer, cdiv, jit, next_power_of_2
from chairlift.kernels.gpu.filters import (
    CHUNK,
    CHUNKS_AT_ONCE,
    Chunks,
    Distribution,
    apply_filters,
    load_chunk,
    weights_of,
)
from chairlift.kernels.gpu.indexing import Table, row_of
from chairlift.kernels.gpu.penalties import adjust
from chairlift.kernels.interface import Batch, Rows

NO_PEAK = tl.constexpr(-1e30)  # Stands in for the peak of a chunk that is all -infinity.


class Logits(NamedTuple):
    raw: Pointer  # [samples, vocabulary]: the reported log-probabilities come from these logits
    adjusted: Pointer  # The logits after masks, penalties and biases. Rows that use none of them are unwritten.
    options: Pointer  # [samples, fields.INPUTS]: each row's sampling settings
    live: Pointer  # [1]: how many rows are in use. The rest are padding.


class Summaries(NamedTuple):
    """Each field is [samples, chunks]. A chunk's mass is relative to the chunk's own peak."""

    raw_peaks: Pointer
    raw_masses: Pointer
    peaks: Pointer  # `peaks` and `masses` are of the adjusted logits. `masses` also applies the temperature.
    masses: Pointer


@jit
def _inverse_temperature(options: tl.tensor) -> tl.tensor:
    temperature = tl.load(options + fields.TEMPERATURE)
    return 1 / tl.where(temperature > 0, temperature, 1.0)


@jit
def _summarise(logits: Logits, summaries: Summaries, VOCABULARY: tl.constexpr, CHUNKS: tl.constexpr) -> None:
    sample = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1) * CHUNKS_AT_ONCE + tl.arange(0, CHUNKS_AT_ONCE)
    if sample < tl.load(logits.live):
        options = logits.options + sample * fields.INPUTS
        offsets = sample * CHUNKS + chunk
        values = load_chunk(logits.raw + sample * VOCABULARY, chunk[:, None], VOCABULARY)
        peak = tl.maximum(tl.max(values, 1), NO_PEAK)
        tl.store(summaries.raw_peaks + offsets, peak)
        tl.store(summaries.raw_masses + offsets, tl.sum(tl.exp(values - peak[:, None]), 1))
        if tl.load(options + fields.ADJUSTED) != 0:
            values = load_chunk(logits.adjusted + sample * VOCABULARY, chunk[:, None], VOCABULARY)
            peak = tl.maximum(tl.max(values, 1), NO_PEAK)
        tl.store(summaries.peaks + offsets, peak)
        tl.store(
            summaries.masses + offsets, tl.sum(tl.exp((values - peak[:, None]) * _inverse_temperature(options)), 1)
        )


@jit
def _hash(state: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Hashes `number` into `state`, and returns 32 random bits."""
    bits = state.to(tl.uint32) + number.to(tl.uint32) * noise.STEP
    bits = (bits ^ (bits >> 16)) * noise.FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * noise.SECOND_MULTIPLIER
    return bits ^ (bits >> 16)


@jit
def _gumbel_max(weights: tl.tensor, candidates: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """Draws an index in proportion to `weights`, by the largest weight / exponential noise (the Gumbel-max trick)."""
    bits = _hash(seed, candidates) >> (32 - noise.UNIFORM_BITS)
    uniform = (bits.to(tl.float32) + 0.5) / (1 << noise.UNIFORM_BITS)
    # The maximum keeps the noise above zero, even though the logarithm is approximate.
    exponential = tl.maximum(-tl.log(uniform), 1 - uniform)
    return tl.argmax(weights / exponential, 0)


@jit
def _draw(
    distribution: Distribution,
    chunks: Chunks,
    masses: tl.tensor,
    options: tl.tensor,
    position: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """Draw among the weights that the filters keep, as `kernels/noise.py` describes."""
    floor, masses = apply_filters(distribution, chunks, masses, options, VOCABULARY)
    seed = _hash(_hash(tl.load(options + fields.KEY_LOW), position), tl.load(options + fields.KEY_HIGH))
    chunk = _gumbel_max(masses, -1 - tl.arange(0, masses.shape[0]), seed)
    weights = weights_of(load_chunk(distribution.logits, chunk, VOCABULARY), distribution)
    first = chunk * CHUNK
    return first + _gumbel_max(tl.where(weights >= floor, weights, 0.0), first + tl.arange(0, CHUNK), seed)


@jit
def _list_top_logprobs(
    logits: tl.tensor,
    peaks: tl.tensor,
    count: tl.tensor,
    log_total: tl.tensor,
    pairs: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    """Stores the `count` likeliest tokens. `peaks` holds each chunk's highest logit that is not stored yet."""
    last_logit = tl.full((), math.inf, tl.float32)
    last_token = tl.zeros((), tl.int32)
    for rank in range(count):
        chunk = tl.argmax(peaks, 0)
        values = load_chunk(logits, chunk, VOCABULARY)
        token = chunk * CHUNK + tl.arange(0, CHUNK)
        unlisted = (values < last_logit) | ((values == last_logit) & (token > last_token))
        values = tl.where(unlisted, values, -math.inf)
        last_logit, offset = tl.max(values, 0, return_indices=True)
        last_token = chunk * CHUNK + offset
        next_best = tl.max(tl.where(token == last_token, -math.inf, values))
        peaks = tl.where(tl.arange(0, peaks.shape[0]) == chunk, next_best, peaks)
        tl.store(pairs + 2 * rank, last_token)
        tl.store(pairs + 2 * rank + 1, last_logit - log_total)


@jit
def _rank_of(logits: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """How many logits are at least as large as this token's."""
    own_logit = tl.load(logits + token)
    counts = tl.zeros((CHUNK,), tl.int32)
    for chunk in range(tl.cdiv(VOCABULARY, CHUNK)):
        counts += (load_chunk(logits, chunk, VOCABULARY) >= own_logit).to(tl.int32)
    return tl.sum(counts)


@jit
def _sample(
    logits: Logits,
    summaries: Summaries,
    chunk_lists: tl.tensor,
    sample_at: tl.tensor,
    token_table: Table,
    outputs: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    if sample < tl.load(logits.live):
        options = logits.options + sample * fields.INPUTS
        raw = logits.raw + sample * VOCABULARY
        drawn_from = tl.where(tl.load(options + fields.ADJUSTED) != 0, logits.adjusted + sample * VOCABULARY, raw)
        offsets = sample * CHUNKS + tl.arange(0, CHUNKS)
        present = tl.arange(0, CHUNKS) < tl.cdiv(VOCABULARY, CHUNK)

        raw_peaks = tl.load(summaries.raw_peaks + offsets, present, NO_PEAK)
        raw_peak = tl.max(raw_peaks)
        raw_total = tl.sum(tl.load(summaries.raw_masses + offsets, present, 0.0) * tl.exp(raw_peaks - raw_peak))
        peaks = tl.load(summaries.peaks + offsets, present, NO_PEAK)
        peak, best_chunk = tl.max(peaks, 0, return_indices=True)
        distribution = Distribution(logits=drawn_from, peak=peak, inverse_temperature=_inverse_temperature(options))
        peak_weights = weights_of(peaks, distribution)
        masses = tl.load(summaries.masses + offsets, present, 0.0) * peak_weights
        is_valid = (raw_total > 0) & (tl.sum(masses) > 0)  # Both sums are NaN if any logit is NaN or +infinity.

        out = outputs + sample * fields.OUTPUTS
        token_index = tl.load(sample_at + sample)
        position = tl.load(token_table.positions + token_index)
        next_in_table = row_of(token_table, token_index) + position + 1  # Points to the sequence's next token id.
        if tl.load(options + fields.GIVEN) != 0:  # For prompt log-probabilities: score the prompt's next token.
            token = tl.load(next_in_table)
            tl.store(out + fields.RANK, _rank_of(raw, token, VOCABULARY))
        else:
            if is_valid & (tl.load(options + fields.TEMPERATURE) > 0):
                chunks = Chunks(
                    peaks=peak_weights, listed=chunk_lists + sample * CHUNKS, masses=summaries.masses + sample * CHUNKS
                )
                token = _draw(distribution, chunks, masses, options, position, VOCABULARY)
            else:
                likeliest = best_chunk * CHUNK + tl.argmax(load_chunk(drawn_from, best_chunk, VOCABULARY), 0)
                token = tl.where(is_valid, likeliest, 0)
            tl.store(next_in_table, token)

        log_total = raw_peak + tl.log(raw_total)
        tl.store(out + fields.TOKEN, token)
        tl.store(out + fields.LOGPROB, tl.where(is_valid, tl.load(raw + token) - log_total, math.nan))
        top_count = tl.where(is_valid, tl.load(options + fields.TOP_LOGPROBS), 0).to(tl.int32)
        _list_top_logprobs(raw, raw_peaks, top_count, log_total, out + fields.TOP, VOCABULARY)


def sample(logits: Rows, batch: Batch, out: Tensor) -> None:
    samples, vocabulary = logits.data.shape
    chunks = cdiv(vocabulary, CHUNK.value)
    padded_chunks = max(CHUNKS_AT_ONCE.value, next_power_of_2(chunks))
    shared_arguments = {
        "logits": Logits(raw=logits.data, adjusted=adjust(logits, batch), options=batch.sampling, live=logits.live),
        "summaries": Summaries(*(logits.data.new_empty(samples, padded_chunks) for _ in Summaries._fields)),
        "VOCABULARY": vocabulary,
        "CHUNKS": padded_chunks,
    }
    _summarise[samples, cdiv(chunks, CHUNKS_AT_ONCE.value)](**shared_arguments)
    _sample[(samples,)](
        chunk_lists=logits.live.new_empty(samples, padded_chunks),
        sample_at=batch.sample_at,
        token_table=Table.of(batch.token_table, batch),
        outputs=out,
        num_warps=8,
        maxnreg=MAX_REGISTERS,
        **shared_arguments,
    )
