"""A tiny vision model as a GGUF file and an `mmproj` file, laid out as llama.cpp's converter would."""

import json
import re
from types import SimpleNamespace

import gguf
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import END, replace_tensors
from tests.support.gguf_files import BYTE_VOCABULARY, convert, quantize, transpose_rows, write_gguf
from tests.support.vision_families import MARKERS, TEMPLATE, TOKENS, kind_of, load_vision_reference

TOWER_TENSOR = re.compile(r"(model\.)?(visual|vision_\w+|embed_vision|multi_modal_projector|connector)\.")
PROJECTOR_TYPES = {"qwen": "qwen3vl_merger", "gemma4": "gemma4v", "mistral3": "pixtral", "idefics3": "idefics3"}
# What the converter calls some tensors before it looks them up.
RENAMED = {
    "model.visual.deepstack": "DEEP_STACK",
    "model.visual.": "visual.",
    "DEEP_STACK": "model.visual.deepstack",
    "visual.merger.linear_fc1": "visual.merger.mlp.0",
    "visual.merger.linear_fc2": "visual.merger.mlp.2",
    "visual.merger.norm": "visual.merger.ln_q",
    "model.vision_tower.encoder.": "vision_model.model.",
    ".linear.weight": ".weight",
    "position_embedding_table": "position_embedding_table.weight",
}
SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
# The files do not record these limits, which keep the tiny models' images small.
PROCESSOR_KWARGS = {"min_pixels": 64, "max_pixels": 6400, "max_soft_tokens": 70}


def write_text_model(folder, path):
    """Writes the decoder of the vision model in `folder`, in float32."""
    model = load_vision_reference(folder)
    config = model.config.text_config
    config.tie_word_embeddings = model.lm_head.weight is model.get_input_embeddings().weight
    weights = model.model.get_submodule("text_model" if hasattr(model.model, "text_model") else "language_model")
    state = weights.state_dict(prefix="model.") | {"lm_head.weight": model.lm_head.weight.data}
    keys, tensors = convert(SimpleNamespace(config=config, model=weights, state_dict=lambda: state))
    return write_gguf(path, keys | vocabulary(kind_of(model.config.model_type)), tensors)


def vocabulary(kind):
    """The image's special tokens follow the end token, as they do in the tiny model's tokenizer.json."""

    def with_image_tokens(key, values):
        return {key: [*BYTE_VOCABULARY[key][: END + 1], *values, *BYTE_VOCABULARY[key][END + 1 : -len(values)]]}

    tokens = with_image_tokens("tokenizer.ggml.tokens", TOKENS[kind])
    types = with_image_tokens("tokenizer.ggml.token_type", [int(gguf.TokenType.CONTROL)] * len(TOKENS[kind]))
    return BYTE_VOCABULARY | tokens | types | {"tokenizer.chat_template": TEMPLATE.replace("MARKER", MARKERS[kind])}


def convert_tower(folder, matrix_type="F32"):
    """The keys and tensors of an `mmproj` file. The safetensors in `folder` are rounded to the same values."""
    config = json.loads((folder / "config.json").read_text())
    weights = load_file(folder / "model.safetensors")
    tensors = {}
    for name in filter(TOWER_TENSOR.match, list(weights)):
        type_name = "F32"
        if weights[name].dim() == 2 and not re.search("pos_embed|position_embedding|patch_embed|patch_merger", name):
            fits_blocks = weights[name].shape[1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[matrix_type]][0] == 0
            type_name = matrix_type if fits_blocks else "F16"
        data = quantize(torch.atleast_1d(weights[name]), type_name)
        rounded = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[type_name])
        weights[name] = torch.tensor(rounded).view(weights[name].shape)
        tensors |= {key: (part, type_name) for key, part in stored_tensors(name, data, config["vision_config"]).items()}
    replace_tensors(folder, weights)
    return tower_keys(config, json.loads((folder / "preprocessor_config.json").read_text())), tensors


def stored_tensors(name, data, tower):
    is_pixtral_query_or_key = re.search(r"\.attention\.[qk]_proj", name)
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    name = re.sub(r"(?<=merger_list\.)\d+", lambda index: str(tower["deepstack_visual_indexes"][int(index[0])]), name)
    stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4).get_name(name, try_suffixes=SUFFIXES)
    stored = "v.post_ln." + name.rpartition(".")[2] if "merger.ln_q" in name else stored
    if data.ndim == 5:  # Qwen's convolution has two frames.
        return {stored: data[:, :, 0], f"{stored}.1": data[:, :, 1]}
    if "patch_embedder.input_proj" in name:
        data = data.reshape(-1, tower["patch_size"], tower["patch_size"], 3).transpose(0, 3, 1, 2)
    if is_pixtral_query_or_key:
        data = transpose_rows(data, tower["num_attention_heads"], 2, -1, 1)
    return {stored: data}


def tower_keys(config, processor):
    kind = kind_of(config["model_type"])
    tower = config["vision_config"]
    table_side = int(tower.get("num_position_embeddings", 0) ** 0.5)
    vision = {
        "projection_dim": config["text_config"]["hidden_size"],
        "image_size": tower.get("image_size") or table_side * tower["patch_size"] or 224,
        "patch_size": tower["patch_size"],
        "embedding_length": tower["hidden_size"],
        "feed_forward_length": tower["intermediate_size"],
        "block_count": tower.get("depth") or tower["num_hidden_layers"],
        "attention.head_count": tower.get("num_heads") or tower["num_attention_heads"],
        "attention.layer_norm_epsilon": 1e-5 if kind == "mistral3" else 1e-6,
        "image_mean": list(map(float, processor["image_mean"])),
        "image_std": list(map(float, processor["image_std"])),
        "spatial_merge_size": (config | tower).get("spatial_merge_size"),
        "projector.scale_factor": config.get("scale_factor"),
        "preproc_image_size": processor["size"]["longest_edge"] if kind == "idefics3" else None,
    }
    return {f"clip.vision.{key}": value for key, value in vision.items()} | {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.vision.projector_type" if kind == "gemma4" else "clip.projector_type": PROJECTOR_TYPES[kind],
        "clip.use_silu" if tower.get("hidden_act") == "silu" else "clip.use_gelu": True,
    }
