"""Turns 32-bit words of weight codes, as `packing.py` lays them out, into floats.

A code is a stored integer, and its level is the unscaled value that it stands for. Conversion instructions are slow, so
the floats are built from bits. A block is 64 inputs (matrix columns), in four "runs" of 16. A word holds two codes of
each run, one in each 16-bit half. SHAPE is a `dequantize.MatrixShape`.

Only constants, joins and elementwise operations are used here. With any other step between a load and a tensor-core
product, such as one with `tl.arange`, Triton would pass the weights through shared memory.
"""

import triton.language as tl

from chairlift.kernels.gpu import packing
from chairlift.kernels.gpu.compiler import jit

RUNS = tl.constexpr(packing.RUNS)
RUN_INPUTS = tl.constexpr(packing.BLOCK_INPUTS // packing.RUNS)
BLOCK_WORDS = tl.constexpr(packing.BLOCK_WORDS)
WORD_INPUTS = tl.constexpr(packing.WORD_INPUTS)

EVERY_HALF = tl.constexpr(0x0001_0001)  # A factor that puts a constant in both halves of a word.
EVERY_NIBBLE = tl.constexpr(0x1111_1111)  # A factor that puts a constant in all eight nibbles of a word.

SMALLEST_SUBNORMAL = 2.0**-149
# `lift` scales activations by this factor. They stay finite, and their products with subnormal codes do not underflow.
SUBNORMAL_LIFT = tl.constexpr(2.0**64)
SUBNORMAL_UNIT = tl.constexpr(SMALLEST_SUBNORMAL * SUBNORMAL_LIFT.value)


@jit
def _unfold(folded: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Undoes `packing.fold`, to give a nibble for each code of BITS bits.

    The unused bits of each nibble hold garbage, which the caller must mask.
    """
    lowest_part = folded.to(tl.int32)
    words = lowest_part
    for part in tl.static_range(1, 4 // BITS):
        words |= lowest_part << (part * (WORD_INPUTS - 1) * BITS)
    return words


@jit
def as_nibbles(low_bits: tl.tensor, high_bits: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Expands codes of 2 or 3 bits into the word layout of 4-bit codes."""
    words = _unfold(low_bits, 2) & (EVERY_NIBBLE * 0b11)
    if SHAPE.bits == 3:
        words |= (_unfold(high_bits, 1) & EVERY_NIBBLE) << 2
    return words


@jit
def _join_runs(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Stacks a tensor for each of a block's four runs of 16 inputs, along two new axes."""
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@jit
def _by_input(low_halves: tl.tensor, high_halves: tl.tensor) -> tl.tensor:
    """Reshapes two results of `_join_runs` to [outputs, inputs]. Only indices change, so no data moves."""
    outputs: tl.constexpr = low_halves.shape[0]
    words: tl.constexpr = low_halves.shape[1]
    blocks = tl.reshape(tl.join(low_halves, high_halves), (outputs, words // BLOCK_WORDS, BLOCK_WORDS, RUNS, 2))
    return tl.reshape(tl.permute(blocks, (0, 1, 3, 2, 4)), (outputs, words * WORD_INPUTS))


@jit
def _nibble_pairs(words: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """For each run, moves its two nibbles to the bottom of the word's two halves, and keeps the bits of MASK."""
    return _join_runs(words, words >> 4, words >> 8, words >> 12) & (EVERY_HALF * MASK)


@jit
def _halves_as(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Reads each half of each word as a 16-bit DTYPE, and returns [outputs, inputs]."""
    return _by_input(pairs.to(tl.int16).to(DTYPE, bitcast=True), (pairs >> 16).to(tl.int16).to(DTYPE, bitcast=True))


@jit
def consecutive_levels(words: tl.tensor, high_bits: tl.tensor, SHAPE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns the unscaled weights, code + lowest level, as 16-bit floats.

    With m mantissa bits, floats just above 2**m are 1 apart. So writing a code into the low bits of the float 2**m
    gives 2**m + code, and one subtraction gives the level.
    """
    mantissa: tl.constexpr = DTYPE.fp_mantissa_width
    pairs = _nibble_pairs(words, 0xF) | EVERY_HALF * ((DTYPE.exponent_bias + mantissa) << mantissa)
    if SHAPE.bits > 4:
        high_words = _unfold(high_bits, SHAPE.bits - 4)
        pairs |= _nibble_pairs(high_words, 2 ** (SHAPE.bits - 4) - 1) << 4
    return _halves_as(pairs, DTYPE) - (2.0**mantissa - SHAPE.lowest_level)


@jit
def float4_levels(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Moves FP4's sign, exponent and mantissa into a 16-bit float. The last factor corrects the exponent's bias."""
    magnitudes = _nibble_pairs(words, 0b0111) << (DTYPE.fp_mantissa_width - 1)
    signs = _nibble_pairs(words, 0b1000) << 12
    return _halves_as(signs | magnitudes, DTYPE) * 2.0**DTYPE.exponent_bias


@jit
def table_levels(words: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Looks up each code's int8 level in the format's table, whose 16 bytes are held in two int64 constants."""
    code = _halves_as(_nibble_pairs(words, 0xF), tl.int16).to(tl.int32)
    return (tl.where(code < 8, SHAPE.low_table, SHAPE.high_table) >> (code & 7) * 8).to(tl.int8)


@jit
def _unshifted_nibbles(words: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """For each run, keeps the bits of MASK in that run's nibble, without shifting them down."""
    return _join_runs(words & MASK, words & (MASK << 4), words & (MASK << 8), words & (MASK << 12))


@jit
def as_subnormals(words: tl.tensor, high_bits: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns the codes as subnormal float32 numbers, at the cost of one mask for each code.

    An integer of up to 24 bits, read as a float32, is that integer times the smallest subnormal. The codes are not
    shifted down, so each is too large by a factor of 16 for every nibble below it. `lift` divides the activations by
    the same factors.
    """
    low_halves = _unshifted_nibbles(words, 0x0F)
    high_halves = _unshifted_nibbles(words >> 12, 0xF0)  # A shift by 16 would cost the lowest nibble two instructions.
    if SHAPE.bits > 4:
        high_words = _unfold(high_bits, SHAPE.bits - 4)
        high_mask: tl.constexpr = 2**SHAPE.bits - 16
        low_halves |= _unshifted_nibbles(high_words << 4, high_mask)
        high_halves |= _unshifted_nibbles(high_words >> 8, high_mask << 4)
    return _by_input(low_halves, high_halves).to(tl.float32, bitcast=True)


@jit
def lift(values: tl.tensor) -> tl.tensor:
    """Scales activations so that their product with `as_subnormals` is the true product times `SUBNORMAL_UNIT`."""
    k = tl.arange(0, values.shape[1])[None, :]
    nibbles_below = k // RUN_INPUTS % RUNS + k % 2
    factors = tl.full(k.shape, 16**4, tl.int32) >> 4 * nibbles_below
    return values * (factors.to(tl.float32) * (SUBNORMAL_LIFT / 16**4))
