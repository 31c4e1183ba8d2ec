"""`chairlift bench`: sends workloads to a server, and reports throughput and latency."""

import contextlib
import secrets
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
import uvloop

from chairlift.actors.runtime.downloads import find_model
from chairlift.actors.runtime.subprocesses import python_module
from chairlift.bin.flags import Connect, Flags, Json, Model, model_option, open_client
from chairlift.bin.load_generator import BenchTarget, measure, over_http, over_zeromq
from chairlift.bin.terminal import print_json, print_table, say, show
from chairlift.engine.benchmark.kept_weights import kept_weights
from chairlift.engine.benchmark.limits import Rates, roofline_seconds
from chairlift.engine.benchmark.traffic import Arrival, at_rate, read_traffic
from chairlift.engine.benchmark.workloads import (
    CHAT_TEMPERATURE,
    WORKLOADS,
    Job,
    Workload,
    WorkloadRng,
    cache_filling_jobs,
    poisson,
    replay,
)
from chairlift.engine.disk_cache.location import temporary_cache
from chairlift.engine.errors import ChairliftError
from chairlift.engine.vllm_flags import as_object
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.engine.weights.text_files import read_json

Result = dict[str, Any]
Connection = contextlib.AbstractAsyncContextManager[BenchTarget]
Roofline = Callable[[list[Job]], float]  # Gives the fewest seconds in which this machine could run some jobs.

DEFAULT_WORKLOADS = ["single", "chat"]
DESCRIPTIONS = "; ".join(f"{name} ({make.__doc__})" for name, make in WORKLOADS.items())
WORKLOADS_HELP = f"Traffic files, or: {DESCRIPTIONS}. Default: {' '.join(DEFAULT_WORKLOADS)}."
THIS_RUN = "this run"
TABLE_HEADER = ["workload", "tokens/s", "of limit", "first token ms: p50", "p99", "max", "gap ms: p50", "p99", "max"]


def bench(
    context: typer.Context,
    workloads: Annotated[list[str] | None, typer.Argument(help=WORKLOADS_HELP, show_default=False)] = None,
    connect: Connect = None,
    model: Model = None,
    url: Annotated[str | None, typer.Option(help="Drive this OpenAI-compatible server instead.")] = None,
    rate: Annotated[list[float] | None, typer.Option(min=1e-6, help="Requests a second. Repeat it to sweep.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Send only the first requests.")] = None,
    options: Annotated[str, typer.Option(help='JSON to add to each request, such as {"top_p": 0.9}.')] = "{}",
    seed: Annotated[int | None, typer.Option(help="Seeds the prompts. Default: random, to miss any cache.")] = None,
    share: Annotated[bool, typer.Option("--share", help="With --model, compare with this CPU's roofline.")] = False,
    compare: Annotated[list[Path] | None, typer.Option(help="Show a run saved from --json too. Repeatable.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this .png, .svg or .pdf file.")] = None,
    json: Json = False,
) -> None:
    """Measure throughput, time to first token and the gaps between tokens. With only --compare, nothing is run."""
    engine_flags: Flags = context.obj
    if plot and (plot.suffix not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise ChairliftError("--plot needs a .png, .svg or .pdf file, in a folder that exists.")
    if url and (connect or model or engine_flags):
        raise ChairliftError("--url drives another server, so it takes no --connect, --model or engine flags.")

    runs = {path.stem: saved_results(path) for path in compare or ()}
    is_only_comparing = compare and not (workloads or connect or model or url)
    if not is_only_comparing:
        names = list(dict.fromkeys(workloads or DEFAULT_WORKLOADS))
        added_options = as_object("options", options) | model_option(connect, model)
        plan = BenchmarkPlan(
            workloads=names,
            traffic={name: read_traffic_file(name) for name in names if name not in WORKLOADS},
            rates=rate or [],
            limit=limit,
            seed=secrets.randbits(32) if seed is None else seed,
            roofline=measure_roofline(None if connect else model, engine_flags) if share else None,
        )
        with open_connection(url, connect, model, engine_flags, added_options) as connection:
            runs[THIS_RUN] = uvloop.run(plan.run(connection))
    report(runs, json, plot)


@dataclass(frozen=True)
class BenchmarkPlan:
    """What to measure: each workload at each rate."""

    workloads: list[str]  # The names of built-in workloads, and of traffic files.
    traffic: dict[str, list[Arrival]]  # For each traffic file, the requests that it lists, with their times.
    rates: list[float]  # With no rates, each workload keeps its own arrival times.
    limit: int | None
    seed: int
    roofline: Roofline | None

    async def run(self, connection: Connection) -> list[Result]:
        results = []
        rates: list[float | None] = [*self.rates] or [None]
        async with connection as server:
            warm_up = WorkloadRng.of("warm-up", self.seed, server.vocab_size).prompt(64)
            await measure([Job(warm_up, max_tokens=8, temperature=CHAT_TEMPERATURE)], server.send)
            for name in self.workloads:
                for index, rate in enumerate(rates):
                    seed = self.seed + index  # New tokens, to miss the prefix cache.
                    rng = WorkloadRng.of(name, seed, server.vocab_size)
                    jobs = self._jobs(name, rate, rng)
                    if filling_jobs := cache_filling_jobs(jobs):  # Untimed, to put prefixes into the prefix cache.
                        await measure(filling_jobs, server.send)
                    result = {"workload": Path(name).name, "rate": rate, **await measure(jobs, server.send)}
                    jobs_at_start = [job for job in jobs if isinstance(job, Job) and job.at == 0]
                    if self.roofline and len(jobs_at_start) == len(jobs):  # A roofline needs all jobs to start at 0.
                        result["limit_share"] = self.roofline(jobs_at_start) / result["seconds"]  # 1 is the roofline.
                    results.append(result)
        return results

    def _jobs(self, name: str, rate: float | None, rng: WorkloadRng) -> Workload:
        if name in self.traffic:
            arrivals = self.traffic[name][: self.limit]
            return replay(at_rate(arrivals, rate) if rate else arrivals, rng)
        jobs = WORKLOADS[name](rng)[: self.limit]
        return poisson(jobs, rate, rng) if rate else jobs


@contextlib.contextmanager
def open_connection(
    url: str | None, connect: str | None, model: str | None, engine_flags: Flags, options: dict[str, Any]
) -> Iterator[Connection]:
    if url:
        yield over_http(url, options)
    else:
        with temporary_cache() as empty_disk_cache:
            flags = empty_disk_cache | engine_flags if model and not connect else engine_flags
            with open_client(connect, model, flags) as client:
                yield over_zeromq(client.endpoint, options)


def read_traffic_file(name: str) -> list[Arrival]:
    if not Path(name).exists():
        raise ChairliftError(f"{name} is neither a file nor one of the workloads: {', '.join(WORKLOADS)}.")
    return read_traffic(Path(name))


def measure_roofline(model: str | None, engine_flags: Flags) -> Roofline:
    """Measures this CPU's peak arithmetic and memory bandwidth, in a subprocess, so this one need not import torch."""
    if not model or engine_flags.get("device", "cpu") != "cpu":
        raise ChairliftError("--share needs to start a --model on a CPU. For a GPU, bin/gpu-check gives the shares.")
    checkpoint = read_checkpoint(find_model(model, engine_flags.get("revision")))
    dtype = engine_flags.get("dtype", "auto")
    weights = kept_weights(checkpoint, dtype, engine_flags.get("quantize"))
    output = subprocess.check_output([*python_module("chairlift.bin.cpu_rates"), weights.format, dtype])
    rates = msgspec.json.decode(output, type=Rates)
    if weights.mean_bytes:
        rates = msgspec.structs.replace(rates, weight_bytes=weights.mean_bytes)
    products = f"{rates.product_flops / 1e9:.0f} GFLOP/s in {rates.arithmetic} products"
    attention = f"{rates.attention_flops / 1e9:.0f} in attention"
    say(f"This CPU: {products}, {attention}, and {rates.bytes_per_s / 1e9:.1f} GB/s.")
    return lambda jobs: roofline_seconds(jobs, checkpoint.config, rates)


def saved_results(path: Path) -> list[Result]:
    results = read_json(path).get("results")
    if not isinstance(results, list):
        raise ChairliftError(f"{path} is not a run saved from `chairlift bench --json`.")
    return results


def report(runs: dict[str, list[Result]], json: bool, plot: Path | None) -> None:
    """Shows the figures, and then raises if any request has failed."""
    if not json:
        print_results(runs)
    elif THIS_RUN in runs:
        print_json({"results": runs[THIS_RUN]})
    else:
        print_json(runs)
    if plot:
        from chairlift.engine.benchmark.plots import plot_results  # Slow to import.

        plot_results(runs, plot)
    for result in runs.get(THIS_RUN, ()):
        if result["failed"]:
            raise ChairliftError(f"{result['failed']} of {result['requests']} requests failed: {result['first_error']}")


def print_results(runs: dict[str, list[Result]]) -> None:
    """Prints a table whose rows are grouped by workload."""
    rows_by_workload: dict[str, list[list[str]]] = {}
    for name, results in runs.items():
        for result in results:
            row = result_row(result, run_name=name if len(runs) > 1 else None)
            rows_by_workload.setdefault(result["workload"], []).append(row)
    print_table(TABLE_HEADER, [row for rows in rows_by_workload.values() for row in rows])


def result_row(result: Result, run_name: str | None) -> list[str]:
    title = result["workload"]
    if result["rate"]:
        title += f" at {result['rate']:g}/s"
    if run_name:
        title += f" ({run_name})"
    row = [
        show("workload", title),
        show("output_tokens_per_s", result["output_tokens_per_s"]),
        show("limit_share", result.get("limit_share")),
    ]
    for latency in ("first_token_ms", "gap_ms"):
        percentiles = result[latency] or {}
        row += [show(latency, percentiles.get(name)) for name in ("p50", "p99", "max")]
    return row
