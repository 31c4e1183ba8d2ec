"""Reloads at random, while files change or vanish and actors die: the server never exits, and no stream is lost."""

import contextlib
import functools
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from chairlift import RequestError
from tests.actors.frontend.test_reload import Server
from tests.support.adapters import save_adapter, with_adapter
from tests.support.checkpoints import edit_json, errors, load_reference, save_checkpoint
from tests.support.processes import eventually

CHAT = [{"role": "user", "content": "Hi"}]
OPTIONS = {"max_tokens": 200, "seed": 1, "ignore_eos": True, "logprobs": True}
WEIGHTS = "model/model.safetensors"
TEMPLATE = "model/chat_template.jinja"
ADAPTER = "adapter/adapter_model.safetensors"
FILES = [WEIGHTS, TEMPLATE, ADAPTER, "model/tokenizer.json", "model/config.json", "draft/model.safetensors"]
SETTINGS = [{}, {"drain-seconds": 7}, {"max-num-seqs": 5}, {"max-num-seqs": 6}, {"kv-cache-tokens": 10**12}]


class Versions:
    """Two versions of every file, and what transformers and peft compute with them."""

    def __init__(self, folder):
        self.folders = [folder / "0", folder / "1"]
        for seed, each in enumerate(self.folders):
            model = save_checkpoint(each / "model", "llama", seed=seed)
            (each / TEMPLATE).write_text(f"Template {seed}: {{{{ messages[0].content }}}}")
            # A reload takes this template if the template's own file is missing.
            edit_json(model / "tokenizer_config.json", chat_template="Template 0: {{ messages[0].content }}")
            shutil.copytree(model, each / "draft")
            save_adapter(model, each / "adapter", seed)
        self.identify = functools.cache(self._identify)

    def _identify(self, name, prompt, tokens, logprobs):
        """The versions of the files that explain the whole of an answer."""
        template = [b"Template 0: Hi", b"Template 1: Hi"].index(bytes(prompt))
        for weights in range(2):
            for adapter in range(2) if name == "adapter" else [None]:
                reference = load_reference(self.folders[weights] / "model")
                if adapter is not None:
                    reference = with_adapter(reference, self.folders[adapter] / "adapter")
                logprob_error, _ = errors(reference, list(prompt), list(tokens), list(logprobs))
                if logprob_error < 0.05:
                    return {WEIGHTS: weights, TEMPLATE: template, ADAPTER: adapter}
        raise AssertionError("No one version of the files gives this answer.")


class Trial:
    def __init__(self, folder, versions, seed):
        self.dice = random.Random(seed)
        self.versions = versions
        self.files = shutil.copytree(versions.folders[0], folder / "files")
        self.on_disk = dict.fromkeys(FILES, 0)  # The version of each file, or None if it is damaged or missing.
        self.weights_are_overwritten = False
        self.answers = []
        self.is_over = threading.Event()
        settings = {"model": str(self.files / "model"), "draft-model": str(self.files / "draft")}
        settings |= {"served-model-name": "base", "lora-modules": [f"adapter={self.files / 'adapter'}"]}
        self.server = Server(folder, settings)

    def ask(self, name):
        result = self.server.client.generate(CHAT, model=name, **OPTIONS)
        assert len(result.token_ids) == OPTIONS["max_tokens"]
        return name, tuple(result.prompt_token_ids), tuple(result.token_ids), tuple(result.logprobs)

    def keep_streaming(self, name):
        """Only the loss of the weights themselves may end a request, and then the client is told to try again."""
        while not self.is_over.wait(0.05):
            may_fail = self.weights_are_overwritten
            try:
                self.answers.append(self.ask(name))
            except RequestError as error:
                is_allowed = (may_fail or self.weights_are_overwritten) and error.retry and "/" not in str(error)
                if not is_allowed:
                    raise

    def change_file(self):
        name = self.dice.choices(FILES, weights=[3, 1, 1, 1, 1, 1])[0]
        version = self.dice.choice([0, 1, 1, "half", "missing"])
        in_place = version != "missing" and self.dice.random() < 0.3
        print("change", name, version, "in place" if in_place else "")
        self.weights_are_overwritten |= in_place and name == WEIGHTS
        self.write(name, version, in_place)

    def write(self, name, version, in_place=False):
        if not in_place:
            (self.files / name).unlink(missing_ok=True)
        self.on_disk[name] = version if version in (0, 1) else None
        if version == "half":
            content = (self.versions.folders[0] / name).read_bytes()
            (self.files / name).write_bytes(content[: len(content) * 2 // 3])
        elif version != "missing":
            shutil.copyfile(self.versions.folders[version] / name, self.files / name)

    def reload(self):
        has_room = self.dice.random() < 0.5
        settings = self.dice.choice(SETTINGS)
        print("reload", settings, "beside" if has_room else "in turn")
        (self.server.switches / "no-room").touch()
        if has_room:
            (self.server.switches / "no-room").unlink()
        self.server.hang_up(**settings)

    def kill(self):
        name = self.dice.choice(["executor", "executor", "scheduler", "tokenizer", "detokenizer", "gateway"])
        which = self.dice.choice([0, -1])
        print("kill the", "newest" if which else "oldest", name)
        with contextlib.suppress(IndexError, psutil.NoSuchProcess):
            self.server.actors(name)[which].kill()

    def disturb(self):
        actions = [self.change_file, self.change_file, self.reload, self.reload, self.kill, self.kill, self.kill]
        for action in self.dice.sample(actions, len(actions)):
            action()
            time.sleep(self.dice.choice([0, 0.05, 0.3, 1.5]))

    def repair(self, alias):
        """A reload with whole files always works, and then those files are served."""
        print("repair")
        for name, version in self.on_disk.items():
            if version is None:
                self.write(name, self.dice.randrange(2))
        self.server.hang_up(**{"served-model-name": ["base", alias]})
        health = self.server.client.health
        eventually(lambda: any(alias in each.aliases for each in health().engines), seconds=120)
        served = self.versions.identify(*self.ask("adapter"))
        assert served == {name: self.on_disk[name] for name in served}
        eventually(lambda: len(psutil.Process(self.server.process.pid).children()) == 5, seconds=60)
        self.weights_are_overwritten = False


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return Versions(tmp_path_factory.mktemp("versions"))


@pytest.mark.parametrize(("seed", "rounds"), [(0, 2), pytest.param(1, 6, marks=pytest.mark.slow)])
def test_the_server_never_exits_and_no_stream_is_lost(versions, tmp_path, seed, rounds):
    trial = Trial(tmp_path, versions, seed)
    with trial.server.running_with_switches(), ThreadPoolExecutor() as pool:
        clients = [pool.submit(trial.keep_streaming, name) for name in ("base", "adapter")]
        try:
            for number in range(rounds):
                trial.disturb()
                trial.repair(alias=f"round-{number}")
        finally:
            trial.is_over.set()
        for client in clients:
            client.result()
    assert {name for name, *_ in trial.answers} == {"base", "adapter"}
    for answer in trial.answers:
        assert versions.identify(*answer)
