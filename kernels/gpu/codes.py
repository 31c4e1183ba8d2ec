"""Turns the words of `packing.py` into floats. Conversion instructions are slow, so their bits are put together.

Only constants, joins and operations on single elements are used here. With any other step between a load and a
tensor-core product, such as one with `tl.arange`, Triton would pass the weights through shared memory.
"""

import triton.language as tl

from chairlift.kernels.gpu import packing
from chairlift.kernels.gpu.compiler import jit

RUNS = tl.constexpr(packing.RUNS)
RUN_INPUTS = tl.constexpr(packing.BLOCK_INPUTS // packing.RUNS)
BLOCK_WORDS = tl.constexpr(packing.BLOCK_WORDS)
WORD_INPUTS = tl.constexpr(packing.WORD_INPUTS)

EVERY_HALF = tl.constexpr(0x0001_0001)  # A factor that puts a constant in both halves of a word.
EVERY_NIBBLE = tl.constexpr(0x1111_1111)

SMALLEST_SUBNORMAL = 2.0**-149
SUBNORMAL_LIFT = tl.constexpr(2.0**64)  # An activation times this is finite, and its product with a code is normal.
SUBNORMAL_UNIT = tl.constexpr(SMALLEST_SUBNORMAL * SUBNORMAL_LIFT.value)


@jit
def _unfold(folded: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Undoes `packing.fold`, but leaves anything in the bits of each nibble that are not in use."""
    lowest_part = folded.to(tl.int32)
    words = lowest_part
    for part in tl.static_range(1, 4 // BITS):
        words |= lowest_part << (part * (WORD_INPUTS - 1) * BITS)
    return words


@jit
def as_nibbles(low_bits: tl.tensor, high_bits: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Codes of 2 or 3 bits, in the words that they would have if they had 4."""
    words = _unfold(low_bits, 2) & (EVERY_NIBBLE * 0b11)
    if SHAPE.bits == 3:
        words |= (_unfold(high_bits, 1) & EVERY_NIBBLE) << 2
    return words


@jit
def _join_runs(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@jit
def _by_input(low_halves: tl.tensor, high_halves: tl.tensor) -> tl.tensor:
    """From what `_join_runs` gives to [outputs, inputs]. Nothing moves: the elements only get other indexes."""
    outputs: tl.constexpr = low_halves.shape[0]
    words: tl.constexpr = low_halves.shape[1]
    blocks = tl.reshape(tl.join(low_halves, high_halves), (outputs, words // BLOCK_WORDS, BLOCK_WORDS, RUNS, 2))
    return tl.reshape(tl.permute(blocks, (0, 1, 3, 2, 4)), (outputs, words * WORD_INPUTS))


@jit
def _pairs(words: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """For each run, these bits of its two nibbles, as the lowest bits of a word's halves."""
    return _join_runs(words, words >> 4, words >> 8, words >> 12) & (EVERY_HALF * MASK)


@jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _by_input(pairs.to(tl.int16).to(DTYPE, bitcast=True), (pairs >> 16).to(tl.int16).to(DTYPE, bitcast=True))


@jit
def consecutive_levels(words: tl.tensor, high_bits: tl.tensor, SHAPE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """From 2**mantissa on, 16-bit floats are consecutive whole numbers. So a code in the low bits is added to that."""
    mantissa: tl.constexpr = DTYPE.fp_mantissa_width
    pairs = _pairs(words, 0xF) | EVERY_HALF * ((DTYPE.exponent_bias + mantissa) << mantissa)
    if SHAPE.bits > 4:
        high_words = _unfold(high_bits, SHAPE.bits - 4)
        pairs |= _pairs(high_words, 2 ** (SHAPE.bits - 4) - 1) << 4
    return _halves(pairs, DTYPE) - (2.0**mantissa - SHAPE.lowest_level)


@jit
def float4_levels(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """FP4's two bits of exponent become the lowest two of a 16-bit float's. The product corrects their bias."""
    magnitudes = _pairs(words, 0b0111) << (DTYPE.fp_mantissa_width - 1)
    signs = _pairs(words, 0b1000) << 12
    return _halves(signs | magnitudes, DTYPE) * 2.0**DTYPE.exponent_bias


@jit
def table_levels(words: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """As int8."""
    code = _halves(_pairs(words, 0xF), tl.int16).to(tl.int32)
    return (tl.where(code < 8, SHAPE.low_table, SHAPE.high_table) >> (code & 7) * 8).to(tl.int8)


@jit
def _in_place(words: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """These bits of the first run, and the same bits of the nibble of each later run, where they are."""
    return _join_runs(words & MASK, words & (MASK << 4), words & (MASK << 8), words & (MASK << 12))


@jit
def as_subnormals(words: tl.tensor, high_bits: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """An integer of 24 bits, read as a float32, is that integer times the smallest subnormal.

    So a code costs only a mask. It is too large by 16 for each nibble below it, which `lift` makes up for.
    """
    low_halves = _in_place(words, 0x0F)
    high_halves = _in_place(words >> 12, 0xF0)  # Shifted all the way, the lowest nibble would take two instructions.
    if SHAPE.bits > 4:
        high_words = _unfold(high_bits, SHAPE.bits - 4)
        high_mask: tl.constexpr = 2**SHAPE.bits - 16
        low_halves |= _in_place(high_words << 4, high_mask)
        high_halves |= _in_place(high_words >> 8, high_mask << 4)
    return _by_input(low_halves, high_halves).to(tl.float32, bitcast=True)


@jit
def lift(values: tl.tensor) -> tl.tensor:
    """Activations, such that a product with `as_subnormals` is the true one times `SUBNORMAL_UNIT`."""
    k = tl.arange(0, values.shape[1])[None, :]
    nibbles_below = k // RUN_INPUTS % RUNS + k % 2
    factors = tl.full(k.shape, 16**4, tl.int32) >> 4 * nibbles_below
    return values * (factors.to(tl.float32) * (SUBNORMAL_LIFT / 16**4))
