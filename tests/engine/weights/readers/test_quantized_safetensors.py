"""AWQ, GPTQ, compressed-tensors, ModelOpt and MXFP4 checkpoints."""

import json
from types import SimpleNamespace

import pytest
import torch

from chairlift import StartError, launch
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.engine.weights.readers import open_reader
from chairlift.engine.weights.tensor_parallel import ShardedWeights
from tests.engine.weights.readers.schemes import SCHEMES, save_gpt_oss_in_mxfp4, save_quantized
from tests.support.checkpoints import edit_json, edit_tensors, errors
from tests.support.engines import SLOW_TRITON, TRITON, LocalEngine, random_prompt

PROMPT = random_prompt(40)
LLAMA = "llama-tied-bf16"
DOWN = "layers.0.mlp.down_proj.weight"
STORED_DOWN = "model.layers.0.mlp.down_proj"


def open_folder(folder):
    return open_reader(read_checkpoint(folder))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_matrix_and_its_shards_stay_packed_and_hold_the_weights_of_their_format(scheme, tmp_path):
    expected = save_quantized(tmp_path, LLAMA, scheme).get_submodule(STORED_DOWN).weight.data
    tolerance = {"rtol": 1e-6, "atol": 0}
    reader = open_folder(tmp_path)
    matrix = reader.matrix(DOWN)
    torch.testing.assert_close(matrix.dequantize(), expected, **tolerance)
    assert matrix.values.nbytes == expected.numel() * (8 if "8" in scheme else 4) // 8
    assert not any(name.startswith(STORED_DOWN) for name in reader.unread)

    second_rank = ShardedWeights(reader, lambda _: None, SimpleNamespace(rank=1, size=2))
    torch.testing.assert_close(second_rank.matrix(DOWN, 32, 128).dequantize(), expected[32:], **tolerance)
    by_inputs = second_rank.matrix(DOWN, 64, 64)
    torch.testing.assert_close(by_inputs.dequantize(), expected[:, 64:], **tolerance)
    assert by_inputs.format.bits == (32 if "act-order" in scheme else matrix.format.bits)


MODELS = [
    ("qwen2-window-in-one-layer", "GPTQ act-order", ["layers.1.mlp"]),
    ("qwen3-moe", "AWQ", ["k_proj"]),
    ("qwen3.5-moe", "W4A16", ["shared_expert"]),
    ("gemma4-large", "W8A8", []),
    ("ministral3", "ModelOpt NVFP4", []),
    ("gpt-oss", "its own", []),
]


@pytest.fixture(scope="module", params=MODELS, ids=lambda case: f"{case[0]} {case[1]}")
def model(request, tmp_path_factory):
    name, scheme, kept = request.param
    folder = tmp_path_factory.mktemp("model")
    return folder, save_quantized(folder, name, scheme, kept) if scheme in SCHEMES else save_gpt_oss_in_mxfp4(folder)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param(TRITON, marks=SLOW_TRITON)]
)
def test_the_engine_matches_transformers_on_the_dequantized_weights(model, device):
    folder, reference = model
    engine = LocalEngine(folder, device=device, dtype="float32", max_num_batched_tokens=8)
    (answer,) = engine.generate([PROMPT[:6]], max_tokens=2)
    assert max(errors(reference, PROMPT[:6], answer.tokens, answer.logprobs)) < 0.02


@pytest.mark.slow
def test_on_the_cpu_crowds_and_chunks_change_no_bit(model):
    folder, _ = model
    (alone,) = LocalEngine(folder).generate([PROMPT])
    crowd = [random_prompt(length, seed=length) for length in (3, 17, 30)]
    *_, among_others = LocalEngine(folder, max_num_batched_tokens=16).generate([*crowd, PROMPT])
    assert among_others == alone


@pytest.mark.slow
def test_two_ranks_match_transformers(tmp_path):
    reference = save_quantized(tmp_path, "qwen3-moe", "AWQ")
    with launch(tmp_path, device="cpu", dtype="float32", tensor_parallel_size=2) as client:
        answer = client.generate(PROMPT, max_tokens=4, temperature=0, logprobs=True, ignore_eos=True)
    assert max(errors(reference, PROMPT, answer.token_ids, answer.logprobs)) < 0.02


def halved(tensor):
    return tensor[: len(tensor) // 2].clone()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "tensor", "change", "message"),
    [
        ("AWQ", "qweight", torch.Tensor.float, "qweight is stored as F32"),
        ("AWQ", "qweight", torch.flatten, "qweight has shape"),
        ("AWQ", "scales", halved, "scales of .*down_proj do not fit"),
        ("AWQ", "qzeros", halved, "qzeros has shape"),
        ("GPTQ", "g_idx", lambda index: index + 10**9, "g_idx does not divide the inputs into groups of 32"),
        ("GPTQ symmetric by row", "qzeros", torch.zeros_like, "do not fit the config's sym"),
        ("W4A16", "weight_shape", lambda shape: shape << 40, "does not match any bit width"),
        ("W4A16 asymmetric", "weight_zero_point", halved, "zero_point has shape"),
        ("NVFP4", "weight_global_scale", torch.zeros_like, "not one finite number"),
        ("MXFP4", "weight_scale", halved, "weight_scale has shape"),
        ("W8A8", "weight", lambda values: values[:0], r"weight has shape \[0, 128\]"),
    ],
)
def test_a_tensor_that_does_not_fit_its_matrix_is_refused_by_name(scheme, tensor, change, message, tmp_path):
    save_quantized(tmp_path, LLAMA, scheme)
    name = f"{STORED_DOWN}.{tensor}"
    edit_tensors(tmp_path, lambda old: old | {name: change(old[name])})
    with pytest.raises(StartError, match=message):
        open_folder(tmp_path).matrix(DOWN)


@pytest.mark.parametrize(
    ("scheme", "tensor"), [("GPTQ act-order", "g_idx"), ("W4A16 asymmetric", "weight_zero_point"), ("AWQ", "qweight")]
)
def test_a_tensor_that_the_config_calls_for_may_not_be_missing(scheme, tensor, tmp_path):
    save_quantized(tmp_path, LLAMA, scheme)
    edit_tensors(tmp_path, lambda old: {name: each for name, each in old.items() if not name.endswith(tensor)})
    with pytest.raises(StartError, match=f"lacks the tensor {STORED_DOWN}.{tensor}"):
        open_folder(tmp_path).matrix(DOWN)


def test_other_bits_than_the_config_names_are_refused_unless_it_names_them_for_some_matrices(tmp_path):
    save_quantized(tmp_path, LLAMA, "GPTQ")
    config = SCHEMES["GPTQ"].config | {"bits": 8}
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(StartError, match="does not match any bit width"):
        open_folder(tmp_path).matrix(DOWN)
    edit_json(tmp_path / "config.json", quantization_config=config | {"dynamic": {"+:.*mlp.*": {"bits": 4}}})
    assert open_folder(tmp_path).matrix(DOWN).format.bits == 4


@pytest.mark.parametrize(
    ("scheme", "file", "settings"),
    [
        ("GPTQ act-order", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}),
        ("AWQ", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
        ("AutoRound as AWQ", "quantization_config.json", SCHEMES["AutoRound as AWQ"].config),
    ],
)
def test_the_settings_may_be_only_in_the_quantizers_own_file(scheme, file, settings, tmp_path):
    expected = save_quantized(tmp_path, LLAMA, scheme).get_submodule(STORED_DOWN).weight.data
    edit_json(tmp_path / "config.json", quantization_config=None)
    (tmp_path / file).write_text(json.dumps(settings))
    torch.testing.assert_close(open_folder(tmp_path).matrix(DOWN).dequantize(), expected, rtol=1e-6, atol=0)


def test_a_bias_that_the_architecture_lacks_is_passed_over_only_if_it_is_zero(tmp_path):
    save_quantized(tmp_path, LLAMA, "GPTQ")
    edit_tensors(tmp_path, lambda old: old | {f"{STORED_DOWN}.bias": torch.ones(64)})
    reader = open_folder(tmp_path)
    reader.matrix(DOWN)
    assert f"{STORED_DOWN}.bias" in reader.unread
