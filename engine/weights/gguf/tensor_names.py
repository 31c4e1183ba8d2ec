"""Maps our names for tensors to GGUF's names, like `Family.tensor_names`. GGUF stacks a layer's experts.

`*` stands for an index. A "mixer" is a layer's attention, or its recurrent sublayer.
"""

COMMON = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "lm_head": "output",
    "layers.*.mixer_norm": "blk.*.attn_norm",
    "layers.*.attention.q_proj": "blk.*.attn_q",
    "layers.*.attention.k_proj": "blk.*.attn_k",
    "layers.*.attention.v_proj": "blk.*.attn_v",
    "layers.*.attention.o_proj": "blk.*.attn_output",
    "layers.*.attention.q_norm": "blk.*.attn_q_norm",
    "layers.*.attention.k_norm": "blk.*.attn_k_norm",
    "layers.*.feed_forward_norm": "blk.*.ffn_norm",
    "layers.*.mlp.gate_proj": "blk.*.ffn_gate",
    "layers.*.mlp.up_proj": "blk.*.ffn_up",
    "layers.*.mlp.down_proj": "blk.*.ffn_down",
    "layers.*.moe.router": "blk.*.ffn_gate_inp",
    "layers.*.moe.experts.*.gate_proj": "blk.*.ffn_gate_exps",
    "layers.*.moe.experts.*.up_proj": "blk.*.ffn_up_exps",
    "layers.*.moe.experts.*.down_proj": "blk.*.ffn_down_exps",
    "layers.*.moe.stacked.gate_up_proj": "blk.*.ffn_gate_up_exps.weight",
    "layers.*.moe.stacked.down_proj": "blk.*.ffn_down_exps.weight",
}
QWEN3_5 = COMMON | {
    "layers.*.feed_forward_norm": "blk.*.post_attention_norm",
    "layers.*.delta_net.in_proj_qkv": "blk.*.attn_qkv",
    "layers.*.delta_net.in_proj_z": "blk.*.attn_gate",
    "layers.*.delta_net.in_proj_b": "blk.*.ssm_beta",
    "layers.*.delta_net.in_proj_a": "blk.*.ssm_alpha",
    "layers.*.delta_net.conv": "blk.*.ssm_conv1d",
    "layers.*.delta_net.log_decay": "blk.*.ssm_a",
    "layers.*.delta_net.rate_bias": "blk.*.ssm_dt.bias",
    "layers.*.delta_net.head_norm": "blk.*.ssm_norm",
    "layers.*.delta_net.out_proj": "blk.*.ssm_out",
    "layers.*.moe.shared_expert.gate_proj": "blk.*.ffn_gate_shexp",
    "layers.*.moe.shared_expert.up_proj": "blk.*.ffn_up_shexp",
    "layers.*.moe.shared_expert.down_proj": "blk.*.ffn_down_shexp",
    "layers.*.moe.shared_expert_gate": "blk.*.ffn_gate_inp_shexp",
}
GEMMA4 = COMMON | {
    "layers.*.mixer_output_norm": "blk.*.post_attention_norm",
    "layers.*.feed_forward_output_norm": "blk.*.post_ffw_norm",
    "layers.*.scalar": "blk.*.layer_output_scale.weight",  # One number that multiplies the layer's output.
    "layers.*.mlp.output_norm": "blk.*.post_ffw_norm_1",
    "layers.*.moe.input_norm": "blk.*.pre_ffw_norm_2",
    "layers.*.moe.output_norm": "blk.*.post_ffw_norm_2",
    "layers.*.moe.router_scale": "blk.*.ffn_gate_inp.scale",
    "layers.*.moe.expert_scales": "blk.*.ffn_down_exps.scale",
    "per_layer_embedding.table": "per_layer_token_embd",
    "per_layer_embedding.projection": "per_layer_model_proj",
    "per_layer_embedding.projection_norm": "per_layer_proj_norm",
    "layers.*.per_layer_embedding.gate_proj": "blk.*.inp_gate",
    "layers.*.per_layer_embedding.out_proj": "blk.*.proj",
    "layers.*.per_layer_embedding.output_norm": "blk.*.post_norm",
}
GPT_OSS = COMMON | {
    "layers.*.feed_forward_norm": "blk.*.post_attention_norm",
    "layers.*.attention.sinks": "blk.*.attn_sinks.weight",
}

# The vision towers, in `mmproj` files.
COMMON_TOWER = {
    "patch_embedding": "v.patch_embd",
    "position_embedding": "v.position_embd",
    "layers.*.attention_norm": "v.blk.*.ln1",
    "layers.*.attention.qkv_proj": "v.blk.*.attn_qkv",
    "layers.*.attention.q_proj": "v.blk.*.attn_q",
    "layers.*.attention.k_proj": "v.blk.*.attn_k",
    "layers.*.attention.v_proj": "v.blk.*.attn_v",
    "layers.*.attention.o_proj": "v.blk.*.attn_out",
    "layers.*.mlp_norm": "v.blk.*.ln2",
    "layers.*.mlp.gate_proj": "v.blk.*.ffn_gate",
    "layers.*.mlp.up_proj": "v.blk.*.ffn_up",
    "layers.*.mlp.down_proj": "v.blk.*.ffn_down",
    "connector.norm": "v.post_ln",
}
IDEFICS3_TOWER = COMMON_TOWER | {"connector.out_proj": "mm.model.fc"}
QWEN3_VL_TOWER = COMMON_TOWER | {
    "patch_embedding.second_frame": "v.patch_embd.weight.1",
    "connector.up_proj": "mm.0",
    "connector.out_proj": "mm.2",
    "deep_stack.*.norm": "v.deepstack.*.norm",
    "deep_stack.*.up_proj": "v.deepstack.*.fc1",
    "deep_stack.*.out_proj": "v.deepstack.*.fc2",
}
GEMMA4_TOWER = COMMON_TOWER | {
    "layers.*.attention.q_norm": "v.blk.*.attn_q_norm",
    "layers.*.attention.k_norm": "v.blk.*.attn_k_norm",
    "layers.*.attention_output_norm": "v.blk.*.attn_post_norm",
    "layers.*.mlp_output_norm": "v.blk.*.ffn_post_norm",
    "connector.mean": "v.std_bias",
    "connector.scale": "v.std_scale",
    "connector.out_proj": "mm.input_projection",
}
PIXTRAL_TOWER = COMMON_TOWER | {
    "patch_norm": "v.pre_ln",
    "connector.norm": "mm.input_norm",
    "connector.merge_proj": "mm.patch_merger",
    "connector.up_proj": "mm.1",
    "connector.out_proj": "mm.2",
}
