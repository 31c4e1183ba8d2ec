"""Experts, recurrent layers, windows and 8-bit weights: the engine's promises hold for each."""

import json
import os
import signal

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from chairlift import RequestError, StartError, launch
from chairlift.kernels.interface import BLOCK_SIZE
from tests.support.checkpoints import NEWER, SHAPE, edit_json, errors, load_reference, save_checkpoint
from tests.support.engines import TRITON, LocalEngine, random_prompt
from tests.support.processes import pid_of

PROMPT = random_prompt(150)
SEEDED = {"max_tokens": 60, "temperature": 0.9, "seed": 7}
KINDS = {name: (name, None, {}) for name in ("qwen3-moe", "qwen3.5", "qwen3.5-moe", "gemma4-large", "gemma4-small")}
KINDS |= {"fp8-blocks": ("qwen3.5-moe", "block", {}), "fp8-channels": ("gemma4-large", "channel", {})}
KINDS |= {"int8": ("qwen3.5-moe", None, {"quantize": "int8"})}
KINDS |= {"bfloat16": ("qwen3.5-moe", None, {"dtype": "bfloat16"})}
DEVICES = ["cpu", pytest.param(TRITON, marks=pytest.mark.triton)]


def save(name, folder):
    family, fields = NEWER[name]
    return save_checkpoint(folder, family, **fields)


def round_to_fp8(folder, strategy, kept=()):
    """Rewrite the checkpoint as a publisher would. Returns transformers' model of exactly those rounded weights."""
    stored, exact = load_file(folder / "model.safetensors"), {}
    for name, weight in list(stored.items()):
        if (
            weight.dim() >= 2
            and "proj" in name
            and not any(part in name for part in ("in_proj_a.", "in_proj_b.", *kept))
        ):
            tall, wide = (16, 8) if strategy == "block" else (1, weight.shape[-1])
            blocks = -(-weight.shape[-2] // tall), -(-weight.shape[-1] // wide)
            scales = weight.abs().max() / 448 * (1 + 3 * torch.rand(*weight.shape[:-2], *blocks))
            spread = scales.repeat_interleave(tall, -2).repeat_interleave(wide, -1)[
                ..., : weight.shape[-2], : weight.shape[-1]
            ]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[name + ("_scale_inv" if strategy == "block" else "_scale")] = scales
            weight = stored[name].float() * spread
        exact[name] = weight
    save_file(exact, folder / "model.safetensors", {"format": "pt"})
    reference = load_reference(folder)
    save_file(stored, folder / "next", {"format": "pt"})
    (folder / "next").replace(folder / "model.safetensors")
    scheme = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
    by_channel = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": scheme},
    }
    by_block = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 8]}
    edit_json(folder / "config.json", quantization_config=by_block if strategy == "block" else by_channel)
    return reference


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    name, strategy, settings = KINDS[request.param]
    folder = save(name, tmp_path_factory.mktemp("model"))
    return folder, round_to_fp8(folder, strategy) if strategy else load_reference(folder), settings


def test_through_the_actors_it_matches_transformers_and_survives_a_killed_executor(model):
    folder, reference, settings = model
    with launch(folder, device="cpu", **settings) as client:
        options = {"max_tokens": 850, "seed": 1, "logprobs": True, "ignore_eos": True}
        expected, stream = client.generate(PROMPT, **options), client.stream(PROMPT, **options)
        pid, whole = pid_of(client.info().log, "executor"), next(stream)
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

    engine, turn = LocalEngine(folder, **settings), PROMPT + alone.tokens + [1, 2]
    (cold,) = engine.generate([turn], cache_salt="another")
    engine.generate([PROMPT], **SEEDED)
    edited, warm = engine.generate([[*PROMPT[:-1], 0, 1], turn])
    assert (warm, warm.cached_tokens, edited.cached_tokens) == (cold, 6 * BLOCK_SIZE, 4 * BLOCK_SIZE)


@pytest.mark.triton
@pytest.mark.parametrize(("name", "strategy"), [("qwen3-moe", "block"), ("gemma4-large", "channel")])
def test_fp8_weights_match_transformers_on_the_triton_kernels(name, strategy, tmp_path):
    reference = round_to_fp8(save(name, tmp_path), strategy)
    (answer,) = LocalEngine(tmp_path, device=TRITON, max_num_batched_tokens=32).generate([PROMPT[:20]], max_tokens=3)
    assert max(errors(reference, PROMPT[:20], answer.tokens, answer.logprobs)) < 0.05


@pytest.mark.parametrize("device", DEVICES)
def test_int8_gives_what_transformers_gives_on_the_same_rounded_weights(device, tmp_path):
    reference = load_reference(save_checkpoint(tmp_path, "llama", intermediate_size=96))
    for weight in (each.data for each in reference.parameters() if each.dim() == 2):
        groups = weight.view(len(weight), -1, 32)
        scales = (groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -128).half().float()
        groups.copy_((groups / scales).round().clamp(-128, 127) * scales)
    engine = LocalEngine(tmp_path, device=device, quantize="int8", dtype="float32", max_num_batched_tokens=32)
    (answer,) = engine.generate([PROMPT[:20]], max_tokens=3)
    assert max(errors(reference, PROMPT[:20], answer.tokens, answer.logprobs)) < 0.01


@pytest.mark.triton
def test_an_fp8_cache_gives_what_rounding_transformers_cache_gives(tiny, monkeypatch):
    reference, update = load_reference(tiny), transformers.DynamicCache.update

    def rounded(cache, keys, values, *rest, **named):
        return update(cache, *(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *rest, **named)

    engine = LocalEngine(tiny, device=TRITON, kv_cache_dtype="fp8", max_num_batched_tokens=32)
    (answer,) = engine.generate([PROMPT[:20]], max_tokens=4)
    unrounded = errors(reference, PROMPT[:20], answer.tokens, answer.logprobs)[0]
    monkeypatch.setattr(transformers.DynamicCache, "update", rounded)
    assert errors(reference, PROMPT[:20], answer.tokens, answer.logprobs)[0] < min(0.05, unrounded / 2)


def test_a_windows_memory_is_bounded_by_the_window(tmp_path):
    folder = save_checkpoint(tmp_path, "mistral", sliding_window=40)
    engine = LocalEngine(folder, kv_cache_tokens=BLOCK_SIZE, max_num_batched_tokens=32)
    (answer,) = engine.generate([prompt := random_prompt(900)], max_tokens=100)
    assert engine.scheduler.cache.bounded[0].pool.total * BLOCK_SIZE < 200
    assert max(errors(load_reference(folder), prompt, answer.tokens, answer.logprobs)) < 0.05


@pytest.mark.parametrize(("name", "vision"), [
    ("qwen3.5", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}),
    ("gemma4-small", {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}),
])  # fmt: skip
def test_a_checkpoint_as_published_serves_text_and_refuses_images(name, vision, tmp_path):
    before, text = LocalEngine(save(name, tmp_path)).generate([PROMPT]), load_reference(tmp_path)
    family, fields = NEWER[name]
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
    gemma, experts = save("gemma4-large", tmp_path / "gemma"), save("qwen3.5-moe", tmp_path / "experts")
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
], ids=str)  # fmt: skip
def test_the_comparison_notices_a_wrong_route_window_or_rotation(name, fields, tmp_path):
    reference = load_reference(save(name, tmp_path))
    edit_json(tmp_path / "config.json", **fields)
    (answer,) = LocalEngine(tmp_path).generate([PROMPT], **SEEDED)
    assert errors(reference, PROMPT, answer.tokens, answer.logprobs)[0] > 0.1


@pytest.mark.parametrize(("fields", "named"), [
    ({"enable_moe_block": True}, "enable_moe_block"),
    ({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}}, "pack-quantized"),
])  # fmt: skip
def test_what_is_not_supported_is_refused_by_name(fields, named, tmp_path):
    edit_json(save("gemma4-large", tmp_path) / "config.json", **fields)
    with pytest.raises(StartError, match=named):
        LocalEngine(tmp_path)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kept", [["shared_expert"], ["experts.1.", "k_proj", "in_proj_z", "shared_expert.up"]], ids=str
)
def test_formats_may_differ_between_any_two_matrices(kept, device, tmp_path):
    reference = round_to_fp8(save("qwen3.5-moe", tmp_path), "block", kept)
    (answer,) = LocalEngine(tmp_path, device=device, max_num_batched_tokens=8).generate([PROMPT[:6]], max_tokens=2)
    assert max(errors(reference, PROMPT[:6], answer.tokens, answer.logprobs)) < 0.05


def test_scales_that_are_stored_the_other_way_round_are_refused(tmp_path):
    round_to_fp8(save("qwen3-moe", tmp_path), "block")
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight_scale_inv"
    save_file(
        {key: (each.T if key == name else each).contiguous().clone() for key, each in tensors.items()},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(StartError, match=r"The scales of .*up_proj"):
        LocalEngine(tmp_path)
