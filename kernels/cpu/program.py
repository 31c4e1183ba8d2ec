"""Replays a recorded list of operations on a team of threads, without returning to Python in between.

An operation is cut into tasks, and all tasks of a program are numbered in order. A thread takes the next number, waits
until the earlier operations are complete, and runs that task. So a thread that the system holds up delays only the
task that it has, and the result does not depend on who ran what.
"""

import contextlib
import math
import os
import platform
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import psutil
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from chairlift.kernels.cpu.codegen.compiler import Entry, Floats, Words
from chairlift.kernels.cpu.codegen.vectors import INT32, INT64, call, instruction

# An operation's words: its C function, the address of its live row count, the rows of a task, the parts that each
# group of rows is cut into, the row count up to which it is skipped, then its arguments. The function is called with
# (begin, end, part, scratch, *arguments).
FUNCTION, LIVE, TASK_ROWS, PARTS, SKIP_UP_TO, ARGUMENTS = range(6)
WORDS = 27
# A run's words: two counters, each on a cache line of its own, then the task number at which each operation ends.
TAKEN, DONE, ENDS = 0, 16, 32
SPINS_BEFORE_YIELD = 1000

read_count = instruction(types.int32, types.int64)(lambda b, address: b.load(b.inttoptr(address, INT32.as_pointer())))
increment = instruction(types.int64, None)(lambda b, counter: b.atomic_rmw("add", counter, INT64(1), "acq_rel"))
observe = instruction(types.int64, None)(lambda b, counter: b.load_atomic(counter, "acquire", 8))
yield_cpu = instruction(types.int32)(lambda b: call(b, "sched_yield", INT32))


@instruction(types.void)
def pause(builder: Any) -> None:
    if platform.machine() == "x86_64":
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void, None, types.int64, types.int64, types.int64, None)
def run_task(builder: Any, operation: Any, *leading: Any) -> None:
    """Every argument is one word, and a C function ignores those beyond its own, so one call fits all."""
    words = [builder.load(builder.gep(operation, [INT64(index)])) for index in range(WORDS)]
    arguments = [*leading, *words[ARGUMENTS:]]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(words[FUNCTION], signature.as_pointer()), arguments)


def number_tasks(program: Words, length: int, run: Words) -> None:
    total = 0
    for index in range(length):
        operation = program + index * WORDS
        rows = read_count(operation[LIVE])
        if rows > operation[SKIP_UP_TO]:
            total += (rows + operation[TASK_ROWS] - 1) // operation[TASK_ROWS] * operation[PARTS]
        run[ENDS + index] = total


def work(program: Words, length: int, run: Words, scratch: Floats, stay_to_the_end: int) -> None:
    index, first, total = 0, 0, run[ENDS + length - 1]
    while True:
        task = increment(run + TAKEN)
        if task >= total and not stay_to_the_end:
            return
        while index < length and task >= run[ENDS + index]:
            index, first = index + 1, run[ENDS + index]
        spins = 0
        while observe(run + DONE) < first:
            spins += 1
            if spins < SPINS_BEFORE_YIELD:
                pause()
            else:
                yield_cpu()
        if task >= total:
            return
        operation = program + index * WORDS
        rows, parts = read_count(operation[LIVE]), operation[PARTS]
        group, groups = (task - first) // parts, (run[ENDS + index] - first) // parts
        run_task(operation, rows * group // groups, rows * (group + 1) // groups, (task - first) % parts, scratch)
        increment(run + DONE)


def usable_cores() -> int:
    """The physical cores that this process may run on, inside its container's quota if it has one."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores: int = min(allowed, psutil.cpu_count(logical=False) or logical)
    with contextlib.suppress(OSError, ValueError):  # No control group, or a quota of "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


class Team:
    """The calling thread and its helpers. Helpers sleep between runs."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._number_tasks, self._work = Entry(number_tasks), Entry(work)
        self._calls: SimpleQueue[tuple[tuple[int, ...], NDArray[np.int64]]] = SimpleQueue()
        self._run = np.zeros(ENDS, np.int64)
        for _ in range(threads - 1):
            threading.Thread(target=self._help, daemon=True).start()

    def run(self, program: "Program", meanwhile: Callable[[], None] | None) -> None:
        self._run = run = np.zeros(ENDS + program.length, np.int64)  # New, since a helper may wake after its run.
        arguments = program.address, program.length, run.ctypes.data
        self._number_tasks.call(*arguments)
        for scratch in program.scratches[1 : run.item(-1)]:
            self._calls.put(((*arguments, scratch, False), run))
        if meanwhile:
            meanwhile()
        self._work.call(*arguments, program.scratches[0], True)

    def progress(self) -> int:
        return self._run.item(DONE)

    def _help(self) -> None:
        while True:
            arguments, _keep_alive = self._calls.get()
            self._work.call(*arguments)


class Program:
    """Operations as [operations, WORDS], and a row of scratch for each thread."""

    def __init__(self, team: Team, words: NDArray[np.int64], scratch: NDArray[np.float32], operands: object) -> None:
        self._team, self._keep_alive = team, (words, scratch, operands)
        self.address, self.length = words.ctypes.data, len(words)
        self.scratches = [row.ctypes.data for row in scratch]

    def __call__(self, meanwhile: Callable[[], None] | None = None) -> None:
        self._team.run(self, meanwhile)
