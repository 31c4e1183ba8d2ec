"""Finds an engine's LoRA adapters, and checks them."""

import hashlib
from pathlib import Path

from msgspec import structs

from chairlift.actors.frontend.kept_files import KeptFiles
from chairlift.actors.runtime.downloads import find_adapter, in_background
from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.requests.dispatcher import Adapter
from chairlift.engine.settings import Settings
from chairlift.engine.weights.adapters import ADAPTER_FILES, read_adapter
from chairlift.engine.weights.answer_digest import digest_of, identify_files

LEAST_MAX_RANK = 16  # The kernels pad any smaller rank to this.


async def find_adapters(settings: Settings, model: ModelConfig, kept_files: KeptFiles) -> dict[str, Adapter]:
    """By name. Downloads them if it must. Raises StartError if one cannot be served."""
    adapters = {}
    for name, path in settings.adapter_paths.items():
        try:
            adapters[name] = await in_background(keep_adapter, path, model, settings.max_lora_rank, kept_files)
        except StartError as error:
            raise StartError(f"The adapter {name} cannot be served. {error}") from None
    return adapters


def keep_adapter(path: str, model: ModelConfig, max_rank: int | None, kept_files: KeptFiles) -> Adapter:
    kept = kept_files.keep(find_adapter(path), copied=ADAPTER_FILES)
    with kept.naming_source():
        rank = max(module.rank for module in read_adapter(kept.path, model).values())
    if max_rank and rank > max_rank:
        raise StartError(f"Its rank is {rank}, and --max-lora-rank is {max_rank}.")
    identity = digest_of(identify_files([kept.source / name for name in ADAPTER_FILES]))
    return Adapter(str(kept.path), rank, identity, "".join(hash_file(kept.path / name) for name in ADAPTER_FILES))


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def with_room_for(adapters: dict[str, Adapter], settings: Settings) -> Settings:
    if not (adapters or settings.enable_lora):
        return settings
    highest = max([LEAST_MAX_RANK, *(adapter.rank for adapter in adapters.values())])
    return structs.replace(settings, enable_lora=True, max_lora_rank=settings.max_lora_rank or highest)
