"""Finds the draft model or draft head that has files of its own, and keeps a snapshot of them.

The snapshot lets a restarted executor load the same files, even if the originals have been replaced since.
"""

import warnings
from pathlib import Path

from chairlift.actors.frontend.kept_files import KeptFiles, KeptFolder
from chairlift.actors.frontend.model_files import keep_folder, keep_model
from chairlift.actors.runtime.companion_files import find_own_companion
from chairlift.actors.runtime.downloads import find_model
from chairlift.engine.errors import StartError
from chairlift.engine.model.families.draft_heads import FAMILIES_WITH_HEADS
from chairlift.engine.settings import Settings
from chairlift.engine.weights.checkpoint import Checkpoint, find_gguf_file
from chairlift.engine.weights.draft_heads.checkpoints import find_own_head, is_head, read_head, wants_default_head
from chairlift.engine.weights.gguf.files import part_names


def keep_draft(
    kept_files: KeptFiles, settings: Settings, model_files: KeptFolder, model: Checkpoint
) -> tuple[KeptFolder, Checkpoint] | None:
    """What --draft-model names, or else the `mtp-` file that comes with a GGUF model. None if there is neither."""
    if settings.draft_model:
        source = find_model(settings.draft_model, revision=None)
        return keep_head(kept_files, source, model) if is_head(source) else keep_model(kept_files, str(source))
    may_have_head_file = model.is_gguf and model.config.family in FAMILIES_WITH_HEADS
    if may_have_head_file and wants_default_head(settings, model) and not find_own_head(model):
        try:
            head_file = find_own_companion("mtp", settings.model, model_files.source / model.weight_files[0])
            if head_file and is_head(head_file):
                return keep_head(kept_files, head_file, model)
        except StartError as error:  # The operator did not ask for this file, so the model is served without it.
            warnings.warn(f"The model's mtp- file is not used. {error}", stacklevel=1)
    return None


def keep_head(kept_files: KeptFiles, source: Path, model: Checkpoint) -> tuple[KeptFolder, Checkpoint]:
    if gguf_file := find_gguf_file(source):
        kept = kept_files.keep(gguf_file.parent, copied=(), held=part_names(gguf_file.name))
    else:
        kept = keep_folder(kept_files, source)
    with kept.source_paths_in_errors():
        return kept, read_head(kept.path / gguf_file.name if gguf_file else kept.path, model)
