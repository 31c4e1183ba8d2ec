"""Reads a draft head's metadata into a `Checkpoint`, without importing torch.

A head has the tokenizer and limits of its model. MTP is Qwen3.5's kind of head, and an assistant is Gemma 4's.
"""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.families.draft_heads import (
    MTP_FAMILIES,
    MTP_NAMING,
    check_equal,
    describe_assistant,
    describe_head,
    describe_mtp,
    is_head_config,
)
from chairlift.engine.model.families.fields import explain_config_errors
from chairlift.engine.settings import Settings
from chairlift.engine.weights.checkpoint import Checkpoint, find_gguf_file, weight_files
from chairlift.engine.weights.checkpoint_formats import ReaderConfig, choose_reader
from chairlift.engine.weights.gguf.architectures import ROPE_DIVISORS, describe_gemma4
from chairlift.engine.weights.gguf.config import list_weights
from chairlift.engine.weights.gguf.files import part_names, read_parts
from chairlift.engine.weights.gguf.header import Header
from chairlift.engine.weights.gguf.tensors import StoredTensor, StoredWeights
from chairlift.engine.weights.safetensors_check import read_entries
from chairlift.engine.weights.text_files import read_json

MTP_ARCHITECTURES = ("qwen35", "qwen35moe")
ASSISTANT_ARCHITECTURE = "gemma4-assistant"
# A head's tensors in a GGUF file, and the names under which the reader of the model's architecture looks for them.
GGUF_RENAMES = {
    "blk.0.nextn.eh_proj.weight": "input_projection.weight",
    "blk.0.nextn.enorm.weight": "embedding_norm.weight",
    "blk.0.nextn.hnorm.weight": "state_norm.weight",
    "blk.0.nextn.shared_head_norm.weight": "output_norm.weight",
    "nextn.pre_projection.weight": "input_projection.weight",
    "nextn.post_projection.weight": "output_projection.weight",
}
# A file may hold copies of the model's embedding and LM head for its MTP layer. We use the model's own.
UNNEEDED_GGUF_TENSORS = (ROPE_DIVISORS, "blk.0.nextn.embed_tokens.weight", "blk.0.nextn.shared_head_head.weight")


def wants_default_head(settings: Settings, model: Checkpoint) -> bool:
    """Whether to draft with the head that comes with the model, if there is one."""
    return settings.speculate and settings.tensor_parallel_size == 1 and not (settings.draft_model or model.pooling)


def find_own_head(model: Checkpoint) -> Checkpoint | None:
    """The MTP head in the model's own files, if they hold one."""
    if model.config.family not in MTP_FAMILIES:
        return None
    if model.is_gguf:
        return read_gguf_mtp(model.path, msgspec.convert(model.reader.options, StoredWeights), model)
    keys = (key for file in model.weight_files for key in read_entries(Path(model.folder, file)))
    if not any(map(MTP_NAMING.own_name, keys)):
        return None
    return replace(model.without_tower(), config=describe_mtp(model.config))


def find_separate_head(settings: Settings, model: Checkpoint) -> Checkpoint | None:
    """The head that `settings.draft_model` names. That must be a local path, or unset."""
    if settings.draft_model and is_head(Path(settings.draft_model)):
        return read_head(Path(settings.draft_model), model)
    return None


def is_head(path: Path) -> bool:
    """Whether a folder or GGUF file holds only a draft head, and not a whole model."""
    gguf_file = find_gguf_file(path)
    if gguf_file is None:
        return is_head_config(read_json(path / "config.json"))
    keys, tensors = read_parts(gguf_file)
    architecture = keys.get("general.architecture")
    has_only_mtp = any(".nextn." in name for name in tensors) and "blk.0.attn_norm.weight" not in tensors
    return architecture == ASSISTANT_ARCHITECTURE or (architecture in MTP_ARCHITECTURES and has_only_mtp)


def read_head(path: Path, model: Checkpoint) -> Checkpoint:
    """`is_head(path)` must be true. Raises StartError if the head is not one for this model."""
    if gguf_file := find_gguf_file(path):
        return read_gguf_head(gguf_file, model)
    config_json = read_json(path / "config.json")
    config = describe_head(config_json, model.config)
    files = weight_files(path)
    for name in files:
        if not (path / name).is_file():
            raise StartError(f"{path} has no {name}. A draft head's weights must be safetensors.")
    reader = choose_reader(config_json, path)
    return replace(model.without_tower(), folder=str(path), config=config, weight_files=files, reader=reader)


def read_gguf_head(path: Path, model: Checkpoint) -> Checkpoint:
    header = read_parts(path)
    architecture = header.metadata["general.architecture"]
    if architecture == ASSISTANT_ARCHITECTURE:
        return read_gguf_assistant(path, header, model)
    check_equal("hidden size", header.metadata.get(f"{architecture}.embedding_length", 0), model.config.hidden_size)
    if head := read_gguf_mtp(path, list_weights(header, model.config), model):
        return head
    raise StartError(f"{path} has no MTP head for a model of {len(model.config.layers)} layers.")


def read_gguf_mtp(path: Path, stored: StoredWeights, model: Checkpoint) -> Checkpoint | None:
    """GGUF stores an MTP head as one more layer after the model's layers."""
    prefix = f"blk.{len(model.config.layers)}."
    if f"{prefix}nextn.eh_proj.weight" not in stored.head_tensors:
        return None
    in_layer = {name: tensor for name, tensor in stored.head_tensors.items() if name.startswith(prefix)}
    tensors = renamed({name.replace(prefix, "blk.0.", 1): tensor for name, tensor in in_layer.items()})
    head_weights = StoredWeights(stored.architecture, tensors, stored.expert_count)
    return gguf_checkpoint(path, describe_mtp(model.config), head_weights, model)


def read_gguf_assistant(path: Path, header: Header, model: Checkpoint) -> Checkpoint:
    """Apart from two keys, the file describes its layers as a Gemma 4 file does."""
    keys = {key.removeprefix(f"{ASSISTANT_ARCHITECTURE}."): value for key, value in header.metadata.items()}
    keys.pop("nextn_predict_layers", None)
    try:
        with explain_config_errors():
            backbone_hidden_size = keys.pop("embedding_length_out")
            fields = describe_gemma4(Header(keys, header.tensors))
            config = describe_assistant(fields, backbone_hidden_size, model.config)
    except StartError as error:
        raise StartError(str(error).replace("config.json", f"The metadata of {path}")) from None
    tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith("masked_embd_")}
    return gguf_checkpoint(path, config, StoredWeights("gemma4", renamed(tensors), expert_count=0), model)


def renamed(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {GGUF_RENAMES.get(name, name): each for name, each in tensors.items() if name not in UNNEEDED_GGUF_TENSORS}


def gguf_checkpoint(path: Path, config: ModelConfig, stored: StoredWeights, model: Checkpoint) -> Checkpoint:
    return replace(
        model.without_tower(),
        folder=str(path.parent),
        config=replace(config, norm_offset=0.0),  # llama.cpp's converter has added the offset to the norms' weights.
        weight_files=part_names(path.name),
        reader=ReaderConfig("gguf", msgspec.to_builtins(stored)),
    )
