"""The layout of one layer's paged KV cache.

For each block and KV head there is a "page" of keys and then one of values, each [BLOCK_SIZE, head size].

In an FP8 cache, each key and each value has a scale of its own, which is measured when it is stored. So nothing
saturates, and no calibration is needed. The scales are float32, at the end of their page.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import Pointer, jit, next_power_of_2
from chairlift.kernels.gpu.indexing import BLOCK
from chairlift.kernels.gpu.tiles import SMALLEST_DOT
from chairlift.kernels.interface import Heads, Rows
from chairlift.kernels.paging import BLOCK_SIZE

SCALE_BYTES = tl.constexpr(4)
STORED_PEAK = tl.constexpr(128.0)  # An FP8 element is x / scale * STORED_PEAK, so the largest lies in [128, 256].
SMALLEST_SCALE = tl.constexpr(2.0**-100)  # So that a head of zeros is not divided by zero.
EXPONENT_BITS = tl.constexpr(0x7F800000)  # The mask of a float32's exponent.


@dataclass(frozen=True)
class HeadShape:
    """The compile-time sizes of one layer's attention. `size` is the head size."""

    kv_heads: int
    group: int  # Query heads for each KV head.
    size: int
    padded_size: int
    window: int | None
    skips_first_key: bool  # See `Heads.skips_first_key`.
    qkv_stride: int
    page_elements: int

    @classmethod
    def of(cls, heads: Heads, qkv: Rows, cache: Tensor) -> "HeadShape":
        return cls(
            kv_heads=heads.kv,
            group=heads.group,
            size=heads.size,
            padded_size=padded_size(heads),
            window=heads.window,
            skips_first_key=heads.skips_first_key,
            qkv_stride=qkv.data.stride(0),
            page_elements=cache.shape[-1],
        )


def padded_size(heads: Heads) -> int:
    return max(SMALLEST_DOT, next_power_of_2(heads.size))


def block_shape(heads: Heads, dtype: torch.dtype) -> tuple[int, int, int]:
    slot_elements = heads.size + SCALE_BYTES.value if dtype.itemsize == 1 else heads.size
    return heads.kv, 2, BLOCK_SIZE * slot_elements


class Cache(NamedTuple):
    pages: Pointer
    scales: Pointer | None  # The same memory as float32, if the cache is FP8.

    @classmethod
    def of(cls, cache: Tensor) -> "Cache":
        return cls(pages=cache, scales=cache.view(torch.float32) if cache.itemsize == 1 else None)


@jit
def key_page(block: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The number of a block's page of keys. The block's values are in the next page."""
    return (block * SHAPE.kv_heads + kv_head) * 2


@jit
def slot_pointer(cache: Cache, page: tl.tensor, offset: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Point to one key or value. `offset` is its position within the block."""
    return cache.pages + offset * SHAPE.size + page.to(tl.int64) * SHAPE.page_elements


@jit
def scale_pointer(cache: Cache, page: tl.tensor, offset: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    page_floats: tl.constexpr = SHAPE.page_elements // SCALE_BYTES
    return cache.scales + (page_floats - BLOCK) + offset + page.to(tl.int64) * page_floats


@jit
def scale_for(magnitude: tl.tensor) -> tl.tensor:
    """The power of two at or below a head's largest magnitude. Dividing by a power of two is exact."""
    bits = tl.maximum(magnitude, SMALLEST_SCALE).to(tl.int32, bitcast=True)
    return (bits & EXPONENT_BITS).to(tl.float32, bitcast=True)
