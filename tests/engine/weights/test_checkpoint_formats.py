"""What `quantization_config` may say."""

import json

import pytest
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from transformers import AwqConfig, FineGrainedFP8Config, GPTQConfig

from chairlift import StartError
from chairlift.engine.weights.checkpoint_formats import choose_reader
from tests.support.checkpoints import FP8_CONFIGS, FP8_TILE

GPTQ = {"quant_method": "gptq", "bits": 4}
FLOAT4 = {"type": "float", "num_bits": 4, "strategy": "group"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4}


def compressed_tensors(layout, **weights):
    return FP8_CONFIGS["channel"] | {"format": layout, "config_groups": {"group_0": {"weights": weights}}}


@pytest.fixture
def options_of(tmp_path):
    return lambda quantization: choose_reader({"quantization_config": quantization}, tmp_path).options


def test_the_quantization_may_be_given_for_the_text_model_or_under_its_older_name(tmp_path):
    quantized = {"quantization_config": FP8_CONFIGS["block"]}
    reader = choose_reader(quantized, tmp_path)
    assert reader.options["tiles"] == [FP8_TILE]
    assert choose_reader({"text_config": quantized}, tmp_path) == reader
    assert choose_reader({"compression_config": FP8_CONFIGS["block"]}, tmp_path) == reader


def test_a_quantizers_own_file_adds_only_what_the_config_leaves_out(options_of, tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 8, "checkpoint_format": "GPTQ_V2"}))
    options = options_of(GPTQ)
    assert (options["bits"], options["zero_points_less_one"]) == ([4], False)
    assert options_of({"quant_method": "awq"})["tiles"] == [(1, 128)]  # The file is for another method.


def test_defaults_are_those_of_transformers(options_of):
    fp8 = FineGrainedFP8Config()
    assert options_of({"quant_method": "fp8"}) == options_of(fp8.to_dict())
    assert options_of({"quant_method": "awq"}) == options_of(AwqConfig().to_dict())
    assert options_of(GPTQ | {"sym": True}) == options_of(GPTQConfig(bits=4).to_dict())


def test_auto_round_may_give_some_matrices_other_settings_or_leave_them_unquantized(options_of):
    exceptions = {"a": {"bits": 8, "group_size": 32, "sym": None}, "b": {"bits": 16, "data_type": "float"}}
    options = options_of(AUTO_ROUND | {"extra_config": exceptions})
    assert (options["bits"], options["tiles"]) == ([4, 8], [(1, 128), (1, 32)])


def test_a_checkpoint_that_quantizes_only_its_kv_cache_is_read(options_of):
    config = QuantizationConfig(config_groups={}, kv_cache_scheme={"type": "float"}, format="dense")
    assert options_of(config.model_dump(mode="json"))["bits"] == []


def test_every_field_of_compressed_tensors_is_read_or_known_not_to_change_the_weights():
    """If this fails, the library has a new field. Read it, refuse it, or add it here."""
    read = {"config_groups", "quant_method", "format", "moe_sparsity_config", "weights"}
    read |= {"num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "actorder"}
    told_by_the_tensors = {"targets", "ignore", "quantization_status", "scale_dtype", "zp_dtype"}
    not_about_weights = {"input_activations", "output_activations", "kv_cache_scheme", "dynamic"}
    about_calibration = {"observer", "observer_kwargs", "global_compression_ratio"}
    only_for_refused_types = {"sub_block_structure"}
    known = read | told_by_the_tensors | not_about_weights | about_calibration | only_for_refused_types
    for model in (QuantizationConfig, QuantizationScheme, QuantizationArgs):
        assert model.model_fields.keys() <= known


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"bits": 4}, r"quantization, \(unnamed\)"),
        (FP8_CONFIGS["block"] | {"fmt": "e5m2"}, "e5m2"),
        (FP8_CONFIGS["block"] | {"weight_block_size": [0, 128]}, "not valid"),
        (FP8_CONFIGS["channel"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (FP8_CONFIGS["channel"] | {"config_groups": []}, "not valid"),
        (compressed_tensors("float-quantized", type="int", num_bits=8, strategy="channel"), "int8 by channel"),
        (compressed_tensors("pack-quantized", type="int", num_bits=3, strategy="group"), "int3 by group"),
        (compressed_tensors("mxfp8-quantized"), "mxfp8-quantized"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ layout, gemv"),
        (GPTQ | {"bits": 3}, "GPTQ bits, 3"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "GPTQ bits, 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"group_size": 0}, "group size, 0"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quantization": {"quant_algo": "NVFP4", "group_size": 32}}, "NVFP4 group size, 32"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
        (compressed_tensors("mxfp4-pack-quantized", **FLOAT4, group_size=16), "group size, 16"),
        (FP8_CONFIGS["channel"] | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (FP8_CONFIGS["channel"] | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        (FP8_CONFIGS["block"] | {"expert_dtype": "fp4"}, "expert_dtype, fp4"),
        ({"quant_method": "awq", "w_bit": 8}, "AWQ bits, 8"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 32}}, "adapter"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        (AUTO_ROUND | {"backend": "auto_round:exllamav2"}, "exllamav2"),
        (AUTO_ROUND | {"extra_config": {"a": {"data_type": "mx_fp"}}}, "data_type, mx_fp"),
        ("fp8", "not valid"),
    ],
)
def test_a_quantization_that_cannot_be_read_is_refused_in_words(quantization, named, options_of):
    with pytest.raises(StartError, match=named):
        options_of(quantization)
