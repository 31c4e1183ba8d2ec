"""The machine's cores and NUMA nodes, as Linux describes them in /sys. As in Linux, a "CPU" is a hyperthread."""

import contextlib
import ctypes
import os
import platform
from pathlib import Path

FILE_SYSTEM_ROOT = Path("/")
CPUS_FOLDER = "sys/devices/system/cpu"
INTEL_EFFICIENT_CPUS_FILE = "sys/devices/cpu_atom/cpus"
INTEL_EFFICIENT_SPEED = 0.6  # An estimate of an efficient core's speed, relative to a fast core's at the same clock.

MBIND_SYSCALL_NUMBERS = {"x86_64": 237, "aarch64": 235}  # The C library has no function for this system call.
MPOL_INTERLEAVE = 3
MASK_WORD_BITS = 64


def useful_cores(root: Path = FILE_SYSTEM_ROOT) -> int:
    """How many threads the CPU kernels should have, on the CPUs that this process may use.

    A core counts once, because its hyperthreads share its arithmetic units and its path to memory. The threads get
    about equal shares of an operation, so n cores work at n times the speed of the slowest of them. Slow cores
    therefore count only if they raise that product. No thread is pinned, since Linux fills idle, fast cores first.
    """
    speeds = {_core_of(root, cpu): speed for cpu, speed in _cpu_speeds(root).items()}
    fastest_first = sorted(speeds.values(), reverse=True)
    _, count = max((count * speed, count) for count, speed in enumerate(fastest_first, start=1))
    return count


def nodes_to_interleave(root: Path = FILE_SYSTEM_ROOT) -> set[int]:
    """The NUMA nodes of this process's CPUs. Empty if there is only one, or if the user has set a memory policy."""
    links = [link for cpu in os.sched_getaffinity(0) for link in (root / CPUS_FOLDER / f"cpu{cpu}").glob("node[0-9]*")]
    nodes = {int(link.name.removeprefix("node")) for link in links}
    return nodes if len(nodes) > 1 and _memory_policy(root) == "default" else set()


def interleave(address: int, size: int, nodes: set[int]) -> None:
    """Ask Linux to take the untouched pages of a mapping from these NUMA nodes in turn.

    A refusal is ignored, because Docker forbids the call by default. Each page then lies on the node of the thread that
    first writes it.
    """
    if not nodes or platform.machine() not in MBIND_SYSCALL_NUMBERS:
        return
    words = max(nodes) // MASK_WORD_BITS + 1
    mask = (ctypes.c_uint64 * words)()
    for node in nodes:
        mask[node // MASK_WORD_BITS] |= 1 << node % MASK_WORD_BITS
    mask_bits = words * MASK_WORD_BITS + 1  # Linux reads one bit fewer than it is told to.
    syscall_number = MBIND_SYSCALL_NUMBERS[platform.machine()]
    arguments = (syscall_number, address, size, MPOL_INTERLEAVE, ctypes.addressof(mask), mask_bits, 0)
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments))


def _cpu_speeds(root: Path) -> dict[int, float]:
    """The relative speed of each CPU that this process may use."""
    cpus = sorted(os.sched_getaffinity(0))
    capacities = _read_number_per_cpu(root, cpus, "cpu_capacity")  # Linux's own estimate. Most x86 machines have none.
    if len(set(capacities.values())) > 1:
        return capacities
    clocks = _read_number_per_cpu(root, cpus, "cpufreq/cpuinfo_max_freq")
    efficient = _read_cpu_list(root / INTEL_EFFICIENT_CPUS_FILE)
    return {cpu: clock * (INTEL_EFFICIENT_SPEED if cpu in efficient else 1) for cpu, clock in clocks.items()}


def _read_number_per_cpu(root: Path, cpus: list[int], name: str) -> dict[int, float]:
    """The number in each CPU's file of this name. If any is missing, all CPUs get the same number."""
    try:
        return {cpu: float((root / CPUS_FOLDER / f"cpu{cpu}" / name).read_text()) for cpu in cpus}
    except (OSError, ValueError):
        return dict.fromkeys(cpus, 1.0)


def _core_of(root: Path, cpu: int) -> int:
    """The lowest CPU of the same physical core."""
    return min(_read_cpu_list(root / CPUS_FOLDER / f"cpu{cpu}/topology/thread_siblings_list"), default=cpu)


def _read_cpu_list(file: Path) -> set[int]:
    """Reads a list such as "0-3,8". A missing file is an empty list."""
    cpus: set[int] = set()
    with contextlib.suppress(OSError, ValueError):
        for span in file.read_text().split(","):
            first, _, last = span.partition("-")
            cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _memory_policy(root: Path) -> str:
    """The process's policy, such as "default" or "bind:0". Linux shows it on each mapping that has none of its own."""
    with contextlib.suppress(OSError, IndexError), (root / "proc/self/numa_maps").open(errors="replace") as mappings:
        return mappings.readline().split()[1]  # The first mapping is the executable.
    return "default"
