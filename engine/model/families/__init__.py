"""Describes a model from its `config.json`, or says what is not supported. transformers defines the fields."""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import Layer, ModelConfig
from chairlift.engine.model.families import (
    bert,
    gemma4,
    gpt_oss,
    llama,
    ministral3,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_vl,
)
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields, explain_config_errors, require
from chairlift.engine.model.specs.attention import AttentionSpec
from chairlift.engine.model.specs.sublayer import Size

# A key plus one of the suffixes below is an architecture's name, such as LlamaForCausalLM.
FAMILIES = {
    "Llama": llama.FAMILY,
    "Mistral": mistral.FAMILY,
    "Ministral": mistral.FAMILY,
    "Ministral3": ministral3.FAMILY,
    "Qwen2": qwen2.FAMILY,
    "Qwen3": qwen3.FAMILY,
    "Qwen3Moe": qwen3_moe.FAMILY,
    "Qwen3VL": qwen3_vl.FAMILY,
    "Qwen3VLMoe": qwen3_vl.MOE_FAMILY,
    "Qwen3_5": qwen3_5.FAMILY,
    "Qwen3_5Moe": qwen3_5.FAMILY,
    "Gemma4": gemma4.FAMILY,
    "Gemma4Unified": gemma4.UNIFIED_FAMILY,
    "GptOss": gpt_oss.FAMILY,
    "Bert": bert.FAMILY,
    "XLMRoberta": bert.XLM_ROBERTA_FAMILY,
}


class WrapperDefaults(NamedTuple):
    """What transformers assumes for an architecture of `WRAPPERS`, where config.json does not say."""

    text_model_type: str
    tie_word_embeddings: bool


# Wrappers are the architectures that only put a vision tower before another family's text model.
WRAPPERS = {
    "Mistral3ForConditionalGeneration": WrapperDefaults("mistral", tie_word_embeddings=True),
    "Idefics3ForConditionalGeneration": WrapperDefaults("llama", tie_word_embeddings=False),
    "SmolVLMForConditionalGeneration": WrapperDefaults("llama", tie_word_embeddings=False),
}
GENERATION_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration")
POOLING_SUFFIXES = ("Model", "ForSequenceClassification")
POOLING_FAMILIES = ("Bert", "XLMRoberta", "Qwen3")  # The families that can be embedders and rerankers.
COPIED_FIELDS = ("vocab_size", "hidden_size", "rms_norm_eps", "tie_word_embeddings")  # Copied to `ModelConfig`.
MAX_LAYERS = 1024
MAX_CONTEXT = 1 << 24  # RoPE's angles are float32, which cannot tell larger positions apart.


class CommonFields(Struct):
    """The fields that are checked before any layer is described, so that an error comes at once and names the field."""

    num_hidden_layers: Annotated[int, Meta(ge=1, le=MAX_LAYERS)]
    max_position_embeddings: Annotated[int, Meta(ge=1, le=MAX_CONTEXT)]
    num_attention_heads: Size
    rms_norm_eps: Annotated[float, Meta(ge=0, lt=1)] = 0


def read_config(config_json: Fields) -> ModelConfig:
    with explain_config_errors():
        config_json = unwrap_text_model(config_json)
        name = find_family(config_json)
        family = FAMILIES[name]
        fields = text_model_fields(config_json, family)
        msgspec.convert(fields, CommonFields)
        dtype = fields.get("dtype") or fields.get("torch_dtype") or config_json.get("dtype")
        require("dtype", dtype, (None, "bfloat16", "float16", "float32"))
        for layer_type in fields.get("layer_types") or ():
            require("layer type", layer_type, family.layer_types)

        description = {field: fields[field] for field in COPIED_FIELDS if field in fields}
        description |= family.describe_model(fields)
        layers = [family.describe_layer(fields, index) for index in range(fields["num_hidden_layers"])]
        description |= {"family": name, "dtype": dtype, "layers": layers}
        description.setdefault("context", context_length(fields, layers))
        check_attention_direction(fields, is_encoder="encoder" in description)
        # msgspec checks types and bounds only when it converts plain values, hence the round trip.
        return msgspec.convert(msgspec.to_builtins(description), ModelConfig)


def unwrap_text_model(config_json: Fields) -> Fields:
    """For an architecture in `WRAPPERS`, the text model's `model_type` decides the family."""
    architecture = (config_json.get("architectures") or [None])[0]
    if architecture not in WRAPPERS:
        return config_json
    default_text_type, ties_embeddings = WRAPPERS[architecture]
    text_type = config_json["text_config"].get("model_type", default_text_type)
    return {"tie_word_embeddings": ties_embeddings} | config_json | {"architectures": [text_type]}


def find_family(config_json: Fields) -> str:
    """Find the family by `architectures`, or else by `model_type`, which spells Qwen3Moe as qwen3_moe."""
    architecture = (config_json.get("architectures") or [config_json.get("model_type")])[0]
    model_type = str(architecture).removesuffix("_text").replace("_", "")
    for name in FAMILIES:
        suffixes = GENERATION_SUFFIXES + POOLING_SUFFIXES if name in POOLING_FAMILIES else GENERATION_SUFFIXES
        if architecture in [name + suffix for suffix in suffixes]:
            return name
        if model_type == name.lower().replace("_", ""):
            return name
    raise StartError(f"The architecture {architecture} is not supported. Supported families: {', '.join(FAMILIES)}.")


def text_model_fields(config_json: Fields, family: Family) -> Fields:
    """A multimodal config's `text_config` overrides its outer fields, except for `tie_word_embeddings`."""
    fields = family.defaults | config_json | (config_json.get("text_config") or {})
    if "tie_word_embeddings" in config_json:
        fields["tie_word_embeddings"] = config_json["tie_word_embeddings"]
    return fields


def check_attention_direction(fields: Fields, is_encoder: bool) -> None:
    """Some embedders are decoders whose config makes them attend in both directions. Our decoder is always causal."""
    require("is_causal", fields.get("is_causal"), (None, not is_encoder))
    if not is_encoder:  # With "vision", only image tokens attend to later tokens, so text is causal.
        require("use_bidirectional_attention", fields.get("use_bidirectional_attention"), (None, False, "vision"))


def context_length(fields: Fields, layers: list[Layer]) -> int:
    """YaRN may stretch the context past `max_position_embeddings`."""
    length: int = fields["max_position_embeddings"]
    for layer in layers:
        if isinstance(layer.mixer, AttentionSpec) and layer.mixer.rope.rope_type == "yarn":
            rope = layer.mixer.rope
            length = max(length, int(rope.factor * rope.original_max_position_embeddings))
    if length > MAX_CONTEXT:
        raise ValueError(f"its YaRN factor gives a context of more than {MAX_CONTEXT:,} tokens")
    return length
