"""What the requests of chat and text completions have in common."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from chairlift.engine.api.fields import Fields
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import MAX_TOP_LOGPROBS

OPTION_ALIASES = {"max_completion_tokens": "max_tokens", "repeat_penalty": "repetition_penalty"}
# vLLM's older names for the kinds of `structured_outputs`.
GUIDED_NAMES = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """The request's fields that shape the response, as opposed to what is generated."""

    stream: bool
    return_token_ids: bool
    tokens_as_ids: bool  # Log-probabilities name a token as `token_id:N`.
    include_usage: bool
    continuous_usage: bool  # Each chunk has its choice's usage so far.
    # How many of the likeliest tokens to list at each position, or None for no log-probabilities at all.
    output_top_count: int | None
    prompt_top_count: int | None

    def logprob_options(self) -> Json:
        """The engine has one `top_logprobs` for both the prompt and the output, so we ask for the larger count."""
        options: Json = {}
        if self.output_top_count is not None:
            options["logprobs"] = True
        if self.prompt_top_count is not None:
            options["prompt_logprobs"] = True
        if options:
            options["top_logprobs"] = max(self.output_top_count or 0, self.prompt_top_count or 0)
        return options


def take_reply_format(fields: Fields, output_top_count: int | None) -> ReplyFormat:
    stream = fields.take("stream", bool, False)
    prompt_top_count = take_top_count(fields, "prompt_logprobs")
    if stream and prompt_top_count is not None:
        raise RequestError.invalid("prompt_logprobs", "these cannot be streamed, so turn `stream` off")
    stream_options = fields.take("stream_options", dict, {})
    include_usage = stream_options.get("include_usage") is True
    return ReplyFormat(
        stream=stream,
        return_token_ids=fields.take("return_token_ids", bool, False),
        tokens_as_ids=fields.take("return_tokens_as_token_ids", bool, False),
        include_usage=include_usage,
        continuous_usage=include_usage and stream_options.get("continuous_usage_stats") is True,
        output_top_count=output_top_count,
        prompt_top_count=prompt_top_count,
    )


def take_top_count(fields: Fields, name: str) -> int | None:
    """Reads a field that gives the count of top log-probabilities. True counts as 1, and false turns them off."""
    count = fields.take(name, bool | TopCount, False)
    return None if count is False else int(count)


def take_options(fields: Fields) -> Json:
    """Like `Fields.take_options`, but also accepts the aliases of some options. Call this after all other reads."""
    remaining = fields.remaining
    options = {name: remaining.pop(alias) for alias, name in OPTION_ALIASES.items() if alias in remaining}
    if documents := fields.take("documents", list):
        options["chat_template_kwargs"] = {"documents": documents} | fields.take("chat_template_kwargs", dict, {})
    guided = {kind: remaining.pop(name) for name, kind in GUIDED_NAMES.items() if name in remaining}
    if guided:
        options["structured_outputs"] = guided | fields.take("structured_outputs", dict, {})
    return fields.take_options() | options
