"""`chairlift bench`"""

import contextlib
import json as jsonlib
import secrets
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
import uvloop

from chairlift.actors.runtime.downloads import find_model
from chairlift.actors.runtime.subprocesses import python_module
from chairlift.bin.flags import Connect, Flags, Json, Model, engine_flags, open_client
from chairlift.bin.load_generator import Send, measure, over_http, over_zeromq
from chairlift.bin.terminal import print_json, print_table, show
from chairlift.engine.benchmark.limits import Rates, least_seconds
from chairlift.engine.benchmark.traffic import Arrival, at_rate, read_traffic
from chairlift.engine.benchmark.workloads import WORKLOADS, Dice, Job, poisson, replay
from chairlift.engine.errors import ChairliftError
from chairlift.engine.weights.checkpoint import read_checkpoint, read_json

Result = dict[str, Any]
NAMES = "; ".join(f"{name} ({make.__doc__})" for name, make in WORKLOADS.items())
LATENCIES = [(key, part) for key in ("first_token_ms", "gap_ms") for part in ("p50", "p99", "max")]


@engine_flags
def bench(
    workloads: Annotated[
        list[str] | None, typer.Argument(help=f"Traffic files, or: {NAMES}. Default: single chat.", show_default=False)
    ] = None,
    connect: Connect = None,
    model: Model = None,
    url: Annotated[str | None, typer.Option(help="Drive this OpenAI-compatible server instead.")] = None,
    rate: Annotated[list[float] | None, typer.Option(min=1e-6, help="Requests a second. Repeat it to sweep.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Send only the first requests.")] = None,
    options: Annotated[str, typer.Option(help='JSON to add to each request, such as {"top_p": 0.9}.')] = "{}",
    seed: Annotated[int | None, typer.Option(help="For the tokens. Default: new ones, which no cache holds.")] = None,
    share: Annotated[bool, typer.Option("--share", help="With --model, show the share of this CPU's limit.")] = False,
    compare: Annotated[list[Path] | None, typer.Option(help="Show a run saved from --json too. Repeatable.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this .png, .svg or .pdf file.")] = None,
    json: Json = False,
    *,
    engine: Flags,
) -> None:
    """Measure throughput, time to first token and gaps. With only --compare, nothing is run."""
    if plot and (plot.suffix not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise ChairliftError("--plot needs a .png, .svg or .pdf file, in a folder that exists.")
    if url and (connect or model or engine):
        raise ChairliftError("--url drives another server, so it takes no --connect, --model or engine flags.")
    runs = {path.stem: saved_results(path) for path in compare or ()}
    if workloads or connect or model or url or not compare:
        sources = {name: source(name) for name in workloads or ("single", "chat")}
        added, least = parse_options(options), measure_limit(model, engine) if share else None
        with contextlib.nullcontext() if url else open_client(connect, model, engine) as client:
            server = over_zeromq(client.endpoint, added) if client else over_http(url or "", added)
            runs["this run"] = uvloop.run(run_all(server, sources, rate or [None], limit, seed, least))
    if json:
        print_json({"results": runs["this run"]} if "this run" in runs else runs)
    else:
        print_results(runs)
    if plot:
        from chairlift.engine.benchmark.plots import plot_results  # Slow to import.

        plot_results(runs, plot)
    for result in runs.get("this run", ()):
        if result["failed"]:
            raise ChairliftError(f"{result['failed']} of {result['requests']} requests failed: {result['first_error']}")


def source(name: str) -> list[Arrival] | None:
    if name not in WORKLOADS and not Path(name).exists():
        raise ChairliftError(f"{name} is neither a file nor one of the workloads: {', '.join(WORKLOADS)}.")
    return None if name in WORKLOADS else read_traffic(Path(name))


def parse_options(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(options := jsonlib.loads(text), dict):
            return options
    raise ChairliftError("--options must be a JSON object.")


def measure_limit(model: str | None, engine: Flags) -> Callable[[list[Job]], float]:
    if not model or engine.get("device", "cpu") != "cpu":
        raise ChairliftError("--share needs --model, on a CPU. For a GPU, bin/gpu-check gives the shares.")
    config = read_checkpoint(find_model(model, engine.get("revision"))).config
    dtype = engine.get("dtype", "auto")
    stored = engine.get("quantize") or (config.dtype or "float32" if dtype in ("auto", "float32") else dtype)
    output = subprocess.check_output([*python_module("chairlift.bin.cpu_rates"), stored, dtype])
    rates = msgspec.json.decode(output, type=Rates)
    print(
        f"This CPU: {rates.product_flops / 1e9:.0f} GFLOP/s in {rates.arithmetic} products, "
        f"{rates.attention_flops / 1e9:.0f} in float32, and {rates.bytes_per_s / 1e9:.1f} GB/s.",
        file=sys.stderr,
    )
    return lambda jobs: least_seconds(jobs, config, rates)


def saved_results(path: Path) -> list[Result]:
    results = read_json(path).get("results")
    if not isinstance(results, list):
        raise ChairliftError(f"{path} is not a run saved from `chairlift bench --json`.")
    return results


async def run_all(
    server: contextlib.AbstractAsyncContextManager[tuple[Send, int]],
    sources: dict[str, list[Arrival] | None],
    rates: list[float] | list[None],
    limit: int | None,
    seed: int | None,
    least: Callable[[list[Job]], float] | None,
) -> list[Result]:
    results, seed = [], secrets.randbits(32) if seed is None else seed
    async with server as (send, vocab_size):
        await measure([Job(Dice.of("warm-up", seed, vocab_size).prompt(64), 8, temperature=0.7)], send)
        for name, arrivals in sources.items():
            for index, rate in enumerate(rates):
                dice = Dice.of(name, seed + index, vocab_size)
                if arrivals:
                    jobs = replay(at_rate(arrivals[:limit], rate) if rate else arrivals[:limit], dice)
                else:
                    jobs = WORKLOADS[name](dice)[:limit]
                    jobs = poisson(jobs, rate, dice) if rate else jobs
                results.append({"workload": Path(name).name, "rate": rate, **await measure(jobs, send)})
                if least and not any(job.at for job in jobs):
                    results[-1]["limit_share"] = least(jobs) / results[-1]["seconds"]
    return results


def print_results(runs: dict[str, list[Result]]) -> None:
    rows = []
    for workload in dict.fromkeys(result["workload"] for results in runs.values() for result in results):
        for name, results in runs.items():
            for result in (result for result in results if result["workload"] == workload):
                title = [workload, result["rate"] and f"at {result['rate']:g}/s", f"({name})" * (len(runs) > 1)]
                figures = [result["output_tokens_per_s"], *((result[key] or {}).get(part) for key, part in LATENCIES)]
                rows.append([show("", " ".join(filter(None, title))), *(show("", figure) for figure in figures)])
                rows[-1].insert(2, show("_share", result.get("limit_share")))
    print_table(
        ["workload", "tokens/s", "of limit", "first token ms: p50", "p99", "max", "gap ms: p50", "p99", "max"], rows
    )
