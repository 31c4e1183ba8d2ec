"""Measures this CPU's peak FLOP/s for a weight format, and its memory bandwidth, and prints them as JSON.

Usage: python -m chairlift.bin.cpu_rates FORMAT DTYPE, where FORMAT is a dtype, a `--quantize` value or a GGUF type, and
DTYPE is the value of `--dtype`. This runs in its own process, so that the calling command need not load torch.
"""

import sys
import timeit

import msgspec
import torch

from chairlift.engine.benchmark.limits import Rates
from chairlift.engine.model.dense_formats import DenseFormats
from chairlift.engine.weights.readers.gguf.blocks import LAYOUTS
from chairlift.kernels.cpu.codegen.instructions import Dot, InstructionSet, host_instructions
from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.cpu.kv_cache import KvFormat
from chairlift.kernels.cpu.layouts import choose_layout
from chairlift.kernels.cpu.peak import independent_sums, peak_kernel
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import fixed_count
from chairlift.kernels.interface import Rows
from chairlift.kernels.weight import Weight

ITEMS = 1024  # The work items that the threads divide.
ITEMS_PER_TASK = 4
ITERATIONS = 10_000  # Iterations of the kernel for each item.

# A float32 matrix of this shape has a gigabyte, which no cache holds.
MATRIX_INPUTS = 2048
MATRIX_OUTPUTS = 1 << 17


def peak_flops(kernels: CpuKernels, instructions: InstructionSet, dot: Dot) -> float:
    """The highest FLOP/s that all cores reach with this instruction, on registers alone."""
    kernel = peak_kernel(instructions, dot)
    grid = Grid(fixed_count(ITEMS), ITEMS_PER_TASK)
    replay = kernels.record(lambda: kernels.recorder.add(kernel, grid, iterations=ITERATIONS))
    seconds = min(timeit.repeat(replay, number=1, repeat=15))
    instructions_run = ITEMS * ITERATIONS * independent_sums(instructions)
    # `depth` is how many products one instruction adds to each lane.
    multiply_adds = instructions_run * instructions.lanes * dot.arithmetic.depth
    return 2 * multiply_adds / seconds


def bytes_per_second(kernels: CpuKernels) -> float:
    """The memory bandwidth, measured with one row times a float32 matrix, which needs almost no arithmetic."""
    linear = kernels.pack([Weight.dense(torch.ones(1, MATRIX_INPUTS).expand(MATRIX_OUTPUTS, MATRIX_INPUTS))], [])
    x = Rows(kernels.matrix(1, MATRIX_INPUTS, torch.float32).fill_(1), fixed_count(1))
    out = Rows(kernels.matrix(1, MATRIX_OUTPUTS, torch.float32), x.live)
    replay = kernels.record(lambda: kernels.project(x, linear, out))
    return linear.weight.nbytes / min(timeit.repeat(replay, number=1, repeat=20))


def measure(formats: DenseFormats, exact: bool) -> Rates:
    """`exact` means float32 arithmetic. `formats.inputs` is the format of most matrices, such as q_proj and up_proj."""
    kernels = CpuKernels()
    instructions = host_instructions()
    assert formats.inputs
    layout = choose_layout(formats.inputs, instructions, exact)
    return Rates(
        arithmetic=layout.arithmetic.name,
        product_flops=peak_flops(kernels, instructions, layout.dot),
        attention_flops=peak_flops(kernels, instructions, KvFormat.choose(instructions, exact).dot),
        bytes_per_s=bytes_per_second(kernels),
        weight_bytes=formats.layer_bytes,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    weight_format, dtype = sys.argv[1:]
    if weight_format in LAYOUTS:
        formats = DenseFormats(inputs=LAYOUTS[weight_format].format, outputs=LAYOUTS[weight_format].format)
    elif weight_format.startswith("int"):
        formats = DenseFormats.chosen_by(dtype=None, quantize=weight_format)
    else:
        formats = DenseFormats.chosen_by(getattr(torch, weight_format), quantize=None)
    sys.stdout.buffer.write(msgspec.json.encode(measure(formats, exact=dtype == "float32")))
