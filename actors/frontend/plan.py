"""What an engine is started from: its settings, and the model's files as they were found."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
from msgspec import structs

from chairlift.actors.frontend.adapters import Adapter, find_adapters, with_room_for
from chairlift.actors.frontend.model_list import divide_memory, each_model
from chairlift.actors.runtime.downloads import find_model_in_background
from chairlift.engine.errors import StartError
from chairlift.engine.model.tensor_parallel import split_config
from chairlift.engine.settings import Settings
from chairlift.engine.weights.answer_digest import digest_of, model_digest
from chairlift.engine.weights.checkpoint import Checkpoint, fingerprint, read_checkpoint
from chairlift.engine.weights.checkpoint_formats import ReaderConfig
from chairlift.engine.weights.pooling_config import check_pooling_settings
from chairlift.kernels import cgroups

PROCESS_BYTES = 1 << 30  # What an engine's processes and buffers take beside the model.


@dataclass(frozen=True)
class Plan:
    """Equal plans make equal engines."""

    settings: Settings
    checkpoint: Checkpoint
    model_files: object  # Their fingerprint.
    adapters: dict[str, Adapter]
    answer_digest: str
    draft: Checkpoint | None = None
    draft_files: object = None
    # They depend on the other models, and a change in those is no reason to replace this one's engine.
    memory_shares: dict[str, float] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return self.settings.model_names[0]

    @property
    def actor_settings(self) -> Settings:
        """With this model's share of the memory, the draft model's path, and room for the adapters."""
        draft_model = str(self.draft.path) if self.draft else None
        settings = with_room_for(self.adapters, self.settings)
        return structs.replace(settings, draft_model=draft_model, **self.memory_shares)

    @property
    def digests(self) -> dict[str, str]:
        """Of what decides the answers, by the name that they carry."""
        adapters = {name: digest_of(self.answer_digest, name, each.identity) for name, each in self.adapters.items()}
        return {self.name: self.answer_digest} | adapters

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.checkpoint, self.draft] if self.draft else [self.checkpoint]

    @property
    def weight_bytes(self) -> int:
        paths = [Path(each.folder, name) for each in self.checkpoints for name in each.weight_files]
        return sum(path.stat().st_size for path in paths if path.exists())  # The loader names one that is missing.

    @property
    def files_have_changed(self) -> bool:
        """The draft model's do not count, since they change no answer."""
        return fingerprint(self.checkpoint) != self.model_files

    def with_adapters_of(self, other: "Plan") -> "Plan":
        settings = structs.replace(self.settings, lora_modules=other.settings.lora_modules)
        return replace(self, settings=settings, adapters=other.adapters)

    def fits_in_host_memory(self) -> bool:
        """An estimate, since a load that runs out of memory could get the engine that is serving killed."""
        kv_cache = sum(map(bytes_per_token, self.checkpoints)) * (self.settings.kv_cache_tokens or 0)
        free = psutil.virtual_memory().available
        if (left_in_container := cgroups.memory_left()) is not None:
            free = min(free, left_in_container)
        # As much again is left for the KV caches, which take their pages as they fill.
        return 2 * (self.weight_bytes + PROCESS_BYTES) + kv_cache <= free


def bytes_per_token(checkpoint: Checkpoint) -> float:
    """In the KV cache."""
    config = checkpoint.config
    sublayers = [sublayer for layer in config.layers for sublayer in layer.sublayers]
    return sum(sublayer.cost(config.hidden_size).bytes_per_key for sublayer in sublayers)


async def make_plans(settings: Settings) -> list[Plan]:
    """One for each of a server's models."""
    models = each_model(settings)
    plans = []
    for model in models:
        with naming(model, among=len(models)):
            plans.append(await with_draft_model(await make_plan(model)))
    encoders = [index for index, plan in enumerate(plans) if plan.checkpoint.config.encoder]
    shares = divide_memory(settings, [plan.weight_bytes + PROCESS_BYTES for plan in plans], encoders)
    return [replace(plan, memory_shares=own) for plan, own in zip(plans, shares, strict=True)]


@contextlib.contextmanager
def naming(model: Settings, among: int) -> Iterator[None]:
    """If there are several models, an error says which one cannot start."""
    try:
        yield
    except StartError as error:
        if among > 1:
            raise StartError(f"{model.model_names[0]}: {error}") from None
        raise


async def with_draft_model(plan: Plan) -> Plan:
    if not plan.settings.draft_model:
        return plan
    folder = await find_model_in_background(plan.settings.draft_model, revision=None)
    draft = await asyncio.to_thread(read_checkpoint, folder)
    return replace(plan, draft=draft, draft_files=fingerprint(draft))


def check_quantization(settings: Settings, checkpoint: Checkpoint) -> None:
    """vLLM's flag would make 16-bit weights smaller, so passing over it could use twice the memory that was planned."""
    is_plain = checkpoint.reader == ReaderConfig("safetensors", options={})
    if settings.quantization and is_plain and not (settings.quantize or checkpoint.pooling):
        advice = "Use --quantize int8 or --quantize int4 to convert its weights, or leave the flag out."
        raise StartError(f"--quantization {settings.quantization} needs a checkpoint that is quantized. {advice}")


async def make_plan(settings: Settings) -> Plan:
    """Downloads the model if it must. Raises StartError if it cannot be served."""
    folder = await find_model_in_background(settings.model, settings.revision)
    checkpoint = await asyncio.to_thread(read_checkpoint, folder, settings.max_model_len, settings.chat_template)
    if checkpoint.pooling:
        check_pooling_settings(settings)
    check_quantization(settings, checkpoint)
    split_config(checkpoint.config, settings.tensor_parallel_size)  # Refuses a size that does not fit.
    models_defaults = checkpoint.default_options if settings.generation_config == "auto" else {}
    defaults: dict[Any, Any] = {**models_defaults, **settings.override_generation_config}
    checkpoint = structs.replace(checkpoint, default_options=defaults)
    files = fingerprint(checkpoint)
    digest = await asyncio.to_thread(model_digest, checkpoint, settings)
    return Plan(settings, checkpoint, files, await find_adapters(settings, checkpoint.config), digest)
