"""Compiles the kernels for chips that are not here, and reads their machine code."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from chairlift.kernels import gpu
from chairlift.kernels.gpu import matvec

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
PINNED_TORCH = re.search(r"^torch==(\S+)", (ROOT / "constraints.txt").read_text(), re.M)[1]
TRITON_FOLDERS = {  # .ci/run installs them. The pinned Triton is the one that the pinned torch brings to a GPU user.
    "oldest": ROOT / "build/triton-3.6",
    "pinned": ROOT / f"build/triton-of-torch-{PINNED_TORCH}",
}
SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512  # Only the B200 has it.
# Each target takes over a minute. So the other versions get only Hopper, and one chip with other tensor cores.
MAIN_TARGET = ("pinned", 90)
TARGETS = [
    *(("pinned", capability) for capability in SHARED_KB),
    *[("oldest", 89), ("oldest", 90), ("installed", 90), ("installed", 100)],
]
DELTA_RULE_KERNELS = ("_prepare_chunks", "_scan_chunks")
NARROW_KERNELS = ("_attend_decodes", "_shrink_lora", "_expand_lora", *DELTA_RULE_KERNELS)  # Their tiles have few rows.
TOWER_KERNELS = {"_clamp"}  # Only a vision tower launches these, and the towers have a test of their own.
HAVE_PRODUCTS = ("_attend_", "_project_quantized", "_project_experts", *NARROW_KERNELS)


def environment_with(triton):
    if not (folder := TRITON_FOLDERS.get(triton)):
        return dict(os.environ)
    if not (folder / "triton").exists():
        assert "CI" not in os.environ, f"{folder} is missing"
        pytest.skip(f"The {triton} Triton is not in {folder}")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


def compile_for(triton, capability, *options, module="tests.support.cross_compile"):
    """Another process compiles, because this one has Triton's interpreter switched on."""
    environment = environment_with(triton) | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, "-m", module, str(capability), *options], env=environment)
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module")
def compilations(request):
    """All the selected targets start at once. The main one gets every variant, and the others one of each kind."""
    selected = [item.callspec.params.get("variants") for item in request.session.items if hasattr(item, "callspec")]
    with ThreadPoolExecutor(2) as pool:
        yield {
            target: pool.submit(compile_for, *target, *([] if target == MAIN_TARGET else ["--few"]))
            for target in TARGETS
            if target in selected
        }


@pytest.fixture
def variants(request, compilations):
    return compilations[request.param].result()


each_target = pytest.mark.parametrize(
    ("variants", "capability"),
    [pytest.param(target, target[1], id=f"triton {target[0]} sm_{target[1]}") for target in TARGETS],
    indirect=["variants"],
)


def launched_kernels():
    sources = [file.read_text() for file in Path(gpu.__file__).parent.rglob("*.py")]
    return {name for source in sources for name in re.findall(r"^ +(_\w+)\[", source, re.M)}


def too_large(variants, capability):
    shared_bytes = SHARED_KB[capability] << 10
    return [
        each
        for each in variants
        if each["shared"] > shared_bytes or each["tensor_memory"] > TENSOR_MEMORY_COLUMNS or each["stack"]
    ]


def meant_products(variant, capability):
    """The tensor-core instructions of which a variant must have one."""
    constants = variant["constants"]
    if variant["name"] == "_attend_prefill":
        is_wide = constants["SHAPE"]["size"] <= 256
    else:
        is_wide = variant["name"] not in NARROW_KERNELS and constants.get("ROWS", 64) > 16
    if is_wide and capability == 90:
        return {"wgmma"}
    if is_wide and capability == 100:
        return {"tcgen05"}
    return {"mma.sync", "wgmma", "tcgen05"}


def without_their_products(variants, capability):
    multiplying = [each for each in variants if each["name"].startswith(HAVE_PRODUCTS)]
    return [each for each in multiplying if not meant_products(each, capability) & set(each["features"])]


def miscompiled(variants):
    return [each for each in variants if each["races"] or each["hazards"]]


@each_target
def test_every_kernel_compiles_fits_in_shared_memory_and_does_not_spill(variants, capability):
    assert {variant["name"] for variant in variants} == launched_kernels() - TOWER_KERNELS
    assert too_large(variants, capability) == []


@each_target
def test_no_kernel_has_a_race_or_a_shape_that_triton_is_known_to_miscompile(variants, capability):
    assert miscompiled(variants) == []
    delta_rule_features = {name for each in variants if each["name"] in DELTA_RULE_KERNELS for name in each["features"]}
    assert not delta_rule_features & {"wgmma", "tcgen05"}


@each_target
def test_products_use_the_chips_tensor_cores_and_attention_reads_ahead(variants, capability):
    assert without_their_products(variants, capability) == []
    assert all("cp.async" in each["features"] for each in variants if each["name"].startswith("_attend_"))


@each_target
def test_8_bit_numbers_are_widened_by_the_fast_instructions(variants, capability):
    projections = [each for each in variants if each["name"].startswith(("_project_", "_dequantize"))]
    assert not any("int8 to float" in each["features"] for each in projections)
    with_float8 = {each["name"] for each in variants if "e4m3" in each["features"]}
    readers = {"_attend_decodes", "_attend_prefill", "_project_row", "_project_quantized", "_project_experts"}
    assert readers <= with_float8 if capability >= 89 else not with_float8


def test_the_rarer_formats_compile_too():
    models = ["llama-3.1-8b-mixed", "llama-3.1-8b-narrow"]
    variants = compile_for(*MAIN_TARGET, *models, "--few", "--kernels", "_project|_embed|_dequantize")
    assert too_large(variants, 90) == without_their_products(variants, 90) == miscompiled(variants) == []


def test_growing_queries_and_scaled_experts_compile_too():
    variants = compile_for(*MAIN_TARGET, "ministral3", "gemma4-moe", "--few", "--kernels", "_rotate|_route")
    assert {variant["name"] for variant in variants} == {"_rotate_and_store", "_route"}
    assert too_large(variants, 90) == []


def test_heads_that_are_no_power_of_two_are_indexed_without_a_known_hazard():
    """The compiler may narrow the remainder of such a division to 16 bits."""
    variants = compile_for(*MAIN_TARGET, "odd-heads", "--few", "--kernels", "_rotate|_attend")
    assert {variant["name"] for variant in variants} == {"_rotate_and_store", "_attend_prefill", "_attend_decodes"}
    assert too_large(variants, 90) == miscompiled(variants) == []


def test_vision_towers_and_attention_within_an_image_compile_too():
    kernels = "_attend|_rotate|_clamp|_copy_rows|_gelu|_add_layer_norm|_average"
    variants = compile_for(*MAIN_TARGET, "qwen3-vl-tower", "gemma4-tower", "--few", "--kernels", kernels)
    assert {variant["name"] for variant in variants} >= TOWER_KERNELS | {"_attend_prefill", "_copy_rows"}
    assert too_large(variants, 90) == without_their_products(variants, 90) == miscompiled(variants) == []


def test_4_bit_codes_are_unpacked_in_registers_with_few_instructions():
    """At full bandwidth, an H100 has time for about five instructions for each weight."""
    for variant in compile_for(*MAIN_TARGET, "llama-3.1-8b-q4_0", "--few", "--loops", "--kernels", "_project"):
        constants = variant["constants"]
        (loop,) = variant["loops"]
        if variant["name"] == "_project_row":
            weights = constants["COLUMNS"] * constants["DEPTH"] * (2 if constants["SHAPE"]["activation"] else 1)
            assert loop["instructions"] * 32 * matvec.WARPS < 4 * weights
            assert "flush to zero" not in variant["features"]  # It reads codes as subnormal numbers.
        else:
            assert "shared stores" not in loop


@pytest.fixture(scope="module")
def planted():
    return compile_for(*MAIN_TARGET, module="tests.kernels.gpu.planted_faults")


def test_tiles_that_are_too_large_or_too_small_for_the_chip_are_noticed(planted):
    too_narrow, overflowing, spilling, *_ = planted
    assert without_their_products([too_narrow, overflowing], 90) == [too_narrow]
    assert too_large([too_narrow, overflowing, spilling], 90) == [overflowing, spilling]
    assert (overflowing["stack"], spilling["shared"] <= SHARED_KB[90] << 10) == (0, True)


def test_a_product_that_does_not_wait_and_each_known_hazard_are_noticed(planted):
    *_, racing, hazardous = planted
    assert miscompiled(planted) == [racing, hazardous]
    assert racing["races"]
    assert hazardous["hazards"] == ["packed 16-bit additions", "integer absolute value", "short operands"]


def test_the_oldest_triton_interprets_loops_over_a_tensor_and_the_products_that_wait_on_a_card():
    files = ["tests/kernels/test_gated_delta_rule.py", "tests/kernels/gpu/test_quantized.py"]
    selection = "(repeats and float16) or (split and Q5_K)"
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", selection]
    assert "2 passed" in subprocess.check_output(command, cwd=ROOT, env=environment_with("oldest"), text=True)
