"""From the body of an OpenAI request to prompts and options. The engine checks the options' values."""

import json
from dataclasses import dataclass
from typing import Any

from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import MAX_TOP_LOGPROBS, Options

MAX_PROMPTS = 2048
COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions.
PASSED_ON = {*Options.__struct_fields__, "resume"} - {"prompt_logprobs"}
IGNORED = {  # Hints, and bookkeeping. None can change the answer here.
    "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity", "prompt_cache_key",
    "prompt_cache_retention", "prompt_cache_options",  # OpenAI's
    "request_id", "session_id", "stream_interval", "media_io_kwargs", "mm_processor_kwargs",  # vLLM's
    "cache_prompt", "id_slot", "timings_per_token", "return_progress", "reasoning_format",  # llama.cpp's
    "keep_alive", "ttl", "usage", "provider", "route", "transforms", "litellm_metadata",  # Ollama's, and routers'
}  # fmt: skip
NEUTRAL = {  # Accepted only with the value that changes nothing.
    "best_of": 1, "suffix": "", "modalities": ["text"], "echo": False, "functions": [], "function_call": "none",
    "use_beam_search": False, "length_penalty": 1, "early_stopping": False, "spaces_between_special_tokens": True,
    "include_reasoning": True, "bad_words": [], "logprob_token_ids": [], "return_tokens_as_token_ids": False,
    "return_token_offsets": False, "return_prompt_text": False, "vllm_xargs": {}, "typical_p": 1, "mirostat": 0,
}  # fmt: skip
RENAMED = {"max_completion_tokens": "max_tokens", "repeat_penalty": "repetition_penalty"}
GUIDED = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}  # vLLM's older names.


@dataclass(frozen=True)
class Call:
    chat: bool
    model: str | None
    prompts: list[Any]
    options: dict[str, Any]
    stream: bool
    include_usage: bool
    echo: bool
    echo_only: bool  # max_tokens was 0.
    return_token_ids: bool


def read_body(data: bytes) -> dict[str, Any]:
    """Python's own parser lets NaN and lone surrogates through, so that their field can be named."""
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    return body


def as_whole(value: Any) -> Any:
    """Some languages write every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def read_call(body: dict[str, Any], chat: bool) -> Call:
    fields = {name: as_whole(value) for name, value in body.items() if value is not None and name not in IGNORED}

    def take(name: str, kind: type, default: Any = None) -> Any:
        value = fields.pop(name, default)
        if value is not default and type(value) is not kind:
            raise RequestError.invalid(name, f"it must be of type {kind.__name__}")
        return value

    model, stream, ids = take("model", str), take("stream", bool, False), take("return_token_ids", bool, False)
    include_usage = take("stream_options", dict, {}).get("include_usage") is True
    prompts = [read_messages(take("messages", list))] if chat else read_prompts(fields.pop("prompt", None))
    echo = False
    options: dict[str, Any] = {}
    fields.update({RENAMED[name]: fields.pop(name) for name in RENAMED if name in fields})
    if documents := take("documents", list):
        options["chat_template_kwargs"] = {"documents": documents} | take("chat_template_kwargs", dict, {})
    if not chat:
        echo, listed = take("echo", bool, False), fields.pop("logprobs", False)
        if listed is not False:
            if not isinstance(listed, int) or not 0 <= listed <= MAX_TOP_LOGPROBS:
                raise RequestError.invalid("logprobs", f"it must be a whole number from 0 to {MAX_TOP_LOGPROBS}")
            options |= {"logprobs": True, "top_logprobs": int(listed), "prompt_logprobs": echo}
        fields.setdefault("max_tokens", COMPLETION_MAX_TOKENS)
    if echo_only := echo and fields["max_tokens"] == 0:
        fields["max_tokens"] = 1
    if guided := {GUIDED[name]: fields.pop(name) for name in GUIDED if name in fields}:
        options["structured_outputs"] = guided | take("structured_outputs", dict, {})
    for name, value in fields.items():
        if name in PASSED_ON:
            options[name] = value
        elif NEUTRAL.get(name) != value:
            raise RequestError.invalid(name[:64], "this field is not supported")
    return Call(chat, model, prompts, options, stream, include_usage, echo, echo_only, ids)


def read_messages(messages: list[Any] | None) -> list[Any]:
    if not messages or not all(isinstance(message, dict) for message in messages):
        raise RequestError.invalid("messages", "it must be a list of one or more messages")
    return messages


def read_prompts(prompt: Any) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: list[Any] = prompt if several else [prompt]
    if not all(isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) <= {int}) for each in prompts):
        raise RequestError.invalid("prompt", "it must be text, token ids, or a list of either")
    if len(prompts) > MAX_PROMPTS:
        raise RequestError.invalid("prompt", f"it is a list of more than {MAX_PROMPTS} prompts", "too_large")
    return prompts
