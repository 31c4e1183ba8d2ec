"""What an engine keeps while files change around it, and what a reload changes without stopping it."""

import os
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import transformers

from chairlift import RequestError
from tests.actors.frontend.test_lora import PROMPT, SHORT, matches_peft
from tests.actors.frontend.test_reload import Server
from tests.support.adapters import save_adapter
from tests.support.http import fetch
from tests.support.processes import FAULTS, ROOT, eventually, logged

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    shutil.copytree(tiny, folder / "model")
    for seed, name in enumerate("abc"):
        save_adapter(tiny, folder / name, seed)
    (folder / "tmp").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(folder):
    adapters = {name: str(folder / name) for name in "abc"}
    settings = {"model": str(folder / "model"), "served-model-name": "base", "lora-modules": adapters, "max-loras": 1}
    with Server(folder, settings).running_with_switches(TMPDIR=folder / "tmp") as server:
        yield server


def test_adapters_take_turns_in_a_slot_after_the_temporary_folder_and_their_own_are_gone(server, tiny, folder):
    shutil.rmtree(folder / "tmp")
    moved = {name: (folder / name).rename(folder / f"moved-{name}") for name in "ab"}
    try:
        for name in "aba":
            assert matches_peft(tiny, moved[name], server.client.generate(PROMPT, model=name, **SHORT))
    finally:
        for name, path in moved.items():
            path.rename(folder / name)


def test_other_requests_are_answered_while_an_adapter_is_read(server, tiny, folder):
    server.client.generate(PROMPT, model="a", **SHORT)
    (server.switches / "slow-adapters").touch()
    with ThreadPoolExecutor() as pool:
        try:
            adapted = pool.submit(server.client.generate, PROMPT, model="b", **SHORT)
            eventually((server.switches / "slow-adapters.reached").exists)
            assert len(server.client.generate("Hi", max_tokens=100, ignore_eos=True).token_ids) == 100
            assert not adapted.done()
        finally:
            (server.switches / "slow-adapters").unlink()
        assert matches_peft(tiny, folder / "b", adapted.result())


def test_an_adapter_that_cannot_be_read_fails_only_its_own_requests_and_names_no_path(server, tiny, folder):
    server.client.generate(PROMPT, model="a", **SHORT)
    weights = (folder / "c" / "adapter_model.safetensors").read_bytes()
    server_folder = Path(server.actors("executor")[0].cmdline()[-1])
    (copy,) = (path for path in server_folder.glob("*/adapter_model.safetensors") if path.read_bytes() == weights)
    copy.unlink()
    failed, other = server.client.generate_many([PROMPT] * 2, [{"model": "c"}, {"model": "a"}], **SHORT)
    assert (failed.code, "/" in str(failed)) == ("internal", False)
    assert matches_peft(tiny, folder / "a", other)
    copy.write_bytes(weights)
    assert matches_peft(tiny, folder / "c", server.client.generate(PROMPT, model="c", **SHORT))


def test_a_reload_of_limits_and_names_keeps_the_engine_and_its_prefix_cache(server):
    client = server.client
    run = client.info().run
    client.generate(PROMPT, **SHORT)
    changes = {"drain-seconds": 5, "max-queued-requests": 2, "served-model-name": ["renamed", "alias"]}
    assert server.reload(**changes)["event"] == "reload_done"
    assert (client.info().run, client.generate(PROMPT, model="alias", **SHORT).usage.cached_tokens) == (run, 64)
    with pytest.raises(RequestError, match="queued requests"):
        client.generate(PROMPT, n=3)
    assert fetch(server, "/v1/completions", {"model": "base", "prompt": "Hi"})[0] == 404
    assert 'finished_reason="length",model_name="renamed"} 1.0' in client.health(metrics=True).metrics
    assert server.reload()["event"] == "reload_done"


def test_an_edited_template_is_taken_by_a_reload_and_not_by_a_restarted_tokenizer(server, folder):
    def rendered_by_transformers():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
        return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)

    before = rendered_by_transformers()
    (folder / "model" / "chat_template.jinja").write_text("Question: {{ messages[0].content }}")
    (tokenizer,) = server.actors("tokenizer")
    tokenizer.kill()
    eventually(lambda: logged(server.log, "actor_died"))
    assert server.client.tokenize(CHAT).token_ids == before
    assert server.reload()["event"] == "reload_done"
    assert server.client.tokenize(CHAT).token_ids == rendered_by_transformers() != before


def installed_command():
    """What pip writes for the project's entry point."""
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["chairlift"].split(
        ":"
    )
    return [sys.executable, "-P", "-c", f"from {module} import {function}; {function}()"]


@pytest.mark.parametrize("command", [installed_command(), [ROOT / "bin" / "chairlift"]], ids=["installed", "checkout"])
def test_sighup_at_the_very_start_becomes_a_reload(command, tiny, tmp_path):
    python = tmp_path / "python"  # The launcher gets the signal before any Python runs, too.
    python.write_text(f'#!/bin/sh\nkill -HUP $$\nexec {sys.executable} "$@"\n')
    python.chmod(0o700)
    (tmp_path / "hang-up").touch()
    variables = {"CHAIRLIFT_PYTHON": python, "FAULT_SWITCHES": tmp_path, "PYTHONPATH": f"{FAULTS}:{ROOT / 'src'}"}
    arguments = ["serve", tiny, "--device", "none", "--bind", "tcp://127.0.0.1:*"]
    with subprocess.Popen([*command, *arguments], env=os.environ | variables, stderr=subprocess.PIPE) as process:
        try:
            assert b"reload_unchanged" in process.stderr.readline()
        finally:
            process.terminate()
    assert process.returncode == 0
