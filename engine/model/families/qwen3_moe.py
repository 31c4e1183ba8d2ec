"""Qwen3 with a mixture of experts in place of the MLP, in all or some of its layers."""

from msgspec.structs import replace

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families import qwen2, qwen3
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields, read_attention, read_mlp, read_moe

TENSOR_NAMES = qwen3.TENSOR_NAMES | {
    "layers.*.moe.router": "model.layers.*.mlp.gate",
    "layers.*.moe.experts.*.gate_proj": "model.layers.*.mlp.experts.*.gate_proj",
    "layers.*.moe.experts.*.up_proj": "model.layers.*.mlp.experts.*.up_proj",
    "layers.*.moe.experts.*.down_proj": "model.layers.*.mlp.experts.*.down_proj",
    "layers.*.moe.stacked.gate_up_proj": "model.layers.*.mlp.experts.gate_up_proj",
    "layers.*.moe.stacked.down_proj": "model.layers.*.mlp.experts.down_proj",
}


def has_experts(fields: Fields, index: int) -> bool:
    if index in (fields.get("mlp_only_layers") or ()):
        return False
    interval: int = fields.get("decoder_sparse_step", 1)
    return (index + 1) % interval == 0


def describe_layer(fields: Fields, index: int) -> Layer:
    window = fields["sliding_window"] if fields.get("use_sliding_window") else None
    attention = replace(read_attention(fields), window=window, qk_norm=True)
    if has_experts(fields, index):
        return Layer(attention, read_moe(fields, renormalise=fields.get("norm_topk_prob", False)))
    return Layer(attention, read_mlp(fields))


FAMILY = Family(
    defaults=qwen2.DEFAULTS | {"num_key_value_heads": 4}, describe_layer=describe_layer, tensor_names=TENSOR_NAMES
)
