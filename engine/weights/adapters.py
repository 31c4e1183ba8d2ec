"""Parses a PEFT adapter's metadata without importing torch, and refuses an adapter that the model cannot run exactly.

The caller puts "The adapter NAME cannot be served." before each error, so the messages here call the adapter "it".
"""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy
from safetensors import SafetensorError, deserialize, safe_open

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.families import FAMILIES
from chairlift.engine.model.families.family import NESTING, NOT_TEXT_MODEL
from chairlift.engine.model.specs.per_layer_embedding import PerLayerEmbeddingSpec
from chairlift.engine.weights.text_files import explain_invalid, read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
PEFT_PREFIX = "base_model.model."
LORA_TENSOR = re.compile(r"(?P<module>.+)\.lora_[AB]\.weight")
VOCABULARY_MATRIX = re.compile(r"\b(embed_tokens|lm_head)(\.base_layer)?\.weight$")
# For each float type: an integer dtype of the same size, and the mask of exponent bits, all set in NaN and infinity.
EXPONENT_MASKS = {"F32": ("<u4", 0x7F80_0000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}

# The fields of adapter_config.json that we can ignore. Any other field that is set, and is not in `PeftConfig`, is
# refused, so a variant that PEFT adds later is never run as plain LoRA.
HARMLESS_FIELDS = re.compile(
    r"auto_mapping|base_model_name_or_path|revision|peft_version|task_type|inference_mode|lora_dropout|runtime_config"
    r"|(target|exclude)_modules|layers_(to_transform|pattern)|ensure_weight_tying|fan_in_fan_out"
    r"|megatron_core|qalora_group_size|eva_config"
)
FEATURE_BY_UNSUPPORTED_FIELD = {
    "use_dora": "DoRA",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "added or retrained tokens",
    "lora_bias": "trained biases",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
    "target_parameters": "adapters on experts",
}
SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # Other inits alter base weights.


class PeftConfig(msgspec.Struct):
    peft_type: str
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True


class BaseModule(NamedTuple):
    """A module of the base model that an adapter may change."""

    name: str  # Chairlift's name for the module.
    outputs: int
    inputs: int


class AdaptedModule(NamedTuple):
    """The adapter's change to one module."""

    stored_name: str  # The module's name in the adapter's file.
    rank: int
    scale: float


def read_adapter(folder: Path, model: ModelConfig) -> dict[str, AdaptedModule]:
    """The modules that the adapter changes, after also checking that all the adapter's weights are finite."""
    modules = adapted_modules(folder, model)
    try:
        tensors = deserialize((folder / ADAPTER_WEIGHTS).read_bytes())  # type: ignore[no-untyped-call]
    except (SafetensorError, OSError) as error:
        raise StartError(f"Cannot read its {ADAPTER_WEIGHTS}: {error}") from None
    for key, tensor in tensors:
        if belongs_to_text_model(key) and tensor["dtype"] in EXPONENT_MASKS:
            integer_dtype, mask = EXPONENT_MASKS[tensor["dtype"]]
            if (numpy.frombuffer(tensor["data"], integer_dtype) & mask == mask).any():
                raise StartError(f"Its tensor {key} holds NaN or infinity. Its training has probably diverged.")
    return modules


def adapted_modules(folder: Path, model: ModelConfig) -> dict[str, AdaptedModule]:
    """The modules that the adapter changes, by Chairlift's module names. Reads only the config and tensor shapes."""
    config = read_peft_config(folder)
    shapes = read_shapes(folder)
    if not shapes:
        raise StartError(f"Its {ADAPTER_WEIGHTS} holds no tensors of the text model.")
    adaptable = adaptable_modules(model)
    modules = {}
    for stored_name in dict.fromkeys(map(module_of_tensor, shapes)):
        peft_name = stored_name.removeprefix(PEFT_PREFIX)
        # The regex `NESTING` matches the prefix that a multimodal model puts before its text model's names.
        if not (found := adaptable.get(NESTING.sub("model.", peft_name))):
            problem = "which this model lacks, or which is an embedding, the LM head or a routed expert"
            raise StartError(f"It adapts {peft_name}, {problem}.")
        name, outputs, inputs = found
        rank = value_for_module(peft_name, config.rank_pattern, default=config.r)
        alpha = value_for_module(peft_name, config.alpha_pattern, default=config.lora_alpha)
        if not math.isfinite(alpha):
            raise StartError(f"Its lora_alpha is {alpha}.")
        check_shape(shapes, f"{stored_name}.lora_A.weight", [rank, inputs])
        check_shape(shapes, f"{stored_name}.lora_B.weight", [outputs, rank])
        modules[name] = AdaptedModule(stored_name, rank, alpha / (math.sqrt(rank) if config.use_rslora else rank))
    return modules


def adapter_as_model_error(name: str, folder: Path) -> StartError:
    """The error for an adapter that was given in place of a model."""
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "BASE_MODEL"
    remedy = f"chairlift serve {base} --lora-modules NAME={name}"
    return StartError(f"{name} is a LoRA adapter, not a model. Serve it on its base model: {remedy}")


def read_peft_config(folder: Path) -> PeftConfig:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise StartError(f"{folder} has no {ADAPTER_CONFIG}.")
    fields = read_json(folder / ADAPTER_CONFIG)
    with explain_invalid(f"Its {ADAPTER_CONFIG}"):
        config = msgspec.convert(fields, PeftConfig)
    if config.peft_type != "LORA":
        raise unsupported_error(f"the method {config.peft_type}", "peft_type")
    if config.bias != "none":
        raise unsupported_error("trained biases", "bias")
    if config.init_lora_weights not in SUPPORTED_INITS:
        feature = f"the initialisation {config.init_lora_weights}, which alters base weights"
        raise unsupported_error(feature, "init_lora_weights")
    for name, value in fields.items():
        if value and name not in PeftConfig.__struct_fields__ and not HARMLESS_FIELDS.fullmatch(name):
            raise unsupported_error(FEATURE_BY_UNSUPPORTED_FIELD.get(name, "an unknown option"), name)
    return config


def unsupported_error(feature: str, field_or_tensor: str) -> StartError:
    return StartError(f"It uses {feature} ({field_or_tensor}), and only plain LoRA is served. Merge it into the model.")


def read_shapes(folder: Path) -> dict[str, list[int]]:
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, framework="numpy") as file:
            headers = {key: file.get_slice(key) for key in filter(belongs_to_text_model, file.keys())}
    except (SafetensorError, OSError) as error:
        raise StartError(f"Cannot read its {ADAPTER_WEIGHTS}: {error}") from None
    for key, header in headers.items():
        if header.get_dtype() not in EXPONENT_MASKS or 0 in header.get_shape():
            raise StartError(f"Its tensor {key} is empty, or is not of 16- or 32-bit floats.")
    return {key: header.get_shape() for key, header in headers.items()}


def belongs_to_text_model(key: str) -> bool:
    """`target_modules="all-linear"` also adapts a vision tower, which has no effect on text prompts."""
    return not NOT_TEXT_MODEL.match(key.removeprefix(PEFT_PREFIX))


def module_of_tensor(key: str) -> str:
    if tensor := LORA_TENSOR.fullmatch(key):
        return tensor["module"]
    if VOCABULARY_MATRIX.search(key):
        raise unsupported_error("added tokens, or a vocabulary matrix of its own", key)
    raise unsupported_error("a tensor that is not a projection's A or B", key)


def adaptable_modules(model: ModelConfig) -> dict[str, BaseModule]:
    """The modules that an adapter may change, by their names in transformers."""
    family = FAMILIES[model.family]
    shapes = {}
    for index, layer in enumerate(model.layers):
        for sublayer in layer.sublayers:
            for projection, shape in sublayer.lora_shapes(model.hidden_size).items():
                shapes[f"layers.{index}.{projection}"] = shape
            # Gemma 4 gives each layer an extra embedding. One matrix projects a token's embedding to all of them.
            if isinstance(sublayer, PerLayerEmbeddingSpec):
                shapes["per_layer_embedding.projection"] = (sublayer.size * len(model.layers), model.hidden_size)
    return {
        family.stored_name(f"{name}.weight").removesuffix(".weight"): BaseModule(name, *shapes[name]) for name in shapes
    }


def value_for_module(module: str, patterns: dict[str, Any] | None, default: Any) -> Any:
    """The value of the first pattern that matches the last dotted parts of the module's name, as in PEFT."""
    try:
        matching = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(matching, default)
    except re.error as error:
        raise StartError(f"Its rank_pattern or alpha_pattern is not a valid pattern: {error}.") from None


def check_shape(shapes: dict[str, list[int]], key: str, expected: list[int]) -> None:
    if key not in shapes:
        raise StartError(f"It lacks the tensor {key}.")
    if shapes[key] != expected:
        problem = f"Its tensor {key} has shape {shapes[key]}, and its config and this model imply {expected}"
        raise StartError(f"{problem}. Was it trained on another base model?")
