"""Finds the files with a GGUF model's vision tower and draft head, and downloads them if the model is from the hub."""

from pathlib import Path

from chairlift.actors.runtime import hub
from chairlift.actors.runtime.downloads import BRIEF_TIMEOUT_SECONDS, explain_cache_errors, find_local, parse_hub_name
from chairlift.engine.errors import StartError
from chairlift.engine.settings import Settings
from chairlift.engine.weights.gguf.files import CompanionKind, find_companion, list_models, model_name


def choose_mmproj(settings: Settings, gguf_file: Path) -> Path | None:
    """`gguf_file` is the local file of the model that `settings.model` names."""
    if settings.language_model_only or settings.max_images == 0:
        return None
    if settings.mmproj:
        path = find_local(settings.mmproj)
        if not (path and path.is_file()):
            raise StartError(f"--mmproj needs a GGUF file, and there is no file {settings.mmproj}.")
        return path
    return find_own_companion("mmproj", settings.model, gguf_file)


def find_own_companion(kind: CompanionKind, model: str, gguf_file: Path) -> Path | None:
    """`model` is the name that the operator gave, which has led to `gguf_file`."""
    if find_local(model):
        return find_companion_beside(kind, gguf_file)
    repository, _ = parse_hub_name(model)
    return download_companion(kind, repository, gguf_file)


def find_companion_beside(kind: CompanionKind, gguf_file: Path) -> Path | None:
    """In a folder with several models, only a file that is named after this model can be trusted to belong to it."""
    names = [path.name for path in gguf_file.parent.glob("*")]
    own_name = model_name(gguf_file.name)
    if any(model_name(name) != own_name for name in list_models(names)):
        names = [name for name in names if model_name(name) == own_name]
    name = find_companion(kind, gguf_file.name, names)
    return gguf_file.with_name(name) if name else None


@explain_cache_errors()
def download_companion(kind: CompanionKind, repository: str, gguf_file: Path) -> Path | None:
    """The file is taken from the same commit as the model, even if the model was downloaded long ago."""
    snapshot = next((folder for folder in gguf_file.parents if folder.parent.name == "snapshots"), gguf_file.parent)
    model = str(gguf_file.relative_to(snapshot))
    receipt = hub.Receipt(repository, snapshot.name, kind=f"{kind} of {model}")
    if not receipt.read() and (listing := list_if_reachable(repository, snapshot.name)):
        names = [name] if (name := find_companion(kind, model, listing.files)) else []
        if names:
            listing.fetch(names)
        receipt.write(snapshot, [snapshot / name for name in names])
    name = find_companion(kind, model, (str(path.relative_to(snapshot)) for path in snapshot.rglob("*")))
    return snapshot / name if name else None


def list_if_reachable(repository: str, commit: str) -> hub.Listing | None:
    """None if the hub cannot be reached. The model then starts with the files that are already downloaded."""
    try:
        return hub.list_repository(repository, commit, BRIEF_TIMEOUT_SECONDS)
    except StartError:
        return None
