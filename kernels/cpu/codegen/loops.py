"""Building blocks for loops in LLVM IR, which keep LLVM from reordering a loop's body or spilling its registers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from numba.core import cgutils

from chairlift.kernels.cpu.codegen.instructions import emit_assembly
from chairlift.kernels.cpu.codegen.intrinsics import INT8, INT64


@contextlib.contextmanager
def count_down(builder: Any, count: Any, step: Any) -> Iterator[Any]:
    """Emit a loop around the body of the `with`, and give what is left of the count in each iteration.

    The body runs at least once, because a path that skips it would make LLVM keep a second copy of every accumulator.
    """
    before = builder.block
    body = builder.append_basic_block("loop")
    builder.branch(body)
    builder.position_at_end(body)
    remaining = builder.phi(INT64)
    remaining.add_incoming(count, before)
    yield remaining
    next_remaining = builder.sub(remaining, step)
    after = builder.append_basic_block("after")
    remaining.add_incoming(next_remaining, builder.block)
    builder.cbranch(builder.icmp_signed(">", next_remaining, INT64(0)), body, after)
    builder.position_at_end(after)


def at_most(builder: Any, count: Any, limit: Any) -> Any:
    return builder.select(builder.icmp_signed("<", count, limit), count, limit)


class Cursor:
    """A byte address that advances as the loops run. LLVM cannot see its updates, so keeps it in one register."""

    def __init__(self, builder: Any, start: Any) -> None:
        self._builder = builder
        self._variable = cgutils.alloca_once_value(builder, builder.bitcast(start, INT8.as_pointer()))

    def at(self, offset: int, runtime_offset: Any = None) -> Any:
        """The address plus a constant, and plus an IR value if one is given."""
        address = self._builder.load(self._variable)
        if runtime_offset is not None:
            address = self._builder.gep(address, [runtime_offset])
        return self._builder.gep(address, [INT64(offset)])

    def advance(self, step: Any) -> None:
        self._builder.store(pin(self._builder, self.at(0, step), "r"), self._variable)


class Constants:
    """Gives constant vectors. With `on_stack`, for when registers are scarce, each use reads from the stack.

    Otherwise LLVM would keep the constants in registers throughout a loop, and spill the loop's accumulators instead.
    """

    def __init__(self, builder: Any, on_stack: bool) -> None:
        self._builder = builder
        self._on_stack = on_stack
        self._slots: dict[str, Any] = {}

    def read(self, constant: Any) -> Any:
        builder = self._builder
        if not self._on_stack:
            return constant
        if str(constant) not in self._slots:
            with builder.goto_entry_block():
                slot = builder.alloca(constant.type)
                builder.store(constant, slot)
                pin(builder, slot, "r")  # From here on, LLVM must assume that any assembly may change the slot.
            self._slots[str(constant)] = slot
        return builder.load(self._slots[str(constant)])


def pin(builder: Any, value: Any, constraint: str) -> Any:
    """Empty inline assembly that holds a value in a register, and that LLVM cannot move past loads or other pins.

    Left to itself, LLVM hoists loads and reorders integer additions, and then spills accumulators to make room.
    """
    return emit_assembly(builder, "", f"={constraint},0", value)
