"""Finds models and LoRA adapters, takes snapshots of their files, and checks them before a reload stops any engine."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from chairlift.actors.frontend.kept_files import KeptFiles, KeptFolder
from chairlift.actors.runtime.companion_files import choose_mmproj
from chairlift.actors.runtime.downloads import find_adapter, find_model, in_background
from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.requests.dispatcher import Adapter
from chairlift.engine.settings import Settings
from chairlift.engine.text.chat.jinja import LimitedTemplate
from chairlift.engine.text.chat.template_files import find_sources
from chairlift.engine.weights.adapters import ADAPTER_FILES, read_adapter
from chairlift.engine.weights.answer_digest import digest_of, identify_files
from chairlift.engine.weights.checkpoint import (
    Checkpoint,
    find_gguf_file,
    read_checkpoint,
    read_tokenizer_json,
    weight_files,
    with_mmproj,
)
from chairlift.engine.weights.gguf.files import part_names
from chairlift.engine.weights.safetensors_check import check_safetensors, without_absent_tower
from chairlift.engine.weights.tokenizer_files import TOKENIZER

SMALL_FILES = ("*.json", "*.jinja", "*/config.json", "additional_chat_templates/*.jinja")

ReadCheckpoint = Callable[[Path], Checkpoint]


def keep_model(
    kept_files: KeptFiles,
    model: str,
    revision: str | None = None,
    max_model_len: int | None = None,
    chat_template_file: str | None = None,
    settings: Settings | None = None,
) -> tuple[KeptFolder, Checkpoint]:
    """Downloads the model if needed, and snapshots it into a "kept" folder, which the checkpoint's paths point into.

    `settings` chooses a GGUF model's `mmproj` file. A draft model has no settings, and gets no such file.
    """
    source = find_model(model, revision)
    gguf_file = find_gguf_file(source)
    read = functools.partial(read_checkpoint, max_model_len=max_model_len, chat_template_file=chat_template_file)
    if not gguf_file:
        if settings and settings.mmproj:
            raise StartError("--mmproj is for GGUF models. A safetensors checkpoint holds its own vision tower.")
        return keep_safetensors(kept_files, source, read)
    try:
        return keep_gguf(kept_files, gguf_file, read, mmproj=choose_mmproj(settings, gguf_file) if settings else None)
    except StartError as error:
        if not settings or settings.mmproj:
            raise
        # The operator did not ask for the `mmproj` file, so we serve text without it. A fault of the model recurs here.
        kept, checkpoint = keep_gguf(kept_files, gguf_file, read, mmproj=None)
        return kept, checkpoint.without_tower(str(error))


def keep_folder(kept_files: KeptFiles, folder: Path) -> KeptFolder:
    small_files = [str(path.relative_to(folder)) for pattern in SMALL_FILES for path in folder.glob(pattern)]
    return kept_files.keep(folder, copied=small_files, held=weight_files(folder))


def keep_safetensors(kept_files: KeptFiles, folder: Path, read: ReadCheckpoint) -> tuple[KeptFolder, Checkpoint]:
    kept = keep_folder(kept_files, folder)
    with kept.source_paths_in_errors():
        checkpoint = read(kept.path)
        check_safetensors(checkpoint)
        return kept, without_absent_tower(checkpoint)


def keep_gguf(
    kept_files: KeptFiles, file: Path, read: ReadCheckpoint, mmproj: Path | None
) -> tuple[KeptFolder, Checkpoint]:
    kept = kept_files.keep(file.parent, copied=(), held=part_names(file.name), mmproj=mmproj)
    with kept.source_paths_in_errors():
        checkpoint = with_own_tokenizer_file(read(kept.path / file.name))
        return kept, with_mmproj(checkpoint, kept.mmproj) if kept.mmproj and not checkpoint.pooling else checkpoint


def with_own_tokenizer_file(checkpoint: Checkpoint) -> Checkpoint:
    """Saves a GGUF file's tokenizer separately, so that overwriting the GGUF file can affect only the executor."""
    path = Path(checkpoint.folder, TOKENIZER)
    if not path.exists():
        unfinished = path.with_suffix(".part")
        unfinished.write_text(read_tokenizer_json(checkpoint.path), encoding="utf-8")
        unfinished.rename(path)
    return structs.replace(checkpoint, tokenizer_file=str(path))


def check_templates(checkpoint: Checkpoint) -> None:
    for source in find_sources(checkpoint).values():
        LimitedTemplate(source)


def encode_requests_alike(one: Checkpoint, other: Checkpoint) -> bool:
    """Whether two models turn a request into the same tokens and options, whatever their weights are."""

    def encoding_inputs(checkpoint: Checkpoint) -> list[object]:
        files = [read_tokenizer_json(checkpoint.tokenizer_path), find_sources(checkpoint)]
        tokens = [checkpoint.config.vocab_size, checkpoint.eos_token_ids, checkpoint.special_tokens]
        return [*files, *tokens, checkpoint.default_options, checkpoint.pooling, checkpoint.preprocessing]

    try:
        return encoding_inputs(one) == encoding_inputs(other)
    except StartError:  # The folder with the snapshots has been deleted.
        return False


async def find_adapters(settings: Settings, model: ModelConfig, kept_files: KeptFiles) -> dict[str, Adapter]:
    """The adapters by name, downloaded if necessary. Raises StartError if an adapter cannot be served."""
    adapters = {}
    for name, path in settings.adapter_paths.items():
        try:
            adapters[name] = await in_background(keep_adapter, path, model, settings.max_lora_rank, kept_files)
        except StartError as error:
            raise StartError(f"The adapter {name} cannot be served. {error}") from None
    return adapters


def keep_adapter(path: str, model: ModelConfig, max_rank: int | None, kept_files: KeptFiles) -> Adapter:
    kept = kept_files.keep(find_adapter(path), copied=ADAPTER_FILES)
    with kept.source_paths_in_errors():
        rank = max(module.rank for module in read_adapter(kept.path, model).values())
    if max_rank and rank > max_rank:
        raise StartError(f"Its rank is {rank}, and --max-lora-rank is {max_rank}.")
    identity = digest_of(identify_files([kept.source / name for name in ADAPTER_FILES]))
    return Adapter(str(kept.path), rank, identity, "".join(hash_file(kept.path / name) for name in ADAPTER_FILES))


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
