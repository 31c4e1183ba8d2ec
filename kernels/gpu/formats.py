"""Reads weights in any of their formats. int8 is stored as it is, and FP8 as its bits in uint8."""

import triton.language as tl

from chairlift.kernels.gpu.compiler import jit


@jit
def widen_float8(bits: tl.tensor) -> tl.tensor:
    """Its sign, exponent and mantissa are moved to their places in a float16, whose exponent has one bit more."""
    wide = bits.to(tl.uint16)
    return (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@jit
def load_weights(
    weight: tl.tensor, scales: tl.tensor, output: tl.tensor, k: tl.tensor, inside: tl.tensor,
    INPUTS: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """weight[output, k], in float32 if it was scaled."""
    values = tl.load(weight + output * INPUTS + k, inside, 0)
    if scales is not None:
        factors = tl.load(scales + output * ((INPUTS + GROUP - 1) // GROUP) + k // GROUP, inside, 0.0).to(tl.float32)
        values = (widen_float8(values) if values.dtype == tl.uint8 else values.to(tl.float32)) * factors
    return values
