"""A healthy tenant's streams beside a noisy tenant, and through the death of a text actor.

The times go to the report of `bin/soak`, which fails if one is over its limit.
"""

import asyncio
import json
import os
import resource
import signal
import sys
import time
from itertools import pairwise

import aiohttp
import numpy as np
import psutil
import pytest

from chairlift import AsyncClient, launch
from chairlift.actors.runtime.keys import add_key
from chairlift.engine.scheduling.pacing import DEFAULT_GAP_SECONDS
from chairlift.engine.settings import DEFAULT_MODEL
from tests.soak.conftest import SOAKING, slow_unless_soaking
from tests.support.neighbour import deaths
from tests.support.processes import ROOT, logged, pid_of
from tests.support.vision import save_idefics3

MEMORY_BOUND = 2 << 30  # As `docs/reliability.md` states it: beyond the engine at rest, and the KV cache.
OPTIONS = {"max_tokens": 400, "seed": 1, "ignore_eos": True}


def cap_memory(processes):
    """Past this, an allocation fails, and so its actor or its request does."""
    for process in processes:
        cap = process.memory_info().data + MEMORY_BOUND
        process.rlimit(resource.RLIMIT_DATA, (cap, cap))


@slow_unless_soaking
@pytest.mark.parametrize("model", ["tiny", DEFAULT_MODEL] if SOAKING else ["tiny"])
async def test_a_noisy_neighbour_costs_a_healthy_tenant_no_stream_and_memory_stays_bounded(
    model, tmp_path, size, report_time
):
    """The tiny model has a vision tower, so its noisy tenant also sends images."""

    async def over_zeromq():
        async for delta in client.stream("Hello", **OPTIONS):
            yield delta.token_ids

    async def over_http():
        body = {"prompt": "Hello", "stream": True, "return_token_ids": True} | OPTIONS
        async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])["choices"][0]["token_ids"]

    async def keep_streaming(stream):
        while noisy.returncode is None:
            arrivals = [(time.monotonic(), tokens) async for tokens in stream()]
            assert [token for _, tokens in arrivals for token in tokens] == twin.token_ids
            gaps.extend((later, later - earlier) for (earlier, _), (later, _) in pairwise(arrivals))

    async def follow_noise():
        async for line in noisy.stdout:
            phases.append((time.monotonic(), *json.loads(line)))
        assert await noisy.wait() == 0

    async def watch_memory():
        while noisy.returncode is None:
            memory.append((time.monotonic(), sum(process.memory_info().rss for process in processes)))
            await asyncio.sleep(0.05)

    healthy_key, noisy_key = (add_key(tmp_path / "keys.json", name) for name in ("healthy", "noisy"))
    settings = {"bind": "tcp://127.0.0.1:*", "http": "127.0.0.1:0", "keys": tmp_path / "keys.json"}
    gaps, memory, phases = [], [], []
    is_tiny = model == "tiny"
    weights = save_idefics3(tmp_path / "model", max_position_embeddings=32_768) if is_tiny else model
    with launch(weights, device="cpu", kv_cache_tokens=32_768, **settings) as engine:
        processes = [psutil.Process(engine.pid), *psutil.Process(engine.pid).children()]
        twin = engine.generate("Hello", **OPTIONS)
        at_rest = sum(process.memory_info().rss for process in processes)
        cap_memory(processes)
        context = min(engine.info().max_model_len, 16_384)
        arguments = [engine.url, engine.endpoint, noisy_key, str(context), size("2", "10"), *["--images"] * is_tiny]
        noisy = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "tests.soak.noisy_neighbour", *arguments, cwd=ROOT, stdout=asyncio.subprocess.PIPE
        )
        try:
            await noisy.stdout.readline()
            phases.append((time.monotonic(), "", {}))
            async with (
                AsyncClient(engine.endpoint, key=healthy_key) as client,
                aiohttp.ClientSession(engine.url, headers={"Authorization": f"Bearer {healthy_key}"}) as session,
            ):
                streams = [keep_streaming(over_zeromq), keep_streaming(over_http)]
                await asyncio.gather(follow_noise(), watch_memory(), *streams)
        finally:
            if noisy.returncode is None:
                noisy.kill()
        assert deaths(engine) == []
        cache_bytes = 0 if is_tiny else 32_768 * 23_040  # Its pages are first touched during the run.

    print(f"\n{model}: healthy gaps in ms (p99, longest), memory above rest in MiB, and the noisy tenant's statuses")
    for (began, _, _), (ended, kind, outcomes) in pairwise(phases):
        within = [1e3 * gap for at, gap in gaps if began < at <= ended] or [0]
        peak = max((size for at, size in memory if began < at <= ended), default=at_rest) - at_rest
        print(f"{kind:12} {np.percentile(within, 99):5.0f} {max(within):5.0f} {peak >> 20:5} {outcomes}")
        assert set(outcomes) <= {"200", "400", "413", "429", "hung up"}
    p99 = np.percentile([gap for _, gap in gaps], 99)
    peak = max(size for _, size in memory) - at_rest
    print(f"{'all':12} {1e3 * p99:5.0f} {1e3 * max(gap for _, gap in gaps):5.0f} {peak >> 20:5}")
    assert peak < MEMORY_BOUND + cache_bytes
    report_time(f"the healthy tenant's p99 gap with {model}", p99, limit=2 * DEFAULT_GAP_SECONDS)


@slow_unless_soaking
async def test_a_killed_text_actor_pauses_long_streams_briefly_and_costs_no_computation(tiny, size, report_time):
    async def read(number):
        async for _ in client.stream(prompts[number], max_tokens=8000 - context, ignore_eos=True):
            arrivals[number].append(time.monotonic())

    async def all_have_advanced():
        counts = [len(each) for each in arrivals]
        while not all(len(each) > count + 5 for each, count in zip(arrivals, counts, strict=True)):
            assert not any(reader.done() for reader in readers)
            await asyncio.sleep(0.01)

    context = size(400, 4000)
    prompts = [[100 + number] * context for number in range(8)]
    arrivals = [[] for _ in prompts]
    pauses = {"tokenizer": [], "detokenizer": []}
    # Without the prefix cache, any request that was submitted again would show.
    with launch(size(tiny, DEFAULT_MODEL), device="cpu", prefix_cache=False, speculate=False) as engine:
        log = engine.info().log
        async with AsyncClient(engine.endpoint) as client:
            readers = [asyncio.create_task(read(number)) for number in range(8)]
            await all_have_advanced()
            for actor in [*pauses] * size(1, 5):
                pid = pid_of(log, actor)
                killed_at = time.monotonic()
                os.kill(pid, signal.SIGKILL)
                while pid_of(log, actor) == pid or not (await client.health()).healthy:
                    await asyncio.sleep(0.1)
                await all_have_advanced()
                after = [
                    (one, next_one) for each in arrivals for one, next_one in pairwise(each) if next_one > killed_at
                ]
                pauses[actor].append(round(max(next_one - one for one, next_one in after), 2))
            for reader in readers:
                reader.cancel()
    assert len(logged(log, "request_admitted")) == 8
    print(f"\nThe longest pause of 8 streams at {context} tokens, in seconds, for each kill: {pauses}")
    report_time("the longest pause after a text actor was killed", max(map(max, pauses.values())), limit=1)
