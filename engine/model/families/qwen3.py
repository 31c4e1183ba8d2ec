"""Qwen3: Llama with a norm on each head's query and key, and Qwen2's optional sliding window."""

from msgspec.structs import replace

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families import llama, qwen2
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields, read_attention, read_mlp

TENSOR_NAMES = llama.TENSOR_NAMES | {
    "layers.*.attention.q_norm": "model.layers.*.self_attn.q_norm",
    "layers.*.attention.k_norm": "model.layers.*.self_attn.k_norm",
}


def describe_layer(fields: Fields, index: int) -> Layer:
    attention = replace(read_attention(fields), window=qwen2.read_window(fields, index), qk_norm=True)
    return Layer(attention, read_mlp(fields))


FAMILY = Family(defaults=qwen2.DEFAULTS | {"head_dim": 128}, describe_layer=describe_layer, tensor_names=TENSOR_NAMES)
