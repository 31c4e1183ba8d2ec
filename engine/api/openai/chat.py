"""The dialect of `/v1/chat/completions`."""

import functools

from chairlift.engine.api.bodies import read_messages
from chairlift.engine.api.dialect import ApiCall, Dialect
from chairlift.engine.api.fields import Fields, with_field_renamed
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.openai.choices import ChoicesResponder, Runs, json_list, with_logprobs
from chairlift.engine.api.openai.errors import error_body
from chairlift.engine.api.openai.requests import ReplyForm, TopCount, take_options, take_reply_form
from chairlift.engine.api.replies import HeldChoice, Reply, TokenRun, listed_ids
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Delta, ToolCall


def read_call(body: Json) -> ApiCall:
    fields = Fields(body)
    model = fields.take("model", str)
    form = take_reply_form(fields, take_output_top_count(fields))
    shows_reasoning = fields.take("include_reasoning", bool, True)
    messages = read_messages(fields.take("messages", list))
    options = take_options(fields) | form.logprob_options()
    return ApiCall(
        model=model,
        prompts=[messages],
        options=options,
        stream=form.stream,
        make_responder=functools.partial(ChatResponder, form, shows_reasoning),
        ignored_fields=fields.ignored,
        needs_vocabulary="top_logprobs" in options,
    )


def take_output_top_count(fields: Fields) -> int | None:
    count: int = fields.take("top_logprobs", TopCount, 0)
    if fields.take("logprobs", bool):
        return count
    if count:
        raise RequestError.invalid("top_logprobs", "it needs logprobs")
    return None


def chat_error_body(error: RequestError) -> Json:
    return error_body(with_field_renamed(error, {"prompt": "messages"}))


class ChatResponder(ChoicesResponder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, form: ReplyForm, shows_reasoning: bool, reply: Reply) -> None:
        super().__init__(form, reply)
        self._shows_reasoning = shows_reasoning

    def whole(self, choices: list[HeldChoice]) -> Json:
        response = super().whole(choices)
        if self._form.return_token_ids:
            response["prompt_token_ids"] = listed_ids(self._reply.prompts[0].token_ids)
        if self._form.prompt_top_count is not None:
            response["prompt_logprobs"] = self._prompt_logprobs(prompt=0)
        return response

    def _content(self, prompt: int, index: int, delta: Delta, runs: Runs, first: bool) -> Json:
        message: Json = {"role": "assistant", "content": delta.text} if first else {"content": delta.text}
        if delta.reasoning and self._shows_reasoning:  # Clients differ in the name that they look for.
            message["reasoning"] = delta.reasoning
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [self._tool_call(call) for call in delta.tool_calls]
            message["content"] = delta.text if delta.text.strip() else None
        content: Json = {"delta" if self._form.stream else "message": message}
        if delta.logprobs is not None:
            content["logprobs"] = {"content": json_list(runs, self._logprobs)}
        return content

    def _tool_call(self, call: ToolCall) -> Json:
        place = {"index": call.index} if self._form.stream else {}
        if not call.id:
            return place | {"function": {"arguments": call.arguments}}
        return place | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _logprobs(self, run: TokenRun) -> list[Json]:
        return [
            self._token(token, logprob) | {"top_logprobs": [self._token(*pair) for pair in top_logprobs]}
            for token, logprob, top_logprobs in with_logprobs(run, self._form.output_top_count)
        ]

    def _token(self, token: int, logprob: float | None) -> Json:
        return {"token": self._token_name(token), "logprob": logprob, "bytes": list(self._reply.vocabulary[token])}


DIALECT = Dialect(read_call=read_call, error_body=chat_error_body)
