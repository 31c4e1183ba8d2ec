"""Where tensors live: allocation, copies in both directions, and the clock."""

import contextlib
import math
import mmap
import time
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor


class Mark(Protocol):
    """A point in the device's queue of work. `torch.cuda.Event` is one."""

    def query(self) -> bool:
        """Whether the device has passed it."""

    def synchronize(self) -> None:
        """Wait until it has."""

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds from here to a later mark."""


class Device(Protocol):
    """Only the two that measure memory wait for the device."""

    where: torch.device

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def stage(self, array: NDArray[Any]) -> Tensor:
        """The array as a host tensor that a non-blocking copy can read. The array may then be rewritten."""

    def read_back(self, tensor: Tensor) -> NDArray[Any]:
        """A copy, which is complete once the device passes the next mark."""

    def mark(self) -> Mark: ...

    def free_bytes(self) -> int:
        """What this process could still allocate."""

    def spare_bytes(self) -> int:
        """What the KV cache takes, unless it is given a size."""


def untouched(shape: tuple[int, ...], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    """Zeros that take address space only: a page becomes memory when it is first written."""
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(1, count) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)[:count].view(shape)


class HostMark:
    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return

    def elapsed_time(self, end_event: "HostMark") -> float:
        return 1e3 * (end_event.time - self.time)


class Host:
    """The CPU. Its work is done by the time that the call returns."""

    where = torch.device("cpu")

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return untouched(shape, dtype)

    def stage(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def read_back(self, tensor: Tensor) -> NDArray[Any]:
        return tensor.numpy().copy()

    def mark(self) -> Mark:
        return HostMark()

    def free_bytes(self) -> int:
        free: int = psutil.virtual_memory().available
        group = Path("/sys/fs/cgroup")
        with contextlib.suppress(OSError, ValueError):  # No control group, or a limit of "max".
            used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            free = min(free, int((group / "memory.max").read_text()) - int(used["anon"]))
        return free

    def spare_bytes(self) -> int:
        """Half of what is free: the rest of the machine needs memory too."""
        return self.free_bytes() // 2


class Cuda:
    """The current NVIDIA GPU.

    Each copy gets a pinned buffer from torch's host allocator, which hands a buffer out again only after the copy
    that used it has run. So preparing the next step cannot corrupt the one in flight.
    """

    where = torch.device("cuda")

    def __init__(self, utilization: float = 0.9) -> None:
        self._utilization = utilization

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.where)

    def stage(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).pin_memory()

    def read_back(self, tensor: Tensor) -> NDArray[Any]:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return copy.copy_(tensor, non_blocking=True).numpy()

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def free_bytes(self) -> int:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def spare_bytes(self) -> int:
        return int(self.free_bytes() - torch.cuda.mem_get_info()[1] * (1 - self._utilization))
