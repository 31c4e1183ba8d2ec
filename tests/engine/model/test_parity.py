"""Every family and form of checkpoint, against transformers in float32."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from chairlift import StartError, launch
from chairlift.engine.settings import DEFAULT_MODEL
from tests.support.checkpoints import NEWER, edit_json, errors, load_reference, reference_logprobs, save_checkpoint
from tests.support.engines import ON_GPU, TRITON, LocalEngine, random_prompt

TOLERANCE = 0.05
PROMPTS = [random_prompt(length, seed=length) for length in (1, 33, 90)]
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama-tied-bf16": ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "llama-3-sharded": ("llama", {"rope_parameters": LLAMA3_ROPE, "shard": "100KB"}),
    "llama-linear-rope-biases": ("llama", {
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}, "attention_bias": True,
        "mlp_bias": True,
    }),
    "llama-groups-of-3-fp16": ("llama", {"hidden_size": 72, "num_attention_heads": 6, "dtype": torch.float16}),
    "mistral-window": ("mistral", {"sliding_window": 20}),
    "mistral-window-in-one-layer": ("mistral", {
        "sliding_window": 20, "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"],
    }),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2-groups-of-7": ("qwen2", {"hidden_size": 112, "num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen2-window-in-one-layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3-wide-heads": ("qwen3", {"head_dim": 48}),
    "qwen3-yarn": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    **NEWER,
}  # fmt: skip


def save(name, folder):
    family, fields = MODELS[name]
    return save_checkpoint(folder, family, **fields)


def worst_error(folder, reference, **settings):
    """The larger of the error in a log-probability, and of a greedy token's distance from the best."""
    answers = LocalEngine(folder, max_num_batched_tokens=48, dtype="float32", **settings).generate(PROMPTS)
    return max(max(errors(reference, prompt, a.tokens, a.logprobs)) for prompt, a in zip(PROMPTS, answers, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_each_model_matches_transformers(name, tmp_path):
    assert worst_error(save(name, tmp_path), load_reference(tmp_path)) < TOLERANCE


@pytest.mark.triton
@pytest.mark.parametrize("name", ["llama-linear-rope-biases", "qwen3-moe", "qwen3.5-moe", "gemma4-small"])
def test_the_triton_kernels_match_transformers(name, tmp_path):
    assert worst_error(save(name, tmp_path), load_reference(tmp_path), device=TRITON, max_num_seqs=4) < TOLERANCE


@pytest.mark.triton
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"] if ON_GPU else ["float16"])
def test_through_the_actors_our_16_bit_error_is_at_most_twice_that_of_transformers(dtype, tmp_path):
    exact = load_reference(save("qwen3-wide-heads", tmp_path))
    rounded = load_reference(tmp_path, getattr(torch, dtype), "cuda" if ON_GPU else "cpu")
    with launch(tmp_path, device=TRITON, dtype=dtype, max_num_batched_tokens=64, kv_cache_tokens=1024) as client:
        results = client.generate_many(PROMPTS, max_tokens=12, logprobs=True, ignore_eos=True, seed=1)
    ours, theirs = [], []
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected, rival = (reference_logprobs(m, prompt, result.token_ids) for m in (exact, rounded))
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


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(("name", "spoil"), [
    ("llama-3-sharded", lambda folder: edit_json(folder / "config.json", rope_parameters={"rope_theta": 5e5})),
    ("qwen3-wide-heads", lambda folder: edit_json(folder / "config.json", rope_parameters={"rope_theta": 2e4})),
    ("mistral-window", lambda folder: edit_json(folder / "config.json", sliding_window=21)),
    ("qwen2-groups-of-7", lambda folder: edit_tensors(
        folder, lambda tensors: {name: each * ("k_proj.bias" not in name) for name, each in tensors.items()})),
], ids=["rope-scaling", "rope-theta", "window-by-one", "key-bias"])  # fmt: skip
def test_the_comparison_notices_a_small_mistake(name, spoil, tmp_path):
    reference = load_reference(save(name, tmp_path / "right"))
    spoil(shutil.copytree(tmp_path / "right", tmp_path / "wrong"))
    assert worst_error(tmp_path / "wrong", reference) > 2 * TOLERANCE


def test_older_spellings_of_the_config_give_the_same_logits(tmp_path):
    before = LocalEngine(save("llama-3-sharded", tmp_path)).generate(PROMPTS)
    scaling = {name: value for name, value in LLAMA3_ROPE.items() if name != "rope_theta"}
    old = {"rope_theta": 5e5, "rope_scaling": scaling, "torch_dtype": "float32", "head_dim": None}
    edit_json(tmp_path / "config.json", remove=["rope_parameters", "dtype"], **old)
    assert LocalEngine(tmp_path).generate(PROMPTS) == before


def test_a_window_that_is_switched_off_is_ignored(tmp_path):
    edit_json(save("qwen2-window-in-one-layer", tmp_path) / "config.json", ["layer_types"], use_sliding_window=False)
    assert worst_error(tmp_path, load_reference(tmp_path)) < TOLERANCE


def test_a_tied_head_and_derived_tensors_may_be_stored(tmp_path):
    before = LocalEngine(save("llama-tied-bf16", tmp_path)).generate(PROMPTS)
    derived = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(tmp_path, lambda old: old | derived | {"lm_head.weight": old["model.embed_tokens.weight"].clone()})
    assert LocalEngine(tmp_path).generate(PROMPTS) == before


@pytest.mark.parametrize(("edit", "named"), [
    (lambda old: {name: each for name, each in old.items() if name != "lm_head.weight"}, "lacks the tensor lm_head"),
    (lambda old: old | {"model.layers.0.mlp.up_proj.bias": torch.ones(104)}, "does not use: model.layers.0.mlp.up"),
    (lambda old: old | {"model.language_model.norm.weight": torch.ones(64)}, "model.norm.weight twice"),
    (lambda old: old | {"model.norm.weight": torch.ones(65)}, "model.norm.weight has shape"),
    (lambda old: old | {"model.norm.weight": torch.ones(64, dtype=torch.int8)}, "stored as I8"),
])  # fmt: skip
def test_tensors_that_do_not_fit_are_refused_by_name(edit, named, tiny, tmp_path):
    edit_tensors(shutil.copytree(tiny, tmp_path / "model"), edit)
    with pytest.raises(StartError, match=named):
        LocalEngine(tmp_path / "model")


@pytest.mark.parametrize(("fields", "named"), [
    ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
    ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
    ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ({"hidden_act": "relu"}, "relu"),
    ({"dtype": "float8_e5m2"}, "float8_e5m2"),
    ({"num_key_value_heads": 3}, "KV heads"),
    ({"vocab_size": "many"}, "vocab_size"),
])  # fmt: skip
def test_a_config_that_cannot_be_run_exactly_is_refused_by_name(fields, named, tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "model") / "config.json", **fields)
    with pytest.raises(StartError, match=named):
        LocalEngine(tmp_path / "model")


@pytest.mark.parametrize("prefix", ["model.language_model.", "model." + "language_model." * 3, "language_model.model."])
def test_a_nested_text_model_loads_the_same_and_its_vision_tensors_are_skipped(prefix, tiny, tmp_path):
    folder, vision = (
        shutil.copytree(tiny, tmp_path / "model"),
        {"model.language_model.visual.norm.weight": torch.ones(3)},
    )
    edit_tensors(folder, lambda old: {name.replace("model.", prefix): each for name, each in old.items()} | vision)
    assert LocalEngine(folder).generate(PROMPTS) == LocalEngine(tiny).generate(PROMPTS)
