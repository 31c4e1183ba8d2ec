"""The card's measured limits, and how anything on it is timed."""

import functools
import statistics
from typing import NamedTuple

import torch

from chairlift.kernels.devices import Cuda, Host
from chairlift.kernels.gpu.kernel_set import GpuKernels
from tests.support.engines import ON_GPU

BEYOND_CACHE = 200 << 20 if ON_GPU else 1  # bytes


class Figure(NamedTuple):
    case: str = ""
    value: float | None = None
    unit: str | None = None
    limit_share: float | None = None
    times_peer: float | None = None  # Above 1, we are faster.
    peer: str | None = None
    error: str | None = None


class Card:
    name = torch.cuda.get_device_name() if ON_GPU else "No GPU: toy sizes in Triton's interpreter"
    dtype = torch.bfloat16 if ON_GPU else torch.float16
    device = Cuda() if ON_GPU else Host()

    def kernels(self, float8_cache=False):
        return GpuKernels(self.device, self.dtype, float8_cache=float8_cache)

    def random(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=self.device.where)

    def seconds(self, *calls):
        """The mean time of a call, inside a graph. Calls on different data keep it out of the card's cache."""
        repeats = -(-10 // len(calls)) if ON_GPU else 1
        replay, times = self.kernels().record(lambda: [call() for call in calls * repeats] and None), []
        for _ in range(5 if ON_GPU else 1):
            start = self.device.mark()
            replay()
            end = self.device.mark()
            while not end.query():
                pass
            times.append(start.elapsed_time(end) / 1e3)
        return statistics.median(times) / repeats / len(calls)

    @functools.cached_property
    def bytes_per_s(self):
        source, target = self.random(2, 1 << (29 if ON_GPU else 16))
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))

    @functools.cached_property
    def flops(self):
        size = 8192 if ON_GPU else 64
        a, b, out = self.random(3, size, size)
        return 2 * size**3 / self.seconds(lambda: torch.mm(a, b.T, out=out))

    def figure(self, case, seconds, moved_bytes, flops=0):
        return Figure(case, seconds * 1e6, "µs", max(moved_bytes / self.bytes_per_s, flops / self.flops) / seconds)
