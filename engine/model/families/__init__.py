"""Describes a decoder from its `config.json`, or refuses it by name. transformers defines what each field means."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig

Fields = dict[str, Any]
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


def attention(fields: Fields, **own: Any) -> Fields:
    heads, bias = fields["num_attention_heads"], fields.get("attention_bias", False)
    rope = {name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if fields.get(name)}
    rope = {"rope_theta": 1e4, "original_max_position_embeddings": fields["max_position_embeddings"]} | rope
    rope |= {
        k: v for k, v in (fields.get("rope_scaling") or fields.get("rope_parameters") or {}).items() if v is not None
    }
    require("RoPE type", rope.setdefault("rope_type", rope.get("type", "default")), ROPE_TYPES)
    if rope["rope_type"] == "yarn":
        rope.setdefault("factor", fields["max_position_embeddings"] / rope["original_max_position_embeddings"])
    if not own.get("output_gate") and rope["rope_type"] != "proportional":  # The other families would ignore it.
        require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    kv_heads = fields.get("num_key_value_heads") or heads
    size = fields.get("head_dim") or fields["hidden_size"] // heads
    if heads % kv_heads:
        raise ValueError("the KV heads must divide the heads")
    shape = {"heads": heads, "kv_heads": kv_heads, "head_size": size, "qkv_bias": bias, "output_bias": bias}
    return {"type": "AttentionSpec", "rope": rope, **shape, **own}


def mlp(fields: Fields, **own: Any) -> Fields:
    return {"type": "MlpSpec", "inner": fields["intermediate_size"], **own}


def experts(fields: Fields, **own: Any) -> Fields:
    count, chosen = fields.get("num_local_experts") or fields["num_experts"], fields["num_experts_per_tok"]
    if chosen > count:
        raise ValueError("it chooses more experts than it has")
    return {"type": "ExpertsSpec", "count": count, "chosen": chosen, "inner": fields["moe_intermediate_size"], **own}


def llama(fields: Fields, index: int) -> tuple[Fields, Fields]:
    return attention(fields), mlp(fields, bias=fields.get("mlp_bias", False))


def mistral(fields: Fields, index: int) -> tuple[Fields, Fields]:
    kinds = fields.get("layer_types")
    window = fields["sliding_window"] if not kinds or kinds[index] == "sliding_attention" else None
    return attention(fields, window=window, qkv_bias=False, output_bias=False), mlp(fields)


def qwen_window(fields: Fields, index: int) -> Any:
    kinds = fields.get("layer_types")
    sliding = kinds[index] == "sliding_attention" if kinds else index >= fields.get("max_window_layers", 28)
    return fields["sliding_window"] if sliding and fields.get("use_sliding_window") else None


def qwen2(fields: Fields, index: int) -> tuple[Fields, Fields]:
    return attention(fields, window=qwen_window(fields, index), qkv_bias=True, output_bias=False), mlp(fields)


def qwen3(fields: Fields, index: int) -> tuple[Fields, Fields]:
    return attention(fields, window=qwen_window(fields, index), head_norms=True), mlp(fields)


def qwen3_moe(fields: Fields, index: int) -> tuple[Fields, Fields]:
    dense = index in (fields.get("mlp_only_layers") or ()) or (index + 1) % fields.get("decoder_sparse_step", 1)
    mixer = attention(
        fields, window=fields["sliding_window"] if fields.get("use_sliding_window") else None, head_norms=True
    )
    return mixer, mlp(fields) if dense else experts(fields, normalised=fields.get("norm_topk_prob", False))


def qwen3_5(fields: Fields, index: int) -> tuple[Fields, Fields]:
    kinds = fields.get("layer_types")
    if "num_experts" in fields or "moe_intermediate_size" in fields:
        feed_forward = experts(fields, normalised=True, shared_inner=fields["shared_expert_intermediate_size"])
    else:
        feed_forward = mlp(fields)
    if kinds[index] == "full_attention" if kinds else (index + 1) % fields.get("full_attention_interval", 4) == 0:
        return attention(fields, head_norms=True, output_gate=True), feed_forward
    mixer = {"type": "DeltaNetSpec", "taps": fields["linear_conv_kernel_dim"]}
    for part in ("key", "value"):
        mixer |= {
            f"{part}_heads": fields[f"linear_num_{part}_heads"],
            f"{part}_size": fields[f"linear_{part}_head_dim"],
        }
    return mixer, feed_forward


def gemma4(fields: Fields, index: int) -> tuple[Fields, Fields]:
    count = fields["num_hidden_layers"]
    kinds = fields.get("layer_types") or [
        "sliding_attention" if (i + 1) % 6 else "full_attention" for i in range(count)
    ]
    kinds = [*kinds[:-1], "full_attention"]
    full, own_caches = kinds[index] == "full_attention", count - fields.get("num_kv_shared_layers", 0)
    value_is_key, own = full and fields.get("attention_k_eq_v", False), {}
    if "per_layer_config" in fields:
        own = {int(layer): each for layer, each in (fields["per_layer_config"] or {}).items()}.get(index, {})
        for name in own:
            require("per-layer setting", name, ("head_dim", "num_key_value_heads"))
    elif full:
        kv_heads = (value_is_key and fields.get("num_global_key_value_heads")) or fields["num_key_value_heads"]
        own = {"head_dim": fields.get("global_head_dim", 512), "num_key_value_heads": kv_heads}
    source = None if index < own_caches else max(i for i in range(own_caches) if kinds[i] == kinds[index])
    mixer = attention(
        fields | own | {"rope_parameters": fields["rope_parameters"][kinds[index]]},
        window=None if full else fields["sliding_window"], scale=1.0, head_norms=True, value_norm=True,
        value_is_key=value_is_key, cache_of=source,
    )  # fmt: skip
    wide = source is not None and fields.get("use_double_wide_mlp")
    return mixer, mlp(fields, inner=fields["intermediate_size"] * (2 if wide else 1))


def gemma4_whole(fields: Fields) -> Fields:
    require("enable_moe_block", fields.get("enable_moe_block", False), (False,))
    require("use_bidirectional_attention", fields.get("use_bidirectional_attention"), (None, "vision"))
    require("hidden_activation", fields.get("hidden_activation", "gelu_pytorch_tanh"), ("gelu_pytorch_tanh",))
    if size := fields["hidden_size_per_layer_input"] or 0:
        require("vocab_size_per_layer_input", fields["vocab_size_per_layer_input"], (fields["vocab_size"],))
    scales = {"embedding_scale": fields["hidden_size"] ** 0.5, "logit_cap": fields.get("final_logit_softcapping")}
    return {"gelu": True, "sandwiched": True, "layer_input_size": size, **scales}


class Family(NamedTuple):
    layer: Callable[[Fields, int], tuple[Fields, Fields]]  # A layer's mixer and feed-forward.
    defaults: Fields  # For fields that config.json leaves out.
    whole: Callable[[Fields], Fields] = lambda fields: {}


QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}
QWEN3_5 = Family(qwen3_5, QWEN | {"head_dim": 256, "partial_rotary_factor": 0.25}, lambda fields: {"norm_offset": 1.0})
GEMMA = {
    "max_position_embeddings": 131072, "sliding_window": 512, "head_dim": 256, "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
}  # fmt: skip
FAMILIES = {  # By the name of the architecture, before "ForCausalLM" or "ForConditionalGeneration".
    "Llama": Family(llama, {"max_position_embeddings": 2048}),
    "Mistral": Family(mistral, {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}),
    "Qwen2": Family(qwen2, QWEN),
    "Qwen3": Family(qwen3, QWEN | {"head_dim": 128}),
    "Qwen3Moe": Family(qwen3_moe, QWEN | {"num_key_value_heads": 4}),
    "Qwen3_5": QWEN3_5,
    "Qwen3_5Moe": QWEN3_5,
    "Gemma4": Family(gemma4, GEMMA, gemma4_whole),
}


def read_config(outer: Fields) -> ModelConfig:
    try:
        family = find_family(outer)
        inherited = {name: outer[name] for name in ("tie_word_embeddings",) if name in outer}
        fields = family.defaults | outer | (outer.get("text_config") or {}) | inherited
        dtype = fields.get("dtype") or fields.get("torch_dtype") or outer.get("dtype")
        require("dtype", dtype, (None, "bfloat16", "float16", "float32"))
        require("hidden_act", fields.get("hidden_act", "silu"), ("silu", "swish"))
        require("dual_chunk_attention_config", fields.get("dual_chunk_attention_config"), (None,))
        for kind in fields.get("layer_types") or ():
            require("layer type", kind, ("full_attention", "sliding_attention", "linear_attention"))
        whole = family.whole(fields) | {"dtype": dtype, "float8_block": float8_block(fields.get("quantization_config"))}
        layers = [family.layer(fields, index) for index in range(fields["num_hidden_layers"])]
        ropes = [mixer["rope"] for mixer, _ in layers if mixer.get("rope", {}).get("rope_type") == "yarn"]
        stretched = [int(rope["factor"] * rope["original_max_position_embeddings"]) for rope in ropes]
        whole["context"] = max([fields["max_position_embeddings"], *stretched])
        whole["layers"] = [{"mixer": mixer, "feed_forward": feed_forward} for mixer, feed_forward in layers]
        plain = ("vocab_size", "hidden_size", "rms_norm_eps", "tie_word_embeddings")
        return msgspec.convert({name: fields[name] for name in plain if name in fields} | whole, ModelConfig)
    except KeyError as error:
        raise StartError(f"config.json lacks {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError, msgspec.ValidationError) as error:
        raise StartError(f"config.json is not valid: {error}") from None


def find_family(fields: Fields) -> Family:
    named = (fields.get("architectures") or [fields.get("model_type")])[0]
    for name, family in FAMILIES.items():
        as_type = str(named).removesuffix("_text").replace("_", "") == name.lower().replace("_", "")
        if as_type or named in (f"{name}ForCausalLM", f"{name}ForConditionalGeneration"):
            return family
    raise StartError(f"The architecture {named} is not supported. These families are: {', '.join(FAMILIES)}.")


def float8_block(quantization: Fields | None) -> Any:
    """FP8 weights are the only quantized ones that are read. Activations are never rounded to 8 bits."""
    if not quantization:
        return None
    require("quantization", method := quantization.get("quant_method", "of no name"), ("fp8", "compressed-tensors"))
    if method == "fp8":
        require("FP8 format", quantization.get("fmt", "e4m3"), ("e4m3",))
        return quantization.get("weight_block_size")
    require("compressed-tensors format", quantization.get("format"), ("float-quantized", "naive-quantized"))
    require("compressed-tensors transform", quantization.get("transform_config") or None, (None,))
    for group in quantization["config_groups"].values():
        scheme = group["weights"]
        kind = f"{scheme['type']}{scheme['num_bits']} by {scheme['strategy']}"
        require("compressed-tensors scheme", kind, [f"float8 by {each}" for each in ("channel", "tensor", "block")])
    return scheme.get("block_structure")


def require(name: str, value: Any, supported: Any) -> None:
    if value not in supported:
        raise StartError(f"This model's {name}, {value}, is not supported.")
