"""Describes a decoder from its `config.json`, or refuses it by name. transformers defines what each field means."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from chairlift.engine.errors import StartError

Size = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]
Fields = dict[str, Any]


class Rope(Struct, frozen=True):
    rope_type: str
    rope_theta: Positive
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size = 8192


class Layer(Struct, frozen=True):
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    window: Size | None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool


class ModelConfig(Struct, frozen=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    max_position_embeddings: Size
    rope: Rope
    layers: Annotated[tuple[Layer, ...], Meta(min_length=1)]
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    dtype: str | None = None


def llama_layer(fields: Fields, index: int) -> Fields:
    bias = fields.get("attention_bias", False)
    return {"qkv_bias": bias, "output_bias": bias, "mlp_bias": fields.get("mlp_bias", False)}


def mistral_layer(fields: Fields, index: int) -> Fields:
    return {"window": fields["sliding_window"]}


def qwen2_layer(fields: Fields, index: int) -> Fields:
    kinds = fields.get("layer_types")
    sliding = kinds[index] == "sliding_attention" if kinds else index >= fields.get("max_window_layers", 28)
    window = fields["sliding_window"] if sliding and fields.get("use_sliding_window") else None
    return {"qkv_bias": True, "window": window}


def qwen3_layer(fields: Fields, index: int) -> Fields:
    bias = fields.get("attention_bias", False)
    return qwen2_layer(fields, index) | {"qkv_bias": bias, "output_bias": bias, "head_norms": True}


class Family(NamedTuple):
    model_type: str
    layer: Callable[[Fields, int], Fields]  # How a layer differs from PLAIN_LAYER.
    defaults: Fields  # For fields that config.json leaves out.


PLAIN_LAYER = {"window": None, "qkv_bias": False, "output_bias": False, "mlp_bias": False, "head_norms": False}
QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}
MISTRAL_DEFAULTS = {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}
FAMILIES = {
    "LlamaForCausalLM": Family("llama", llama_layer, {"max_position_embeddings": 2048}),
    "MistralForCausalLM": Family("mistral", mistral_layer, MISTRAL_DEFAULTS),
    "Qwen2ForCausalLM": Family("qwen2", qwen2_layer, QWEN_DEFAULTS),
    "Qwen3ForCausalLM": Family("qwen3", qwen3_layer, QWEN_DEFAULTS | {"head_dim": 128}),
}


def read_config(fields: Fields) -> ModelConfig:
    try:
        family = find_family(fields)
        fields = family.defaults | fields
        rope = {"rope_theta": fields.get("rope_theta", 10000.0)}
        rope |= fields.get("rope_scaling") or fields.get("rope_parameters") or {}
        rope.setdefault("rope_type", rope.get("type", "default"))
        rope.setdefault("original_max_position_embeddings", fields["max_position_embeddings"])
        refuse_unsupported(fields, rope)
        heads = fields["num_attention_heads"]
        shape = {
            "num_attention_heads": heads,
            "num_key_value_heads": fields.get("num_key_value_heads") or heads,
            "head_dim": fields.get("head_dim") or fields["hidden_size"] // heads,
        }
        if heads % shape["num_key_value_heads"] or shape["head_dim"] % 2:
            raise ValueError("the KV heads must divide the heads, and the head size must be even")
        layers = [shape | PLAIN_LAYER | family.layer(fields, index) for index in range(fields["num_hidden_layers"])]
        dtype = fields.get("dtype") or fields.get("torch_dtype")
        return msgspec.convert(fields | {"rope": rope, "layers": layers, "dtype": dtype}, ModelConfig)
    except KeyError as error:
        raise StartError(f"config.json lacks {error}.") from None
    except (TypeError, ValueError, IndexError, ZeroDivisionError, msgspec.ValidationError) as error:
        raise StartError(f"config.json is not valid: {error}") from None


def find_family(fields: Fields) -> Family:
    named = fields.get("architectures") or [fields.get("model_type")]
    for architecture, family in FAMILIES.items():
        if named[0] in (architecture, family.model_type):
            return family
    raise StartError(f"The architecture {named[0]} is not supported. These are: {', '.join(FAMILIES)}.")


def refuse_unsupported(fields: Fields, rope: Fields) -> None:
    quantization = fields.get("quantization_config")
    checks: list[tuple[str, Any, tuple[Any, ...]]] = [
        ("quantization", quantization and quantization.get("quant_method", "of an unnamed kind"), (None,)),
        ("hidden_act", fields.get("hidden_act", "silu"), ("silu", "swish")),
        ("RoPE type", rope["rope_type"], ("default", "linear", "llama3")),
        ("partial_rotary_factor", (fields | rope).get("partial_rotary_factor"), (None, 1)),
        ("dtype", fields.get("dtype") or fields.get("torch_dtype"), (None, "bfloat16", "float16", "float32")),
        ("dual_chunk_attention_config", fields.get("dual_chunk_attention_config"), (None,)),
        *(("layer type", kind, ("full_attention", "sliding_attention")) for kind in fields.get("layer_types") or ()),
    ]
    for name, value, supported in checks:
        if value not in supported:
            raise StartError(f"This model's {name}, {value}, is not supported.")
