"""Ministral 3 and Devstral 2: Mistral with YaRN, and with queries that are scaled up at long positions."""

from msgspec.structs import replace

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families import llama
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields, read_attention, read_mlp, rope_parameters

DEFAULTS = {
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


def describe_layer(fields: Fields, index: int) -> Layer:
    attention = replace(
        read_attention(fields),
        window=fields.get("sliding_window"),
        qkv_bias=False,
        output_bias=False,
        query_beta=rope_parameters(fields)["llama_4_scaling_beta"],
    )
    return Layer(attention, read_mlp(fields))


FAMILY = Family(defaults=DEFAULTS, describe_layer=describe_layer, tensor_names=llama.TENSOR_NAMES)
