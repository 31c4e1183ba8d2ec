"""Draws one token from each row of logits, without sorting them."""

import math

from chairlift.kernels.cpu.compiler import Floats, Ints, subroutine
from chairlift.kernels.cpu.vectors import (
    LANES,
    exp,
    float_of_bits,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    where_at_least,
)
from chairlift.kernels.interface import SAMPLING_FIELDS

FIELDS = len(SAMPLING_FIELDS)
BITS_OF_ONE = 0x3F800000
RUN = 16 * LANES  # Weights are summed in float32 within a run, and in float64 across runs.


@subroutine
def weigh(logits: Floats, width: int, peak: float, temperature: float, weights: Floats) -> None:
    inverse = 1 / temperature
    for k in range(0, width, LANES):
        store(weights + k, exp((load(logits + k) - peak) * inverse))


@subroutine
def measure(weights: Floats, begin: int, end: int, floor: float) -> tuple[float, float]:
    """The count and the sum of the weights that reach the floor."""
    counts, mass = splat(0), 0.0
    for run in range(begin, end, RUN):
        masses = splat(0)
        for k in range(run, min(run + RUN, end), LANES):
            vector = load(weights + k)
            counts += where_at_least(vector, floor, 1)
            masses += where_at_least(vector, floor, vector)
        mass += lane_sum(masses)
    return lane_sum(counts), mass


@subroutine
def highest_floor(weights: Floats, width: int, count: float, mass: float) -> float:
    """A floor that keeps the fewest weights that reach both the count and the mass.

    Positive floats are ordered as their bits are, so this bisects the bits, until one weight is left in between.
    """
    low, high, kept_by_low, kept_by_high = 0, BITS_OF_ONE + 1, float(width), 0.0
    while high - low > 1 and kept_by_low - kept_by_high > 1:
        middle = (low + high) // 2
        kept, kept_mass = measure(weights, 0, width, float_of_bits(middle))
        if kept >= count and kept_mass >= mass:
            low, kept_by_low = middle, kept
        else:
            high, kept_by_high = middle, kept
    floor: float = float_of_bits(low)
    return floor


@subroutine
def pick(weights: Floats, width: int, floor: float, draw: float) -> int:
    """The token at which the kept weights, summed in id order, pass the draw's share of their total."""
    left = draw * measure(weights, 0, width, floor)[1]
    chosen_run, left_at_run = 0, 0.0
    for run in range(0, width, RUN):
        mass = measure(weights, run, min(run + RUN, width), floor)[1]
        if mass > 0:
            chosen_run, left_at_run = run, left
            left -= mass
            if left < 0:
                break
    token = 0
    for k in range(chosen_run, min(chosen_run + RUN, width)):
        if weights[k] >= floor and weights[k] > 0:
            token = k
            left_at_run -= weights[k]
            if left_at_run < 0:
                break
    return token


@subroutine
def find_peak(logits: Floats, width: int) -> tuple[int, bool]:
    """The first of the largest logits, and whether the row is a distribution at all."""
    peak, peak_run, poison = -math.inf, 0, splat(0)
    for run in range(0, width, RUN):
        peaks = splat(-math.inf)
        for k in range(run, min(run + RUN, width), LANES):
            peaks = maximum(load(logits + k), peaks)
            poison += maximum(0, load(logits + k))
        if lane_max(peaks) > peak:
            peak, peak_run = lane_max(peaks), run
    for token in range(peak_run, min(peak_run + RUN, width)):
        if logits[token] == peak:
            return token, math.isfinite(peak) and math.isfinite(lane_sum(poison))
    return 0, False


def sample(
    begin: int, end: int, part: int, weights: Floats,
    all_logits: Floats, stride: int, vocabulary: int, sampling: Floats, sample_at: Ints,
    rows: Ints, positions: Ints, token_table: Ints, table_stride: int, tokens: Ints, logprobs: Floats,
) -> None:  # fmt: skip
    logits, fields = all_logits + begin * stride, sampling + begin * FIELDS
    temperature, top_k, top_p, min_p = fields[0], fields[1], fields[2], fields[3]
    draw, wants_logprob = fields[4], fields[5]
    width = (vocabulary + LANES - 1) // LANES * LANES
    for k in range(vocabulary, width):
        logits[k] = -math.inf

    token, valid = find_peak(logits, width)
    peak = logits[token]
    if valid and temperature > 0:
        weigh(logits, width, peak, temperature, weights)
        floor = highest_floor(weights, width, top_k, 0.0) if 0 < top_k < vocabulary else 0.0
        if top_p < 1:
            floor = max(floor, highest_floor(weights, width, 1.0, top_p * measure(weights, 0, width, floor)[1]))
        token = pick(weights, width, max(floor, min_p), draw)

    logprobs[begin] = 0.0 if valid else math.nan
    if valid and wants_logprob:
        weigh(logits, width, peak, 1.0, weights)
        logprobs[begin] = logits[token] - peak - math.log(measure(weights, 0, width, 0.0)[1])
    at = sample_at[begin]
    tokens[begin] = token_table[rows[at] * table_stride + positions[at] + 1] = token
