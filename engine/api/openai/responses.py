"""From the engine's deltas to OpenAI's responses, chunks and errors."""

import itertools
from collections.abc import Sequence
from typing import Any

from chairlift.engine.api.openai.requests import Call
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Accepted, Delta, ErrorCode, ToolCall, TopLogprobs

Json = dict[str, Any]

STATUSES: dict[ErrorCode, tuple[int, str]] = {
    "invalid_request": (400, "invalid_request_error"),
    "denied": (401, "authentication_error"),
    "deadline": (408, "timeout_error"),
    "too_large": (413, "invalid_request_error"),
    "overloaded": (429, "rate_limit_error"),
    "internal": (500, "server_error"),
    "unavailable": (503, "server_error"),
}


def error_response(error: RequestError, chat: bool = False) -> tuple[int, Json]:
    (status, kind), message, field = STATUSES[error.code], str(error), error.field
    if chat and field == "prompt":
        message, field = message.replace("prompt", "messages", 1), "messages"
    body = {"error": {"message": message, "type": kind, "param": field, "code": error.reason or error.code}}
    return 404 if error.reason == "model_not_found" else status, body


class Responder:
    """Writes one call's answer, whole or in chunks. A whole choice is written as one delta that holds everything."""

    def __init__(self, call: Call, accepted: list[Accepted], pieces: Sequence[bytes], header: Json) -> None:
        """`pieces` is the vocabulary, if the call needs it. `header` has the id, the time and the model."""
        self._call, self._accepted, self._pieces, self._header = call, accepted, pieces, header
        self._choices = accepted[0].options.n
        self._offsets: dict[int, int] = {}  # In the text of each choice that has begun.
        self._scored: dict[int, Delta] = {}  # The delta with each prompt's log-probabilities.
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0, "cached_tokens": 0}

    def note(self, prompt: int, delta: Delta) -> None:
        if delta.prompt_logprobs is not None:
            self._scored[prompt] = delta
        for name in self._usage if delta.usage else ():
            self._usage[name] += getattr(delta.usage, name)

    def chunk(self, prompt: int, delta: Delta) -> Json:
        return self._wrap("chat.completion.chunk", [self._choice(prompt, delta)])

    def usage_chunk(self) -> Json:
        return self._wrap("chat.completion.chunk", []) | self._usage_field()

    def whole(self, choices: dict[tuple[int, int], Delta]) -> Json:
        listed = [self._choice(prompt, choices[prompt, index]) for prompt, index in sorted(choices)]
        response = self._wrap("chat.completion", listed) | self._usage_field()
        if self._call.chat and self._call.return_token_ids:
            response["prompt_token_ids"] = self._accepted[0].prompt_token_ids
        return response

    def _wrap(self, chat_kind: str, choices: list[Json]) -> Json:
        return {**self._header, "object": chat_kind if self._call.chat else "text_completion", "choices": choices}

    def _usage_field(self) -> Json:
        prompt, output, cached = self._usage.values()
        output = 0 if self._call.echo_only else output
        counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}

    def _choice(self, prompt: int, delta: Delta) -> Json:
        index = prompt * self._choices + delta.index
        first = index not in self._offsets
        if first:
            self._offsets[index] = 0
        if self._call.echo_only:
            delta = Delta(0, "", [], logprobs=delta.logprobs and [], finish_reason="length")
        choice: Json = {"index": index, "logprobs": None, "finish_reason": delta.finish_reason}
        choice |= self._chat_fields(delta, first) if self._call.chat else self._text_fields(prompt, index, delta, first)
        if self._call.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if first:
                choice["prompt_token_ids"] = self._accepted[prompt].prompt_token_ids
        return choice

    def _chat_fields(self, delta: Delta, first: bool) -> Json:
        message: Json = {"role": "assistant", "content": delta.text} if first else {"content": delta.text}
        if delta.reasoning:  # Clients differ in the name that they look for.
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [self._tool_call(call) for call in delta.tool_calls]
            message["content"] = delta.text if delta.text.strip() else None
        fields: Json = {"delta" if self._call.stream else "message": message}
        if delta.logprobs is not None:
            rows = zip(delta.token_ids, delta.logprobs, delta.top_logprobs or itertools.repeat([]), strict=False)
            content = [
                self._chat_token(token, logprob) | {"top_logprobs": [self._chat_token(*pair) for pair in likeliest]}
                for token, logprob, likeliest in rows
            ]
            fields["logprobs"] = {"content": content}
        return fields

    def _tool_call(self, call: ToolCall) -> Json:
        place = {"index": call.index} if self._call.stream else {}
        if not call.id:
            return place | {"function": {"arguments": call.arguments}}
        return place | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _chat_token(self, token: int, logprob: float) -> Json:
        return {"token": self._token_text(token), "logprob": logprob, "bytes": list(self._pieces[token])}

    def _text_fields(self, prompt: int, index: int, delta: Delta, first: bool) -> Json:
        text, tokens = delta.text, delta.token_ids
        logprobs: list[float | None] = [*(delta.logprobs or ())]
        likeliest: list[TopLogprobs] = delta.top_logprobs or [[]] * len(logprobs)
        if first and self._call.echo:
            given, ids = self._call.prompts[prompt], self._accepted[prompt].prompt_token_ids
            echoed = (
                given if isinstance(given, str) else b"".join(self._pieces[i] for i in ids).decode(errors="replace")
            )
            text = echoed + text
            if scored := self._scored.get(prompt):
                tokens, logprobs = ids + tokens, [None, *(scored.prompt_logprobs or ()), *logprobs]
                likeliest = [[], *(scored.prompt_top_logprobs or [[]] * (len(ids) - 1)), *likeliest]
        if delta.logprobs is None:
            return {"text": text}
        texts = [self._token_text(token) for token in tokens]
        *offsets, self._offsets[index] = itertools.accumulate(map(len, texts), initial=self._offsets[index])
        tops = [
            None if logprob is None else {self._token_text(each): value for each, value in [*others, (token, logprob)]}
            for token, logprob, others in zip(tokens, logprobs, likeliest, strict=True)
        ]
        listed = {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}
        return {"text": text, "logprobs": listed}

    def _token_text(self, token: int) -> str:
        """Part of a character is written as escapes, so that different tokens keep different names."""
        return self._pieces[token].decode(errors="backslashreplace")
