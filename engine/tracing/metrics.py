"""Prometheus metrics. Series that vLLM also has use vLLM's names, labels and buckets, so vLLM's dashboards work."""

import bisect
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client import Metric, generate_latest

FIRST_TOKEN_BUCKETS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40]
FIRST_TOKEN_BUCKETS += [80, 160, 640, 2560]
GAP_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
REQUEST_TIME_BUCKETS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
TOKEN_BUCKETS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
STEP_TOKEN_BUCKETS = [1, *(2**power for power in range(3, 15))]

# A "choice" is one of a request's `n` output sequences. An "actor" is one of the server's processes.
GAUGES = {
    "vllm:num_requests_running": "Choices in the batch.",
    "vllm:num_requests_waiting": "Choices that have arrived and are not in the batch.",
    "vllm:kv_cache_usage_perc": "The share of the KV cache that running requests hold, from 0 to 1.",
    "vllm:cache_config_info": "The KV cache's size, in its labels.",
    "vllm:lora_requests_info": "The adapters of live requests, in its labels. Its value is the present time.",
    "chairlift_kv_cache_size_tokens": "Positions in the KV cache.",
    "chairlift_kv_cache_held_tokens": "Positions that running requests hold.",
    "chairlift_kv_cache_reusable_tokens": "Positions that no request holds, kept by the prefix cache.",
}
COUNTERS = {
    "vllm:prompt_tokens": "Tokens in the prompts that have been computed, cached or not.",
    "vllm:prompt_tokens_cached": "Prompt tokens that were found in the prefix cache, in memory or on disk.",
    "vllm:prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "vllm:prefix_cache_hits": "Tokens found in the prefix cache in memory.",
    "vllm:external_prefix_cache_queries": "Prompt tokens that the prefix cache in memory did not have.",
    "vllm:external_prefix_cache_hits": "Prompt tokens found in the prefix cache on disk.",
    "chairlift_disk_cache_read_bytes": "Bytes read from the prefix cache on disk.",
    "chairlift_disk_cache_written_bytes": "Bytes written to the prefix cache on disk.",
    "vllm:generation_tokens": "Tokens delivered to clients.",
    "vllm:num_preemptions": "Choices that were preempted.",
    "vllm:spec_decode_num_drafts": "Drafts checked.",
    "vllm:spec_decode_num_draft_tokens": "Draft tokens checked.",
    "vllm:spec_decode_num_accepted_tokens": "Draft tokens accepted.",
    "chairlift_restarts": "Deaths of actors.",
}
LABELLED_COUNTERS = {
    "vllm:request_success": "Choices that have ended, by finished_reason.",
    "vllm:spec_decode_num_accepted_tokens_per_pos": "Draft tokens accepted, by position.",
    "chairlift_requests_refused": "Requests that the engine did not accept, by reason.",
}
HISTOGRAMS: dict[str, tuple[str, Sequence[float]]] = {
    "vllm:time_to_first_token_seconds": ("From arrival to the first token.", FIRST_TOKEN_BUCKETS),
    "vllm:inter_token_latency_seconds": ("Between two outputs of a stream.", GAP_BUCKETS),
    "vllm:request_time_per_output_token_seconds": ("A choice's mean time for a token after its first.", GAP_BUCKETS),
    "vllm:e2e_request_latency_seconds": ("From arrival to the end.", REQUEST_TIME_BUCKETS),
    "vllm:request_queue_time_seconds": ("From arrival to admission.", REQUEST_TIME_BUCKETS),
    "vllm:request_prefill_time_seconds": ("From admission to the first token.", REQUEST_TIME_BUCKETS),
    "vllm:request_decode_time_seconds": ("From the first token to the end.", REQUEST_TIME_BUCKETS),
    "vllm:request_inference_time_seconds": ("From admission to the end.", REQUEST_TIME_BUCKETS),
    "vllm:request_prompt_tokens": ("A choice's prompt tokens.", TOKEN_BUCKETS),
    "vllm:request_generation_tokens": ("A choice's output tokens.", TOKEN_BUCKETS),
    "vllm:request_max_num_generation_tokens": ("The output tokens of a request's longest choice.", TOKEN_BUCKETS),
    "vllm:request_prefill_kv_computed_tokens": ("A request's prompt tokens that were not cached.", TOKEN_BUCKETS),
    "vllm:request_params_max_tokens": ("A request's max_tokens.", TOKEN_BUCKETS),
    "vllm:request_params_n": ("A request's choices.", (1, 2, 5, 10, 20)),
    "vllm:iteration_tokens_total": ("The tokens in a step.", STEP_TOKEN_BUCKETS),
}
FINISHED_REASONS = ("stop", "length", "abort", "error")

Labels = dict[str, str]
Sample = tuple[str, Labels, float]  # A suffix such as "_sum" for the metric's name, extra labels, and the value.


class Histogram:
    """prometheus_client's histogram cannot count one value many times, as a step's gap needs for its streams."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float, weight: int) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += weight
        self._sum += weight * value

    def samples(self) -> Iterator[Sample]:
        bound_labels = [str(float(bound)) for bound in self._bounds] + ["+Inf"]
        for name, count in zip(bound_labels, itertools.accumulate(self._counts), strict=True):
            yield "_bucket", {"le": name}, count
        yield "_count", {}, sum(self._counts)
        yield "_sum", {}, self._sum


@dataclass(eq=False)
class Occupancy:
    """One engine's present load. Each choice has its own request number, which the sets and the dict hold."""

    waiting: set[int] = field(default_factory=set)
    running: set[int] = field(default_factory=set)
    adapters: dict[int, str] = field(default_factory=dict)  # The adapter's name, for each choice that has one.
    max_adapters: int = 0
    blocks: int = 0
    block_size: int = 0
    held_tokens: int = 0
    reusable_tokens: int = 0


class ModelMetrics:
    """The series of one served model name. While a model is reloaded, its old and new engines both update them."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.has_served = False  # True once an engine with this model name has finished loading.
        self._counts = {name: Counter[tuple[tuple[str, str], ...]]() for name in COUNTERS | LABELLED_COUNTERS}
        self._histograms = {name: Histogram(bounds) for name, (_, bounds) in HISTOGRAMS.items()}
        # Counters start at zero, because Prometheus misses an increase that also creates its series.
        for name in COUNTERS:
            self.count(name, 0)
        for reason in FINISHED_REASONS:
            self.count("vllm:request_success", 0, finished_reason=reason)

    def count(self, name: str, amount: int = 1, **labels: str) -> None:
        self._counts[name][tuple(labels.items())] += amount

    def observe(self, name: str, value: float, weight: int = 1) -> None:
        self._histograms[name].observe(value, weight)

    def samples(self, engines: list[Occupancy]) -> Iterator[tuple[str, Sample]]:
        for name, value in gauges_of(engines).items():
            yield name, ("", {}, value)
        if ready_engines := [engine for engine in engines if engine.blocks]:
            sizes = {"block_size": str(ready_engines[-1].block_size), "num_gpu_blocks": str(ready_engines[-1].blocks)}
            yield "vllm:cache_config_info", ("", sizes, 1)
            yield "vllm:lora_requests_info", ("", adapter_labels(ready_engines), time.time())
        for name, counts in self._counts.items():
            for labels, count in counts.items():
                yield name, ("_total", dict(labels), count)
        for name, histogram in self._histograms.items():
            for sample in histogram.samples():
                yield name, sample


def gauges_of(engines: list[Occupancy]) -> dict[str, float]:
    size = sum(engine.blocks * engine.block_size for engine in engines)
    held = sum(engine.held_tokens for engine in engines)
    return {
        "vllm:num_requests_running": sum(len(engine.running) for engine in engines),
        "vllm:num_requests_waiting": sum(len(engine.waiting) for engine in engines),
        "vllm:kv_cache_usage_perc": held / size if size else 0.0,
        "chairlift_kv_cache_size_tokens": size,
        "chairlift_kv_cache_held_tokens": held,
        "chairlift_kv_cache_reusable_tokens": sum(engine.reusable_tokens for engine in engines),
    }


def adapter_labels(engines: list[Occupancy]) -> Labels:
    """Kubernetes' inference gateway reads these to send a request where its adapter is already in use."""
    running: set[str] = set()
    waiting: set[str] = set()
    for engine in engines:
        for number, name in engine.adapters.items():
            (running if number in engine.running else waiting).add(name)
    return {
        "max_lora": str(engines[-1].max_adapters),
        "running_lora_adapters": ",".join(sorted(running)),
        "waiting_lora_adapters": ",".join(sorted(waiting)),
    }


class Metrics:
    """A server's metrics. They outlive its engines, so a reload resets no counter."""

    def __init__(self) -> None:
        self._models: dict[str, ModelMetrics] = {}
        self._engines: dict[Occupancy, str] = {}  # Each live engine with its model's name, oldest first.

    def add_engine(self, occupancy: Occupancy, model_name: str) -> ModelMetrics:
        self._engines[occupancy] = model_name
        return self._models.setdefault(model_name, ModelMetrics(model_name))

    def remove_engine(self, occupancy: Occupancy) -> None:
        self._engines.pop(occupancy, None)

    def collect(self) -> list[Metric]:  # prometheus_client calls this method.
        families = {name: Metric(name, text, "gauge") for name, text in GAUGES.items()}
        families |= {name: Metric(name, text, "counter") for name, text in (COUNTERS | LABELLED_COUNTERS).items()}
        families |= {name: Metric(name, text, "histogram") for name, (text, _) in HISTOGRAMS.items()}
        for model_name, model in self._models.items():
            engines = [engine for engine, name in self._engines.items() if name == model_name]
            if not engines and not model.has_served:  # A reload tried this model, and failed.
                continue
            common = {"model_name": model_name, "engine": "0"}  # vLLM's dashboards expect the `engine` label.
            for name, (suffix, labels, value) in model.samples(engines):
                families[name].add_sample(name + suffix, common | labels, value)
        return list(families.values())

    def render(self) -> str:
        return generate_latest(self).decode()
