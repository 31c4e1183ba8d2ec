"""Where `serve` takes its settings from, and what becomes of vLLM's flags."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from chairlift import StartError
from chairlift.actors.frontend.model_list import each_model
from chairlift.actors.runtime.keys import add_key
from chairlift.bin.config import Config
from chairlift.engine.settings import AllSettings, ServerSettings, Settings
from chairlift.engine.vllm_flags import UnusedFlags
from tests.support.processes import ROOT

SECRET = "s3cr3t"


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read(line, file=None, **environment):
    if file is not None:
        Path("config.yaml").write_text(file)
        line += " --config config.yaml"
    return Config.read(shlex.split(line), environment)


def served(models=(), **settings):
    server = {name: settings.pop(name) for name in ServerSettings.__struct_fields__ if name in settings}
    defaults = {"bind": "auto", "port": 8000}
    return AllSettings(ServerSettings(**defaults | server), Settings(**{"model": "m"} | settings), models)


VLLM_LINES = {
    "m": {},
    "--model m --host 0.0.0.0 --port=9000 --api-key a b": {"host": "0.0.0.0", "port": 9000, "api_key": ("a", "b")},
    "m --api-key -a,b": {"api_key": ("-a,b",)},
    "m --dtype half --max-model-len 32k": {"dtype": "float16", "max_model_len": 32_000},
    "m --max-model-len 32K --max_num_batched_tokens 1.5k": {"max_model_len": 32_768, "max_num_batched_tokens": 1500},
    "m --max-model-len 32.3k": {"max_model_len": 32_300},
    "m --max-model-len -1 --kv-cache-dtype fp8_e4m3": {"kv_cache_dtype": "fp8"},
    "m --served-model-name a b -tp 2": {"served_model_name": ("a", "b"), "tensor_parallel_size": 2},
    "m --gpu_memory_utilization 0.5 --no-enable-prefix-caching": {"gpu_memory_utilization": 0.5, "prefix_cache": False},
    "--enable-prefix-caching m --disable-log-requests": {"log_requests": False},
    """m --allowed-origins '["https://a.example", "*"]'""": {"allowed_origins": ("https://a.example", "*")},
    """m --speculative-config '{"method": "ngram", "num_speculative_tokens": 5}'""": {},
    """m --speculative_config '{"model": "small", "num_speculative_tokens": 5}'""": {"draft_model": "small"},
    "m -sc.model small -sc.num_speculative_tokens 3": {"draft_model": "small"},
    "m -sc.method eagle3 -sc.model head": {"draft_model": "head"},
    "m -sc.method mtp -sc.model assistant": {"draft_model": "assistant"},
    "m -sc.method mtp -sc.model m": {},
    "m -sc.method qwen3_next_mtp -sc.num_speculative_tokens 2": {},
    "m --num-gpu-blocks-override 100 --scheduling-policy fcfs": {"kv_cache_tokens": 1600, "policy": "fcfs"},
    """m --override-generation-config '{"top_k": 20}'""": {"override_generation_config": {"top_k": 20}},
    "m --quantization modelopt --kv-cache-dtype bfloat16": {"quantization": "modelopt"},
    "m --root-path /a --ssl-certfile c --ssl-keyfile k": {"root_path": "/a", "ssl_certfile": "c", "ssl_keyfile": "k"},
    "m --tokenizer m --shutdown-timeout 5": {"drain_seconds": 5},
}


@pytest.mark.parametrize("line", VLLM_LINES)
def test_a_command_line_of_vllms_means_the_same_here(line):
    config = read(line)
    assert (config.settings(), config.notes) == (served(**VLLM_LINES[line]), [])


@pytest.mark.parametrize(
    "flag",
    [
        "--trust-remote-code",
        "--no-enable-chunked-prefill",
        "--block-size 16",
        "--pipeline-parallel-size 1",
        "--max-logprobs 20",
        "--cudagraph-capture-sizes 1 2 4",
        "--mm-processor-cache-gb 0",
        "-O3 -tp 1",
    ],
)
def test_a_flag_that_is_not_needed_gets_one_note(flag):
    config = read(f"m {flag} --port 1")
    assert config.settings() == served(port=1)
    (note,) = config.notes
    assert "is ignored" in note


@pytest.mark.parametrize("value", [".image 4", "=image=4,video=0", '={"image":4,"audio":1}', '={"image":{"count":4}}'])
def test_each_of_vllms_forms_of_the_limit_on_images_is_read(value):
    config = Config.read(f"m --limit-mm-per-prompt{value}".split(), {})
    assert (config.settings().common.max_images, config.notes) == (4, [])


REFUSED_LINES = {
    "m --limit-mm-per-prompt.image -1": "cannot be negative",
    "m --allowed-media-domains https://example.com": "takes exact hosts",
    "m --allowed-local-media-path /": "reads no files",
    "": "Name a model",
    "m --lora-extra-vocab-size 256": "--lora-extra-vocab-size cannot be honoured",
    "m --lora-modules a=b c": "takes NAME=PATH",
    "m --lora-modules a=b a=c": "a name that no other",
    "m --lora-modules m=b": "a name that no other",
    "m -dp 2": "`chairlift cluster`",
    "m --ssl-keyfile key.pem": "needs --ssl-certfile",
    "m --ssl-ca-certs ca.pem": "put a proxy in front",
    "m --max-logprobs -1": "A request may ask for at most",
    "m --root-path llm": "as in /llm",
    "m --load-format dummy": "cannot be honoured",
    "m --enable-sleep-mode": "Chairlift does not support it",
    """m --speculative-config '{"method": "medusa", "model": "head"}'""": "the method medusa",
    "m -sc.method eagle3": "give a small model, an assistant or an EAGLE-3 head as `model`",
    "m --speculative-config ngram": "takes a JSON object",
    "m --max-modle-len 5": "Did you mean --max-model-len",
    "m --max-num-seqs 0": "--max-num-seqs: Expected `int` >= 1",
    "m --dtype fp16": "one of auto, bfloat16",
    "m -ngl 99": "There is no -ngl.",
    "m --port http": "--port: it takes a whole number",
    "m --host localhost:80": "Give the port with --port",
    "m --port": "--port needs a value",
    "m --speculate false": "--speculate is followed by a word too many",
    "m --api-key ''": "--api-key",
    "m --allowed-origins https://a.example/": "as in https://chat.example.com",
    """m --override-generation-config '{"top_p": 2}'""": "top_p",
    "m --config missing.yaml": "Cannot read missing.yaml",
    "m --key-priority alice=1": "needs --keys",
}


@pytest.mark.parametrize("line", REFUSED_LINES)
def test_what_cannot_be_honoured_is_refused_in_one_line(line):
    with pytest.raises(StartError) as caught:
        read(line).settings()
    assert REFUSED_LINES[line] in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_flag_wins_over_a_variable_and_that_over_the_file():
    file = "model: m\nport: 1\nthreads: 1\nmax-num-seqs: 1\n"
    config = read("--http :3", file, CHAIRLIFT_PORT="2", CHAIRLIFT_THREADS="2")
    assert config.settings() == served(port=3, threads=2, max_num_seqs=1)


def test_a_config_file_of_vllms_is_read():
    file = """
model: other
uvicorn-log-level: "info"
enable-prefix-caching: False
enable-lora: false
max_model_len: 8k
revision:
api-key: 0123
served-model-name:
  - a
  - 7
speculative-config:
  model: small
  num_speculative_tokens: 3
"""
    expected = {"prefix_cache": False, "max_model_len": 8000, "api_key": ("0123",), "served_model_name": ("a", "7")}
    assert read("m", file).settings() == served(draft_model="small", **expected)


YAML_FORMS = [
    "x-small: &small {threads: 1, max-num-seqs: 2}\n<<: *small\nmax_num_seqs: 3",
    ".a: &a {threads: 1}\n.b: &b {threads: 2, port: 5}\n<<: [*a, *b]",
    "models:\n  - &first {model: a, threads: 2}\n  - <<: *first\n    model: b",
    "%YAML 1.1\n---\nmax-model-len: 8_192\nkv-cache-tokens: 0x2000\ngpu-memory-utilization: .5\nthreads: +2\n...",
    "revision: !!str 2024\nspeculate: Off\nhost: >-\n  localhost\n? threads\n: 2",
    "override-generation-config: {temperature: .5, top_k: 1_0}\ndefault-chat-template-kwargs: {a: ~, b: [1, x_y]}",
]


@pytest.mark.parametrize("file", YAML_FORMS)
def test_a_file_means_what_it_means_to_pyyaml(file):
    document = yaml.safe_load(file)
    plain = {name.replace("_", "-"): value for name, value in document.items() if not name.startswith(("x-", "."))}
    line = "" if "models" in plain else "m"
    assert read(line, file).settings() == read(line, json.dumps(plain)).settings()


def test_a_mappings_own_value_wins_over_another_spelling_in_a_merged_one():
    assert read("m", "tensor-parallel-size: 1\n<<: {tp: 2}").settings().common.tensor_parallel_size == 1


def test_vllms_python_keywords_are_translated_in_a_list_of_models_too():
    keywords = {
        "model": ["a", {"model": "b", "dtype": "half"}],
        "max_model_len": -1,
        "tokenizer": None,
        "swap_space": 4,
    }
    expected = {"model": ["a", {"model": "b", "dtype": "float16"}], "max_model_len": None}
    assert UnusedFlags().keep_ours(keywords) == expected


def test_a_path_may_start_at_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("home.yaml").write_text("models: [~/m]\nlog: ~/log\nlora-modules: a=~/a\ndownload-dir: ~/hub")
    config = read("--config=~/home.yaml", CHAIRLIFT_CHAT_TEMPLATE="~/t")
    (model,) = each_model(config.settings())
    log = config.settings().server.log
    found = [model.model, log, model.adapter_paths["a"], model.chat_template, *config.hub_variables.values()]
    assert found == [str(tmp_path / name) for name in ("m", "log", "a", "t", "hub")]


MISREADABLE_FILES = {
    "defaults: &a {threads: 1}": "start its name with x-",
    "<<: 3": "not valid YAML",
    "kv-cache-tokens: 100.000": "could be in thousands",
    "api-key: a\napi_key: b": "line 2 repeats a name",
    "models:\n  - model: a\n    model: b": "line 3 repeats a name",
    "api-key: ${KEY}": "set CHAIRLIFT_API_KEY",
    "api-key: [a, null]": "api-key has no value",
    "config: other.yaml": "cannot name another",
}


@pytest.mark.parametrize("file", MISREADABLE_FILES)
def test_a_file_that_would_be_misread_is_refused(file):
    with pytest.raises(StartError, match=MISREADABLE_FILES[file]):
        read("m", file)


def test_the_templates_default_variables_keep_their_types_from_every_source():
    expected = served(default_chat_template_kwargs={"enable_thinking": False, "depth": 2, "tone": "dry"})
    flag = "--default-chat-template-kwargs"
    assert read(f"""m {flag} '{{"enable_thinking": false, "depth": 2, "tone": "dry"}}'""").settings() == expected
    assert read(f"m {flag}.enable_thinking false {flag}.depth 2 {flag}.tone dry").settings() == expected
    assert read("m", f"{flag[2:]}:\n  enable_thinking: False\n  depth: 2\n  tone: dry").settings() == expected


def test_adapters_are_given_as_pairs_or_in_vllms_json():
    flags = """m --enable-lora --max-loras 2 --lora-modules a=x '{"name": "b", "path": "y", "base_model_name": "m"}'"""
    assert read(flags).settings() == served(enable_lora=True, max_loras=2, lora_modules=("a=x", "b=y"))


def test_variables_give_lists_switches_and_the_file():
    Path("other.yaml").write_text("model: m")
    variables = {"CONFIG": "other.yaml", "SERVED_MODEL_NAME": "a, b", "SPECULATE": "0", "REVISION": ""}
    config = read("", VLLM_API_KEY="key\n", **{f"CHAIRLIFT_{name}": value for name, value in variables.items()})
    assert config.settings() == served(served_model_name=("a", "b"), speculate=False, api_key=("key",))


def test_the_variables_of_a_kubernetes_service_are_passed_over_and_a_misspelt_one_is_noted():
    service = {"PORT": "tcp://10.0.0.1:80", "SERVICE_HOST": "10.0.0.1", "PORT_80_TCP_PORT": "80", "KEY": "a client's"}
    config = read("m", CHAIRLIFT_MAX_NUM_SEQ="4", **{f"CHAIRLIFT_{name}": value for name, value in service.items()})
    assert config.settings() == served()
    assert config.notes == ["CHAIRLIFT_MAX_NUM_SEQ is no setting, and is ignored. Did you mean CHAIRLIFT_MAX_NUM_SEQS?"]


def test_a_zeromq_address_by_itself_means_no_http():
    assert read("m --bind ipc://a").settings().server.port is None
    assert read("m --bind ipc://a --host localhost").settings().server.port == 8000


def test_the_hubs_flags_become_its_variables():
    assert read("m --download-dir /models --hf-token t").hub_variables == {"HF_HUB_CACHE": "/models", "HF_TOKEN": "t"}


@pytest.mark.parametrize(
    ("line", "file"),
    [
        (f"m --apikey {SECRET}", None),
        (f"m --apikey={SECRET}", None),
        (f"m '--api-key {SECRET}'", None),
        (f"m --hf-token a {SECRET}", None),
        ("m", f'api-key: "{SECRET}\nport: 1'),
        ("m", f"api-key: *{SECRET}"),
        ("m", f"api-key: {{{SECRET}: 1}}"),
        ("m", f"{{api-key:{SECRET}}}"),
        ("m", SECRET),
        ("m", "api-key: null"),
    ],
)
def test_no_error_quotes_a_secret(line, file):
    with pytest.raises(StartError) as caught:
        read(line, file).settings()
    assert SECRET not in str(caught.value)


@pytest.fixture
def keys():
    for name in ("alice", "a=b"):
        add_key(Path("keys"), name)


@pytest.mark.usefixtures("keys")
def test_key_priorities_are_given_one_flag_each_or_as_a_mapping():
    by_flags = read("m --keys keys --key-priority alice=-100 --key-priority a=b=+7")
    by_file = read("m --keys keys", "key-priority:\n  alice: -100\n  a=b: 7")
    assert by_flags.settings() == by_file.settings() == served(keys="keys", key_priorities={"alice": -100, "a=b": 7})


BAD_KEY_PRIORITIES = [
    (["alice"], "write NAME=N"),
    (["=1"], "write NAME=N"),
    (["alice=high"], "write NAME=N"),
    (["alice=1.5"], "whole number"),
    (["alice=101"], "from -100 to 100"),
    (["alice=1", "alice=2"], "'alice' twice"),
    (["alcie=1"], "no key named 'alcie'. There are: alice, a=b"),
]


@pytest.mark.usefixtures("keys")
@pytest.mark.parametrize(("values", "message"), BAD_KEY_PRIORITIES)
def test_a_bad_key_priority_is_refused(values, message):
    with pytest.raises(StartError, match=message):
        read("m --keys keys " + " ".join(f"--key-priority={value}" for value in values)).settings()


def test_the_kubernetes_manifest_and_the_image_give_the_server_its_settings():
    manifest = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())}
    pod = manifest["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    image = dict(re.findall(r"(CHAIRLIFT_\w+)=(\S+)", (ROOT / "deploy/Dockerfile").read_text()))
    secrets = {variable["name"]: SECRET for variable in container["env"]}
    settings = read("", manifest["ConfigMap"]["data"]["config.yaml"], **image, **secrets).settings().server
    assert (settings.host, settings.api_key) == ("0.0.0.0", (SECRET,))
    assert settings.port == container["ports"][0]["containerPort"]
    assert settings.drain_seconds < pod["terminationGracePeriodSeconds"]


def test_several_models_come_from_the_command_line_or_the_file():
    file = "threads: 2\nmodels:\n  - a\n  - model: b\n    max-model-len: 1k\n    no-enable-prefix-caching: true\n"
    entries = ({"model": "a"}, {"model": "b", "max_model_len": 1000, "prefix_cache": False})
    assert read("", file).settings() == served(model="a", models=entries, threads=2)
    assert read("m", file).settings() == served(threads=2)
    assert read("c d", file).settings().models == ({"model": "c"}, {"model": "d"})
    with pytest.raises(StartError, match="`model` or `models`, not both"):
        read("", f"model: m\n{file}")
