"""Reads the fields of an HTTP request's JSON body. Those that are engine options are left for the engine to check.

A field that a route does not read is ignored, because clients and proxies add fields with each release. The server
logs each such name once. The fields in `UNSUPPORTED` are refused instead, because they would change the answer.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from chairlift.engine.api.dialect import OPTION_NAMES
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.errors import RequestError, first_line

# Each field's value that turns its feature off. A route that does not read the field refuses any other value.
UNSUPPORTED: Json = {
    # OpenAI's and Anthropic's
    "audio": None, "best_of": 1, "compaction": None, "echo": False, "function_call": "none", "functions": [],
    "modalities": ["text"], "moderation": None, "personality": None, "suffix": "", "web_search_options": None,
    # vLLM's
    "chat_template": None, "enable_response_messages": False, "guided_whitespace_pattern": None,
    "include_reasoning": True, "logits_processors": [], "logprob_token_ids": [], "padding": "do_not_pad",
    "previous_input_messages": [], "prompt_embeds": None, "repetition_detection": None, "return_prompt_text": False,
    "return_weight_versions": False, "structural_tag": None, "use_beam_search": False, "vllm_xargs": {},
    "watermarking": False,
    "add_special_tokens": True,  # This entry is for rerankers. Other routes read the field as an engine option.
    # llama.cpp's
    "dry_multiplier": 0, "dynatemp_range": 0, "grammar": "", "json_schema": None, "lora": [], "mirostat": 0,
    "n_predict": -1, "top_n_sigma": -1, "typical_p": 1, "xtc_probability": 0,
}  # fmt: skip
# The Responses and Messages APIs answer with one choice, without log-probabilities, so they accept only these values.
CHAT_ONLY_OPTIONS = {"n": 1, "logprobs": False, "top_logprobs": 0, "prompt_logprobs": False, "resume": None}
MAX_LOGGED_FIELDS = 100
MAX_FIELD_NAME_LENGTH = 64


class RefusedField(RequestError):
    """An error that already uses the body's name for its field, so `with_field_renamed` must leave it alone."""


class Fields:
    """The fields of a body that are still unread. A route takes out its own fields, and then the engine's options."""

    def __init__(self, body: Json) -> None:
        self.remaining = {name: int_if_whole(value) for name, value in body.items() if value is not None}
        self.ignored: list[str] = []  # `take_options` fills it. The route passes it on as `ApiCall.ignored_fields`.

    def take(self, name: str, as_type: Any, default: Any = None) -> Any:
        return convert(name, self.remaining.pop(name), as_type) if name in self.remaining else default

    def refuse(self, problems: Mapping[str, str]) -> None:
        """Raises RequestError if the body turns on any of these fields. `problems` has the message for each field."""
        for name, problem in problems.items():
            if self.remaining.get(name):
                raise RefusedField.invalid(name, problem)

    def take_options(self, names: Collection[str] = OPTION_NAMES) -> Json:
        """Returns the engine's options with these names. Call this last: all other fields are ignored or refused."""
        options = {}
        for name, value in self.remaining.items():
            if name in names:
                options[name] = value
            elif name in UNSUPPORTED:
                if value != UNSUPPORTED[name]:
                    raise RequestError.invalid(name, "this field is not supported")
            elif len(self.ignored) < MAX_LOGGED_FIELDS:
                self.ignored.append(name[:MAX_FIELD_NAME_LENGTH])
        return options

    def take_single_choice_options(self) -> Json:
        """`take_options` for the Responses and Messages APIs."""
        for name, off_value in CHAT_ONLY_OPTIONS.items():
            if self.remaining.pop(name, off_value) != off_value:
                raise RequestError.invalid(name, "it is not supported on this route; use /v1/chat/completions")
        return self.take_options()


class IgnoredFields:
    """Remembers which ignored fields have been logged, so that each is logged only once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def take_unreported(self, names: Iterable[str]) -> list[str]:
        """Returns the names not seen before, escaped for a terminal. At most `MAX_LOGGED_FIELDS` are ever returned."""
        room = MAX_LOGGED_FIELDS - len(self._logged)
        new = [name for name in dict.fromkeys(names) if name not in self._logged][:room]
        self._logged.update(new)
        return [name.encode("unicode_escape").decode() for name in new]


def int_if_whole(value: Any) -> Any:
    """Turns 5.0 into 5, because some languages write every number with a decimal point."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def convert(field: str, value: Any, as_type: Any) -> Any:
    """Raises RequestError if the value does not have that type. A struct ignores keys that it does not declare."""
    try:
        return msgspec.convert(value, as_type)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RequestError.invalid(field, first_line(error)) from None


def convert_by_type(field: str, value: Json, kinds: Mapping[str, type], default: str = "", hint: str = "") -> Any:
    """Converts an object to the class in `kinds` that its `type` key names."""
    name = convert(field, value.get("type") or default, str)
    if name not in kinds:
        problem = f"the type {name[:64]!r} is not supported, only {', '.join(kinds)}. {hint}"
        raise RequestError.invalid(field, problem.rstrip())
    return convert(field, value, kinds[name])


def json_of(field: str, value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (UnicodeError, RecursionError) as error:
        raise RequestError.invalid(field, first_line(error)) from None


def without_nulls(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def with_field_renamed(error: RequestError, names: Mapping[str, str]) -> RequestError:
    """An engine error uses the engine's name for an option. `names` maps that to the field's name in the HTTP API."""
    if isinstance(error, RefusedField) or not error.field or error.field not in names:
        return error
    name = names[error.field]
    return RequestError(str(error).replace(error.field, name, 1), error.code, name, error.reason)
