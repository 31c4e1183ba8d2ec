"""The CPU's micro-kernels, compiled for processors that need not be here.

Usage: python -m tests.support.assembly LLVM_MCA prints what that program expects of each tallest tile's inner loop.
"""

import re
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

import torch
from llvmlite import binding, ir

from chairlift.kernels.cpu.attention import products
from chairlift.kernels.cpu.codegen.instructions import instructions_for
from chairlift.kernels.cpu.codegen.intrinsics import ANY_TYPE
from chairlift.kernels.cpu.codegen.tiles import OPERAND_TYPES, emit_micro_kernels
from chairlift.kernels.cpu.layouts import choose_layout
from chairlift.kernels.cpu.matmul import weight_gemm
from chairlift.kernels.weight_format import BFLOAT16, FLOAT16, FLOAT32, INT8, WeightFormat

X86 = "x86_64-linux-gnu"
ARM = "aarch64-linux-gnu"
AVX2 = "+avx2,+fma"
AVX512 = "+avx2,+fma,+avx512bw"


class Processor(NamedTuple):
    triple: str
    features: str  # Those that bear on the choice of kernels.


PROCESSORS = {  # By LLVM's names.
    "znver3": Processor(X86, f"{AVX2},+sse4a,-avx512bw"),
    "znver5": Processor(X86, f"{AVX512},+sse4a,+avxvnni,+avx512vnni,+avx512bf16"),
    "sapphirerapids": Processor(X86, f"{AVX512},-sse4a,+avxvnni,+avx512vnni,+avx512bf16"),
    "skylake-avx512": Processor(X86, AVX512),
    "alderlake": Processor(X86, f"{AVX2},+avxvnni"),
    "neoverse-v1": Processor(ARM, "+neon,+dotprod,+bf16"),
    "neoverse-n1": Processor(ARM, "+neon,+dotprod"),
}
FORMATS = [BFLOAT16, FLOAT16, FLOAT32, INT8, WeightFormat.of(torch.float8_e4m3fn, group=128)]


def instructions_of(processor):
    return instructions_for(PROCESSORS[processor].features)


def every_gemm(instructions):
    layouts = dict.fromkeys(choose_layout(each, instructions, exact) for each in FORMATS for exact in (False, True))
    return [weight_gemm(instructions, layout) for layout in layouts]


def compile_micro_kernels(processor, gemm, rows=None):
    """The assembly for one row count, or for all."""
    return compile_tiles(processor, emit_micro_kernels, gemm, OPERAND_TYPES, rows)


def compile_attention_products(processor, kv_format):
    return compile_tiles(processor, products.emit_products, kv_format, products.OPERAND_TYPES)


def compile_tiles(processor, emit, description, operand_types, rows=None):
    word = ir.IntType(64)
    pointer = ir.FloatType().as_pointer()
    types = [pointer if each is ANY_TYPE else word for each in operand_types]
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [word, *types]), "tiles")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, description, word(rows) if rows else function.args[0], operand_types._make(function.args[1:]))
    builder.ret_void()
    return compile_module(processor, function.module)


def compile_module(processor, module):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = PROCESSORS[processor].triple
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
    machine.set_asm_verbosity(True)
    parsed = binding.parse_assembly(str(module))
    parsed.triple = triple
    parsed.data_layout = str(machine.target_data)
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


@dataclass
class Loop:
    lines: list

    def count(self, pattern):
        return sum(bool(re.search(pattern, line)) for line in self.lines)

    @property
    def spills(self):
        """LLVM's own comments mark them."""
        return self.count(r"Spill|Reload")

    @property
    def vector_spills(self):
        """A reload alone is that of a constant."""
        return self.count(r"(16|32|64)-byte (Folded )?Spill")


def inner_loops(assembly):
    blocks = re.split(r"^(?=\.LBB\w+:|(?:#|//) %bb\.)", assembly, flags=re.MULTILINE)
    return [Loop(re.findall(r"^\t[a-z{].*", block, re.MULTILINE)) for block in blocks if "Inner Loop Header" in block]


def expected_rate(llvm_mca, processor, gemm):
    """Multiply-adds in a cycle."""
    instructions = gemm.instructions
    dot = gemm.layout.dot
    loops = inner_loops(compile_micro_kernels(processor, gemm, gemm.tile_rows))
    loop = max(loops, key=lambda each: each.count(dot.mnemonic))
    command = [llvm_mca, f"-mtriple={PROCESSORS[processor].triple}", f"-mcpu={processor}", "-iterations=100"]
    report = subprocess.run(command, input="\n".join(loop.lines), capture_output=True, text=True, check=True).stdout
    cycles = int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 100
    return loop.count(dot.mnemonic) * instructions.lanes * dot.arithmetic.depth / cycles


if __name__ == "__main__":
    for name in PROCESSORS:
        for each in every_gemm(instructions_of(name)):
            print(f"{name:16}{each.layout.name:28}{expected_rate(sys.argv[1], name, each):6.1f}")
