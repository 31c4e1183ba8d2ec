"""Reads the requests of `/v1/chat/completions`, and writes its responses."""

import functools

from chairlift.engine.api.bodies import read_messages
from chairlift.engine.api.dialect import ApiCall, Dialect
from chairlift.engine.api.fields import Fields
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.openai.choices import ChoicesResponder, Runs, json_list, with_logprobs
from chairlift.engine.api.openai.errors import error_body
from chairlift.engine.api.openai.requests import ReplyFormat, TopCount, take_options, take_reply_format
from chairlift.engine.api.replies import BufferedChoice, Reply, TokenRun, long_id_list
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Delta, ToolCall


def read_call(body: Json) -> ApiCall:
    fields = Fields(body)
    model = fields.take("model", str)
    reply_format = take_reply_format(fields, take_output_top_count(fields))
    shows_reasoning = fields.take("include_reasoning", bool, True)
    messages = read_messages(fields.take("messages", list))
    options = take_options(fields) | reply_format.logprob_options()
    return ApiCall(
        model=model,
        prompts=[messages],
        options=options,
        stream=reply_format.stream,
        make_responder=functools.partial(ChatResponder, reply_format, shows_reasoning),
        ignored_fields=fields.ignored,
        needs_vocabulary="top_logprobs" in options,
    )


def take_output_top_count(fields: Fields) -> int | None:  # The `top_logprobs` count, or None if logprobs are off.
    count: int = fields.take("top_logprobs", TopCount, 0)
    if fields.take("logprobs", bool):
        return count
    if count:
        raise RequestError.invalid("top_logprobs", "it needs logprobs")
    return None


class ChatResponder(ChoicesResponder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, reply_format: ReplyFormat, shows_reasoning: bool, reply: Reply) -> None:
        super().__init__(reply_format, reply)
        self._shows_reasoning = shows_reasoning

    def whole(self, choices: list[BufferedChoice]) -> Json:
        response = super().whole(choices)
        if self._format.return_token_ids:
            response["prompt_token_ids"] = long_id_list(self._reply.prompts[0].token_ids)
        if self._format.prompt_top_count is not None:
            response["prompt_logprobs"] = self._prompt_logprobs(prompt=0)
        return response

    def _content(self, prompt: int, index: int, delta: Delta, runs: Runs, is_first: bool) -> Json:
        message: Json = {"role": "assistant", "content": delta.text} if is_first else {"content": delta.text}
        if delta.reasoning and self._shows_reasoning:  # Clients read either of these two fields.
            message["reasoning"] = delta.reasoning
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [self._tool_call(call) for call in delta.tool_calls]
            message["content"] = delta.text if delta.text.strip() else None
        content: Json = {"delta" if self._format.stream else "message": message}
        if delta.logprobs is not None:
            content["logprobs"] = {"content": json_list(runs, self._logprobs)}
        return content

    def _tool_call(self, call: ToolCall) -> Json:
        index_field = {"index": call.index} if self._format.stream else {}
        if not call.id:  # Only the first piece of a streamed tool call has the id and the name.
            return index_field | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return index_field | {"id": call.id, "type": "function", "function": function}

    def _logprobs(self, run: TokenRun) -> list[Json]:  # A run is some consecutive tokens, with their logprobs.
        return [
            self._token_entry(token, logprob) | {"top_logprobs": [self._token_entry(*pair) for pair in top_logprobs]}
            for token, logprob, top_logprobs in with_logprobs(run, self._format.output_top_count)
        ]

    def _token_entry(self, token: int, logprob: float | None) -> Json:
        return {"token": self._token_name(token), "logprob": logprob, "bytes": list(self._reply.vocabulary[token])}


DIALECT = Dialect(
    read_call=read_call, error_body=functools.partial(error_body, field_names={"prompt": "messages"}), takes_images=True
)
