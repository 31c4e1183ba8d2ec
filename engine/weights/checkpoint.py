"""Reads what a model's folder says about it, without touching the weights."""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.families import read_config
from chairlift.engine.protocol import Options

WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint(Struct, frozen=True):
    folder: str
    config: ModelConfig
    max_model_len: int
    eos_token_ids: list[int]
    default_options: dict[str, Any]
    weight_files: list[str]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartError(f"Cannot read {path}: it is not UTF-8 text.") from None


def read_json(path: Path) -> dict[str, Any]:
    """An absent file counts as empty."""
    try:
        fields = json.loads(read_text(path)) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise StartError(f"{path} does not hold a JSON object.")
    return fields


def read_special_tokens(folder: Path) -> dict[str, str]:
    """Their texts, by names such as `eos_token`."""
    config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    tokens = {name: value for name, value in config.items() if name.endswith("_token")}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


class AddedToken(Struct):
    id: int
    content: str


class TokenizerFile(Struct):
    added_tokens: list[AddedToken] = []


def tokenizer_end_token(folder: Path) -> list[int]:
    """Some configs name only the end of a document, and leave the end of a turn to the tokenizer."""
    text, path = read_special_tokens(folder).get("eos_token"), folder / "tokenizer.json"
    try:
        added = msgspec.json.decode(path.read_bytes(), type=TokenizerFile).added_tokens
    except (OSError, msgspec.MsgspecError) as error:
        raise StartError(f"Cannot read {path}: {error}") from None
    return [token.id for token in added if token.content == text]


def as_list(tokens: Any) -> list[Any]:
    return tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]


def weight_files(folder: Path) -> list[str]:
    shards = read_json(folder / WEIGHT_INDEX).get("weight_map")
    return sorted(set(shards.values())) if shards and not (folder / WEIGHTS).exists() else [WEIGHTS]


def read_checkpoint(folder: Path, max_model_len: int | None = None) -> Checkpoint:
    if not (folder / "config.json").is_file():
        raise StartError(f"{folder} has no config.json, so it is not a model in the Hugging Face format.")
    fields, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    config, weights = read_config(fields), weight_files(folder)
    for name in ("tokenizer.json", *weights):
        if not (folder / name).is_file():
            raise StartError(f"{folder} has no {name}. Only safetensors weights with a tokenizer.json can be served.")
    if max_model_len and max_model_len > config.context:
        raise StartError(f"--max-model-len is above this model's limit of {config.context} tokens.")

    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {name: generation[name] for name in names if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    ends = generation.get("eos_token_id")
    if ends is None:
        ends = [*as_list(fields.get("eos_token_id")), *as_list((fields.get("text_config") or {}).get("eos_token_id"))]
    try:
        msgspec.convert(defaults, Options)
        ends = msgspec.convert(as_list(ends), list[int])
    except msgspec.ValidationError as error:
        raise StartError(f"generation_config.json is not valid: {error}") from None
    ends = [token for token in dict.fromkeys([*ends, *tokenizer_end_token(folder)]) if 0 <= token < config.vocab_size]
    return Checkpoint(str(folder), config, max_model_len or config.context, ends, defaults, weights)


def fingerprint(checkpoint: Checkpoint) -> list[tuple[int, int] | None]:
    """Changes if a file that decides the output is replaced, written to or removed."""
    paths = [Path(checkpoint.folder, name) for name in ("tokenizer.json", *checkpoint.weight_files)]
    return [(path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None for path in paths]
