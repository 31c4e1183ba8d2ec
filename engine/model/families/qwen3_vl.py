"""The text models of Qwen3-VL, dense or with experts: Qwen3 with multimodal RoPE, and with no sliding window."""

from msgspec.structs import replace

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families import qwen3, qwen3_moe
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields, read_attention, read_mlp, read_moe, rope_parameters
from chairlift.engine.model.specs.attention import AttentionSpec

DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 500000.0}
DEFAULT_MROPE_SECTION = (24, 20, 20)  # How many of RoPE's pairs follow time, height and width.


def describe_attention(fields: Fields) -> AttentionSpec:
    section = rope_parameters(fields).get("mrope_section") or DEFAULT_MROPE_SECTION
    return replace(read_attention(fields), qk_norm=True, mrope_section=section)


def describe_dense_layer(fields: Fields, index: int) -> Layer:
    return Layer(describe_attention(fields), read_mlp(fields))


def describe_moe_layer(fields: Fields, index: int) -> Layer:
    feed_forward = read_moe(fields, renormalise=True) if qwen3_moe.has_experts(fields, index) else read_mlp(fields)
    return Layer(describe_attention(fields), feed_forward)


FAMILY = Family(
    defaults=DEFAULTS | {"head_dim": 128, "num_key_value_heads": 32},
    describe_layer=describe_dense_layer,
    tensor_names=qwen3.TENSOR_NAMES,
)
MOE_FAMILY = Family(
    defaults=DEFAULTS | {"num_key_value_heads": 16},
    describe_layer=describe_moe_layer,
    tensor_names=qwen3_moe.TENSOR_NAMES,
    transposed_experts=True,
)
