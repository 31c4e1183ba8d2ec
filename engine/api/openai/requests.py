"""What the requests of chat and text completions have in common."""

from dataclasses import dataclass

from chairlift.engine.api.dialect import OPTION_NAMES
from chairlift.engine.api.fields import Fields
from chairlift.engine.api.json_pieces import Json

IGNORED = {"user", "metadata", "request_id", "keep_alive"}  # For the pooling routes.
RENAMED = {"max_completion_tokens": "max_tokens", "repeat_penalty": "repetition_penalty"}
GUIDED = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}  # vLLM's older names.


@dataclass(frozen=True, kw_only=True)
class ReplyForm:
    """The fields that say how to answer."""

    stream: bool
    return_token_ids: bool
    include_usage: bool


def take_reply_form(fields: Fields) -> ReplyForm:
    return ReplyForm(
        stream=fields.take("stream", bool, False),
        return_token_ids=fields.take("return_token_ids", bool, False),
        include_usage=fields.take("stream_options", dict, {}).get("include_usage") is True,
    )


def take_options(fields: Fields) -> Json:
    """Call it last: as with `Fields.take_options`."""
    remaining = fields.remaining
    options = {name: remaining.pop(alias) for alias, name in RENAMED.items() if alias in remaining}
    if documents := fields.take("documents", list):
        options["chat_template_kwargs"] = {"documents": documents} | fields.take("chat_template_kwargs", dict, {})
    guided = {kind: remaining.pop(name) for name, kind in GUIDED.items() if name in remaining}
    if guided:
        options["structured_outputs"] = guided | fields.take("structured_outputs", dict, {})
    return fields.take_options(OPTION_NAMES - {"prompt_logprobs"}) | options
