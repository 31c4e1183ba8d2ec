"""The CPU's tiles, compiled for processors that need not be here.

Usage: python -m tests.support.assembly LLVM_MCA prints what that program expects of each tallest tile's inner loop.
"""

import re
import subprocess
import sys
from dataclasses import dataclass

import torch
from llvmlite import binding, ir

from chairlift.kernels.cpu.attention import cache_products
from chairlift.kernels.cpu.codegen.instructions import instructions_for
from chairlift.kernels.cpu.codegen.micro_kernel import Operands, emit_tiles
from chairlift.kernels.cpu.layouts import choose_layout
from chairlift.kernels.cpu.matmul import weight_product
from chairlift.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, INT8, WeightFormat

X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
AVX2, AVX512 = "+avx2,+fma", "+avx2,+fma,+avx512bw"
PROCESSORS = {  # LLVM's name for each, its triple, and those of its features that bear on the choice of kernels.
    "znver3": (X86, f"{AVX2},+sse4a,-avx512bw"),
    "znver5": (X86, f"{AVX512},+sse4a,+avxvnni,+avx512vnni,+avx512bf16"),
    "sapphirerapids": (X86, f"{AVX512},-sse4a,+avxvnni,+avx512vnni,+avx512bf16"),
    "skylake-avx512": (X86, AVX512),
    "alderlake": (X86, f"{AVX2},+avxvnni"),
    "neoverse-v1": (ARM, "+neon,+dotprod,+bf16"),
    "neoverse-n1": (ARM, "+neon,+dotprod"),
}
FORMATS = [BFLOAT16, FLOAT16, FLOAT32, INT8, WeightFormat.of(torch.float8_e4m3fn, group=128)]


def instructions_of(processor):
    return instructions_for(PROCESSORS[processor][1])


def every_product(instructions):
    layouts = {choose_layout(each, instructions, exact): None for each in FORMATS for exact in (False, True)}
    return [*(weight_product(instructions, layout) for layout in layouts), *cache_products(instructions)]


def compile_tiles(processor, product, rows=None):
    """The assembly for one row count, or for all."""
    word, pointer = ir.IntType(64), ir.FloatType().as_pointer()
    types = Operands(pointer, pointer, word, word, pointer, pointer, pointer, word, pointer)
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [word, *types]), "tiles")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_tiles(builder, product, word(rows) if rows else function.args[0], Operands(*function.args[1:]))
    builder.ret_void()
    return compile_module(processor, function.module)


def compile_module(processor, module):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = PROCESSORS[processor][0]
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
    machine.set_asm_verbosity(True)
    parsed = binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = triple, str(machine.target_data)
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


def inner_loops(assembly):
    blocks = re.split(r"^(?=\.LBB\w+:|(?:#|//) %bb\.)", assembly, flags=re.MULTILINE)
    return [Loop(re.findall(r"^\t[a-z{].*", block, re.MULTILINE)) for block in blocks if "Inner Loop Header" in block]


def expected_rate(llvm_mca, processor, product):
    """Multiply-adds in a cycle."""
    instructions, dot = product.instructions, product.layout.dot
    loops = inner_loops(compile_tiles(processor, product, instructions.tile_rows))
    loop = max(loops, key=lambda each: each.count(dot.mnemonic))
    command = [llvm_mca, f"-mtriple={PROCESSORS[processor][0]}", f"-mcpu={processor}", "-iterations=100"]
    report = subprocess.run(command, input="\n".join(loop.lines), capture_output=True, text=True, check=True).stdout
    cycles = int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 100
    return loop.count(dot.mnemonic) * instructions.lanes * dot.arithmetic.depth / cycles


if __name__ == "__main__":
    for name in PROCESSORS:
        for each in every_product(instructions_of(name)):
            print(f"{name:16}{each.layout.name:28}{expected_rate(sys.argv[1], name, each):6.1f}")
