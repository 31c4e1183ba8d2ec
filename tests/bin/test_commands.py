import json
import re
import subprocess
import sys
import tomllib

import pytest
import typer
from typer.testing import CliRunner

from chairlift.bin.flags import ENGINE_FLAGS
from chairlift.bin.main import app
from chairlift.engine.settings import FIELDS
from tests.support.processes import ROOT, chairlift, eventually, logged


def output(*arguments, stdin=None):
    result = chairlift(*arguments, stdin=stdin)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_demo_shows_a_dozen_requests_joining_and_leaving():
    text = output("demo")
    assert (text.count(" joins "), text.count(" leaves ")) == (12, 12)
    assert max(map(int, re.findall(r"batch of +(\d+)", text))) > 1
    assert "output tokens/s" in text
    assert "\x1b" not in text


def test_generate_prints_what_the_client_returns(real_client):
    flags = "--connect", real_client.endpoint, "--max-tokens", 12, "--seed", 1, "--stop", "zzz"
    expected = real_client.generate("Snow is", max_tokens=12, seed=1)
    assert output("generate", "Snow is", *flags) == expected.text + "\n"
    assert json.loads(output("generate", "-", "--json", *flags, stdin="Snow is"))["token_ids"] == expected.token_ids


def test_chat_sends_the_conversation_so_far(real_client):
    history = []
    for line in ("I am Ada.", "Who am I?"):
        history.append({"role": "user", "content": line})
        history.append({"role": "assistant", "content": real_client.generate(history, max_tokens=9, seed=1).text})
    text = output(
        "chat", "--connect", real_client.endpoint, "--max-tokens", 9, "--seed", 1, stdin="I am Ada.\nWho am I?\n"
    )
    assert text == f"{history[1]['content']}\n{history[3]['content']}\n"


@pytest.fixture
def traffic(tmp_path):
    rows = [f"{index / 50},{10 + index},{5 + index % 7 * 10}\n" for index in range(40)]
    (tmp_path / "traffic.csv").write_text("time,prompt_tokens,output_tokens\n" + "".join(rows))
    return tmp_path / "traffic.csv"


def test_bench_sweeps_a_traffic_file_and_compares_saved_runs(client, traffic, tmp_path):
    flags = "--connect", client.endpoint, "--rate", 100, "--rate", 1000, "--plot", tmp_path / "sweep.svg"
    saved = output("bench", traffic, *flags, "--json")
    (tmp_path / "saved.json").write_text(saved)
    assert [(each["rate"], each["output_tokens"]) for each in json.loads(saved)["results"]] == [
        (100, 1350),
        (1000, 1350),
    ]
    assert "<svg" in (tmp_path / "sweep.svg").read_text()
    assert "traffic.csv at 1000/s" in output("bench", "--compare", tmp_path / "saved.json")


def test_bench_gives_the_share_of_the_limit(tiny):
    (result,) = json.loads(output("bench", "single", "--model", tiny, "--share", "--json"))["results"]
    assert 0 < result["limit_share"] < 1


def test_bench_can_measure_everything_but_the_model(tiny):
    (result,) = json.loads(output("bench", "streams", "--model", tiny, "--device", "none", "--json"))["results"]
    assert (result["output_tokens"], result["failed"]) == (256_000, 0)


def test_trace_explains_a_request_of_a_running_engine_and_simulate_replays_its_log(client):
    request = client.generate("Hello", max_tokens=50, ignore_eos=True).request
    log = client.info().log
    eventually(lambda: all(logged(log, f"request_{e}", request=request) for e in ("ended", "finished", "decoded")))
    explained = json.loads(output("trace", log, "--request", request, "--json"))
    assert (explained["prompt_tokens"], explained["output_tokens"]) == (6, 50)
    assert sum(explained["phases_ms"].values()) == pytest.approx(explained["total_ms"])
    assert {"tokenizer", "scheduler", "executor", "frontend"} <= {name.split(":")[0] for name in explained["phases_ms"]}
    assert json.loads(output("simulate", log, "--limit", 1, "--json"))["costs"] == f"fitted to {log}"


def test_a_simulated_log_is_drawn_and_summarised_like_a_real_one(traffic, tmp_path):
    log = tmp_path / "log"
    page = tmp_path / "page.html"
    chrome = tmp_path / "chrome.json"
    simulated = json.loads(output("simulate", traffic, "--step-ms", 10, "--replicas", 2, "--log", log, "--json"))
    summary = json.loads(output("trace", log, "--html", page, "--perfetto", chrome, "--json"))
    assert summary.items() <= simulated.items()
    assert summary["useful_slot_steps"] == 1350
    assert not re.search(r"src=|href=|https?:", page.read_text())
    assert json.loads(chrome.read_text())["traceEvents"]


def test_simulate_compares_deployments_and_finds_the_highest_rate(traffic):
    flags = "--step-ms", 10, "--max-num-seqs", 2, "--max-num-seqs", 8, "--p99-first-token-ms", 500, "--json"
    few, many = json.loads(output("simulate", traffic, *flags))
    assert 2 * few["highest_requests_per_s"] < many["highest_requests_per_s"]
    assert max(each["first_token_ms"]["p99"] for each in (few, many)) <= 500


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "Hi", "--connect", "localhost:5555"], "an address looks like"),
        (["generate", "Hi", "--device", "cpu"], "needs --model"),
        (["bench", "caht"], "neither a file nor one of the workloads"),
        (["trace", "missing.jsonl"], "Cannot read missing.jsonl"),
        (["simulate", "missing.csv"], "Cannot read missing.csv"),
        (["cluster", "missing.yaml"], "Cannot read missing.yaml"),
    ],
)
def test_a_likely_mistake_gets_a_plain_message(arguments, message):
    result = chairlift(*arguments)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "llama3"], "No such command 'run'. See `chairlift --help`."),
        (["generate", "Hi", "--max-tokens", "many"], "See `chairlift generate --help`."),
    ],
)
def test_a_mistake_of_usage_gets_one_line(arguments, message):
    result = chairlift(*arguments)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("line", "engine"),
    [
        (
            "--max_model_len 2k -tp 2 --no-speculate",
            {"max_model_len": 2000, "tensor_parallel_size": 2, "speculate": False},
        ),
        ("--lora-modules a=b --lora-modules c=d", {"lora_modules": ("a=b", "c=d")}),
        ("--stop --threads --dtype=half", {"dtype": "float16"}),
    ],
)
def test_a_command_reads_engine_flags_as_serve_does_and_keeps_its_own_words(line, engine):
    command = typer.main.get_command(app).commands["generate"]
    context = command.make_context("generate", [*line.split(), "Hi", "--model", "m"])
    assert (context.obj, context.params["prompt"], context.params["model"]) == (engine, "Hi", "m")


def test_the_package_runs_as_a_module_and_tells_its_version():
    result = subprocess.run([sys.executable, "-P", "-m", "chairlift", "--version"], capture_output=True, check=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert result.stdout.decode() == f"chairlift {project['version']}\n"


@pytest.mark.parametrize("command", ["serve", "generate"])
def test_help_shows_every_flag_whole_on_a_narrow_terminal(command):
    text = CliRunner().invoke(app, [command, "--help"], terminal_width=78).output
    names = set(FIELDS) - {"key_priorities"} if command == "serve" else ENGINE_FLAGS
    assert {"--" + name.replace("_", "-") for name in names} <= set(text.split())
    assert "this long. Default: 10.0." in " ".join(text.split())
    assert "…" not in text
