"""The bodies of `/tokenize` and `/detokenize`, which follow vLLM's."""

import codecs
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from chairlift.engine.api.bodies import is_token_ids, read_messages, unsupported_field
from chairlift.engine.api.dialect import OPTION_NAMES
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.errors import RequestError

MAX_DETOKENIZED = 1 << 20


class TokenizeBody(NamedTuple):
    model: str | None
    prompt: Any
    options: dict[str, Any]


class DetokenizeBody(NamedTuple):
    model: str | None
    token_ids: "array[int]"


def read_tokenize(body: Json) -> TokenizeBody:
    options = {name: value for name, value in body.items() if value is not None}
    model = read_model(options.pop("model", None))
    text = options.pop("prompt", None)
    messages = options.pop("messages", None)
    if not isinstance(text, str) and not isinstance(messages, list):
        raise RequestError.invalid("prompt", "give a string, or a list of messages as `messages`")
    for name in options:
        if name not in OPTION_NAMES:
            raise unsupported_field(name)
    return TokenizeBody(model, text if isinstance(text, str) else read_messages(messages), options)


def read_detokenize(body: Json) -> DetokenizeBody:
    model = read_model(body.get("model"))
    ids: Any = body.get("tokens")
    if not is_token_ids(ids):
        raise RequestError.invalid("tokens", "it must be a list of token ids")
    if len(ids) > MAX_DETOKENIZED:
        raise RequestError.invalid("tokens", f"it has more than {MAX_DETOKENIZED:,} ids", "too_large")
    try:
        return DetokenizeBody(model, array("i", ids))
    except OverflowError:
        raise RequestError.invalid("tokens", "an id is outside the vocabulary") from None


def read_model(name: Any) -> str | None:
    if name is not None and not isinstance(name, str):
        raise RequestError.invalid("model", "it must be of type str")
    return name


def decoded(parts: list[bytes]) -> Iterator[str]:
    """A character may be split between two parts."""
    return codecs.iterdecode(parts, "utf-8", errors="replace")
