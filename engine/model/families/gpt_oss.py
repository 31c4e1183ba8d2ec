"""gpt-oss: experts with a clamped SwiGLU, attention sinks, a short window in every other layer, and many biases."""

from msgspec.structs import replace

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families import llama
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields, read_attention, read_moe, require

# The kernels hard-code these two values, so a config with other values is refused.
SWIGLU_FIELDS = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
DEFAULTS = SWIGLU_FIELDS | {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
}
TENSOR_NAMES = llama.TENSOR_NAMES | {
    "layers.*.attention.sinks": "model.layers.*.self_attn.sinks",
    "layers.*.moe.router": "model.layers.*.mlp.router",
    "layers.*.moe.experts.*.gate_proj": "model.layers.*.mlp.experts.*.gate_proj",
    "layers.*.moe.experts.*.up_proj": "model.layers.*.mlp.experts.*.up_proj",
    "layers.*.moe.experts.*.down_proj": "model.layers.*.mlp.experts.*.down_proj",
    "layers.*.moe.interleaved.gate_up_proj": "model.layers.*.mlp.experts.gate_up_proj",
    "layers.*.moe.interleaved.gate_up_proj_bias": "model.layers.*.mlp.experts.gate_up_proj_bias",
    "layers.*.moe.interleaved.down_proj": "model.layers.*.mlp.experts.down_proj",
    "layers.*.moe.interleaved.down_proj_bias": "model.layers.*.mlp.experts.down_proj_bias",
}


def describe_model(fields: Fields) -> Fields:
    for name, value in SWIGLU_FIELDS.items():
        require(name, fields[name], (value,))
    return {"activation": "clamped_swiglu"}


def describe_layer(fields: Fields, index: int) -> Layer:
    layer_types = fields.get("layer_types")
    is_sliding = layer_types[index] == "sliding_attention" if layer_types else index % 2 == 0
    attention = replace(read_attention(fields), window=fields["sliding_window"] if is_sliding else None, sinks=True)
    moe = read_moe(fields | {"moe_intermediate_size": fields["intermediate_size"]}, renormalise=True)
    return Layer(attention, replace(moe, bias=True))


FAMILY = Family(
    defaults=DEFAULTS,
    describe_model=describe_model,
    describe_layer=describe_layer,
    tensor_names=TENSOR_NAMES,
    transposed_experts=True,
)
