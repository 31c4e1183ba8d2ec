"""Experts, recurrent layers, windows and 8-bit weights: the engine's promises hold for each."""

import json
import os
import signal

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from chairlift import RequestError, StartError, launch
from chairlift.kernels.paging import BLOCK_SIZE
from tests.support.checkpoints import (
    MINISTRAL3_ROPE,
    SHAPE,
    TINY_MODELS,
    edit_json,
    edit_tensors,
    errors,
    load_reference,
    round_to_fp8,
    save_checkpoint,
    save_tiny_model,
)
from tests.support.engines import LocalEngine, random_prompt
from tests.support.processes import pid_of

PROMPT = random_prompt(150)
SEEDED = {"max_tokens": 60, "temperature": 0.9, "seed": 7}
# A name in TINY_MODELS, what its FP8 scales are shared by if it is rounded to FP8, and the engine's settings.
CASES = {
    "qwen3-moe": ("qwen3-moe", None, {}),
    "qwen3.5": ("qwen3.5", None, {}),
    "qwen3.5-moe": ("qwen3.5-moe", None, {}),
    "gemma4-large": ("gemma4-large", None, {}),
    "gemma4-small": ("gemma4-small", None, {}),
    "fp8-blocks": ("qwen3.5-moe", "block", {}),
    "fp8-channels": ("gemma4-large", "channel", {}),
    "int8": ("qwen3.5-moe", None, {"quantize": "int8"}),
    "bfloat16": ("qwen3.5-moe", None, {"dtype": "bfloat16"}),
}
SLOW_CASES = {
    "gpt-oss": ("gpt-oss", None, {}),
    "gemma4-moe-int8": ("gemma4-moe", None, {"quantize": "int8"}),
    "gpt-oss-int4": ("gpt-oss", None, {"quantize": "int4"}),
    "ministral3-fp8": ("ministral3", "tensor", {}),
}


@pytest.fixture(scope="module", params=[*CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_CASES)])
def model(request, tmp_path_factory):
    name, strategy, settings = (CASES | SLOW_CASES)[request.param]
    folder = save_tiny_model(name, tmp_path_factory.mktemp("model"))
    reference = round_to_fp8(folder, strategy) if strategy else load_reference(folder)
    return folder, reference, settings


def test_through_the_actors_it_matches_transformers_and_survives_a_killed_executor(model):
    folder, reference, settings = model
    # Drafts from an earlier twin could end a stream before the kill.
    with launch(folder, device="cpu", share_outputs="none", **settings) as client:
        options = {"max_tokens": 850, "seed": 1, "logprobs": True, "ignore_eos": True}
        expected = client.generate(PROMPT, **options)
        stream = client.stream(PROMPT, **options)
        pid = pid_of(client.info().log, "executor")
        whole = next(stream)
        os.kill(pid, signal.SIGKILL)
        for delta in stream:
            whole.extend(delta)
    assert (whole.token_ids, whole.logprobs) == (expected.token_ids, expected.logprobs)
    if not settings:  # The others round the weights.
        assert errors(reference, PROMPT, whole.token_ids[:40], whole.logprobs[:40])[0] < 0.05


def test_crowds_chunks_preemption_and_the_prefix_cache_change_no_bit(model):
    folder, _, settings = model
    (alone,) = LocalEngine(folder, prefix_cache=False, speculate=False, **settings).generate([PROMPT], **SEEDED)
    for budget in (7, 64, 512):
        engine = LocalEngine(folder, max_num_batched_tokens=budget, kv_cache_tokens=30 * BLOCK_SIZE, **settings)
        for seed in range(1, 9):
            engine.add(random_prompt(9 * seed, seed), max_tokens=150)
        assert engine.generate([PROMPT, PROMPT], **SEEDED) == [alone] * 2
    assert "request_preempted" in engine.events

    engine = LocalEngine(folder, **settings)
    turn = PROMPT + alone.tokens + [1, 2]
    (cold,) = engine.generate([turn], cache_salt="another")
    engine.generate([PROMPT], **SEEDED)
    edited, warm = engine.generate([[*PROMPT[:-1], 0, 1], turn])
    assert (warm, warm.cached_tokens, edited.cached_tokens) == (cold, 6 * BLOCK_SIZE, 4 * BLOCK_SIZE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-moe"])
def test_sinks_experts_biases_and_two_branches_are_split_over_two_ranks(name, tmp_path):
    with launch(save_tiny_model(name, tmp_path), device="cpu", tensor_parallel_size=2) as client:
        result = client.generate(PROMPT, logprobs=True, ignore_eos=True, **SEEDED)
    assert errors(load_reference(tmp_path), PROMPT, result.token_ids, result.logprobs)[0] < 0.05


def test_a_windows_memory_is_bounded_by_the_window(tmp_path):
    folder = save_checkpoint(tmp_path, "mistral", sliding_window=40)
    engine = LocalEngine(folder, kv_cache_tokens=BLOCK_SIZE, max_num_batched_tokens=32)
    prompt = random_prompt(900)
    (answer,) = engine.generate([prompt], max_tokens=100)
    assert engine.scheduler.cache.bounded[0].pool.total * BLOCK_SIZE < 200
    assert max(errors(load_reference(folder), prompt, answer.tokens, answer.logprobs)) < 0.05


@pytest.mark.parametrize(("name", "vision"), [
    ("qwen3.5", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}),
    ("gemma4-small", {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}),
])  # fmt: skip
def test_a_checkpoint_as_published_serves_text_and_refuses_images(name, vision, tmp_path):
    before = LocalEngine(save_tiny_model(name, tmp_path)).generate([PROMPT])
    text = load_reference(tmp_path)
    family, fields = TINY_MODELS[name]
    config = transformers.AutoConfig.for_model(
        family.removesuffix("_text"), text_config=SHAPE | fields, vision_config=vision
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {"mtp.fc.weight": torch.ones(2, 2)}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    assert "text_config" in json.loads((tmp_path / "config.json").read_text())
    assert LocalEngine(tmp_path).generate([PROMPT]) == before
    with launch(tmp_path, device="none") as client, pytest.raises(RequestError, match="only text is supported"):
        client.generate([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])


def test_gemmas_older_config_and_stacked_experts_load_the_same(tmp_path):
    gemma = save_tiny_model("gemma4-large", tmp_path / "gemma")
    experts = save_tiny_model("qwen3.5-moe", tmp_path / "experts")
    before = [LocalEngine(folder).generate([PROMPT]) for folder in (gemma, experts)]
    edit_json(gemma / "config.json", ["per_layer_config"], global_head_dim=32, num_global_key_value_heads=1)
    stacked = {name: tensor.clone() for name, tensor in load_reference(experts).state_dict().items()}
    assert "model.layers.0.mlp.experts.gate_up_proj" in stacked
    save_file(stacked, experts / "model.safetensors")
    assert [LocalEngine(folder).generate([PROMPT]) for folder in (gemma, experts)] == before


@pytest.mark.parametrize(("name", "fields"), [
    ("qwen3-moe", {"num_experts_per_tok": 3}), ("qwen3-moe", {"norm_topk_prob": True}),
    ("gemma4-large", {"sliding_window": 21}), ("gemma4-large", {"final_logit_softcapping": None}),
    ("qwen3.5", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
    ("ministral3", {"rope_parameters": MINISTRAL3_ROPE | {"llama_4_scaling_beta": 0.2}}),
], ids=str)  # fmt: skip
def test_the_comparison_notices_a_wrong_route_window_or_rotation(name, fields, tmp_path):
    reference = load_reference(save_tiny_model(name, tmp_path))
    edit_json(tmp_path / "config.json", **fields)
    (answer,) = LocalEngine(tmp_path).generate([PROMPT], **SEEDED)
    assert errors(reference, PROMPT, answer.tokens, answer.logprobs)[0] > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tensor"), [
    ("gpt-oss", "sinks"), ("gpt-oss", "router.bias"), ("gpt-oss", "down_proj_bias"), ("gemma4-moe", "per_expert_scale"),
])  # fmt: skip
def test_the_comparison_notices_a_small_tensor_in_the_wrong_order(name, tensor, tmp_path):
    reference = load_reference(save_tiny_model(name, tmp_path))
    edit_tensors(tmp_path, lambda old: old | {key: each.flip(0) for key, each in old.items() if tensor in key})
    (answer,) = LocalEngine(tmp_path).generate([PROMPT], **SEEDED)
    assert errors(reference, PROMPT, answer.tokens, answer.logprobs)[0] > 0.1


@pytest.mark.parametrize(("fields", "named"), [
    ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ({"quantization_config": {"quant_method": "compressed-tensors", "format": "marlin-24"}}, "marlin-24"),
])  # fmt: skip
def test_what_is_not_supported_is_refused_by_name(fields, named, tmp_path):
    edit_json(save_tiny_model("gemma4-large", tmp_path) / "config.json", **fields)
    with pytest.raises(StartError, match=named):
        LocalEngine(tmp_path)
