"""Qwen3.5, dense or with experts: a hybrid of Gated DeltaNet layers and a few gated attention layers."""

from msgspec.structs import replace

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families import qwen2, qwen3_moe
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import (
    Fields,
    read_activation,
    read_attention,
    read_mlp,
    read_moe,
    rope_parameters,
)
from chairlift.engine.model.specs.attention import AttentionSpec
from chairlift.engine.model.specs.delta_net import DeltaNetSpec
from chairlift.engine.model.specs.mlp import MlpSpec
from chairlift.engine.model.specs.moe import MoESpec

TENSOR_NAMES = qwen3_moe.TENSOR_NAMES | {
    "layers.*.delta_net.in_proj_qkv": "model.layers.*.linear_attn.in_proj_qkv",
    "layers.*.delta_net.in_proj_z": "model.layers.*.linear_attn.in_proj_z",
    "layers.*.delta_net.in_proj_b": "model.layers.*.linear_attn.in_proj_b",
    "layers.*.delta_net.in_proj_a": "model.layers.*.linear_attn.in_proj_a",
    "layers.*.delta_net.conv": "model.layers.*.linear_attn.conv1d",
    "layers.*.delta_net.log_decay": "model.layers.*.linear_attn.A_log",
    "layers.*.delta_net.rate_bias": "model.layers.*.linear_attn.dt_bias",
    "layers.*.delta_net.head_norm": "model.layers.*.linear_attn.norm",
    "layers.*.delta_net.out_proj": "model.layers.*.linear_attn.out_proj",
    "layers.*.moe.shared_expert.gate_proj": "model.layers.*.mlp.shared_expert.gate_proj",
    "layers.*.moe.shared_expert.up_proj": "model.layers.*.mlp.shared_expert.up_proj",
    "layers.*.moe.shared_expert.down_proj": "model.layers.*.mlp.shared_expert.down_proj",
    "layers.*.moe.shared_expert_gate": "model.layers.*.mlp.shared_expert_gate",
}
DEFAULT_MROPE_SECTION = (11, 11, 10)  # How many of RoPE's pairs follow time, height and width.


def describe_model(fields: Fields) -> Fields:
    return read_activation(fields) | {"norm_offset": 1.0}  # Qwen3.5's RMS norms multiply by 1 + weight.


def describe_layer(fields: Fields, index: int) -> Layer:
    return Layer(describe_mixer(fields, index), describe_feed_forward(fields))


def describe_mixer(fields: Fields, index: int) -> AttentionSpec | DeltaNetSpec:
    """The sublayer that mixes tokens."""
    if layer_types := fields.get("layer_types"):
        is_full_attention = layer_types[index] == "full_attention"
    else:
        is_full_attention = (index + 1) % fields.get("full_attention_interval", 4) == 0
    if is_full_attention:
        section = rope_parameters(fields).get("mrope_section") or DEFAULT_MROPE_SECTION
        return replace(read_attention(fields, partial_rope=True), qk_norm=True, output_gate=True, mrope_section=section)
    return DeltaNetSpec(
        key_heads=fields["linear_num_key_heads"],
        value_heads=fields["linear_num_value_heads"],
        key_size=fields["linear_key_head_dim"],
        value_size=fields["linear_value_head_dim"],
        conv_size=fields["linear_conv_kernel_dim"],
    )


def describe_feed_forward(fields: Fields) -> MlpSpec | MoESpec:
    if "num_experts" in fields or "moe_intermediate_size" in fields:
        return read_moe(fields, renormalise=True, shared_intermediate_size=fields["shared_expert_intermediate_size"])
    return read_mlp(fields)


FAMILY = Family(
    defaults=qwen2.DEFAULTS | {"head_dim": 256, "partial_rotary_factor": 0.25},
    describe_model=describe_model,
    describe_layer=describe_layer,
    tensor_names=TENSOR_NAMES,
    layer_types=("full_attention", "linear_attention"),
)
