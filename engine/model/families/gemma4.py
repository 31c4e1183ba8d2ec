"""Gemma 4: mostly sliding windows, and a norm both before and after each sublayer.

Some sizes also have experts, KV caches that layers share, or per-layer embeddings.
"""

import dataclasses

from msgspec.structs import replace

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families import qwen3
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields, read_attention, read_moe, require
from chairlift.engine.model.specs.attention import AttentionSpec
from chairlift.engine.model.specs.mlp import MlpSpec
from chairlift.engine.model.specs.mlp_and_moe import MlpAndMoESpec
from chairlift.engine.model.specs.moe import MoESpec
from chairlift.engine.model.specs.per_layer_embedding import PerLayerEmbeddingSpec

DEFAULTS = {
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
}
UNIFIED_DEFAULTS = DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
TENSOR_NAMES = qwen3.TENSOR_NAMES | {
    "layers.*.attention.v_norm": "model.layers.*.self_attn.v_norm",
    "layers.*.mixer_output_norm": "model.layers.*.post_attention_layernorm",
    "layers.*.feed_forward_norm": "model.layers.*.pre_feedforward_layernorm",
    "layers.*.feed_forward_output_norm": "model.layers.*.post_feedforward_layernorm",
    "layers.*.scalar": "model.layers.*.layer_scalar",
    "layers.*.mlp.output_norm": "model.layers.*.post_feedforward_layernorm_1",
    "layers.*.moe.input_norm": "model.layers.*.pre_feedforward_layernorm_2",
    "layers.*.moe.output_norm": "model.layers.*.post_feedforward_layernorm_2",
    "layers.*.moe.router": "model.layers.*.router.proj",
    "layers.*.moe.router_scale": "model.layers.*.router.scale",
    "layers.*.moe.expert_scales": "model.layers.*.router.per_expert_scale",
    "layers.*.moe.stacked.gate_up_proj": "model.layers.*.experts.gate_up_proj",
    "layers.*.moe.stacked.down_proj": "model.layers.*.experts.down_proj",
    "layers.*.moe.experts.*.gate_proj": "model.layers.*.experts.*.gate_proj",
    "layers.*.moe.experts.*.up_proj": "model.layers.*.experts.*.up_proj",
    "layers.*.moe.experts.*.down_proj": "model.layers.*.experts.*.down_proj",
    "per_layer_embedding.table": "model.embed_tokens_per_layer",
    "per_layer_embedding.projection": "model.per_layer_model_projection",
    "per_layer_embedding.projection_norm": "model.per_layer_projection_norm",
    "layers.*.per_layer_embedding.gate_proj": "model.layers.*.per_layer_input_gate",
    "layers.*.per_layer_embedding.out_proj": "model.layers.*.per_layer_projection",
    "layers.*.per_layer_embedding.output_norm": "model.layers.*.post_per_layer_input_norm",
}
FULL_ATTENTION_INTERVAL = 6  # Without `layer_types`, every sixth layer has full attention.


def describe_model(fields: Fields) -> Fields:
    require("hidden_activation", fields.get("hidden_activation", "gelu_pytorch_tanh"), ("gelu_pytorch_tanh",))
    if fields["hidden_size_per_layer_input"]:
        require("vocab_size_per_layer_input", fields["vocab_size_per_layer_input"], (fields["vocab_size"],))
    return {
        "activation": "gelu",
        "output_norms": True,
        "layer_scalars": True,
        "embedding_scale": fields["hidden_size"] ** 0.5,
        "logit_cap": fields.get("final_logit_softcapping"),
    }


def describe_layer(fields: Fields, index: int) -> Layer:
    attention = describe_attention(fields, index)
    intermediate_size = fields["intermediate_size"]
    if fields.get("use_double_wide_mlp") and not attention.has_own_cache:
        intermediate_size *= 2
    embedding_size = fields["hidden_size_per_layer_input"]
    extras = (
        (PerLayerEmbeddingSpec(embedding_size, image_token_id=fields.get("pad_token_id") or 0),)
        if embedding_size
        else ()
    )
    mlp = MlpSpec(intermediate_size)
    feed_forward = MlpAndMoESpec(mlp, describe_moe(fields)) if fields.get("enable_moe_block") else mlp
    return Layer(attention, feed_forward, extras)


def describe_moe(fields: Fields) -> MoESpec:
    moe = read_moe(fields | {"num_experts_per_tok": fields["top_k_experts"]}, renormalise=True)
    return replace(moe, expert_scales=True)


def describe_attention(fields: Fields, index: int) -> AttentionSpec:
    layer_types = read_layer_types(fields)
    is_full_attention = layer_types[index] == "full_attention"
    layer_fields = fields | read_head_shape(fields, index, is_full_attention)
    layer_fields.pop("per_layer_config", None)  # `read_head_shape` has applied this field.
    layer_fields["rope_parameters"] = fields["rope_parameters"][layer_types[index]]
    return replace(
        read_attention(layer_fields),
        window=None if is_full_attention else fields["sliding_window"],
        scale=1.0,
        qk_norm=True,
        value_norm=True,
        value_is_key=is_full_attention and fields.get("attention_k_eq_v", False),
        kv_source_layer=find_kv_source_layer(fields, layer_types, index),
        sees_whole_images=not is_full_attention and fields.get("use_bidirectional_attention") == "vision",
    )


def read_layer_types(fields: Fields) -> list[str]:
    """The last layer has full attention, whatever the config says."""
    layer_types = fields.get("layer_types") or [
        "full_attention" if (index + 1) % FULL_ATTENTION_INTERVAL == 0 else "sliding_attention"
        for index in range(fields["num_hidden_layers"])
    ]
    return [*layer_types[:-1], "full_attention"]


def read_head_shape(fields: Fields, index: int, is_full_attention: bool) -> Fields:
    """This layer's own head size and KV head count. Older configs have `global` fields for full-attention layers."""
    if "per_layer_config" in fields:
        by_layer = {int(layer): overrides for layer, overrides in (fields["per_layer_config"] or {}).items()}
        overrides: Fields = by_layer.get(index, {})
        for name in overrides:
            require("per-layer setting", name, ("head_dim", "num_key_value_heads"))
        return overrides
    if not is_full_attention:
        return {}
    if fields.get("attention_k_eq_v") and fields.get("num_global_key_value_heads"):
        kv_heads = fields["num_global_key_value_heads"]
    else:
        kv_heads = fields["num_key_value_heads"]
    return {"head_dim": fields.get("global_head_dim", 512), "num_key_value_heads": kv_heads}


def find_kv_source_layer(fields: Fields, layer_types: list[str], index: int) -> int | None:
    """Each of the last `num_kv_shared_layers` layers reads the KV cache of the last unshared layer of its type."""
    layers_with_cache = fields["num_hidden_layers"] - fields.get("num_kv_shared_layers", 0)
    if index < layers_with_cache:
        return None
    return max(layer for layer in range(layers_with_cache) if layer_types[layer] == layer_types[index])


FAMILY = Family(
    defaults=DEFAULTS, describe_model=describe_model, describe_layer=describe_layer, tensor_names=TENSOR_NAMES
)
# Gemma 4 Unified takes images and sound without encoders. Its text model differs only in the defaults.
UNIFIED_FAMILY = dataclasses.replace(FAMILY, defaults=UNIFIED_DEFAULTS)
