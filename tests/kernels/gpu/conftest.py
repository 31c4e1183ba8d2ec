import pytest
import torch

from chairlift.kernels.devices import Cuda, Host
from chairlift.kernels.gpu.kernel_set import GpuKernels
from chairlift.kernels.gpu.tiles import Chip
from tests.support.engines import ON_GPU


@pytest.fixture
def kernels_for():
    """Makes 16-bit kernels that share out their work as if the chip had this many multiprocessors.

    In the interpreter they can also take another chip's code. A real GPU always takes its own.
    """
    torch.manual_seed(0)

    def make(multiprocessors=3, capability=90, float8_cache=False, tile_table=None):
        if ON_GPU:
            chip = Chip(Chip.current().capability, multiprocessors)
            return GpuKernels(Cuda(), torch.bfloat16, chip, float8_cache, tile_table)
        return GpuKernels(Host(), torch.float16, Chip(capability, multiprocessors), float8_cache, tile_table)

    return make


@pytest.fixture
def kernels(kernels_for):
    return kernels_for()
