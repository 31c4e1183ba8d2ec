import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest

from chairlift import ChairliftError
from chairlift.actors.runtime import logfile
from chairlift.engine.benchmark.planning import Deployment
from chairlift.engine.benchmark.traffic import Arrival
from chairlift.engine.scheduling.costs import Costs, Work
from chairlift.engine.tracing.page import render_page
from chairlift.engine.tracing.perfetto import chrome_events
from chairlift.engine.tracing.summary import explain_request, fit_costs, summarise
from chairlift.engine.tracing.trace import Phase, Trace

COST = Costs(step=0.01, token=0.001).seconds


def simulated_lines(arrivals, slots=2, cache=None):
    lines = []
    Deployment("fcfs", slots, 32, cache, 1, 1e6, False, COST).simulate(
        arrivals, lambda event: lines.append(msgspec.json.encode(event) + b"\n")
    )
    return lines


@pytest.fixture
def read(tmp_path):
    def read(lines):
        (tmp_path / "log").write_bytes(b"".join(lines))
        return Trace.read(tmp_path / "log")

    return read


@pytest.fixture(scope="module")
def crowded():
    return simulated_lines([Arrival(index / 10, 30, 60) for index in range(6)], slots=3, cache=160)


def test_a_summary_and_a_request_have_the_figures_that_can_be_worked_out_by_hand(read):
    trace = read(simulated_lines([Arrival(0, 40, 3), Arrival(0, 10, 1)], slots=1))
    summary, explained = summarise(trace), explain_request(*trace.find("2"))
    assert (summary["steps"], summary["output_tokens"], summary["prompt_tokens"]) == (5, 4, 50)
    assert summary["seconds"] == pytest.approx((42 + 18 + 11 + 11 + 20) / 1e3)
    assert summary["first_token_ms"]["p50"] == pytest.approx(42 + 18)
    assert summary["empty_cache_share"] == pytest.approx((32 + 24 + 23 + 22 + 22) / (4 * 64 + 32))
    assert explained["phases_ms"] == pytest.approx({Phase.WAITING.value: 82, Phase.PROMPT.value: 20})


def test_phases_add_up_to_the_total_also_through_preemption(read, crowded):
    (run,) = read(crowded).runs
    explained = [explain_request(run, request) for request in run.requests.values()]
    assert any(each["preemptions"] and Phase.PREEMPTED.value in each["phases_ms"] for each in explained)
    assert [sum(each["phases_ms"].values()) for each in explained] == pytest.approx([e["total_ms"] for e in explained])


def test_a_log_that_is_cut_anywhere_still_opens(read, crowded):
    whole = b"".join(crowded)
    for cut in range(2000, len(whole) - 2000, 4999):
        for part in (whole[:cut], whole[cut:]):
            trace = read([part])
            assert summarise(trace)["steps"] == part.count(b'"event":"step"') - any(
                b'"event":"step"' in line and not (line.startswith(b"{") and line.endswith(b"}"))
                for line in part.splitlines()
            )
            assert "PANELS" in render_page({"cut": trace.runs[0]})


def test_the_order_in_which_actors_wrote_does_not_matter(read, crowded):
    assert summarise(read(sorted(crowded, key=lambda line: json.loads(line)["actor"]))) == summarise(read(crowded))


def test_a_second_run_in_the_same_file_keeps_its_own_request_numbers(read, crowded):
    second = [line.replace(b"replica-1", b"later") for line in simulated_lines([Arrival(100, 5, 2)])]
    trace = read([*crowded, b'{"ts": 1, "act\n', *second])
    assert [trace.find(name)[1].prompt_tokens for name in ("1", "1:1", "2:1", "6")] == [5, 30, 5, 30]
    summary = summarise(trace)
    assert (summary["runs"], summary["requests"], summary["skipped_lines"]) == (2, 7, 1)
    assert summary["seconds"] < 10


@pytest.mark.parametrize(("content", "message"), [
    (b"time,tokens\n", "not a Chairlift log"),
    (b'{"ts": 0, "actor": "frontend", "event": "engine_started", "format": 99}', "newer"),
])  # fmt: skip
def test_other_files_are_refused(read, content, message):
    with pytest.raises(ChairliftError, match=message):
        read([content])


def test_costs_are_fitted_from_a_log(read, crowded):
    work = Work(2, 2, 100).with_chunk(0, 20)
    assert fit_costs(read(crowded)).seconds(work) == pytest.approx(COST(work), rel=0.02)


def test_a_log_rotates_at_its_limit_and_both_parts_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "ROTATE_BYTES", 2000)
    file = logfile.LogFile(str(tmp_path / "log"), "run", "frontend")
    for request in range(1, 201):
        file.log("request_received", request=request)
        file.flush()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2 * 2200
    kept = list(Trace.read(tmp_path / "log").runs[0].requests)
    assert kept == list(range(kept[0], 201))
    assert len(kept) > 15


def test_slices_of_a_chrome_trace_do_not_overlap_in_a_thread(read, crowded):
    slices = [event for event in chrome_events("log", read(crowded).runs[0], 1) if event["ph"] == "X"]
    assert {event["name"] for event in slices} >= {"hybrid", "decode", "prompt", "decoding"}
    for one, following in itertools.pairwise(sorted(slices, key=lambda event: (event["tid"], event["ts"]))):
        assert one["tid"] != following["tid"] or one["ts"] + one["dur"] <= following["ts"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_the_page_zooms_and_hovers_and_names_stay_text(read, crowded, tmp_path):
    name = "</script><script>document.title='injected'</script>"
    actions = """<script>
        const canvas = document.querySelector("canvas"), box = canvas.getBoundingClientRect();
        const at = {clientX: box.left + 125, clientY: box.top + panels[0].bands[1].top + 4};
        canvas.dispatchEvent(new PointerEvent("pointermove", at));
        canvas.dispatchEvent(new WheelEvent("wheel", {...at, deltaY: -400}));
        document.title += ` zoomed ${view.to - view.from < whole / 2}`;
    </script>"""
    (tmp_path / "page.html").write_text(render_page({name: read(crowded).runs[0]}) + actions)
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--no-first-run", f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    page = subprocess.check_output(["chromium", *flags, "--dump-dom", tmp_path / "page.html"], text=True, timeout=60)
    assert "<title>Chairlift trace zoomed true</title>" in page
    assert "slot 0: request 1, prompt chunk for 40 ms" in page


def test_old_default_logs_are_removed_but_not_those_of_running_engines_nor_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "chairlift").mkdir()
    kept = [f"20200101-000000-{os.getpid()}.jsonl", "1-mine.jsonl"]
    ended = [f"20200102-0000{second}-99999999.jsonl" for second in range(10, 25)]
    for name in kept + ended:
        (tmp_path / "chairlift" / name).touch()
    new = Path(logfile.prepare_log(None))
    assert {path.name for path in new.parent.iterdir()} == {*kept, *ended[-logfile.KEPT_LOGS :], new.name}
