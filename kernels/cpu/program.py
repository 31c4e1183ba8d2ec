"""A program: a recorded list of kernel calls (operations), in the form that compiled code reads.

An operation is cut into tasks. Its tasks may run in any order and on any thread, so no task may wait for another, and
the result must not depend on which thread ran which task. `team.py` runs the operations one after another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import subroutine
from chairlift.kernels.cpu.codegen.intrinsics import ANY_TYPE, INT64, as_ints, instruction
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
OPERATION_BYTES = 8 * OPERATION_WORDS


@dataclass(frozen=True)
class Grid:
    """How an operation is cut into tasks, each of which is one call: kernel(begin, end, part, scratch, *arguments).

    The items, which are usually rows, are cut into ranges [begin, end) of about equal length. A range's work may be
    cut again into parts, such as heads, and has a task for each. `scratch` is private to the calling thread.
    """

    count: Tensor  # [1] int32: the number of items. It is read at each replay, and an earlier operation may write it.
    task_size: int  # The most items in a range.
    parts: int = 1
    skip_up_to: int = 0  # With this many items or fewer, the operation does not run.
    scratch_floats: int = 0


@dataclass(frozen=True)
class Operation:
    name: str  # The kernel's name, for tools that time a program.
    function: int  # The address of the compiled kernel.
    grid: Grid
    arguments: list[int]
    keep_alive: object  # The tensors that the arguments point into.


class Program:
    def __init__(self, operations: Sequence[Operation], scratch: Tensor) -> None:
        """`scratch` is [threads, floats]."""
        self.operations = operations
        self.scratch = scratch
        self.table = np.zeros((len(operations), OPERATION_WORDS), np.int64)
        for words, operation in zip(self.table, operations, strict=True):
            words[FUNCTION] = operation.function
            words[COUNT] = operation.grid.count.data_ptr()
            words[TASK_SIZE] = operation.grid.task_size
            words[PARTS] = operation.grid.parts
            words[SKIP_UP_TO] = operation.grid.skip_up_to
            words[ARGUMENTS : ARGUMENTS + len(operation.arguments)] = operation.arguments
        self.address: int = self.table.ctypes.data


@instruction(types.void, ANY_TYPE, types.int64, types.int64, types.int64, ANY_TYPE)
def call_kernel(builder: Any, operation: Any, begin: Any, end: Any, part: Any, scratch: Any) -> None:
    """One signature serves all kernels, because every argument is 64 bits, and a C function ignores surplus ones."""
    words = [builder.load(builder.gep(operation, [INT64(index)])) for index in range(OPERATION_WORDS)]
    arguments = [begin, end, part, scratch, *words[ARGUMENTS:]]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(words[FUNCTION], signature.as_pointer()), arguments)


@subroutine
def count_tasks(operation: Longs) -> int:
    count = as_ints(operation[COUNT])[0]
    ranges = (count + operation[TASK_SIZE] - 1) // operation[TASK_SIZE]
    tasks: int = ranges * operation[PARTS] if count > operation[SKIP_UP_TO] else 0
    return tasks


@subroutine
def run_task(operation: Longs, task: int, tasks: int, scratch: Floats) -> None:
    """Run task number `task` of the operation's `tasks`."""
    count = as_ints(operation[COUNT])[0]
    parts = operation[PARTS]
    ranges = tasks // parts
    range_index = task // parts
    call_kernel(operation, count * range_index // ranges, count * (range_index + 1) // ranges, task % parts, scratch)
