"""Translates a GGUF file's metadata into the fields of a `config.json`, for each of llama.cpp's architectures."""

import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from chairlift.engine.model.families.fields import Fields, require
from chairlift.engine.weights.gguf import tensor_names
from chairlift.engine.weights.gguf.header import Header, Metadata
from chairlift.engine.weights.gguf.tensors import StoredTensor

ROPE_DIVISORS = "rope_freqs.weight"  # The tensor that divides the RoPE frequency of each pair of a head's elements.
MAX_ROPE_PAIRS = 256
MIN_UNROTATED_DIVISOR = 1e20  # A divisor this large makes a pair's frequency zero in effect, so it is not rotated.
# The next three tables map names in `config.json` to the file's keys. Only `REQUIRED_KEYS` must be in the file.
REQUIRED_KEYS = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
OPTIONAL_KEYS = {
    "intermediate_size": "feed_forward_length",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "final_logit_softcapping": "final_logit_softcapping",
}
# `rope.scaling.yarn_attn_factor` is left out, as llama.cpp leaves it out. The converter copies it from a field of
# config.json, `attn_factor`, that transformers does not read either.
ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
# llama.cpp applies these keys, and we do not. Each maps to the values that we accept, because they have no effect.
UNSUPPORTED_KEYS = {
    "attention.causal": (True,),
    "classifier_free_guidance": (False,),
    "decision.labels": (),
    "expert_group_count": (0, 1),
    "realtime_delay_tokens": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.section_order": ("tyxz",),
}
# If the file has both keys of a pair, we support it only if their values are equal.
EQUAL_KEYS = {
    "attention.value_length": "attention.key_length",
    "attention.value_length_swa": "attention.key_length_swa",
    "embedding_length_out": "embedding_length",
    "rope.dimension_count_swa": "attention.key_length_swa",
}


def describe_decoder(header: Header) -> Fields:
    """The fields that all architectures have. The keys have already lost their prefix, such as `llama.`."""
    keys, tensors = header
    refuse_unsupported_keys(keys)
    layers = keys["block_count"] - keys.get("nextn_predict_layers", 0)  # Multi-token prediction heads are not run.
    for index in range(layers):
        if f"blk.{index}.attn_norm.weight" not in tensors:
            raise ValueError(f"it names {layers:,} layers, and the file has no tensor blk.{index}.attn_norm.weight")
    fields = {name: keys[key] for name, key in REQUIRED_KEYS.items()}
    fields |= {name: keys[key] for name, key in OPTIONAL_KEYS.items() if keys.get(key)}
    head_size = keys.get("attention.key_length") or fields["hidden_size"] // fields["num_attention_heads"]
    return fields | {
        "vocab_size": len(keys["tokenizer.ggml.tokens"]),
        "num_hidden_layers": layers,
        "num_key_value_heads": keys.get("attention.head_count_kv"),
        "head_dim": head_size,
        "rope_parameters": describe_rope(header, head_size),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }


def refuse_unsupported_keys(keys: Metadata) -> None:
    supported = UNSUPPORTED_KEYS | {key: (keys[other],) for key, other in EQUAL_KEYS.items() if other in keys}
    for key, values in supported.items():
        if key in keys:
            require(key, keys[key], values)


def describe_rope(header: Header, head_size: int) -> Fields:
    keys, tensors = header
    rope = {name: keys[key] for name, key in ROPE_KEYS.items() if key in keys}
    rope["factor"] = keys.get("rope.scaling.factor", keys.get("rope.scale_linear")) or 1.0  # Zero means no scaling.
    if not all(map(math.isfinite, rope.values())):
        raise ValueError("one of its RoPE parameters is not finite")
    scaling = keys.get("rope.scaling.type", "none" if rope["factor"] == 1 else "linear")
    rope["rope_type"] = "default" if scaling == "none" else scaling
    rope["partial_rotary_factor"] = keys.get("rope.dimension_count", head_size) / head_size
    if "mscale_all_dim" in rope:
        rope["mscale"] = 1.0
    if ROPE_DIVISORS in tensors:
        rope["frequency_divisors"] = read_divisors(tensors[ROPE_DIVISORS], pairs=head_size // 2)
    return rope


def read_divisors(tensor: StoredTensor, pairs: int) -> tuple[float, ...]:
    if tensor.type.name != "F32" or tensor.shape != (pairs,) or pairs > MAX_ROPE_PAIRS:
        raise ValueError(f"{ROPE_DIVISORS} does not fit the size of a head")
    with Path(tensor.path).open("rb") as file:
        file.seek(tensor.offset)
        return struct.unpack(f"<{pairs}f", file.read(tensor.bytes))


def describe_llama(header: Header) -> Fields:
    """GGUF labels Mistral's models before Ministral 3 as Llama, and does not record their sliding window."""
    require("number of experts", header.metadata.get("expert_count", 0), (0,))
    is_ministral3 = header.metadata.get("attention.temperature_scale")
    return describe_decoder(header) | {"model_type": "ministral3" if is_ministral3 else "llama"}


def describe_qwen(header: Header) -> Fields:
    return describe_decoder(header) | {"model_type": header.metadata["general.architecture"]}


def describe_qwen3_moe(header: Header) -> Fields:
    fields = describe_decoder(header)
    layers = range(fields["num_hidden_layers"])
    return fields | {
        "model_type": "qwen3_moe",
        "norm_topk_prob": True,
        "mlp_only_layers": [index for index in layers if f"blk.{index}.ffn_down.weight" in header.tensors],
    }


def describe_qwen3_vl(header: Header) -> Fields:
    is_moe = header.metadata["general.architecture"] == "qwen3vlmoe"
    fields = describe_qwen3_moe(header) if is_moe else describe_decoder(header)
    return with_mrope_section(fields, header.metadata) | {"model_type": "qwen3_vl_moe" if is_moe else "qwen3_vl"}


def with_mrope_section(fields: Fields, keys: Metadata) -> Fields:
    """M-RoPE has a section of pairs for each of time, height and width. GGUF adds a fourth, which must be empty."""
    sections = keys.get("rope.dimension_sections", [])
    require("fourth of rope.dimension_sections", sum(sections[3:]), (0,))
    return fields | {"rope_parameters": fields["rope_parameters"] | {"mrope_section": sections[:3] or None}}


def describe_qwen3_5(header: Header) -> Fields:
    keys, tensors = header
    fields = with_mrope_section(describe_decoder(header), keys)
    is_recurrent = [f"blk.{index}.ssm_a" in tensors for index in range(fields["num_hidden_layers"])]
    return fields | {
        "model_type": "qwen3_5_moe" if "num_experts" in fields else "qwen3_5",
        "layer_types": ["linear_attention" if recurrent else "full_attention" for recurrent in is_recurrent],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_num_value_heads": keys["ssm.time_step_rank"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_value_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
    }


def describe_gemma4(header: Header) -> Fields:
    """Keys that end in `_swa` describe the sliding-window layers, and the others describe the full-attention ones."""
    keys, tensors = header
    fields = describe_decoder(header)
    is_sliding = keys["attention.sliding_window_pattern"]
    layers = range(fields["num_hidden_layers"])
    kv_heads = for_each_layer(keys["attention.head_count_kv"], layers)
    mlp_sizes = for_each_layer(keys["feed_forward_length"], layers)
    head_sizes = [keys["attention.key_length_swa"] if is_sliding[index] else fields["head_dim"] for index in layers]
    full_layer = f"blk.{is_sliding.index(False)}"
    return fields | {
        "model_type": "gemma4",
        "layer_types": ["sliding_attention" if is_sliding[index] else "full_attention" for index in layers],
        "per_layer_config": {
            index: {"head_dim": head_sizes[index], "num_key_value_heads": kv_heads[index]} for index in layers
        },
        "rope_parameters": {
            "sliding_attention": {"rope_theta": keys["rope.freq_base_swa"]},
            "full_attention": as_proportional_rope(fields["rope_parameters"]),
        },
        "attention_k_eq_v": tensors.keys().isdisjoint(f"{full_layer}.attn_{name}.weight" for name in ("v", "qkv")),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": fields["vocab_size"],
        # No key records this field. Of the published models, only those with per-layer embeddings leave it unset.
        "use_bidirectional_attention": None if keys.get("embedding_length_per_layer_input") else "vision",
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
        "top_k_experts": fields.get("num_experts_per_tok"),
    }


def for_each_layer(value: int | list[int], layers: range) -> list[int]:
    return value if isinstance(value, list) else [value] * len(layers)


def as_proportional_rope(rope: Fields) -> Fields:
    """GGUF stores proportional RoPE as a divisor of 1 for each rotated pair, and a huge divisor for the others."""
    divisors = rope["frequency_divisors"]
    rotated = divisors.count(1)
    if any(divisor < MIN_UNROTATED_DIVISOR for divisor in divisors[rotated:]):
        raise ValueError(f"{ROPE_DIVISORS} is not that of proportional RoPE")
    return rope | {
        "rope_type": "proportional",
        "partial_rotary_factor": rotated / len(divisors),
        "frequency_divisors": (),
    }


def describe_gpt_oss(header: Header) -> Fields:
    """gpt-oss never truncates YaRN's ramp, but its earliest GGUF files lack the key that says so."""
    keys = header.metadata
    fields = describe_decoder(header)
    rope_theta = keys.get("rope.freq_base")
    require("rope.freq_base_swa", keys.get("rope.freq_base_swa", rope_theta), (rope_theta,))
    alternating = [index % 2 == 0 for index in range(keys["block_count"])]
    require("attention.sliding_window_pattern", keys.get("attention.sliding_window_pattern", 2), (2, alternating))
    return fields | {
        "model_type": "gpt_oss",
        "num_local_experts": fields["num_experts"],
        "intermediate_size": fields["moe_intermediate_size"],
        "rope_parameters": {"truncate": False} | fields["rope_parameters"],
    }


class Architecture(NamedTuple):
    describe: Callable[[Header], Fields]
    names: dict[str, str] = tensor_names.COMMON  # GGUF's name for each of our tensors.
    interleaved_rope: bool = False  # Whether the two elements that RoPE rotates together are stored side by side.


# The keys are the values of `general.architecture`.
ARCHITECTURES = {
    "llama": Architecture(describe_llama, interleaved_rope=True),
    "mistral3": Architecture(describe_llama, interleaved_rope=True),
    "qwen2": Architecture(describe_qwen),
    "qwen3": Architecture(describe_qwen),
    "qwen3moe": Architecture(describe_qwen3_moe),
    "qwen3vl": Architecture(describe_qwen3_vl),
    "qwen3vlmoe": Architecture(describe_qwen3_vl),
    "qwen35": Architecture(describe_qwen3_5, tensor_names.QWEN3_5),
    "qwen35moe": Architecture(describe_qwen3_5, tensor_names.QWEN3_5),
    "gemma4": Architecture(describe_gemma4, tensor_names.GEMMA4),
    "gpt-oss": Architecture(describe_gpt_oss, tensor_names.GPT_OSS),
}
