"""Finds a model's folder or GGUF file: the one given, or its download from Hugging Face.

`snapshot_download` does the fetching, with its threads, retries, locks and cache. This file only chooses the commit and
the files, and remembers that a download is complete. `huggingface_hub` is slow to import, so a local model avoids it.
"""

import asyncio
import contextlib
import glob
import json
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import quote

from chairlift.engine.errors import StartError, first_line
from chairlift.engine.model.families import read_config
from chairlift.engine.weights.adapters import ADAPTER_FILES
from chairlift.engine.weights.checkpoint import WEIGHT_INDEX, WEIGHTS, weight_files
from chairlift.engine.weights.checkpoint_formats import SETTINGS_FILES, choose_reader
from chairlift.engine.weights.gguf.files import SUFFIX, UNSUPPORTED_TAG, find_tag, models_by_tag, part_names
from chairlift.engine.weights.pooling_config import read_pooling
from chairlift.engine.weights.text_files import read_json

# What is fetched besides the weights, if the repository has it. The folder of the first is the model's folder.
METADATA_FILES = (
    "config.json",
    "generation_config.json",
    *SETTINGS_FILES,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
SENTENCE_TRANSFORMERS_FILE = re.compile(
    r"(modules|sentence_bert_config|config_sentence_transformers|\d+_\w+/config)\.json"
)
RECEIPT_FORMAT = 2  # Raise it when more kinds of files are fetched, so that earlier downloads get them too.
LISTING_TIMEOUT_SECONDS = 20
HUB_NAME = re.compile(r"(?P<repository>([\w.-]+/)?[\w.-]+)(:(?P<tag>[^:\s]+))?", re.ASCII)
HUB_ADDRESS = re.compile(r"(https?://)?(huggingface|hf)\.co/(?P<name>[^/]+/[^/?]+)")
WAYS_TO_NAME = "Give a folder, a .gguf file, or a Hugging Face name: ORG/NAME, or for GGUF, ORG/NAME:Q4_K_M."

Found = TypeVar("Found")


class Listing(NamedTuple):
    commit: str | None
    files: set[str]


async def find_model_in_background(model: str, revision: str | None) -> Path:
    return await in_background(find_model, model, revision)


async def in_background(function: Callable[..., Found], *arguments: object) -> Found:
    """On a daemon thread, so that Ctrl-C need not wait for a download, as it would with `asyncio.to_thread`."""
    found: Future[Found] = Future()
    found.set_running_or_notify_cancel()

    def find() -> None:
        try:
            found.set_result(function(*arguments))
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=find, daemon=True).start()
    return await asyncio.wrap_future(found)


def find_local(model: str) -> Path | None:
    try:
        path = Path(model).expanduser()
        if path.is_dir():
            return path.resolve()
        if path.is_file():
            return path.parent.resolve() / path.name  # A link keeps its name, by which the other parts are found.
    except (OSError, RuntimeError) as error:  # The second is for the home of a user that does not exist.
        raise StartError(f"Cannot read {model}: {error}") from None
    return None


def find_model(model: str, revision: str | None) -> Path:
    if path := find_local(model):
        return path
    repository, tag = parse_hub_name(model)
    if tag:
        return read_receipt(f"{repository}:{tag.upper()}", revision) or download_gguf(repository, tag, revision)
    config_file = read_receipt(repository, revision)
    if not config_file:
        return download(repository, revision)
    folder = config_file.parent
    if read_json(receipt_path(repository, revision)).get("format", 1) < RECEIPT_FORMAT:
        with contextlib.suppress(StartError):  # Without a connection, it is served as before.
            commit = folder.name
            return download_listed(repository, revision, list_repository(repository, commit))
    return folder


def find_adapter(adapter: str) -> Path:
    """The folder of a PEFT adapter."""
    if path := find_local(adapter):
        return path
    parse_hub_name(adapter)  # Refuses a path that does not exist.
    if config_file := read_receipt(f"{adapter}:adapter", revision=None):
        return config_file.parent
    folder = fetch(adapter, commit=None, names=list(ADAPTER_FILES))
    write_receipt(f"{adapter}:adapter", revision=None, files=[folder / name for name in ADAPTER_FILES])
    return folder


def parse_hub_name(model: str) -> tuple[str, str | None]:
    """The repository, and the tag of one of its GGUF models."""
    if address := HUB_ADDRESS.match(model):
        raise StartError(f"{model} is an address. Give the model's name: {address['name']}")
    before_tag = model.partition(":")[0]
    if before_tag.endswith(SUFFIX):
        raise StartError(f"There is no file {model}.")
    if model.startswith((".", "/", "~")) or before_tag.count("/") > 1:
        raise StartError(f"There is no folder {model}.")
    name = HUB_NAME.fullmatch(model)
    if not name:
        raise StartError(f"{model!r} does not name a model. {WAYS_TO_NAME}")
    if name["tag"] and "/" not in name["repository"]:
        raise StartError(f"{model} looks like an Ollama name. {WAYS_TO_NAME}")
    return name["repository"], name["tag"]


def download(model: str, revision: str | None) -> Path:
    try:
        listing = list_repository(model, revision)
    except StartError:
        # Without a connection, use what another program has downloaded. Starting checks that it is complete.
        folder = cached_folder(model, revision)
        if folder and (folder / "config.json").exists():
            return folder
        raise
    return download_listed(model, revision, listing)


def download_listed(model: str, revision: str | None, listing: Listing) -> Path:
    commit, offered = listing
    if "config.json" not in offered or not offered & {WEIGHTS, WEIGHT_INDEX}:
        if tags := models_by_tag(offered):
            raise StartError(f"{model} has only GGUF models. Choose one as {model}:TAG, from: {', '.join(tags)}.")
        raise StartError(f"{model} has neither a config.json with safetensors weights, nor a GGUF model.")
    metadata = [name for name in METADATA_FILES if name in offered]
    metadata += sorted(filter(SENTENCE_TRANSFORMERS_FILE.fullmatch, offered))
    if WEIGHTS not in offered:  # An index beside that file would be stale.
        metadata.append(WEIGHT_INDEX)

    # Both fetches name the commit that was listed, whatever happens to the repository meanwhile.
    folder = fetch(model, commit, metadata)
    refuse_if_unsupported(folder)
    weights = [WEIGHTS] if WEIGHTS in offered else weight_files(folder)
    fetch(model, commit, weights)
    write_receipt(model, revision, [folder / name for name in (*metadata, *weights)])
    return folder


def download_gguf(repository: str, tag: str, revision: str | None) -> Path:
    if UNSUPPORTED_TAG.match(tag):
        raise StartError(f"{tag} has weights of fewer than 4 bits, which are not supported. Choose Q4_K_M or larger.")
    try:
        commit, offered = list_repository(repository, revision)
    except StartError:
        folder = cached_folder(repository, revision)
        if folder and (name := find_tag(tag, {str(path.relative_to(folder)) for path in folder.rglob("*")})):
            return folder / name
        raise

    name = find_tag(tag, offered)
    if not name:
        tags = ", ".join(models_by_tag(offered))
        advice = f"Its tags are: {tags}." if tags else "It has no GGUF files, so leave out the tag."
        raise StartError(f"{repository} has no GGUF model {tag}. {advice}")
    folder = fetch(repository, commit, part_names(name))
    write_receipt(f"{repository}:{tag.upper()}", revision, [folder / part for part in part_names(name)])
    return folder / name


def list_repository(repository: str, revision: str | None) -> Listing:
    import huggingface_hub

    try:
        info = huggingface_hub.model_info(repository, revision=revision, timeout=LISTING_TIMEOUT_SECONDS)
    except Exception as error:  # Which ones its HTTP library raises differs between versions.
        raise download_error(repository, error) from None
    return Listing(info.sha, {file.rfilename for file in info.siblings or ()})


def cached_folder(repository: str, revision: str | None) -> Path | None:
    """Where the hub's cache keeps the files of this revision that have been downloaded."""
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=[], local_files_only=True
        )
    except (OSError, ValueError):
        return None
    return Path(str(folder))


def fetch(model: str, commit: str | None, names: list[str]) -> Path:
    import huggingface_hub

    patterns = [glob.escape(name) for name in names]
    try:
        return Path(str(huggingface_hub.snapshot_download(model, revision=commit, allow_patterns=patterns)))
    except Exception as error:
        raise download_error(model, error) from None


def refuse_if_unsupported(folder: Path) -> None:
    """So that gigabytes of weights are not fetched in vain."""
    config_json = read_json(folder / "config.json")
    read_pooling(folder, config_json, read_config(config_json))
    choose_reader(config_json, folder)


def download_error(model: str, error: Exception) -> StartError:
    response = getattr(error, "response", None)
    if getattr(response, "status_code", None) in (401, 403, 404):
        advice = "Check its name and revision. A gated or private model also needs `hf auth login`."
        return StartError(f"{model} is not a folder, and Hugging Face does not offer it. {advice}")
    return StartError(f"{model} is not a folder, and cannot be downloaded: {first_line(error)}")


def receipt_path(model: str, revision: str | None) -> Path:
    """A receipt lists the files of a finished download, so that a later start needs no server.

    The hub's own cache cannot do that in every version that we support: it does not tell an optional file that was
    never fetched, such as a chat template, from one that the repository does not have.
    """
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "chairlift", quote(f"{model}@{revision or 'main'}", safe=""))


def read_receipt(model: str, revision: str | None) -> Path | None:
    """The first of the files, if all are still there, and all are from one commit."""
    files = [Path(name) for name in read_json(receipt_path(model, revision)).get("files") or ()]
    if not files:
        return None
    folder = files[0].parent
    return files[0] if all(file.exists() and file.is_relative_to(folder) for file in files) else None


def write_receipt(model: str, revision: str | None, files: list[Path]) -> None:
    """By a rename, so that an engine that starts at the same time never reads half of it."""
    path = receipt_path(model, revision)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}")
    unfinished.write_text(json.dumps({"format": RECEIPT_FORMAT, "files": [str(file) for file in files]}))
    unfinished.replace(path)
