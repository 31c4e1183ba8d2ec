"""Watches the memory accesses of kernels in Triton's interpreter, which runs their programs one after another.

On a GPU the programs of a launch run in any order, or at once. So a kernel is wrong, whatever the interpreter
computes, if one program writes an address that another reads or writes. The exceptions are atomics, and data that is
handed over: its writer passes a barrier and then makes a releasing atomic, after which the other program makes an
acquiring atomic at the same address. Races between the threads of one program cannot be seen here.
"""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

BUILDER = interpreter.interpreter_builder


class MemoryFault(AssertionError):
    pass


@dataclasses.dataclass
class Access:
    kind: str  # "load", "store" or "atomic"
    program: tuple
    addresses: np.ndarray
    acquired: frozenset  # The addresses of the acquiring atomics that its program made before it.
    released: set = dataclasses.field(default_factory=set)  # The releasing ones, after a later barrier.


class Argument:
    """The elements of a tensor, which can be some columns of a wider one."""

    def __init__(self, name, tensor):
        self.name = name
        self.start = tensor.data_ptr()
        self.rows = len(tensor) if tensor.dim() > 1 else 1
        inner = tensor[0] if tensor.dim() > 1 else tensor
        last = sum((size - 1) * stride for size, stride in zip(inner.shape, inner.stride(), strict=True))
        self.row_bytes = (last + 1) * tensor.itemsize
        self.stride_bytes = max(self.row_bytes, tensor.stride(0) * tensor.itemsize if tensor.dim() > 1 else 0)

    def holds(self, addresses):
        if not 0 <= addresses[0] - self.start < self.rows * self.stride_bytes:
            return False
        row, offset = np.divmod(addresses - self.start, self.stride_bytes)
        return row.min() >= 0 and row.max() < self.rows and offset.max() < self.row_bytes


def tensors_in(name, value):
    if isinstance(value, torch.Tensor) and value.numel():
        yield Argument(name, value)
    elif isinstance(value, tuple):
        for key, each in zip(value._fields, value, strict=True):
            yield from tensors_in(f"{name}.{key}", each)


class Launch:
    """The accesses of one launch, in the order in which the interpreter made them."""

    def __init__(self, kernel, arguments):
        self.kernel = kernel
        self.arguments = [each for name, value in arguments.items() for each in tensors_in(name, value)]
        self.accesses = []
        self.start_program()

    def start_program(self):
        self._first = len(self.accesses)
        self._fenced = self._first  # This program's accesses before here are behind a barrier.
        self._acquired = frozenset()

    def barrier(self):
        self._fenced = len(self.accesses)

    def access(self, kind, pointers, mask):
        """Called before the access is made, so that a stray one does no harm."""
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        if not len(addresses):
            return addresses
        if not any(argument.holds(addresses) for argument in self.arguments):
            raise MemoryFault(f"{self.kernel}: a {kind} by program {BUILDER.grid_idx} is outside the arguments")
        self.accesses.append(Access(kind, BUILDER.grid_idx, addresses, self._acquired))
        return addresses

    def atomic(self, pointers, mask, ordering):
        addresses = set(self.access("atomic", pointers, mask).tolist())
        if "RELEASE" in ordering.name:
            for access in self.accesses[self._first : self._fenced]:
                access.released |= addresses
        if "ACQUIRE" in ordering.name:
            self._acquired |= addresses

    def check_races(self):
        for earlier, later, address in self._neighbours():
            both_atomic = earlier.kind == later.kind == "atomic"
            if earlier.program != later.program and not both_atomic and not earlier.released & later.acquired:
                name = next(each.name for each in self.arguments if each.holds(np.array([address])))
                first = f"a {earlier.kind} by program {earlier.program}"
                raise MemoryFault(f"{self.kernel}: {first} races with a {later.kind} by {later.program} in {name}")

    def _neighbours(self):
        """Each access with the write before it and the write after it at the same address, once for each pair."""
        written = [access.addresses for access in self.accesses if access.kind != "load"]
        if not written:
            return
        addresses = np.concatenate([access.addresses for access in self.accesses])
        numbers = np.repeat(np.arange(len(self.accesses)), [len(access.addresses) for access in self.accesses])
        contested = np.flatnonzero(np.isin(addresses, np.concatenate(written)))
        order = contested[np.argsort(addresses[contested], kind="stable")]
        addresses = addresses[order]
        numbers = numbers[order]

        places = np.arange(len(order))
        writes = places[np.array([access.kind != "load" for access in self.accesses])[numbers]]
        write_before = writes[np.maximum(np.searchsorted(writes, places) - 1, 0)]
        write_after = writes[np.minimum(np.searchsorted(writes, places, side="right"), len(writes) - 1)]
        earlier = np.concatenate([write_before, places])
        later = np.concatenate([places, write_after])
        same = (earlier < later) & (addresses[earlier] == addresses[later])
        earlier = earlier[same]
        later = later[same]
        _, distinct = np.unique(numbers[earlier] * len(self.accesses) + numbers[later], return_index=True)
        for first, second in zip(earlier[distinct], later[distinct], strict=True):
            yield self.accesses[numbers[first]], self.accesses[numbers[second]], addresses[first]


@contextlib.contextmanager
def before(method, observe):
    """Call `observe` with the arguments of each call to this method of the interpreter's builder."""
    original = getattr(BUILDER, method)

    def observed(*arguments, **options):
        observe(*arguments)
        return original(*arguments, **options)

    with mock.patch.object(BUILDER, method, observed):
        yield


@contextlib.contextmanager
def checked_memory():
    """Inside it, a launch fails if its programs race, or touch anything that is not one of its arguments."""
    run = interpreter.GridExecutor.__call__

    def run_checked(executor, *arguments, **named):
        launch = Launch(executor.fn.__name__, dict(zip(executor.arg_names, arguments, strict=False)) | named)
        with (
            before("set_grid_idx", lambda *_: launch.start_program()),
            before("create_barrier", launch.barrier),
            before("create_masked_load", lambda pointers, mask, *_: launch.access("load", pointers, mask)),
            before("create_masked_store", lambda pointers, _, mask, *__: launch.access("store", pointers, mask)),
            before("create_atomic_rmw", lambda _, pointers, __, mask, sem, *___: launch.atomic(pointers, mask, sem)),
        ):
            run(executor, *arguments, **named)
        launch.check_races()

    with mock.patch.object(interpreter.GridExecutor, "__call__", run_checked):
        yield


@contextlib.contextmanager
def poisoned_temporaries():
    """Inside it, `torch.empty` gives NaN or the largest integer, so that reading what nothing wrote shows."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def speed_up_interpreter():
    """Skip two kinds of work that take most of its time and change no result.

    It patches `triton.language` anew for each function that a kernel calls, and it computes an overflow check for
    each integer operation, which it then ignores.
    """
    BUILDER.options = dataclasses.replace(BUILDER.options, sanitize_overflow=False)
    run = interpreter.GridExecutor.__call__
    call = interpreter.InterpretedFunction.__call__
    patched_for = set()

    def run_afresh(executor, *arguments, **named):
        patched_for.clear()
        run(executor, *arguments, **named)

    def call_directly(function, *arguments, **named):
        in_triton = function.fn.__module__.startswith("triton.")  # Its own functions see other modules than ours do.
        if in_triton in patched_for:
            return function.rewrite()(*arguments, **named)
        patched_for.add(in_triton)
        return call(function, *arguments, **named)

    interpreter.GridExecutor.__call__ = run_afresh
    interpreter.InterpretedFunction.__call__ = call_directly
