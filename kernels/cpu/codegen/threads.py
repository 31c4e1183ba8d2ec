"""What compiled code needs to coordinate threads: atomic operations on int64, semaphores, and ways to wait.

A thread that reads a value which another thread wrote atomically also sees everything that the writer did before.
"""

from typing import Any

from llvmlite import ir
from numba import types

from chairlift.kernels.cpu.codegen.intrinsics import ANY_TYPE, INT32, emit_call, instruction

ARM_FULL_BARRIER = 15  # The operand of `isb`.


@instruction(types.int64, ANY_TYPE)
def atomic_read(builder: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "acquire", 8)


@instruction(types.void, ANY_TYPE, types.int64)
def atomic_write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store_atomic(value, pointer, "release", 8)


@instruction(types.int64, ANY_TYPE, types.int64)
def atomic_add(builder: Any, pointer: Any, amount: Any) -> Any:
    """Returns the value from after the addition."""
    return builder.add(builder.atomic_rmw("add", pointer, amount, "acq_rel"), amount)


@instruction(types.boolean, ANY_TYPE, types.int64, types.int64)
def compare_and_swap(builder: Any, pointer: Any, expected: Any, value: Any) -> Any:
    """Write `value` if the pointer still holds `expected`. Returns whether it did."""
    return builder.extract_value(builder.cmpxchg(pointer, expected, value, "acq_rel", "acquire"), 1)


@instruction(types.int32, ANY_TYPE)
def init_semaphore(builder: Any, semaphore: Any) -> Any:
    """Make a POSIX semaphore that is private to this process and starts at zero. It takes 32 bytes."""
    return emit_call(builder, "sem_init", INT32, semaphore, INT32(0), INT32(0))


@instruction(types.int32, ANY_TYPE)
def post_semaphore(builder: Any, semaphore: Any) -> Any:
    return emit_call(builder, "sem_post", INT32, semaphore)


@instruction(types.int32, ANY_TYPE)
def wait_for_semaphore(builder: Any, semaphore: Any) -> Any:
    """Sleep until the semaphore is posted, or a signal arrives."""
    return emit_call(builder, "sem_wait", INT32, semaphore)


@instruction(types.void)
def pause(builder: Any) -> None:
    """Idle for some tens of cycles, which a hyperthread of the same core can use."""
    if builder.module.triple.startswith("x86_64"):
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif builder.module.triple.startswith("aarch64"):  # Arm's `yield` instruction takes no time on most cores.
        emit_call(builder, "llvm.aarch64.isb", ir.VoidType(), INT32(ARM_FULL_BARRIER))


@instruction(types.int32)
def yield_cpu(builder: Any) -> Any:
    return emit_call(builder, "sched_yield", INT32)


@instruction(types.int32, types.int32)
def sleep_microseconds(builder: Any, microseconds: Any) -> Any:
    return emit_call(builder, "usleep", INT32, microseconds)
