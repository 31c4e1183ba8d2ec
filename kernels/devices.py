"""Where tensors live: allocation, copies in both directions, and the clock."""

import contextlib
import math
import mmap
import resource
import time
from typing import Any, Protocol

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.kernels import cgroups, topology

# The most GPU memory that we attribute to CUDA's own libraries. A further fall in free memory is other processes' use.
MAX_BYTES_OUTSIDE_TORCH = 2 << 30
CUDA_GRAPH_RESERVE_BYTES = 512 << 20  # Always left free, because graphs are captured after the KV cache is allocated.


class Mark(Protocol):
    """A point in the device's queue of work, such as a `torch.cuda.Event`."""

    def query(self) -> bool:
        """Whether the device has passed this mark."""

    def synchronize(self) -> None:
        """Wait until the device has passed this mark."""

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds from here to a later mark."""


class Device(Protocol):
    """A CPU or a GPU. Only `free_bytes` and `spare_bytes` wait for the device to finish its work."""

    where: torch.device

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def stage(self, array: NDArray[Any]) -> Tensor:
        """The array as a host tensor, ready for a non-blocking copy. Once the copy is queued, the array may change."""

    def read_back(self, tensor: Tensor) -> NDArray[Any]:
        """Start a copy of the tensor to the host. The copy is complete once the device passes the next mark."""

    def mark(self) -> Mark:
        """A mark that the device passes once all the work that is queued so far is done."""

    def free_bytes(self) -> int:
        """The bytes that this process could still allocate."""

    def spare_bytes(self) -> int:
        """The share of the free bytes that the KV cache gets, if the user has not set its size."""


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    """Zeros that take address space only: a page becomes memory when it is first written.

    `huge_pages` is for memory that all threads stream through: the weights and the caches. Any thread may read any of
    those pages, so they are also spread evenly over the NUMA nodes, which lets all memory controllers work.
    """
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(1, count) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    zeros = torch.frombuffer(pages, dtype=dtype)
    if huge_pages:
        topology.interleave(zeros.data_ptr(), len(pages), topology.nodes_to_interleave())
        with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return zeros[:count].view(shape)


def usable_cores() -> int:
    """The physical cores that are worth a thread each, inside the container's quota if there is one."""
    cores = topology.useful_cores()
    quota = cgroups.cpu_limit()
    return cores if quota is None else min(cores, math.ceil(quota))


def bytes_left_under_ulimits() -> list[int]:
    """The bytes left under `ulimit -v` and `ulimit -d`. Both count mapped memory, even where it is untouched."""
    memory = psutil.Process().memory_info()
    used = {resource.RLIMIT_AS: memory.vms, resource.RLIMIT_DATA: getattr(memory, "data", 0)}  # Only Linux has `data`.
    limits = {kind: resource.getrlimit(kind)[0] for kind in used}
    return [limit - used[kind] for kind, limit in limits.items() if limit != resource.RLIM_INFINITY]


class HostMark:
    """A `Mark` on the CPU, which has passed as soon as it is made."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return

    def elapsed_time(self, end_event: "HostMark") -> float:
        return 1e3 * (end_event.time - self.time)


class Host:
    """The CPU. It has no queue: its work is complete when a call returns."""

    where = torch.device("cpu")

    def __init__(self, cache_share: float = 0.5) -> None:
        """The KV cache gets `cache_share` of the free memory, since the rest of the machine needs memory too."""
        self._cache_share = cache_share

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return lazy_zeros(shape, dtype)

    def stage(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def read_back(self, tensor: Tensor) -> NDArray[Any]:
        return tensor.numpy().copy()

    def mark(self) -> Mark:
        return HostMark()

    def free_bytes(self) -> int:
        limits = [psutil.virtual_memory().available, cgroups.memory_left(), *bytes_left_under_ulimits()]
        return max(0, min(left for left in limits if left is not None))

    def spare_bytes(self) -> int:
        return int(self._cache_share * self.free_bytes())


class Cuda:
    """The current NVIDIA GPU.

    Each copy gets a pinned buffer from torch's host allocator, which reuses a buffer only after the buffer's
    last copy has run. So preparing the next step's inputs cannot corrupt those of the step that is running.
    """

    where = torch.device("cuda")

    def __init__(self, utilization: float = 0.9) -> None:
        """`utilization` is this engine's share of the card's memory, whatever other processes hold, as in vLLM."""
        free, total = torch.cuda.mem_get_info()
        self._share_bytes = int(utilization * total)
        self._bytes_at_start = free + torch.cuda.memory_reserved()  # Free, or reserved by torch.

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
        free, _ = torch.cuda.mem_get_info()
        return free

    def spare_bytes(self) -> int:
        """The unused part of this engine's share of the card, or the free memory if that is less."""
        free = self.free_bytes()
        torch_bytes = torch.cuda.memory_reserved()
        # CUDA does not say which process holds what, so we infer our use outside torch from the fall in free memory.
        bytes_lost = self._bytes_at_start - free - torch_bytes
        bytes_outside_torch = min(max(0, bytes_lost), MAX_BYTES_OUTSIDE_TORCH)
        return min(self._share_bytes - torch_bytes - bytes_outside_torch, free - CUDA_GRAPH_RESERVE_BYTES)
