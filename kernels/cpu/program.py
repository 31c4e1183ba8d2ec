"""Runs a program, a recorded list of kernel calls (operations), on a team of threads without returning to Python.

An operation is cut into tasks, and all tasks of a program are numbered in order. A thread takes the next number, waits
until the earlier operations are complete, and runs that task. So a thread that the system preempts delays only its
current task, and the result does not depend on which thread ran which task.
"""

import platform
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray
from torch import Tensor

from chairlift.kernels.cpu.codegen.cache import CacheFolder
from chairlift.kernels.cpu.codegen.compiler import CompiledFunction
from chairlift.kernels.cpu.codegen.intrinsics import ANY_TYPE, INT32, INT64, as_ints, emit_call, instruction
from chairlift.kernels.cpu.codegen.signature import Floats, Longs

# Compiled code reads an operation as a row of int64, with these entries.
FUNCTION = 0  # The address of the kernel.
COUNT = 1  # The address of `Grid.count`.
TASK_SIZE = 2
PARTS = 3
SKIP_UP_TO = 4
ARGUMENTS = 5
MAX_ARGUMENTS = 22
OPERATION_WORDS = ARGUMENTS + MAX_ARGUMENTS  # The length of the row.

# The threads of one replay share an array of int64, with these entries. Each counter has a cache line to itself.
NEXT_TASK = 0
TASKS_DONE = 16
TASK_ENDS = 32  # From here on: the task number at which each operation ends.

SPINS_BEFORE_YIELD = 1000


@dataclass(frozen=True)
class Grid:
    """How an operation is cut into tasks, each of which is one call: kernel(begin, end, part, scratch, *arguments).

    The items, which are usually rows, are cut into ranges [begin, end) of about equal length. A range's work may be
    cut again into parts, such as heads, and has a task for each. `scratch` is private to the calling thread.
    """

    count: Tensor  # [1] int32: the number of items, which is read at each replay.
    task_size: int  # The most items in a range.
    parts: int = 1
    skip_up_to: int = 0  # With this many items or fewer, the operation does not run.
    scratch_floats: int = 0


@dataclass(frozen=True)
class Operation:
    function: int  # The address of the compiled kernel.
    grid: Grid
    arguments: list[int]
    keep_alive: object  # The tensors that the arguments point into.


@instruction(types.int64, ANY_TYPE)
def atomic_increment(builder: Any, counter: Any) -> Any:
    """Returns the counter's value from before the increment."""
    return builder.atomic_rmw("add", counter, INT64(1), "acq_rel")


@instruction(types.int64, ANY_TYPE)
def atomic_read(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@instruction(types.int32)
def yield_cpu(builder: Any) -> Any:
    return emit_call(builder, "sched_yield", INT32)


@instruction(types.void)
def pause(builder: Any) -> None:
    if platform.machine() == "x86_64":
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void, ANY_TYPE, types.int64, types.int64, types.int64, ANY_TYPE)
def call_kernel(builder: Any, operation: Any, begin: Any, end: Any, part: Any, scratch: Any) -> None:
    """One signature serves all kernels, because every argument is 64 bits, and a C function ignores surplus ones."""
    words = [builder.load(builder.gep(operation, [INT64(index)])) for index in range(OPERATION_WORDS)]
    arguments = [begin, end, part, scratch, *words[ARGUMENTS:]]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(words[FUNCTION], signature.as_pointer()), arguments)


def assign_task_numbers(operations: Longs, operation_count: int, shared: Longs) -> None:
    total = 0
    for index in range(operation_count):
        operation = operations + index * OPERATION_WORDS
        count = as_ints(operation[COUNT])[0]
        if count > operation[SKIP_UP_TO]:
            ranges = (count + operation[TASK_SIZE] - 1) // operation[TASK_SIZE]
            total += ranges * operation[PARTS]
        shared[TASK_ENDS + index] = total


def run_tasks(operations: Longs, operation_count: int, shared: Longs, scratch: Floats, wait_for_all: bool) -> None:
    """Take tasks until none is left. With `wait_for_all`, also wait for the other threads to complete theirs."""
    index = 0  # The operation that this thread has reached.
    first_task = 0  # The number of that operation's first task.
    total = shared[TASK_ENDS + operation_count - 1]
    while True:
        task = atomic_increment(shared + NEXT_TASK)
        if task >= total and not wait_for_all:
            return
        while index < operation_count and task >= shared[TASK_ENDS + index]:
            first_task = shared[TASK_ENDS + index]
            index += 1
        spins = 0
        while atomic_read(shared + TASKS_DONE) < first_task:
            spins += 1
            if spins < SPINS_BEFORE_YIELD:
                pause()
            else:
                yield_cpu()
        if task >= total:
            return
        operation = operations + index * OPERATION_WORDS
        count = as_ints(operation[COUNT])[0]
        parts = operation[PARTS]
        range_index = (task - first_task) // parts
        ranges = (shared[TASK_ENDS + index] - first_task) // parts
        begin = count * range_index // ranges
        end = count * (range_index + 1) // ranges
        call_kernel(operation, begin, end, (task - first_task) % parts, scratch)
        atomic_increment(shared + TASKS_DONE)


class ThreadTeam:
    """The calling thread and its workers. Workers sleep between replays."""

    def __init__(self, threads: int, cache_folder: CacheFolder) -> None:
        self.threads = threads
        self.limit: Callable[[], int] = lambda: threads  # Gives the number of threads that the next replay may use.
        self._assign_task_numbers = CompiledFunction(assign_task_numbers, cache_folder)
        self._run_tasks = CompiledFunction(run_tasks, cache_folder)
        self._calls: SimpleQueue[tuple[tuple[int, ...], NDArray[np.int64]]] = SimpleQueue()
        self._shared = np.zeros(TASK_ENDS, np.int64)
        for _ in range(threads - 1):
            threading.Thread(target=self._work, daemon=True).start()

    def run(self, program: "Program", meanwhile: Callable[[], None] | None) -> None:
        """The calling thread runs `meanwhile` after it has woken the workers, and then takes tasks too."""
        # Each replay gets new counters, so that a worker that wakes late cannot take a task from the next replay.
        shared = np.zeros(TASK_ENDS + program.length, np.int64)
        self._shared = shared
        arguments = (program.address, program.length, shared.ctypes.data)
        self._assign_task_numbers.call(*arguments)
        tasks = shared.item(-1)
        for scratch in program.scratch_addresses[1 : min(tasks, self.limit())]:
            self._calls.put(((*arguments, scratch, False), shared))
        if meanwhile:
            meanwhile()
        self._run_tasks.call(*arguments, program.scratch_addresses[0], True)

    def progress(self) -> int:
        return self._shared.item(TASKS_DONE)

    def _work(self) -> None:
        while True:
            arguments, _keep_alive = self._calls.get()
            self._run_tasks.call(*arguments)


class Program:
    """Operations in the form that compiled code reads. Calling the program replays them."""

    def __init__(self, team: ThreadTeam, operations: Sequence[Operation], scratch: Tensor) -> None:
        """`scratch` has a row for each thread."""
        table = np.zeros((len(operations), OPERATION_WORDS), np.int64)
        for words, operation in zip(table, operations, strict=True):
            words[FUNCTION] = operation.function
            words[COUNT] = operation.grid.count.data_ptr()
            words[TASK_SIZE] = operation.grid.task_size
            words[PARTS] = operation.grid.parts
            words[SKIP_UP_TO] = operation.grid.skip_up_to
            words[ARGUMENTS : ARGUMENTS + len(operation.arguments)] = operation.arguments
        self._team = team
        self._keep_alive = (table, scratch, operations)
        self.address = table.ctypes.data
        self.length = len(operations)
        self.scratch_addresses = [row.ctypes.data for row in scratch.numpy()]

    def __call__(self, meanwhile: Callable[[], None] | None = None) -> None:
        self._team.run(self, meanwhile)
