"""Sends a workload to a server, through our client or to any OpenAI-compatible URL, and times each token."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any, NamedTuple

import msgspec

from chairlift.actors.client.clients import AsyncClient
from chairlift.engine.benchmark.conversations import AgentTurn, Conversation
from chairlift.engine.benchmark.workloads import ORDINARY_IDS, Job, Workload
from chairlift.engine.errors import ChairliftError, RequestError
from chairlift.engine.tracing.statistics import Timing, summarise_timings

CONNECT_SECONDS = 10

# A `Job` is a request whose prompt is token ids. An `AgentTurn` is a chat request with tools, in a conversation.
Send = Callable[[Job | AgentTurn], AsyncIterator[int]]
"""Sends one request, and yields the number of new tokens in each streamed piece of its answer."""


class BenchTarget(NamedTuple):
    send: Send
    vocab_size: int


async def measure(jobs: Workload, send: Send) -> dict[str, Any]:
    """An open loop: each job or conversation begins at its own time, whether or not the earlier ones have finished."""
    start = time.perf_counter()
    timings = []

    def now() -> float:
        return time.perf_counter() - start

    async def timed_request(job: Job | AgentTurn, at: float) -> None:
        timing = Timing(sent=at)
        timings.append(timing)
        await asyncio.sleep(at - now())
        try:
            async for tokens in send(job):
                timing.delta_times.append(now())
                timing.tokens += tokens
        except RequestError as error:
            timing.error = str(error)

    async def converse(conversation: Conversation) -> None:
        at = conversation.at
        for turn in conversation.turns:
            await timed_request(turn, at)
            at = now() + turn.pause

    await asyncio.gather(*(timed_request(job, job.at) if isinstance(job, Job) else converse(job) for job in jobs))
    return summarise_timings(timings, now())


def job_options(job: Job | AgentTurn) -> dict[str, Any]:
    if isinstance(job, AgentTurn):  # `ignore_eos` is left out, because llama.cpp refuses it together with tools.
        return {"max_tokens": job.max_tokens, "temperature": 0.0, "tools": job.tools}
    options = {"max_tokens": job.max_tokens, "temperature": job.temperature, "ignore_eos": True}
    if job.priority:  # Another server may refuse the field.
        options["priority"] = job.priority
    return options


@contextlib.asynccontextmanager
async def over_zeromq(endpoint: str, options: dict[str, Any]) -> AsyncIterator[BenchTarget]:
    """`options` are added to every request."""
    async with AsyncClient(endpoint) as client:

        async def send(job: Job | AgentTurn) -> AsyncIterator[int]:
            prompt = job.messages if isinstance(job, AgentTurn) else job.prompt
            async for delta in client.stream(prompt, **(job_options(job) | options)):
                yield len(delta.token_ids)

        info = await client.info(options.get("model"))
        yield BenchTarget(send, info.vocab_size)


@contextlib.asynccontextmanager
async def over_http(url: str, options: dict[str, Any]) -> AsyncIterator[BenchTarget]:
    """`options` are added to every request."""
    import aiohttp  # Slow to import.

    root = url.rstrip("/").removesuffix("/v1")
    key = os.environ.get("CHAIRLIFT_KEY")
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
    )
    async with session:
        try:
            async with session.get(f"{root}/v1/models", raise_for_status=True) as response:
                models = await response.json()
            model = models["data"][0]["id"]
        except (aiohttp.ClientError, LookupError) as error:
            raise ChairliftError(f"No OpenAI-compatible server answers at {url}: {error}") from None

        async def send(job: Job | AgentTurn) -> AsyncIterator[int]:
            body = {"model": model, "top_p": 1.0, "stream": True, **job_options(job), **options}
            body["stream_options"] = {"include_usage": True}
            if isinstance(job, AgentTurn):
                route = "chat/completions"
                body["messages"] = job.messages
            else:
                route = "completions"
                body["prompt"] = job.prompt
            try:
                async with session.post(f"{root}/v1/{route}", json=body) as response:
                    if response.status != 200:
                        raise RequestError(f"HTTP {response.status}: {await response.text()}")
                    async for tokens in count_tokens(response.content):
                        yield tokens
            except aiohttp.ClientError as error:
                raise RequestError(str(error), "unavailable") from None

        yield BenchTarget(send, vocab_size=ORDINARY_IDS.stop)  # A safe guess, as the API does not tell the size.


async def count_tokens(lines: AsyncIterable[bytes]) -> AsyncIterator[int]:
    """Each server-sent chunk counts as one token. The usage at the end corrects the total."""
    tokens_so_far = 0
    async for line in lines:
        if not line.startswith(b"data: {"):
            continue
        chunk = msgspec.json.decode(line.removeprefix(b"data: "))
        if chunk.get("error"):
            raise RequestError(str(chunk["error"]))
        usage = chunk.get("usage") or {}
        total = usage.get("completion_tokens", tokens_so_far + 1)
        if chunk.get("choices") or total != tokens_so_far:
            yield total - tokens_so_far
            tokens_so_far = total
