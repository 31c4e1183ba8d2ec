"""Reads and writes the formats of weights and of the cache. int8 is stored as it is, and FP8 as its bits in uint8."""

import triton.language as tl

from chairlift.kernels.gpu.compiler import jit


@jit
def widen_float8(bits: tl.tensor) -> tl.tensor:
    """Its sign, exponent and mantissa are moved to their places in a float16, whose exponent has one bit more."""
    wide = bits.to(tl.uint16)
    return (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@jit
def narrow_to(values: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """float32 values as the pointer stores them. FP8 rounds to the nearest even, and saturates."""
    if pointer.dtype.element_ty == tl.uint8:
        bits = (tl.minimum(tl.abs(values), 448.0) / 256).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
        result = (((bits + 0x3F + ((bits >> 7) & 1)) >> 7) | tl.where(values < 0, 0x80, 0)).to(tl.uint8)
    else:
        result = values.to(pointer.dtype.element_ty)
    return result


@jit
def load_cached(slots: tl.tensor, inside: tl.tensor, like: tl.tensor) -> tl.tensor:
    stored = tl.load(slots, inside, 0)
    return widen_float8(stored).to(like.dtype) if stored.dtype == tl.uint8 else stored


@jit
def load_weights(
    weight: tl.tensor, scales: tl.tensor, output: tl.tensor, k: tl.tensor, inside: tl.tensor,
    INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """weight[output, k], in float32 if it was scaled. `KIND` and `GROUP` are those of its `WeightFormat`."""
    values = tl.load(weight + output * INPUTS + k, inside, 0)
    if scales is not None:
        factors = tl.load(scales + output * ((INPUTS + GROUP - 1) // GROUP) + k // GROUP, inside, 0.0).to(tl.float32)
        values = (widen_float8(values) if KIND == "float" else values.to(tl.float32)) * factors
    return values
