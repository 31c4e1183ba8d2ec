"""Draws one token from each row of logits, without sorting them."""

import math

from chairlift.kernels import fields
from chairlift.kernels.cpu.codegen.compiler import Floats, Ints, subroutine
from chairlift.kernels.cpu.codegen.vectors import (
    LANES,
    exp,
    float_of_bits,
    lane_max,
    lane_sum,
    load,
    mask_by_bits,
    maximum,
    splat,
    store,
    where_at_least,
)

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


@subroutine
def adjust(
    logits: Floats, width: int, options: Floats, history: Ints, length: int, biases: Ints, mask: Ints, out: Floats
) -> None:
    """A penalty that applies once for each distinct token is a write that can be repeated, so no counts are kept."""
    for k in range(0, width, LANES):
        allowed = mask[k // 32] >> k % 32 if options[fields.MASKED] else -1
        store(out + k, mask_by_bits(load(logits + k), allowed))
    repetition, prompt_length = options[fields.REPETITION], int(options[fields.PROMPT_LENGTH])
    for position in range(prompt_length if repetition == 1 else 0, length):
        token = history[position]
        if out[token] > -math.inf:
            logit = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
            out[token] = logit - options[fields.PRESENCE] if position >= prompt_length else logit
    for position in range(prompt_length, length):
        out[history[position]] -= options[fields.FREQUENCY]
    for entry in range(int(options[fields.BIASES])):
        out[biases[2 * entry]] += float_of_bits(biases[2 * entry + 1])


@subroutine
def draw_token(logits: Floats, width: int, peak: float, options: Floats, weights: Floats) -> int:
    top_k, top_p = options[fields.TOP_K], options[fields.TOP_P]
    weigh(logits, width, peak, options[fields.TEMPERATURE], weights)
    floor = highest_floor(weights, width, top_k, 0.0) if 0 < top_k < width else 0.0
    if top_p < 1:
        floor = max(floor, highest_floor(weights, width, 1.0, top_p * measure(weights, 0, width, floor)[1]))
    return pick(weights, width, max(floor, options[fields.MIN_P]), options[fields.DRAW])


@subroutine
def list_likeliest(logits: Floats, width: int, count: int, log_total: float, pairs: Floats) -> None:
    """An insertion sort that few vectors get into."""
    for place in range(count):
        pairs[2 * place], pairs[2 * place + 1] = 0, -math.inf
    for k in range(0, width, LANES):
        if lane_max(load(logits + k)) > pairs[2 * count - 1]:
            for token in range(k, k + LANES):
                place = count
                while place and logits[token] > pairs[2 * place - 1]:
                    place -= 1
                    if place + 1 < count:
                        pairs[2 * place + 2], pairs[2 * place + 3] = pairs[2 * place], pairs[2 * place + 1]
                    pairs[2 * place], pairs[2 * place + 1] = token, logits[token]
    for place in range(count):
        pairs[2 * place + 1] -= log_total


def sample(
    begin: int, end: int, part: int, scratch: Floats,
    all_logits: Floats, stride: int, vocabulary: int, sampling: Floats, masks: Ints, mask_stride: int, sample_at: Ints,
    rows: Ints, positions: Ints, token_table: Ints, bias_table: Ints, table_stride: int, outputs: Floats,
) -> None:  # fmt: skip
    logits, options, out = (
        all_logits + begin * stride,
        sampling + begin * fields.INPUTS,
        outputs + begin * fields.OUTPUTS,
    )
    row, length = rows[sample_at[begin]] * table_stride, positions[sample_at[begin]] + 1
    history, width = token_table + row, (vocabulary + LANES - 1) // LANES * LANES
    for k in range(vocabulary, width):
        logits[k] = -math.inf

    token, valid = find_peak(logits, width)
    peak, source = logits[token], logits
    if options[fields.GIVEN]:
        token = history[length]
    else:
        if valid and options[fields.ADJUSTED]:
            source = scratch + stride
            adjust(logits, width, options, history, length, bias_table + row, masks + begin * mask_stride, source)
            token, valid = find_peak(source, width)
        if valid and options[fields.TEMPERATURE] > 0:
            token = draw_token(source, width, source[token], options, scratch)
        history[length] = token

    out[fields.TOKEN], out[fields.LOGPROB] = token, 0.0 if valid else math.nan
    if valid and options[fields.WANTS_LOGPROB]:
        weigh(logits, width, peak, 1.0, scratch)
        log_total = peak + math.log(measure(scratch, 0, width, 0.0)[1])
        out[fields.LOGPROB] = logits[token] - log_total
        if options[fields.TOP_LOGPROBS]:
            list_likeliest(logits, width, int(options[fields.TOP_LOGPROBS]), log_total, out + fields.TOP)
