"""What changes the logits before a token is drawn: the mask of allowed tokens, the penalties, and the logit biases."""

import math

from chairlift.kernels import fields
from chairlift.kernels.cpu.codegen.compiler import subroutine
from chairlift.kernels.cpu.codegen.intrinsics import LANES, float_of_bits
from chairlift.kernels.cpu.codegen.signature import Floats, Ints
from chairlift.kernels.cpu.codegen.vectors import load, mask_by_bits, store

MASK_BITS = 32  # Tokens in each int32 of a mask.
EVERY_BIT = -1


@subroutine
def adjust_logits(
    logits: Floats, width: int, options: Floats, history: Ints, length: int, biases: Ints, mask: Ints, out: Floats
) -> None:
    """`history` is the sequence's `length` tokens so far.

    The repetition and presence penalties apply once for each distinct token. They are computed from `logits` and
    written to `out`, so a token that comes again gets the same value again, and no counts are needed.
    """
    for k in range(0, width, LANES):
        allowed = mask[k // MASK_BITS] >> (k % MASK_BITS) if options[fields.MASKED] else EVERY_BIT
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
