"""The card's measured limits, and how anything on it is timed."""

import functools
import gc
import itertools
import statistics

import torch

from chairlift.kernels.devices import Cuda, Host
from chairlift.kernels.gpu.kernel_set import INTERPRETED_CHIP, GpuKernels
from chairlift.kernels.gpu.tiles import Chip
from tests.support.engines import ON_GPU

BEYOND_CACHE_BYTES = 200 << 20


def sized(real, toy):
    """The interpreter is far too slow for real sizes."""
    return real if ON_GPU else toy


DTYPE = sized(torch.bfloat16, toy=torch.float16)


def card_name():
    return torch.cuda.get_device_name() if ON_GPU else "No GPU: toy sizes in Triton's interpreter"


def current_chip():
    return Chip.current() if ON_GPU else INTERPRETED_CHIP


def copies_beyond_cache(size):
    """How many copies of this many bytes keep a loop over them out of the card's L2 cache."""
    return sized(int(-(-BEYOND_CACHE_BYTES // size)), toy=1)


def copies_of(tensor):
    return [tensor.clone() for _ in range(copies_beyond_cache(tensor.nbytes))]


def random_tensor(device, *shape):
    return torch.randn(shape, dtype=DTYPE, device=device.where)


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


class EagerKernels(GpuKernels):
    """These record no graphs, so setting a layer up launches nothing, and its replay is a plain call."""

    def record(self, operations):
        return operations


class Card:
    """It touches the GPU only when a case first needs it."""

    @functools.cached_property
    def device(self):
        return Cuda() if ON_GPU else Host()

    def kernels(self, float8_cache=False, tile_table=None):
        return EagerKernels(self.device, DTYPE, float8_cache=float8_cache, tile_table=tile_table)

    def random(self, *shape):
        return random_tensor(self.device, *shape)

    def raise_if_spoiled(self):
        """After an illegal address or a failed graph capture, nothing more can be run in this process."""
        self.random(1).item()

    def seconds(self, calls):
        """The mean time of a call, inside a graph.

        The replays are queued without a wait between them. An idle card would count the time that the host takes to
        launch a graph, which is as long as several small kernels.
        """
        calls = calls * sized(-(-10 // len(calls)), toy=1)

        def call_all():
            for call in calls:
                call()

        replay = self._recorder.record(call_all)
        marks = [self.device.mark()]
        for _ in range(sized(9, toy=1)):
            replay()
            marks.append(self.device.mark())
        marks[-1].synchronize()
        times = [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]
        return statistics.median(times) / len(calls)

    @functools.cached_property
    def bytes_per_s(self):
        source, target = self.random(2, sized(1 << 29, toy=1 << 16))
        return 2 * source.nbytes / self.seconds([lambda: target.copy_(source)])

    @functools.cached_property
    def flops(self):
        size = sized(8192, toy=64)
        a, b, out = self.random(3, size, size)
        return 2 * size**3 / self.seconds([lambda: torch.mm(a, b.T, out=out)])

    @functools.cached_property
    def _recorder(self):
        """One for all timings, since no graph may be destroyed while another is used."""
        return GpuKernels(self.device, DTYPE)
