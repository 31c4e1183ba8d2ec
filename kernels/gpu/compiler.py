"""What every Triton kernel here is compiled with."""

from collections.abc import Callable
from typing import Any, TypeAlias

import triton

MOST_REGISTERS = 255  # Without this limit, the assembler spills a few registers to reach a round number.

Pointer: TypeAlias = Any  # A tensor on the host, which a kernel sees as a pointer to its first element.

jit: Callable[[Callable[..., Any]], Any] = triton.jit
cdiv: Callable[[int, int], int] = triton.cdiv
next_power_of_2: Callable[[int], int] = triton.next_power_of_2
