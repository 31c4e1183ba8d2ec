"""An engine's LoRA adapters: where they are found, and the copies from which its executor reads them."""

import asyncio
import itertools
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from chairlift.actors.runtime.downloads import find_adapter, in_background
from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.settings import Settings
from chairlift.engine.weights.adapters import ADAPTER_FILES, read_adapter
from chairlift.engine.weights.answer_digest import digest_of, identify_files

LEAST_MAX_RANK = 16  # The kernels pad any smaller rank to this.


class Adapter(NamedTuple):
    folder: Path
    rank: int  # The highest of its modules'.
    files: object  # Their fingerprint.
    identity: str  # Unlike the fingerprint, it is the same for a copy of the files.


async def find_adapters(settings: Settings, model: ModelConfig) -> dict[str, Adapter]:
    """By name. Downloads them if it must. Raises StartError if one cannot be served."""
    adapters = {}
    for name, path in settings.adapter_paths.items():
        try:
            adapters[name] = await in_background(check_adapter, path, model, settings.max_lora_rank)
        except StartError as error:
            raise StartError(f"The adapter {name} cannot be served. {error}") from None
    return adapters


def check_adapter(path: str, model: ModelConfig, max_rank: int | None) -> Adapter:
    folder = find_adapter(path)
    files = fingerprint(folder)
    rank = max(module.rank for module in read_adapter(folder, model).values())
    if max_rank and rank > max_rank:
        raise StartError(f"Its rank is {rank}, and --max-lora-rank is {max_rank}.")
    return Adapter(folder, rank, files, digest_of(identify_files([folder / name for name in ADAPTER_FILES])))


def fingerprint(folder: Path) -> tuple[tuple[int, int, int], ...]:
    """Other weights have the same size, and a copy may keep its source's time of modification, but not of change."""
    statuses = [(folder / name).stat() for name in ADAPTER_FILES if (folder / name).is_file()]
    return tuple((each.st_ino, each.st_size, each.st_ctime_ns) for each in statuses)


def with_room_for(adapters: dict[str, Adapter], settings: Settings) -> Settings:
    if not (adapters or settings.enable_lora):
        return settings
    highest = max([LEAST_MAX_RANK, *(adapter.rank for adapter in adapters.values())])
    return structs.replace(settings, enable_lora=True, max_lora_rank=settings.max_lora_rank or highest)


class AdapterCopies:
    """The executor reads an adapter whenever it comes back to a slot, or after a crash, and must find the same weights.

    No copy's path is ever used again, so the prefix cache can tell adapters apart by it.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._numbers = itertools.count()
        self._folders: dict[Adapter, str] = {}

    async def make(self, adapters: dict[str, Adapter]) -> dict[str, str]:
        """The copies' folders, by the adapters' names. An adapter that has not changed keeps its copy."""
        for adapter in adapters.values():
            if adapter not in self._folders or not fingerprint(Path(self._folders[adapter])):
                folder = f"{self._directory}/adapter-{next(self._numbers)}"
                await asyncio.to_thread(copy_adapter, adapter, Path(folder))
                self._folders[adapter] = folder
        return {name: self._folders[adapter] for name, adapter in adapters.items()}

    def delete_all_but(self, folders: Collection[str]) -> None:
        self._folders = {adapter: folder for adapter, folder in self._folders.items() if folder in folders}
        for folder in Path(self._directory).glob("adapter-*"):
            if str(folder) not in folders:
                shutil.rmtree(folder, ignore_errors=True)


def copy_adapter(adapter: Adapter, copy: Path) -> None:
    try:
        copy.mkdir()
        for name in ADAPTER_FILES:
            shutil.copyfile(adapter.folder / name, copy / name)
    except OSError as error:
        raise StartError(f"Cannot copy the adapter in {adapter.folder} to the temporary folder: {error}") from None
    if fingerprint(adapter.folder) != adapter.files:
        raise StartError(f"The adapter in {adapter.folder} has changed since it was checked.")
