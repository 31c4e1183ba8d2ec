"""Prometheus metrics, from the same events as the log."""

from collections.abc import Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
GAUGES = {  # By the field of a `load` event.
    "waiting": ("requests_waiting", "Requests in the scheduler's queue."),
    "running": ("requests_running", "Requests in the batch."),
    "held_slots": ("kv_cache_held_tokens", "Cache slots that running requests hold."),
    "cached_slots": ("kv_cache_reusable_tokens", "Cache slots that only keep a prefix for later."),
}


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "chairlift", "registry": self._registry}
        self._gauges = {field: Gauge(name, text, **common) for field, (name, text) in GAUGES.items()}
        self._size = Gauge("kv_cache_size_tokens", "Slots in the KV cache.", **common)
        self._ended = Counter("requests", "Choices that have ended.", ["reason"], **common)
        self._refused = Counter("requests_refused", "Requests that were not admitted.", **common)
        self._prompt = Counter("prompt_tokens", "Tokens in accepted prompts.", **common)
        self._cached = Counter("cached_tokens", "Prompt tokens found in the prefix cache.", **common)
        self._generated = Counter("generated_tokens", "Tokens generated.", **common)
        self._preemptions = Counter("preemptions", "Requests that had to make way.", **common)
        self._restarts = Counter("restarts", "Deaths of actors.", **common)
        self._first = Histogram("first_token_seconds", "From arrival to the first token.", buckets=SECONDS, **common)
        self._latency = Histogram("request_seconds", "From arrival to the end.", buckets=SECONDS, **common)
        self._gap = Histogram("token_gap_seconds", "Steps that carry streams, end to end.", buckets=SECONDS, **common)
        self._arrivals: dict[int, float] = {}

    def observe(self, event: str, fields: Mapping[str, Any], now: float) -> None:
        match event:
            case "step":
                self._generated.inc(fields["generated"])
                if fields["decodes"]:
                    self._gap.observe(fields["seconds"] + fields["idle_seconds"])
            case "load":
                for field, gauge in self._gauges.items():
                    gauge.set(fields[field])
            case "request_received":
                self._arrivals[fields["request"]] = now
            case "request_accepted":
                self._prompt.inc(fields["prompt_tokens"])
            case "request_first_token":
                self._cached.inc(fields["cached_tokens"])
                self._first.observe(now - self._arrivals[fields["request"]])
            case "request_ended" if fields["request"] in self._arrivals:
                self._latency.observe(now - self._arrivals.pop(fields["request"]))
                self._ended.labels(fields["reason"]).inc()
            case "request_refused":
                self._refused.inc()
            case "request_preempted":
                self._preemptions.inc()
            case "actor_died":
                self._restarts.inc()
            case "engine_ready":
                self._size.set(fields["blocks"] * fields["block_size"])

    def render(self) -> str:
        return generate_latest(self._registry).decode()
