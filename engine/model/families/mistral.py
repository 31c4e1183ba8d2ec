"""Mistral and Ministral: Llama without biases, and with a sliding window on all, some or none of its layers."""

from msgspec.structs import replace

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families import llama
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields, read_attention, read_mlp


def describe_layer(fields: Fields, index: int) -> Layer:
    layer_types = fields.get("layer_types")
    is_sliding = not layer_types or layer_types[index] == "sliding_attention"
    window = fields["sliding_window"] if is_sliding else None
    attention = replace(read_attention(fields), window=window, qkv_bias=False, output_bias=False)
    return Layer(attention, read_mlp(fields))


FAMILY = Family(
    defaults={"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    describe_layer=describe_layer,
    tensor_names=llama.TENSOR_NAMES,
)
