"""Puts a workload on a server, through our client or through any OpenAI-compatible URL, and times each token."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec

from chairlift.actors.client.clients import AsyncClient
from chairlift.engine.benchmark.workloads import END_ID, Job
from chairlift.engine.errors import ChairliftError, RequestError
from chairlift.engine.tracing.statistics import Timing, summarise_timings

Send = Callable[[Job], AsyncIterator[int]]
"""Sends a job, and yields a count of new tokens at each delta."""


async def measure(jobs: list[Job], send: Send) -> dict[str, Any]:
    start = time.perf_counter()

    async def one(job: Job) -> Timing:
        timing = Timing(job.at)
        await asyncio.sleep(job.at - (time.perf_counter() - start))
        try:
            async for count in send(job):
                timing.deltas.append(time.perf_counter() - start)
                timing.tokens += count
        except RequestError as error:
            timing.error = str(error)
        return timing

    timings = await asyncio.gather(*map(one, jobs))
    return summarise_timings(timings, time.perf_counter() - start)


@contextlib.asynccontextmanager
async def over_zeromq(endpoint: str, options: dict[str, Any]) -> AsyncIterator[tuple[Send, int]]:
    """Gives the sender and the size of the vocabulary."""

    async def send(job: Job) -> AsyncIterator[int]:
        async for delta in client.stream(job.prompt, **job_options(job) | options):
            yield len(delta.token_ids)

    async with AsyncClient(endpoint) as client:
        yield send, (await client.info()).vocab_size


@contextlib.asynccontextmanager
async def over_http(url: str, options: dict[str, Any]) -> AsyncIterator[tuple[Send, int]]:
    import aiohttp  # Slow to import.

    base = url.rstrip("/").removesuffix("/v1")

    async def send(job: Job) -> AsyncIterator[int]:
        body = {"model": model, "prompt": job.prompt, "top_p": 1.0, "stream": True, **job_options(job), **options}
        counted = 0
        try:
            body["stream_options"] = {"include_usage": True}
            async with session.post(f"{base}/v1/completions", json=body) as response:
                if response.status != 200:
                    raise RequestError(f"HTTP {response.status}: {await response.text()}")
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        chunk = msgspec.json.decode(line[6:])
                        if chunk.get("error"):
                            raise RequestError(str(chunk["error"]))
                        # A chunk may hold several tokens, which only the usage at the end reveals.
                        total = (chunk.get("usage") or {}).get("completion_tokens", counted + 1)
                        if chunk.get("choices") or total != counted:
                            yield total - counted
                            counted = total
        except aiohttp.ClientError as error:
            raise RequestError(str(error), "unavailable") from None

    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("CHAIRLIFT_KEY")) else {}
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(sock_connect=10)
    ) as session:
        try:
            async with session.get(f"{base}/v1/models", raise_for_status=True) as response:
                model = (await response.json())["data"][0]["id"]
        except (aiohttp.ClientError, LookupError) as error:
            raise ChairliftError(f"No OpenAI-compatible server answers at {url}: {error}") from None
        yield send, END_ID


def job_options(job: Job) -> dict[str, Any]:
    options = {"max_tokens": job.max_tokens, "temperature": job.temperature, "ignore_eos": True}
    return options | ({"priority": job.priority} if job.priority else {})
