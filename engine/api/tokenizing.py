"""The bodies of `/tokenize`, `/detokenize` and `/tokenizer_info`, which follow vLLM's."""

from array import array
from typing import Any, NamedTuple

from chairlift.engine.api.bodies import is_token_ids, read_messages
from chairlift.engine.api.fields import Fields, without_nulls
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.openai.requests import take_options
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import EngineInfo

MAX_DETOKENIZE_IDS = 1 << 20


class TokenizeBody(NamedTuple):
    model: str | None
    prompt: Any
    options: dict[str, Any]
    return_token_strs: bool
    ignored_fields: list[str]


class DetokenizeBody(NamedTuple):
    model: str | None
    token_ids: "array[int]"
    ignored_fields: list[str]


def read_tokenize(body: Json) -> TokenizeBody:
    fields = Fields(body)
    model = fields.take("model", str)
    text = fields.remaining.pop("prompt", None)
    messages = fields.remaining.pop("messages", None)
    if not isinstance(text, str) and not isinstance(messages, list):
        raise RequestError.invalid("prompt", "give a string, or a list of messages as `messages`")
    prompt = text if isinstance(text, str) else read_messages(messages)
    return_token_strs = fields.take("return_token_strs", bool, False)
    return TokenizeBody(model, prompt, take_options(fields), return_token_strs, fields.ignored)


def read_detokenize(body: Json) -> DetokenizeBody:
    fields = Fields(body)
    model = fields.take("model", str)
    ids: Any = fields.remaining.pop("tokens", None)
    fields.take_options(names=())  # There are no options, but this refuses or ignores the remaining fields.
    if not is_token_ids(ids):
        raise RequestError.invalid("tokens", "it must be a list of token ids")
    if len(ids) > MAX_DETOKENIZE_IDS:
        raise RequestError.invalid("tokens", f"it has more than {MAX_DETOKENIZE_IDS:,} ids", "too_large")
    try:
        return DetokenizeBody(model, array("i", ids), fields.ignored)
    except OverflowError:
        raise RequestError.invalid("tokens", "an id is outside the vocabulary") from None


def tokenizer_info(info: EngineInfo) -> Json:
    """vLLM reports its tokenizer's transformers class. We use no such class, so we name the one for tokenizer.json."""
    fields = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": info.max_model_len}
    return without_nulls({**fields, **info.special_tokens, "chat_template": info.chat_template})
