"""How one layer's keys and values lie in a block of the paged KV cache. `rope` writes them, and `attention` reads them.

A block has a slot for each of its 32 positions, and a region (a share) for each KV head. A share is, in this order:

key scales      [32 slots] float32. A key is its stored elements times its scale.
value scales    [32 slots] float32
keys            [padded head size / depth, 32 slots, depth]
values          [padded head size / 32, 32 slots / depth, 32 dimensions, depth]

`depth` is the number of inputs that the dot-product instruction multiplies in one lane: 2 for int16, and 1 for float32.
With a depth of 2, a key's lane holds two adjacent dimensions, and a value's lane holds the slots s and s + 16.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numpy import float32

from chairlift.kernels.cpu.codegen.compiler import also_compiled, inlined, named_for, subroutine
from chairlift.kernels.cpu.codegen.instructions import FLOAT32_DOT, INT16_DOT, Dot, InstructionSet
from chairlift.kernels.cpu.codegen.intrinsics import LANES, as_bytes, as_floats, as_ints, as_shorts
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats
from chairlift.kernels.cpu.codegen.vectors import (
    fill_outside,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_float16,
    store_int8,
    store_int16,
)
from chairlift.kernels.cpu.layouts import FLOAT_BYTES, PANEL
from chairlift.kernels.interface import Heads
from chairlift.kernels.paging import BLOCK_SIZE

# Where the parts of a head's share start, in bytes.
KEY_SCALES = 0
VALUE_SCALES = BLOCK_SIZE * FLOAT_BYTES
KEYS = 2 * BLOCK_SIZE * FLOAT_BYTES

# The dot product of two vectors is at most the product of their Euclidean norms. Rounded queries and keys have at most
# this norm, which is a little under the square root of 2^31, so a score cannot overflow an int32.
MAX_NORM = 46_000
# Values leave two of their 16 bits unused, so that the softmax weights which multiply them can have more bits.
LARGEST_INT16_VALUE = 8191
MIN_SCALE = 1e-15  # The scale of a vector of zeros.

STORES = {torch.float32: store, torch.float16: store_float16, torch.int16: store_int16, torch.int8: store_int8}
AS_ELEMENTS = {1: as_bytes, 2: as_shorts, 4: as_ints}  # Pointer casts, by the size of an element in bytes.


@dataclass(frozen=True)
class KvFormat:
    """How keys and values are stored and multiplied."""

    instructions: InstructionSet
    dot: Dot
    element: torch.dtype  # int16, int8 or float16. With float16, every scale is 1.

    @classmethod
    def choose(cls, instructions: InstructionSet, exact: bool = False, eight_bits: bool = False) -> "KvFormat":
        """The int16 instruction, unless there is none or `exact` asks for float32. bfloat16 would be too coarse."""
        dot = (None if exact else instructions.dot(INT16_DOT)) or instructions.dot(FLOAT32_DOT)
        assert dot
        sixteen_bits = torch.int16 if dot.arithmetic.integer else torch.float16
        return cls(instructions, dot, torch.int8 if eight_bits else sixteen_bits)

    @property
    def name(self) -> str:
        return f"{self.instructions.name}_{self.dot.arithmetic.name}_{self.element}"

    @property
    def operand(self) -> torch.dtype:
        """The type of queries and softmax weights."""
        return torch.int16 if self.dot.arithmetic.integer else torch.float32

    @property
    def largest_value(self) -> int:
        """The largest magnitude of a value's stored elements, if they are integers."""
        return LARGEST_INT16_VALUE if self.element == torch.int16 else torch.iinfo(torch.int8).max

    def block_bytes(self, heads: Heads) -> int:
        return heads.kv * head_bytes(heads.size, self.element.itemsize)


@also_compiled
def padded_head_size(size: int) -> int:
    return (size + PANEL - 1) // PANEL * PANEL


@also_compiled
def values_offset(size: int, element_bytes: int) -> int:
    """Where the values start in a head's share of a block, in bytes."""
    return KEYS + BLOCK_SIZE * padded_head_size(size) * element_bytes


@also_compiled
def head_bytes(size: int, element_bytes: int) -> int:
    """The size of a head's share of a block."""
    return KEYS + 2 * BLOCK_SIZE * padded_head_size(size) * element_bytes


@inlined
def fixed_point_scale(head: Floats, size: int, largest: int) -> float32:
    """The smallest scale that keeps the head's elements within `largest`, and its norm within `MAX_NORM`.

    If the head holds NaN or infinity, the scale is NaN.
    """
    peaks = splat(0)
    squares = splat(0)
    for k in range(0, size, LANES):
        elements = fill_outside(load(head + k), 0, size - k, 0)
        peaks = maximum(maximum(elements, splat(0) - elements), peaks)
        squares = fma(elements, elements, squares)
    norm = math.sqrt(lane_sum(squares))
    scale = max(lane_max(peaks) * (float32(1) / float32(largest)), norm * float32(1 / MAX_NORM), float32(MIN_SCALE))
    return float32(scale + float32(0) * norm)


class HeadRounder(NamedTuple):
    """Rounds a query, key or value in two steps.

    Finding a scale is a long chain of dependent instructions. Callers find several scales before they use any, so that
    the processor overlaps those chains.
    """

    find_scale: Callable[[Floats, int], float32]  # (head, size)
    write: Callable[[Floats, int, float32, Bytes], None]  # (head, size, scale, out). It writes whole vectors.


@functools.cache
def head_rounder(dtype: torch.dtype, largest: int | None = None) -> HeadRounder:
    """Integers reach `largest`, or else the limit of `dtype`."""
    store_rounded = STORES[dtype]
    element_bytes = dtype.itemsize
    limit = 0 if dtype.is_floating_point else largest or torch.iinfo(dtype).max

    def find_scale(head: Floats, size: int) -> float32:
        return fixed_point_scale(head, size, limit) if limit else float32(1)

    def write_rounded(head: Floats, size: int, scale: float32, out: Bytes) -> None:
        inverse = float32(1) / scale
        for k in range(0, size, LANES):
            store_rounded(out + k * element_bytes, load(head + k) * inverse)

    variant = f"{dtype}_{limit}"
    return HeadRounder(subroutine(named_for(variant, find_scale)), subroutine(named_for(variant, write_rounded)))


@functools.cache
def slot_writer(kv: KvFormat) -> Callable[..., None]:
    find_key_scale, round_key = head_rounder(kv.element)
    find_value_scale, round_value = head_rounder(kv.element, kv.largest_value)
    element_bytes = kv.element.itemsize
    depth = kv.dot.arithmetic.depth
    as_elements = AS_ELEMENTS[element_bytes]
    as_lanes = AS_ELEMENTS[element_bytes * depth]
    value_rows = BLOCK_SIZE // depth

    def write_slot(key: Floats, value: Floats, size: int, slot: int, share: Bytes, scratch: Floats) -> None:
        """Write one position's key and value into their head's share of a block. `scratch` must hold two heads.

        Only the slot's own bytes are written, because other threads may be writing other slots of the block.
        """
        rounded_key = as_bytes(scratch)
        rounded_value = as_bytes(scratch + padded_head_size(size))
        key_scale = find_key_scale(key, size)
        value_scale = find_value_scale(value, size)
        as_floats(share + KEY_SCALES)[slot] = key_scale
        as_floats(share + VALUE_SCALES)[slot] = value_scale
        round_key(key, size, key_scale, rounded_key)
        round_value(value, size, value_scale, rounded_value)
        keys = as_lanes(share + KEYS) + slot
        for k in range(size // depth):
            keys[k * BLOCK_SIZE] = as_lanes(rounded_key)[k]
        values = as_elements(share + values_offset(size, element_bytes))
        values = values + (slot % value_rows * PANEL * depth + slot // value_rows)
        for first in range(0, size, PANEL):
            for k in range(PANEL):
                values[first * BLOCK_SIZE + k * depth] = as_elements(rounded_value)[first + k]

    return subroutine(named_for(kv.name, write_slot))
