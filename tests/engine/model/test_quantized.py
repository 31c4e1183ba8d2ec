"""Quantized weights and caches, against transformers on the same rounded numbers."""

import pytest
import torch
import transformers

from chairlift.engine.errors import StartError
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import INT4, INT5, INT6
from tests.support.checkpoints import (
    errors,
    load_reference,
    round_to_fp8,
    save_checkpoint,
    save_tiny_model,
)
from tests.support.engines import TRITON, LocalEngine, random_prompt

PROMPT = random_prompt(150)
DEVICES = ["cpu", pytest.param(TRITON, marks=pytest.mark.triton)]


@pytest.mark.triton
@pytest.mark.parametrize(("name", "strategy"), [("qwen3-moe", "block"), ("gemma4-large", "channel")])
def test_fp8_weights_match_transformers_on_the_triton_kernels(name, strategy, tmp_path):
    reference = round_to_fp8(save_tiny_model(name, tmp_path), strategy)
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


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_int4_gives_what_transformers_gives_on_the_same_rounded_weights(device, tmp_path):
    reference = load_reference(save_tiny_model("qwen3-moe", tmp_path))
    formats = {"embed_tokens": INT6, "lm_head": INT6, "o_proj": INT5, "down_proj": INT5}
    for name, weight in reference.named_parameters():
        if weight.dim() > 1 and not name.endswith("gate.weight"):  # Routers stay as they are.
            stored = formats.get(name.removesuffix(".weight").rpartition(".")[2], INT4)
            weight.data = Weight.dense(weight.data.flatten(0, -2)).convert(stored).dequantize().view_as(weight)
    engine = LocalEngine(tmp_path, device=device, quantize="int4", dtype="float32", max_num_batched_tokens=32)
    (answer,) = engine.generate([PROMPT[:20]], max_tokens=3)
    assert max(errors(reference, PROMPT[:20], answer.tokens, answer.logprobs)) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("kv_cache_dtype", ["int8", "fp8"])
def test_a_cpus_8_bit_cache_gives_what_rounding_transformers_cache_gives(tiny, kv_cache_dtype, monkeypatch):
    reference = load_reference(tiny)
    update = transformers.DynamicCache.update

    def to_int8(heads):
        scales = heads.abs().amax(-1, keepdim=True) / 127
        return (heads / scales).round() * scales

    def rounded(cache, keys, values, *rest, **named):
        return update(cache, to_int8(keys), to_int8(values), *rest, **named)

    (answer,) = LocalEngine(tiny, kv_cache_dtype=kv_cache_dtype).generate([PROMPT[:20]], max_tokens=4)
    unrounded = errors(reference, PROMPT[:20], answer.tokens, answer.logprobs)[0]
    monkeypatch.setattr(transformers.DynamicCache, "update", rounded)
    assert errors(reference, PROMPT[:20], answer.tokens, answer.logprobs)[0] < min(0.02, unrounded / 2)


def test_the_triton_kernels_refuse_an_int8_cache(tiny):
    with pytest.raises(StartError, match="On a GPU, use fp8"):
        LocalEngine(tiny, device=TRITON, kv_cache_dtype="int8")


@pytest.mark.triton
def test_an_fp8_cache_gives_what_rounding_transformers_cache_gives(tiny, monkeypatch):
    reference = load_reference(tiny)
    update = transformers.DynamicCache.update

    def rounded(cache, keys, values, *rest, **named):
        return update(cache, *(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *rest, **named)

    engine = LocalEngine(tiny, device=TRITON, kv_cache_dtype="fp8", max_num_batched_tokens=32)
    (answer,) = engine.generate([PROMPT[:20]], max_tokens=4)
    unrounded = errors(reference, PROMPT[:20], answer.tokens, answer.logprobs)[0]
    monkeypatch.setattr(transformers.DynamicCache, "update", rounded)
    assert errors(reference, PROMPT[:20], answer.tokens, answer.logprobs)[0] < min(0.05, unrounded / 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kept", [["shared_expert"], ["experts.1.", "k_proj", "in_proj_z", "shared_expert.up"]], ids=str
)
def test_formats_may_differ_between_any_two_matrices(kept, device, tmp_path):
    reference = round_to_fp8(save_tiny_model("qwen3.5-moe", tmp_path), "block", kept)
    (answer,) = LocalEngine(tmp_path, device=device, max_num_batched_tokens=8).generate([PROMPT[:6]], max_tokens=2)
    assert max(errors(reference, PROMPT[:6], answer.tokens, answer.logprobs)) < 0.05
