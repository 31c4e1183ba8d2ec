import itertools
import json

import pytest

from chairlift import ChairliftError
from chairlift.engine.benchmark.traffic import Arrival, read_traffic
from chairlift.engine.scheduling.costs import Work
from chairlift.engine.tracing.page import render_page
from chairlift.engine.tracing.perfetto import chrome_events
from chairlift.engine.tracing.phases import Phase
from chairlift.engine.tracing.summary import fit_costs, summarise
from chairlift.engine.tracing.trace import Trace
from tests.support.traces import COST, RELEASED_LOG, explain, line, simulated_lines, trace_of


@pytest.fixture
def read(tmp_path):
    def read(lines):
        (tmp_path / "log").write_bytes(b"".join(lines))
        return Trace.read(tmp_path / "log")

    return read


@pytest.fixture(scope="module")
def crowded():
    return simulated_lines([Arrival(index / 10, 30, 60) for index in range(6)], max_num_seqs=3, kv_cache_tokens=160)


def test_a_summary_and_a_request_have_the_figures_that_can_be_worked_out_by_hand(read):
    trace = read(simulated_lines([Arrival(0, 40, 3), Arrival(0, 10, 1)], max_num_seqs=1))
    summary = summarise(trace)
    explained = explain(trace, 2)
    assert (summary["steps"], summary["output_tokens"], summary["prompt_tokens"]) == (5, 4, 50)
    assert summary["seconds"] == pytest.approx((42 + 18 + 11 + 11 + 20) / 1e3)
    assert summary["first_token_ms"]["p50"] == pytest.approx(42 + 18)
    assert summary["empty_cache_share"] == pytest.approx((32 + 24 + 23 + 22 + 22) / (4 * 64 + 32))
    assert explained["phases_ms"] == pytest.approx({Phase.WAITING.value: 82, Phase.PROMPT.value: 20})


def test_phases_add_up_to_the_total_also_through_preemption(read, crowded):
    trace = read(crowded)
    explained = [explain(trace, number) for number in range(1, 7)]
    assert any(each["preemptions"] and Phase.PREEMPTED.value in each["phases_ms"] for each in explained)
    assert [sum(each["phases_ms"].values()) for each in explained] == pytest.approx([e["total_ms"] for e in explained])


@pytest.mark.parametrize("actor", ["tokenizer", "detokenizer"])
def test_a_contained_death_counts_as_a_restart_and_ends_no_span(read, crowded, actor):
    undisturbed = read(crowded).runs[0]
    death = line(0.5, "frontend", "actor_died", name=actor, status=-9, contained=True)
    trace = read([*crowded, death, line(0.9, actor, "actor_ready", epoch=0)])
    assert summarise(trace)["restarts"] == 1
    assert [span for span, _ in trace.runs[0].spans_by_start()] == [span for span, _ in undisturbed.spans_by_start()]


@pytest.mark.parametrize("fields", [{}, {"contained": False}], ids=["older log", "not contained"])
def test_any_other_death_makes_running_requests_wait_for_the_restart(read, fields):
    lines = simulated_lines([Arrival(0, 10, 50)])
    trace = read([*lines, line(0.1, "frontend", "actor_died", name="detokenizer", status=-9, **fields)])
    phases_ms = explain(trace, 1)["phases_ms"]
    assert phases_ms[Phase.DECODING.value] == pytest.approx(100 - 20)
    assert phases_ms[Phase.RECOVERY.value] > 0
    assert summarise(trace)["restarts"] == 1


def test_the_first_token_gives_the_cached_tokens_if_the_admission_is_missing(read):
    def summary(*events):
        return summarise(read([line(0, "tokenizer", "request_encoded", request=1, prompt_tokens=128), *events]))

    first_token = line(2, "frontend", "request_first_token", request=1, cached_tokens=64)
    older_first_token = line(2, "frontend", "request_first_token", request=1)
    admitted = line(1, "scheduler", "request_admitted", request=1, step=1, row=0, cached_tokens=64)
    for events in ([first_token], [admitted, first_token], [first_token, admitted], [admitted, older_first_token]):
        assert summary(*events)["cache_hit_share"] == 0.5


def test_a_log_that_is_cut_anywhere_still_opens(read, crowded):
    whole = b"".join(crowded)
    for cut in range(2000, len(whole) - 2000, 4999):
        for part in (whole[:cut], whole[cut:]):
            trace = read([part])
            whole_lines = [each for each in part.splitlines() if each.startswith(b"{") and each.endswith(b"}")]
            assert summarise(trace)["steps"] == b"".join(whole_lines).count(b'"event":"step"')
            assert trace.notices()[0].startswith(("The log's start is missing", "Unfinished requests"))
            assert "DATA" in render_page(trace.shown_runs("cut"), [])


def test_the_order_in_which_actors_wrote_does_not_matter(read, crowded):
    assert summarise(read(sorted(crowded, key=lambda each: json.loads(each)["actor"]))) == summarise(read(crowded))


def test_a_second_run_in_the_same_file_keeps_its_own_request_numbers(read, crowded):
    second = [each.replace(b"replica-1", b"later") for each in simulated_lines([Arrival(100, 5, 2)])]
    trace = read([*crowded, b'{"ts": 1, "act\n', *second])
    assert [explain(trace, name)["prompt_tokens"] for name in ("1", "1:1", "2:1", "6")] == [5, 30, 5, 30]
    summary = summarise(trace)
    assert (summary["runs"], summary["requests"], summary["skipped_lines"]) == (2, 7, 1)
    assert summary["seconds"] < 10


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"time,tokens\n", "not a Chairlift log"),
        (b'{"ts": 0, "actor": "frontend", "event": "engine_started", "format": 99}', "newer"),
    ],
)
def test_other_files_are_refused(read, content, message):
    with pytest.raises(ChairliftError, match=message):
        read([content])


def test_costs_are_fitted_from_a_log(read, crowded):
    work = Work(2, 2, 100).with_chunk(0, 20)
    assert fit_costs(read(crowded)).seconds(work) == pytest.approx(COST(work), rel=0.02)


def test_time_in_the_vision_tower_is_a_phase_of_its_request_and_a_cause_for_those_who_wait():
    def step(number, **fields):
        return line(number, "scheduler", "step", step=number, ended=number, seconds=1, blocked_by="step_size", **fields)

    trace = trace_of([
        *(line(0, "scheduler", "request_queued", request=request) for request in (1, 2)),
        line(0, "scheduler", "request_admitted", request=1, step=1),
        step(1, tower_seconds=1, tower_requests=[1]),
        step(2, tower_seconds=0.75, tower_requests=[1], tokens=64, chunks=[(1, 64, 1)]),
    ])  # fmt: skip
    assert explain(trace, 1)["phases_ms"] == {"executor: encoding its images": 1750, "executor: prompt chunks": 250}
    assert [(wait["cause"], wait["ms"]) for wait in explain(trace, 2)["waits"]] == [("tower", 2000)]
    assert summarise(trace)["vision_tower_seconds"] == 1.75
    assert fit_costs(trace).seconds(Work(tokens=64, rows=1)) == pytest.approx(0.25)


def test_slices_of_a_chrome_trace_do_not_overlap_in_a_thread(read, crowded):
    slices = [event for event in chrome_events(*read(crowded).shown_runs("log"), 1) if event["ph"] == "X"]
    assert {event["name"] for event in slices} >= {"hybrid", "decode", "prompt", "decoding"}
    for one, following in itertools.pairwise(sorted(slices, key=lambda event: (event["tid"], event["ts"]))):
        assert one["tid"] != following["tid"] or one["ts"] + one["dur"] <= following["ts"]


def test_a_request_is_found_by_either_id_and_never_by_the_id_of_another_servers_response():
    ids = {"request_id": "2", "response_id": "0123456789abcdef"}
    received = [
        line(0, "frontend", "request_received", request=1, **ids),
        line(1, "frontend", "request_received", request=2),
    ]
    refused = line(2, "gateway", "request_refused", reason="denied", request_id="turned away")
    trace = trace_of([*received, refused])
    assert [explain(trace, name)["request"] for name in ("2", "chatcmpl-1-0123456789abcdef", "1:2")] == [1, 1, 2]
    assert explain(trace, "turned away")["outcome"] == "denied"
    assert summarise(trace)["refusals"] == {"denied": 1}
    assert not trace.find("chatcmpl-1-ffffffffffffffff")


def test_replicas_share_a_clock_and_a_later_run_has_its_own():
    replicas = simulated_lines([Arrival(0, 5, 2), Arrival(3, 5, 2)], replicas=2)
    later = line(100, "frontend", "request_received", request=1, run="later")
    assert [shown.origin for shown in trace_of([*replicas, later]).shown_runs("log")] == [0, 0, 100]


def test_a_log_of_the_first_release_opens_whole_and_gives_step_costs():
    """Four requests for two slots, then one that came while the scheduler was restarting, then a refused one."""
    trace = Trace.read(RELEASED_LOG)
    summary = summarise(trace)
    assert (summary["outcomes"], summary["output_tokens"]) == ({"length": 6, "invalid_request": 1}, 4 + 4 * 5 + 3)
    assert not trace.notices()
    assert explain(trace, "cmpl-5-0123456789abcdef")["waits"][0]["cause"] == "slots"
    assert explain(trace, 6)["waits"][0]["cause"] == "restart"
    assert fit_costs(trace).seconds(Work(1, 1, 10)) > 0
    assert len(read_traffic(RELEASED_LOG)) == 6
