"""The server's settings. Each setting is declared once, here, with its type, its help and its default.

`max_num_seqs` is a keyword of `launch`, the flag `--max-num-seqs`, the key `max-num-seqs` in a config file, and the
variable CHAIRLIFT_MAX_NUM_SEQS. `--help` adds the default, so a help text states only a computed default.
"""

import contextlib
import json
import os
import re
from typing import Annotated, Any, Literal, TypeVar, get_origin

import msgspec
from msgspec import Meta, Struct, structs

from chairlift.engine.errors import StartError
from chairlift.engine.protocol import Options, Priority

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_ENDPOINT = "tcp://127.0.0.1:5555"
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
DEFAULT_MAX_IMAGES = 1000

T = TypeVar("T")
Count = Annotated[int, Meta(ge=1, le=1 << 40)]
Text = Annotated[str, Meta(min_length=1)]
Origin = Annotated[str, Meta(pattern=r"^(\*|[\w-]+://[^/]+)$")]
DeviceName = Literal["auto", "cpu", "cuda", "interpreter", "none"]
DtypeName = Literal["auto", "bfloat16", "float16", "float32"]
ToolCallParser = Literal[
    "hermes", "qwen3_xml", "qwen3_coder", "gemma4", "mistral", "functionary", "llama3_json", "openai"
]
ReasoningParser = Literal["qwen3", "deepseek_r1", "gemma4", "mistral", "openai_gptoss", "none"]
SamplingDefault = Literal["max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"]
OutputSharing = Literal["all", "keyed", "none"]
PolicyName = Literal["fair", "fcfs", "static"]

# No shell expands the `~` of a path in a config file, in a variable or after `--flag=`, so we do.
PATH_SETTINGS = ("model", "draft_model", "mmproj", "chat_template", "ssl_certfile", "ssl_keyfile", "keys", "log")


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of one engine, which serves one model."""

    model: Annotated[Text, "A Hugging Face name, a folder or a GGUF file."]
    revision: Annotated[str | None, "A branch, tag or commit of the model."] = None
    served_model_name: Annotated[
        tuple[Text, ...], "The names that clients may ask for. Answers carry the first. Default: the model as given."
    ] = ()
    chat_template: Annotated[str | None, "A Jinja file to use instead of the model's template."] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any], """Template variables, as in '{"enable_thinking": false}'. A request can override them."""
    ] = {}
    generation_config: Annotated[
        Literal["auto", "vllm"],
        "auto takes sampling defaults from the model's generation_config.json. vllm does not.",
    ] = "auto"
    override_generation_config: Annotated[
        dict[SamplingDefault, int | float], """Overrides the model's sampling defaults, as in '{"temperature": 0.5}'."""
    ] = {}
    tool_call_parser: Annotated[
        ToolCallParser | None, "The syntax of tool calls. Default: the one that the chat template writes, else hermes."
    ] = None
    reasoning_parser: Annotated[
        ReasoningParser | None, "The markers around thinking. Default: the ones that the chat template has."
    ] = None
    limit_mm_per_prompt: Annotated[
        dict[str, int | dict[str, int]],
        f"""The most images in a request, as in '{{"image": 8}}'. Default: {DEFAULT_MAX_IMAGES}.""",
    ] = {}
    mm_processor_kwargs: Annotated[
        dict[str, Any], """Overrides how the model resizes images, as in '{"max_pixels": 1000000}'."""
    ] = {}
    allowed_media_domains: Annotated[
        tuple[Text, ...], "Fetch the images that requests name by URL from these hosts. Default: no URL is fetched."
    ] = ()

    device: Annotated[
        DeviceName, "auto is cuda if there is a GPU, else cpu. interpreter and none are for tests and benchmarks."
    ] = "auto"
    dtype: Annotated[
        DtypeName,
        "The weights' format. On a CPU, float32 makes every product float32. auto is the checkpoint's, "
        "but bfloat16 in place of float32 on a GPU.",
    ] = "auto"
    quantize: Annotated[Literal["int8", "int4"] | None, "Keep the weights in 8 or 4 bits. Default: off."] = None
    quantization: Annotated[
        Text | None,
        "vLLM's flag. It only checks that the checkpoint is quantized, since the checkpoint names its format.",
    ] = None
    mmproj: Annotated[
        Text | None, "The file with a GGUF model's vision tower. Default: the mmproj file that comes with the model."
    ] = None
    language_model_only: Annotated[bool, "Leave out the model's vision tower, and refuse images."] = False
    kv_cache_dtype: Annotated[
        Literal["auto", "int8", "fp8"],
        "Halve the KV cache, at some cost in accuracy. A GPU takes fp8. A CPU stores int8 for either value.",
    ] = "auto"
    tensor_parallel_size: Annotated[
        int, Meta(ge=1, le=64), "Split the model over this many GPUs, or CPU processes."
    ] = 1
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None, "Threads for the CPU kernels. Default: the usable physical cores."
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), "The share of the GPU's memory, whatever else runs there. Models divide it."
    ] = 0.9
    cpu_kv_cache_share: Annotated[
        float, Meta(gt=0, le=1), "The share of the free memory that the KV cache may take on a CPU. Models divide it."
    ] = 0.5
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None, "The most tokens in a prompt and its answer. Default: the model's limit."
    ] = None
    truncate_prompt_tokens: Annotated[
        Annotated[int, Meta(ge=-1)] | None,
        "Truncate the input of an embedder or a reranker to this many tokens, or with -1 to what fits. "
        "Default: input that is too long is refused.",
    ] = None
    max_num_seqs: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None, "The most requests in a step. Default: 64 on a CPU, 256 on a GPU."
    ] = None
    max_num_batched_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=65_536)] | None,
        "The most tokens in a step, for chunked prefill. Default: 512 on a CPU, 4096 on a GPU.",
    ] = None
    kv_cache_tokens: Annotated[Count | None, "The size of the KV cache. Default: from the free memory."] = None
    prefix_cache: Annotated[bool, "Prefix caching: reuse the KV cache for prompts that start alike."] = True
    prefix_cache_gb: Annotated[
        float, Meta(ge=0, le=1e6), "The most that the prefix cache on disk may take. 0 keeps prefixes only in memory."
    ] = 20.0
    prefix_cache_dir: Annotated[
        Text | None, "The folder of the prefix cache on disk. Default: ~/.cache/chairlift/prefixes."
    ] = None
    prefix_cache_secret_file: Annotated[
        Text | None,
        "The file with the secret that encrypts the cache on disk. It is made if it is missing. "
        "Default: ~/.local/state/chairlift/prefix-cache-secret.",
    ] = None
    policy: Annotated[PolicyName, "Which waiting request goes next."] = "fair"
    key_priorities: Annotated[
        dict[str, Priority], "The priorities of keys' requests, from -100 to 100, lowest first. Default: 0."
    ] = {}
    target_gap_ms: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        "The target for a step while streams run. Default: 100, or 2.5 decode-only steps if longer.",
    ] = None
    speculate: Annotated[
        bool,
        "Speculative decoding, from repeated text and the model's draft head. On a CPU it never changes an answer.",
    ] = True
    draft_model: Annotated[
        str | None, "A draft head, or a small model with the same tokenizer, which drafts for speculative decoding."
    ] = None
    share_outputs: Annotated[
        OutputSharing,
        "Which requests draft from earlier outputs of the same API key and cache_salt. keyed: only those that have a "
        "key or a salt, which --allow-keyless implies.",
    ] = "all"
    lora_modules: Annotated[
        tuple[Text, ...], "LoRA adapters, each as NAME=PATH. The path is a PEFT folder or a Hugging Face name."
    ] = ()
    enable_lora: Annotated[bool, "Keep room for adapters even if none is given, so that a reload can add some."] = False
    max_loras: Annotated[int, Meta(ge=1, le=256), "The most adapters in a step. Any number can be served."] = 8
    max_lora_rank: Annotated[
        Annotated[int, Meta(ge=1, le=512)] | None,
        "The highest rank of an adapter. Default: the given adapters' highest, and at least 16.",
    ] = None
    hang_seconds: Annotated[
        float,
        Meta(ge=1, le=1e6),
        "Replace an actor that gives no sign of life for this long.",
    ] = 10.0

    @classmethod
    def checked(cls, **values: Any) -> "Settings":
        settings = convert(with_short_forms_expanded(values), cls)
        convert(settings.override_generation_config, Options)  # This only checks the values' ranges.
        if settings.max_images < 0:
            raise StartError("--limit-mm-per-prompt: the number of images cannot be negative.")
        if any(re.search(r"[/*@]", host) for host in settings.allowed_media_domains):
            raise StartError("--allowed-media-domains takes exact hosts, as in images.example.com or localhost:9000.")
        if settings.device == "none" and settings.tensor_parallel_size > 1:
            raise StartError("With --device none there is no model to split.")
        if len(settings.adapter_paths.keys() - settings.model_names) < len(settings.lora_modules):
            raise StartError("--lora-modules: each adapter needs a name that no other adapter or model has.")
        return settings

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def max_images(self) -> int:
        """The most images in a request. vLLM also writes this limit as {"image": {"count": 8}}."""
        limit = self.limit_mm_per_prompt.get("image", DEFAULT_MAX_IMAGES)
        return limit.get("count", DEFAULT_MAX_IMAGES) if isinstance(limit, dict) else limit

    @property
    def adapter_paths(self) -> dict[str, str]:
        """Each LoRA adapter's path, by the adapter's name."""
        pairs = (module.split("=", 1) for module in self.lora_modules)
        return {name: expand_home(path) for name, path in pairs}

    @property
    def executors(self) -> list[str]:  # The names of the processes that run the model, one for each rank.
        return ["executor", *(f"executor-{rank}" for rank in range(1, self.tensor_parallel_size))]

    def batch_limits(self, on_cpu: bool) -> tuple[int, int]:
        """The most sequences and the most tokens in a step. A CPU is saturated by a far smaller batch than a GPU."""
        default_seqs = 64 if on_cpu else 256
        default_tokens = 512 if on_cpu else 4096
        seqs = self.max_num_seqs or default_seqs
        tokens = self.max_num_batched_tokens or max(default_tokens, 2 * seqs)
        return min(seqs, tokens), tokens


class ServerSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings that all models share. They belong to the server, which outlives its engines."""

    host: Annotated[Text, "The address of the HTTP API. Beyond loopback it needs a key."] = DEFAULT_HOST
    port: Annotated[
        Annotated[int, Meta(ge=0, le=65_535)] | None,
        f"The port of the HTTP API. 0 takes a free one. Default: {DEFAULT_PORT}, but no HTTP if only --bind is given.",
    ] = None
    root_path: Annotated[
        Annotated[str, Meta(pattern="^/(?!v[12]/?$)")] | None,
        "Also serve the HTTP API under this prefix, as in /llm, for a proxy.",
    ] = None
    ssl_certfile: Annotated[Text | None, "Serve HTTPS with the certificate chain in this PEM file."] = None
    ssl_keyfile: Annotated[Text | None, "The certificate's private key, if --ssl-certfile does not hold it."] = None
    bind: Annotated[
        str | None, f"The ZeroMQ address. Default: auto, which is {DEFAULT_ENDPOINT}, or a free port if that is taken."
    ] = None
    keys: Annotated[Text | None, "Require a key from this file, made by `chairlift keys`."] = None
    api_key: Annotated[
        tuple[Text, ...], "Require one of these keys. Other users can see a flag, so prefer CHAIRLIFT_API_KEY."
    ] = ()
    allow_keyless: Annotated[
        bool, "Serve without a key beyond loopback, or behind a proxy that passes its own Host."
    ] = False
    allowed_origins: Annotated[
        tuple[Origin, ...], "Let web pages from these origins call, as in https://chat.example.com, or * for all."
    ] = ()
    log: Annotated[
        str | None,
        "Append the JSON log to this file. Default: a new one in ~/.local/state/chairlift.",
    ] = None
    log_requests: Annotated[bool, "Print a line for each request."] = True
    max_queued_requests: Annotated[Count, "The limit on live requests. One tenant may have half."] = 16_384
    max_queued_tokens: Annotated[Count, "The limit on live requests' prompt tokens. A tenant may have half."] = (
        8_000_000
    )
    drain_seconds: Annotated[float, Meta(ge=0, le=1e6), "How long live requests may go on after SIGTERM."] = 30.0

    def __post_init__(self) -> None:
        if self.host.count(":") == 1:
            raise StartError("--host takes only a name or an IP address. Give the port with --port.")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartError("--ssl-keyfile needs --ssl-certfile.")

    @property
    def may_listen_beyond_loopback(self) -> bool:
        return bool(self.keys or self.api_key or self.allow_keyless)

    def with_limits_of(self, other: "ServerSettings") -> "ServerSettings":
        """A copy with `other`'s limits. Reloading the config can change only these server settings."""
        return structs.replace(
            self,
            max_queued_requests=other.max_queued_requests,
            max_queued_tokens=other.max_queued_tokens,
            drain_seconds=other.drain_seconds,
        )


class AllSettings(Struct, frozen=True):
    """Everything that `serve` or `launch` was given."""

    server: ServerSettings
    common: Settings  # These apply to every model, except where its entry in `models` sets another value.
    models: Annotated[
        tuple[dict[str, Any], ...],
        "Several models, as in `serve A B`. In a config file, each can be a `model` with settings of its own.",
    ] = ()

    @classmethod
    def checked(cls, **given: Any) -> "AllSettings":
        """Sorts flat keywords into the server's settings and the engines'. Raises StartError for a bad one."""
        values = with_short_forms_expanded(given)
        server = {name: values.pop(name) for name in ServerSettings.__struct_fields__ if name in values}
        models = [each if isinstance(each, dict) else {"model": each} for each in values.pop("models", ())]
        if not all(entry.get("model") for entry in models):
            raise StartError("Each entry of `models` needs a `model`.")
        if models:
            values["model"] = models[0]["model"]
        settings = convert({"server": server, "common": Settings.checked(**values), "models": models}, cls)
        if settings.server.allow_keyless and settings.common.share_outputs == "all":
            # Callers without a key may be strangers to each other here, and drafts could reveal their outputs.
            return structs.replace(settings, common=structs.replace(settings.common, share_outputs="keyed"))
        return settings


# Every setting, by its name. A setting's type is `Annotated`, and the last annotation is its help text.
FIELDS = {
    field.name: field
    for struct in (Settings, AllSettings, ServerSettings)
    for field in structs.fields(struct)
    if get_origin(field.type) is Annotated
}
LIST_SETTINGS = [name for name, field in FIELDS.items() if field.default == ()]


def with_short_forms_expanded(values: dict[str, Any]) -> dict[str, Any]:
    """`http` is short for `host` and `port`, a single value for a list of one, and `~` for the home folder."""
    fields = {name: value for name, value in values.items() if name != "http"}
    if address := values.get("http"):
        host, _, port = str(address).removeprefix("http://").rstrip("/").rpartition(":")
        if not port.isdecimal():
            raise StartError(f"Cannot listen on {address}: --http looks like 127.0.0.1:8000.")
        fields = {"host": host or DEFAULT_HOST, "port": int(port)} | fields
    if modules := fields.get("lora_modules"):
        fields["lora_modules"] = lora_modules_in(modules)
    if isinstance(fields.get("model"), list | tuple):
        fields["models"] = fields.pop("model")
    for name, value in fields.items():
        if name in LIST_SETTINGS and not isinstance(value, list | tuple):
            fields[name] = () if value is None else (value,)
        elif name in PATH_SETTINGS and isinstance(value, str | os.PathLike):
            fields[name] = expand_home(os.fspath(value))
    return fields


def expand_home(path: str) -> str:
    """Unlike `Path.expanduser`, this does not normalise the path, since a model's path is also its name."""
    return os.path.expanduser(path)  # noqa: PTH111


def lora_modules_in(given: Any) -> list[str]:
    """The adapters as NAME=PATH. They may also be given as a mapping, or as vLLM's objects with `name` and `path`."""
    if isinstance(given, str) and given.startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            return lora_modules_in(json.loads(given))
    match given:
        case {"name": name, "path": path}:
            return lora_modules_in(f"{name}={path}")
        case dict():
            return lora_modules_in([f"{name}={path}" for name, path in given.items()])
        case list() | tuple():
            return [module for each in given for module in lora_modules_in(each)]
        case str() if "," in given:
            return lora_modules_in(given.split(","))
        case str() if re.fullmatch(r"[^=]+=.+", given):
            return [given.strip()]
    raise StartError("""--lora-modules takes NAME=PATH, or '{"name": "NAME", "path": "PATH"}'.""")


def convert(values: object, struct: type[T]) -> T:
    try:
        return msgspec.convert(msgspec.to_builtins(values, enc_hook=str), struct)
    except msgspec.ValidationError as error:
        raise StartError(f"Bad setting: {error}") from None


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")
