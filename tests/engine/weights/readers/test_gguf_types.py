"""GGUF's narrow and rare types, against what the `gguf` package dequantizes."""

import gguf
import numpy
import pytest
import torch

from chairlift import StartError
from chairlift.engine.weights.checkpoint import estimate_weight_bytes, read_checkpoint
from chairlift.engine.weights.gguf.tensors import TYPES
from chairlift.engine.weights.readers import open_reader
from chairlift.engine.weights.readers.gguf import grids
from chairlift.engine.weights.readers.gguf.blocks import as_weight
from tests.support.checkpoints import TINY_MODELS, errors, load_reference, save_checkpoint
from tests.support.engines import SLOW_TRITON, TRITON, LocalEngine, random_prompt
from tests.support.gguf_files import convert, quantize, write_gguf

BY_NAME = {each.name: each for each in TYPES.values()}
# The fewest bits that can count each type's levels.
CODE_BITS = {"Q2_K": 2, "IQ1_S": 2, "TQ1_0": 2, "TQ2_0": 2, "IQ3_XXS": 4, "IQ3_S": 4, "NVFP4": 4}
CODE_BITS |= dict.fromkeys(["Q3_K", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"], 3)
UP = "layers.0.mlp.up_proj.weight"


def dequantize(data, type_name):
    with numpy.errstate(invalid="ignore"):
        return torch.tensor(gguf.quants.dequantize(data, gguf.GGMLQuantizationType[type_name]))


def random_nvfp4(*shape):
    """The last size counts blocks. Bytes below 128 are valid both as scales and as codes."""
    return torch.randint(128, (*shape, BY_NAME["NVFP4"].block_bytes), dtype=torch.uint8).flatten(-2).numpy()


@pytest.fixture(scope="module")
def llama(tiny):
    return convert(load_reference(tiny))


def reader_with(llama, folder, tensors):
    keys, others = llama
    return open_reader(read_checkpoint(write_gguf(folder / "model.gguf", keys, others | tensors)))


def test_every_type_that_the_package_dequantizes_is_read_with_the_same_sizes():
    for kind in gguf.GGMLQuantizationType:
        sizes = gguf.GGML_QUANT_SIZES[kind]
        try:
            dequantize(numpy.zeros((1, sizes[1]), numpy.uint8), kind.name)
        except NotImplementedError:
            continue
        assert TYPES[kind.value] == (kind.name, *sizes)


@pytest.mark.parametrize("type_name", CODE_BITS)
@pytest.mark.parametrize("shape", [(1, 1), (700, 3)])
def test_any_bytes_give_exactly_the_packages_weights_in_the_fewest_bits(type_name, shape, monkeypatch):
    """So many random blocks have every vector of each grid, and float16 scales that are subnormal."""
    monkeypatch.setattr(grids, "BLOCKS_AT_ONCE", 1000)
    torch.manual_seed(1)
    blocks = torch.randint(256, (*shape, BY_NAME[type_name].block_bytes), dtype=torch.uint8)
    if type_name == "NVFP4":
        blocks[..., :4] &= 0x7F  # Its scales have no sign.
    weight = as_weight(blocks.flatten(1), BY_NAME[type_name])
    expected = dequantize(blocks.flatten(1).numpy(), type_name)
    torch.testing.assert_close(weight.dequantize(), expected, rtol=0, atol=0, equal_nan=True)
    assert weight.format.bits == CODE_BITS[type_name]


@pytest.mark.parametrize(("type_name", "bits", "levels"), [("Q1_0", 1, [-1, 1]), ("Q2_0", 2, [-1, 0, 1, 2])])
def test_the_types_that_only_llama_cpp_has_are_a_scale_and_then_codes_in_order(type_name, bits, levels):
    generator = numpy.random.default_rng(0)
    codes = generator.integers(len(levels), size=(3, 2, BY_NAME[type_name].block_inputs))
    scales = generator.normal(size=(3, 2, 1)).astype(numpy.float16)
    code_bits = (codes[..., None] >> numpy.arange(bits) & 1).reshape(3, 2, -1)
    blocks = numpy.concatenate([scales.view(numpy.uint8), numpy.packbits(code_bits, -1, bitorder="little")], -1)
    weight = as_weight(torch.tensor(blocks).flatten(1), BY_NAME[type_name])
    assert torch.equal(weight.dequantize(), torch.tensor(numpy.float32(levels)[codes] * scales).flatten(1))


def test_the_memory_check_counts_the_packed_weights_and_not_the_file(llama, tmp_path):
    def size_with(rows):
        data = quantize(torch.empty(rows, 256), "IQ2_S")
        return reader_with(llama, tmp_path, {"blk.0.ffn_up.weight": (data, "IQ2_S")}).loaded_bytes(
            max_bytes_per_float=4
        )

    codes, scales, super_scale = 256 * 3 // 8, 16, 4
    assert size_with(101) - size_with(1) == 100 * (codes + scales + super_scale)


@pytest.mark.parametrize("type_name", CODE_BITS)
def test_the_frontends_estimate_covers_a_narrow_type_as_it_is_loaded(type_name, llama, tmp_path):
    data = numpy.zeros((1000, BY_NAME[type_name].block_bytes), numpy.uint8)
    path = write_gguf(tmp_path / "model.gguf", llama[0], llama[1] | {"blk.0.ffn_up.weight": (data, type_name)})
    checkpoint = read_checkpoint(path)
    loaded = open_reader(checkpoint).loaded_bytes(max_bytes_per_float=4)
    assert 0.99 * loaded <= estimate_weight_bytes(checkpoint) <= 1.25 * loaded


def test_an_nvfp4_matrix_is_multiplied_by_its_global_scale_and_needs_none_for_its_inputs(llama, tmp_path):
    data = random_nvfp4(5, 5)
    tensors = {"blk.0.ffn_up.weight": (data, "NVFP4"), "blk.0.ffn_up.input_scale": (numpy.float32([7]), "F32")}
    reader = reader_with(llama, tmp_path, tensors | {"blk.0.ffn_up.scale": (numpy.float32([0.3]), "F32")})
    torch.testing.assert_close(reader.matrix(UP).dequantize(), 0.3 * dequantize(data, "NVFP4"), rtol=1e-6, atol=0)
    assert not any("ffn_up" in name for name in reader.unread if name.startswith("blk.0."))
    reader = reader_with(llama, tmp_path, tensors | {"blk.0.ffn_up.scale": (numpy.ones(5, numpy.float32), "F32")})
    with pytest.raises(StartError, match=r"ffn_up\.scale has shape \[5\]"):
        reader.matrix(UP)


@pytest.mark.parametrize(("name", "is_in_weights"), [("qwen3-moe-normalised", True), ("gemma4-moe", False)])
def test_each_nvfp4_expert_has_its_own_global_scale_unless_the_layer_applies_it(name, is_in_weights, tmp_path):
    model_type, fields = TINY_MODELS[name]
    model = convert(load_reference(save_checkpoint(tmp_path, model_type, **fields)))
    experts = len(model[1]["blk.1.ffn_down_exps.weight"][0])
    data = random_nvfp4(experts, 3, 1)
    factors = 2.0 ** torch.arange(experts)
    tensors = {"blk.1.ffn_down_exps.weight": (data, "NVFP4"), "blk.1.ffn_down_exps.scale": (factors.numpy(), "F32")}
    actual = reader_with(model, tmp_path, tensors).matrix("layers.1.moe.stacked.down_proj").dequantize()
    expected = dequantize(data, "NVFP4") * (factors[:, None, None] if is_in_weights else 1)
    assert torch.equal(actual, expected.flatten(0, 1))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param(TRITON, marks=SLOW_TRITON)]
)
def test_a_model_with_narrow_embeddings_matrices_and_experts_matches_transformers(device, tmp_path):
    sizes = {
        "hidden_size": 256,
        "head_dim": 64,
        "moe_intermediate_size": 256,
        "num_hidden_layers": 1,
        "dtype": torch.float32,
    }
    fields = TINY_MODELS["qwen3-moe-normalised"][1] | sizes
    reference = load_reference(save_checkpoint(tmp_path, "qwen3_moe", **fields))
    keys, tensors = convert(reference, ["IQ2_S", "Q2_K"])
    prompt = random_prompt(6)
    engine = LocalEngine(write_gguf(tmp_path / "model.gguf", keys, tensors), device=device, dtype="float32")
    (answer,) = engine.generate([prompt], max_tokens=2)
    assert max(errors(reference, prompt, answer.tokens, answer.logprobs)) < 0.01
