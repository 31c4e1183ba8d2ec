"""Prints this CPU's float32 operations and bytes a second, as the best that our product reaches on each by itself.

It is a process of its own, because only executors load torch.
"""

import timeit

import torch

from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.interface import Rows

INPUTS = 512


def rate(kernels: CpuKernels, rows: int, outputs: int, repeats: int) -> float:
    """Weights that are multiplied by each row, in a second."""
    linear, live = kernels.pack([torch.ones(outputs, INPUTS, dtype=torch.bfloat16)], []), torch.tensor([rows]).int()
    x, out = (Rows(kernels.matrix(rows, width, torch.float32).fill_(1), live) for width in (INPUTS, outputs))
    replay = kernels.record(lambda: kernels.project(x, linear, out))
    return outputs * INPUTS / min(timeit.repeat(replay, number=1, repeat=repeats))


if __name__ == "__main__":
    torch.set_num_threads(1)
    cpu = CpuKernels()
    print(2 * 960 * rate(cpu, rows=960, outputs=4096, repeats=15), 2 * rate(cpu, rows=1, outputs=1 << 19, repeats=30))
