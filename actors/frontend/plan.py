"""What an engine is started from: its settings, and a snapshot (`KeptFolder`) of the model's files."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import psutil
from msgspec import structs

from chairlift.actors.frontend.draft_files import keep_draft
from chairlift.actors.frontend.kept_files import KeptFiles, KeptFolder
from chairlift.actors.frontend.model_files import check_templates, find_adapters, keep_model
from chairlift.actors.frontend.model_list import adapt_common_settings, divide_memory, each_model, inherits_setting
from chairlift.actors.runtime.downloads import in_background
from chairlift.engine.errors import StartError
from chairlift.engine.model.tensor_parallel import split_config
from chairlift.engine.requests.dispatcher import Adapter
from chairlift.engine.settings import AllSettings, Settings
from chairlift.engine.weights.answer_digest import digest_of, model_digest
from chairlift.engine.weights.checkpoint import Checkpoint, estimate_weight_bytes, with_generation_flags
from chairlift.engine.weights.checkpoint_formats import ReaderConfig
from chairlift.engine.weights.pooling_config import check_pooling_settings
from chairlift.engine.weights.text_files import explain_invalid
from chairlift.kernels import cgroups

MIN_LORA_RANK = 16  # The kernels pad any smaller rank to this.
ENGINE_OVERHEAD_BYTES = 1 << 30  # What an engine's processes and buffers take beside the model.
# The frontend resolves these settings into an engine's names, adapters and checkpoints, and the actors get only those.
# A reload that changes one of these settings therefore needs new actors only if a checkpoint has changed.
FRONTEND_SETTINGS = (
    "served_model_name",
    "lora_modules",
    "model",
    "revision",
    "draft_model",
    "chat_template",
    "generation_config",
    "override_generation_config",
    "max_model_len",
    "quantization",
    "language_model_only",
    "mmproj",
    "mm_processor_kwargs",
)


@dataclass(frozen=True)
class EnginePlan:
    """Reloading the server's configuration makes new plans. An engine whose plan is unchanged is left running."""

    settings: Settings
    files: KeptFolder
    checkpoint: Checkpoint
    model_digest: str  # A hash of the files and settings that decide the model's answers.
    adapters: dict[str, Adapter]
    draft_files: KeptFolder | None = None
    draft: Checkpoint | None = None
    # This model's part of each memory setting. Plans are compared without it, so adding a model restarts no engine.
    memory_shares: dict[str, float] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return self.settings.model_names[0]

    @property
    def actor_settings(self) -> Settings:
        """The settings that actors get, with the model's share of memory, the draft model's path and adapter slots."""
        draft_model = str(self.draft.path) if self.draft else None
        settings = with_lora_slots_for(self.adapters, without_frontend_settings(self.settings))
        return structs.replace(settings, draft_model=draft_model, **self.memory_shares)

    @property
    def digests(self) -> dict[str, str]:
        """For the model and each adapter, by name, a digest of everything that decides its answers."""
        adapters = {name: digest_of(self.model_digest, name, each.identity) for name, each in self.adapters.items()}
        return {self.name: self.model_digest} | adapters

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.checkpoint, self.draft] if self.draft else [self.checkpoint]

    @property
    def kept_folders(self) -> set[str]:
        return {each.folder for each in self.checkpoints} | {each.folder for each in self.adapters.values()}

    @property
    def weight_bytes(self) -> int:
        return sum(map(estimate_weight_bytes, self.checkpoints))

    def has_same_actors_as(self, other: "EnginePlan") -> bool:
        """Whether the actors can be kept. Adapters may differ, but changed model files give an unequal checkpoint."""
        own_settings, other_settings = (without_frontend_settings(plan.settings) for plan in (self, other))
        return self.checkpoints == other.checkpoints and own_settings == other_settings

    def with_source_paths(self, message: str) -> str:
        """An actor's error, with the operator's folders in place of the snapshots' paths."""
        message = self.files.with_source_paths(message)
        return self.draft_files.with_source_paths(message) if self.draft_files else message

    def fits_in_host_memory(self) -> bool:
        """A cautious estimate, since a load that runs out of memory could get the serving engine killed."""
        kv_cache = sum(map(kv_bytes_per_token, self.checkpoints)) * (self.settings.kv_cache_tokens or 0)
        free = psutil.virtual_memory().available
        if (left_in_container := cgroups.memory_left()) is not None:
            free = min(free, left_in_container)
        # The factor of two leaves room for the KV caches, whose pages count as free until tokens are written to them.
        return 2 * (self.weight_bytes + ENGINE_OVERHEAD_BYTES) + kv_cache <= free


def without_frontend_settings(settings: Settings) -> Settings:
    defaults = Settings(model="-")
    return structs.replace(settings, **{name: getattr(defaults, name) for name in FRONTEND_SETTINGS})


def with_lora_slots_for(adapters: dict[str, Adapter], settings: Settings) -> Settings:
    if not (adapters or settings.enable_lora):
        return settings
    highest_rank = max([MIN_LORA_RANK, *(adapter.rank for adapter in adapters.values())])
    return structs.replace(settings, enable_lora=True, max_lora_rank=settings.max_lora_rank or highest_rank)


def kv_bytes_per_token(checkpoint: Checkpoint) -> float:
    config = checkpoint.config
    sublayers = [sublayer for layer in config.layers for sublayer in layer.sublayers]
    return sum(sublayer.cost(config.hidden_size).bytes_per_key for sublayer in sublayers)


async def make_plans(settings: AllSettings, kept_files: KeptFiles) -> list[EnginePlan]:
    """A plan for each model, which is downloaded if necessary. Raises StartError if a model cannot be served."""
    models = each_model(settings)
    found = []
    for index, model in enumerate(models):
        max_model_len = None if inherits_setting(settings, index, "max_model_len") else model.max_model_len
        with naming_model_in_errors(model, model_count=len(models)):
            arguments = (model.model, model.revision, max_model_len, model.chat_template, model)
            found.append(await in_background(keep_model, kept_files, *arguments))
    adapted = adapt_common_settings(settings, [checkpoint for _, checkpoint in found])
    plans = []
    for (files, _), (model, checkpoint) in zip(found, adapted, strict=True):
        with naming_model_in_errors(model, model_count=len(models)), files.source_paths_in_errors():
            plans.append(await make_plan(model, files, checkpoint, kept_files))
    encoders = [index for index, plan in enumerate(plans) if plan.checkpoint.config.encoder]
    shares = divide_memory(settings, [plan.weight_bytes + ENGINE_OVERHEAD_BYTES for plan in plans], encoders)
    return [replace(plan, memory_shares=own_shares) for plan, own_shares in zip(plans, shares, strict=True)]


@contextlib.contextmanager
def naming_model_in_errors(model: Settings, model_count: int) -> Iterator[None]:
    """If there are several models, an error says which one cannot start."""
    try:
        yield
    except StartError as error:
        if model_count > 1:
            raise StartError(f"{model.model_names[0]}: {error}") from None
        raise


def check_quantization(settings: Settings, checkpoint: Checkpoint) -> None:
    """In vLLM, --quantization would shrink 16-bit weights, so ignoring it could double the memory that is needed."""
    is_unquantized = checkpoint.reader == ReaderConfig("safetensors", options={})
    if settings.quantization and is_unquantized and not (settings.quantize or checkpoint.pooling):
        advice = "Use --quantize int8 or --quantize int4 to convert its weights, or leave the flag out."
        raise StartError(f"--quantization {settings.quantization} needs a checkpoint that is quantized. {advice}")


async def make_plan(settings: Settings, files: KeptFolder, checkpoint: Checkpoint, kept_files: KeptFiles) -> EnginePlan:
    if checkpoint.pooling:
        check_pooling_settings(settings)
    check_quantization(settings, checkpoint)
    split_config(checkpoint.config, settings.tensor_parallel_size)  # Raises if the model cannot be split so.
    await in_background(check_templates, checkpoint)
    checkpoint = with_image_flags(with_generation_flags(checkpoint, settings), settings)
    plan = EnginePlan(
        settings=settings,
        files=files,
        checkpoint=checkpoint,
        model_digest=await in_background(model_digest, checkpoint, settings),
        adapters=await find_adapters(settings, checkpoint.config, kept_files),
    )
    kept_draft = await in_background(keep_draft, kept_files, settings, files, checkpoint)
    if kept_draft is None:
        return plan
    draft_files, draft = kept_draft
    return replace(plan, draft_files=draft_files, draft=draft)


def with_image_flags(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """Applies --limit-mm-per-prompt and --mm-processor-kwargs. As in vLLM, a limit of 0 leaves the tower out."""
    if settings.max_images == 0:
        return checkpoint.without_tower()
    if checkpoint.preprocessing is None:
        return checkpoint
    with explain_invalid("--mm-processor-kwargs"):
        return structs.replace(
            checkpoint, preprocessing=checkpoint.preprocessing.configured(settings.mm_processor_kwargs)
        )
