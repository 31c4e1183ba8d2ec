"""The text models of Qwen3-VL, dense or with experts: Qwen3 with other defaults, and no sliding window."""

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families import qwen3, qwen3_moe
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields

DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 500000.0}
# Qwen3 reads these fields from config.json. Qwen3-VL always behaves as if they had these values.
FIXED_FIELDS = {"use_sliding_window": False, "sliding_window": None, "norm_topk_prob": True}


def describe_dense_layer(fields: Fields, index: int) -> Layer:
    return qwen3.describe_layer(fields | FIXED_FIELDS, index)


def describe_moe_layer(fields: Fields, index: int) -> Layer:
    return qwen3_moe.describe_layer(fields | FIXED_FIELDS, index)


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
