"""The OpenAI-compatible ASGI app. It checks who is calling, and translates. All else is the engine's."""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from chairlift.actors.gateway.calls import Engine, Exchange, Translator
from chairlift.actors.runtime.keys import Keys, is_loopback
from chairlift.engine.api.openai.requests import read_body, read_call, read_messages
from chairlift.engine.api.openai.responses import Json, error_response
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import MAX_MESSAGE_BYTES

EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
COMMENT_SECONDS = 3.0
PROMPT_OPTIONS = {
    "tools", "tool_choice", "reasoning_effort", "chat_template_kwargs", "add_generation_prompt",
    "continue_final_message", "add_special_tokens", "truncate_prompt_tokens", "truncation_side",
}  # fmt: skip
TOO_LARGE = f"The body is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB."
NO_BROWSERS = "Without keys, the gateway serves only programs on this machine, at a loopback address, and no web page."


def json_response(body: Json, status: int = 200) -> Response:
    """An error can quote a lone surrogate, which only Python's own encoder can write."""
    content = msgspec.json.encode(body) if status == 200 else json.dumps(body)
    return Response(content, status, {"retry-after": "1"} if status in (429, 503) else None, "application/json")


def refusal(error: RequestError, chat: bool = False) -> Response:
    status, body = error_response(error, chat)
    return json_response(body, status)


async def read_json(request: Request) -> Json:
    if int(request.headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
        raise RequestError(TOO_LARGE, "too_large")
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_MESSAGE_BYTES:
            raise RequestError(TOO_LARGE, "too_large")
    return read_body(bytes(body))


class Answering(Response):
    """A response that is worked out while it is being sent, and given up if the client leaves."""

    def __init__(self, answer: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.ensure_future(work) for work in (self._answer(scope, receive, send), receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)  # After the body, only a disconnect comes.
            if tasks[0].done():
                tasks[0].result()
        finally:
            for task in tasks:
                task.cancel()


class Gateway:
    def __init__(self, engine: Engine, keys: Keys | None) -> None:
        self._translator, self._keys = Translator(engine), keys
        routes = [
            Route("/v1/chat/completions", functools.partial(self._complete, chat=True), methods=["POST"]),
            Route("/v1/completions", functools.partial(self._complete, chat=False), methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/detokenize", self._detokenize, methods=["POST"]),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        handlers = dict.fromkeys((RequestError, HTTPException, ClientDisconnect), self._explain)
        self._app = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (denial := self._check_caller(Request(scope))):
            return await denial(scope, receive, send)
        return await self._app(scope, receive, send)

    def _check_caller(self, request: Request) -> Response | None:
        key = None
        if request.scope["path"].removeprefix(request.scope.get("root_path", "")) == "/health":
            return None
        if self._keys:
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not (key := self._keys.name_of_bearer(bearer)):
                return refusal(RequestError("A valid key is needed, as `Authorization: Bearer KEY`.", "denied"))
        elif not is_local_program(request):
            return json_response(error_response(RequestError(NO_BROWSERS, "denied"))[1], 403)
        request.scope["engine"] = self._translator.engine.on_behalf_of(str(request.scope.get("client")), key or "")
        return None

    @staticmethod
    async def _explain(request: Request, error: Exception) -> Response:
        if isinstance(error, RequestError):
            return refusal(error, chat="chat" in request.scope["path"])
        status, detail = (error.status_code, error.detail) if isinstance(error, HTTPException) else (400, "Incomplete")
        return json_response(error_response(RequestError(f"{detail}."))[1], status)

    async def _complete(self, request: Request, chat: bool) -> Response:
        call = read_call(await read_json(request), chat)

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            async with self._translator.open(call, request.scope["engine"]) as exchange:
                if call.stream:
                    await stream(exchange, send)
                else:
                    await json_response(await exchange.whole())(scope, receive, send)

        return Answering(answer)

    async def _models(self, request: Request) -> Response:
        info = await self._translator.check_model(name := request.path_params.get("name"))
        model = {"id": info.model, "object": "model", "created": 0, "owned_by": "chairlift"}
        model |= {"max_model_len": info.max_model_len}
        return json_response(model if name else {"object": "list", "data": [model]})

    async def _tokenize(self, request: Request) -> Response:
        body = await read_json(request)
        info, text = await self._translator.check_model(body.pop("model", None)), body.pop("prompt", None)
        messages = body.pop("messages", None)
        if not isinstance(text, str) and not isinstance(messages, list):
            raise RequestError.invalid("prompt", "give a string, or a list of messages as `messages`")
        if unknown := [name for name in body.keys() - PROMPT_OPTIONS if body[name] is not None]:
            raise RequestError.invalid(unknown[0][:64], "this field is not supported")
        body = {name: value for name, value in body.items() if value is not None}
        tokens = await request.scope["engine"].tokenize(
            text if isinstance(text, str) else read_messages(messages), **body
        )
        ids = tokens.token_ids
        return json_response({"count": len(ids), "max_model_len": info.max_model_len, "tokens": ids})

    async def _detokenize(self, request: Request) -> Response:
        body = await read_json(request)
        await self._translator.check_model(body.get("model"))
        if not isinstance(ids := body.get("tokens"), list) or not set(map(type, ids)) <= {int}:
            raise RequestError.invalid("tokens", "it must be a list of token ids")
        pieces = (await request.scope["engine"].tokenize(ids)).pieces
        return json_response({"prompt": b"".join(pieces).decode(errors="replace")})

    async def _health(self, request: Request) -> Response:
        healthy = (await self._translator.engine.health()).healthy
        return json_response({"healthy": healthy}, 200 if healthy else 503)

    async def _metrics(self, request: Request) -> Response:
        text = (await self._translator.engine.health(metrics=True)).metrics
        return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


def is_local_program(request: Request) -> bool:
    """A web page can reach loopback, but it cannot hide its origin or choose the host's name."""
    headers, peer = request.headers, request.client.host if request.client else ""
    try:
        host = urlsplit(f"//{headers.get('host') or 'localhost'}").hostname or ""
    except ValueError:
        return False
    from_a_page = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
    return is_loopback(peer) and is_loopback(host) and not from_a_page


async def stream(exchange: Exchange, send: Send) -> None:
    sent_lately = False

    def write(line: bytes) -> Awaitable[None]:
        return send({"type": "http.response.body", "body": line, "more_body": True})

    async def keep_alive() -> None:
        """Proxies cut a response that stays silent, as one that waits in the queue would."""
        nonlocal sent_lately
        while True:
            await asyncio.sleep(COMMENT_SECONDS)
            if not sent_lately:
                await write(b": waiting\n\n")
            sent_lately = False

    await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
    comments, last = asyncio.create_task(keep_alive()), b"data: [DONE]\n\n"
    try:
        async for chunk in exchange.chunks():
            sent_lately = True
            await write(b"data: " + msgspec.json.encode(chunk) + b"\n\n")
    except RequestError as error:
        last = f"data: {json.dumps(error_response(error)[1])}\n\n".encode() + last
    finally:
        comments.cancel()
    await send({"type": "http.response.body", "body": last})
