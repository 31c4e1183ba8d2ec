"""Draws one token from each row of logits, without sorting them.

A token's weight is its unnormalised probability, which is 1 for the likeliest. Top-k, top-p and min-p each come down
to a threshold: the lowest weight that is kept. `width` is the vocabulary's size, rounded up to whole vectors.
"""

import math

from torch import Tensor

from chairlift.kernels import fields, noise
from chairlift.kernels.cpu.codegen.compiler import subroutine
from chairlift.kernels.cpu.codegen.intrinsics import LANES, float_of_bits
from chairlift.kernels.cpu.codegen.signature import Floats, Ints, Stride
from chairlift.kernels.cpu.codegen.vectors import (
    exp,
    lane_max,
    lane_sum,
    load,
    mask_by_bits,
    maximum,
    splat,
    store,
    where_at_least,
)
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import Recorder
from chairlift.kernels.interface import Batch, Rows

BITS_OF_ONE = 0x3F800000  # The bits of the float32 1.0.
LOW_32_BITS = 0xFFFFFFFF
# A chunk is a range of token ids. Weights are summed in float32 within a chunk, and in float64 across chunks.
CHUNK_TOKENS = noise.CHUNK_TOKENS
MASK_BITS = 32  # Tokens in each int32 of a mask.
ALL_ALLOWED = -1


@subroutine
def adjust_logits(
    logits: Floats, width: int, options: Floats, history: Ints, length: int, biases: Ints, mask: Ints, out: Floats
) -> None:
    """Apply the mask of allowed tokens, the penalties and the logit biases. `history` has the `length` tokens so far.

    The repetition and presence penalties apply once for each distinct token. They are computed from `logits` and
    written to `out`, so a token that comes again gets the same value again, and no counts are needed.
    """
    for k in range(0, width, LANES):
        allowed = mask[k // MASK_BITS] >> (k % MASK_BITS) if options[fields.MASKED] else ALL_ALLOWED
        store(out + k, mask_by_bits(load(logits + k), allowed))
    repetition = options[fields.REPETITION]
    prompt_length = int(options[fields.PROMPT_LENGTH])
    first_penalised = prompt_length if repetition == 1 else 0  # Only the repetition penalty looks at the prompt.
    for position in range(first_penalised, length):
        token = history[position]
        if out[token] > -math.inf:
            logit = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
            out[token] = logit - options[fields.PRESENCE] if position >= prompt_length else logit
    for position in range(prompt_length, length):
        out[history[position]] -= options[fields.FREQUENCY]
    for entry in range(int(options[fields.BIASES])):
        out[biases[2 * entry]] += float_of_bits(biases[2 * entry + 1])


@subroutine
def logits_to_weights(logits: Floats, width: int, peak: float, temperature: float, weights: Floats) -> None:
    inverse_temperature = 1 / temperature
    for k in range(0, width, LANES):
        store(weights + k, exp((load(logits + k) - peak) * inverse_temperature))


@subroutine
def count_and_mass(weights: Floats, begin: int, end: int, threshold: float) -> tuple[float, float]:
    """The number and the sum of the weights that reach the threshold."""
    counts = splat(0)
    mass = 0.0
    for chunk in range(begin, end, CHUNK_TOKENS):
        masses = splat(0)
        for k in range(chunk, min(chunk + CHUNK_TOKENS, end), LANES):
            vector = load(weights + k)
            counts += where_at_least(vector, threshold, 1)
            masses += where_at_least(vector, threshold, vector)
        mass += lane_sum(masses)
    return lane_sum(counts), mass


@subroutine
def find_threshold(weights: Floats, width: int, count: float, mass: float) -> float:
    """A threshold that keeps as few weights as possible, but at least `count`, with a sum of at least `mass`.

    Positive floats are ordered as their bits are, so this bisects the bits, until the bounds are one token apart.
    """
    low_bits = 0
    high_bits = BITS_OF_ONE + 1
    kept_by_low = float(width)
    kept_by_high = 0.0
    while high_bits - low_bits > 1 and kept_by_low - kept_by_high > 1:
        middle = (low_bits + high_bits) // 2
        kept, kept_mass = count_and_mass(weights, 0, width, float_of_bits(middle))
        if kept >= count and kept_mass >= mass:
            low_bits = middle
            kept_by_low = kept
        else:
            high_bits = middle
            kept_by_high = kept
    threshold: float = float_of_bits(low_bits)
    return threshold


@subroutine
def mix_hash(state: int, number: int) -> int:
    bits = (state + number * noise.STEP) & LOW_32_BITS
    bits = ((bits ^ (bits >> 16)) * noise.FIRST_MULTIPLIER) & LOW_32_BITS
    bits = ((bits ^ (bits >> 13)) * noise.SECOND_MULTIPLIER) & LOW_32_BITS
    return bits ^ (bits >> 16)


@subroutine
def exponential_noise(seed: int, candidate: int) -> float:
    bits = mix_hash(seed, candidate) >> (32 - noise.UNIFORM_BITS)
    return -math.log((bits + 0.5) / (1 << noise.UNIFORM_BITS))


@subroutine
def exponential_race(weights: Floats, width: int, threshold: float, seed: int) -> int:
    """Draw a chunk, and then a token in it: the lowest exponential noise / weight wins (see `kernels/noise.py`)."""
    winning_chunk = 0
    earliest = math.inf
    for chunk in range(0, width, CHUNK_TOKENS):
        _, mass = count_and_mass(weights, chunk, min(chunk + CHUNK_TOKENS, width), threshold)
        if mass > 0:
            arrival = exponential_noise(seed, -1 - chunk // CHUNK_TOKENS) / mass
            if arrival < earliest:
                earliest = arrival
                winning_chunk = chunk
    winner = 0
    earliest = math.inf
    for token in range(winning_chunk, min(winning_chunk + CHUNK_TOKENS, width)):
        if weights[token] >= threshold and weights[token] > 0:
            arrival = exponential_noise(seed, token) / weights[token]
            if arrival < earliest:
                earliest = arrival
                winner = token
    return winner


@subroutine
def argmax(logits: Floats, width: int) -> tuple[int, bool]:
    """The first token with the largest logit, and whether the logits are valid: no NaN, and a finite maximum."""
    peak = -math.inf
    peak_chunk = 0
    positive_sums = splat(0)  # Not finite if any logit is NaN or +infinity.
    for chunk in range(0, width, CHUNK_TOKENS):
        peaks = splat(-math.inf)
        for k in range(chunk, min(chunk + CHUNK_TOKENS, width), LANES):
            peaks = maximum(load(logits + k), peaks)
            positive_sums += maximum(0, load(logits + k))
        if lane_max(peaks) > peak:
            peak = lane_max(peaks)
            peak_chunk = chunk
    for token in range(peak_chunk, min(peak_chunk + CHUNK_TOKENS, width)):
        if logits[token] == peak:
            return token, math.isfinite(peak) and math.isfinite(lane_sum(positive_sums))
    return 0, False


@subroutine
def draw_token(logits: Floats, width: int, peak: float, options: Floats, position: int, weights: Floats) -> int:
    top_k = options[fields.TOP_K]
    top_p = options[fields.TOP_P]
    logits_to_weights(logits, width, peak, options[fields.TEMPERATURE], weights)
    threshold = find_threshold(weights, width, count=top_k, mass=0.0) if 0 < top_k < width else 0.0
    if top_p < 1:
        _, mass = count_and_mass(weights, 0, width, threshold)
        threshold = max(threshold, find_threshold(weights, width, count=1.0, mass=top_p * mass))
    seed = mix_hash(mix_hash(int(options[fields.KEY_LOW]), position), int(options[fields.KEY_HIGH]))
    return exponential_race(weights, width, max(threshold, options[fields.MIN_P]), seed)


@subroutine
def list_top_logprobs(logits: Floats, width: int, count: int, log_total: float, pairs: Floats) -> None:
    """Write the `count` likeliest tokens to `pairs`, each with its log-probability. This is an insertion sort."""
    for place in range(count):
        pairs[2 * place] = 0
        pairs[2 * place + 1] = -math.inf
    for k in range(0, width, LANES):
        if lane_max(load(logits + k)) > pairs[2 * count - 1]:
            for token in range(k, k + LANES):
                place = count
                while place and logits[token] > pairs[2 * place - 1]:
                    place -= 1
                    if place + 1 < count:  # Move the entry that was here one place down.
                        pairs[2 * place + 2] = pairs[2 * place]
                        pairs[2 * place + 3] = pairs[2 * place + 1]
                    pairs[2 * place] = token
                    pairs[2 * place + 1] = logits[token]
    for place in range(count):
        pairs[2 * place + 1] -= log_total


def sample(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    all_logits: Floats,
    all_logits_stride: Stride,
    vocabulary: int,
    sampling: Floats,  # For each row of logits, the options that `kernels/fields.py` lists.
    masks: Ints,
    masks_stride: Stride,
    sample_at: Ints,  # For each row of logits, its token's index in the batch.
    rows: Ints,  # For each token, its sequence's row in `token_table` and `bias_table`.
    positions: Ints,
    token_table: Ints,
    token_table_stride: Stride,
    bias_table: Ints,
    bias_table_stride: Stride,
    outputs: Floats,
) -> None:
    """Sample one row of logits. `scratch` has room for two rows: the weights, and then the adjusted logits."""
    logits = all_logits + begin * all_logits_stride
    options = sampling + begin * fields.INPUTS
    out = outputs + begin * fields.OUTPUTS
    row = rows[sample_at[begin]]
    length = positions[sample_at[begin]] + 1
    history = token_table + row * token_table_stride
    width = (vocabulary + LANES - 1) // LANES * LANES
    for k in range(vocabulary, width):
        logits[k] = -math.inf

    token, is_valid = argmax(logits, width)
    peak = logits[token]
    if options[fields.GIVEN]:  # Score the prompt's next token instead of drawing a token.
        token = history[length]
        rank, _ = count_and_mass(logits, 0, width, logits[token])
        out[fields.RANK] = rank
    else:
        adjusted = logits
        if is_valid and options[fields.ADJUSTED]:
            adjusted = scratch + all_logits_stride
            biases = bias_table + row * bias_table_stride
            adjust_logits(logits, width, options, history, length, biases, masks + begin * masks_stride, adjusted)
            token, is_valid = argmax(adjusted, width)
        if is_valid and options[fields.TEMPERATURE] > 0:
            token = draw_token(adjusted, width, adjusted[token], options, position=length - 1, weights=scratch)
        history[length] = token

    out[fields.TOKEN] = token
    out[fields.LOGPROB] = 0.0 if is_valid else math.nan
    if is_valid and options[fields.WANTS_LOGPROB]:
        logits_to_weights(logits, width, peak, temperature=1.0, weights=scratch)
        _, total = count_and_mass(scratch, 0, width, 0.0)
        log_total = peak + math.log(total)
        out[fields.LOGPROB] = logits[token] - log_total
        if options[fields.TOP_LOGPROBS]:
            list_top_logprobs(logits, width, int(options[fields.TOP_LOGPROBS]), log_total, out + fields.TOP)


def record_sample(recorder: Recorder, logits: Rows, batch: Batch, out: Tensor) -> None:
    recorder.add(
        sample,
        Grid(logits.live, task_size=1, scratch_floats=2 * logits.data.stride(0)),
        all_logits=logits.data,
        vocabulary=logits.data.shape[1],
        sampling=batch.sampling,
        masks=batch.masks,
        sample_at=batch.sample_at,
        rows=batch.rows,
        positions=batch.positions,
        token_table=batch.token_table,
        bias_table=batch.bias_table,
        outputs=out,
    )
