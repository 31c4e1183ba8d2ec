"""Turns annotated Python functions into machine code, and keeps that code on disk."""

import ctypes
import hashlib
import inspect
import os
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import numba
from numba import types

Floats = Annotated[Any, types.CPointer(types.float32)]
Halves = Annotated[Any, types.CPointer(types.uint16)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Words = Annotated[Any, types.CPointer(types.int64)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels work on bare pointers, so they need no reference counts, and they cannot raise.
OPTIONS = {"error_model": "numpy", "_nrt": False}


def subroutine(function: Function) -> Function:
    """Let compiled code call the function."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function))


class Entry:
    """A function of integers and pointers, compiled to a C function or loaded from the cache."""

    def __init__(self, function: Callable[..., None]) -> None:
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = [hints[name] for name in inspect.signature(function).parameters]
        signature = types.void(*(types.int64 if hint is int else hint.__metadata__[0] for hint in parameters))
        self._code = numba.cfunc(signature, cache=True, **OPTIONS)(function)
        self.address: int = self._code.address
        self.call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(parameters))(self.address)  # Releases the GIL.


def choose_cache_folder() -> None:
    """Numba notices a change to a function's own file only, so name the cache for all the files that it may call."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    numba.config.CACHE_DIR = str(home / "chairlift" / "numba" / hashlib.sha256(sources).hexdigest()[:16])
