"""Finds a model's folder: the one given, or its download from Hugging Face.

`snapshot_download` does the fetching, with its threads, retries, locks and cache. This file only chooses the commit and
the files, and remembers that a download is complete. `huggingface_hub` is slow to import, so a local folder avoids it.
"""

import asyncio
import glob
import json
import os
import threading
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import quote

from chairlift.engine.errors import StartError, first_line
from chairlift.engine.model.families import read_config
from chairlift.engine.weights.checkpoint import WEIGHT_INDEX, WEIGHTS, read_json, weight_files
from chairlift.engine.weights.checkpoint_formats import choose_reader

# What is fetched besides the weights, if the repository has it. The folder of the first is the model's folder.
METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
LISTING_TIMEOUT_SECONDS = 20


async def find_model_in_background(model: str, revision: str | None) -> Path:
    """On a daemon thread, so that Ctrl-C need not wait for a download, as it would with `asyncio.to_thread`."""
    found: Future[Path] = Future()
    found.set_running_or_notify_cancel()

    def find() -> None:
        try:
            found.set_result(find_model(model, revision))
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=find, daemon=True).start()
    return await asyncio.wrap_future(found)


def find_model(model: str, revision: str | None) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise StartError(f"{model} is a file. Give the folder that holds config.json and the safetensors weights.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise StartError(f"There is no folder {model}.")
    return read_receipt(model, revision) or download(model, revision)


def download(model: str, revision: str | None) -> Path:
    import huggingface_hub

    try:
        listing = huggingface_hub.model_info(model, revision=revision, timeout=LISTING_TIMEOUT_SECONDS)
    except Exception as error:  # Which ones its HTTP library raises differs between versions.
        # Without a connection, use what another program has downloaded. Starting checks that it is complete.
        cached_config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(cached_config, str):
            return Path(cached_config).parent
        raise download_error(model, error) from None

    offered = {file.rfilename for file in listing.siblings or ()}
    if "config.json" not in offered or not offered & {WEIGHTS, WEIGHT_INDEX}:
        raise StartError(f"{model} has no config.json with safetensors weights, which is the only format served.")
    metadata = [name for name in METADATA_FILES if name in offered]
    if WEIGHTS not in offered:  # An index beside that file would be stale.
        metadata.append(WEIGHT_INDEX)

    # Both fetches name the commit that was listed, whatever happens to the repository meanwhile.
    folder = fetch(model, listing.sha, metadata)
    refuse_if_unsupported(folder)
    weights = [WEIGHTS] if WEIGHTS in offered else weight_files(folder)
    fetch(model, listing.sha, weights)
    write_receipt(model, revision, [folder / name for name in (*metadata, *weights)])
    return folder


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
    read_config(config_json)
    choose_reader(config_json)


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
    """The model's folder, if all of the files are still there, and all are from one commit."""
    files = [Path(name) for name in read_json(receipt_path(model, revision)).get("files") or ()]
    if not files:
        return None
    folder = files[0].parent
    return folder if all(file.exists() and file.is_relative_to(folder) for file in files) else None


def write_receipt(model: str, revision: str | None, files: list[Path]) -> None:
    """By a rename, so that an engine that starts at the same time never reads half of it."""
    path = receipt_path(model, revision)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}")
    unfinished.write_text(json.dumps({"files": [str(file) for file in files]}))
    unfinished.replace(path)
