"""Packs numbers of 6 bits, such as Q6_K's codes and Q4_K's minimums, so that they take few instructions to unpack.

A quad is four numbers, one in each byte of a 32-bit word. Four quads share three words. Each word has one whole quad in
the low six bits of its bytes. The top two bits of its bytes hold a third of the fourth quad, the lowest bits first.
"""

import functools
from collections.abc import Callable
from typing import Any

from chairlift.kernels.cpu.codegen.compiler import also_compiled
from chairlift.kernels.cpu.codegen.loops import Constants

SIX_BIT_WORDS = 3
LARGEST_SIX_BITS = 0x3F
LOW_SIX_BITS = 0x3F3F3F3F  # Of each byte.
LOW_TWO_BITS = 0x03030303


@also_compiled
def fourth_quad_bits(fourth_quad: Any, word: int) -> Any:
    """The part of the fourth quad that this word holds, moved to the top of each byte. It also takes int32 tensors."""
    return (fourth_quad >> 2 * word & LOW_TWO_BITS) << 6


def emit_six_bit_quad(builder: Any, constants: Constants, read_word: Callable[[int], Any], quad: int) -> Any:
    """Unpack one of the four quads in each lane. `read_word(index)` loads a vector of that word."""
    if quad < SIX_BIT_WORDS:
        words = read_word(quad)
        return builder.and_(words, constants.read(words.type(LOW_SIX_BITS)))
    parts = []
    for word in range(SIX_BIT_WORDS):
        words = read_word(word)
        moved = builder.lshr(words, words.type(6 - 2 * word))
        parts.append(builder.and_(moved, constants.read(words.type(LOW_TWO_BITS << 2 * word))))
    return functools.reduce(builder.or_, parts)
