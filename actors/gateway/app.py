"""The ASGI app of the gateway (the HTTP server): its routes, and how an exception becomes an error response."""

import asyncio
import codecs
import contextlib
import time
import traceback
from array import array
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from chairlift.actors.client.connection import encode_field, encode_options
from chairlift.actors.gateway.access import Access, Forbidden, HttpCaller
from chairlift.actors.gateway.access_log import AccessLog, echoing_request_id, request_id
from chairlift.actors.gateway.calls import CallSubmitter, EngineApi, fetch_token_bytes, in_msgpack
from chairlift.actors.gateway.memory import ID_BYTES, TOKEN_TEXT_BYTES, CallMemory, MemoryBudget
from chairlift.actors.gateway.uploads import BodyReader
from chairlift.actors.gateway.writer import ResponseWriter
from chairlift.actors.runtime.keys import Keys
from chairlift.engine.api.dialect import ApiCall, Dialect, status_of
from chairlift.engine.api.fields import IgnoredFields
from chairlift.engine.api.json_pieces import Json, LongList, LongText
from chairlift.engine.api.replies import IDS_AT_ONCE, long_id_list, token_text
from chairlift.engine.api.routes import DIALECTS, dialect_of
from chairlift.engine.api.tokenizing import DetokenizeBody, TokenizeBody, read_detokenize, read_tokenize, tokenizer_info
from chairlift.engine.errors import RequestError, as_request_error
from chairlift.engine.messages import NO_REQUEST
from chairlift.engine.protocol import EngineInfo

BULK_PROMPTS = 8  # A call (one HTTP request) with this many prompts uses a second socket, to delay no other call.
QUOTED_PATH_LENGTH = 200  # A 404 error quotes at most this much of the path.
LOADING_POLL_SECONDS = 0.1
PROMETHEUS_TEXT = [(b"content-type", b"text/plain; version=0.0.4; charset=utf-8")]


@dataclass(frozen=True, kw_only=True)
class RequestContext:
    dialect: Dialect  # The route's API format, such as OpenAI's chat completions or Anthropic's messages.
    caller: HttpCaller
    engine: EngineApi  # Requests that are sent through this client count against the caller's limits.
    memory: CallMemory  # Counts this call's bytes against the gateway's memory budget.
    writer: ResponseWriter


Handler = Callable[[Request, RequestContext], Awaitable[None]]
Body = TypeVar("Body", ApiCall, TokenizeBody, DetokenizeBody)


class Endpoint:
    """Makes a handler an ASGI app, so it can send its own response. Starlette requires a function to return one."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handler(Request(scope, receive), scope["chairlift"])


class Gateway:
    def __init__(
        self,
        engine: EngineApi,
        keys: Keys | None,
        budget: MemoryBudget | None = None,
        *,
        bulk_engine: EngineApi | None = None,
        allowed_origins: tuple[str, ...] = (),
        allow_keyless: bool = False,
        log: Callable[..., object] = lambda event, **fields: None,
    ) -> None:
        """Calls with many prompts go to `bulk_engine`, which is the same engine over a connection of its own."""
        self._submitter = CallSubmitter(engine)
        self._bulk_engine = bulk_engine or engine
        self._access = Access(keys, allowed_origins, allow_keyless)
        self._budget = budget or MemoryBudget()
        self._body_reader = BodyReader()
        self._ignored_fields = IgnoredFields()
        self._log = log
        self._routes = [
            *(Route(path, Endpoint(self._generate), methods=["POST"]) for path in DIALECTS),
            Route("/v1/messages/count_tokens", Endpoint(self._count_tokens), methods=["POST"]),
            Route("/v1/responses/input_tokens", Endpoint(self._count_tokens), methods=["POST"]),
            Route("/v1/models", Endpoint(self._models), methods=["GET"]),
            Route("/v1/models/{name:path}", Endpoint(self._models), methods=["GET"]),
            Route("/tokenize", Endpoint(self._tokenize), methods=["POST"]),
            Route("/detokenize", Endpoint(self._detokenize), methods=["POST"]),
            Route("/tokenizer_info", Endpoint(self._tokenizer_info), methods=["GET"]),
            Route("/live", Endpoint(self._live), methods=["GET"]),
            Route("/health", Endpoint(self._health), methods=["GET"]),
            Route("/version", Endpoint(self._version), methods=["GET"]),
            Route("/metrics", Endpoint(self._metrics), methods=["GET"]),
        ]
        self._router = Router(self._routes)
        self.access_log = AccessLog(self._routes, log)
        self._app = self._access.with_cors(self._answer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._app(scope, receive, echoing_request_id(scope, send))
        else:
            await self._router(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """If a response fails after it has begun, it is left unfinished, and the server then closes the connection."""
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        dialect = dialect_of(path)
        writer = ResponseWriter(send, self._submitter.pacer)
        key_name = ""
        try:
            caller = self._access.identify(Request(scope), path)
            key_name = caller.key_name
            engine = self._submitter.engine.on_behalf_of(caller.connection, key_name)
            with self._budget.reservation(caller.tenant) as memory:
                scope["chairlift"] = RequestContext(
                    dialect=dialect, caller=caller, engine=engine, memory=memory, writer=writer
                )
                scope["app"] = self  # This makes the router raise HTTPException for a 404 or 405, not send plain text.
                await self._router(scope, receive, send)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # Frees a large reply that the frames still hold.
            status, refusal = self._status_and_error(error, f"{scope['method']} {path[:QUOTED_PATH_LENGTH]}")
            self.access_log.record_refusal(scope, status, refusal, key_name)
            if not writer.has_started:
                await writer.send_json_with_status(status, dialect.error_body(refusal))
        else:
            self.access_log.count_success(scope)

    def _status_and_error(self, error: Exception, method_and_path: str) -> tuple[int, RequestError]:
        match error:
            case Forbidden():
                return 403, error
            case ClientDisconnect():
                return 400, RequestError("The body is incomplete.")
            case HTTPException():
                routes = ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in self._routes)
                message = f"There is no route {method_and_path}. The routes are {routes}."
                return error.status_code, RequestError(message, reason="route_not_found")
        refusal = as_request_error(error, "gateway", NO_REQUEST)
        return status_of(refusal), refusal

    async def _read_body(self, request: Request, context: RequestContext, parse: Callable[[Json], Body]) -> Body:
        takes_images = context.dialect.takes_images or request.scope["path"].endswith("/tokenize")
        body = await self._body_reader.read(request, context.memory, parse, takes_images)
        for name in self._ignored_fields.take_unreported(body.ignored_fields):
            self._log("field_ignored", field=name, route=request.scope["path"])
        return body

    async def _generate(self, request: Request, context: RequestContext) -> None:
        arrived = time.time()
        call = await self._read_body(request, context, lambda body: in_msgpack(context.dialect.read_call(body)))
        call = replace(call, options=call.options | {"request_id": request_id(request.scope), "arrived": arrived})
        if len(call.prompts) >= BULK_PROMPTS:
            context = replace(context, engine=self._bulk_engine.on_behalf_of(*context.caller))
        answer = self._send_stream if call.stream else self._send_whole
        await unless_disconnected(request, answer(call, context))

    async def _send_whole(self, call: ApiCall, context: RequestContext) -> None:
        async with self._submitter.open(call, context.engine, context.memory) as exchange:
            body = await exchange.whole()
        await context.writer.send_json(body)

    async def _send_stream(self, call: ApiCall, context: RequestContext) -> None:
        async with self._submitter.open(call, context.engine, context.memory) as exchange:
            responder = exchange.responder
            try:
                await context.writer.send_events(exchange.events(), responder.keep_alive)
                ending = responder.last_events()
            except Exception as error:
                ending = responder.error_events(as_request_error(error, "gateway", exchange.reply.request))
        await context.writer.end(ending)

    async def _count_tokens(self, request: Request, context: RequestContext) -> None:
        call = await self._read_body(request, context, lambda body: in_msgpack(context.dialect.read_call(body)))
        extra_fields = {"object": "response.input_tokens"} if request.scope["path"].endswith("/input_tokens") else {}
        await unless_disconnected(request, self._send_count(call, extra_fields, context))

    async def _send_count(self, call: ApiCall, extra_fields: Json, context: RequestContext) -> None:
        tokens = await context.engine.tokenize(call.prompts[0], **call.options)
        await context.writer.send_json({**extra_fields, "input_tokens": len(tokens.token_ids)})

    async def _tokenize(self, request: Request, context: RequestContext) -> None:
        def parse(json: Json) -> TokenizeBody:
            body = read_tokenize(json)
            return body._replace(prompt=encode_field("prompt", body.prompt), options=encode_options(body.options))

        body = await self._read_body(request, context, parse)
        await unless_disconnected(request, self._send_token_ids(body, context))

    async def _send_token_ids(self, body: TokenizeBody, context: RequestContext) -> None:
        info = await context.engine.info(body.model)
        tokens = await context.engine.tokenize(body.prompt, **body.options, model=info.model, run=info.run)
        ids = array("i")
        context.memory.grow(ID_BYTES * len(tokens.token_ids))
        async for start in self._submitter.pacer.paced(range(0, len(tokens.token_ids), IDS_AT_ONCE)):
            ids.fromlist(tokens.token_ids[start : start + IDS_AT_ONCE])
        del tokens  # The client may read slowly, and the array takes a tenth of the memory of the list of ids.
        reply = {"count": len(ids), "max_model_len": info.max_model_len, "tokens": long_id_list(ids)}
        if body.return_token_strs:
            context.memory.grow(TOKEN_TEXT_BYTES * len(ids))
            texts = [list(map(token_text, pieces)) async for pieces in fetch_token_bytes(ids, context.engine, info)]
            reply["token_strs"] = LongList(texts)
        await context.writer.send_json(reply)

    async def _detokenize(self, request: Request, context: RequestContext) -> None:
        body = await self._read_body(request, context, read_detokenize)
        await unless_disconnected(request, self._send_text(body, context))

    async def _send_text(self, body: DetokenizeBody, context: RequestContext) -> None:
        info = await context.engine.info(body.model)
        parts = []
        async for pieces in fetch_token_bytes(body.token_ids, context.engine, info):
            parts.append(b"".join(pieces))
            context.memory.grow(len(parts[-1]))
        await context.writer.send_json({"prompt": LongText(codecs.iterdecode(parts, "utf-8", errors="replace"))})

    async def _tokenizer_info(self, request: Request, context: RequestContext) -> None:
        await context.writer.send_json(tokenizer_info(await context.engine.info(request.query_params.get("model"))))

    async def _models(self, request: Request, context: RequestContext) -> None:
        if name := request.path_params.get("name"):
            await context.writer.send_json(model_object(name, await context.engine.info(name)))
            return
        while (health := await context.engine.health()).state == "loading":
            if await request.is_disconnected():  # A client may give up while the model is loading.
                return
            await asyncio.sleep(LOADING_POLL_SECONDS)
        models = [model_object(name, info) for info in health.engines for name in info.names]
        await context.writer.send_json({"object": "list", "data": models, "has_more": False})

    async def _live(self, request: Request, context: RequestContext) -> None:
        """Engines restart their own crashed processes, so the server needs a restart only if every engine failed."""
        live = (await self._submitter.engine.health()).state != "failed"
        await context.writer.send_json_with_status(200 if live else 503, {"live": live})

    async def _health(self, request: Request, context: RequestContext) -> None:
        health = await self._submitter.engine.health()
        body: Json = {"healthy": health.healthy, "state": health.state}
        if name := request.query_params.get("model"):
            if name not in health.models:  # This route needs no API key, so the error must not list the models.
                raise RequestError(
                    "model: no model has this as its first name. An alias is not accepted here.",
                    field="model",
                    reason="model_not_found",
                )
            body = {"healthy": health.models[name] == "ready", "state": health.models[name]}
        elif len(health.models) > 1:
            with contextlib.suppress(RequestError):  # Only a caller who may list the models gets their names.
                self._access.identify(request, "/v1/models")
                body["models"] = health.models
        await context.writer.send_json_with_status(200 if body["healthy"] else 503, body)

    async def _version(self, request: Request, context: RequestContext) -> None:
        await context.writer.send_json({"version": version("chairlift")})

    async def _metrics(self, request: Request, context: RequestContext) -> None:
        health = await self._submitter.engine.health(metrics=True)
        await context.writer.send_bytes(health.metrics.encode() + self.access_log.metrics(), PROMETHEUS_TEXT)


def model_object(name: str, info: EngineInfo) -> Json:
    """OpenAI's, Anthropic's and vLLM's clients all ask the same route, so the object has the fields of each."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "chairlift"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    parent = info.model if name in info.adapters else None
    return {**openai, **anthropic, "max_model_len": info.max_model_len, "root": info.model, "parent": parent}


async def unless_disconnected(request: Request, answer: Coroutine[Any, Any, None]) -> None:
    """Runs `answer`, and cancels it if the client leaves. Cancelling aborts the call's requests in the engine."""
    answering = asyncio.create_task(answer)
    disconnected = asyncio.ensure_future(request.receive())  # After the body, the only ASGI message is a disconnect.
    try:
        await asyncio.wait([answering, disconnected], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnected.cancel()
        answering.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await answering
