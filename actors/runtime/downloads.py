"""Finds a model's folder or GGUF file: the one given, or its download from Hugging Face.

This file chooses the commit and the files. `download_check.py` checks them, and `hub.py` fetches them.
"""

import asyncio
import contextlib
import re
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from chairlift.actors.runtime import hub
from chairlift.actors.runtime.download_check import check_before_download
from chairlift.engine.errors import StartError
from chairlift.engine.weights.adapters import ADAPTER_CONFIG, ADAPTER_FILES, adapter_as_model_error
from chairlift.engine.weights.checkpoint import WEIGHT_INDEX, WEIGHTS, weight_files
from chairlift.engine.weights.gguf.files import SUFFIX, find_tag, list_tags, part_names

# The files that are fetched before the weights: the configs, the tokenizer, the chat templates, and the configs of
# sentence-transformers' modules. tekken.json and vocab.json are left out, as they are large copies of the vocabulary.
SMALL_FILE = re.compile(r"(?!(tekken|vocab)\.json)(\d+_\w+/|additional_chat_templates/)?[^/]+\.(json|jinja)")
HUB_NAME = re.compile(r"(?P<repository>([\w.-]+/)?[\w.-]+)(:(?P<tag>[^:\s]+))?", re.ASCII)
HUB_URL = re.compile(r"(https?://)?(huggingface|hf)\.co/(?P<name>[^/]+/[^/?]+)")
NAMING_ADVICE = "Give a folder, a .gguf file, or a Hugging Face name: ORG/NAME, or for GGUF, ORG/NAME:Q4_K_M."
BRIEF_TIMEOUT_SECONDS = 2  # How long to wait for the hub when the cached files are enough to start.

Result = TypeVar("Result")


async def in_background(function: Callable[..., Result], *arguments: object) -> Result:
    """Runs the function on a daemon thread. With `asyncio.to_thread`, Ctrl-C would have to wait for a download."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(future)


def find_local(model: str) -> Path | None:
    try:
        path = Path(model).expanduser()
        if path.is_dir():
            return path.resolve()
        if path.is_file():
            return path.parent.resolve() / path.name  # Keep a symlink's name, by which a split GGUF's parts are found.
    except (OSError, RuntimeError) as error:  # `expanduser` raises RuntimeError for a user that does not exist.
        raise StartError(f"Cannot read {model}: {error}") from None
    return None


@contextlib.contextmanager
def explain_cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(f"Cannot use the cache of downloads: {error}. Choose a folder with --download-dir.") from None


@explain_cache_errors()
def find_model(model: str, revision: str | None) -> Path:
    if path := find_local(model):
        return path
    repository, tag = parse_hub_name(model)
    receipt = hub.Receipt(repository, revision, kind=tag or "model")
    if path := receipt.read():  # A receipt records a finished download, so that we need not ask the hub again.
        return path
    # Earlier releases of Chairlift recorded their downloads in another place.
    if path := hub.find_older_download(f"{repository}:{tag.upper()}" if tag else repository, revision):
        return path if tag else add_small_files(repository, path.parent, receipt)
    try:
        listing = hub.list_repository(repository, revision)
    except StartError:
        if path := find_in_cache(repository, revision, tag):
            return path
        raise
    if not tag and has_safetensors_model(listing.files):
        return download_folder(listing, receipt)
    return download_gguf(listing, tag, receipt)


@explain_cache_errors()
def find_adapter(adapter: str) -> Path:
    if path := find_local(adapter):
        return path
    parse_hub_name(adapter)  # Refuses a path that does not exist.
    receipt = hub.Receipt(adapter, revision=None, kind="adapter")
    if folder := receipt.read():
        return folder
    if config_file := hub.find_older_download(f"{adapter}:adapter", revision=None):
        return config_file.parent
    folder = hub.fetch(adapter, commit=None, names=ADAPTER_FILES)
    receipt.write(folder, [folder / name for name in ADAPTER_FILES])
    return folder


def parse_hub_name(model: str) -> tuple[str, str | None]:
    """Splits `ORG/NAME:TAG` into the repository and the optional tag, which picks a GGUF model."""
    if address := HUB_URL.match(model):
        raise StartError(f"{model} is an address. Give the model's name: {address['name']}")
    before_tag = model.partition(":")[0]
    if before_tag.endswith(SUFFIX):
        raise StartError(f"There is no file {model}.")
    if model.startswith((".", "/", "~")) or before_tag.count("/") > 1:
        raise StartError(f"There is no folder {model}.")
    name = HUB_NAME.fullmatch(model)
    if not name:
        raise StartError(f"{model!r} does not name a model. {NAMING_ADVICE}")
    if name["tag"] and "/" not in name["repository"]:
        raise StartError(f"{model} looks like an Ollama name. {NAMING_ADVICE}")
    return name["repository"], name["tag"]


def has_safetensors_model(names: Collection[str]) -> bool:
    return "config.json" in names and (WEIGHTS in names or WEIGHT_INDEX in names)


def find_in_cache(repository: str, revision: str | None, tag: str | None) -> Path | None:
    """Finds what another program downloaded, for when the hub cannot be reached. Missing files are caught later."""
    for folder in hub.cached_folders(repository, revision):
        names = {str(path.relative_to(folder)) for path in folder.rglob("*")}
        if not tag and has_safetensors_model(names):
            return folder
        if name := find_tag(tag, names):
            return folder / name
    return None


def download_folder(listing: hub.Listing, receipt: hub.Receipt) -> Path:
    small_files = sorted(filter(SMALL_FILE.fullmatch, listing.files))
    folder = listing.fetch(small_files)
    weights = [WEIGHTS] if WEIGHTS in listing.files else weight_files(folder)
    check_before_download(listing, small_files, weights)
    listing.fetch(weights)
    receipt.write(folder, [folder / name for name in small_files + weights])
    return folder


def add_small_files(repository: str, folder: Path, receipt: hub.Receipt) -> Path:
    """Earlier releases fetched fewer small files. If the hub answers, the rest are fetched from the same commit."""
    with contextlib.suppress(StartError):
        return download_folder(hub.list_repository(repository, folder.name, BRIEF_TIMEOUT_SECONDS), receipt)
    return folder


def download_gguf(listing: hub.Listing, tag: str | None, receipt: hub.Receipt) -> Path:
    name = find_tag(tag, listing.files)
    if not name:
        raise nothing_to_serve_error(listing, tag)
    parts = part_names(name)
    check_before_download(listing, small_files=[], weights=parts)
    folder = listing.fetch(parts)
    receipt.write(folder / name, [folder / part for part in parts])
    return folder / name


def nothing_to_serve_error(listing: hub.Listing, tag: str | None) -> StartError:
    repository = listing.repository
    tags = ", ".join(list_tags(listing.files))
    if tag:
        advice = f"Its tags are: {tags}." if tags else "It has no GGUF files, so leave out the tag."
        return StartError(f"{repository} has no GGUF model {tag}. {advice}")
    if ADAPTER_CONFIG in listing.files:
        return adapter_as_model_error(repository, listing.fetch([ADAPTER_CONFIG]))
    if tags:
        return StartError(f"{repository} has only GGUF models. Choose one as {repository}:TAG, from: {tags}.")
    return StartError(f"{repository} has neither a config.json with safetensors weights, nor a GGUF model.")
