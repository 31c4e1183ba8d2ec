"""Reads what a model's folder says about it, without touching the weights and without torch."""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.families import read_config
from chairlift.engine.protocol import Options
from chairlift.engine.weights.checkpoint_formats import ReaderConfig, choose_reader

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Checkpoint(Struct, frozen=True):
    folder: str
    config: ModelConfig
    max_model_len: int
    eos_token_ids: list[int]
    default_options: dict[str, Any]  # For sampling, from generation_config.json.
    weight_files: list[str]
    reader: ReaderConfig
    chat_template: str | None = None  # The operator's, in place of the model's. Its file may be gone by a restart.


class AddedToken(Struct):
    id: int
    content: str


class TokenizerFile(Struct):
    """The one part of tokenizer.json that is needed here. msgspec skips the rest without building it."""

    added_tokens: list[AddedToken] = []


def read_checkpoint(
    folder: Path, max_model_len: int | None = None, chat_template_file: str | None = None
) -> Checkpoint:
    if not (folder / "config.json").is_file():
        raise StartError(f"{folder} has no config.json, so it is not a model in the Hugging Face format.")
    config_json = read_json(folder / "config.json")
    generation_json = read_json(folder / "generation_config.json")
    config = read_config(config_json)
    reader = choose_reader(config_json)
    files = weight_files(folder)
    for name in ("tokenizer.json", *files):
        if not (folder / name).is_file():
            raise StartError(f"{folder} has no {name}. Only safetensors weights with a tokenizer.json can be served.")
    if max_model_len and max_model_len > config.context:
        raise StartError(f"--max-model-len is above this model's limit of {config.context} tokens.")
    try:
        default_options = read_default_options(generation_json)
        eos_token_ids = configured_eos_token_ids(config_json, generation_json)
    except msgspec.ValidationError as error:
        raise StartError(f"generation_config.json is not valid: {error}") from None
    eos_token_ids += tokenizer_eos_token_ids(folder)
    return Checkpoint(
        folder=str(folder),
        config=config,
        max_model_len=max_model_len or config.context,
        eos_token_ids=[token for token in dict.fromkeys(eos_token_ids) if 0 <= token < config.vocab_size],
        default_options=default_options,
        weight_files=files,
        reader=reader,
        chat_template=read_text(Path(chat_template_file)) if chat_template_file else None,
    )


def weight_files(folder: Path) -> list[str]:
    """As in transformers, a single file of weights wins over an index that lies beside it."""
    file_by_tensor = read_json(folder / WEIGHT_INDEX).get("weight_map")
    if not file_by_tensor or (folder / WEIGHTS).exists():
        return [WEIGHTS]
    return sorted(set(file_by_tensor.values()))


def read_default_options(generation_json: dict[str, Any]) -> dict[str, Any]:
    options = {name: generation_json[name] for name in SAMPLING_DEFAULTS if generation_json.get(name) is not None}
    if generation_json.get("do_sample") is False:
        options["temperature"] = 0.0
    msgspec.convert(options, Options)  # Only to check them.
    return options


def configured_eos_token_ids(config_json: dict[str, Any], generation_json: dict[str, Any]) -> list[int]:
    """Those of generation_config.json, or else those of config.json and its text model."""
    if generation_json.get("eos_token_id") is not None:
        return as_token_ids(generation_json["eos_token_id"])
    text_config = config_json.get("text_config") or {}
    return as_token_ids(config_json.get("eos_token_id")) + as_token_ids(text_config.get("eos_token_id"))


def as_token_ids(value: Any) -> list[int]:
    """A config gives a list of ids, one id, or none."""
    if value is None:
        return []
    return msgspec.convert(value if isinstance(value, list) else [value], list[int])


def tokenizer_eos_token_ids(folder: Path) -> list[int]:
    """Some configs name only the token that ends a document, and leave the one that ends a turn to the tokenizer."""
    eos_token = read_special_tokens(folder).get("eos_token")
    path = folder / "tokenizer.json"
    try:
        tokenizer = msgspec.json.decode(path.read_bytes(), type=TokenizerFile)
    except (OSError, msgspec.MsgspecError) as error:
        raise StartError(f"Cannot read {path}: {error}") from None
    return [token.id for token in tokenizer.added_tokens if token.content == eos_token]


def read_special_tokens(folder: Path) -> dict[str, str]:
    """Their texts, by names such as `eos_token`."""
    fields = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    tokens = {}
    for name, value in fields.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens


def fingerprint(checkpoint: Checkpoint) -> list[tuple[int, int] | None]:
    """A value that changes if a file that decides the output is replaced, written to or removed."""
    paths = [Path(checkpoint.folder, name) for name in ("tokenizer.json", *checkpoint.weight_files)]
    return [(path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None for path in paths]


def read_json(path: Path) -> dict[str, Any]:
    """An absent file counts as an empty object."""
    if not path.exists():
        return {}
    try:
        fields = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise StartError(f"{path} does not hold a JSON object.")
    return fields


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartError(f"Cannot read {path}: it is not UTF-8 text.") from None
