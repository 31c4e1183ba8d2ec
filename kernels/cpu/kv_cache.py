"""How one layer's keys and values lie in a block of the paged KV cache. `rope` writes them, and `attention` reads them.

A block is [KV heads, 2, 32 positions * padded head size] float16: each head's keys, and then its values. Both lie as
panels for the micro-kernel, which needs `BLOCK_SIZE` to equal `PANEL`:

keys    [head size, 32 positions]: one panel, with a column for each position.
values  [padded head size / 32, 32 positions, 32]: a panel for each 32 dimensions, with a row for each position.
"""

from chairlift.kernels.cpu.codegen.compiler import also_compiled, inlined
from chairlift.kernels.cpu.codegen.intrinsics import LANES
from chairlift.kernels.cpu.codegen.signature import Float16s, Floats
from chairlift.kernels.cpu.codegen.vectors import load, store_float16
from chairlift.kernels.cpu.layouts import PANEL
from chairlift.kernels.interface import Heads
from chairlift.kernels.paging import BLOCK_SIZE
from chairlift.kernels.weight_format import round_up

FLOAT16_BYTES = 2


def padded_head_size(heads: Heads) -> int:
    return round_up(heads.size, PANEL)


@also_compiled
def key_elements(padded_size: int) -> int:
    """The number of float16 elements that one head's keys take in a block. Its values take as many."""
    return BLOCK_SIZE * padded_size


def block_elements(heads: Heads) -> int:
    return heads.kv * 2 * key_elements(padded_head_size(heads))


@inlined
def store_key_and_value(
    key: Floats, value: Floats, size: int, padded_size: int, slot: int, keys: Float16s, rounded_key: Float16s
) -> None:
    """Write one position into a block. `keys` points to the head's keys, and `rounded_key` is scratch memory."""
    values = keys + (key_elements(padded_size) + slot * PANEL)
    for k in range(0, size, LANES):
        store_float16(rounded_key + k, load(key + k))
        store_float16(values + (k // PANEL * PANEL * BLOCK_SIZE + k % PANEL), load(value + k))
    for k in range(size):
        keys[k * BLOCK_SIZE + slot] = rounded_key[k]
