import json
import subprocess

import pytest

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
        request("c", "/v1/embeddings"), request("d", "/v1/chat/completions", messages=chat, max_tokens=4, seed=1),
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
        ((tmp_path / "out").read_bytes(), b"one\nthree\n", ["--max-tokens", 1]),
        ((tmp_path / "out").read_bytes(), b"one\ntwo\n", ["--max-tokens", 2]),
        (b"my notes, with no newline", b"one\n", []),
    ]:
        (tmp_path / "out").write_bytes(content)
        run = batch("in.txt", source, *flags)
        assert (run.returncode, (tmp_path / "out").read_bytes()) == (1, content)
        assert "left as it is" in run.stderr
