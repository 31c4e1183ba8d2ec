"""Describes the model in a GGUF file, or says what about it is not supported."""

import re
from pathlib import Path

from msgspec.structs import replace

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.families import POOLING_FAMILIES, read_config
from chairlift.engine.model.families.fields import explain_config_errors, require
from chairlift.engine.weights.gguf.architectures import ARCHITECTURES, ROPE_DIVISORS
from chairlift.engine.weights.gguf.header import Header, Metadata
from chairlift.engine.weights.gguf.tensors import StoredWeights
from chairlift.engine.weights.pooling_config import Pooling

LAYER_PREFIX = re.compile(r"blk\.(\d+)\.")
# Maps the names in `generation_config.json` to the GGUF file's keys.
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
    "mirostat": "general.sampling.mirostat",
    "xtc_probability": "general.sampling.xtc_probability",
}
# The meaning of each number in `pooling_type`.
POOLING_TYPES = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
# The values of `general.type` for files that are not language models.
NON_MODELS = {
    "adapter": "a LoRA adapter",
    "mmproj": "an encoder of images or sound (mmproj)",
    "imatrix": "an importance matrix",
}


def read_model_config(path: Path, header: Header) -> ModelConfig:
    architecture = checked_architecture(path, header)
    keys = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}
    try:
        with explain_config_errors():
            config = read_config(ARCHITECTURES[architecture].describe(Header(keys, header.tensors)))
    except StartError as error:
        raise StartError(str(error).replace("config.json", f"The metadata of {path}")) from None
    return replace(config, norm_offset=0.0)  # llama.cpp's converter has added the offset to the norms' weights.


def checked_architecture(path: Path, header: Header) -> str:
    """Refuses a file that is not a language model of a supported architecture."""
    metadata = header.metadata
    architecture = str(metadata.get("general.architecture", "(unnamed)"))
    file_type = "mmproj" if architecture == "clip" else str(metadata.get("general.type"))
    if file_type in NON_MODELS:
        raise StartError(f"{path} holds {NON_MODELS[file_type]}, not a language model. Give the model's own file.")
    if architecture not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise StartError(f"The GGUF architecture {architecture} is not supported. Supported: {supported}.")
    if not header.tensors:
        raise StartError(f"{path} has no weights.")
    if any(".hadamard." in key for key in metadata):  # The tensors look ordinary, so only these keys can tell.
        raise StartError(f"{path} has weights with a Hadamard transform, which is not supported.")
    return architecture


def read_gguf_pooling(path: Path, metadata: Metadata, config: ModelConfig) -> Pooling | None:
    """None for a model that generates. Embeddings are normalised, as in llama.cpp's server."""
    number = metadata.get(f"{metadata['general.architecture']}.pooling_type", 0)
    if number in (0, -1):
        return None
    pooling_type = POOLING_TYPES.get(number, number) if isinstance(number, int) else number
    if pooling_type == "rank":
        raise StartError(f"{path} is a reranker (its pooling_type is rank). Rerankers need safetensors weights.")
    require("pooling_type", pooling_type, ("last",))
    require("embedding model family", config.family, POOLING_FAMILIES)
    return Pooling(task="embed", mode="lasttoken", max_length=config.context, normalise=True)


def list_weights(header: Header, config: ModelConfig) -> StoredWeights:
    """RoPE's divisors are left out, because they are read with the config."""
    architecture = header.metadata["general.architecture"]
    stored_layers = header.metadata.get(f"{architecture}.block_count", 0)
    tensors = {}
    head_tensors = {}
    for name, tensor in header.tensors.items():
        layer = LAYER_PREFIX.match(name)
        if layer and len(config.layers) <= int(layer[1]) < stored_layers:
            head_tensors[name] = tensor
        elif name != ROPE_DIVISORS:
            tensors[name] = tensor
    expert_count = header.metadata.get(f"{architecture}.expert_count", 0)
    return StoredWeights(architecture, tensors, expert_count, head_tensors)
