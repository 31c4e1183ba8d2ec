import json
import os

import pytest
from typer.testing import CliRunner

from chairlift import ChairliftError
from chairlift.bin.main import app
from chairlift.engine.benchmark.traffic import Arrival
from tests.support.processes import chairlift
from tests.support.traces import line, simulated_lines


def output(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_without_a_log_the_newest_is_read_and_its_slowest_requests_are_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.raises(ChairliftError, match="There is no log"):
        output("trace")
    (tmp_path / "chairlift").mkdir()
    newest, older = (tmp_path / "chairlift" / f"20250101-00000{second}-1.jsonl" for second in (1, 2))
    older.write_bytes(b"".join(simulated_lines([Arrival(0, 5, 2)])))
    os.utime(older, (0, 0))
    newest.write_bytes(b"".join(simulated_lines([Arrival(0, 5, 20), Arrival(0, 5, 50), Arrival(0, 5, 2)])))
    assert [each["request"] for each in json.loads(output("trace", "--slowest", 2, "--json"))] == [2, 3]
    assert "Raise --max-num-seqs" in output("trace", "--request", 3)
    with pytest.raises(ChairliftError, match=f"no request 'nope' in {newest.name}"):
        output("trace", "--request", "nope")


def test_a_callers_id_cannot_drive_the_terminal(tmp_path):
    (tmp_path / "log").write_bytes(line(0, "frontend", "request_received", request=1, request_id="\x1b[2J[bold]"))
    for flags in (["--slowest", 1], ["--request", 1]):
        assert "\\x1b[2J[bold]" in output("trace", tmp_path / "log", *flags)


@pytest.fixture
def burst(tmp_path):
    """A replica with one slot takes 100 ms for each of these ten, and gives its first token after 10."""
    (tmp_path / "traffic.csv").write_text("time,prompt_tokens,output_tokens\n" + "0,5,10\n" * 10)
    return "simulate", tmp_path / "traffic.csv", "--step-ms", 10, "--max-num-seqs", 1, "--fewest-replicas", "--json"


@pytest.mark.parametrize(("target_ms", "replicas"), [(950, 1), (450, 2), (350, 3), (150, 5), (50, 10)])
def test_simulate_finds_the_fewest_replicas(burst, target_ms, replicas):
    assert json.loads(output(*burst, "--p99-first-token-ms", target_ms))["replicas"] == replicas


def test_simulate_says_what_can_be_met_when_nothing_meets_the_target(burst):
    with pytest.raises(ChairliftError, match=r"can be met is --p99-first-token-ms 11\.$"):
        output(*burst, "--p99-first-token-ms", 5, "--p99-gap-ms", 20)


def test_tool_calls_count_in_the_latency_and_an_id_cannot_reorder_the_line(tmp_path):
    received = line(1, "frontend", "request_received", request=1, request_id="a\u202eb\nc")
    (tmp_path / "log").write_bytes(received + line(3, "frontend", "request_ended", request=1, reason="tool_calls"))
    assert json.loads(chairlift("trace", tmp_path / "log", "--json").stdout)["latency_ms"]["p50"] == 2000
    assert r"a\u202eb\nc" in chairlift("trace", tmp_path / "log", "--slowest", 1).stdout


def test_an_empty_log_is_called_empty(tmp_path):
    (tmp_path / "log").touch()
    assert "is empty" in chairlift("trace", tmp_path / "log").stderr
