"""The layout of one layer's paged KV cache: [blocks, KV heads, keys then values, BLOCK_SIZE, head size]."""

from dataclasses import dataclass

import triton.language as tl

from chairlift.kernels.gpu.compiler import jit, next_power_of_2
from chairlift.kernels.gpu.tables import BLOCK
from chairlift.kernels.gpu.tiles import SMALLEST_DOT
from chairlift.kernels.interface import BLOCK_SIZE, Heads, Rows


@dataclass(frozen=True)
class HeadShape:
    """The constants of one layer's attention."""

    kv_heads: int
    group: int  # Query heads for each KV head.
    size: int
    padded_size: int
    window: int | None
    qkv_stride: int

    @classmethod
    def of(cls, heads: Heads, qkv: Rows) -> "HeadShape":
        return cls(
            kv_heads=heads.kv,
            group=heads.group,
            size=heads.size,
            padded_size=padded_size(heads),
            window=heads.window,
            qkv_stride=qkv.data.stride(0),
        )


def padded_size(heads: Heads) -> int:
    return max(SMALLEST_DOT, next_power_of_2(heads.size))


def block_shape(heads: Heads) -> tuple[int, ...]:
    return heads.kv, 2, BLOCK_SIZE, heads.size


@jit
def key_offset(block: tl.tensor, kv_head: tl.tensor, position: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Where a position's key starts. Its value starts `BLOCK * SHAPE.size` further on."""
    return ((block.to(tl.int64) * SHAPE.kv_heads + kv_head) * 2 * BLOCK + position % BLOCK) * SHAPE.size
