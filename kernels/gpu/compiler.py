"""Triton's entry points with their types, the folder for compiled kernels, and workarounds for Triton's bugs."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import triton

KERNELS_FOLDER = Path(__file__).parents[1]
# The hardware's limit for one thread. Unless a launch passes this limit as `maxnreg`, the assembler may spill a few
# values to memory just to round the kernel's register count down.
MAX_REGISTERS = 255

Pointer: TypeAlias = Any  # A tensor on the host, which a kernel sees as a pointer to its first element.

jit: Callable[[Callable[..., Any]], Any] = triton.jit
cdiv: Callable[[int, int], int] = triton.cdiv
next_power_of_2: Callable[[int], int] = triton.next_power_of_2


def has_wgmma_race(capability: int) -> bool:
    """Whether a compiled loop may overwrite registers that its last asynchronous matmul (`wgmma`) is still reading.

    The race occurs on Hopper (compute capability 90) before Triton 3.9 (https://github.com/triton-lang/triton/issues/9433).
    """
    version = tuple(int(number) for number in triton.__version__.split(".")[:2])
    return capability == 90 and version < (3, 9) and not triton.knobs.runtime.interpret


def use_own_cache_folder(kernels: Path = KERNELS_FOLDER) -> None:
    """Give this version of the source a folder of its own, inside Triton's cache.

    Triton's cache key leaves out constants that a kernel reads as module attributes, such as `fields.INPUTS`. After
    an upgrade that changed only such a constant, Triton would load the old machine code.
    """
    files = sorted([*kernels.glob("*.py"), *kernels.glob("gpu/**/*.py")])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    name = f"chairlift-{digest[:16]}"
    folder = Path(triton.knobs.cache.dir)
    if folder.name != name:
        triton.knobs.cache.dir = str(folder / name)


def patch_interpreter() -> None:
    """Triton 3.6's interpreter reads a loop's bound with `int` on an array, which NumPy refuses from 2.4 on."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


if triton.knobs.runtime.interpret and triton.__version__.startswith("3.6."):
    patch_interpreter()
