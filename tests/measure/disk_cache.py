"""Measures the prefix cache on disk. Every engine here uses a temporary folder.

Usage: python -m tests.measure.disk_cache COMMAND --help
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import typer

from chairlift import AsyncClient, launch
from chairlift.bin.load_generator import measure, over_http, over_zeromq
from chairlift.engine.benchmark.workloads import WORKLOADS, WorkloadRng
from chairlift.engine.disk_cache.encryption import FileKey
from chairlift.engine.disk_cache.folder import INCOMING, BoundedFolder
from chairlift.engine.disk_cache.location import temporary_cache
from chairlift.engine.settings import DEFAULT_MODEL
from tests.support.processes import eventually, logged, pid_of

app = typer.Typer(add_completion=False)
LLAMA_PORT = 8131
LLAMA_SLOTS = 4  # One for each of the `agent` workload's conversations.


def random_prompt(length, seed):
    return random.Random(seed).choices(range(1000, 20_000), k=length)


def first_token(client, prompt):
    """The seconds to the first token, and the answer."""
    began = time.perf_counter()
    answer = client.generate(prompt, max_tokens=1, temperature=0, logprobs=True)
    return time.perf_counter() - began, answer


@app.command()
def restart(model: str = DEFAULT_MODEL, tokens: int = 4000, rounds: int = 3):
    """The first token of a prompt: computed, and then as the first request of a new server."""
    prompt = random_prompt(tokens, seed=0)
    with temporary_cache() as cache:
        with launch(model, **cache) as client:
            first_token(client, [1, 2, 3])
            computing_seconds, computed = first_token(client, prompt)
        print(f"computed: {computing_seconds:.2f} s", flush=True)
        for _ in range(rounds):
            with launch(model, **cache) as client:
                seconds, answer = first_token(client, prompt)
            assert answer.logprobs == computed.logprobs
            hits = f"{answer.usage.disk_cached_tokens} tokens from the disk"
            print(f"{hits}: {seconds:.3f} s, {computing_seconds / seconds:.1f} times sooner", flush=True)


@app.command()
def cost(model: str = DEFAULT_MODEL, workload: str = "long", pairs: int = 5):
    """A workload's speed with the cache on disk, as a share of its speed without. The two engines take turns."""

    async def seconds_of(client, seed):
        async with over_zeromq(client.endpoint, {}) as server:
            rng = WorkloadRng.of(workload, seed, server.vocab_size)
            return (await measure(WORKLOADS[workload](rng), server.send))["seconds"]

    with temporary_cache() as cache, launch(model, **cache) as writing, launch(model, prefix_cache_gb=0) as plain:
        shares = []
        for client in (writing, plain):
            first_token(client, random_prompt(300, seed=0))
        for seed in range(pairs):
            order = [writing, plain][:: (-1) ** seed]
            seconds = {client: asyncio.run(seconds_of(client, seed)) for client in order}
            shares.append(seconds[plain] / seconds[writing])
            print(f"{seconds[plain]:.3f} s without, {seconds[writing]:.3f} s with: {shares[-1]:.1%}", flush=True)
        files = Path(cache["prefix_cache_dir"]).glob("*/*.kv")
        written = sum(path.stat().st_size for path in files if path.name != INCOMING)
    print(f"{workload}: median {statistics.median(shares):.1%}, with {written / 1e6:.0f} MB written")


@app.command()
def kill(model: str = DEFAULT_MODEL, streams: int = 8, tokens: int = 4000):
    """The longest pause of streams with different prompts, when their executor is killed."""

    async def pauses(client, log):
        times = [[] for _ in range(streams)]

        async def stream(index):
            async for _ in connection.stream(random_prompt(tokens, index), max_tokens=200, ignore_eos=True):
                times[index].append(time.time())

        async with AsyncClient(client.endpoint) as connection:
            running = asyncio.gather(*map(stream, range(streams)))
            while min(map(len, times)) < 10:
                await asyncio.sleep(0.01)
            os.kill(pid_of(log, "executor"), signal.SIGKILL)
            await running
        return [max(later - earlier for earlier, later in itertools.pairwise(each)) for each in times]

    with temporary_cache() as cache, tempfile.NamedTemporaryFile() as log:
        with launch(model, log=log.name, **cache) as client:
            for index in range(streams):  # So that all the streams begin together.
                first_token(client, random_prompt(tokens, index))
            longest = asyncio.run(pauses(client, log.name))
        start = logged(log.name, "engine_ready")[-1]["ts"] - logged(log.name, "actor_died")[-1]["ts"]
    print(f"the executor's start: {start:.2f} s; the pauses: {min(longest):.2f} to {max(longest):.2f} s")


@app.command()
def scale(model: str = DEFAULT_MODEL, rounds: int = 3):
    """The time to start, and to look a block up, with 100 and with 100,000 files in the folder."""
    with temporary_cache() as small, temporary_cache() as large:
        caches = {100: small, 100_000: large}
        folders = {count: BoundedFolder(Path(cache["prefix_cache_dir"]), 0) for count, cache in caches.items()}
        for count, folder in folders.items():
            folder.path.mkdir(mode=0o700)
            for number in range(count):
                (folder.path / f"{block_name(number)}.kv").touch()
        os.sync()
        for round_number in range(rounds):
            for count, folder in folders.items():
                began = time.perf_counter()
                with launch(model, **caches[count]):
                    start_seconds = time.perf_counter() - began
                absent = range(-1 - 1000 * round_number, -1001 - 1000 * round_number, -1)
                hit, miss = (look_up_seconds(folder, each) for each in (random.choices(range(count), k=1000), absent))
                print(f"{count} files: start {start_seconds:.2f} s, hit {1e6 * hit:.1f} µs, miss {1e6 * miss:.1f} µs")


def block_name(number):
    return FileKey.of_block(b"key", rank=0, group=0, prefix_hash=str(number).encode()).name


def look_up_seconds(folder, numbers):
    began = time.perf_counter()
    for number in numbers:
        folder.contains(block_name(number))
    return (time.perf_counter() - began) / len(numbers)


@app.command()
def agent(model: str = DEFAULT_MODEL, llama_server: str = "", turns: int = 6):
    """`bench agent` with a restart after half of its turns. With --llama-server, the model must be a GGUF file."""
    conversations = WORKLOADS["agent"](WorkloadRng.of("agent", 0, 20_000))

    def send(url, first, end):
        async def run():
            async with over_http(url, {}) as server:
                return await measure(
                    [each._replace(turns=each.turns[first:end]) for each in conversations], server.send
                )

        result = asyncio.run(run())
        assert not result["failed"], result["first_error"]
        waits = result["first_token_ms"]
        times = f"{result['seconds']:.1f} s, first token p50 {waits['p50']:.0f} ms, max {waits['max']:.0f} ms"
        print(f"turns {first + 1} to {end}: {times}", flush=True)

    with temporary_cache() as cache:
        for first, end in [(0, turns // 2), (turns // 2, turns)]:
            if llama_server:
                with llama_cpp(llama_server, model, cache["prefix_cache_dir"], restores=first > 0) as url:
                    send(url, first, end)
            else:
                with launch(model, http="127.0.0.1:0", **cache) as client:
                    send(client.url, first, end)


@contextlib.contextmanager
def llama_cpp(program, model, slot_folder, restores):
    """llama.cpp's server, whose slots are restored from their files at its start, or else saved at its end."""
    url = f"http://127.0.0.1:{LLAMA_PORT}"
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", LLAMA_PORT, "--slot-save-path", slot_folder]
    command += ["-t", len(os.sched_getaffinity(0)), "-fa", "on", "-np", LLAMA_SLOTS, "-c", 6144 * LLAMA_SLOTS]

    def is_ready():
        assert process.poll() is None, "llama.cpp's server has ended"
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return True

    def move_slots(action):
        began = time.perf_counter()
        for slot in range(LLAMA_SLOTS):
            body = json.dumps({"filename": f"slot-{slot}"}).encode()
            urllib.request.urlopen(f"{url}/slots/{slot}?action={action}", body).close()
        print(f"{action} the slots: {time.perf_counter() - began:.2f} s", flush=True)

    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_ready)
            if restores:
                move_slots("restore")
            yield url
            if not restores:
                move_slots("save")
        finally:
            process.terminate()


if __name__ == "__main__":
    app()
