"""Turns annotated Python functions into machine code, with Numba."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import register_jitable

from chairlift.kernels.cpu.codegen.cache import CacheFolder, FunctionCache
from chairlift.kernels.cpu.codegen.signature import parameter_types

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels work on bare pointers, so they need no reference counts, and they cannot raise.
OPTIONS = {"error_model": "numpy", "_nrt": False}
NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
ARM_FEATURES = {"asimddp": "dotprod", "bf16": "bf16"}  # Maps Linux's name for a feature to LLVM's.


def host_features() -> str:
    """The processor's features, as in "+avx2,-avx512f". LLVM does not detect Arm's dot products, so we add them."""
    features: str = binding.get_host_cpu_features().flatten()
    if "+neon" not in features:
        return features
    flags = Path("/proc/cpuinfo").read_text().split()
    return ",".join([features, *(f"+{name}" for flag, name in ARM_FEATURES.items() if flag in flags)])


HOST_FEATURES: str = numba.config.CPU_FEATURES or host_features()
# Numba reads this setting when it first decorates a function. Importing a kernel does that, so we must set it now.
numba.config.CPU_FEATURES = HOST_FEATURES
HOST_HAS_FMA = "-fma" not in HOST_FEATURES.split(",")  # Only old x86 processors, and some virtual ones, lack it.


def load_float16_routines() -> None:
    """On x86 without F16C, LLVM converts float16 by calling libgcc. A kernel would crash if libgcc were not loaded."""
    binding.load_library_permanently("libgcc_s.so.1")
    if not hasattr(ctypes.CDLL("libgcc_s.so.1"), "__extendhfsf2"):
        raise RuntimeError("This processor has no F16C instructions, so the CPU kernels need libgcc 12 or later.")


if "-f16c" in HOST_FEATURES.split(","):
    load_float16_routines()


def subroutine(function: Function) -> Function:
    """Compile a function that only compiled code can call. LLVM decides whether to inline it."""
    return cast(Function, numba.njit(**NO_WRAPPERS, **OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Like `subroutine`, but the body is always copied into the caller."""
    return cast(Function, numba.njit(inline="always", **NO_WRAPPERS, **OPTIONS)(function))


def also_compiled(function: Function) -> Function:
    """Let both Python and compiled code call the function."""
    return cast(Function, register_jitable(**OPTIONS)(function))


def named_for(variant: str, function: Function) -> Function:
    """Rename one specialization of a function, because machine code and its cache file are known by that name."""
    function.__qualname__ = re.sub(r"\W", "_", f"{function.__name__}_{variant}")
    return function


class CompiledFunction:
    """A function of integers and pointers, compiled to a C function or read from the cache."""

    def __init__(self, function: Callable[..., None], cache_folder: CacheFolder) -> None:
        self.parameters = parameter_types(function)
        numba_types = tuple(kind.numba_type for kind in self.parameters.values())
        self._code = CFunc(function, (numba_types, types.void), locals={}, options=dict(OPTIONS))
        self._code._cache = FunctionCache(cache_folder, function)
        self._code.compile()
        self.address: int = self._code.address
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(numba_types))
        self.call = prototype(self.address)  # A call through ctypes releases the GIL.
