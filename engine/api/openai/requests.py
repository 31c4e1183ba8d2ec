"""What the requests of OpenAI's two routes have in common. The engine checks the options' values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from chairlift.engine.api.bodies import unsupported_field
from chairlift.engine.api.dialect import OPTION_NAMES
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.errors import RequestError

KEY_HEADER = "Authorization: Bearer KEY"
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


@dataclass(frozen=True, kw_only=True)
class ReplyForm:
    """The fields that say how to answer."""

    stream: bool
    return_token_ids: bool
    include_usage: bool


class Fields:
    """A body's fields. A route takes out its own, and the rest must be the engine's options."""

    def __init__(self, body: Json) -> None:
        given = {name: value for name, value in body.items() if value is not None and name not in IGNORED}
        self.remaining = {name: as_whole(value) for name, value in given.items()}
        for alias, name in RENAMED.items():
            if alias in self.remaining:
                self.remaining[name] = self.remaining.pop(alias)

    def take(self, name: str, kind: type, default: Any = None) -> Any:
        value = self.remaining.pop(name, default)
        if value is not default and type(value) is not kind:
            raise RequestError.invalid(name, f"it must be of type {kind.__name__}")
        return value

    def take_reply_form(self) -> ReplyForm:
        return ReplyForm(
            stream=self.take("stream", bool, False),
            return_token_ids=self.take("return_token_ids", bool, False),
            include_usage=self.take("stream_options", dict, {}).get("include_usage") is True,
        )

    def take_options(self) -> dict[str, Any]:
        """Call it last: any field that remains and is not an option is refused."""
        options = {}
        if documents := self.take("documents", list):
            options["chat_template_kwargs"] = {"documents": documents} | self.take("chat_template_kwargs", dict, {})
        guided = {kind: self.remaining.pop(name) for name, kind in GUIDED.items() if name in self.remaining}
        if guided:
            options["structured_outputs"] = guided | self.take("structured_outputs", dict, {})
        for name, value in self.remaining.items():
            if name in OPTION_NAMES and name != "prompt_logprobs":  # Here those are asked for with `echo`.
                options[name] = value
            elif NEUTRAL.get(name) != value:
                raise unsupported_field(name)
        return options


def as_whole(value: Any) -> Any:
    """Some languages write every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def read_key(headers: Mapping[str, str]) -> str | None:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else None
