"""What `chairlift cluster` checks before it starts Ray. Nothing here starts it."""

import socket
import sys
from pathlib import Path

import pytest
import yaml

from chairlift import ChairliftError
from chairlift.actors.cluster.config import IMPORT_PATH, AppArguments, read_config
from chairlift.actors.cluster.environment import local_environment
from chairlift.actors.cluster.launch import check_address
from chairlift.actors.runtime.keys import add_key
from chairlift.bin.cluster import cluster


def config_with(args, **top_level):
    return yaml.safe_dump({"applications": [{"import_path": IMPORT_PATH, "args": args}], **top_level})


@pytest.fixture
def read(tmp_path):
    def read(text, local=True):
        (tmp_path / "config.yaml").write_text(text)
        return read_config(tmp_path / "config.yaml", local)

    return read


BAD_CONFIGS = [
    ("", "not a Ray Serve config"),
    ("applications: [", "not a Ray Serve config.*line 1"),
    ("applications: []", "not a Ray Serve config.*applications"),
    ("applications: [{import_path: 'other:app'}]", "import_path must be"),
    ('api_key: "secret\n', "not valid at line 2$"),
    (config_with({"model": "m", "ssl_certfile": "c"}), "Set TLS in http_options"),
    (config_with({}), "model"),
    (config_with({"model": "m", "treads": 1}), "unknown field `treads`"),
    (config_with({"model": "m", "prefix_routing": "off"}), "true or false"),
    (config_with({"model": "m", "keys": "missing.json"}), "missing.json"),
    (config_with({"model": "m"}, http_options={"host": "0.0.0.0"}), "beyond loopback, needs a key"),
    (config_with({"model": "m"}, grpc_options={"grpc_servicer_functions": ["a.b"]}), "Remove grpc_options"),
]


@pytest.mark.parametrize(("text", "message"), BAD_CONFIGS)
def test_a_bad_config_is_refused_in_one_line_that_names_the_file(read, text, message):
    with pytest.raises(ChairliftError, match=f"config.yaml.*{message}") as caught:
        read(text)
    assert "\n" not in str(caught.value)


def test_the_host_is_loopback_unless_another_is_given_with_keys(read, tmp_path):
    assert read(config_with({"model": "m"}))["http_options"] == {"host": "127.0.0.1"}
    add_key(tmp_path / "keys", "one")
    text = config_with({"model": "m", "keys": str(tmp_path / "keys")}, http_options={"host": "0.0.0.0"})
    assert read(text)["http_options"] == {"host": "0.0.0.0"}


def test_a_model_in_the_users_home_is_found_although_ray_gets_another_home(read):
    (application,) = read(config_with({"model": "~/model"}))["applications"]
    assert application["args"]["model"] == str(Path.home() / "model")
    models = ["~/a", {"model": "b", "draft_model": "~/c", "lora_modules": ["d=~/d"]}]
    (application,) = read(config_with({"models": models}))["applications"]
    home = Path.home()
    expected = [f"{home}/a", {"model": "b", "draft_model": f"{home}/c", "lora_modules": [f"d={home}/d"]}]
    assert application["args"]["models"] == expected


def test_the_users_environment_cannot_turn_usage_reports_back_on(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    assert local_environment(tmp_path / "state")["RAY_USAGE_STATS_ENABLED"] == "0"


def test_a_state_folder_that_others_can_write_to_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(ChairliftError, match="nobody else can write"):
        local_environment(tmp_path)


def test_an_address_where_nothing_listens_or_of_another_form_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ChairliftError, match="No Ray cluster answers"):
            check_address(f"127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(ChairliftError, match="HOST:PORT"):
        check_address("6379")


def test_without_ray_the_command_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ChairliftError, match=r"pip install '\.\[ray\]'"):
        cluster(Path("missing.yaml"))


def test_replicas_know_that_keyless_callers_must_not_share_outputs():
    assert AppArguments.checked({"model": "m", "allow_keyless": True}).settings["share_outputs"] == "keyed"
