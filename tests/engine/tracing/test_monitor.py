import pytest
from prometheus_client.parser import text_string_to_metric_families

from chairlift.engine.messages import CheckedDraft, Report, Running
from chairlift.engine.tracing.metrics import Metrics
from chairlift.engine.tracing.monitor import Monitor


class Engine:
    """Plays an engine's events to its monitor."""

    def __init__(self, metrics, name="m"):
        self.lines = []
        self.monitor = Monitor(metrics, lambda event, **fields: self.lines.append({"event": event, **fields}))
        self.log("engine_started", served_name=name, max_loras=4)

    def log(self, event, at=0.0, **fields):
        self.monitor.observe(event, fields, at)

    def report(self, event, **fields):
        self.monitor.observe_scheduler(Report([(event, fields)]), 0.0)

    def receive(self, request, choices=1, adapter="", **names):
        for choice in range(choices):
            self.log("request_received", request=request + choice, choice=choice, **names)
        self.log("request_accepted", request=request, prompt_tokens=100, max_tokens=20, adapter=adapter)

    def admit(self, *requests, at=0.0):
        self.monitor.observe_scheduler(Running(list(requests)), at)


def value(metrics, name, **labels):
    samples = [sample for family in text_string_to_metric_families(metrics.render()) for sample in family.samples]
    (found,) = [each for each in samples if each.name == f"vllm:{name}" and labels.items() <= each.labels.items()]
    return found.value


def queue(metrics):
    return value(metrics, "num_requests_waiting"), value(metrics, "num_requests_running")


def test_a_request_of_two_choices_gets_one_line_and_its_prompt_counts_once():
    metrics = Metrics()
    engine = Engine(metrics)
    engine.receive(1, choices=2, key="alice", request_id="mine")
    engine.admit(1, 2, at=1)
    engine.log("request_first_token", at=3, request=1, cached_tokens=64)
    engine.log("request_first_token", at=3, request=2, cached_tokens=0)
    engine.log("request_ended", at=7, request=1, reason="tool_calls", output_tokens=5)
    engine.log("request_ended", at=11, request=2, reason="length", output_tokens=9)
    (line,) = engine.lines
    assert (line["key"], line["request_id"], line["output_tokens"], line["total_ms"]) == ("alice", "mine", 14, 11_000)
    expected = {
        "prompt_tokens_total": 100,
        "prefix_cache_hits_total": 64,
        "request_queue_time_seconds_sum": 1 + 1,
        "request_prefill_time_seconds_sum": 2 + 2,
        "request_decode_time_seconds_sum": 4 + 8,
        "request_time_per_output_token_seconds_sum": 1 + 1,
        "request_max_num_generation_tokens_sum": 9,
    }
    assert {name: value(metrics, name) for name in expected} == expected
    assert value(metrics, "request_success_total", finished_reason="stop") == 1
    assert [value(metrics, "request_generation_tokens_bucket", le=le) for le in ("2.0", "5.0", "10.0")] == [0, 1, 2]


def test_a_step_counts_a_gap_for_each_stream_and_each_accepted_draft_token():
    metrics = Metrics()
    step = {"seconds": 0.03, "idle_seconds": 0.01, "decodes": 3, "tokens": 9, "generated": 7}
    engine = Engine(metrics)
    engine.report("step", **step)
    engine.monitor.count_delivered(7, [CheckedDraft(1, 3, 3), CheckedDraft(2, 1, 0), CheckedDraft(3, 2, 1)])
    assert value(metrics, "inter_token_latency_seconds_sum") == pytest.approx(3 * 0.04)
    totals = [value(metrics, f"spec_decode_num_{name}_total") for name in ("drafts", "draft_tokens", "accepted_tokens")]
    by_position = [value(metrics, "spec_decode_num_accepted_tokens_per_pos_total", position=each) for each in "012"]
    assert (totals, by_position) == ([3, 6, 4], [2, 1, 1])


def test_the_queue_is_counted_through_a_preemption_a_crash_and_a_reload():
    metrics = Metrics()
    old = Engine(metrics)
    old.log("engine_ready", blocks=10, block_size=32)
    old.receive(1, choices=3)
    old.admit(1, 2)
    old.report("request_preempted", request=2)
    assert queue(metrics) == (2, 1)
    old.log("actor_died", name="executor", status=-9, contained=False)
    assert queue(metrics) == (3, 0)
    old.admit(1, 2, 3)

    Engine(metrics, name="misspelt").log("engine_stopped")
    new = Engine(metrics)
    new.receive(4)
    assert queue(metrics) == (1, 3)
    for request in (1, 2, 3):
        old.log("request_ended", request=request, reason="abort", output_tokens=0)
    old.log("engine_stopped")
    assert (queue(metrics), value(metrics, "num_preemptions_total")) == ((1, 0), 1)


def test_the_adapters_of_live_requests_are_listed_for_the_inference_gateway():
    metrics = Metrics()
    engine = Engine(metrics)
    engine.log("engine_ready", blocks=10, block_size=32)
    for request, adapter in enumerate(["sql", "chat", "", "poems", "gone"], 1):
        engine.receive(request, adapter=adapter)
    engine.admit(1, 2, 3, 5)
    engine.log("request_ended", request=5, reason="abort", output_tokens=0)
    labels = {"max_lora": "4", "running_lora_adapters": "chat,sql", "waiting_lora_adapters": "poems"}
    assert value(metrics, "lora_requests_info", **labels) > 0
