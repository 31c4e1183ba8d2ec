"""A short digest of what decides a model's answers. `chairlift batch` uses it to notice results of another model.

The digest is stored with batch results, so it is made from the files and settings, not from structs that may change.
It stays the same when a hub model is downloaded again, or when a folder is copied with its modification times.
"""

import hashlib
import json
import re
from pathlib import Path

from chairlift.engine.errors import StartError
from chairlift.engine.settings import Settings
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.gguf.files import part_names

DIGEST_LENGTH = 16
HUB_BLOB_NAME = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")  # The hub's cache names a file by the hash of its content.
CONFIG_FILES = ("*.json", "*.jinja", "[0-9]*_*/config.json", "additional_chat_templates/*.jinja")
# Limits such as --max-model-len are left out, because users raise them to rerun a batch's failed requests.
ANSWER_SETTINGS = (
    "default_chat_template_kwargs",
    "dtype",
    "generation_config",
    "kv_cache_dtype",
    "override_generation_config",
    "quantize",
    "reasoning_parser",
    "tool_call_parser",
)
# Hashing all the weights would take longer than the rest of startup, so only this much of each file's end is read.
HASHED_WEIGHT_BYTES = 1 << 20


def model_digest(checkpoint: Checkpoint, settings: Settings) -> str:
    folder = Path(checkpoint.folder)
    configs = [] if checkpoint.is_gguf else sorted(path for pattern in CONFIG_FILES for path in folder.glob(pattern))
    weight_files = checkpoint.weight_files
    if checkpoint.is_gguf and not settings.mmproj:  # Skips an auto-detected vision tower, as stored digests did.
        weight_files = part_names(weight_files[0])
    file_identities = identify_files([*configs, *(folder / name for name in weight_files)])
    answer_settings = {name: getattr(settings, name) for name in ANSWER_SETTINGS}
    if checkpoint.preprocessing and settings.mm_processor_kwargs:  # Left out if unset, so stored digests still match.
        answer_settings["mm_processor_kwargs"] = settings.mm_processor_kwargs
    if checkpoint.pooling:  # Embedders and rerankers truncate long texts, so their length limit changes answers.
        truncate_to = max(settings.truncate_prompt_tokens or 0, 0)
        answer_settings["truncated_length"] = min(truncate_to or checkpoint.max_model_len, checkpoint.max_model_len)
    return digest_of(settings.model_names[0], file_identities, answer_settings, checkpoint.chat_template)


def identify_files(paths: list[Path]) -> list[str]:
    try:
        return [identify_file(path) for path in paths]
    except OSError as error:
        raise StartError(f"Cannot read {error.filename}: {error.strerror}.") from None


def identify_file(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and HUB_BLOB_NAME.fullmatch(target.name):
        return target.name
    if path.suffix in (".json", ".jinja"):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    status = path.stat()
    with path.open("rb") as file:
        file.seek(max(0, status.st_size - HASHED_WEIGHT_BYTES))
        return digest_of(status.st_size, int(status.st_mtime), hashlib.sha256(file.read()).hexdigest())


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]
