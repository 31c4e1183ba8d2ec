"""Every family and form of checkpoint, against transformers in float32."""

import shutil

import pytest
import torch

from chairlift import StartError, launch
from chairlift.engine.settings import DEFAULT_MODEL
from tests.support.checkpoints import (
    LLAMA3_ROPE,
    TINY_MODELS,
    edit_json,
    edit_tensors,
    errors,
    load_reference,
    reference_logprobs,
    save_tiny_model,
)
from tests.support.engines import ON_GPU, SLOW_IF_INTERPRETED, TRITON, LocalEngine, random_prompt

TOLERANCE = 0.05
PROMPTS = [random_prompt(length, seed=length) for length in (1, 33, 90)]


def worst_error(folder, reference, max_tokens=8, **settings):
    """The larger of the error in a log-probability, and of a greedy token's distance from the best."""
    engine = LocalEngine(folder, max_num_batched_tokens=48, dtype="float32", **settings)
    answers = engine.generate(PROMPTS, max_tokens=max_tokens)
    return max(max(errors(reference, prompt, a.tokens, a.logprobs)) for prompt, a in zip(PROMPTS, answers, strict=True))


@pytest.mark.parametrize("name", TINY_MODELS)
def test_each_model_matches_transformers(name, tmp_path):
    assert worst_error(save_tiny_model(name, tmp_path), load_reference(tmp_path)) < TOLERANCE


@pytest.mark.triton
@pytest.mark.parametrize(
    "name",
    [
        "llama-linear-rope-biases",
        "qwen3.5-moe",
        *(
            pytest.param(name, marks=SLOW_IF_INTERPRETED)
            for name in ("qwen3-moe", "gemma4-small", "gpt-oss", "gemma4-moe", "ministral3")
        ),
    ],
)
def test_the_triton_kernels_match_transformers(name, tmp_path):
    folder = save_tiny_model(name, tmp_path)
    max_tokens = 8 if ON_GPU else 3
    assert worst_error(folder, load_reference(folder), max_tokens, device=TRITON, max_num_seqs=4) < TOLERANCE


@SLOW_IF_INTERPRETED
@pytest.mark.triton
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"] if ON_GPU else ["float16"])
def test_through_the_actors_our_16_bit_error_is_at_most_twice_that_of_transformers(dtype, tmp_path):
    exact = load_reference(save_tiny_model("qwen3-wide-heads", tmp_path))
    rounded = load_reference(tmp_path, getattr(torch, dtype), "cuda" if ON_GPU else "cpu")
    with launch(tmp_path, device=TRITON, dtype=dtype, max_num_batched_tokens=64, kv_cache_tokens=1024) as client:
        results = client.generate_many(PROMPTS, max_tokens=12, logprobs=True, ignore_eos=True, seed=1)
    ours = []
    theirs = []
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected = reference_logprobs(exact, prompt, result.token_ids)
        rival = reference_logprobs(rounded, prompt, result.token_ids)
        chosen = range(12), result.token_ids
        ours.append(torch.tensor(result.logprobs) - expected[chosen])
        theirs.append(rival[chosen] - expected[chosen])
    assert torch.cat(ours).norm() <= 2 * torch.cat(theirs).norm()


def test_the_real_model_matches_transformers():
    reference = load_reference(DEFAULT_MODEL)
    prompts = [
        [{"role": "user", "content": "Explain how a chairlift works."}],
        "def fibonacci(n):",
        "The lift climbs 400 metres in six minutes. " * 40 + "How far does it climb in an hour?",
    ]
    with launch(DEFAULT_MODEL, device="cpu", dtype="float32") as client:
        results = client.generate_many(prompts, max_tokens=48, temperature=0, logprobs=True)
    for result in results:
        assert max(errors(reference, result.prompt_token_ids, result.token_ids, result.logprobs)) < TOLERANCE


def zero_key_biases(tensors):
    return {name: torch.zeros_like(each) if "k_proj.bias" in name else each for name, each in tensors.items()}


@pytest.mark.parametrize(("name", "spoil"), [
    ("llama-3-sharded", lambda folder: edit_json(folder / "config.json", rope_parameters={"rope_theta": 5e5})),
    ("qwen3-wide-heads", lambda folder: edit_json(folder / "config.json", rope_parameters={"rope_theta": 2e4})),
    ("mistral-window", lambda folder: edit_json(folder / "config.json", sliding_window=21)),
    ("qwen2-groups-of-7", lambda folder: edit_tensors(folder, zero_key_biases)),
], ids=["rope-scaling", "rope-theta", "window-by-one", "key-bias"])  # fmt: skip
def test_the_comparison_notices_a_small_mistake(name, spoil, tmp_path):
    reference = load_reference(save_tiny_model(name, tmp_path / "right"))
    spoil(shutil.copytree(tmp_path / "right", tmp_path / "wrong"))
    assert worst_error(tmp_path / "wrong", reference) > 2 * TOLERANCE


def test_older_spellings_of_the_config_give_the_same_logits(tmp_path):
    before = LocalEngine(save_tiny_model("llama-3-sharded", tmp_path)).generate(PROMPTS)
    scaling = {name: value for name, value in LLAMA3_ROPE.items() if name != "rope_theta"}
    old = {"rope_theta": 5e5, "rope_scaling": scaling, "torch_dtype": "float32", "head_dim": None}
    edit_json(tmp_path / "config.json", remove=["rope_parameters", "dtype"], **old)
    assert LocalEngine(tmp_path).generate(PROMPTS) == before


def test_a_window_that_is_switched_off_is_ignored(tmp_path):
    save_tiny_model("qwen2-window-in-one-layer", tmp_path)
    edit_json(tmp_path / "config.json", ["layer_types"], use_sliding_window=False)
    assert worst_error(tmp_path, load_reference(tmp_path)) < TOLERANCE


@pytest.mark.parametrize(("fields", "named"), [
    ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
    ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
    ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ({"hidden_act": "relu"}, "relu"),
    ({"dtype": "float8_e5m2"}, "float8_e5m2"),
    ({"num_key_value_heads": 3}, "a multiple of num_key_value_heads"),
    ({"vocab_size": "many"}, "vocab_size"),
])  # fmt: skip
def test_a_config_that_cannot_be_run_exactly_is_refused_by_name(fields, named, tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "model") / "config.json", **fields)
    with pytest.raises(StartError, match=named):
        LocalEngine(tmp_path / "model")
