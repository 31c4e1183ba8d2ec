"""The flags of `vllm serve` that have no setting of the same name. Each is translated, ignored or refused.

Names use underscores, and may be glob patterns. Values come from `chairlift serve` as text, or from `chairlift.launch`.
"""

import contextlib
import json
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from chairlift.engine.errors import StartError
from chairlift.engine.protocol import MAX_TOP_LOGPROBS
from chairlift.engine.settings import FIELDS, expand_home, flag_of

SHORT_NAMES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "asc": "api_server_count",
    **{f"O{level}": "optimization_level" for level in range(4)},
}
RENAMED = {
    "device_memory_utilization": "gpu_memory_utilization",
    "enable_prefix_caching": "prefix_cache",
    "enable_log_requests": "log_requests",
    "max_num_queued_reqs": "max_queued_requests",
    "max_num_queued_tokens": "max_queued_tokens",
    "scheduling_policy": "policy",
    "shutdown_timeout": "drain_seconds",
    "speculative_model": "speculative_config.model",
    "spec_model": "speculative_config.model",
    "spec_method": "speculative_config.method",
}
NEGATED = {"disable_log_requests": "log_requests", "disable_uvicorn_access_log": "log_requests"}
RENAMED_VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8", "bfloat16": "auto", "float16": "auto"},  # The default has 16 bits.
    "max_model_len": {"auto": None, "-1": None},
    "policy": {"priority": "fair"},
    "quantization": {"None": None},
    "tool_call_parser": {"qwen3_json": "hermes"},
}
HUB_VARIABLES = {"download_dir": "HF_HUB_CACHE", "hf_token": "HF_TOKEN"}  # `huggingface_hub` reads these variables.
VLLM_BLOCK_SIZE = 16
OLD_MEDIA_LIMIT = re.compile(r"(\w+)=(\d+)")  # Older versions of vLLM took --limit-mm-per-prompt image=4,video=0.

# These tune vLLM's own machinery, or turn on what is always on here. No answer depends on them. Switches take no value.
IGNORED_SWITCHES = [
    "aggregate_engine_logging",
    "async_scheduling",
    "cudagraph_metrics",
    "disable_async_output_proc",
    "disable_cascade_attn",
    "disable_chunked_mm_input",
    "disable_custom_all_reduce",
    "disable_fastapi_docs",
    "disable_frontend_multiprocessing",
    "disable_hybrid_kv_cache_manager",
    "disable_log_stats",
    "disable_mm_preprocessor_cache",
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_expert_parallel",
    "enable_flashinfer_autotune",
    "enable_prompt_tokens_details",
    "enable_reasoning",
    "enable_request_id_headers",
    "enable_server_load_tracking",
    "enforce_eager",
    "fully_sharded_loras",
    "log_error_stack",
    "skip_mm_profiling",
    "trust_remote_code",
    "use_tqdm_on_load",
    "use_v2_block_manager",
]
IGNORED_OPTIONS = [
    "*_backend",
    "allowed_headers",
    "allowed_methods",
    "api_server_count",
    "attention_config",
    "block_size",
    "chat_template_content_format",
    "code_revision",
    "compilation_config",
    "*cuda*graph_*size*",
    "disable_access_log_for_endpoints",
    "kernel_config",
    "log_level",
    "long_prefill_token_threshold",
    "mamba_*",
    "max_cpu_loras",
    "max_log_len",
    "max_num_partial_prefills",
    "max_parallel_loading_workers",
    "max_seq_len_to_capture",
    "media_io_kwargs",
    "mm_*",
    "model_impl",
    "num_scheduler_steps",
    "num_speculative_tokens",
    "ngram_prompt_lookup_*",
    "optimization_level",
    "performance_mode",
    "prefix_caching_hash_algo",
    "safetensors_*",
    "seed",
    "spec_tokens",
    "stream_interval",
    "structured_outputs_config",
    "swap_space",
    "uvicorn_log_level",
]
# These flags are ignored if they have one of the listed values, which ask for what we do anyway.
IGNORED_VALUES = {
    "*_parallel_size": ["1"],
    "config_format": ["auto", "hf", "mistral"],
    "convert": ["auto", "none"],
    "cpu_offload_gb": ["0", "0.0"],
    "load_format": ["auto", "*safetensors", "gguf", "mistral", "runai_streamer"],
    "lora_dtype": ["auto"],
    "max_logprobs": [str(count) for count in range(MAX_TOP_LOGPROBS + 1)],
    "nnodes": ["1"],
    "response_role": ["assistant"],
    "runner": ["auto", "generate", "pooling"],
    "ssl_cert_reqs": ["0"],
    "task": ["auto", "generate", "embed", "embedding", "score"],
    "tokenizer_mode": ["auto", "hf", "slow", "mistral"],
}
IGNORED_REASONS = {
    "trust_remote_code": "No code from a model's folder is ever run.",
    "enable_chunked_prefill": "Chunked prefill is always on.",
    "max_logprobs": f"A request may always ask for up to {MAX_TOP_LOGPROBS}.",
    "runner": "A model's own files decide whether it generates, embeds or reranks.",
    "task": "A model's own files decide whether it generates, embeds or reranks.",
    "seed": "Give a request its own seed.",
}
MULTI_VALUE_FLAGS = ("*_sizes", "*_modules")
SWITCH_PATTERNS = ("enable_*", "disable_*", "no_*")
ADVICE_BY_REFUSED_FLAG = {
    "*lora*": "Adapters are given with --lora-modules.",
    "ssl_*": "TLS takes only --ssl-certfile and --ssl-keyfile. For client certificates, put a proxy in front.",
    "max_logprobs": f"A request may ask for at most {MAX_TOP_LOGPROBS}.",
    "allowed_local_media_path": "The server reads no files for clients. Send each image as a data URL.",
    "uds": "Give --host and --port.",
    "data_parallel_*": "`chairlift cluster` runs several engines.",
    "*_parallel_size": "Split the model with --tensor-parallel-size.",
    "cpu_offload_*": "--quantize makes the weights smaller.",
    "kv_cache_memory*": "Size the KV cache with --kv-cache-tokens.",
    "hf_overrides": "Change the model's config.json.",
    "rope_*": "Change the model's config.json.",
    "tokenizer*": "The model's own tokenizer is always used.",
    "load_format": "Safetensors and GGUF weights are served.",
    "enable_log_outputs": "No text is ever logged.",
    "otlp_*": "`chairlift trace` explains a request from the log.",
}


@dataclass
class UnusedFlags:
    """Collects the flags that set none of our settings, as notes for the user or as environment variables."""

    notes: list[str] = field(default_factory=list)  # One note for each flag that is ignored.
    hub_variables: dict[str, str] = field(default_factory=dict)

    def keep_ours(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Translates Python keywords, and drops those that only vLLM has. A vLLM keyword set to None is ignored."""
        given = translated({name: value for name, value in keywords.items() if value is not None or name in FIELDS})
        for name in given.keys() & {"model", "models"}:
            if isinstance(given[name], list | tuple):
                given[name] = [self.keep_ours(each) if isinstance(each, dict) else each for each in given[name]]
        return {name: value for name, value in given.items() if name in FIELDS or not self.absorb(name, value)}

    def absorb(self, name: str, value: Any) -> bool:
        """Records a vLLM flag as a note or a variable, or raises if it is refused. Returns False if it is unknown."""
        if name in HUB_VARIABLES:
            if value and value is not True:  # A bare --hf-token means the stored token, which is the default.
                self.hub_variables[HUB_VARIABLES[name]] = expand_home(str(value))
        elif can_be_ignored(name, value):
            reason = look_up_by_pattern(name, IGNORED_REASONS, "It is not needed here.")
            self.notes.append(f"vLLM's {flag_of(name)} is ignored. {reason}")
        elif matches(name, [*ADVICE_BY_REFUSED_FLAG, *IGNORED_VALUES]):
            advice = look_up_by_pattern(name, ADVICE_BY_REFUSED_FLAG, "Leave it out.")
            raise StartError(f"vLLM's {flag_of(name)} cannot be honoured as given. {advice}")
        else:
            return False
        return True


def matches(name: str, patterns: Any) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def look_up_by_pattern(name: str, table: dict[str, Any], default: Any) -> Any:
    return next((value for pattern, value in table.items() if fnmatchcase(name, pattern)), default)


def is_switch(name: str) -> bool:
    return name in IGNORED_SWITCHES or (matches(name, SWITCH_PATTERNS) and not matches(name, IGNORED_OPTIONS))


def can_be_ignored(name: str, value: Any) -> bool:
    if is_switch(name):
        return name in IGNORED_SWITCHES or value is False
    return matches(name, IGNORED_OPTIONS) or matches(str(value), look_up_by_pattern(name, IGNORED_VALUES, ()))


def translated(given: dict[str, Any]) -> dict[str, Any]:
    """Replaces vLLM's names and values with ours, wherever we have the same setting."""
    our_settings: dict[str, Any] = {}
    for name, value in given.items():
        name, _, json_key = RENAMED.get(name, name).partition(".")  # As in --speculative-config.model.
        if json_key:
            our_settings[name] = as_object(name, our_settings.get(name, {})) | {json_key: value}
        elif name in NEGATED:
            our_settings[NEGATED[name]] = not value
        else:
            our_settings[name] = RENAMED_VALUES.get(name, {}).get(str(value), value)
    if "speculative_config" in our_settings:
        speculative_config = as_object("speculative_config", our_settings.pop("speculative_config"))
        our_settings |= speculation_settings(speculative_config, served_model=our_settings.get("model"))
    if counts := OLD_MEDIA_LIMIT.findall(str(our_settings.get("limit_mm_per_prompt"))):
        our_settings["limit_mm_per_prompt"] = {kind: int(count) for kind, count in counts}
    if "num_gpu_blocks_override" in our_settings:
        with contextlib.suppress(ValueError, TypeError):
            block_size = int(our_settings.get("block_size", VLLM_BLOCK_SIZE))
            our_settings["kv_cache_tokens"] = block_size * int(our_settings["num_gpu_blocks_override"])
            del our_settings["num_gpu_blocks_override"]
    if "tokenizer" in our_settings and our_settings["tokenizer"] == our_settings.get("model"):
        del our_settings["tokenizer"]
    return our_settings


def speculation_settings(config: dict[str, Any], served_model: object) -> dict[str, Any]:
    """Our settings for --speculative-config. Its number of draft tokens is ignored, as the scheduler picks that."""
    method = str(config.get("method") or "draft_model")
    model = config.get("model")
    if method.startswith(("ngram", "suffix")) or model in ("ngram", "[ngram]"):
        return {"speculate": True}
    is_mtp = method.endswith("mtp")  # vLLM also has a name for each family's method, such as qwen3_next_mtp.
    if is_mtp and model in (None, served_model):  # A model's own head is used by default.
        return {"speculate": True}
    if model and (is_mtp or method in ("draft_model", "eagle3")):
        return {"speculate": True, "draft_model": model}
    advice = "Use the method ngram or mtp, or give a small model, an assistant or an EAGLE-3 head as `model`."
    raise StartError(f"vLLM's --speculative-config cannot be honoured with the method {method}. {advice}")


def as_object(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, dict):
        raise StartError(f"""{flag_of(name)} takes a JSON object, as in '{{"key": "value"}}'.""")
    return value
