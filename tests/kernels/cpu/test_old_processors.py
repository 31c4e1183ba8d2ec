"""Kernels run on x86 without AVX, FMA or F16C. Many virtual machines report such a processor by default."""

import os
import subprocess
import sys

import numpy as np
import pytest

from chairlift.kernels.cpu.codegen.cache import CacheFolder
from chairlift.kernels.cpu.codegen.compiler import CompiledFunction
from chairlift.kernels.cpu.codegen.intrinsics import as_shorts, from_float16
from chairlift.kernels.cpu.codegen.signature import Floats
from chairlift.kernels.cpu.codegen.vectors import fma, load, store_float16

NEHALEM = {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+sse4.2,-avx,-f16c,-fma"}


def square_plus_first(x: Floats, first: int, out: Floats) -> None:
    """`first` is the address of a float16, and `out` gets float16 too."""
    store_float16(out, fma(load(x), load(x), from_float16(as_shorts(first)[0])))


def check_in_this_process():
    x = np.arange(16, dtype=np.float32) / 3
    first = np.array([-2.5], np.float16)
    out = np.zeros(16, np.float16)
    CompiledFunction(square_plus_first, CacheFolder()).call(x.ctypes.data, first.ctypes.data, out.ctypes.data)
    np.testing.assert_array_equal(out, (x * x - 2.5).astype(np.float16))


@pytest.mark.slow
def test_code_for_nehalem_converts_float16_and_multiplies(tmp_path):
    """This machine executes the code that Numba compiles for that processor."""
    environment = os.environ | NEHALEM | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    check_in_this_process()
