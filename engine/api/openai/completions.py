"""The dialect (request parser and response writer) of `/v1/completions`. A call is one HTTP request."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from chairlift.engine.api.bodies import is_token_ids
from chairlift.engine.api.dialect import ApiCall, Dialect
from chairlift.engine.api.fields import Fields
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.openai.choices import ChoicesResponder, Runs, json_list, with_logprobs
from chairlift.engine.api.openai.errors import error_body
from chairlift.engine.api.openai.requests import ReplyFormat, TopCount, take_options, take_reply_format, take_top_count
from chairlift.engine.api.replies import Reply, TokenRun
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Delta

MAX_PROMPTS = 2048
DEFAULT_MAX_TOKENS = 16  # OpenAI's default.


@dataclass(frozen=True)
class Echo:
    """The option `echo`, with which each choice's text begins with its prompt."""

    texts: dict[int, bytes]  # From a prompt's index to its UTF-8 text. Prompts given as ids are left out.
    prompt_only: bool  # `max_tokens` was 0. The engine generates one token, which is left out.


def read_call(body: Json) -> ApiCall:
    fields = Fields(body)
    model = fields.take("model", str)
    reply_format = take_reply_format(fields, take_output_top_count(fields))
    prompts = read_prompts(fields.remaining.pop("prompt", None))
    has_echo = fields.take("echo", bool, False)
    options = {"max_tokens": DEFAULT_MAX_TOKENS} | take_options(fields) | reply_format.logprob_options()
    if has_echo and reply_format.output_top_count is not None:
        options["prompt_logprobs"] = True
    echo = Echo(texts=utf8_prompts(prompts), prompt_only=options["max_tokens"] == 0) if has_echo else None
    if echo and echo.prompt_only:
        options["max_tokens"] = 1
    return ApiCall(
        model=model,
        prompts=prompts,
        options=options,
        stream=reply_format.stream,
        make_responder=functools.partial(CompletionResponder, reply_format, echo),
        ignored_fields=fields.ignored,
        needs_vocabulary=echo is not None or "top_logprobs" in options,
    )


def take_output_top_count(fields: Fields) -> int | None:
    """On this route, `logprobs` is how many top log-probabilities to list. `top_logprobs` can override it."""
    count = take_top_count(fields, "logprobs")
    return None if count is None else int(fields.take("top_logprobs", TopCount, count))


def read_prompts(prompt: Any) -> list[Any]:
    is_list_of_prompts = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: list[Any] = prompt if is_list_of_prompts else [prompt]
    if not all(isinstance(each, str) or is_token_ids(each) for each in prompts):
        raise RequestError.invalid("prompt", "it must be text, token ids, or a list of either")
    if len(prompts) > MAX_PROMPTS:
        raise RequestError.invalid("prompt", f"it is a list of more than {MAX_PROMPTS} prompts", "too_large")
    return prompts


def utf8_prompts(prompts: list[Any]) -> dict[int, bytes]:
    """Lone surrogates are replaced here. A later check refuses them, with an error that names the field."""
    return {index: each.encode(errors="replace") for index, each in enumerate(prompts) if isinstance(each, str)}


@dataclass(frozen=True)
class EchoedRuns:
    prompt: Runs  # A run is some consecutive tokens, with their log-probabilities.
    output: Runs

    def __iter__(self) -> Iterator[TokenRun]:
        return itertools.chain(self.prompt, self.output)


class CompletionResponder(ChoicesResponder):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, reply_format: ReplyFormat, echo: Echo | None, reply: Reply) -> None:
        super().__init__(reply_format, reply)
        self._echo = echo
        self._echo_only = echo is not None and echo.prompt_only
        self._text_offsets: Counter[int] = Counter()  # Where each choice's next token starts in its text.

    def _choice(self, prompt: int, delta: Delta, runs: Runs) -> Json:
        if self._echo_only:
            logprobs: list[float] | None = None if delta.logprobs is None else []
            delta = Delta(0, "", [], delta.index, logprobs=logprobs, finish_reason="length")
            runs = []
        choice = super()._choice(prompt, delta, runs)
        if self._format.prompt_top_count is not None:
            choice["prompt_logprobs"] = self._prompt_logprobs(prompt)
        return choice

    def _completion_tokens(self) -> int:
        return 0 if self._echo_only else super()._completion_tokens()

    def _content(self, prompt: int, index: int, delta: Delta, runs: Runs, is_first: bool) -> Json:
        text = delta.text
        if is_first and self._echo:
            text = self._prompt_text(self._echo, prompt) + text
            runs = EchoedRuns(self._reply.prompts[prompt].logprobs, runs)
        if delta.logprobs is None:
            return {"text": text}
        logprobs = {
            "tokens": json_list(runs, lambda run: list(map(self._token_name, run.token_ids))),
            "token_logprobs": json_list(runs, lambda run: run.logprobs or []),
            "top_logprobs": json_list(runs, self._top_logprobs),
            "text_offset": json_list(runs, lambda run: self._take_text_offsets(index, run)),
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_text(self, echo: Echo, prompt: int) -> str:
        if prompt in echo.texts:
            return echo.texts[prompt].decode()
        pieces = map(self._reply.vocabulary.__getitem__, self._reply.prompts[prompt].token_ids)
        return b"".join(pieces).decode(errors="replace")

    def _top_logprobs(self, run: TokenRun) -> list[Json | None]:
        """Each position lists the chosen token too, even if it is not among the likeliest."""
        return [
            None if logprob is None else {self._token_name(id): score for id, score in [*likeliest, (token, logprob)]}
            for token, logprob, likeliest in with_logprobs(run, self._format.output_top_count)
        ]

    def _take_text_offsets(self, index: int, run: TokenRun) -> list[int]:
        """Returns where each of the run's tokens starts."""
        lengths = (len(self._token_text(token)) for token in run.token_ids)
        *starts, end = itertools.accumulate(lengths, initial=self._text_offsets[index])
        self._text_offsets[index] = end
        return starts


DIALECT = Dialect(read_call=read_call, error_body=error_body)
