"""Draws one token from each row of logits, without sorting them.

One kernel summarises the row in chunks, all at once. A second, with a program for each row, needs only those
summaries and one chunk, unless a filter makes it search the row for the lowest weight to keep.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, jit
from chairlift.kernels.gpu.tiles import power_of_two
from chairlift.kernels.interface import SAMPLING_FIELDS, Batch, Rows

CHUNK = 2048
FIELDS = tl.constexpr(len(SAMPLING_FIELDS))
BITS_OF_ONE = tl.constexpr(0x3F800000)
PIVOTS = tl.constexpr(4)
LOWEST = tl.constexpr(-1e30)  # Stands in for the peak of a chunk that is all -infinity.


@jit
def _load_chunk(logits: tl.tensor, chunk: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    return tl.load(logits + token, token < VOCABULARY, -math.inf)


@jit
def _inverse_temperature(fields: tl.tensor) -> tl.tensor:
    temperature = tl.load(fields)
    return 1 / tl.where(temperature > 0, temperature, 1.0)


@jit
def _summarise(
    all_logits: tl.tensor, sampling: tl.tensor, live: tl.tensor, summaries: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    """summaries[row, :, chunk] = the chunk's peak, and its mass below that peak without and with the temperature"""
    row, chunk = tl.program_id(0), tl.program_id(1)
    if row < tl.load(live):
        logits = _load_chunk(all_logits + row.to(tl.int64) * VOCABULARY, chunk, VOCABULARY, CHUNK)
        peak, summary = tl.maximum(tl.max(logits), LOWEST), summaries + row * 3 * CHUNKS + chunk
        tl.store(summary, peak)
        tl.store(summary + CHUNKS, tl.sum(tl.exp(logits - peak)))
        tl.store(summary + 2 * CHUNKS, tl.sum(tl.exp((logits - peak) * _inverse_temperature(sampling + row * FIELDS))))


@jit
def _highest_floor(
    logits: tl.tensor, peak: tl.tensor, inverse: tl.tensor, low: tl.tensor, low_count: tl.tensor, low_mass: tl.tensor,
    count: tl.tensor, mass: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Raise the floor `low` to keep the fewest weights that reach the count and the mass. Returns it and what it keeps.

    Positive floats are ordered as their bits are, so floors are bits. Each pass over the row tries several.
    """
    high, high_count = tl.full((), BITS_OF_ONE + 1, tl.int32), 0.0
    while (high - low > 1) & (low_count - high_count > 1):
        pivots = tl.minimum(low + tl.cdiv(high - low, PIVOTS + 1) * (1 + tl.arange(0, PIVOTS)), high - 1)
        floors = pivots.to(tl.float32, bitcast=True)[:, None]
        counts, masses = tl.zeros((PIVOTS, CHUNK), tl.float32), tl.zeros((PIVOTS, CHUNK), tl.float32)
        for chunk in tl.range(tl.cdiv(VOCABULARY, CHUNK), num_stages=3):
            weights = tl.exp((_load_chunk(logits, chunk, VOCABULARY, CHUNK) - peak) * inverse)[None, :]
            counts += tl.where(weights >= floors, 1.0, 0.0)
            masses += tl.where(weights >= floors, weights, 0.0)
        kept, kept_mass = tl.sum(counts, 1), tl.sum(masses, 1)
        enough = (kept >= count) & (kept_mass >= mass)
        low, high = tl.max(tl.where(enough, pivots, low)), tl.min(tl.where(enough, high, pivots))
        low_count, low_mass = tl.min(tl.where(enough, kept, low_count)), tl.min(tl.where(enough, kept_mass, low_mass))
        high_count = tl.max(tl.where(enough, high_count, kept))
    return low, low_count, low_mass


@jit
def _pick(masses: tl.tensor, target: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The entry at which the running sum passes the target, or the last with any mass, and what is left of it there."""
    index = tl.arange(0, SIZE)
    passed = tl.min(tl.where((tl.cumsum(masses, 0) > target) & (masses > 0), index, SIZE))
    chosen = tl.minimum(passed, tl.max(tl.where(masses > 0, index, 0)))
    return chosen, target - tl.sum(tl.where(index < chosen, masses, 0.0))


@jit
def _sample(
    all_logits: tl.tensor, sampling: tl.tensor, live: tl.tensor, summaries: tl.tensor, sample_at: tl.tensor,
    rows: tl.tensor, positions: tl.tensor, token_table: tl.tensor, table_stride: tl.tensor, tokens: tl.tensor,
    logprobs: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row < tl.load(live):
        logits, fields = all_logits + row.to(tl.int64) * VOCABULARY, sampling + row * FIELDS
        top_k, top_p, min_p, draw = tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3), tl.load(fields + 4)
        chunks, inverse = tl.arange(0, CHUNKS), _inverse_temperature(fields)
        summary, present = summaries + row * 3 * CHUNKS + chunks, chunks < tl.cdiv(VOCABULARY, CHUNK)
        peaks = tl.load(summary, present, LOWEST)
        peak, chunk = tl.max(peaks, 0, return_indices=True)
        total = tl.sum(tl.load(summary + CHUNKS, present, 0.0) * tl.exp(peaks - peak))
        valid = total > 0  # It is NaN if any logit is NaN or +infinity.

        if valid & (tl.load(fields) > 0):
            masses = tl.load(summary + 2 * CHUNKS, present, 0.0) * tl.exp((peaks - peak) * inverse)
            low, kept, mass = tl.zeros((), tl.int32), tl.full((), VOCABULARY, tl.float32), tl.sum(masses)
            if (top_k > 0) & (top_k < VOCABULARY):
                low, kept, mass = _highest_floor(logits, peak, inverse, low, kept, mass, top_k, 0.0, VOCABULARY, CHUNK)
            if top_p < 1:
                low = _highest_floor(logits, peak, inverse, low, kept, mass, 1.0, top_p * mass, VOCABULARY, CHUNK)[0]
            floor = tl.maximum(low.to(tl.float32, bitcast=True), min_p)
            if floor > 0:
                for each in tl.range(tl.cdiv(VOCABULARY, CHUNK), num_stages=3):
                    part = tl.exp((_load_chunk(logits, each, VOCABULARY, CHUNK) - peak) * inverse)
                    masses = tl.where(chunks == each, tl.sum(tl.where(part >= floor, part, 0.0)), masses)
            chunk, left = _pick(masses, draw * tl.sum(masses), CHUNKS)
            weights = tl.exp((_load_chunk(logits, chunk, VOCABULARY, CHUNK) - peak) * inverse)
            offset = _pick(tl.where(weights >= floor, weights, 0.0), left, CHUNK)[0]
        else:
            offset = tl.argmax(_load_chunk(logits, chunk, VOCABULARY, CHUNK), 0)

        token, at = tl.where(valid, chunk * CHUNK + offset, 0), tl.load(sample_at + row)
        tl.store(tokens + row, token)
        tl.store(logprobs + row, tl.where(valid, tl.load(logits + token) - peak - tl.log(total), math.nan))
        tl.store(token_table + tl.load(rows + at).to(tl.int64) * table_stride + tl.load(positions + at) + 1, token)


def sample(logits: Rows, batch: Batch, tokens: Tensor, logprobs: Tensor) -> None:
    rows, vocabulary = logits.data.shape
    chunks = triton.cdiv(vocabulary, CHUNK)
    summaries = torch.empty((rows, 3, power_of_two(chunks)), dtype=torch.float32, device=tokens.device)
    inputs, sizes = (logits.data, batch.sampling, logits.live, summaries), (vocabulary, CHUNK, summaries.shape[2])
    _summarise[rows, chunks](*inputs, *sizes)
    _sample[(rows,)](
        *inputs, batch.sample_at, batch.rows, batch.positions, batch.token_table, batch.token_table.stride(0),
        tokens, logprobs, *sizes, num_warps=8, maxnreg=MOST_REGISTERS,
    )  # fmt: skip
