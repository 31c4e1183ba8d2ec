"""Records calls of kernels for later replay, as a CUDA graph does on a GPU. Each call is checked as it is recorded."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from chairlift.kernels.cpu.codegen.cache import CacheFolder
from chairlift.kernels.cpu.codegen.compiler import CompiledFunction
from chairlift.kernels.cpu.codegen.signature import Signature
from chairlift.kernels.cpu.layouts import CACHE_LINE
from chairlift.kernels.cpu.program import MAX_ARGUMENTS, Grid, Operation, Program
from chairlift.kernels.cpu.team import ThreadTeam
from chairlift.kernels.devices import lazy_zeros
from chairlift.kernels.interface import Replay
from chairlift.kernels.weight_format import LONGEST_GROUP, round_up

Kernel = Callable[..., None]
Argument = int | float | Tensor | None

TASK_PARAMETERS = 4  # Every kernel starts with begin, end, part and scratch, which give a thread its task. See `Grid`.
ROWS_IN_A_TASK = 8  # The task size for an operation that does little work on each row.
ALL_ROWS = 1 << 30  # A task size so large that the rows are never divided among tasks.


def padded_matrix(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """A matrix of zeros whose rows are padded, so that kernels can read and write whole vectors, panels and groups."""
    stride = round_up(width, LONGEST_GROUP) + 2 * CACHE_LINE // dtype.itemsize
    return lazy_zeros((rows, stride), dtype)[:, :width]


class Recorder:
    def __init__(self, threads: int) -> None:
        self._cache_folder = CacheFolder()
        self.team = ThreadTeam(threads, self._cache_folder)
        self._compiled = functools.cache(self._compile)
        self._temporaries: dict[tuple[str, int, int, torch.dtype], Tensor] = {}
        self._scratch_floats = 0  # The size only grows, so that programs share their scratch memory.
        # A recording is a list of segments: programs (kernel calls that run without Python), and Python functions.
        self._segments: list[Any] = []
        self._operations: list[Operation] = []

    def record(self, operations: Callable[[], None]) -> Replay:
        """Call `operations`, and return a function that replays the kernel calls that it added."""
        self._segments = []
        self._operations = []
        operations()
        self._end_program()
        first: Replay = self._segments[0]
        rest = self._segments[1:]
        self._segments = []

        def replay(meanwhile: Callable[[], None] | None = None) -> None:
            first(meanwhile)  # `meanwhile` is other work to do while the first program runs.
            for segment in rest:
                segment()

        return replay if rest else first

    def add(self, kernel: Kernel, grid: Grid, /, **arguments: Argument) -> None:
        """Add a call of the kernel to the recording. Raises TypeError if the arguments do not fit its signature."""
        self._operations.append(self._operation(kernel, grid, arguments))
        self._scratch_floats = max(self._scratch_floats, grid.scratch_floats)

    def add_python(self, function: Callable[[], object]) -> None:
        self._end_program()
        self._segments.append(function)

    def run_now(self, kernel: Kernel, grid: Grid, /, **arguments: Argument) -> None:
        """Call the kernel on all threads, outside any recording."""
        self.team.run(self._program([self._operation(kernel, grid, arguments)], grid.scratch_floats))

    def temporary(self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A matrix for use within one `Kernels` method. Callers that give the same name and shape share it."""
        key = (name, rows, width, dtype)
        if key not in self._temporaries:
            self._temporaries[key] = padded_matrix(rows, width, dtype)
        return self._temporaries[key]

    def _compile(self, kernel: Kernel) -> tuple[CompiledFunction, Signature]:
        code = CompiledFunction(kernel, self._cache_folder)
        parameters = dict(list(code.parameters.items())[TASK_PARAMETERS:])
        if len(parameters) > MAX_ARGUMENTS:
            raise TypeError(f"{kernel.__name__} has more than {MAX_ARGUMENTS} parameters after `scratch`")
        return code, Signature(kernel.__name__, parameters)

    def _operation(self, kernel: Kernel, grid: Grid, arguments: Mapping[str, Argument]) -> Operation:
        if grid.count.dtype != torch.int32:
            raise TypeError(f"{kernel.__name__}: the grid's count must be torch.int32, not {grid.count.dtype}")
        code, signature = self._compiled(kernel)
        return Operation(kernel.__name__, code.address, grid, signature.to_words(arguments), keep_alive=arguments)

    def _end_program(self) -> None:
        program = self._program(self._operations, self._scratch_floats)
        self._segments.append(functools.partial(self.team.run, program))
        self._operations = []

    def _program(self, operations: list[Operation], scratch_floats: int) -> Program:
        # A matrix without columns would have no address.
        scratch = self.temporary("scratch", self.team.threads, max(1, scratch_floats))
        return Program(operations, scratch)


def fixed_count(count: int) -> Tensor:
    """The `Grid.count` of a grid whose number of items never changes."""
    return torch.tensor([count], dtype=torch.int32)
