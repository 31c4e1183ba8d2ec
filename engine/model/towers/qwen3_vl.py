"""The tower of Qwen3-VL and Qwen3.5: whole images of any shape, with 2D RoPE and interpolated position embeddings.

Qwen3-VL also has DeepStack: extra connectors read the tower's middle layers, and feed the decoder's first layers.
"""

from chairlift.engine.model.families.fields import Fields, require
from chairlift.engine.model.specs.tower import COLOURS, ConnectorStep, Gelu, Merge, Normalise, Project, TowerSpec
from chairlift.engine.model.towers.family import TowerFamily, read_rope_theta

NORM_EPS = 1e-6
DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": COLOURS,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": (8, 16, 24),
}
TENSOR_NAMES = {
    "patch_embedding": "visual.patch_embed.proj",
    "position_embedding": "visual.pos_embed",
    "layers.*.attention_norm": "visual.blocks.*.norm1",
    "layers.*.attention.qkv_proj": "visual.blocks.*.attn.qkv",
    "layers.*.attention.o_proj": "visual.blocks.*.attn.proj",
    "layers.*.mlp_norm": "visual.blocks.*.norm2",
    "layers.*.mlp.up_proj": "visual.blocks.*.mlp.linear_fc1",
    "layers.*.mlp.down_proj": "visual.blocks.*.mlp.linear_fc2",
    "connector.norm": "visual.merger.norm",
    "connector.up_proj": "visual.merger.linear_fc1",
    "connector.out_proj": "visual.merger.linear_fc2",
    "deep_stack.*.norm": "visual.deepstack_merger_list.*.norm",
    "deep_stack.*.up_proj": "visual.deepstack_merger_list.*.linear_fc1",
    "deep_stack.*.out_proj": "visual.deepstack_merger_list.*.linear_fc2",
}


def describe(config_json: Fields) -> TowerSpec:
    fields = DEFAULTS | config_json["vision_config"]
    require("vision tower's hidden_act", fields["hidden_act"], ("gelu_pytorch_tanh",))
    require("vision tower's in_channels", fields["in_channels"], (COLOURS,))
    # Qwen3.5's config may list DeepStack's layers, but its model does not read them.
    deep_stack_layers = fields["deepstack_visual_indexes"] if config_json["model_type"].startswith("qwen3_vl") else ()
    if list(deep_stack_layers) != [layer for layer in range(fields["depth"]) if layer in deep_stack_layers]:
        raise ValueError("deepstack_visual_indexes must be layers of the tower, in ascending order")
    merged_size = fields["hidden_size"] * fields["spatial_merge_size"] ** 2
    mlp: list[ConnectorStep] = [Project("up_proj", merged_size, bias=True), Gelu(), Project("out_proj", bias=True)]
    return TowerSpec(
        family="qwen3_vl",
        patch_size=fields["patch_size"],
        patch_frames=fields["temporal_patch_size"],
        merge_size=fields["spatial_merge_size"],
        hidden_size=fields["hidden_size"],
        layers=fields["depth"],
        heads=fields["num_heads"],
        head_size=fields["hidden_size"] // fields["num_heads"],
        intermediate_size=fields["intermediate_size"],
        norm_eps=NORM_EPS,
        positions="interpolated",
        position_rows=fields["num_position_embeddings"],
        rope_theta=read_rope_theta(fields, default=10000.0),
        connector=(Normalise(NORM_EPS), Merge(), *mlp),
        deep_stack_layers=deep_stack_layers,
        deep_stack_connector=(Merge(), Normalise(NORM_EPS), *mlp),
    )


FAMILY = TowerFamily(describe=describe, modules=("visual.",), tensor_names=TENSOR_NAMES)
