"""Follows one engine's events as they happen, and turns them into metrics and the console's lines.

An actor is one of the server's processes. The frontend is the actor that takes requests, and the gateway serves HTTP.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from chairlift.engine.messages import CheckedDraft, Report, Running
from chairlift.engine.tracing.metrics import Metrics, ModelMetrics, Occupancy

Fields = Mapping[str, Any]
ID_FIELDS = ("request_id", "response_id", "key")  # The fields that a console line copies from a request's first event.
VLLM_FINISH_REASONS = {"stop": "stop", "tool_calls": "stop", "length": "length", "abort": "abort"}


@dataclass(slots=True)
class LiveRequest:
    """A request with `n` choices. Each choice has its own request number, which is its key in the dicts below."""

    first_event: Fields
    received_at: float
    choice_count: int = 0
    admitted_at: dict[int, float] = field(default_factory=dict)  # When each choice was first admitted to the batch.
    first_token_at: dict[int, float] = field(default_factory=dict)  # When each choice's first token came.
    is_accepted: bool = False  # Whether the prompt has been tokenized and found valid.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    disk_cached_tokens: int = 0
    max_tokens: int = 0
    output_tokens: list[int] = field(default_factory=list)  # The token count of each choice that has ended.


class Monitor:
    _metrics: ModelMetrics  # Set by the first event, which names the model.

    def __init__(self, metrics: Metrics, print_line: Callable[..., object]) -> None:
        self._server_metrics = metrics
        self._print = print_line
        self._requests: dict[int, LiveRequest] = {}  # By the number of each unfinished choice.
        self._occupancy = Occupancy()

    def observe(self, event: str, fields: Fields, now: float) -> None:
        """Handle an event that the frontend logs. The scheduler's events go to `observe_scheduler`."""
        match event:
            case "request_received":
                self._receive(fields, now)
            case "request_accepted":
                self._accept(fields)
            case "request_first_token":
                self._on_first_token(fields, now)
            case "request_ended" if fields["request"] in self._requests:  # `tokenize` commands are not tracked.
                self._end_choice(fields, now)
            case "request_refused" if fields["reason"] == "model_not_found":  # It belongs to no model's metrics.
                self._print(event, reason=fields["reason"], **ids_in(fields))
            case "request_refused" | "request_ended":
                self._metrics.count("chairlift_requests_refused", reason=fields["reason"])
                self._print(
                    "request_refused", reason=fields["reason"], **ids_in(fields), model=self._metrics.model_name
                )
            case "actor_died" | "gateway_died":
                self._count_restart(fields)
            case "engine_started":
                self._metrics = self._server_metrics.add_engine(self._occupancy, fields["served_name"])
                self._occupancy.max_adapters = fields["max_loras"]
            case "engine_renamed":
                self._metrics = self._server_metrics.add_engine(self._occupancy, fields["served_name"])
                self._metrics.has_served = True
            case "engine_ready":
                self._metrics.has_served = True
                self._occupancy.blocks = fields["blocks"]
                self._occupancy.block_size = fields["block_size"]
            case "engine_stopped":
                self._server_metrics.remove_engine(self._occupancy)
            case _ if "message" in fields:
                self._print(event, **fields)

    def observe_scheduler(self, message: Report | Running, now: float) -> None:
        """`Running` names newly admitted choices at once. A later `Report` repeats them, in order with preemptions."""
        if isinstance(message, Running):
            for number in message.requests:
                self._admit(number, now)
            return
        for event, fields in message.events:
            match event:
                case "step":
                    self._count_step(fields)
                case "request_admitted":
                    self._admit(fields["request"], now)
                case "request_preempted":
                    self._metrics.count("vllm:num_preemptions")
                    self._requeue({fields["request"]})
                case "disk_read":
                    self._metrics.count("chairlift_disk_cache_read_bytes", fields["bytes"])
                case "disk_write":
                    self._metrics.count("chairlift_disk_cache_written_bytes", fields["bytes"])
                case "load":  # The scheduler's present load. A slot here is one token's place in the KV cache.
                    self._occupancy.held_tokens = fields["held_slots"]
                    self._occupancy.reusable_tokens = fields["cached_slots"]

    def count_delivered(self, tokens: int, drafts: list[CheckedDraft]) -> None:
        """Tokens are counted at delivery, because steps also make tokens after a stop string or an abort."""
        count = self._metrics.count
        count("vllm:generation_tokens", tokens)
        if not drafts:
            return
        accepted = [draft.accepted for draft in drafts]
        count("vllm:spec_decode_num_drafts", len(drafts))
        count("vllm:spec_decode_num_draft_tokens", sum(draft.drafted for draft in drafts))
        count("vllm:spec_decode_num_accepted_tokens", sum(accepted))
        for position in range(max(accepted)):
            drafts_accepted_here = sum(each > position for each in accepted)
            count("vllm:spec_decode_num_accepted_tokens_per_pos", drafts_accepted_here, position=str(position))

    def _receive(self, fields: Fields, now: float) -> None:
        number = fields["request"]
        first_number = number - fields["choice"]
        arrived = now - fields.get("gateway_seconds", 0.0)
        request = LiveRequest(fields, arrived) if number == first_number else self._requests[first_number]
        request.choice_count += 1
        self._requests[number] = request
        self._occupancy.waiting.add(number)

    def _accept(self, fields: Fields) -> None:
        request = self._requests[fields["request"]]
        request.is_accepted = True
        request.prompt_tokens = fields["prompt_tokens"]
        request.max_tokens = fields["max_tokens"]
        if adapter := fields.get("adapter"):
            numbers = range(fields["request"], fields["request"] + request.choice_count)
            self._occupancy.adapters |= dict.fromkeys(numbers, str(adapter))

    def _admit(self, number: int, now: float) -> None:
        if number in self._occupancy.waiting:
            self._occupancy.waiting.remove(number)
            self._occupancy.running.add(number)
            self._requests[number].admitted_at.setdefault(number, now)

    def _requeue(self, numbers: set[int]) -> None:
        self._occupancy.waiting |= numbers & self._occupancy.running
        self._occupancy.running -= numbers

    def _on_first_token(self, fields: Fields, now: float) -> None:
        number = fields["request"]
        request = self._requests[number]
        self._admit(number, now)  # The first token can arrive before the news of its admission.
        if not request.first_token_at:
            request.cached_tokens = fields["cached_tokens"]
            request.disk_cached_tokens = fields.get("disk_cached_tokens", 0)
            self._metrics.count("vllm:prompt_tokens", request.prompt_tokens)
            self._metrics.count("vllm:prompt_tokens_cached", request.cached_tokens)
            self._metrics.count("vllm:prefix_cache_queries", request.prompt_tokens)
            memory_hits = request.cached_tokens - request.disk_cached_tokens
            self._metrics.count("vllm:prefix_cache_hits", memory_hits)
            self._metrics.count("vllm:external_prefix_cache_queries", request.prompt_tokens - memory_hits)
            self._metrics.count("vllm:external_prefix_cache_hits", request.disk_cached_tokens)
        request.first_token_at[number] = now
        self._metrics.observe("vllm:time_to_first_token_seconds", now - request.received_at)

    def _count_step(self, fields: Fields) -> None:
        metrics = self._metrics
        metrics.observe("vllm:iteration_tokens_total", fields["tokens"])
        gap = fields["seconds"] + fields["idle_seconds"]
        metrics.observe("vllm:inter_token_latency_seconds", gap, weight=fields["decodes"])

    def _end_choice(self, fields: Fields, now: float) -> None:
        number = fields["request"]
        request = self._requests.pop(number)
        self._occupancy.waiting.discard(number)
        self._occupancy.running.discard(number)
        self._occupancy.adapters.pop(number, None)
        request.output_tokens.append(fields["output_tokens"])
        reason = VLLM_FINISH_REASONS.get(fields["reason"], "error")
        is_refused = reason == "error" and not request.is_accepted
        is_complete = reason in ("stop", "length")
        if not is_refused:
            self._metrics.count("vllm:request_success", finished_reason=reason)
        if is_complete and number in request.first_token_at:
            self._count_choice(request, number, now)
        if len(request.output_tokens) < request.choice_count:
            return
        if is_refused:
            self.observe("request_refused", {**request.first_event, "reason": fields["reason"]}, now)
            return
        if is_complete:
            self._count_request(request)
        self._print("request", **self._console_fields(request, fields["reason"], now))

    def _count_choice(self, request: LiveRequest, number: int, now: float) -> None:
        observe = self._metrics.observe
        admitted_at = request.admitted_at[number]
        first_token = request.first_token_at[number]
        output_tokens = request.output_tokens[-1]
        observe("vllm:e2e_request_latency_seconds", now - request.received_at)
        observe("vllm:request_queue_time_seconds", admitted_at - request.received_at)
        observe("vllm:request_prefill_time_seconds", first_token - admitted_at)
        observe("vllm:request_decode_time_seconds", now - first_token)
        observe("vllm:request_inference_time_seconds", now - admitted_at)
        observe("vllm:request_time_per_output_token_seconds", (now - first_token) / max(1, output_tokens - 1))
        observe("vllm:request_prompt_tokens", request.prompt_tokens)
        observe("vllm:request_generation_tokens", output_tokens)

    def _count_request(self, request: LiveRequest) -> None:
        observe = self._metrics.observe
        observe("vllm:request_max_num_generation_tokens", max(request.output_tokens))
        observe("vllm:request_prefill_kv_computed_tokens", request.prompt_tokens - request.cached_tokens)
        observe("vllm:request_params_max_tokens", request.max_tokens)
        observe("vllm:request_params_n", request.choice_count)

    def _console_fields(self, request: LiveRequest, outcome: str, now: float) -> Fields:
        first_token = min(request.first_token_at.values(), default=None)
        return {
            "request": request.first_event["request"],
            **ids_in(request.first_event),
            "model": self._metrics.model_name,
            "outcome": outcome,
            "prompt_tokens": request.prompt_tokens,
            "cached_tokens": request.cached_tokens,
            **({"disk_cached_tokens": request.disk_cached_tokens} if request.disk_cached_tokens else {}),
            "output_tokens": sum(request.output_tokens),
            "first_token_ms": None if first_token is None else round(1e3 * (first_token - request.received_at), 1),
            "total_ms": round(1e3 * (now - request.received_at), 1),
        }

    def _count_restart(self, fields: Fields) -> None:
        self._metrics.count("chairlift_restarts")
        model = {} if fields["name"] == "gateway" else {"model": self._metrics.model_name}
        self._print("restart", actor=fields["name"], status=fields["status"], **model)
        if not fields.get("contained", True):  # The crash made the scheduler drop its requests and its cache.
            self._requeue(set(self._occupancy.running))
            self._occupancy.held_tokens = 0
            self._occupancy.reusable_tokens = 0


def ids_in(fields: Fields) -> dict[str, str]:
    return {name: fields[name] for name in ID_FIELDS if fields.get(name)}
