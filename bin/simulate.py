"""`chairlift simulate`"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

import msgspec
import typer

from chairlift.bin.flags import Json
from chairlift.bin.setting_table import help_with_default
from chairlift.bin.terminal import open_output, print_json, print_statistics
from chairlift.engine.benchmark.planning import Deployment
from chairlift.engine.benchmark.traffic import Arrival, at_rate, is_log, mean_rate, read_traffic
from chairlift.engine.errors import ChairliftError
from chairlift.engine.scheduling.costs import Work
from chairlift.engine.settings import PolicyName
from chairlift.engine.tracing.events import LogEvent
from chairlift.engine.tracing.summary import Statistics, fit_costs
from chairlift.engine.tracing.trace import Trace

ASSUMED_STEP_MS = 10.0
ASSUMED_TOKEN_MS = 0.05
MAX_COST = 1e9  # A cost flag, such as --step-ms, must be below this, which rules out infinity and NaN.
POLICIES = get_args(PolicyName)
COMPARED_STATS = ("output_tokens_per_s", "steps", "wasted_slot_share", "peak_cache_tokens", "preemptions", "outcomes")


class EngineLimits(NamedTuple):
    """The engine's limits if no flag sets them. The defaults are those for a GPU."""

    max_num_seqs: int = 256
    max_num_batched_tokens: int = 4096
    kv_cache_tokens: int | None = None  # No limit.


class StepCost(NamedTuple):
    seconds: Callable[[Work], float]
    origin: str  # For the report, such as "from flags".


class SimulationOutcome(NamedTuple):
    setup: Statistics  # This simulation's values of the flags being compared, such as --policy, and its request rate.
    summary: Statistics


@dataclass(frozen=True)
class LinearCost:
    """A step's time: a fixed part, plus a part for each token computed and for each cached token read."""

    step_ms: float = 0.0
    token_ms: float = 0.0
    context_us: float = 0.0
    hybrid_ms: float = 0.0  # The extra cost of a step that has a prompt chunk.

    def __post_init__(self) -> None:
        is_finite = all(value < MAX_COST for value in vars(self).values())
        if not is_finite or self.step_ms + self.token_ms <= 0:
            raise ChairliftError("A step must take a finite time above zero: give --step-ms or --token-ms.")

    def seconds(self, work: Work) -> float:
        seconds = self.step_ms / 1e3 + self.token_ms / 1e3 * work.tokens + self.context_us / 1e6 * work.context
        has_prompt_chunk = work.pairs > 0  # `pairs` counts query-key pairs, and is 0 if a step only decodes.
        return seconds + self.hybrid_ms / 1e3 if has_prompt_chunk else seconds


def option(text: str, **more: Any) -> Any:
    return typer.Option(help=text, show_default=False, **more)


def limit_option(name: str) -> Any:
    default = EngineLimits._field_defaults[name] or "no limit"
    return option(f"Default: the log's, else {default}.", min=1)


def simulate(
    traffic: Annotated[Path, typer.Argument(help="A log, or a CSV or JSON Lines file.", show_default=False)],
    rate: Annotated[float | None, typer.Option(min=1e-6, help="Replay it at this many requests a second.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only the first requests.")] = None,
    log: Annotated[Path | None, typer.Option(help="Write a log that `chairlift trace` can draw.")] = None,
    json: Json = False,
    policy: Annotated[list[str] | None, option(f"One of {', '.join(POLICIES)}. Default: fair.")] = None,
    max_num_seqs: Annotated[list[int] | None, limit_option("max_num_seqs")] = None,
    kv_cache_tokens: Annotated[list[int] | None, limit_option("kv_cache_tokens")] = None,
    replicas: Annotated[list[int] | None, option("Engines that take requests in turn.", min=1)] = None,
    max_num_batched_tokens: Annotated[int | None, limit_option("max_num_batched_tokens")] = None,
    target_gap_ms: Annotated[float | None, option(help_with_default("target_gap_ms"))] = None,
    run_ahead: Annotated[bool, option("Decide each step a little before the last ends. Default: on.")] = True,
    costs: Annotated[Path | None, option("Fit step costs to this log. Default: the traffic, if it is a log.")] = None,
    step_ms: Annotated[float | None, option("The cost of every step.", min=0)] = None,
    token_ms: Annotated[float | None, option("More for each token in a step.", min=0)] = None,
    context_us: Annotated[float | None, option("More for each cached token that a step reads.", min=0)] = None,
    hybrid_ms: Annotated[float | None, option("More if a step has a prompt chunk.", min=0)] = None,
    p99_first_token_ms: Annotated[float | None, option("The target for the first token.", min=0)] = None,
    p99_gap_ms: Annotated[float | None, option("The target for the gap between tokens.", min=0)] = None,
    fewest_replicas: Annotated[
        bool, option("Keep the rate, and find the fewest replicas that meet the target.")
    ] = False,
) -> None:
    """Replay traffic through the real scheduler under a simulated clock.

    Repeat --policy, --max-num-seqs, --kv-cache-tokens or --replicas to compare their values. With a --p99 target, it
    finds the highest rate that meets it, or the fewest replicas.
    """
    arrivals = read_traffic(traffic)[:limit]
    if rate:
        arrivals = at_rate(arrivals, rate)

    cost_flags = without_none(step_ms=step_ms, token_ms=token_ms, context_us=context_us, hybrid_ms=hybrid_ms)
    if costs and cost_flags:
        raise ChairliftError("Step costs come from --costs or from flags, not from both.")
    engine_log = costs or (traffic if is_log(traffic) else None)
    trace = Trace.read(engine_log) if engine_log else None
    cost = choose_cost(cost_flags, trace, engine_log)
    limits = logged_limits(trace)

    for name in policy or ():
        if name not in POLICIES:
            raise ChairliftError(f"There is no policy {name}. The policies are: {', '.join(POLICIES)}.")
    variants = combinations(
        policy=policy or ["fair"],
        max_num_seqs=max_num_seqs or [limits.max_num_seqs],
        kv_cache_tokens=kv_cache_tokens or [limits.kv_cache_tokens],
        replicas=replicas or [1],
    )
    if log and len(variants) > 1:
        raise ChairliftError("--log holds one simulation, so give each engine flag once.")
    common_flags: dict[str, Any] = {
        "max_num_batched_tokens": max_num_batched_tokens or limits.max_num_batched_tokens,
        "target_gap_ms": target_gap_ms,
        "run_ahead": run_ahead,
        "cost": cost.seconds,
    }
    p99_ms = without_none(first_token_ms=p99_first_token_ms, gap_ms=p99_gap_ms)
    if fewest_replicas:
        if replicas or not p99_ms:
            raise ChairliftError("--fewest-replicas needs --p99-first-token-ms or --p99-gap-ms, and no --replicas.")
        for variant in variants:
            variant["replicas"] = Deployment(**variant, **common_flags).fewest_replicas(arrivals, p99_ms)
    rate_targets = {} if fewest_replicas else p99_ms
    with event_writer(log, inputs=[traffic, engine_log or traffic]) as write:
        outcomes = [run_variant(variant, common_flags, arrivals, rate_targets, write) for variant in variants]
    report(outcomes, cost.origin, json)


def without_none(**flags: float | None) -> dict[str, float]:
    return {name: value for name, value in flags.items() if value is not None}


def combinations(**choices: list[Any]) -> list[dict[str, Any]]:
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def choose_cost(flags: dict[str, float], trace: Trace | None, engine_log: Path | None) -> StepCost:
    if flags:
        return StepCost(LinearCost(**flags).seconds, "from flags")
    if trace:
        return StepCost(fit_costs(trace).seconds, f"fitted to {engine_log}")
    assumed = LinearCost(step_ms=ASSUMED_STEP_MS, token_ms=ASSUMED_TOKEN_MS)
    figures = f"{ASSUMED_STEP_MS:g} ms and {ASSUMED_TOKEN_MS:g} ms a token"
    return StepCost(assumed.seconds, f"assumed to be {figures} (give --costs LOG for real ones)")


def logged_limits(trace: Trace | None) -> EngineLimits:
    """The limits of the last engine that the log shows. If the log lacks its start-up events, the defaults apply."""
    defaults = EngineLimits()
    if not trace or not trace.runs:
        return defaults
    run = trace.runs[-1]
    return EngineLimits(
        max_num_seqs=run.capacity.max_num_seqs or defaults.max_num_seqs,
        max_num_batched_tokens=run.capacity.max_num_batched_tokens or defaults.max_num_batched_tokens,
        kv_cache_tokens=run.kv_cache_tokens or defaults.kv_cache_tokens,
    )


@contextlib.contextmanager
def event_writer(log: Path | None, inputs: list[Path]) -> Iterator[Callable[[LogEvent], object] | None]:
    if log:
        with open_output(log, inputs) as file:
            yield lambda event: file.write(msgspec.json.encode(event) + b"\n")
    else:
        yield None


def run_variant(
    variant: dict[str, Any],
    common_flags: dict[str, Any],
    arrivals: list[Arrival],
    p99_ms: dict[str, float],
    write: Callable[[LogEvent], object] | None,
) -> SimulationOutcome:
    """With latency targets, the traffic is replayed at the highest rate that meets them."""
    deployment = Deployment(**variant, **common_flags)
    if p99_ms:
        arrivals = at_rate(arrivals, deployment.highest_rate(arrivals, p99_ms))
        rate = {"highest_requests_per_s": mean_rate(arrivals)}
    else:
        rate = {"offered_requests_per_s": mean_rate(arrivals)}
    return SimulationOutcome(setup=variant | rate, summary=deployment.simulate(arrivals, write))


def report(outcomes: list[SimulationOutcome], cost_origin: str, json: bool) -> None:
    if json:
        results = [{"costs": cost_origin, **outcome.setup, **outcome.summary} for outcome in outcomes]
        print_json(results[0] if len(results) == 1 else results)
        return
    print(f"Simulated, with step costs {cost_origin}.\n")
    is_comparison = len(outcomes) > 1
    print_statistics([setup | (for_comparison(summary) if is_comparison else summary) for setup, summary in outcomes])


def for_comparison(summary: Statistics) -> Statistics:
    """Fewer and narrower figures, so that several columns fit side by side."""
    statistics = {name: summary[name] for name in COMPARED_STATS}
    for latency in ("first_token_ms", "gap_ms"):
        percentiles = summary[latency] or {}
        for percentile in ("p50", "p99"):
            statistics[f"{percentile}_{latency}"] = percentiles.get(percentile)
    return statistics
