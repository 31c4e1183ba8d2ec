"""Describes each kind of draft head, and names its tensors. `model/draft_head.py` explains what a head computes."""

import msgspec
from msgspec.structs import replace

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import Layer, ModelConfig
from chairlift.engine.model.families import gemma4, llama, qwen3_5, read_config
from chairlift.engine.model.families.family import PartNaming
from chairlift.engine.model.families.fields import Fields, explain_config_errors, require
from chairlift.engine.model.specs.attention import AttentionSpec
from chairlift.engine.model.specs.draft_head import DraftHeadSpec, HeadKind

MTP_FAMILIES = ("Qwen3_5", "Qwen3_5Moe")
FAMILIES_WITH_HEADS = (*MTP_FAMILIES, "Gemma4", "Gemma4Unified")  # Their publishers train a head for each model.
# An assistant is Gemma 4's kind of draft head. This maps its `model_type` to the `model_type` of its layers.
ASSISTANT_TYPES = {"gemma4_assistant": "gemma4", "gemma4_unified_assistant": "gemma4_unified"}
EAGLE3_ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Speculator", "Eagle3DraftModel")


def with_prefix(tensor_names: dict[str, str], old: str, new: str) -> dict[str, str]:
    """The entries whose stored names start with `old`, with `new` in its place."""
    return {ours: new + stored.removeprefix(old) for ours, stored in tensor_names.items() if stored.startswith(old)}


def eagle3_naming(layer: str) -> PartNaming:
    """`layer` is the prefix of the layer's tensors."""
    names = with_prefix(llama.TENSOR_NAMES, "model.layers.*.", layer) | {
        "embedding": "embed_tokens",
        "final_norm": "norm",
        "state_norm": f"{layer}hidden_norm",
        "tap_norm": "input_norm",
        "tap_projection": "fc",
    }
    return PartNaming(tensor_names=names, modules=(layer, "embed_tokens", "norm", "input_norm", "fc", "lm_head", "d2t"))


MTP_NAMING = PartNaming(
    tensor_names=with_prefix(qwen3_5.TENSOR_NAMES, "model.", "mtp.")
    | {
        "embedding_norm": "mtp.pre_fc_norm_embedding",
        "state_norm": "mtp.pre_fc_norm_hidden",
        "input_projection": "mtp.fc",
    },
    modules=("mtp.layers.0.", "mtp.pre_fc_norm_", "mtp.fc.", "mtp.norm."),  # Layer 0 guesses every draft token.
)
ASSISTANT_NAMING = PartNaming(
    tensor_names=with_prefix(gemma4.TENSOR_NAMES, "model.", "")
    | {"input_projection": "pre_projection", "output_projection": "post_projection"},
    # `masked_embedding` is left out. It only makes the LM head cheaper, which `VocabularyPrefix` does for us.
    modules=("layers.", "norm.", "embed_tokens.", "lm_head.", "pre_projection.", "post_projection."),
)
# For each kind of head, the layouts in which it is published as safetensors.
HEAD_NAMINGS: dict[HeadKind, list[PartNaming]] = {
    "mtp": [MTP_NAMING],
    "assistant": [ASSISTANT_NAMING],
    "eagle3": [eagle3_naming("midlayer."), eagle3_naming("layers.0.")],
}


def is_head_config(config_json: Fields) -> bool:
    with explain_config_errors():
        architecture = (config_json.get("architectures") or [None])[0]
        is_eagle3 = architecture in EAGLE3_ARCHITECTURES or "draft_vocab_size" in config_json
        return is_eagle3 or "speculators_model_type" in config_json or config_json.get("model_type") in ASSISTANT_TYPES


def describe_head(config_json: Fields, model: ModelConfig) -> ModelConfig:
    """The head that a config.json describes, for drafting for `model`."""
    with explain_config_errors():
        if text_type := ASSISTANT_TYPES.get(config_json.get("model_type", "")):
            fields = config_json["text_config"] | {"model_type": text_type, "architectures": None}
            return describe_assistant(fields, config_json.get("backbone_hidden_size", 1536), model)
        require("kind of draft head", config_json.get("speculators_model_type"), (None, "eagle3"))
        return describe_eagle3(config_json, model)


def describe_mtp(model: ModelConfig) -> ModelConfig:
    """An MTP head has one layer, shaped like the model's layers that have attention."""
    layers = [layer for layer in model.layers if isinstance(layer.mixer, AttentionSpec)]
    if model.family not in MTP_FAMILIES or not layers:
        raise StartError(f"This MTP head is for the Qwen3.5 family, and the model is of the family {model.family}.")
    layer = with_attention(layers[-1], skips_first_key=True)
    return replace(model, layers=(layer,), draft_head=DraftHeadSpec("mtp"))


def describe_assistant(text_fields: Fields, backbone_hidden_size: int, model: ModelConfig) -> ModelConfig:
    """An assistant has only queries. Its layers attend to the model's KV cache, up to the last computed token."""
    config = read_config(text_fields | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0})
    check_equal("hidden size", backbone_hidden_size, model.hidden_size)
    check_equal("vocabulary size", config.vocab_size, model.vocab_size)
    layers = []
    for layer in config.layers:
        assert isinstance(layer.mixer, AttentionSpec)
        source_index, source = find_kv_source(layer.mixer, model)
        # A window counts the query's own position, for which the model has no key yet.
        window = source.window and max(1, source.window - 1)
        layers.append(with_attention(layer, kv_source_layer=source_index, window=window, sees_whole_images=False))
    spec = DraftHeadSpec("assistant")
    return replace(config, layers=tuple(layers), embedding_scale=1.0, logit_cap=None, draft_head=spec)


def find_kv_source(attention: AttentionSpec, model: ModelConfig) -> tuple[int, AttentionSpec]:
    """The model's last layer with the same type of attention, which is either sliding or full."""
    for index, layer in reversed(list(enumerate(model.layers))):
        if isinstance(source := layer.mixer, AttentionSpec) and bool(source.window) == bool(attention.window):
            check_equal("number of KV heads", attention.kv_heads, source.kv_heads)
            check_equal("head size", attention.head_size, source.head_size)
            return index, source
    raise StartError("This assistant reads the KV cache of a type of layer that the model does not have.")


def describe_eagle3(config_json: Fields, model: ModelConfig) -> ModelConfig:
    """The `speculators` library nests the layer's fields. EAGLE's own layout and SpecForge's do not."""
    nested = config_json.get("transformer_layer_config")
    fields = nested or config_json
    eagle_config = config_json.get("eagle_config") or {}
    options = eagle_config | config_json
    require("type of EAGLE-3 layer", fields.get("model_type", "llama"), ("llama",))
    require("number of EAGLE-3 layers", fields.get("num_hidden_layers", 1), (1,))
    require("use_aux_hidden_state", options.get("use_aux_hidden_state", True), (True,))
    check_equal("hidden size", options.get("target_hidden_size") or model.hidden_size, model.hidden_size)
    config = read_config(fields | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1})
    spec = {
        "kind": "eagle3",
        "tapped_layers": read_tapped_layers(config_json, layer_count=len(model.layers)),
        "draft_vocab_size": options.get("draft_vocab_size") or config.vocab_size,
        "norm_before_fc": options.get("norm_before_fc", False),
        "norm_before_residual": options.get("norm_before_residual", bool(nested)),
        "norm_output": options.get("norm_output", False),
    }
    layer = with_attention(config.layers[0], input_size=2 * config.hidden_size, skips_first_key=True)
    return replace(config, layers=(layer,), draft_head=msgspec.convert(spec, DraftHeadSpec))


def read_tapped_layers(config_json: Fields, layer_count: int) -> list[int]:
    """vLLM's field names the layers whose inputs are read. SGLang's, in `eagle_config`, is lower by one."""
    field = "eagle_aux_hidden_state_layer_ids"
    layers_before = (config_json.get("eagle_config") or {}).get(field) or ()
    layers = config_json.get(field) or [index + 1 for index in layers_before] or [2, layer_count // 2, layer_count - 3]
    if not all(0 <= index < layer_count for index in layers):
        raise StartError(f"This EAGLE-3 head reads the layers {layers}, and the model has {layer_count} layers.")
    return sorted(layers)


def with_attention(layer: Layer, **changes: object) -> Layer:
    return replace(layer, mixer=replace(layer.mixer, **changes))


def check_equal(name: str, expected: int, actual: int) -> None:
    if expected != actual:
        raise StartError(f"This draft head is for another model: it needs a {name} of {expected}, and not {actual}.")
