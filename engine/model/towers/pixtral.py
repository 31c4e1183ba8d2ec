"""Pixtral, the tower of Mistral 3: layers like Llama's, with 2D RoPE and no learned positions."""

from chairlift.engine.model.families.fields import Fields, require
from chairlift.engine.model.specs.tower import COLOURS, Gelu, Merge, Normalise, Project, TowerActivation, TowerSpec
from chairlift.engine.model.towers.family import TowerFamily, read_rope_theta

NORM_EPS = 1e-5
DEFAULTS = {
    "model_type": "pixtral",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_channels": COLOURS,
    "hidden_act": "gelu",
}
# `TowerSpec.activation`, by the activation's name in config.json.
ACTIVATIONS: dict[str, TowerActivation] = {"gelu": "exact_gelu", "gelu_pytorch_tanh": "gelu", "silu": "silu"}
LAYER = "vision_tower.transformer.layers.*"
TENSOR_NAMES = {
    "patch_embedding": "vision_tower.patch_conv",
    "patch_norm": "vision_tower.ln_pre",
    "layers.*.attention_norm": f"{LAYER}.attention_norm",
    "layers.*.attention.q_proj": f"{LAYER}.attention.q_proj",
    "layers.*.attention.k_proj": f"{LAYER}.attention.k_proj",
    "layers.*.attention.v_proj": f"{LAYER}.attention.v_proj",
    "layers.*.attention.o_proj": f"{LAYER}.attention.o_proj",
    "layers.*.mlp_norm": f"{LAYER}.ffn_norm",
    "layers.*.mlp.gate_proj": f"{LAYER}.feed_forward.gate_proj",
    "layers.*.mlp.up_proj": f"{LAYER}.feed_forward.up_proj",
    "layers.*.mlp.down_proj": f"{LAYER}.feed_forward.down_proj",
    "connector.norm": "multi_modal_projector.norm",
    "connector.merge_proj": "multi_modal_projector.patch_merger.merging_layer",
    "connector.up_proj": "multi_modal_projector.linear_1",
    "connector.out_proj": "multi_modal_projector.linear_2",
}


def describe(config_json: Fields) -> TowerSpec:
    fields = DEFAULTS | config_json["vision_config"]
    require("vision tower's model_type", fields["model_type"], ("pixtral",))
    require("vision tower's hidden_act", fields["hidden_act"], ACTIVATIONS)
    require("vision tower's num_channels", fields["num_channels"], (COLOURS,))
    require("projector_hidden_act", config_json.get("projector_hidden_act", "gelu"), ("gelu",))
    require("vision_feature_layer", config_json.get("vision_feature_layer", -1), (-1, fields["num_hidden_layers"]))
    bias = config_json.get("multimodal_projector_bias", False)
    return TowerSpec(
        family="pixtral",
        patch_size=fields["patch_size"],
        patch_norm=True,
        merge_size=config_json.get("spatial_merge_size", 2),
        hidden_size=fields["hidden_size"],
        layers=fields["num_hidden_layers"],
        heads=fields["num_attention_heads"],
        head_size=fields["hidden_size"] // fields["num_attention_heads"],
        intermediate_size=fields["intermediate_size"],
        activation=ACTIVATIONS[fields["hidden_act"]],
        gated=True,
        bias=False,
        rms_norms=True,
        norm_eps=NORM_EPS,
        positions="none",
        rope_theta=read_rope_theta(fields, default=10000.0),
        rope_layout="staggered",
        connector=(
            Normalise(epsilon=None),
            Merge(),
            Project("merge_proj", fields["hidden_size"], inputs_by_channel=True),
            Project("up_proj", bias=bias),
            Gelu(),
            Project("out_proj", bias=bias),
        ),
    )


FAMILY = TowerFamily(describe=describe, modules=("vision_tower.", "multi_modal_projector."), tensor_names=TENSOR_NAMES)
