"""The whole engine, through its actors and its client, with random weights at published shapes."""

import hashlib
import itertools
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import uvloop

from chairlift import AsyncClient, RequestError, launch
from chairlift.bin.load_generator import job_options, measure
from chairlift.engine.benchmark.limits import Rates, roofline_seconds
from chairlift.engine.benchmark.workloads import WORKLOADS, Job, WorkloadRng, poisson
from chairlift.engine.model.dense_formats import DenseFormats
from chairlift.engine.runner.startup import start_runner
from chairlift.engine.settings import Settings
from chairlift.engine.tracing.summary import summarise
from chairlift.engine.tracing.trace import Trace
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.kernels.gpu.kernel_set import GpuKernels
from tests.gpu_check import reference
from tests.gpu_check.card import DTYPE, release_memory, sized
from tests.gpu_check.cases import Figure
from tests.gpu_check.compiling import compile_launches
from tests.gpu_check.models import saved_adapter, saved_model
from tests.support.engines import ON_GPU, TRITON, random_prompt

TOY_SETTINGS = {"dtype": "float16", "max_num_seqs": 4, "max_num_batched_tokens": 32, "kv_cache_tokens": 512}
COMMON_SETTINGS = {"device": TRITON} | sized({}, toy=TOY_SETTINGS)
COMPILING_CACHE_TOKENS = sized(32_768, toy=512)
PROMPT_LENGTHS = sized([1, 33, 700, 5000], toy=[3, 35])  # The longest is cut into chunks.
ANSWER_LENGTH = sized(32, toy=3)
TOP_LOGPROBS = 20  # Of each position, that are compared.
MAX_COMPARED_NAMES = 2
LOG_FLUSH_SECONDS = 0.6


class Setup(NamedTuple):
    """An engine's settings, and what it is sent."""

    models: list[str]
    workloads: list[str]
    label: str = ""  # What sets it apart from the plain setup of its models.
    is_compared: bool = False  # Whether its answers are compared with transformers'.
    speculate: bool = False  # Random weights repeat themselves, which flatters speculation.
    quantize: str | None = None
    draft: str | None = None
    adapters: int = 0
    options: dict = {}  # Of each request.  # noqa: RUF012

    @property
    def name(self):
        return case_name(" and ".join(self.models), self.label)


class Served(NamedTuple):
    """What answers to one model name."""

    folder: Path
    adapter: Path | None = None


def case_name(model, label=""):
    return f"engine {model} {label}".strip()


def serve(setup, context):
    """Requests take turns at the served names: the adapters if there are any, and otherwise the models."""
    folders = {name: saved_model(context, name) for name in setup.models}
    first = folders[setup.models[0]]
    adapters = {f"adapter-{index}": saved_adapter(first, index) for index in range(setup.adapters)}
    served = {name: Served(first, adapter) for name, adapter in adapters.items()}
    served = served or {name: Served(folder) for name, folder in folders.items()}
    settings = COMMON_SETTINGS | {"quantize": setup.quantize, "lora_modules": adapters or ()}
    if setup.draft:
        settings["draft_model"] = saved_model(context, setup.draft)

    began = time.perf_counter()
    for folder in folders.values():
        compile_engine(folder, settings)
    yield Figure("compiling", time.perf_counter() - began, "s")
    rates = rates_of(context.card, setup.quantize)  # Measured while the memory is free.
    release_memory()

    began = time.perf_counter()
    models = [{"model": folder, "served_model_name": name} for name, folder in folders.items()]
    with launch(models, log=context.scratch / "log", speculate=setup.speculate, **settings) as client:
        yield Figure("start with kernels cached", time.perf_counter() - began, "s")
        answers = {name: answer_prompts(client, name, setup.options) for name in served}  # This is also the warm-up.
        for workload in setup.workloads:
            yield from run_workload(context, client, setup, workload, served, rates)

    if setup.is_compared:
        for name, (folder, adapter) in list(served.items())[:MAX_COMPARED_NAMES]:
            model = reference.load_exact(context.card, folder, setup.quantize, adapter)
            yield from reference.compare_answers(name, model, answers[name])


def compile_engine(folder, settings):
    """Starts a runner in this process, once for these settings, only to learn which kernels the executor will need."""
    marker = folder.with_name("compiled-" + hashlib.sha256(repr((folder, settings)).encode()).hexdigest())
    if marker.exists():
        return
    checked = Settings.checked(model=folder, **settings | {"kv_cache_tokens": COMPILING_CACHE_TOKENS})
    with mock.patch.object(GpuKernels, "record", lambda kernels, operations: operations()):
        compile_launches([lambda: start_runner(read_checkpoint(folder), checked)])
    marker.touch()


def rates_of(card, quantize):
    return Rates(
        arithmetic="bfloat16",
        product_flops=card.flops,
        attention_flops=card.flops,
        bytes_per_s=card.bytes_per_s,
        weight_bytes=DenseFormats.chosen_by(DTYPE, quantize).layer_bytes,
    )


def answer_prompts(client, name, options):
    """A batch of prompts, and then one alone, since a single row has kernels of its own."""
    prompts = [random_prompt(length, seed=length) for length in PROMPT_LENGTHS]
    fixed = {"max_tokens": ANSWER_LENGTH, "ignore_eos": True, "logprobs": True, "top_logprobs": TOP_LOGPROBS}
    options = {"model": name, "temperature": 0, "seed": 0} | fixed | options
    answers = client.generate_many(prompts, progress=False, **options)
    for answer in answers:
        if isinstance(answer, RequestError):
            raise answer
    return [*answers, client.generate(random_prompt(8), **options)]


def jobs_of(workload, vocab_size):
    dice = WorkloadRng.of(workload, 0, vocab_size)
    if not ON_GPU:
        return [Job(dice.prompt(5), 3), Job(dice.prompt(5), 3, at=0.1 if workload == "poisson" else 0)]
    if workload == "long":
        return [Job(dice.prompt(8192), 64) for _ in range(8)]
    if workload == "poisson":
        return poisson([Job(dice.prompt(500), 200, temperature=0.7) for _ in range(200)], 50, dice)
    if workload.endswith(" streams"):
        return [Job(dice.prompt(128), 256, temperature=0.7) for _ in range(int(workload.split()[0]))]
    return WORKLOADS[workload](dice)


def send_jobs(endpoint, jobs, names, options):
    """The load generator's summary. The jobs take turns at the model names."""
    turns = itertools.cycle(names)

    async def send_all():
        async with AsyncClient(endpoint) as client:

            async def send(job):
                async for delta in client.stream(job.prompt, model=next(turns), **job_options(job) | options):
                    yield len(delta.token_ids)

            return await measure(jobs, send)

    result = uvloop.run(send_all())
    if result["failed"]:
        raise RuntimeError(result["first_error"])
    return result


def run_workload(context, client, setup, workload, served, rates):
    configs = [read_checkpoint(each.folder).config for each in served.values()]
    jobs = jobs_of(workload, min(config.vocab_size for config in configs))
    log = Path(client.info().log)
    time.sleep(LOG_FLUSH_SECONDS)
    log.unlink(missing_ok=True)  # So that it holds this workload alone.
    result = send_jobs(client.endpoint, jobs, served, setup.options)

    speed = result["output_tokens_per_s"]
    is_one_model = len(setup.models) == 1
    figure = Figure(workload, speed, "tokens/s")
    if is_one_model and workload != "poisson":
        figure.limit_share = roofline_seconds(jobs, configs[0], rates) / result["seconds"]
    if is_one_model and setup.label:
        figure.peers = context.times_earlier("plain", case_name(setup.models[0]), workload, speed)
    yield figure
    if workload in ("long", "poisson"):
        yield Figure(f"{workload} first token p99", result["first_token_ms"]["p99"], "ms")
        yield Figure(f"{workload} gap p99", result["gap_ms"]["p99"], "ms")

    time.sleep(LOG_FLUSH_SECONDS)
    summary = summarise(Trace.read(log))
    yield Figure(f"{workload} device idle", 100 * summary["idle_while_streaming_share"], "%")
    if setup.speculate:
        yield Figure(f"{workload} drafted", summary["drafted_tokens"], "tokens")
        yield Figure(f"{workload} drafted and accepted", summary["accepted_draft_tokens"], "tokens")


def serve_in_transformers(model, workload, measure_speed, context):
    folder = saved_model(context, model)
    jobs = jobs_of(workload, read_checkpoint(folder).config.vocab_size)
    speed = measure_speed(context.card, folder, jobs)
    yield Figure(
        workload, speed, "tokens/s", peers=context.times_earlier("Chairlift", case_name(model), workload, speed)
    )
