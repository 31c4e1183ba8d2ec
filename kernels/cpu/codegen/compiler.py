"""Turns annotated Python functions into machine code, and keeps that code on disk."""

import ctypes
import hashlib
import inspect
import os
import re
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import numba
from llvmlite import binding
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

Bytes = Annotated[Any, types.CPointer(types.int8)]
Floats = Annotated[Any, types.CPointer(types.float32)]
Halves = Annotated[Any, types.CPointer(types.uint16)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Words = Annotated[Any, types.CPointer(types.int64)]

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels work on bare pointers, so they need no reference counts, and they cannot raise.
OPTIONS = {"error_model": "numpy", "_nrt": False}
ARM_FEATURES = {"asimddp": "dotprod", "bf16": "bf16"}  # Linux's names, and LLVM's.


def host_features() -> str:
    """In LLVM's form. LLVM does not look for Arm's dot products itself."""
    features: str = binding.get_host_cpu_features().flatten()
    if "+neon" not in features:
        return features
    flags = Path("/proc/cpuinfo").read_text().split()
    return ",".join([features, *(f"+{name}" for flag, name in ARM_FEATURES.items() if flag in flags)])


# Numba reads this when the first function is handed to it.
HOST_FEATURES = numba.config.CPU_FEATURES = numba.config.CPU_FEATURES or host_features()


def subroutine(function: Function) -> Function:
    """Let compiled code call the function."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function))


def named_for(variant: str, function: Function) -> Function:
    """Numba names cache files and machine code after the function, so each variant needs a name of its own."""
    function.__qualname__ = re.sub(r"\W", "_", f"{function.__name__}_{variant}")
    return function


class CacheByName(FunctionCache):  # type: ignore[misc]
    """Numba's own key holds a closure's pickled values, which differ between runs. Here the name says it all."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple()

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Numba would first import all that it can compile, which takes longer than loading every kernel."""
        return self._load_overload(signature, target_context)


class Entry:
    """A function of integers and pointers, compiled to a C function or loaded from the cache."""

    def __init__(self, function: Callable[..., None]) -> None:
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = [hints[name] for name in inspect.signature(function).parameters]
        signature = types.void(*(types.int64 if hint is int else hint.__metadata__[0] for hint in parameters))
        self._code = CFunc(function, (signature.args, signature.return_type), locals={}, options=dict(OPTIONS))
        self._code._cache = CacheByName(function)
        self._code.compile()
        self.address: int = self._code.address
        self.call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(parameters))(self.address)  # Releases the GIL.


def choose_cache_folder() -> None:
    """Numba notices a change to a function's own file only, so name the cache for all the files that it may call."""
    kernels = Path(__file__).parents[2]
    files = sorted([*kernels.glob("*.py"), *kernels.glob("cpu/**/*.py")])
    sources = b"".join(path.read_bytes() for path in files)
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    numba.config.CACHE_DIR = str(home / "chairlift" / "numba" / hashlib.sha256(sources).hexdigest()[:16])
