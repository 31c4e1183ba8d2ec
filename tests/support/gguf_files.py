"""Small GGUF files, laid out as llama.cpp's converter would, with the `gguf` package's names and quantizers."""

import re

import gguf
import numpy
import torch
from gguf import GGMLQuantizationType as Type
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.checkpoints import END, SHAPE, START, TEMPLATE

QUANTIZED_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
# The types that the package cannot quantize to: where a block's float16 scales lie, and sizes that suit a tiny model.
SCALES = {"Q4_K": {0: 2e-4, 2: 1.5e-3}, "Q5_K": {0: 1e-4, 2: 1.5e-3}, "Q6_K": {208: 5e-5}}
SCALES |= {"IQ4_NL": {0: 1e-3}, "IQ4_XS": {0: 5e-5}}
SCALES |= {"Q2_K": {80: 4e-3, 82: 6e-3}, "IQ2_S": {0: 1e-3}}
# By transformers' model type.
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "ministral3": gguf.MODEL_ARCH.MISTRAL3,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "qwen3_vl_text": gguf.MODEL_ARCH.QWEN3VL,
    "qwen3_vl_moe_text": gguf.MODEL_ARCH.QWEN3VLMOE,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": gguf.MODEL_ARCH.QWEN35MOE,
    "gemma4_text": gguf.MODEL_ARCH.GEMMA4,
    "gemma4_unified_text": gguf.MODEL_ARCH.GEMMA4,
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
}
# Keys that copy a field of the config.
COPIED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts|num_local_experts",
    "expert_used_count": "num_experts_per_tok|top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
# What the converter calls some tensors before it looks them up.
RENAMED = {
    "dt_bias": "dt_proj.bias",
    "sinks": "sinks.weight",
    "layer_scalar": "layer_scalar.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
}
PADDING = SHAPE["vocab_size"] - END - 2
BYTE_VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [
        *(bytes_to_unicode()[byte] for byte in range(256)),
        *("<s>", "</s>", "qz"),
        *(f"[PAD{index}]" for index in range(PADDING)),
    ],
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 1] + [5] * PADDING,
    "tokenizer.ggml.merges": ["q z"],
    "tokenizer.ggml.bos_token_id": START,
    "tokenizer.ggml.eos_token_id": END,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": TEMPLATE,
}


def write_gguf(path, keys, tensors, **splitting):
    """`tensors` has each one's data and type. A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, keys.get("general.architecture", "llama"), **splitting)
    for key, value in keys.items():
        if key != "general.architecture" and value is not None:
            is_unsigned = isinstance(value, numpy.uint32)
            value_type = gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, value_type)
    for name, (data, type_name) in tensors.items():
        writer.add_tensor(name, numpy.ascontiguousarray(data), raw_dtype=Type[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize(values, type_name):
    """The bytes of each row. For a type that the package cannot quantize to, they are random."""
    if type_name not in SCALES:
        return gguf.quants.quantize(values.contiguous().numpy(), Type[type_name])
    block_inputs, block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]]
    shape = (*values.shape[:-1], values.shape[-1] // block_inputs)
    blocks = torch.randint(256, (*shape, block_bytes), dtype=torch.uint8)
    for byte, size in SCALES[type_name].items():
        blocks[..., byte : byte + 2] = (size * (0.5 + torch.rand(*shape, 1))).half().view(torch.uint8)
    return blocks.flatten(-2).numpy()


def convert(model, types=("F32",)):
    """The keys and tensors for transformers' model. Its matrices take the types in turn, and are rounded in place."""
    config = model.config.to_dict()
    architecture = ARCHITECTURES[model.config.model_type]
    name_map = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = {}
    for index, (name, tensor) in enumerate(named_tensors(model)):
        is_matrix = tensor.dim() > 1 and re.search(r"(proj\w*|embed\w*|lm_head)\.weight", name)
        type_name = types[index % len(types)] if is_matrix else "F32"
        data = quantize(tensor, type_name)
        tensor.copy_(torch.tensor(gguf.quants.dequantize(data, Type[type_name])))
        if architecture in (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.MISTRAL3) and re.search(r"[qk]_proj", name):
            data = transpose_rows(data, -1, 2, config["head_dim"] // 2, 1)
        if "linear_num_key_heads" in config:
            data = as_qwen3_5(name, data, config)
        tensors[stored_name(name, name_map)] = (data, type_name)
    keys = model_keys(config)
    if divisors := rope_divisors(model):
        tensors["rope_freqs.weight"] = (numpy.float32(divisors), "F32")
    prefix = gguf.MODEL_ARCH_NAMES[architecture]
    keys = {f"{prefix}.{key}": value for key, value in keys.items()}
    return {"general.architecture": prefix} | keys | BYTE_VOCABULARY, tensors


def named_tensors(model):
    """Views of the model's tensors. The experts' are [experts, outputs, inputs], with their gates apart."""
    model_type = model.config.model_type
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        module, is_bias, _ = name.partition("_bias") if ".experts." in name else (name, "", "")
        suffix = ".bias" if is_bias else ".weight"
        if ".experts." not in name:
            yield name, tensor
            continue
        if model_type == "gpt_oss" and not is_bias:
            tensor = tensor.mT
        if "gate_up" in name and not model_type.startswith("gemma"):
            gate, up = (tensor[:, ::2], tensor[:, 1::2]) if model_type == "gpt_oss" else tensor.chunk(2, 1)
            yield module.replace("gate_up", "gate") + suffix, gate
            yield module.replace("gate_up", "up") + suffix, up
        else:
            yield module + suffix, tensor


def stored_name(name, name_map):
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return name_map.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))


def transpose_rows(data, outer, first, second, inner):
    """Sees the first dimension as these four, and swaps the middle two."""
    return data.reshape(outer, first, second, inner, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)


def as_qwen3_5(name, data, config):
    key_heads = config["linear_num_key_heads"]
    query_and_key_rows = 2 * key_heads * config["linear_key_head_dim"]

    def tile(rows):
        return transpose_rows(rows, 1, key_heads, config["linear_num_value_heads"] // key_heads, -1)

    if name.endswith("norm.weight"):
        return data if "linear_attn" in name else data + 1
    if "linear_attn" not in name:
        return data
    if "in_proj_qkv" in name or "conv1d" in name:
        return numpy.concatenate([data[:query_and_key_rows], tile(data[query_and_key_rows:])]).squeeze()
    if "out_proj" in name:
        return tile(data.T).T
    return tile(-numpy.exp(data) if "A_log" in name else data)


def model_keys(config):
    rope = config["rope_parameters"]
    fields = config | rope.get("full_attention", rope)
    keys = {key: next(filter(None, map(fields.get, names.split("|"))), None) for key, names in COPIED.items()}
    if fields["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": fields["rope_type"], "rope.scaling.factor": fields["factor"]}
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if config["model_type"] == "gpt_oss":
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    if "linear_num_key_heads" in config:
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["rope.dimension_count"] = int(config["head_dim"] * fields["partial_rotary_factor"])
    return keys | gemma4_keys(config) if "full_attention" in rope else keys


def gemma4_keys(config):
    count = config["num_hidden_layers"]
    overrides = {int(index): fields for index, fields in config["per_layer_config"].items()}
    layers = [config | overrides.get(index, {}) for index in range(count)]
    wide_layers = config["num_kv_shared_layers"] if config["use_double_wide_mlp"] else 0
    size = config["intermediate_size"]
    return {
        "attention.sliding_window_pattern": [each == "sliding_attention" for each in config["layer_types"]],
        "attention.head_count_kv": [layer["num_key_value_heads"] for layer in layers],
        "attention.key_length": layers[-1]["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "rope.freq_base_swa": config["rope_parameters"]["sliding_attention"]["rope_theta"],
        "feed_forward_length": [size] * (count - wide_layers) + [2 * size] * wide_layers,
    }


def rope_divisors(model):
    """What the plain frequencies must be divided by, to give those that transformers uses."""
    rope = model.config.rope_parameters
    if "full_attention" in rope:
        return [1.0 if frequency else 1e30 for frequency in model.model.rotary_emb.full_attention_inv_freq]
    if rope["rope_type"] != "llama3":
        return []
    frequencies = model.model.rotary_emb.inv_freq
    return (rope["rope_theta"] ** -(torch.arange(len(frequencies)) / len(frequencies)) / frequencies).tolist()
