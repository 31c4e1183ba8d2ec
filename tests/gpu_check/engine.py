"""The whole engine, through its actors and its client, with random weights at published shapes."""

import contextlib
import functools
import gc
import tempfile
import time
from pathlib import Path

import torch
import transformers
import uvloop

from chairlift import launch
from chairlift.bin.load_generator import measure, over_zeromq
from chairlift.engine.benchmark.limits import Rates, least_seconds
from chairlift.engine.benchmark.workloads import WORKLOADS, Dice, Job, poisson
from chairlift.engine.tracing.summary import summarise
from chairlift.engine.tracing.trace import Trace
from chairlift.engine.weights.checkpoint import read_checkpoint
from tests.gpu_check.card import Figure
from tests.support.engines import ON_GPU, TRITON
from tests.support.shapes import SHAPES, save_random

DEFAULT_CASES = {"qwen3-0.6b": ["start", "offline", "long", "poisson"], "llama-3.2-1b": ["single"]}
ALL_CASES = ["start", "offline", "single", "long", "poisson"]
PLAIN = {"speculate": False}  # Random weights repeat themselves, which would flatter speculation.
VARIANTS = {"int8": PLAIN | {"quantize": "int8"}, "speculation at its best": {"speculate": True}}
TOY_SETTINGS = {"dtype": "float16", "max_num_seqs": 4, "max_num_batched_tokens": 32, "kv_cache_tokens": 512}


def cases(card, options):
    chosen = dict.fromkeys(["qwen3-0.6b", "llama-3.2-1b", "llama-3.1-8b"], ALL_CASES) if options.full else DEFAULT_CASES
    for shape, names in (chosen if ON_GPU else {"toy": ALL_CASES}).items():
        with contextlib.ExitStack() as cleanup:
            bench = Bench(card, shape, cleanup)
            for name in names:
                yield f"{shape} {name}", bench.start if name == "start" else functools.partial(bench.serve, name)
            for variant in VARIANTS if "single" in names and (options.full or not ON_GPU) else ():
                yield f"{shape} single with {variant}", functools.partial(bench.vary, variant)
            for name in ["single", *["offline"] * (options.full or not ON_GPU)]:
                if name in names:
                    yield f"{shape} {name} beside transformers", functools.partial(bench.beside_transformers, name)


def workload(name, vocab_size):
    dice = Dice.of(name, 0, vocab_size)
    if not ON_GPU:
        return [Job(dice.prompt(5), 2, at=0.1 * index * (name == "poisson")) for index in range(2)]
    if name == "long":
        return [Job(dice.prompt(8192), 64) for _ in range(8)]
    if name == "poisson":
        return poisson([Job(dice.prompt(500), 200, temperature=0.7) for _ in range(200)], 50, dice)
    return WORKLOADS[name](dice)


class Bench:
    """The files and the engine are made when a case first needs them."""

    def __init__(self, card, shape, cleanup):
        self._card, self._name, self._shape, self._cleanup = card, shape, SHAPES[shape], cleanup
        self._client, self._speeds, self._settings = None, {}, PLAIN
        cleanup.callback(self._stop)

    @functools.cached_property
    def _folder(self):
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        return save_random(folder, self._name, self._card.device.where)

    def start(self):
        for case in ("first", "with kernels cached"):
            yield Figure(case, self._launch(), "s")

    def serve(self, name):
        jobs = workload(name, self._shape["vocab_size"])
        if not self._client:
            self._launch()
        log = Path(self._client.info().log)
        log.unlink(missing_ok=True)  # So that it holds this workload alone.
        result = uvloop.run(self._measure(jobs))
        if result["failed"]:
            raise RuntimeError(result["first_error"])
        self._speeds[name] = result["output_tokens_per_s"]
        share = None if name == "poisson" else self._limit_seconds(jobs) / result["seconds"]
        yield Figure("", result["output_tokens_per_s"], "tokens/s", share)
        if name in ("long", "poisson"):
            yield Figure("first token p99", result["first_token_ms"]["p99"], "ms")
            yield Figure("gap p99", result["gap_ms"]["p99"], "ms")
        time.sleep(0.6)  # The log is written in batches.
        yield Figure("device idle", 100 * summarise(Trace.read(log))["idle_while_streaming_share"], "%")

    def vary(self, variant):
        plain, self._settings = dict(self._speeds), VARIANTS[variant]
        self._stop()
        try:
            figure = next(self.serve("single"))
        finally:
            self._stop()
            self._speeds, self._settings = plain, PLAIN
        yield figure._replace(times_peer=plain.get("single") and figure.value / plain["single"], peer="plain")

    def beside_transformers(self, name):
        """`generate_batch` has one length for all requests, so it gets the mean, and runs after a warm-up."""
        if name not in self._speeds:
            yield from self.serve(name)
        self._stop()
        jobs, where = workload(name, self._shape["vocab_size"]), self._card.device.where
        model = transformers.AutoModelForCausalLM.from_pretrained(self._folder, dtype=self._card.dtype).to(where)
        sampling = {"do_sample": True, "temperature": jobs[0].temperature, "top_k": 0} if jobs[0].temperature else {}
        small = {"continuous_batching_config": transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)}
        for prompts, length in (
            ([[1, 2]], 2),
            ([j.prompt for j in jobs], sum(j.max_tokens for j in jobs) // len(jobs)),
        ):
            config = transformers.GenerationConfig(max_new_tokens=length, eos_token_id=-1, pad_token_id=0, **sampling)
            results = model.generate_batch(prompts, config, **{} if ON_GPU else small).values()
        seconds = max(each.lifespan[1] for each in results) - min(each.lifespan[0] for each in results)
        speed = sum(len(each.generated_tokens) for each in results) / seconds
        yield Figure("", self._speeds[name], "tokens/s", None, self._speeds[name] / speed, "generate_batch")

    def _launch(self):
        self._stop()
        folder, _ = self._folder, (self._card.flops, self._card.bytes_per_s)  # Measured while the memory is free.
        gc.collect()
        torch.cuda.empty_cache()
        began = time.perf_counter()
        self._client = launch(
            folder, device=TRITON, log=folder / "log", **self._settings | ({} if ON_GPU else TOY_SETTINGS)
        )
        return time.perf_counter() - began

    def _stop(self):
        if self._client:
            self._client.close()
        self._client = None

    async def _measure(self, jobs):
        async with over_zeromq(self._client.endpoint, {}) as (send, _):
            return await measure(jobs, send)

    def _limit_seconds(self, jobs):
        card, weight_bytes = self._card, 1 if self._settings.get("quantize") else 2
        rates = Rates("bfloat16", card.flops, card.flops, card.bytes_per_s, weight_bytes)
        return least_seconds(jobs, read_checkpoint(self._folder).config, rates)
