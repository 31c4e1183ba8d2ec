"""Reads what a model's folder or GGUF file says about the model, without touching the weights and without torch."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from chairlift.engine.errors import StartError
from chairlift.engine.images.preprocessing import Preprocessing, read_preprocessing
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.families import read_config
from chairlift.engine.model.families.family import TensorNaming
from chairlift.engine.model.families.fields import Fields, require
from chairlift.engine.model.specs.tower import TowerSpec
from chairlift.engine.model.towers import read_tower
from chairlift.engine.protocol import TaskName
from chairlift.engine.settings import Settings
from chairlift.engine.weights.adapters import ADAPTER_CONFIG, adapter_as_model_error
from chairlift.engine.weights.checkpoint_formats import ReaderConfig, choose_reader
from chairlift.engine.weights.generation_config import (
    DefaultOptions,
    configured_eos_token_ids,
    find_unapplied_keys,
    read_default_options,
)
from chairlift.engine.weights.gguf.config import SAMPLING_KEYS, list_weights, read_gguf_pooling, read_model_config
from chairlift.engine.weights.gguf.files import list_models, part_names, read_parts
from chairlift.engine.weights.gguf.header import read_header
from chairlift.engine.weights.gguf.mmproj import PROJECTORS, describe_mmproj
from chairlift.engine.weights.gguf.tensors import StoredWeights
from chairlift.engine.weights.gguf.tokenizer import read_chat_templates, read_tokenizer
from chairlift.engine.weights.gguf.tokenizer_json import tokenizer_json
from chairlift.engine.weights.pooling_config import Pooling, read_pooling
from chairlift.engine.weights.text_files import explain_invalid, read_json, read_text
from chairlift.engine.weights.tokenizer_files import TOKENIZER, TokenizerFile, join_tokenizer_files, read_special_tokens
from chairlift.engine.weights.tower_check import check_tower_tensors

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"


class Checkpoint(Struct, frozen=True):
    """What the engine's processes need to know about a model before its weights are loaded."""

    folder: str
    config: ModelConfig
    max_model_len: int
    eos_token_ids: list[int]
    default_options: DefaultOptions
    weight_files: list[str]
    reader: ReaderConfig
    special_tokens: dict[str, str]  # Each special token's text, by names such as `eos_token`.
    gguf_templates: dict[str, str] = {}  # A GGUF file's chat templates.
    chat_template: str | None = None  # The text of --chat-template, kept because its file may be gone at a restart.
    pooling: Pooling | None = None  # Set only for an embedder or a reranker.
    unapplied_defaults: list[str] = []  # The keys of generation_config.json that we ignore as unsupported.
    tokenizer_file: str | None = None  # Where a server keeps the tokenizer.json that it has made from a GGUF file.
    # The next two fields are both set if the model takes images, and both None otherwise.
    tower: TowerSpec | None = None
    preprocessing: Preprocessing | None = None
    unused_tower_reason: str = ""  # Why a model that has a vision tower is served for text only, for the console.

    def without_tower(self, reason: str = "") -> "Checkpoint":
        return replace(self, tower=None, preprocessing=None, unused_tower_reason=reason)

    @property
    def task(self) -> TaskName:
        return self.pooling.task if self.pooling else "generate"

    @property
    def is_gguf(self) -> bool:
        return self.reader.name == "gguf"

    @property
    def path(self) -> Path:
        """The model's folder, or its first GGUF file."""
        return Path(self.folder, self.weight_files[0]) if self.is_gguf else Path(self.folder)

    @property
    def tokenizer_path(self) -> Path:
        return Path(self.tokenizer_file) if self.tokenizer_file else self.path


def read_checkpoint(model: Path, max_model_len: int | None = None, chat_template_file: str | None = None) -> Checkpoint:
    """`model` is a folder or a GGUF file."""
    gguf_file = find_gguf_file(model)
    checkpoint = read_gguf_file(gguf_file) if gguf_file else read_folder(model)
    config = checkpoint.config
    context_length = config.context
    if max_model_len and max_model_len > context_length:
        raise StartError(f"--max-model-len is above this model's limit of {context_length} tokens.")
    return replace(
        checkpoint,
        max_model_len=max_model_len or checkpoint.max_model_len,
        eos_token_ids=[token for token in dict.fromkeys(checkpoint.eos_token_ids) if 0 <= token < config.vocab_size],
        chat_template=read_text(Path(chat_template_file)) if chat_template_file else None,
    )


def with_generation_flags(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """Applies --generation-config and --override-generation-config, and drops the tower for --language-model-only."""
    if settings.language_model_only:
        checkpoint = checkpoint.without_tower()
    if settings.generation_config == "vllm":
        checkpoint = replace(checkpoint, default_options={}, unapplied_defaults=[])
    fields: dict[Any, Any] = settings.override_generation_config
    with explain_invalid("--override-generation-config"):
        overrides = read_default_options(fields, checkpoint.config.vocab_size)
    return replace(checkpoint, default_options=checkpoint.default_options | overrides)


def estimate_weight_bytes(checkpoint: Checkpoint) -> int:
    """About how much memory the weights take once they are loaded, estimated without torch."""
    if checkpoint.is_gguf:
        stored = msgspec.convert(checkpoint.reader.options, StoredWeights)
        return sum(tensor.loaded_bytes for file in (stored, stored.tower) if file for tensor in file.tensors.values())
    paths = [Path(checkpoint.folder, name) for name in checkpoint.weight_files]
    return sum(path.stat().st_size for path in paths if path.exists())


def has_safetensors(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / WEIGHT_INDEX).exists()


def find_gguf_file(model: Path) -> Path | None:
    """None if the model is not GGUF. In a folder with both formats, the safetensors weights are used."""
    if model.is_file():
        return model
    if has_safetensors(model):
        return None
    names = list_models(path.name for path in model.glob("*"))
    if len(names) > 1:
        raise StartError(f"{model} holds several GGUF models. Give the file of one: {', '.join(names)}.")
    return model / names[0] if names else None


def read_gguf_file(path: Path) -> Checkpoint:
    header = read_parts(path)
    config = read_model_config(path, header)
    tokenizer = read_tokenizer(path, header.metadata)
    generation_json = {name: header.metadata.get(key) for name, key in SAMPLING_KEYS.items()}
    with explain_invalid(f"One of the sampling defaults of {path}"):
        default_options = read_default_options(generation_json, config.vocab_size)
    return Checkpoint(
        folder=str(path.parent),
        config=config,
        max_model_len=config.context,
        eos_token_ids=tokenizer.eos_token_ids(),
        default_options=default_options,
        weight_files=part_names(path.name),
        reader=ReaderConfig("gguf", msgspec.to_builtins(list_weights(header, config))),
        special_tokens=tokenizer.special_tokens(),
        gguf_templates=read_chat_templates(tokenizer, header.metadata),
        pooling=read_gguf_pooling(path, header.metadata, config),
        unapplied_defaults=find_unapplied_keys(generation_json),
    )


def read_folder(folder: Path) -> Checkpoint:
    has_config = (folder / "config.json").is_file()
    if (folder / ADAPTER_CONFIG).is_file() and not (has_config and has_safetensors(folder)):
        raise adapter_as_model_error(str(folder), folder)
    if not has_config:
        raise StartError(f"{folder} has no config.json and no GGUF model.")
    config_json = read_json(folder / "config.json")
    # This optional key names the file of weights. Only the usual names are supported.
    require("transformers_weights", config_json.get("transformers_weights"), (None, WEIGHTS, WEIGHT_INDEX))
    generation_json = read_json(folder / "generation_config.json")
    defaults_json = generation_json or config_json  # Older models keep their sampling defaults in config.json.
    config = read_config(config_json)
    pooling = read_pooling(folder, config_json, config)
    reader = choose_reader(config_json, folder)
    files = weight_files(folder)
    for name in (TOKENIZER, *files):
        if not (folder / name).is_file():
            raise StartError(f"{folder} has no {name}. A model needs a GGUF file, or safetensors and a {TOKENIZER}.")
    with explain_invalid("generation_config.json" if generation_json else "config.json"):
        default_options = read_default_options(defaults_json, config.vocab_size)
        eos_token_ids = configured_eos_token_ids(config_json, generation_json)
    special_tokens = read_special_tokens(folder)
    checkpoint = Checkpoint(
        folder=str(folder),
        config=config,
        max_model_len=pooling.max_length if pooling else config.context,
        eos_token_ids=eos_token_ids + tokenizer_eos_token_ids(folder, special_tokens.get("eos_token")),
        default_options=default_options,
        weight_files=files,
        reader=reader,
        special_tokens=special_tokens,
        pooling=pooling,
        unapplied_defaults=[] if pooling else find_unapplied_keys(defaults_json),
    )
    return checkpoint if pooling else with_tower(checkpoint, config_json, lambda: read_processor_json(folder))


def with_tower(checkpoint: Checkpoint, config_json: Fields, processor_json: Callable[[], Fields]) -> Checkpoint:
    """A tower that is not supported is left out, since the model can still serve text."""
    try:
        tower = read_tower(config_json)
        if tower is None:
            return checkpoint
        preprocessing = read_preprocessing(tower, config_json, processor_json())
    except StartError as error:
        return checkpoint.without_tower(str(error))
    except (TypeError, ValueError, AttributeError, msgspec.ValidationError) as error:
        return checkpoint.without_tower(f"The image processor's config is not supported: {error}")
    return replace(checkpoint, tower=tower, preprocessing=preprocessing)


def with_mmproj(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Adds the vision tower in llama.cpp's `mmproj` file to a GGUF model. Raises StartError if it cannot be served."""
    header = read_header(path)
    try:
        configs, tower_weights = describe_mmproj(header, checkpoint.config)
        checkpoint = with_tower(checkpoint, configs.config_json, lambda: configs.processor_json)
        if not (checkpoint.tower and checkpoint.preprocessing):
            raise StartError(checkpoint.unused_tower_reason)
        image_token = checkpoint.preprocessing.image_token
        if image_token not in added_token_ids(read_tokenizer_json(checkpoint.tokenizer_path)):
            raise StartError(f"It is for a model with the token {image_token}, which this model lacks.")
        naming = TensorNaming(tensor_names=PROJECTORS[tower_weights.architecture].names)
        shapes = {name: tensor.shape for name, tensor in tower_weights.tensors.items()}
        check_tower_tensors(checkpoint.tower, naming, shapes, checkpoint.config.hidden_size)
    except StartError as error:
        raise StartError(f"{path} cannot be used. {error}".replace("config.json", "Its metadata")) from None
    return replace(
        checkpoint,
        weight_files=[*checkpoint.weight_files, os.path.relpath(path, checkpoint.folder)],
        reader=ReaderConfig("gguf", checkpoint.reader.options | {"tower": msgspec.to_builtins(tower_weights)}),
    )


def read_processor_json(folder: Path) -> Fields:
    """transformers has kept an image processor's settings in each of these places."""
    processor = read_json(folder / "processor_config.json")
    image_processor: Fields = processor.get("image_processor", {})
    return processor | image_processor | read_json(folder / "preprocessor_config.json")


def weight_files(folder: Path) -> list[str]:
    """As in transformers, a single file of weights wins over an index that lies beside it."""
    file_by_tensor = read_json(folder / WEIGHT_INDEX).get("weight_map")
    if not file_by_tensor or (folder / WEIGHTS).exists():
        return [WEIGHTS]
    return sorted(set(file_by_tensor.values()))


def tokenizer_eos_token_ids(folder: Path, eos_token: str | None) -> list[int]:
    """Some configs name only the token that ends a document, and leave the end-of-turn token to the tokenizer."""
    token_ids = added_token_ids(join_tokenizer_files(folder))
    return [token_ids[eos_token]] if eos_token in token_ids else []


def added_token_ids(tokenizer_text: str) -> dict[str, int]:
    return {token.content: token.id for token in msgspec.json.decode(tokenizer_text, type=TokenizerFile).added_tokens}


def read_tokenizer_json(model: Path) -> str:
    """The text of a tokenizer.json. `model` is a model's folder, a tokenizer.json or a GGUF file."""
    if model.is_dir():
        return join_tokenizer_files(model)
    if model.name == TOKENIZER:
        return read_text(model)
    return tokenizer_json(read_tokenizer(model, read_header(model).metadata))
