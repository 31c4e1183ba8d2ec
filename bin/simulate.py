"""`chairlift simulate`"""

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import typer

from chairlift.bin.flags import ENGINE_HELP, Json
from chairlift.bin.terminal import create, print_figures, print_json
from chairlift.engine.benchmark.planning import Deployment
from chairlift.engine.benchmark.traffic import at_rate, is_log, mean_rate, read_traffic
from chairlift.engine.errors import ChairliftError
from chairlift.engine.scheduling.costs import Costs, Work
from chairlift.engine.settings import PolicyName
from chairlift.engine.tracing.events import LogEvent
from chairlift.engine.tracing.summary import fit_costs
from chairlift.engine.tracing.trace import Trace

ASSUMED_STEP_MS, ASSUMED_TOKEN_MS = 10.0, 0.05
COMPARED = (
    "output_tokens_per_s", "first_token_ms", "gap_ms", "steps", "wasted_slot_share", "peak_cache_tokens", "preemptions",
    "outcomes",
)  # fmt: skip


def option(panel: str, text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, show_default=False, **more)


ENGINE, COSTS, SEARCH = "Engine (repeat a flag to compare)", "Step costs", "Find the highest rate"


def simulate(
    traffic: Annotated[Path, typer.Argument(help="A log, or a CSV or JSON Lines file.", show_default=False)],
    rate: Annotated[float | None, typer.Option(min=1e-6, help="Replay it at this many requests a second.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only the first requests.")] = None,
    log: Annotated[Path | None, typer.Option(help="Write a log that `chairlift trace` can draw.")] = None,
    json: Json = False,
    policy: Annotated[list[str] | None, option(ENGINE, "fair (the default), fcfs or static.")] = None,
    max_num_seqs: Annotated[list[int] | None, option(ENGINE, "Slots. Default: the log's, else 256.", min=1)] = None,
    kv_cache_tokens: Annotated[list[int] | None, option(ENGINE, "Default: the log's, else no limit.", min=1)] = None,
    replicas: Annotated[list[int] | None, option(ENGINE, "Engines that take requests in turn.", min=1)] = None,
    max_num_batched_tokens: Annotated[int | None, option(ENGINE, "Default: the log's, else 4096.", min=1)] = None,
    target_gap_ms: Annotated[float | None, option(ENGINE, ENGINE_HELP["target_gap_ms"])] = None,
    run_ahead: Annotated[bool, option(ENGINE, "Decide each step a little before the last ends. Default: on.")] = True,
    costs: Annotated[Path | None, option(COSTS, "Fit them to this log. Default: the traffic, if it is one.")] = None,
    step_ms: Annotated[float | None, option(COSTS, "For every step.", min=0)] = None,
    token_ms: Annotated[float | None, option(COSTS, "More for each token in it.", min=0)] = None,
    context_us: Annotated[float | None, option(COSTS, "More for each cached token that it reads.", min=0)] = None,
    hybrid_ms: Annotated[float | None, option(COSTS, "More if it has a prompt chunk.", min=0)] = None,
    p99_first_token_ms: Annotated[float | None, option(SEARCH, "The target for the first token.", min=0)] = None,
    p99_gap_ms: Annotated[float | None, option(SEARCH, "The target for the gap between tokens.", min=0)] = None,
) -> None:
    """Replay traffic through the real scheduler under a simulated clock."""
    arrivals = read_traffic(traffic)[:limit]
    arrivals = at_rate(arrivals, rate) if rate else arrivals
    if unknown := set(policy or ()) - set(get_args(PolicyName)):
        raise ChairliftError(f"There is no policy {unknown.pop()}. These are: {', '.join(get_args(PolicyName))}.")
    model_log = costs or (traffic if is_log(traffic) else None)
    trace = Trace.read(model_log) if model_log else None
    flags = (step_ms, token_ms, context_us, hybrid_ms)
    if costs and flags != (None,) * 4:
        raise ChairliftError("Step costs come from --costs or from flags, not from both.")
    cost, source = choose_cost(trace, model_log, *flags)
    logged = trace.runs[-1].capacity if trace and trace.runs else LogEvent(0, "", "")
    choices: dict[str, Any] = {
        "policy": policy or ["fair"],
        "max_num_seqs": max_num_seqs or [logged.max_num_seqs or 256],
        "kv_cache_tokens": kv_cache_tokens or [logged.blocks * logged.block_size or None],
        "replicas": replicas or [1],
    }
    variants = [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]
    if log and len(variants) > 1:
        raise ChairliftError("--log holds one simulation, so give each engine flag once.")
    targets = {"first_token_ms": p99_first_token_ms, "gap_ms": p99_gap_ms}
    p99_ms = {name: target for name, target in targets.items() if target is not None}
    budget, results = max_num_batched_tokens or logged.max_num_batched_tokens or 4096, []

    with create(log, [traffic, model_log or traffic]) if log else contextlib.nullcontext() as file:
        write = file and (lambda event: file.write(msgspec.json.encode(event) + b"\n"))
        for variant in variants:
            deployment = Deployment(
                **variant, max_num_batched_tokens=budget, target_gap_ms=target_gap_ms, run_ahead=run_ahead, cost=cost
            )
            run = at_rate(arrivals, deployment.highest_rate(arrivals, p99_ms)) if p99_ms else arrivals
            offered = {"highest_requests_per_s" if p99_ms else "offered_requests_per_s": mean_rate(run)}
            results.append((variant | offered, deployment.simulate(run, write)))  # type: ignore[arg-type]

    if json:
        whole = [{"costs": source} | variant | summary for variant, summary in results]
        print_json(whole[0] if len(whole) == 1 else whole)
    else:
        print(f"Simulated, with step costs {source}.\n")
        print_figures([variant | (summary if len(results) == 1 else brief(summary)) for variant, summary in results])


def brief(summary: dict[str, Any]) -> dict[str, Any]:
    figures = {name: summary[name] for name in COMPARED}
    for name in ("first_token_ms", "gap_ms"):
        latency = figures.pop(name) or {}
        figures |= {f"{part}_{name}": latency.get(part) for part in ("p50", "p99")}
    return figures


def choose_cost(trace: Trace | None, path: Path | None, *flags: float | None) -> tuple[Callable[[Work], float], str]:
    """A step's cost, and where it comes from."""
    if any(flag is not None for flag in flags):
        (step_ms, token_ms, context_us, hybrid_ms), source = (flag or 0.0 for flag in flags), "from flags"
    elif trace:
        return fit_costs(trace).seconds, f"fitted to {path}"
    else:
        step_ms, token_ms, context_us, hybrid_ms = ASSUMED_STEP_MS, ASSUMED_TOKEN_MS, 0.0, 0.0
        source = f"assumed to be {step_ms:g} ms and {token_ms:g} ms a token (give --costs LOG for real ones)"
    if not all(value < 1e9 for value in (step_ms, token_ms, context_us, hybrid_ms)) or step_ms + token_ms <= 0:
        raise ChairliftError("A step must take a finite time above zero: give --step-ms or --token-ms.")
    linear = Costs(step=step_ms / 1e3, token=token_ms / 1e3, context=context_us / 1e6)
    return lambda work: linear.seconds(work) + hybrid_ms / 1e3 * (work.pairs > 0), source
