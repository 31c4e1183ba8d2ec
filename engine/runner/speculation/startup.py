"""Finds and loads what a model drafts with: a draft model, a draft head, or neither.

The target is the served model. A draft head is a few layers that guess tokens from the target's hidden states.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from chairlift.engine.errors import StartError
from chairlift.engine.messages import Capacity, DraftCacheKind
from chairlift.engine.model.dense_formats import DenseFormats
from chairlift.engine.model.draft_head import DraftHead
from chairlift.engine.model.model import Model
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.runner.speculation.draft_model import DraftModel, read_draft_checkpoint
from chairlift.engine.runner.speculation.guessing_model import GuessingModel
from chairlift.engine.runner.speculation.heads.passes import HeadPasses
from chairlift.engine.settings import Settings
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.draft_heads.checkpoints import find_own_head, find_separate_head, wants_default_head
from chairlift.engine.weights.draft_heads.loader import load_draft_head
from chairlift.engine.weights.loader import load_model


class LoadedDrafting(NamedTuple):
    target: Model  # With a head, the target also has the head's caches.
    draft_model: Model | None = None
    head: DraftHead | None = None


def can_draft(settings: Settings, device: str) -> bool:
    """Tensor parallelism on GPUs cannot draft: whether a step drafts depends on timing, so ranks could disagree."""
    return settings.speculate and not (settings.tensor_parallel_size > 1 and device == "cuda")


def find_draft_checkpoint(settings: Settings, device: str, target: Checkpoint) -> Checkpoint | None:
    """Call this before any weights are loaded, so that an unusable --draft-model is refused at once."""
    if not settings.draft_model:
        return find_own_head(target) if wants_default_head(settings, target) else None
    if not settings.speculate:
        raise StartError("--draft-model is for speculative decoding, which --no-speculate turns off.")
    if not can_draft(settings, device):
        raise StartError("--draft-model cannot be used with tensor parallelism on GPUs.")
    head = find_separate_head(settings, target)
    if head and settings.tensor_parallel_size > 1:
        raise StartError("A draft head cannot be used with tensor parallelism.")
    return head or read_draft_checkpoint(Path(settings.draft_model), target)


def load_drafting(
    draft: Checkpoint | None,
    target: Checkpoint,
    model: Model,
    settings: Settings,
    dtype: torch.dtype | None,
    report: Callable[[str], None],
) -> LoadedDrafting:
    """`model` was loaded from `target`. A draft model or head gets 8-bit weights, unless stored quantized."""
    if draft is None:
        return LoadedDrafting(model)
    if draft.config.draft_head is None:
        draft_model = load_model(
            draft,
            model.kernels,
            dtype=dtype,
            quantize="int8",
            ranks=None,  # Each rank loads all of a draft model.
            report=lambda stage: report(f"{stage} (draft model)"),
            vocab_size=target.config.vocab_size,
        )
        return LoadedDrafting(model, draft_model=draft_model)
    quantize = settings.quantize or (None if settings.dtype == "float32" else "int8")
    try:
        head, model = load_draft_head(draft, target, model, DenseFormats.chosen_by(dtype, quantize), report)
    except StartError as error:
        if settings.draft_model:
            raise
        warnings.warn(f"The model's own draft head is not used. {error}", stacklevel=1)
        return LoadedDrafting(model)
    return LoadedDrafting(model, head=head)


def draft_cache_kind(draft_model: Model | None, head: DraftHead | None) -> DraftCacheKind | None:
    if draft_model:
        return "recurrent" if any(group.is_recurrent for group in draft_model.groups) else "paged"
    return "head" if head else None


def make_guessing_model(
    draft: Model | DraftHead, target: Model, target_batch: InputBatch, capacity: Capacity, vocab_size: int
) -> GuessingModel:
    if isinstance(draft, DraftHead):
        return HeadPasses(draft, target, target_batch, capacity, vocab_size)
    return DraftModel(draft, target_batch, capacity, vocab_size)
