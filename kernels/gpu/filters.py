"""Top-k, top-p and min-p, without sorting. Each comes down to a floor: the lowest weight that is kept.

A token's "weight" is its probability divided by the likeliest token's, and a "mass" is a sum of weights.
"""

import math
from typing import NamedTuple

import triton.language as tl

from chairlift.kernels import fields
from chairlift.kernels.gpu.compiler import jit

CHUNK = tl.constexpr(2048)  # Logits that are summarised together.
BITS_OF_ONE = tl.constexpr(0x3F800000)
PIVOTS = tl.constexpr(4)  # Floors that one pass tries.


class Distribution(NamedTuple):
    logits: tl.tensor  # A pointer to the row.
    peak: tl.tensor
    inverse_temperature: tl.tensor


class Floor(NamedTuple):
    bits: tl.tensor  # Of the float32. Positive floats are in the order of their bits, so a search can step by bits.
    kept: tl.tensor  # How many tokens it keeps.
    mass: tl.tensor


@jit
def load_chunk(logits: tl.tensor, chunk: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    return tl.load(logits + token, token < VOCABULARY, -math.inf)


@jit
def weights_of(logits: tl.tensor, distribution: Distribution) -> tl.tensor:
    return tl.exp((logits - distribution.peak) * distribution.inverse_temperature)


@jit
def _raise_floor(
    floor: Floor, distribution: Distribution, count: tl.tensor, mass: tl.tensor, VOCABULARY: tl.constexpr
) -> Floor:
    """The highest floor that keeps at least this count and this mass. `low` always does, and `high` never."""
    low, low_count, low_mass = floor
    high = tl.full((), BITS_OF_ONE + 1, tl.int32)
    high_count = 0.0
    while (high - low > 1) & (low_count - high_count > 1):
        pivots = tl.minimum(low + tl.cdiv(high - low, PIVOTS + 1) * (1 + tl.arange(0, PIVOTS)), high - 1)
        floors = pivots.to(tl.float32, bitcast=True)[:, None]
        counts = tl.zeros((PIVOTS, CHUNK), tl.float32)
        masses = tl.zeros((PIVOTS, CHUNK), tl.float32)
        for chunk in tl.range(tl.cdiv(VOCABULARY, CHUNK), num_stages=3):
            weights = weights_of(load_chunk(distribution.logits, chunk, VOCABULARY), distribution)[None, :]
            counts += tl.where(weights >= floors, 1.0, 0.0)
            masses += tl.where(weights >= floors, weights, 0.0)
        kept_count = tl.sum(counts, 1)
        kept_mass = tl.sum(masses, 1)
        enough = (kept_count >= count) & (kept_mass >= mass)
        low = tl.max(tl.where(enough, pivots, low))
        low_count = tl.min(tl.where(enough, kept_count, low_count))
        low_mass = tl.min(tl.where(enough, kept_mass, low_mass))
        high = tl.min(tl.where(enough, high, pivots))
        high_count = tl.max(tl.where(enough, high_count, kept_count))
    return Floor(bits=low, kept=low_count, mass=low_mass)


@jit
def apply_filters(
    distribution: Distribution, masses: tl.tensor, options: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """Returns the floor, and what is left of each chunk's mass."""
    top_k = tl.load(options + fields.TOP_K)
    top_p = tl.load(options + fields.TOP_P)
    floor = Floor(bits=tl.zeros((), tl.int32), kept=tl.full((), VOCABULARY, tl.float32), mass=tl.sum(masses))
    if (top_k > 0) & (top_k < VOCABULARY):
        floor = _raise_floor(floor, distribution, count=top_k, mass=0.0, VOCABULARY=VOCABULARY)
    if top_p < 1:
        floor = _raise_floor(floor, distribution, count=1.0, mass=top_p * floor.mass, VOCABULARY=VOCABULARY)
    lowest = tl.maximum(floor.bits.to(tl.float32, bitcast=True), tl.load(options + fields.MIN_P))
    if lowest > 0:
        for chunk in tl.range(tl.cdiv(VOCABULARY, CHUNK), num_stages=3):
            weights = weights_of(load_chunk(distribution.logits, chunk, VOCABULARY), distribution)
            kept = tl.sum(tl.where(weights >= lowest, weights, 0.0))
            masses = tl.where(tl.arange(0, masses.shape[0]) == chunk, kept, masses)
    return lowest, masses
