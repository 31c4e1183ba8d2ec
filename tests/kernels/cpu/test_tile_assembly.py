"""The machine code of the CPU's inner loops, for processors that need not be here."""

import re
from dataclasses import replace

import pytest

from chairlift.kernels.cpu.kv_cache import KvFormat
from chairlift.kernels.cpu.layouts import HALF_PANEL, PANEL, choose_layout
from chairlift.kernels.cpu.matmul import weight_gemm
from chairlift.kernels.weight_format import BFLOAT16, FLOAT16, INT8
from tests.support.assembly import (
    PROCESSORS,
    compile_attention_products,
    compile_micro_kernels,
    every_gemm,
    inner_loops,
    instructions_of,
)
from tests.support.weights import QUANTIZED

WIDEST_REGISTER = {16: "zmm", 8: "ymm", 4: r"\.4s"}
SCALAR_OR_CALL = r"vfmadd\w+ss|fmadd\s+s\d|\t(call|bl\t)"


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ("znver3", ["vpmaddwd", "vpmaddwd", "vpmaddwd"]),
        ("znver5", ["vdpbf16ps", "vpdpwssd", "vpdpbusd"]),
        ("sapphirerapids", ["vpdpwssd", "vpdpwssd", "vpdpbusd"]),
        ("alderlake", ["vpdpwssd", "vpdpwssd", "vpdpbusd"]),
        ("neoverse-v1", ["bfdot", "fmla", "sdot"]),
        ("neoverse-n1", ["fmla", "fmla", "sdot"]),
    ],
)
def test_each_processor_gets_its_fastest_instruction_unless_float32_is_asked_for(processor, expected):
    instructions = instructions_of(processor)
    formats = (BFLOAT16, FLOAT16, INT8)
    assert [choose_layout(each, instructions).dot.mnemonic for each in formats] == expected
    assert {choose_layout(each, instructions, exact=True).arithmetic.name for each in formats} == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize("processor", PROCESSORS)
def test_every_inner_loop_has_its_dot_instruction_at_full_width_and_does_not_spill(processor):
    instructions = instructions_of(processor)
    for gemm in every_gemm(instructions):
        assembly = compile_micro_kernels(processor, gemm)
        loops = inner_loops(assembly)
        dot = f"{gemm.layout.dot.mnemonic}.*{WIDEST_REGISTER[instructions.lanes]}"
        assert len(loops) >= gemm.tile_rows, gemm.name
        assert max(loop.count(dot) for loop in loops) >= gemm.tile_rows * HALF_PANEL // instructions.lanes
        assert all(loop.count(dot) for loop in loops), gemm.name
        assert not any(loop.spills for loop in loops), gemm.name
        assert not re.search(SCALAR_OR_CALL, assembly), gemm.name


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["znver3", "skylake-avx512", "alderlake", "znver5", "neoverse-n1"])
@pytest.mark.parametrize("eight_bits", [False, True])
def test_attention_has_its_dot_instruction_at_full_width_and_does_not_spill(processor, eight_bits):
    instructions = instructions_of(processor)
    kv_format = KvFormat.choose(instructions, eight_bits=eight_bits)
    assert kv_format.dot.arithmetic.name == ("float32" if processor == "neoverse-n1" else "int16")
    assembly = compile_attention_products(processor, kv_format)
    loops = inner_loops(assembly)
    assert len(loops) >= instructions.tile_rows
    assert all(loop.count(f"{kv_format.dot.mnemonic}.*{WIDEST_REGISTER[instructions.lanes]}") for loop in loops)
    assert not any(loop.spills for loop in loops)
    assert not re.search(SCALAR_OR_CALL, assembly)


@pytest.mark.parametrize(
    ("processor", "few_bits", "wide_table"),
    [
        ("znver3", "vpmaddubsw", "vpmaddwd"),
        ("skylake-avx512", "vpmaddubsw", "vpmaddwd"),
        ("alderlake", "vpdpbusd", "vpdpbusd"),
        ("neoverse-n1", "sdot", "sdot"),
    ],
)
def test_codes_get_an_8_bit_instruction_unless_its_sums_would_overflow(processor, few_bits, wide_table):
    instructions = instructions_of(processor)
    chosen = {name: choose_layout(each, instructions).dot.mnemonic for name, each in QUANTIZED.items() if each.is_coded}
    assert chosen == {name: wide_table if name.startswith(("IQ4", "IQ2")) else few_bits for name in chosen}


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["znver3", "skylake-avx512", "alderlake", "znver5", "neoverse-n1"])
@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "IQ2_S", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "NVFP4", "AWQ"])
def test_the_fullest_tiles_of_codes_keep_their_sums_in_registers(processor, name):
    """Their loops also apply the scales, and so follow more addresses than x86 has registers for."""
    instructions = instructions_of(processor)
    gemm = weight_gemm(instructions, choose_layout(QUANTIZED[name], instructions))
    dot = f"{gemm.layout.dot.mnemonic}.*{WIDEST_REGISTER[instructions.lanes]}"
    whole_panel_rows = max(rows for rows in range(1, gemm.tile_rows + 1) if gemm.tile_width(rows) == PANEL)
    for rows in {whole_panel_rows, gemm.tile_rows}:
        assembly = compile_micro_kernels(processor, gemm, rows)
        loops = inner_loops(assembly)
        assert loops
        assert all(loop.count(dot) for loop in loops), rows
        assert not any(loop.vector_spills for loop in loops), rows
        assert not re.search(SCALAR_OR_CALL, assembly), rows


def test_the_check_notices_a_tile_that_spills():
    too_tall = replace(instructions_of("znver3"), tile_rows=7)
    gemm = weight_gemm(too_tall, choose_layout(BFLOAT16, too_tall))
    assert any(
        loop.spills and loop.vector_spills for loop in inner_loops(compile_micro_kernels("znver3", gemm, rows=7))
    )
