"""A loop of nothing but one dot-product instruction. `bin/cpu_rates.py` times it to find the peak rate."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from chairlift.kernels.cpu.codegen.compiler import named_for
from chairlift.kernels.cpu.codegen.instructions import Dot, InstructionSet, Term
from chairlift.kernels.cpu.codegen.intrinsics import FLOAT, INT32, INT64, instruction
from chairlift.kernels.cpu.codegen.loops import count_down, pin
from chairlift.kernels.cpu.codegen.signature import Floats


def independent_sums(instructions: InstructionSet) -> int:
    """How many accumulators the loop uses: enough that no instruction waits for an earlier one's result."""
    return instructions.registers * 3 // 4


def peak_kernel(instructions: InstructionSet, dot: Dot) -> Callable[..., None]:
    """For each work item from `begin` to `end`, the kernel runs the instruction `iterations` times on each sum."""
    ints = ir.VectorType(INT32, instructions.lanes)
    sum_type = ints if dot.arithmetic.integer else ir.VectorType(FLOAT, instructions.lanes)
    constraint = instructions.constraint or "x"  # How inline assembly asks for a vector register.

    @instruction(types.void, types.int64)
    def repeat(builder: Any, iterations: Any) -> None:
        factor = pin(builder, ints(None), constraint)
        sums = [cgutils.alloca_once_value(builder, sum_type(None)) for _ in range(independent_sums(instructions))]
        with count_down(builder, iterations, INT64(1)):
            for pair in zip(sums[::2], sums[1::2], strict=True):
                results = dot.emit(builder, [Term(builder.load(total), factor, factor) for total in pair])
                for total, result in zip(pair, results, strict=True):
                    builder.store(pin(builder, result, constraint), total)

    def peak(begin: int, end: int, part: int, scratch: Floats, iterations: int) -> None:
        repeat((end - begin) * iterations)

    return named_for(f"{instructions.name}_{dot.mnemonic}", peak)
