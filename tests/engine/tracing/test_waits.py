import json
from pathlib import Path

import pytest

from chairlift.engine.benchmark.traffic import Arrival
from chairlift.engine.tracing.phases import Phase
from chairlift.engine.tracing.trace import Trace
from chairlift.engine.tracing.waits import queue_lengths
from tests.support.processes import eventually, logged
from tests.support.traces import RELEASED_LOG, explain, line, simulated_lines, trace_of

STREAM = Arrival(0, 10, 200)
LATE = Arrival(0.5, 10, 2)
BIG_STEPS = {"max_num_seqs": 8, "max_num_batched_tokens": 512}
URGENT = [Arrival(0.51, 10, 100, priority=-10)] * 4


def waits_ms(trace, request):
    return {wait["cause"]: wait["ms"] for wait in explain(trace, request)["waits"]}


@pytest.mark.parametrize(
    ("cause", "others", "settings", "advised"),
    [
        ("slots", [STREAM] * 2, {}, {"max_num_seqs": 3}),
        ("kv_cache", [Arrival(0, 200, 50)], {"kv_cache_tokens": 256}, {"kv_cache_tokens": 1024}),
        ("static_batch", [STREAM], {"policy": "static"}, {"policy": "fair"}),
        ("latency_target", [STREAM] * 6, BIG_STEPS | {"target_gap_ms": 18}, {"target_gap_ms": 100}),
        ("latency_target", [STREAM, Arrival(0.4, 400, 1)], BIG_STEPS | {"target_gap_ms": 20}, {"target_gap_ms": 1000}),
        ("token_budget", [Arrival(0.4, 200, 1)], {"max_num_batched_tokens": 2}, {"max_num_batched_tokens": 512}),
        ("turns", [Arrival(0, 10, 50), *URGENT], {"policy": "fair", "max_num_seqs": 1}, {"policy": "fcfs"}),
    ],
)
def test_the_flag_that_goes_with_a_waits_cause_shortens_it(cause, others, settings, advised):
    arrivals = sorted([*others, LATE], key=lambda arrival: arrival.time)
    number = arrivals.index(LATE) + 1
    before = waits_ms(trace_of(simulated_lines(arrivals, **settings)), number)
    after = waits_ms(trace_of(simulated_lines(arrivals, **settings | advised)), number)
    assert before[cause] > 0.9 * sum(before.values())
    assert sum(after.values()) < before[cause] / 3


def test_the_waits_of_a_request_add_up_to_its_waiting_phases():
    arrivals = [Arrival(index / 20, 20 + 37 * (index % 4), 40, tenant=index % 3) for index in range(20)]
    trace = trace_of(simulated_lines(arrivals, policy="fair", max_num_seqs=4, kv_cache_tokens=320, run_ahead=True))
    for number in range(1, 21):
        phases = explain(trace, number)["phases_ms"]
        waiting = sum(phases.get(phase.value, 0) for phase in (Phase.WAITING, Phase.PAUSED, Phase.PREEMPTED))
        assert sum(waits_ms(trace, number).values()) == pytest.approx(waiting)


def test_a_real_engine_names_a_shared_prefix_and_a_grammar(client):
    shared = client.generate(list(range(200)) * 8, n=2, max_tokens=1, cache_salt="waits").request + 1
    formed = client.generate("Hi", structured_outputs={"regex": "w+a+i+t+s"}, max_tokens=1).request
    log = client.info().log
    eventually(lambda: logged(log, "request_finished", request=formed) and logged(log, "request_ended", request=formed))
    trace = Trace.read(Path(log))
    assert "shared_prefix" in waits_ms(trace, shared)
    assert "grammar" in waits_ms(trace, formed)


@pytest.mark.parametrize(
    ("outage", "recovery", "cause"),
    [
        (("frontend", "engine_started", {}), ("frontend", "engine_ready"), "loading"),
        (("frontend", "actor_died", {"name": "executor"}), ("frontend", "engine_ready"), "restart"),
        (("frontend", "actor_died", {"name": "tokenizer", "contained": True}), ("tokenizer", "actor_ready"), "restart"),
    ],
)
def test_a_request_that_arrives_in_an_outage_waits_for_it_and_a_later_one_does_not(outage, recovery, cause):
    actor, event, fields = outage
    lines = [line(0, actor, event, **fields), line(5, *recovery)]
    for request, arrival in ((1, 2), (2, 6)):
        lines.append(line(arrival, "frontend", "request_received", request=request))
        lines.append(line(max(5, arrival) + 0.01, "tokenizer", "request_encoded", request=request))
    trace = trace_of(lines)
    assert waits_ms(trace, 1)[cause] > 3000
    assert not waits_ms(trace, 2)


def test_a_request_in_its_last_step_does_not_count_as_waiting():
    events = map(json.loads, simulated_lines([Arrival(0, 10, 5), Arrival(0, 10, 9)], run_ahead=True))
    assert not any(event.get("waiting") for event in events)


def test_the_queues_length_follows_the_waits_whatever_an_old_logs_steps_say():
    (run,) = Trace.read(RELEASED_LOG).runs
    times, lengths = queue_lengths([span for span, _ in run.spans_by_start()])
    after_the_last_admission = (times >= run.requests[5].admitted) & (times < run.requests[6].received)
    assert (lengths.max(), lengths[after_the_last_admission].tolist()) == (4, [0])


def test_an_http_call_that_arrives_while_the_engine_loads_waits_for_the_loading():
    lines = [
        line(0, "frontend", "engine_started"),
        line(1, "frontend", "request_received", request=1, gateway_seconds=0.01),
        line(4, "frontend", "engine_ready"),
        line(4, "frontend", "request_ended", request=1, reason="abort"),
    ]
    (wait,) = explain(trace_of(lines), 1)["waits"]
    assert (wait["cause"], wait["ms"]) == ("loading", 3000)
