"""The types of a kernel's parameters, and the check of its arguments against them.

A compiled kernel takes every argument as one 64-bit machine word, and cannot notice a wrong argument itself.
"""

import inspect
import struct
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from numba import types
from torch import Tensor


def describe(value: object) -> str:
    return f"a tensor of {value.dtype}" if isinstance(value, Tensor) else repr(value)


class Integer:
    """A parameter that is annotated `int` or `bool`."""

    numba_type = types.int64

    def to_word(self, value: object) -> int:
        if not isinstance(value, int):
            raise TypeError(f"must be an integer, not {describe(value)}")
        return value


class RowStride(Integer):
    """A parameter that holds a tensor's row stride, in elements."""


class Float32Bits:
    """A parameter that is annotated `FloatBits`."""

    numba_type = types.int64

    def to_word(self, value: object) -> int:
        if not isinstance(value, int | float):
            raise TypeError(f"must be a number, not {describe(value)}")
        bits: int = struct.unpack("i", struct.pack("f", value))[0]
        return bits


@dataclass(frozen=True)
class Pointer:
    element: Any  # The Numba type that it points to.
    dtype: torch.dtype  # The type of the tensors that it may point into.
    optional: bool = False  # Whether None is allowed, which becomes a null pointer.

    @property
    def numba_type(self) -> Any:
        return types.CPointer(self.element)

    def to_word(self, value: object) -> int:
        if value is None and self.optional:
            return 0
        if not isinstance(value, Tensor) or value.dtype != self.dtype:
            raise TypeError(f"must be a tensor of {self.dtype}, not {describe(value)}")
        if not value.is_cpu:
            raise TypeError(f"must be on the CPU, not on {value.device}")
        if value.stride(-1) != 1 and value.shape[-1] > 1:
            raise TypeError("must be contiguous in its last dimension")
        return value.data_ptr()


# Annotations for pointers, named after what they point to.
Bytes = Annotated[Any, Pointer(types.int8, torch.int8)]
OptionalBytes = Annotated[Any, Pointer(types.int8, torch.int8, optional=True)]
Ints = Annotated[Any, Pointer(types.int32, torch.int32)]
Longs = Annotated[Any, Pointer(types.int64, torch.int64)]
Floats = Annotated[Any, Pointer(types.float32, torch.float32)]
OptionalFloats = Annotated[Any, Pointer(types.float32, torch.float32, optional=True)]
# Numba has no float16 on a CPU, so kernels handle its bits.
Float16s = Annotated[Any, Pointer(types.uint16, torch.float16)]

FloatBits = Annotated[int, Float32Bits()]
"""The caller gives a float. The kernel receives its bits as an integer, and converts them with `float_of_bits`."""

Stride = Annotated[int, RowStride()]
"""Callers omit this argument: a parameter `x_stride` gets the row stride of the tensor that is given for `x`."""

ParameterType = Integer | Float32Bits | Pointer


def parameter_types(function: Callable[..., None]) -> dict[str, ParameterType]:
    """The type of each parameter by its name, in the order of the signature."""
    hints = typing.get_type_hints(function, include_extras=True)
    return {
        name: Integer() if hints[name] in (int, bool) else hints[name].__metadata__[0]
        for name in inspect.signature(function).parameters
    }


class Signature:
    """Turns keyword arguments into the words that a function is called with."""

    def __init__(self, name: str, parameters: Mapping[str, ParameterType]) -> None:
        self._name = name
        self._parameters = parameters
        self._keywords = {keyword for keyword, kind in parameters.items() if not isinstance(kind, RowStride)}

    def to_words(self, arguments: Mapping[str, object]) -> list[int]:
        """The words, in the order of the parameters. Raises TypeError for a missing, unexpected or wrong argument."""
        if missing := self._keywords - arguments.keys():
            raise TypeError(f"{self._name} is missing {', '.join(sorted(missing))}")
        if unexpected := arguments.keys() - self._keywords:
            raise TypeError(f"{self._name} does not take {', '.join(sorted(unexpected))}")
        words = []
        for keyword, kind in self._parameters.items():
            if isinstance(kind, RowStride):
                matrix = arguments[keyword.removesuffix("_stride")]
                words.append(matrix.stride(0) if isinstance(matrix, Tensor) else 0)
                continue
            try:
                words.append(kind.to_word(arguments[keyword]))
            except TypeError as error:
                raise TypeError(f"{self._name}: {keyword} {error}") from None
        return words
