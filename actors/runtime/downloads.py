"""Finds a model's folder: the one given, or its download from Hugging Face."""

import asyncio
import json
import os
import threading
from concurrent.futures import Future
from glob import escape
from pathlib import Path
from urllib.parse import quote

from chairlift.engine.errors import StartError
from chairlift.engine.model.families import read_config
from chairlift.engine.weights.checkpoint import WEIGHT_INDEX, WEIGHTS, read_json, weight_files

DESCRIPTIONS = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja",
)  # fmt: skip


async def find_model_in_background(model: str, revision: str | None) -> Path:
    """On a daemon thread, so that Ctrl-C need not wait for a download."""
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

    from huggingface_hub import constants

    # The hub's cache cannot tell a file that was never fetched from one that does not exist. A receipt can.
    receipt = Path(constants.HF_ASSETS_CACHE, "chairlift", quote(f"{model}@{revision or 'main'}", safe=""))
    files = read_json(receipt).get("files")
    if not files or not is_whole(list(map(Path, files))):
        files = download(model, revision, receipt)
    return Path(files[0]).parent


def is_whole(files: list[Path]) -> bool:
    """Whether they are all there, and all from the first one's commit."""
    return all(file.exists() and file.is_relative_to(files[0].parent) for file in files)


def download(model: str, revision: str | None, receipt: Path) -> list[str]:
    import huggingface_hub as hub

    try:
        listing = hub.model_info(model, revision=revision, timeout=20)
    except Exception as error:  # Which ones the HTTP library raises differs between the hub's versions.
        cached = hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(cached, str):
            return [cached]
        raise explain(model, error) from None

    names = {file.rfilename for file in listing.siblings or ()}
    if "config.json" not in names or not names & {WEIGHTS, WEIGHT_INDEX}:
        raise StartError(f"{model} has no config.json with safetensors weights, which is the only format served.")

    def fetch(wanted: list[str]) -> Path:
        """From the commit that was listed, whatever happens to the repository meanwhile."""
        try:
            return Path(
                str(hub.snapshot_download(model, revision=listing.sha, allow_patterns=list(map(escape, wanted))))
            )
        except Exception as error:
            raise explain(model, error) from None

    descriptions = [name for name in DESCRIPTIONS if name in names]
    folder = fetch(descriptions if WEIGHTS in names else [*descriptions, WEIGHT_INDEX])
    read_config(read_json(folder / "config.json"))  # Refuse an unsupported model before fetching its weights.
    weights = [WEIGHTS] if WEIGHTS in names else weight_files(folder)
    fetch(weights)
    files = [str(folder / name) for name in (*descriptions, *weights)]
    receipt.parent.mkdir(parents=True, exist_ok=True)
    draft = receipt.with_name(f"{receipt.name}.{os.getpid()}")
    draft.write_text(json.dumps({"files": files}))
    draft.replace(receipt)
    return files


def explain(model: str, error: Exception) -> StartError:
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        advice = "Check its name and revision. A gated or private model also needs `hf auth login`."
        return StartError(f"{model} is not a folder, and Hugging Face does not offer it. {advice}")
    return StartError(f"{model} is not a folder, and cannot be downloaded: {str(error).strip().splitlines()[0]}")
