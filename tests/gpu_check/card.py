"""The card's measured limits, how anything on it is timed, and how a result is compared."""

import functools
import statistics

import torch

from chairlift.kernels.devices import Cuda, Host
from chairlift.kernels.gpu.kernel_set import GpuKernels
from tests.gpu_check.figures import Figure
from tests.support.engines import ON_GPU

BEYOND_CACHE_BYTES = 200 << 20
ROUNDINGS = 4  # The error that a result may have, in units of its format's precision.


def sized(real, toy):
    """The interpreter is far too slow for real sizes."""
    return real if ON_GPU else toy


def card_name():
    return torch.cuda.get_device_name() if ON_GPU else "No GPU: toy sizes in Triton's interpreter"


def copies_beyond_cache(size):
    """How many copies of this many bytes keep a loop over them out of the card's L2 cache."""
    return sized(-(-BEYOND_CACHE_BYTES // size), toy=1)


class Card:
    def __init__(self):
        self.dtype = sized(torch.bfloat16, toy=torch.float16)
        self.device = Cuda() if ON_GPU else Host()
        self._recorder = self.kernels()  # One for all timings, since no graph may be destroyed while another is used.

    def kernels(self, float8_cache=False):
        return GpuKernels(self.device, self.dtype, float8_cache=float8_cache)

    def random(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=self.device.where)

    def seconds(self, *calls):
        """The mean time of a call, inside a graph."""
        calls *= sized(-(-10 // len(calls)), toy=1)

        def call_all():
            for call in calls:
                call()

        replay = self._recorder.record(call_all)
        times = []
        for _ in range(sized(5, toy=1)):
            start = self.device.mark()
            replay()
            end = self.device.mark()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        return statistics.median(times) / len(calls)

    def compare(self, actual, expected):
        """A row's error is relative to its length: a long context's outputs are small, and so are its faults."""
        expected = expected.double()
        errors = (actual.to(expected) - expected).norm(dim=-1) / expected.norm(dim=-1)
        worst = float(errors.nan_to_num(torch.inf).max())
        if worst > ROUNDINGS * torch.finfo(self.dtype).eps:
            raise AssertionError(f"a row differs from torch's by {worst:.1%}")

    @functools.cached_property
    def bytes_per_s(self):
        source, target = self.random(2, sized(1 << 29, toy=1 << 16))
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))

    @functools.cached_property
    def flops(self):
        size = sized(8192, toy=64)
        a, b, out = self.random(3, size, size)
        return 2 * size**3 / self.seconds(lambda: torch.mm(a, b.T, out=out))

    def figure(self, case, seconds, moved_bytes, flops=0, peer=None, peer_seconds=None):
        least_seconds = max(moved_bytes / self.bytes_per_s, flops / self.flops)
        return Figure(
            case=case,
            value=seconds * 1e6,
            unit="µs",
            limit_share=least_seconds / seconds,
            times_peer=peer_seconds / seconds if peer_seconds else None,
            peer=peer if peer_seconds else None,
        )
