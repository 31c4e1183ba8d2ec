import asyncio
import io
import json
import os
import shutil
import subprocess

import pytest

from chairlift import AsyncClient, launch
from chairlift.bin import batch_runner
from chairlift.engine.api.batch_files import read_lines
from chairlift.engine.settings import Settings
from chairlift.engine.weights.answer_digest import model_digest
from chairlift.engine.weights.checkpoint import read_checkpoint
from tests.support.processes import CHAIRLIFT, chairlift, eventually


@pytest.fixture
def batch(client, tmp_path):
    def batch(name, content, *flags):
        if content is not None:
            (tmp_path / name).write_bytes(content)
        return chairlift("batch", tmp_path / name, tmp_path / "out", "--connect", client.endpoint, *flags)

    return batch


def results(tmp_path):
    return list(map(json.loads, (tmp_path / "out").read_bytes().splitlines()))


def texts(tmp_path):
    return [result["error"] or result["response"]["body"]["choices"][0]["text"] for result in results(tmp_path)]


def request(custom_id, url="/v1/completions", **body):
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "tiny", **body}}
    ).encode()


def test_bad_lines_are_reported_in_their_places_and_the_others_answered(batch, client, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    lines = [
        request("a", prompt="Hi", seed=1), b"{broken", b"", request("b", prompt="Hi", top_p=7), b'{"body": "\xff"}',
        request("c", "/v1/moderations"), request("d", "/v1/chat/completions", messages=chat, max_tokens=4, seed=1),
    ]  # fmt: skip
    assert "6 results" in (run := batch("in.jsonl", b"\n".join(lines))).stderr
    first, *bad, last = results(tmp_path)
    assert (run.returncode, first["custom_id"], last["custom_id"], bad[1]["custom_id"]) == (0, "a", "d", "b")
    assert first["response"]["body"]["choices"][0]["text"] == client.generate("Hi", seed=1, max_tokens=16).text
    assert (
        last["response"]["body"]["choices"][0]["message"]["content"] == client.generate(chat, max_tokens=4, seed=1).text
    )
    assert [result["error"]["message"][:11] for result in bad] == [
        "Line 2: The",
        "Line 4: top",
        "Line 5: The",
        "Line 6: url",
    ]


def test_prompts_saved_on_windows_give_the_same_answers(batch, client, tmp_path):
    batch("in.txt", "\ufeffone\r\n\r\n山\r\n".encode(), "--seed", 1, "--max-tokens", 5)
    assert texts(tmp_path) == [client.generate(prompt, seed=1, max_tokens=5).text for prompt in ("one", "山")]


def test_a_run_that_is_killed_goes_on_with_no_line_lost_or_doubled(batch, client, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"prompt {number}\n" for number in range(1500)))
    out, flags = tmp_path / "out", ["--seed", "1", "--max-tokens", "40"]
    with subprocess.Popen([*CHAIRLIFT, "batch", tmp_path / "in.txt", out, "--connect", client.endpoint, *flags]) as run:
        eventually(lambda: out.exists() and out.stat().st_size > 5000)
        run.kill()
    kept = out.read_bytes()[:-30]
    out.write_bytes(kept)
    assert "from an earlier run" in batch("in.txt", None, *flags).stderr
    assert out.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    assert [result["custom_id"] for result in results(tmp_path)] == [f"line-{number}" for number in range(1, 1501)]
    expected = client.generate_many([f"prompt {number}" for number in range(1500)], seed=1, max_tokens=40)
    assert texts(tmp_path) == [each.text for each in expected]


def test_unrelated_output_is_never_touched(batch, tmp_path):
    batch("in.txt", b"one\ntwo\n", "--max-tokens", 1)
    for content, source, flags in [
        ((tmp_path / "out").read_bytes(), b"three\nfour\n", ["--max-tokens", 1]),
        ((tmp_path / "out").read_bytes(), b"one\ntwo\n", ["--max-tokens", 2]),
        (b"my notes, with no newline", b"one\n", []),
    ]:
        (tmp_path / "out").write_bytes(content)
        run = batch("in.txt", source, *flags)
        assert (run.returncode, (tmp_path / "out").read_bytes()) == (1, content)
        assert "left as it is" in run.stderr


def test_the_answers_of_another_model_under_the_same_name_are_kept_only_on_request(batch, tiny, tmp_path):
    batch("in.txt", b"one\n", "--max-tokens", 1)
    before = (tmp_path / "out").read_bytes()
    (tmp_path / "in.txt").write_text("one\ntwo\n")
    with launch(tiny, device="cpu", served_model_name="tiny", quantize="int8") as other:
        rerun = ["batch", tmp_path / "in.txt", tmp_path / "out", "--connect", other.endpoint, "--max-tokens", 1]
        refused = chairlift(*rerun)
        assert (refused.returncode, (tmp_path / "out").read_bytes()) == (1, before)
        assert "was answered by another model" in refused.stderr
        assert "(1 from an earlier run)" in chairlift(*rerun, "--keep-results").stderr
    assert len({result["model_digest"] for result in results(tmp_path)}) == 2


def test_a_models_digest_follows_what_decides_its_answers_and_not_its_place(tiny, tmp_path):
    def digest(folder, **settings):
        settings = Settings.checked(model=folder, served_model_name="tiny", **settings)
        return model_digest(read_checkpoint(folder, None, settings.chat_template), settings)

    copy = shutil.copytree(tiny, tmp_path / "copy")
    assert digest(copy) == digest(tiny) == digest(tiny, threads=1, max_num_seqs=2)
    (tmp_path / "other.jinja").write_text("{{ messages }}")
    seen = [digest(tiny), digest(tiny, quantize="int4"), digest(tiny, chat_template=tmp_path / "other.jinja")]
    (copy / "chat_template.jinja").write_text("{{ messages[0] }}")
    seen.append(digest(copy))
    weights = copy / "model.safetensors"
    status = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + b"else")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    seen.append(digest(copy))
    os.utime(weights, (0, 0))
    seen.append(digest(copy))
    assert len(set(seen)) == len(seen)


def test_results_of_the_releases_without_a_models_digest_are_kept(batch, tmp_path):
    """The id is the one that both of those releases gave to this line."""
    response = {"status_code": 200, "request_id": "cmpl-1", "body": {"choices": [{"text": "stored"}]}}
    stored = {"id": "batch_req_1_1659613a6efad8b4", "custom_id": "line-1", "response": response, "error": None}
    (tmp_path / "out").write_text(json.dumps(stored) + "\n")
    run = batch("in.txt", b"one\ntwo\n", "--max-tokens", 1)
    assert "(1 from an earlier run)" in run.stderr
    assert "1 earlier results do not record their weights" in run.stderr
    assert results(tmp_path)[0] == stored


def test_only_failed_and_changed_lines_run_again_and_no_finished_result_is_lost(batch, tmp_path):
    kept, changed = request("kept", prompt="a"), request("changed", prompt="b")
    batch("in.jsonl", b"\n".join([kept, request("mended", prompt="c", top_p=7), changed, kept]))
    before = results(tmp_path)
    lines = [kept, request("new", prompt="d"), request("mended", prompt="c"), request("changed", prompt="e"), kept]
    run = batch("in.jsonl", b"\n".join(lines))
    after = results(tmp_path)
    assert "(2 from an earlier run). 0 of them are errors" in run.stderr
    assert [result["custom_id"] for result in after] == ["kept", "new", "mended", "changed", "kept"]
    assert [result["id"].split("_")[2] for result in after] == list("12345")
    assert [after[0]["response"], after[4]["response"]] == [before[0]["response"], before[3]["response"]]
    assert json.loads((tmp_path / "out.superseded").read_text()) == before[2]
    assert "(5 from an earlier run)" in batch("in.jsonl", None).stderr
    assert results(tmp_path) == after


def test_results_that_a_killed_rerun_left_out_of_order_are_put_in_order(batch, tmp_path):
    batch("in.txt", b"one\ntwo\nthree\n", "--max-tokens", 2)
    one, two, three = (tmp_path / "out").read_bytes().splitlines(keepends=True)
    (tmp_path / "out").write_bytes(one + three + two)
    assert "(3 from an earlier run)" in batch("in.txt", None, "--max-tokens", 2).stderr
    assert (tmp_path / "out").read_bytes() == one + two + three


@pytest.mark.parametrize("torn", [0, 30])
def test_an_output_that_ends_in_nul_bytes_goes_on(batch, tmp_path, torn):
    batch("in.txt", b"one\ntwo\n", "--max-tokens", 2, "--seed", 1)
    expected, (one, two) = texts(tmp_path), (tmp_path / "out").read_bytes().splitlines(keepends=True)
    (tmp_path / "out").write_bytes(one + two[:torn] + bytes(100))
    assert "(1 from an earlier run)" in batch("in.txt", None, "--max-tokens", 2, "--seed", 1).stderr
    assert texts(tmp_path) == expected


def test_the_method_has_any_case_and_an_error_keeps_its_custom_id(batch, tmp_path):
    batch("in.jsonl", b"\n".join(request(name, prompt="a").replace(b"POST", name.encode()) for name in ("post", "GET")))
    assert [(result["custom_id"], bool(result["error"])) for result in results(tmp_path)] == [
        ("post", False),
        ("GET", True),
    ]


@pytest.mark.parametrize(("name", "content", "cause"), [
    ("in.csv", b"id,prompt\n1,Hi\n", "is a table"), ("in.json", b'[\n {"custom_id": "a"}\n]', "JSON array"),
    ("in.txt", b'[{"custom_id": "a"},\n{"custom_id": "b"}]', "JSON array"), ("in.jsonl", b'["a", "b"]', "JSON array"),
    ("in.jsonl", b'{\n "custom_id": "a"\n}', "several lines"),
])  # fmt: skip
def test_a_file_whose_lines_are_not_its_requests_gets_one_message(batch, tmp_path, name, content, cause):
    run = batch(name, content)
    assert (run.returncode, cause in run.stderr, (tmp_path / "out").exists()) == (1, True, False)


async def test_a_line_that_can_never_fit_is_recorded_and_a_long_wait_is_reported(tiny, monkeypatch):
    monkeypatch.setattr(batch_runner, "LONG_WAIT_SECONDS", 0.25)
    text = b"\n".join([request("never", prompt=["a"] * 3), request("later", prompt=["a"] * 2)]).decode()
    notices = asyncio.Queue()
    written = []
    with launch(tiny, device="cpu", served_model_name="tiny", max_queued_requests=4) as engine:
        async with AsyncClient(engine.endpoint) as client:
            in_the_way = client.events("a", n=2, max_tokens=30_000, ignore_eos=True)
            await anext(in_the_way)
            run = batch_runner.BatchRun(client, None, {}, {}, notices.put_nowait)
            lines = read_lines(io.StringIO(text), None)
            running = asyncio.create_task(run.run(lines, lambda _, result: written.append(json.loads(result))))
            notice = await asyncio.wait_for(notices.get(), 60)
            await in_the_way.aclose()
            await running
    assert notice.startswith("Line 2 has waited")
    assert "limit of 2 queued requests" in notice
    assert [result["response"]["status_code"] for result in written] == [413, 200]


def test_an_unknown_field_is_ignored_and_named_once(batch, client, tmp_path):
    lines = [request(name, prompt="Hi", max_tokens=4, seed=1, **{"hint\x1b": 1}) for name in "ab"]
    done = batch("in.jsonl", b"\n".join(lines))
    assert texts(tmp_path) == [client.generate("Hi", max_tokens=4, seed=1).text] * 2
    assert done.stderr.count(r"The field hint\x1b is ignored. It first comes on line 1.") == 1
