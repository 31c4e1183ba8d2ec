"""The tower of Idefics3 and SmolVLM: SigLIP on square tiles, with a pixel shuffle and one projection as connector."""

from chairlift.engine.model.families.fields import Fields, require
from chairlift.engine.model.specs.tower import COLOURS, Merge, Normalise, Project, TowerSpec
from chairlift.engine.model.towers.family import TowerFamily

DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_channels": COLOURS,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
TENSOR_NAMES = {
    "patch_embedding": "vision_model.embeddings.patch_embedding",
    "position_embedding": "vision_model.embeddings.position_embedding",
    "layers.*.attention_norm": "vision_model.encoder.layers.*.layer_norm1",
    "layers.*.attention.q_proj": "vision_model.encoder.layers.*.self_attn.q_proj",
    "layers.*.attention.k_proj": "vision_model.encoder.layers.*.self_attn.k_proj",
    "layers.*.attention.v_proj": "vision_model.encoder.layers.*.self_attn.v_proj",
    "layers.*.attention.o_proj": "vision_model.encoder.layers.*.self_attn.out_proj",
    "layers.*.mlp_norm": "vision_model.encoder.layers.*.layer_norm2",
    "layers.*.mlp.up_proj": "vision_model.encoder.layers.*.mlp.fc1",
    "layers.*.mlp.down_proj": "vision_model.encoder.layers.*.mlp.fc2",
    "connector.norm": "vision_model.post_layernorm",
    "connector.out_proj": "connector.modality_projection.proj",
}


def describe(config_json: Fields) -> TowerSpec:
    fields = DEFAULTS | config_json["vision_config"]
    require("vision tower's hidden_act", fields["hidden_act"], ("gelu_pytorch_tanh",))
    require("vision tower's num_channels", fields["num_channels"], (COLOURS,))
    return TowerSpec(
        family="idefics3",
        patch_size=fields["patch_size"],
        merge_size=config_json.get("scale_factor", 2),
        hidden_size=fields["hidden_size"],
        layers=fields["num_hidden_layers"],
        heads=fields["num_attention_heads"],
        head_size=fields["hidden_size"] // fields["num_attention_heads"],
        intermediate_size=fields["intermediate_size"],
        norm_eps=fields["layer_norm_eps"],
        position_rows=(fields["image_size"] // fields["patch_size"]) ** 2,
        connector=(Normalise(fields["layer_norm_eps"]), Merge(), Project("out_proj")),
    )


FAMILY = TowerFamily(describe=describe, modules=("vision_model.", "connector."), tensor_names=TENSOR_NAMES)
