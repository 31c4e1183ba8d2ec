"""The page, in a real browser."""

import json
import os
import random
import re
import shutil
import signal

import msgspec
import pytest

from chairlift import RequestError, launch
from chairlift.engine.benchmark.traffic import Arrival
from chairlift.engine.tracing.page import render_page
from chairlift.engine.tracing.trace import Trace
from tests.support.browser import chromium
from tests.support.processes import chairlift, eventually, logged, pid_of
from tests.support.traces import RELEASED_LOG, explain, line, simulated_lines, trace_of

pytestmark = pytest.mark.slow
HOSTILE = "</script><img src=x onerror=\"document.title='injected'\">"
CROWD = [Arrival(index / 100, 30, 10 + index % 7) for index in range(60)]
LISTED = "[...document.querySelectorAll('#list tbody button')].map(button => button.firstChild.data.trim())"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(*traces, title="log", **window):
        runs = [shown for trace in traces for shown in trace.shown_runs(title)]
        (tmp_path / "page.html").write_text(render_page(runs, traces[0].notices()))
        browser.open(tmp_path / "page.html", **window)

    return show


def point_at(browser, time, y):
    """Where a time is in the window. `y` is on the first panel's canvas, as JavaScript."""
    box = "panels[0].canvas.getBoundingClientRect()"
    return browser.evaluate(f"[{box}.left + Math.floor(panels[0].scale.xOf({time})), {box}.top + {y}]")


def hover(browser, time, y):
    browser.mouse("mouseMoved", *point_at(browser, time, y))
    return browser.text("#tooltip")


def painted_colours(browser):
    return browser.evaluate("""{
        const canvas = panels[0].canvas, found = new Set(), left = panels[0].scale.left;
        const { data } = canvas.getContext("2d").getImageData(left, 0, canvas.width - left, panels[0].bands[0].bottom);
        for (let at = 0; at < data.length; at += 4)
            if (data[at + 3] == 255) found.add(`rgb(${data.slice(at, at + 3).join(", ")})`);
        [...found];
    }""")


def test_by_keyboard_a_request_is_found_and_its_life_is_shown_and_names_stay_text(browser, show):
    events = [json.loads(each) for each in simulated_lines(CROWD)]
    received = next(each for each in events if (each["event"], each.get("request")) == ("request_received", 42))
    received |= {"request_id": HOSTILE, "key": "alice"}
    show(trace_of(map(msgspec.json.encode, events)), title=HOSTILE)
    browser.press("/", *"ALICE", "Enter")
    details = browser.text("#details")
    assert details.startswith("Request 42: length")
    assert all(text in details for text in (HOSTILE, "a free slot", "--max-num-seqs", "executor: decoding"))
    assert browser.evaluate("[document.title, document.images.length]") == ["Chairlift trace", 0]

    browser.press("0", "+", "+", "ArrowRight")
    assert browser.evaluate("view.from > view.totalSeconds / 3 && view.seconds < view.totalSeconds / 2")
    browser.press("Escape")
    assert browser.evaluate("document.getElementById('details').hidden")


def test_a_real_engines_drafts_show_in_the_summary_the_request_and_the_page(browser, show, tiny, tmp_path):
    log = tmp_path / "log"
    with launch(tiny, device="cpu", log=log) as client:
        usage = client.generate("a" * 20, max_tokens=300, logit_bias={ord("a"): 100}).usage
        eventually(lambda: logged(log, "request_finished"))
    accepted = usage.accepted_draft_tokens
    drafted = accepted + usage.rejected_draft_tokens
    assert accepted > 0
    for flags in ((), ("--request", 1)):
        printed = chairlift("trace", log, *flags).stdout
        assert re.search(rf"drafted tokens +{drafted}\s+accepted draft tokens +{accepted}\s", printed)
    show(Trace.read(log))
    browser.press("/", "Enter")
    assert f"{accepted} of {drafted} tokens accepted" in browser.text("#details")


def test_the_list_is_sorted_by_latency_and_the_arrows_move_through_it(browser, show):
    show(trace_of(simulated_lines([Arrival(0, 5, 20), Arrival(0, 5, 50), Arrival(0.5, 5, 2)])))
    assert browser.evaluate(LISTED) == ["2", "1", "3"]
    browser.press("/", "ArrowDown", "ArrowDown")
    assert browser.text("#details h2") == "Request 1: length"
    browser.press("/", *["Tab"] * 5, "Enter")  # To the last column's header.
    assert browser.evaluate(LISTED) == ["3", "1", "2"]


def test_the_pointer_describes_zooms_and_selects(browser, show):
    show(trace_of(simulated_lines(CROWD)))
    first_slot = "panels[0].bands.at(-1).top + 2"
    assert "slot 0: request 1 (length) \nexecutor: prompt chunks: 40 ms" in hover(browser, 0.02, first_slot)
    at = point_at(browser, 0.02, first_slot)
    for type in ("mousePressed", "mouseReleased"):
        browser.mouse(type, *at, button="left", clickCount=1)
    browser.mouse("mouseWheel", *at, deltaX=0, deltaY=-400)
    assert browser.text("#details h2") == "Request 1: length"
    assert browser.evaluate("view.seconds < view.totalSeconds / 2")


def test_every_wait_has_a_lane_and_each_colour_is_in_the_legend_of_either_scheme(browser, show):
    trace = trace_of(simulated_lines(CROWD, policy="fair", max_num_seqs=3, kv_cache_tokens=160))
    backgrounds = set()
    for scheme in ("light", "dark"):
        show(trace, scheme=scheme)
        legend = "[...document.querySelectorAll('#legend i')].map(each => getComputedStyle(each).backgroundColor)"
        assert set(painted_colours(browser)) <= set(browser.evaluate(legend))
        assert all(
            browser.evaluate(
                "DATA.kinds.map(kind => getComputedStyle(document.body).getPropertyValue(`--${kind.name}`))"
            )
        )
        backgrounds.add(browser.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert browser.evaluate("runs[0].lanes.queue.length") == browser.evaluate("panels[0].measure()[0]") > 32


def test_refusals_restarts_and_a_cut_are_all_shown(browser, show):
    lines = RELEASED_LOG.read_bytes().splitlines(keepends=True)
    last = json.loads(lines[-1])
    refused = line(last["ts"], "gateway", "request_refused", run=last["run"], reason="denied")
    unfinished = line(last["ts"], "tokenizer", "request_encoded", run=last["run"], request=8, prompt_tokens=5)
    show(trace_of([*lines, refused, unfinished, b'{"ts": 1']))
    assert all(text in browser.text("#legend") for text in ("engine restarting", "refused or failed"))
    assert all(text in browser.text("#notices") for text in ("Unfinished requests: 1", "Skipped lines: 1"))
    assert all(text in browser.text("#list") for text in ("denied", "invalid_request"))
    browser.press("/", *"unfinished", "Enter")
    assert "not ended in this log" in browser.text("#details")


def test_two_runs_fit_a_small_window_on_one_scale_and_the_wheel_scrolls_past_them(browser, show):
    light = trace_of(simulated_lines([Arrival(0, 5, 20)] * 3, max_num_seqs=64))
    heavy = trace_of(simulated_lines(CROWD, max_num_seqs=64, max_num_batched_tokens=256))
    show(light, heavy, width=800, height=600)
    assert browser.evaluate("panels[0].bands.at(-1).labels") == ["3 of 32 slots"]
    assert browser.evaluate("new Set(panels.map(panel => panel.bands.at(-1).laneHeight)).size") == 1
    assert browser.evaluate("panels[1].canvas.getBoundingClientRect().bottom") <= 600
    column_of_cache_curve = """{
        const { canvas, curves: [, { top, bottom }], scale } = panels[0];
        const { data } = canvas.getContext("2d").getImageData(scale.xOf(0.1), top, 1, bottom - top);
        data.filter((alpha, at) => at % 4 == 3 && alpha).length / (bottom - top);
    }"""
    assert 0 < browser.evaluate(column_of_cache_curve) < 0.3
    browser.mouse("mouseWheel", *point_at(browser, 0.1, 5), deltaX=0, deltaY=200)
    assert browser.evaluate(
        "new Promise(done => (scrollY ? done(true) : addEventListener('scroll', () => done(true))))"
    )


def count_pixels(browser, colour, panel=0):
    """Of one of the style sheet's colours, among those of a panel's bands that are in the window and not covered."""
    return browser.evaluate(f"""{{
        const {{ canvas, bands, scale }} = panels[{panel}], box = canvas.getBoundingClientRect();
        const wanted = getComputedStyle(document.body).getPropertyValue("--{colour}").trim();
        let count = 0;
        for (let y = 0; y < bands.at(-1).bottom; y++) {{
            if (document.elementFromPoint(box.right - 30, box.top + y + 0.5) !== canvas) continue;
            const {{ data }} = canvas.getContext("2d").getImageData(scale.left, y, scale.right - scale.left, 1);
            for (let at = 0; at < data.length; at += 4) {{
                const hex = [...data.slice(at, at + 4)].map(byte => byte.toString(16).padStart(2, "0")).join("");
                count += `#${{hex}}` === `${{wanted}}ff`;
            }}
        }}
        count;
    }}""")


def is_in_the_window(browser, selector):
    box = browser.evaluate(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")
    width, height = browser.evaluate("[innerWidth, innerHeight]")
    return 0 <= box["left"] < box["right"] <= width and 0 <= box["top"] < box["bottom"] <= height


def test_escape_clears_the_search_and_brings_all_requests_back(browser, show):
    show(trace_of(simulated_lines(CROWD)))
    browser.press("/", *"zzz")
    assert browser.evaluate(LISTED) == []
    browser.press("Escape")
    assert (len(browser.evaluate(LISTED)), browser.text("#count")) == (60, "60 requests")


@pytest.mark.parametrize("width", [400, 1000, 1400])
def test_a_selected_requests_card_and_bars_are_in_view_among_many_lanes_and_replicas(browser, show, width):
    arrivals = [Arrival(index / 1000, 8, 20) for index in range(1500)]
    show(trace_of(simulated_lines(arrivals, replicas=6, max_num_seqs=200, max_num_batched_tokens=512)), width=width)
    assert browser.evaluate("panels[5].bands.at(-1).stride") > 1
    for panel, index in [(5, 101), (5, 102), (0, 3)]:
        browser.press("/", *browser.evaluate(f"runs[{panel}].requests[{index}].name"), "Enter")
        assert is_in_the_window(browser, "#details h2")
        assert count_pixels(browser, "text", panel) > 100  # The outline.


def test_the_prompts_share_of_a_long_runs_area_is_their_share_of_its_time(browser, show):
    rng = random.Random(0)
    trace = trace_of(simulated_lines([Arrival(0, 4, rng.randint(20, 80)) for _ in range(2000)], max_num_seqs=8))
    show(trace)
    (run,) = trace.runs
    seconds = {"PROMPT": 0, "DECODING": 0}
    for span, _ in run.spans_by_start():
        seconds[span.phase.name] = seconds.get(span.phase.name, 0) + span.end - span.start
    prompt, *decoding = (count_pixels(browser, name) for name in ("prompt", "decoding", "decoding_alternate"))
    assert prompt / sum(decoding) == pytest.approx(seconds["PROMPT"] / seconds["DECODING"], rel=0.25)


def test_the_tooltip_of_a_wait_has_the_causes_that_the_command_gives_and_follows_the_keys(browser, show):
    trace = trace_of(simulated_lines([Arrival(0, 300, 40), Arrival(0, 5, 40), Arrival(0, 5, 5)]))
    show(trace)
    waits = explain(trace, 3)["waits"]
    assert len(waits) > 1
    tooltip = hover(browser, 0.6, "panels[0].bands[0].barsOf(runs[0].requests[2])[0].top + 2")
    shown = {cause: float(ms) for cause, ms in re.findall(r"  for (.+): ([\d.]+) ms", tooltip)}
    assert shown == {wait["waited_for"]: pytest.approx(wait["ms"], rel=0.01) for wait in waits}
    browser.press("+", "+", "ArrowRight", "ArrowRight", "ArrowRight")
    assert float(browser.text("#tooltip").split()[1]) > 0.7


def test_a_window_of_400_pixels_keeps_the_totals_and_the_axis_and_a_selection_fades_nothing(browser, show):
    show(trace_of(simulated_lines(CROWD)), title="a-long-name-" * 8, width=400)
    assert is_in_the_window(browser, "#panels h2 span")
    labels = browser.evaluate("""{
        const labels = [], pen = panels[0].canvas.getContext("2d");
        pen.fillText = text => labels.push(text);
        panels[0].drawAxis(pen, {});
        labels;
    }""")
    assert len(labels) >= 3
    before = count_pixels(browser, "prompt")
    browser.evaluate("document.getElementById('details').style.visibility = 'hidden'; view.select(runs[0].requests[0])")
    browser.press()
    assert count_pixels(browser, "prompt") > 0.8 * before > 0


def test_a_real_log_with_two_models_a_restart_a_reload_and_a_refusal_is_drawn_whole(browser, tiny, tmp_path):
    log, page = tmp_path / "log", tmp_path / "page.html"
    second = shutil.copytree(tiny, tmp_path / "second")
    models = [{"model": tiny, "served_model_name": "a"}, {"model": second, "served_model_name": "b"}]
    with launch(models, device="cpu", log=log, kv_cache_tokens=4096) as client:
        for name in "ab":
            client.generate("Hi", max_tokens=20, model=name)
        with pytest.raises(RequestError):
            client.generate("Hi", model="neither")
        os.utime(second / "model.safetensors")
        os.kill(client.pid, signal.SIGHUP)
        eventually(lambda: logged(log, "reload_done"), seconds=120)
        os.kill(pid_of(log, "executor"), signal.SIGKILL)
        client.generate("Hi", max_tokens=20, model="b")
    (tmp_path / "unused").write_bytes(log.read_bytes().splitlines(keepends=True)[0])
    assert chairlift("trace", log, tmp_path / "unused", "--html", page).returncode == 0
    browser.open(page)
    totals = browser.evaluate("[...document.querySelectorAll('#panels h2 span')].map(each => each.innerText)")
    assert [text.split(" in ")[0] for text in totals] == ["1 request and 1 refusal", "1 request", "1 request"]
    assert browser.text("#count") == "3 requests and 1 refusal"
    assert "unused: The log has no requests yet" in browser.text("#notices")
    browser.press("/", "Enter")
    assert "the engine restarting" in browser.text("#details")


def million_events(spike_request):
    """Copies of one simulated request's lines, a second apart. One of them has a step of 777 ms."""
    template = [json.loads(each) for each in simulated_lines([Arrival(0, 10, 13)])]
    opening, life = template[:2], template[2:]
    yield from opening
    for number in range(1, 1_000_000 // len(life) + 2):
        for event in life:
            copy = event | {"ts": event["ts"] + number}
            if "request" in event:
                copy["request"] = number
            if event["event"] == "step":
                copy |= {
                    "ended": event["ended"] + number,
                    "chunks": [[number, *rest] for _, *rest in event.get("chunks", ())],
                }
                if (number, event["step"]) == (spike_request, 1):
                    copy["seconds"] = 0.777
            yield copy


def test_in_a_log_of_a_million_events_a_spike_is_described_and_a_request_is_found(browser, show, tmp_path):
    with (tmp_path / "log").open("wb") as file:
        file.writelines(msgspec.json.encode(event) + b"\n" for event in million_events(spike_request=31_416))
    show(Trace.read(tmp_path / "log"))
    assert "step of 777 ms" in hover(browser, 31_414.5, "panels[0].curves[2].bottom - 2")
    browser.press("/", *"31416", "Enter")
    assert browser.text("#details h2") == "Request 31416: length"
