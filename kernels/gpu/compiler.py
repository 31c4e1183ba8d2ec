"""What every Triton kernel here is compiled with."""

from collections.abc import Callable
from typing import Any

import triton

MOST_REGISTERS = 255  # Told nothing, the assembler spills a few to reach a round number.

jit: Callable[[Callable[..., Any]], Any] = triton.jit
