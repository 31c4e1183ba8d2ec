"""Llama, and models of its architecture, such as SmolLM2. The other families are written as changes to Llama."""

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields, read_attention, read_mlp

# Our name for each module, and the checkpoint's. `*` is an index. A "mixer" is attention, or a recurrent sublayer.
TENSOR_NAMES = {
    "embedding": "model.embed_tokens",
    "layers.*.mixer_norm": "model.layers.*.input_layernorm",
    "layers.*.attention.q_proj": "model.layers.*.self_attn.q_proj",
    "layers.*.attention.k_proj": "model.layers.*.self_attn.k_proj",
    "layers.*.attention.v_proj": "model.layers.*.self_attn.v_proj",
    "layers.*.attention.o_proj": "model.layers.*.self_attn.o_proj",
    "layers.*.feed_forward_norm": "model.layers.*.post_attention_layernorm",
    "layers.*.mlp.gate_proj": "model.layers.*.mlp.gate_proj",
    "layers.*.mlp.up_proj": "model.layers.*.mlp.up_proj",
    "layers.*.mlp.down_proj": "model.layers.*.mlp.down_proj",
    "final_norm": "model.norm",
    "lm_head": "lm_head",
}


def describe_layer(fields: Fields, index: int) -> Layer:
    return Layer(read_attention(fields), read_mlp(fields, bias=fields.get("mlp_bias", False)))


FAMILY = Family(defaults={"max_position_embeddings": 2048}, describe_layer=describe_layer, tensor_names=TENSOR_NAMES)
