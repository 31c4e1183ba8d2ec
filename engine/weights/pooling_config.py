"""Reads how an embedder or a reranker makes its answer, from the files that sentence-transformers saves.

"The library" below is sentence-transformers. Every key that it reads is honoured, listed as harmless, or refused.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.families import POOLING_FAMILIES
from chairlift.engine.model.families.fields import Fields, explain_config_errors, require
from chairlift.engine.settings import Settings, flag_of
from chairlift.engine.weights.text_files import explain_invalid, read_json, read_text

PoolingMode = Literal["cls", "mean", "lasttoken"]
OLDER_MODE_NAMES = {"cls_token": "cls", "mean_tokens": "mean"}
DEFAULT_LABELS = 2  # transformers leaves the labels out of config.json if a classifier has this many.
SIGMOID = "torch.nn.Sigmoid"
# The Transformer module's file is sentence_NAME_config.json. The library reads the first of these that is not empty.
TRANSFORMER_FILE_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# The Transformer module's file can pass groups of arguments to transformers. This maps older group names to today's.
ARGUMENT_GROUPS = {"model_args": "model_kwargs", "tokenizer_args": "processor_kwargs", "config_args": "config_kwargs"}
# The harmless keys and arguments choose only how the library computes or pads a batch.
HARMLESS_KEYS = {"backend", "unpad_inputs"}
HARMLESS_ARGUMENTS = {
    "attn_implementation", "device_map", "dtype", "padding_side", "torch_dtype", "trust_remote_code", "use_cache",
    "use_fast",
}  # fmt: skip
# For each of the library's tasks: the output that it takes from transformers, and its own name for that output.
TASK_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
T = TypeVar("T")


class Pooling(Struct, frozen=True, kw_only=True):
    """How an embedder or a reranker turns a text into tokens, and its hidden states into an answer."""

    task: Literal["embed", "rerank"]
    mode: PoolingMode
    max_length: int  # The most tokens that the model is meant for. The architecture may allow more.
    prompt: str = ""  # The text that is put before each input, or before a reranker's query.
    prompts: dict[str, str] = {}  # A request's `input_type` picks a named prompt in place of `prompt`.
    lower_case: bool = False
    truncation_side: Literal["left", "right"] = "right"
    normalise: bool = False
    truncate_dim: int | None = None  # How many values of an embedding are kept, after it is normalised.
    sigmoid: bool = False  # Whether a reranker's score goes through a sigmoid.
    uses_chat_template: bool = False  # Whether a reranker's query and document are formatted by its chat template.
    # A language model that reranks has a "yes" token, and perhaps a "no" token. It scores logit(yes) - logit(no).
    answer_tokens: tuple[int, ...] = ()


class ModuleEntry(Struct):
    """An entry of modules.json."""

    type: str
    path: str

    @property
    def name(self) -> str:
        """The library's own classes move between its versions, so their module path is dropped."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class Modality(Struct):
    """How the library calls the model for one kind of input, such as text."""

    method: str
    method_output_name: str | None
    format: str = "flat"


class TransformerFile(Struct):
    """The contents of sentence_NAME_config.json."""

    max_seq_length: Annotated[int, Meta(ge=2)] | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, Modality] = {}
    module_output_name: str | None = None
    processor_kwargs: dict[str, Any] | None = None


class TokenizerConfig(Struct):
    model_max_length: Annotated[float, Meta(ge=2)] | None = None  # transformers writes 1e30 to mean no limit.
    truncation_side: Literal["left", "right"] = "right"


class ModelFile(Struct):
    """The contents of config_sentence_transformers.json."""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Annotated[int, Meta(ge=1)] | None = None


class LogitScoreFile(Struct):
    true_token_id: int
    false_token_id: int | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


class NormalizeFile(Struct):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


def read_pooling(folder: Path, config_json: Fields, config: ModelConfig) -> Pooling | None:
    """None for a model that generates."""
    is_classifier = "ForSequenceClassification" in str(config_json.get("architectures"))
    modules = read_modules(folder)
    if not (modules or is_classifier or config.encoder):
        return None
    require("embedder or reranker family", config.family, POOLING_FAMILIES)
    if (folder / "adapter_config.json").exists():
        raise StartError(f"{folder} has an adapter_config.json. Merge an embedder's or a reranker's adapter into it.")
    if modules:
        require("Transformer module's folder", modules[0].path, ("", "."))
        transformer = read_transformer_file(folder)
        model_file = read_file(folder / "config_sentence_transformers.json", ModelFile)
    else:  # Without modules.json, the library reads none of its own files.
        transformer = TransformerFile(transformer_task="sequence-classification")
        model_file = ModelFile(model_type="CrossEncoder")
        if config.encoder and has_chat_template(folder):  # The library would apply it to each pair.
            raise StartError(f"{folder} has a chat template, which is not supported for an encoder.")
    text_fields = read_text_fields(folder, transformer, model_file, config)
    uses_chat_template = not config.encoder and (not modules or "message" in transformer.modality_config)

    match [module.name for module in modules]:
        case ["Transformer", "Pooling", *normalize] if normalize in ([], ["Normalize"]) and not is_classifier:
            require("model_type", model_file.model_type, ("SentenceTransformer",))
            check_transformer(transformer, "feature-extraction", uses_chat_template=False)
            if normalize:
                read_file(folder / modules[2].path / "config.json", NormalizeFile)  # Refuses unsupported values.
            mode = read_mode(read_json(folder / modules[1].path / "config.json"), config)
            truncate_dim = model_file.truncate_dim
            return Pooling(task="embed", mode=mode, normalise=bool(normalize), truncate_dim=truncate_dim, **text_fields)
        case ["Transformer", "LogitScore"] if not config.encoder:
            check_transformer(transformer, "text-generation", uses_chat_template)
            answer_tokens = read_answer_tokens(folder / modules[1].path / "config.json", config)
        case [] | ["Transformer"] if is_classifier:
            check_transformer(transformer, "sequence-classification", uses_chat_template)
            require("number of labels", count_labels(config_json), (1,))
            answer_tokens = ()
        case []:
            raise StartError(f"{folder} has no modules.json, which tells how an encoder's embeddings are pooled.")
        case names:
            supported = "After the Transformer may come Pooling and then Normalize, or LogitScore."
            raise StartError(f"This model's modules, {', '.join(names)}, are not supported. {supported}")
    require("reranker model_type", model_file.model_type, ("CrossEncoder",))
    return Pooling(
        task="rerank",
        mode="cls" if config.encoder else "lasttoken",
        sigmoid=has_sigmoid(config_json, model_file),
        uses_chat_template=uses_chat_template,
        answer_tokens=answer_tokens,
        **text_fields,
    )


def read_modules(folder: Path) -> list[ModuleEntry]:
    path = folder / "modules.json"
    with explain_invalid(path):
        return msgspec.json.decode(read_text(path), type=list[ModuleEntry]) if path.exists() else []


def has_chat_template(folder: Path) -> bool:
    in_config = read_json(folder / "tokenizer_config.json").get("chat_template")
    return bool(in_config) or (folder / "chat_template.jinja").exists()


def read_file(path: Path, schema: type[T]) -> T:
    return convert_file(path, read_json(path), schema)


def convert_file(path: Path, fields: Fields, schema: type[T]) -> T:
    try:
        return msgspec.convert(fields, schema)
    except msgspec.ValidationError as error:
        raise StartError(f"{path} has a value that is not valid, or not supported: {error}") from None


def read_transformer_file(folder: Path) -> TransformerFile:
    """The library passes each of the file's keys to its module, so a key that we do not know is refused."""
    paths = [folder / f"sentence_{name}_config.json" for name in TRANSFORMER_FILE_NAMES]
    path = next(filter(read_json, paths), paths[0])
    fields = {ARGUMENT_GROUPS.get(key, key): value for key, value in read_json(path).items()}
    for key, value in fields.items():
        if key in ARGUMENT_GROUPS.values():
            honoured = TokenizerConfig.__struct_fields__ if key == "processor_kwargs" else ()
            for argument in convert_file(path, value or {}, dict[str, Any]):
                require(f"argument in {key}", argument, {*HARMLESS_ARGUMENTS, *honoured})
        elif value:
            require(f"key in {path.name}", key, {*HARMLESS_KEYS, *TransformerFile.__struct_fields__})
    return convert_file(path, fields, TransformerFile)


def check_transformer(file: TransformerFile, task: str, uses_chat_template: bool) -> None:
    """Refuses a Transformer module that takes another input, or gives another output, than is usual for the task."""
    output, output_name = TASK_OUTPUTS[task]
    require("transformer_task", file.transformer_task, (task,))
    require("module_output_name", file.module_output_name, (None, output_name))
    for name, modality in file.modality_config.items():
        require("kind of input", name, ("text", "message") if uses_chat_template else ("text",))
        require("method", modality.method, ("forward",))
        require("method_output_name", modality.method_output_name, (output,))
        require("message format", modality.format, ("flat", "auto"))


def read_text_fields(folder: Path, transformer: TransformerFile, model_file: ModelFile, config: ModelConfig) -> Fields:
    """The fields of `Pooling` that say how a text becomes tokens."""
    path = folder / "tokenizer_config.json"
    max_length: Fields = {"model_max_length": transformer.max_seq_length} if transformer.max_seq_length else {}
    tokenizer = convert_file(path, read_json(path) | max_length | (transformer.processor_kwargs or {}), TokenizerConfig)
    # The library gives every embedder these two prompts, which are empty unless the model has its own.
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in model_file.prompts.items()}
    require("default_prompt_name", model_file.default_prompt_name, (None, *prompts))
    return {
        "max_length": int(min(tokenizer.model_max_length or config.context, config.context)),
        "prompt": prompts.get(model_file.default_prompt_name or "", ""),
        "prompts": prompts,
        "lower_case": transformer.do_lower_case,
        "truncation_side": tokenizer.truncation_side,
    }


def read_mode(fields: Fields, config: ModelConfig) -> PoolingMode:
    """Older files have a flag for each mode. If a file names no mode, mean pooling is used."""
    if not fields:
        raise StartError("This model's Pooling module has no config.json.")
    flags = [name.removeprefix("pooling_mode_") for name in fields if name.startswith("pooling_mode_") and fields[name]]
    modes = fields.get("pooling_mode") or [OLDER_MODE_NAMES.get(flag, flag) for flag in flags] or "mean"
    mode: Any = " and ".join(map(str, modes)) if isinstance(modes, list) else modes
    require("pooling mode", mode, ("cls", "mean") if config.encoder else ("lasttoken",))
    require("include_prompt", fields.get("include_prompt", True), (True,))
    return cast(PoolingMode, mode)


def count_labels(config_json: Fields) -> Any:
    with explain_config_errors():
        return config_json.get("num_labels") or len(config_json.get("id2label") or ()) or DEFAULT_LABELS


def read_answer_tokens(path: Path, config: ModelConfig) -> tuple[int, ...]:
    file = read_file(path, LogitScoreFile)
    tokens = tuple(token for token in (file.true_token_id, file.false_token_id) if token is not None)
    for token in tokens:
        require("LogitScore token", token, range(config.vocab_size))
    return tokens


def has_sigmoid(config_json: Fields, model_file: ModelFile) -> bool:
    """Whether a reranker's score goes through a sigmoid. Library versions save that under different keys."""
    with explain_config_errors():
        class_path = (
            model_file.activation_fn
            or config_json.get("sentence_transformers", {}).get("activation_fn")
            or config_json.get("sbert_ce_default_activation_function")
            or SIGMOID
        )
        name: str = class_path.rpartition(".")[2] if class_path.startswith("torch.") else class_path
    require("activation_fn", name, ("Sigmoid", "Identity"))
    return name == "Sigmoid"


def check_pooling_settings(settings: Settings) -> None:
    for name in ("tensor_parallel_size", "draft_model", "mmproj", "lora_modules", "enable_lora"):
        if getattr(settings, name) != getattr(Settings(settings.model), name):
            raise StartError(f"{flag_of(name)} is not supported for an embedder or a reranker.")
    if settings.device == "none":
        raise StartError("--device none is not supported for an embedder or a reranker.")
