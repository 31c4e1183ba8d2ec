"""The tower of Gemma 4: layers like those of its decoder, with 2D RoPE, and a connector that averages the patches."""

from chairlift.engine.model.families.fields import Fields, require
from chairlift.engine.model.specs.tower import Average, Project, TowerSpec
from chairlift.engine.model.towers.family import TowerFamily, read_rope_theta

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10240,
    "use_clipped_linears": False,
    "standardize": False,
}
LAYER = "vision_tower.encoder.layers.*"
PROJECTIONS = {
    "layers.*.attention.q_proj": f"{LAYER}.self_attn.q_proj",
    "layers.*.attention.k_proj": f"{LAYER}.self_attn.k_proj",
    "layers.*.attention.v_proj": f"{LAYER}.self_attn.v_proj",
    "layers.*.attention.o_proj": f"{LAYER}.self_attn.o_proj",
    "layers.*.mlp.gate_proj": f"{LAYER}.mlp.gate_proj",
    "layers.*.mlp.up_proj": f"{LAYER}.mlp.up_proj",
    "layers.*.mlp.down_proj": f"{LAYER}.mlp.down_proj",
}
TENSOR_NAMES = {
    "patch_embedding": "vision_tower.patch_embedder.input_proj",
    "position_embedding.weight": "vision_tower.patch_embedder.position_embedding_table",
    "layers.*.attention_norm": f"{LAYER}.input_layernorm",
    "layers.*.attention.q_norm": f"{LAYER}.self_attn.q_norm",
    "layers.*.attention.k_norm": f"{LAYER}.self_attn.k_norm",
    "layers.*.attention_output_norm": f"{LAYER}.post_attention_layernorm",
    "layers.*.mlp_norm": f"{LAYER}.pre_feedforward_layernorm",
    "layers.*.mlp_output_norm": f"{LAYER}.post_feedforward_layernorm",
    "connector.mean": "vision_tower.std_bias",
    "connector.scale": "vision_tower.std_scale",
    "connector.out_proj": "embed_vision.embedding_projection",
    # A projection's clipping limits are stored as `q_proj.input_min` and so on, and its matrix under `q_proj.linear`.
    **PROJECTIONS,
    **{f"{name}.weight": f"{stored}.linear.weight" for name, stored in PROJECTIONS.items()},
}


def describe(config_json: Fields) -> TowerSpec:
    fields = DEFAULTS | config_json["vision_config"]
    require("vision tower's hidden_activation", fields["hidden_activation"], ("gelu_pytorch_tanh",))
    require("vision tower's num_key_value_heads", fields["num_key_value_heads"], (fields["num_attention_heads"],))
    return TowerSpec(
        family="gemma4",
        patch_size=fields["patch_size"],
        colours_last=True,
        merge_size=fields["pooling_kernel_size"],
        hidden_size=fields["hidden_size"],
        layers=fields["num_hidden_layers"],
        heads=fields["num_attention_heads"],
        head_size=fields["head_dim"],
        intermediate_size=fields["intermediate_size"],
        gated=True,
        bias=False,
        rms_norms=True,
        norm_eps=fields["rms_norm_eps"],
        output_norms=True,
        head_norms=True,
        clipped=bool(fields["use_clipped_linears"]),
        positions="by_axis",
        position_rows=fields["position_embedding_size"],
        rope_theta=read_rope_theta(fields, default=100.0),
        rope_layout="halves",
        connector=(Average(standardise=bool(fields["standardize"])), Project("out_proj")),
        whole_images=config_json["text_config"].get("use_bidirectional_attention") == "vision",
    )


FAMILY = TowerFamily(describe=describe, modules=("vision_tower.", "embed_vision."), tensor_names=TENSOR_NAMES)
