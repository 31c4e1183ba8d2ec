"""Several models behind one address: each one's settings, and its share of the memory."""

from collections import Counter
from collections.abc import Container
from typing import Any

from msgspec import structs

from chairlift.engine.errors import StartError
from chairlift.engine.settings import AllSettings, ServerSettings, Settings, flag_of
from chairlift.engine.weights.checkpoint import Checkpoint

# If any model generates text, embedders and rerankers do not take these from the common settings.
GENERATOR_SETTINGS = ("chat_template", "draft_model", "enable_lora", "tensor_parallel_size")
# The settings that the models divide, each with the devices on which it applies.
DIVIDED_SETTINGS = {"gpu_memory_utilization": ("auto", "cuda"), "cpu_kv_cache_share": ("auto", "cpu")}


def each_model(settings: AllSettings) -> list[Settings]:
    """Each model's settings: the common ones, overridden by the model's entry in `models`."""
    if not settings.models:
        return [settings.common]
    models = [settings_of(entry, settings.common) for entry in settings.models]
    check_names(models)
    return models


def settings_of(entry: dict[str, Any], common: Settings) -> Settings:
    try:
        for name in entry:
            if name in (*ServerSettings.__struct_fields__, "http", "models"):
                raise StartError(f"{flag_of(name)} is for the whole server, so it goes outside the list of models.")
        return Settings.checked(**structs.asdict(common) | entry)
    except StartError as error:
        raise StartError(f"{entry['model']}: {error}") from None


def inherits_setting(settings: AllSettings, index: int, name: str) -> bool:
    """Whether entry `index` of `models` leaves this setting to the common settings."""
    return bool(settings.models) and name not in settings.models[index]


def adapt_common_settings(settings: AllSettings, checkpoints: list[Checkpoint]) -> list[tuple[Settings, Checkpoint]]:
    """Caps a common max_model_len at each model's own limit, and resets `GENERATOR_SETTINGS` for pooling models."""
    has_generator = any(not checkpoint.pooling for checkpoint in checkpoints)
    adapted = []
    for index, (model, checkpoint) in enumerate(zip(each_model(settings), checkpoints, strict=True)):
        if model.max_model_len and inherits_setting(settings, index, "max_model_len"):
            checkpoint = structs.replace(checkpoint, max_model_len=min(model.max_model_len, checkpoint.max_model_len))
        if checkpoint.pooling and has_generator:
            defaults = Settings(model.model)
            to_reset = [name for name in GENERATOR_SETTINGS if inherits_setting(settings, index, name)]
            model = structs.replace(model, **{name: getattr(defaults, name) for name in to_reset})
            if "chat_template" in to_reset:
                checkpoint = structs.replace(checkpoint, chat_template=None)
        adapted.append((model, checkpoint))
    return adapted


def check_names(models: list[Settings]) -> None:
    """Refuses duplicate names. A request's `model` is not case-sensitive, so case is ignored here too."""
    counts = Counter[str]()
    for model in models:
        counts.update({name.lower() for name in (*model.model_names, *model.adapter_paths)})
    for name, count in counts.items():
        if count > 1:
            advice = "Give each its own served-model-name and lora-modules, under `models:` in a config file."
            raise StartError(f"{count} models would answer to the name {name!r}. {advice}")


def divide_memory(settings: AllSettings, sizes: list[int], encoders: Container[int] = ()) -> list[dict[str, float]]:
    """For each model, its values of `DIVIDED_SETTINGS`.

    A model that sets its own value keeps it. The others divide the rest of the common value in proportion to `sizes`.
    `sizes` has each model's bytes in memory. `encoders` has the indexes of the models without a KV cache.
    """
    models = each_model(settings)
    shares: list[dict[str, float]] = [{} for _ in models]
    for name, devices in DIVIDED_SETTINGS.items():
        sharing_models = [index for index, model in enumerate(models) if model.device in devices]
        if name == "cpu_kv_cache_share":
            sharing_models = [index for index in sharing_models if index not in encoders]
        with_own_share = [index for index in sharing_models if settings.models and name in settings.models[index]]
        others = [index for index in sharing_models if index not in with_own_share]
        remaining = getattr(settings.common, name) - sum(getattr(models[index], name) for index in with_own_share)
        if others and remaining <= 0:
            raise StartError(f"The models that set {flag_of(name)} leave none of it for {models[others[0]].model}.")
        for index in others:
            shares[index][name] = remaining * (sizes[index] / sum(sizes[other] for other in others))
    return shares
