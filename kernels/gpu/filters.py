"""Top-k, top-p and min-p, without sorting. Each comes down to a floor: the lowest weight that is kept.

A token's "weight" is its probability divided by the likeliest token's, and a "mass" is a sum of weights.
The search for the floor reads only the chunks of logits whose "peak" (highest weight) reaches the floor. Usually
few chunks do.
"""

import math
from typing import NamedTuple

import triton.language as tl

from chairlift.kernels import fields, noise
from chairlift.kernels.gpu.compiler import jit

CHUNK = tl.constexpr(noise.CHUNK_TOKENS)  # Logits that are summarised together.
CHUNKS_AT_ONCE = tl.constexpr(8)
BITS_OF_ONE = tl.constexpr(0x3F800000)  # The float32 bits of 1.0, which is the highest weight.
PIVOTS = tl.constexpr(4)  # How many candidate floors one pass over the chunks measures.
BOUND_STEPS = tl.constexpr(12)  # Bisection steps in `_bound_by_peaks`, which bring its bound within a few percent.


class Distribution(NamedTuple):
    logits: tl.tensor  # A pointer to the row: the logits from which one token is sampled.
    peak: tl.tensor  # The row's highest logit.
    inverse_temperature: tl.tensor


class Chunks(NamedTuple):
    """Summaries of one row of logits, which is cut into chunks of CHUNK logits."""

    peaks: tl.tensor  # [chunks]: each chunk's highest weight
    listed: tl.tensor  # A pointer to scratch space for a list of chunk indices.
    masses: tl.tensor  # A pointer to the chunks' masses, which the filters overwrite.


@jit
def load_chunk(logits: tl.tensor, chunk: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    return tl.load(logits + token, token < VOCABULARY, -math.inf)


@jit
def weights_of(logits: tl.tensor, distribution: Distribution) -> tl.tensor:
    return tl.exp((logits - distribution.peak) * distribution.inverse_temperature)


@jit
def _as_weight(bits: tl.tensor) -> tl.tensor:
    """Reads bits as a float. Positive floats sort like their bits, so the search for a floor can bisect integers."""
    return bits.to(tl.float32, bitcast=True)


@jit
def _list_chunks(chunks: Chunks, floor: tl.tensor) -> tl.tensor:
    """Lists the chunks that have a weight at or above `floor`, and returns how many there are."""
    reaches_floor = (chunks.peaks >= floor) & (chunks.peaks > 0)
    tl.debug_barrier()  # Every thread must finish with the old list before the store, and see the new one after it.
    tl.store(
        chunks.listed + tl.cumsum(reaches_floor.to(tl.int32), 0) - 1,
        tl.arange(0, reaches_floor.shape[0]),
        reaches_floor,
    )
    tl.debug_barrier()
    return tl.sum(reaches_floor.to(tl.int32))


@jit
def _load_listed(
    distribution: Distribution, chunks: Chunks, start: tl.tensor, listed_count: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """Returns the indices and weights of the listed chunks from `start` on. Past the list's end, weights are zero."""
    index = start + tl.arange(0, CHUNKS_AT_ONCE)
    chunk = tl.load(chunks.listed + index, index < listed_count, chunks.peaks.shape[0])
    return chunk, weights_of(load_chunk(distribution.logits, chunk[:, None], VOCABULARY), distribution)


@jit
def _bound_by_peaks(peaks: tl.tensor, count: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """Returns the bits of a lower bound for the floor, without reading any logits.

    At least `count` peaks lie at or above the bound, and sum to at least `mass`. If no bound does this, it is zero.
    """
    low = tl.zeros((), tl.int32)
    high = tl.full((), BITS_OF_ONE + 1, tl.int32)
    for _ in range(BOUND_STEPS):
        middle = (low + high) // 2
        kept = peaks >= _as_weight(middle)
        is_enough = (tl.sum(tl.where(kept, 1.0, 0.0)) >= count) & (tl.sum(tl.where(kept, peaks, 0.0)) >= mass)
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle)
    return low


@jit
def _measure_floors(
    distribution: Distribution, chunks: Chunks, floors: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """The number of tokens and the mass that each of these floors keeps, in one pass."""
    counts = tl.zeros((PIVOTS, CHUNKS_AT_ONCE, CHUNK), tl.float32)
    masses = tl.zeros_like(counts)
    listed_count = _list_chunks(chunks, tl.min(floors))
    for start in tl.range(0, listed_count, CHUNKS_AT_ONCE, num_stages=3):
        _, weights = _load_listed(distribution, chunks, start, listed_count, VOCABULARY)
        kept = weights[None, :, :] >= floors[:, None, None]
        counts += tl.where(kept, 1.0, 0.0)
        masses += tl.where(kept, weights[None, :, :], 0.0)
    return tl.sum(tl.sum(counts, 2), 1), tl.sum(tl.sum(masses, 2), 1)


@jit
def _raise_floor(
    floor: tl.tensor,
    distribution: Distribution,
    chunks: Chunks,
    count: tl.tensor,
    mass: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """Returns the highest floor that keeps at least `count` tokens and `mass`. Also returns that floor's mass.

    The search narrows the range from `low`, a floor that keeps enough, to `high`, a floor that does not.
    The first pass measures `low` itself.
    """
    low = tl.maximum(floor.to(tl.int32, bitcast=True), _bound_by_peaks(chunks.peaks, count, mass))
    low_count = tl.full((), math.inf, tl.float32)
    low_mass = tl.full((), math.inf, tl.float32)
    high = tl.full((), BITS_OF_ONE + 1, tl.int32)
    high_count = 0.0
    first_pivot = 0  # Pivots are the candidate floors. Pivot 0 is `low`, so later passes start at pivot 1.
    while (high - low > first_pivot) & (low_count - high_count > 1):
        pivot_numbers = first_pivot + tl.arange(0, PIVOTS)
        pivots = tl.minimum(low + tl.cdiv(high - low, first_pivot + PIVOTS) * pivot_numbers, high - 1)
        kept_count, kept_mass = _measure_floors(distribution, chunks, _as_weight(pivots), VOCABULARY)
        is_enough = (pivots == low) | ((kept_count >= count) & (kept_mass >= mass))
        low = tl.max(tl.where(is_enough, pivots, low))
        low_count = tl.min(tl.where(is_enough, kept_count, low_count))
        low_mass = tl.min(tl.where(is_enough, kept_mass, low_mass))
        high = tl.min(tl.where(is_enough, high, pivots))
        high_count = tl.max(tl.where(is_enough, high_count, kept_count))
        first_pivot = 1
    return _as_weight(low), low_mass


@jit
def _kept_masses(distribution: Distribution, chunks: Chunks, floor: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    padded_chunks: tl.constexpr = chunks.peaks.shape[0]
    listed_count = _list_chunks(chunks, floor)
    for start in tl.range(0, listed_count, CHUNKS_AT_ONCE, num_stages=3):
        chunk, weights = _load_listed(distribution, chunks, start, listed_count, VOCABULARY)
        tl.store(chunks.masses + chunk, tl.sum(tl.where(weights >= floor, weights, 0.0), 1), chunk < padded_chunks)
    tl.debug_barrier()
    return tl.load(chunks.masses + tl.arange(0, padded_chunks), chunks.peaks >= floor, 0.0)


@jit
def apply_filters(
    distribution: Distribution, chunks: Chunks, masses: tl.tensor, options: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """Returns the floor, and each chunk's mass at or above it. `options` is the request's row of sampling settings."""
    top_k = tl.load(options + fields.TOP_K)
    top_p = tl.load(options + fields.TOP_P)
    floor = tl.zeros((), tl.float32)
    mass = tl.sum(masses)
    if (top_k > 0) & (top_k < VOCABULARY):
        floor, mass = _raise_floor(floor, distribution, chunks, count=top_k, mass=0.0, VOCABULARY=VOCABULARY)
    if top_p < 1:
        floor, mass = _raise_floor(floor, distribution, chunks, count=1.0, mass=top_p * mass, VOCABULARY=VOCABULARY)
    floor = tl.maximum(floor, tl.load(options + fields.MIN_P))
    if floor > 0:
        masses = _kept_masses(distribution, chunks, floor, VOCABULARY)
    return floor, masses
