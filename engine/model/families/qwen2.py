"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and an optional sliding window."""

from msgspec.structs import replace

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families import llama
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields, read_attention, read_mlp

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}


def read_window(fields: Fields, index: int) -> int | None:
    if layer_types := fields.get("layer_types"):
        is_sliding = layer_types[index] == "sliding_attention"
    else:
        is_sliding = index >= fields.get("max_window_layers", 28)
    return fields["sliding_window"] if is_sliding and fields.get("use_sliding_window") else None


def describe_layer(fields: Fields, index: int) -> Layer:
    attention = replace(read_attention(fields), window=read_window(fields, index), qkv_bias=True, output_bias=False)
    return Layer(attention, read_mlp(fields))


FAMILY = Family(defaults=DEFAULTS, describe_layer=describe_layer, tensor_names=llama.TENSOR_NAMES)
