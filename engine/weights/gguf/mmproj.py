"""Describes the vision tower in an `mmproj` file, which llama.cpp's converter writes beside a model's GGUF file.

The file's metadata is translated into the fields of a `config.json` and of a processor's config. Values that the file
does not record, such as RoPE's base, are left out, so they get the defaults that llama.cpp also assumes.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.families.fields import Fields, explain_config_errors, require
from chairlift.engine.model.specs.attention import AttentionSpec
from chairlift.engine.model.specs.tower import COLOURS
from chairlift.engine.weights.gguf import tensor_names
from chairlift.engine.weights.gguf.header import Header, Metadata
from chairlift.engine.weights.gguf.tensors import StoredTensor, StoredWeights

KEY_PREFIX = re.compile(r"^clip\.(vision\.)?")
# Maps names in `vision_config` to the file's keys, without their prefix.
VISION_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "image_size": "image_size",
    "patch_size": "patch_size",
}
NORM_EPS = "attention.layer_norm_epsilon"
# We do not read these tensors: an encoder of sound, and Pixtral's copy of one token's embedding.
UNUSED_TENSOR = re.compile(r"(a|mm\.a)\.|v\.token_embd\.img_break")
DEEP_STACK_TENSOR = re.compile(r"(?<=^v\.deepstack\.)\d+")


class TowerConfigs(NamedTuple):
    config_json: Fields
    processor_json: Fields


def describe_idefics3(header: Header, vision: Fields, text: ModelConfig) -> TowerConfigs:
    keys = header.metadata
    config_json = {
        "model_type": "idefics3",
        "scale_factor": keys["projector.scale_factor"],
        "vision_config": vision | {"layer_norm_eps": keys[NORM_EPS]},
    }
    return TowerConfigs(config_json, {"size": {"longest_edge": keys.get("preproc_image_size")}})


def describe_qwen3_vl(header: Header, vision: Fields, text: ModelConfig) -> TowerConfigs:
    keys = header.metadata
    # The two families have the same hidden sizes and image tokens. Only Qwen3-VL's towers have DeepStack.
    family, title = ("Qwen3VL", "Qwen3-VL") if deep_stack_layers(header) else ("Qwen3_5", "Qwen3.5")
    if text.family.removesuffix("Moe") != family:
        raise StartError(f"It is for a {title} model, and this model is of another family.")
    require("n_wa_pattern", keys.get("n_wa_pattern", 0), (0,))
    vision |= {
        "depth": vision["num_hidden_layers"],
        "num_heads": vision["num_attention_heads"],
        "spatial_merge_size": keys.get("spatial_merge_size", 2),
        "num_position_embeddings": (vision["image_size"] // vision["patch_size"]) ** 2,
        "deepstack_visual_indexes": deep_stack_layers(header),
    }
    processor_json = {"min_pixels": keys.get("image_min_pixels"), "max_pixels": keys.get("image_max_pixels")}
    return TowerConfigs({"model_type": "qwen3_vl", "vision_config": vision}, processor_json)


def describe_gemma4(header: Header, vision: Fields, text: ModelConfig) -> TowerConfigs:
    keys, tensors = header
    vision |= {
        "num_key_value_heads": vision["num_attention_heads"],
        "head_dim": vision["hidden_size"] // vision["num_attention_heads"],
        "rms_norm_eps": keys[NORM_EPS],
        "pooling_kernel_size": keys.get("projector.scale_factor", 3),
        "position_embedding_size": tensors["v.position_embd.weight"].shape[-2],
        "use_clipped_linears": any(name.endswith(".input_min") for name in tensors if name.startswith("v.")),
        "standardize": "v.std_bias" in tensors,
    }
    sees_whole_images = any(attention.sees_whole_images for attention in attention_specs(text))
    text_config = {"use_bidirectional_attention": "vision" if sees_whole_images else None}
    return TowerConfigs({"model_type": "gemma4", "vision_config": vision, "text_config": text_config}, {})


def describe_pixtral(header: Header, vision: Fields, text: ModelConfig) -> TowerConfigs:
    keys, tensors = header
    if "mm.patch_merger.weight" not in tensors:
        raise StartError("It is for Pixtral 12B, whose connector is not supported. That of Mistral 3 is.")
    config_json = {
        "model_type": "mistral3",
        "spatial_merge_size": keys["spatial_merge_size"],
        "multimodal_projector_bias": "mm.1.bias" in tensors,
        "vision_config": vision | {"hidden_act": "silu" if keys.get("use_silu") else "gelu"},
    }
    return TowerConfigs(config_json, {"size": {"longest_edge": keys.get("preproc_image_size")}})


class Projector(NamedTuple):
    """A kind of tower. llama.cpp names each after its connector, which it calls a projector."""

    describe: Callable[[Header, Fields, ModelConfig], TowerConfigs]
    names: dict[str, str]


# The keys are the values of `clip.projector_type`.
PROJECTORS = {
    "idefics3": Projector(describe_idefics3, tensor_names.IDEFICS3_TOWER),
    "qwen3vl_merger": Projector(describe_qwen3_vl, tensor_names.QWEN3_VL_TOWER),
    "gemma4v": Projector(describe_gemma4, tensor_names.GEMMA4_TOWER),
    "pixtral": Projector(describe_pixtral, tensor_names.PIXTRAL_TOWER),
}


def attention_specs(text: ModelConfig) -> list[AttentionSpec]:
    return [layer.mixer for layer in text.layers if isinstance(layer.mixer, AttentionSpec)]


def deep_stack_layers(header: Header) -> list[int]:
    """The layers of the tower that have a DeepStack connector, whose tensors are named after the layer."""
    return sorted({int(found[0]) for found in map(DEEP_STACK_TENSOR.search, header.tensors) if found})


def describe_mmproj(header: Header, text: ModelConfig) -> tuple[TowerConfigs, StoredWeights]:
    """Raises StartError if the tower is not supported, or if it does not belong to the model that `text` describes."""
    if header.metadata.get("general.architecture") != "clip":
        raise StartError("It is not an mmproj file.")
    keys = {KEY_PREFIX.sub("", key): value for key, value in header.metadata.items()}
    if not keys.get("has_vision_encoder"):
        raise StartError("It has no vision tower.")
    projector = str(keys.get("projector_type"))
    if projector not in PROJECTORS:
        raise StartError(f"Its projector type, {projector}, is not supported. Supported: {', '.join(PROJECTORS)}.")
    tensors = {name: tensor for name, tensor in header.tensors.items() if not UNUSED_TENSOR.match(name)}
    with explain_config_errors():
        vision = describe_transformer(keys, projector, text)
        config_json, processor_json = PROJECTORS[projector].describe(Header(keys, tensors), vision, text)
        processor_json |= {name: keys[name][:COLOURS] for name in ("image_mean", "image_std")}
    tensors = number_deep_stack(swap_old_mlp_names(tensors, vision["hidden_size"]), deep_stack_layers(header))
    return TowerConfigs(config_json, processor_json), StoredWeights(projector, tensors, expert_count=0)


def describe_transformer(keys: Metadata, projector: str, text: ModelConfig) -> Fields:
    """The fields of `vision_config` that all towers have."""
    if keys["projection_dim"] != text.hidden_size:
        raise StartError(f"It is for a model of hidden size {keys['projection_dim']}, not {text.hidden_size}.")
    vision = {name: keys[key] for name, key in VISION_KEYS.items()}
    heads = vision["num_attention_heads"]
    # llama.cpp reads these keys for every tower. We support only the values that the published towers have.
    head_size = vision["hidden_size"] // heads
    supported: Fields = {"attention.head_count_kv": heads, "attention.head_dim": head_size, "feature_layer": []}
    for key, value in supported.items():
        require(key, keys.get(key, value), (value,))
    if projector != "gemma4v":  # llama.cpp ignores these two keys for Gemma 4, whose first files lack them.
        activation = "silu" if keys.get("use_silu") else "gelu" if keys.get("use_gelu") else "quick_gelu"
        require("vision tower's activation", activation, ("gelu", "silu") if projector == "pixtral" else ("gelu",))
    return vision


def swap_old_mlp_names(tensors: dict[str, StoredTensor], hidden_size: int) -> dict[str, StoredTensor]:
    """Older converters called the MLP's first projection `ffn_down`, and its second `ffn_up`. The shapes show that."""
    down = tensors.get("v.blk.0.ffn_down.weight")
    if down is None or down.shape[0] == hidden_size:
        return tensors
    other_name = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("ffn_(up|down)", lambda found: other_name[found[0]], name): each for name, each in tensors.items()}


def number_deep_stack(tensors: dict[str, StoredTensor], layers: list[int]) -> dict[str, StoredTensor]:
    """Number DeepStack's connectors from 0, in place of the numbers of their layers."""

    def renumber(found: re.Match[str]) -> str:
        return str(layers.index(int(found[0])))

    return {DEEP_STACK_TENSOR.sub(renumber, name): tensor for name, tensor in tensors.items()}
