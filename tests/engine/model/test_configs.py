"""Configs in the forms that are published, and defaults, against what transformers makes of them."""

import copy
import json

import pytest
import torch
import transformers
from msgspec import structs
from safetensors.torch import load_file, save_file

from chairlift import StartError
from chairlift.engine.model.families import read_config
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.engine.weights.safetensors_check import check_safetensors
from tests.support.adapters import add_adapter
from tests.support.checkpoints import END, edit_json, errors, load_reference, round_to_fp8, save_tokenizer
from tests.support.engines import LocalEngine, random_prompt

# Each has the keys and the kinds of values of a much-used checkpoint, at small sizes.
SIZES = {
    "vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
}  # fmt: skip
DENSE = SIZES | {"hidden_act": "silu", "torch_dtype": "bfloat16", "eos_token_id": END, "tie_word_embeddings": False}
QWEN = DENSE | {"rope_theta": 1000000, "rope_scaling": None, "use_sliding_window": False, "max_window_layers": 2}
QWEN3 = QWEN | {"head_dim": 32, "attention_bias": False, "sliding_window": None}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": []}
QWEN3_5 = SIZES | {
    "dtype": "bfloat16", "eos_token_id": 7, "head_dim": 32, "attn_output_gate": True, "full_attention_interval": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"], "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25, "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}  # fmt: skip
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
GEMMA = SIZES | {
    "model_type": "gemma4_text", "dtype": "bfloat16", "eos_token_id": 1, "head_dim": 16, "global_head_dim": 32,
    "num_key_value_heads": 1, "num_global_key_value_heads": None, "num_kv_shared_layers": 2, "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 300, "final_logit_softcapping": 30.0, "attention_k_eq_v": False,
    "use_double_wide_mlp": True, "enable_moe_block": False, "num_experts": None, "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": None,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    },
}  # fmt: skip
GEMMA_LARGE = GEMMA | {
    "num_key_value_heads": 2, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0, "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0, "use_double_wide_mlp": False, "use_bidirectional_attention": "vision",
    "moe_intermediate_size": None, "top_k_experts": None,
}  # fmt: skip
GEMMA_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
MISTRAL = SIZES | {"head_dim": 32, "hidden_act": "silu", "sliding_window": None}
PIXTRAL = {
    "model_type": "pixtral", "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8,
    "num_attention_heads": 2,
}  # fmt: skip


def named(architecture, model_type, fields):
    return {"architectures": [architecture], "model_type": model_type} | fields


PUBLISHED = {
    "llama-3.2": named("LlamaForCausalLM", "llama", DENSE | {
        "head_dim": 16, "rope_theta": 500000.0, "tie_word_embeddings": True, "pretraining_tp": 1, "mlp_bias": False,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    }),
    "mistral-0.3": named("MistralForCausalLM", "mistral", DENSE | {"rope_theta": 1e6, "sliding_window": None}),
    "qwen2.5": named("Qwen2ForCausalLM", "qwen2", QWEN | {"sliding_window": 8}),
    "qwen3": named("Qwen3ForCausalLM", "qwen3", QWEN3 | {"tie_word_embeddings": True}),
    "qwen3-moe": named("Qwen3MoeForCausalLM", "qwen3_moe", QWEN3 | EXPERTS | {
        "norm_topk_prob": True, "decoder_sparse_step": 1,
    }),
    "qwen3.5": named("Qwen3_5ForConditionalGeneration", "qwen3_5", {
        "text_config": QWEN3_5 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
        "vision_config": QWEN_VISION, "tie_word_embeddings": True,
    }),
    "qwen3.5-moe": named("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", {
        "text_config": QWEN3_5 | EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 32},
        "vision_config": QWEN_VISION, "tie_word_embeddings": False,
    }),
    "gemma-4-e2b": named("Gemma4ForConditionalGeneration", "gemma4", {
        "text_config": GEMMA, "eos_token_id": [1, 106], "tie_word_embeddings": True, "audio_config": None,
        "vision_config": GEMMA_VISION,
    }),
    "gemma-4-26b": named("Gemma4ForConditionalGeneration", "gemma4", {
        "text_config": GEMMA_LARGE | {
            "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32,
        },
        "vision_config": GEMMA_VISION, "audio_config": None, "tie_word_embeddings": True,
    }),
    "gemma-4-12b": named("Gemma4UnifiedForConditionalGeneration", "gemma4_unified", {
        "text_config": GEMMA_LARGE | {"model_type": "gemma4_unified_text"}, "tie_word_embeddings": True,
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
        "audio_config": {},
    }),
    "mistral-small-3.1": named("Mistral3ForConditionalGeneration", "mistral3", {
        "text_config": MISTRAL | {"model_type": "mistral", "rope_theta": 1e9}, "vision_config": PIXTRAL,
        "torch_dtype": "bfloat16",
    }),
    "ministral-3": named("Mistral3ForConditionalGeneration", "mistral3", {
        "text_config": MISTRAL | {"model_type": "ministral3", "tie_word_embeddings": True, "rope_parameters": {
            "rope_type": "yarn", "type": "yarn", "rope_theta": 1e6, "factor": 64.0, "beta_fast": 32.0, "beta_slow": 1.0,
            "original_max_position_embeddings": 32, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
        }},
        "vision_config": PIXTRAL, "dtype": "bfloat16", "tie_word_embeddings": True,
    }),
    "gpt-oss": named("GptOssForCausalLM", "gpt_oss", SIZES | {
        "attention_bias": True, "head_dim": 32, "hidden_act": "silu", "num_local_experts": 4, "experts_per_token": 2,
        "num_experts_per_tok": 2, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8,
        "swiglu_limit": 7.0, "tie_word_embeddings": False, "rope_theta": 150000, "initial_context_length": 64,
        "rope_scaling": {
            "rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False,
            "original_max_position_embeddings": 64,
        },
    }),
}  # fmt: skip


def by_transformers(fields, folder):
    (folder / "config.json").write_text(json.dumps(fields))
    return transformers.AutoConfig.from_pretrained(folder)


def save_as_published(name, folder):
    torch.manual_seed(0)
    config = by_transformers(PUBLISHED[name], folder)
    model = getattr(transformers, config.architectures[0])(config)
    for parameter in (each for each in model.parameters() if each.dim() > 1):
        parameter.data.normal_(0, parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    wide = ("A_log", "linear_attn.norm.weight")  # Qwen3.5 keeps these in float32.
    save_file(
        {key: each.clone() if key.endswith(wide) else each.bfloat16() for key, each in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name]))
    (folder / "generation_config.json").unlink()
    save_tokenizer(folder)
    return folder


def worst_error(folder, reference):
    prompt = random_prompt(80)
    (answer,) = LocalEngine(folder, dtype="float32").generate([prompt])
    return max(errors(reference, prompt, answer.tokens, answer.logprobs))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_checkpoint_in_its_published_form_matches_transformers_and_ends_its_turn(name, tmp_path):
    assert worst_error(save_as_published(name, tmp_path), load_reference(tmp_path)) < 0.05
    assert END in read_checkpoint(tmp_path).eos_token_ids
    check_safetensors(read_checkpoint(tmp_path))


def test_ministral_3_loads_in_fp8_from_its_shards_beside_mistrals_own_file(tmp_path):
    reference = round_to_fp8(save_as_published("ministral-3", tmp_path), "tensor", kept=["vision", "projector"])
    shard = (tmp_path / "model.safetensors").rename(tmp_path / "model-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({"tok_embeddings.weight": torch.ones(2, 2)}, tmp_path / "consolidated.safetensors")
    assert worst_error(tmp_path, reference) < 0.05


def without_each_key(fields):
    """Copies that lack one key, at any depth."""
    for key, value in fields.items():
        if key not in ("architectures", "model_type", "vision_config", "text_config"):
            yield key, {name: each for name, each in fields.items() if name != key}
        if isinstance(value, dict) and key != "vision_config":
            for inner, shorter in without_each_key(value):
                yield f"{key}.{inner}", fields | {key: shorter}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_key_that_is_left_out_gets_transformers_default_or_is_asked_for(name, tmp_path):
    compared = 0
    different = []
    for key, fields in without_each_key(PUBLISHED[name]):
        try:
            ours = read_config(copy.deepcopy(fields))
        except StartError:
            continue
        try:
            completed = json.loads(by_transformers(fields, tmp_path).to_json_string(use_diff=False))
        except Exception:  # It refuses the config, so there is nothing to differ from.
            continue
        compared += 1
        theirs = read_config(completed)
        if key == "tie_word_embeddings" and "text_config" in fields:
            # transformers then leaves a missing head random. We tie it, and use a stored one either way.
            theirs = structs.replace(theirs, tie_word_embeddings=ours.tie_word_embeddings)
        if ours != theirs:
            different.append(key)
    assert different == []
    assert compared > 5


@pytest.mark.parametrize(("name", "fields", "named"), [
    ("ministral-3", {"text_config": {"model_type": "mistral4"}}, "architecture mistral4"),
    ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit, 10.0"),
])  # fmt: skip
def test_a_relative_that_computes_something_else_is_refused(name, fields, named):
    with pytest.raises(StartError, match=named):
        read_config(PUBLISHED[name] | fields)


def test_a_type_of_layer_that_the_family_does_not_have_is_refused():
    with pytest.raises(StartError, match="layer type, linear_attention"):
        read_config(PUBLISHED["qwen3"] | {"layer_types": ["linear_attention"] * 4})
    sliding = QWEN3_5 | {"layer_types": ["sliding_attention"] * 4}
    with pytest.raises(StartError, match="layer type, sliding_attention"):
        read_config(PUBLISHED["qwen3.5"] | {"text_config": sliding})


@pytest.mark.parametrize(
    "fields",
    [
        {"is_causal": False},
        {"use_bidirectional_attention": True},
        {"per_layer_config": {"1": {"sliding_window": 4}}},
        {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
        {"num_hidden_layers": 10**9},
        {"num_hidden_layers": 1e9},
        {"max_position_embeddings": 10**10},
        {"rms_norm_eps": -1},
        {"rms_norm_eps": float("nan")},
        {"rope_theta": float("inf")},
    ],
    ids=str,
)
def test_a_field_that_we_cannot_honour_or_that_is_out_of_range_is_refused_by_name(fields):
    with pytest.raises(StartError, match=next(iter(fields))):
        read_config(PUBLISHED["qwen3"] | fields)


def test_an_original_context_outside_the_rope_parameters_wins_as_in_transformers(tmp_path):
    edit_json(save_as_published("llama-3.2", tmp_path) / "config.json", original_max_position_embeddings=16)
    assert worst_error(tmp_path, load_reference(tmp_path)) < 0.05


@pytest.mark.parametrize(
    "name",
    [
        "mistral-small-3.1",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("qwen3.5-moe", "gemma-4-e2b", "gemma-4-26b", "gemma-4-12b")
        ),
    ],
)
def test_an_all_linear_adapter_of_a_model_with_a_vision_tower_matches_peft_on_text(name, tmp_path):
    base = save_as_published(name, tmp_path)
    whole_model = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    adapted = add_adapter(whole_model, target_modules="all-linear").eval()
    adapted.save_pretrained(tmp_path / "adapter")
    prompt = random_prompt(40)
    engine = LocalEngine(base, dtype="float32", enable_lora=True, max_lora_rank=16)
    (answer,) = engine.finish(engine.add(prompt, adapter=tmp_path / "adapter"))
    assert max(errors(adapted, prompt, answer.tokens, answer.logprobs)) < 0.05
