"""Loops in LLVM IR that keep their registers and their order."""

import contextlib
from collections.abc import Iterator
from typing import Any

from numba.core import cgutils

from chairlift.kernels.cpu.codegen.instructions import emit_assembly
from chairlift.kernels.cpu.codegen.vectors import INT8, INT64


@contextlib.contextmanager
def count_down(builder: Any, count: Any, step: Any) -> Iterator[Any]:
    """A loop that gives what is left of the count.

    It runs at least once, because a path round it would make LLVM keep a second copy of every sum.
    """
    before, body = builder.block, builder.append_basic_block("loop")
    builder.branch(body)
    builder.position_at_end(body)
    left = builder.phi(INT64)
    left.add_incoming(count, before)
    yield left
    following, after = builder.sub(left, step), builder.append_basic_block("after")
    left.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed(">", following, INT64(0)), body, after)
    builder.position_at_end(after)


class Cursor:
    """A byte address that moves on as the loops run. LLVM cannot see how, so it keeps one register for it."""

    def __init__(self, builder: Any, start: Any) -> None:
        self._builder = builder
        self._slot = cgutils.alloca_once_value(builder, builder.bitcast(start, INT8.as_pointer()))

    def at(self, offset: int, more: Any = None) -> Any:
        address = self._builder.load(self._slot)
        return self._builder.gep(self._builder.gep(address, [more]) if more else address, [INT64(offset)])

    def advance(self, step: Any) -> None:
        self._builder.store(pin(self._builder, self.at(0, step), "r"), self._slot)


def pin(builder: Any, value: Any, constraint: str) -> Any:
    """An empty instruction that holds a value in a register, and keeps its place among the loads and other such.

    Left to itself, LLVM hoists loads and reorders integer additions, and then spills sums to make room.
    """
    return emit_assembly(builder, "", f"={constraint},0", value)
