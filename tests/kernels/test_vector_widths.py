"""The CPU's inner loop, compiled for chips that need not be here."""

import re

import pytest
from llvmlite import binding, ir

from chairlift.kernels.cpu import storage
from chairlift.kernels.cpu.tile import Operands, Registers, emit_tiles

TARGETS = {  # The triple, the features, and the instructions for floats and for integers.
    "avx2": ("x86_64-linux-gnu", "+avx2,+fma,+f16c", r"vfmadd\w+ps.*ymm", r"vpmaddwd.*ymm"),
    "avx512": ("x86_64-linux-gnu", "+avx2,+fma,+f16c,+avx512f,+avx512bw", r"vfmadd\w+ps.*zmm", r"vpmaddwd.*zmm"),
    "neon": ("aarch64-linux-gnu", "+neon", r"fmla\s.*\.4s", r"sm(ull|lal)2?\s.*\.4s"),
}


def assembly(kind, triple, features):
    word, pointer = ir.IntType(64), ir.FloatType().as_pointer()
    types = Operands(pointer, word, pointer, word, word, word, word, pointer, word, pointer, word, ir.IntType(1))
    function = ir.Function(module := ir.Module(), ir.FunctionType(ir.VoidType(), [word, *types]), "tiles")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_tiles(builder, kind, Registers.of(features), function.args[0], Operands(*function.args[1:]))
    builder.ret_void()

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine, parsed = (
        binding.Target.from_triple(triple).create_target_machine(features=features),
        binding.parse_assembly(str(module)),
    )
    parsed.triple, parsed.data_layout = triple, str(machine.target_data)
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "kind", [storage.BFLOAT16, storage.CACHE, storage.FLOAT8, storage.INTEGER8], ids=lambda k: k.name
)
def test_the_product_uses_the_chips_widest_vectors_and_no_scalar_arithmetic(target, kind):
    triple, features, floats, integers = TARGETS[target]
    code = assembly(kind, triple, features)
    assert len(re.findall(integers if kind.integer else floats, code)) >= 2 * Registers.of(features).accumulators
    assert not re.search(r"vfmadd\w+ss|fmadd\s+s\d|\b(call|bl)\w*\s+_*(fma|extend|gnu)", code)
