"""Draws one token from each row of logits, without sorting them.

One kernel summarises the row in chunks, all at once. A second, with a program for each row, needs only those
summaries and one chunk, unless a filter makes it search the row for the lowest weight to keep.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from chairlift.kernels import fields
from chairlift.kernels.gpu.compiler import MOST_REGISTERS, jit
from chairlift.kernels.gpu.penalties import adjust
from chairlift.kernels.gpu.tiles import power_of_two
from chairlift.kernels.interface import Batch, Rows

CHUNK = 2048
SUMMARIES = tl.constexpr(4)
BITS_OF_ONE = tl.constexpr(0x3F800000)
PIVOTS = tl.constexpr(4)
LOWEST = tl.constexpr(-1e30)  # Stands in for the peak of a chunk that is all -infinity.


@jit
def _load_chunk(logits: tl.tensor, chunk: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    return tl.load(logits + token, token < VOCABULARY, -math.inf)


@jit
def _inverse_temperature(options: tl.tensor) -> tl.tensor:
    temperature = tl.load(options + fields.TEMPERATURE)
    return 1 / tl.where(temperature > 0, temperature, 1.0)


@jit
def _summarise(
    all_logits: tl.tensor, all_adjusted: tl.tensor, sampling: tl.tensor, live: tl.tensor, summaries: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    """summaries[row, :, chunk] = a peak and the mass below it: of the logits, then of those that are drawn from"""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row < tl.load(live):
        options, summary = sampling + row * fields.INPUTS, summaries + row * SUMMARIES * CHUNKS + chunk
        logits = _load_chunk(all_logits + row * VOCABULARY, chunk, VOCABULARY, CHUNK)
        peak = tl.maximum(tl.max(logits), LOWEST)
        tl.store(summary, peak)
        tl.store(summary + CHUNKS, tl.sum(tl.exp(logits - peak)))
        if tl.load(options + fields.ADJUSTED) != 0:
            logits = _load_chunk(all_adjusted + row * VOCABULARY, chunk, VOCABULARY, CHUNK)
            peak = tl.maximum(tl.max(logits), LOWEST)
        tl.store(summary + 2 * CHUNKS, peak)
        tl.store(summary + 3 * CHUNKS, tl.sum(tl.exp((logits - peak) * _inverse_temperature(options))))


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
def _draw(
    logits: tl.tensor, options: tl.tensor, peak: tl.tensor, masses: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    top_k, top_p, inverse = (
        tl.load(options + fields.TOP_K),
        tl.load(options + fields.TOP_P),
        _inverse_temperature(options),
    )
    low, kept, mass = tl.zeros((), tl.int32), tl.full((), VOCABULARY, tl.float32), tl.sum(masses)
    if (top_k > 0) & (top_k < VOCABULARY):
        low, kept, mass = _highest_floor(logits, peak, inverse, low, kept, mass, top_k, 0.0, VOCABULARY, CHUNK)
    if top_p < 1:
        low = _highest_floor(logits, peak, inverse, low, kept, mass, 1.0, top_p * mass, VOCABULARY, CHUNK)[0]
    floor = tl.maximum(low.to(tl.float32, bitcast=True), tl.load(options + fields.MIN_P))
    if floor > 0:
        for each in tl.range(tl.cdiv(VOCABULARY, CHUNK), num_stages=3):
            part = tl.exp((_load_chunk(logits, each, VOCABULARY, CHUNK) - peak) * inverse)
            masses = tl.where(tl.arange(0, CHUNKS) == each, tl.sum(tl.where(part >= floor, part, 0.0)), masses)
    chunk, left = _pick(masses, tl.load(options + fields.DRAW) * tl.sum(masses), CHUNKS)
    weights = tl.exp((_load_chunk(logits, chunk, VOCABULARY, CHUNK) - peak) * inverse)
    return chunk * CHUNK + _pick(tl.where(weights >= floor, weights, 0.0), left, CHUNK)[0]


@jit
def _list_likeliest(
    logits: tl.tensor, peaks: tl.tensor, count: tl.tensor, log_total: tl.tensor, pairs: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    """`peaks` holds each chunk's best that is not yet listed, so each entry costs the reading of one chunk."""
    last, last_token = tl.full((), math.inf, tl.float32), tl.zeros((), tl.int32)
    for place in range(count):
        chunk = tl.argmax(peaks, 0)
        values, tokens = _load_chunk(logits, chunk, VOCABULARY, CHUNK), chunk * CHUNK + tl.arange(0, CHUNK)
        values = tl.where((values < last) | ((values == last) & (tokens > last_token)), values, -math.inf)
        last, offset = tl.max(values, 0, return_indices=True)
        last_token = chunk * CHUNK + offset
        peaks = tl.where(
            tl.arange(0, CHUNKS) == chunk, tl.max(tl.where(tokens == last_token, -math.inf, values)), peaks
        )
        tl.store(pairs + 2 * place, last_token)
        tl.store(pairs + 2 * place + 1, last - log_total)


@jit
def _sample(
    all_logits: tl.tensor, all_adjusted: tl.tensor, sampling: tl.tensor, live: tl.tensor, summaries: tl.tensor,
    sample_at: tl.tensor, rows: tl.tensor, positions: tl.tensor, token_table: tl.tensor, table_stride: tl.tensor,
    outputs: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        logits, options, out = (
            all_logits + row * VOCABULARY,
            sampling + row * fields.INPUTS,
            outputs + row * fields.OUTPUTS,
        )
        source = tl.where(tl.load(options + fields.ADJUSTED) != 0, all_adjusted + row * VOCABULARY, logits)
        chunks, at = tl.arange(0, CHUNKS), tl.load(sample_at + row)
        following = token_table + tl.load(rows + at).to(tl.int64) * table_stride + tl.load(positions + at) + 1
        summary, present = summaries + row * SUMMARIES * CHUNKS + chunks, chunks < tl.cdiv(VOCABULARY, CHUNK)
        plain_peaks, peaks = tl.load(summary, present, LOWEST), tl.load(summary + 2 * CHUNKS, present, LOWEST)
        plain_peak = tl.max(plain_peaks)
        total = tl.sum(tl.load(summary + CHUNKS, present, 0.0) * tl.exp(plain_peaks - plain_peak))
        peak, chunk = tl.max(peaks, 0, return_indices=True)
        masses = tl.load(summary + 3 * CHUNKS, present, 0.0) * tl.exp((peaks - peak) * _inverse_temperature(options))
        valid = (total > 0) & (tl.sum(masses) > 0)  # They are NaN if any logit is NaN or +infinity.

        if tl.load(options + fields.GIVEN) != 0:
            token = tl.load(following)
        else:
            if valid & (tl.load(options + fields.TEMPERATURE) > 0):
                token = _draw(source, options, peak, masses, VOCABULARY, CHUNK, CHUNKS)
            else:
                token = tl.where(valid, chunk * CHUNK + tl.argmax(_load_chunk(source, chunk, VOCABULARY, CHUNK), 0), 0)
            tl.store(following, token)
        log_total, listed = plain_peak + tl.log(total), tl.where(valid, tl.load(options + fields.TOP_LOGPROBS), 0)
        tl.store(out + fields.TOKEN, token)
        tl.store(out + fields.LOGPROB, tl.where(valid, tl.load(logits + token) - log_total, math.nan))
        _list_likeliest(
            logits, plain_peaks, listed.to(tl.int32), log_total, out + fields.TOP, VOCABULARY, CHUNK, CHUNKS
        )


def sample(logits: Rows, batch: Batch, out: Tensor) -> None:
    rows, vocabulary = logits.data.shape
    chunks = triton.cdiv(vocabulary, CHUNK)
    summaries = logits.data.new_empty((rows, SUMMARIES.value, power_of_two(chunks)))
    inputs = logits.data, adjust(logits, batch), batch.sampling, logits.live, summaries
    sizes = vocabulary, CHUNK, summaries.shape[2]
    _summarise[rows, chunks](*inputs, *sizes)
    _sample[(rows,)](
        *inputs, batch.sample_at, batch.rows, batch.positions, batch.token_table, batch.token_table.stride(0), out,
        *sizes, num_warps=8, maxnreg=MOST_REGISTERS,
    )  # fmt: skip
