import os

import pytest
from hypothesis import settings

from chairlift import launch
from chairlift.engine.settings import DEFAULT_MODEL
from tests.support.checkpoints import save_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slower checks instead of the others")


def pytest_collection_modifyitems(config, items):
    wanted = {item: bool(item.get_closest_marker("slow")) == config.getoption("--slow") for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = [item for item in items if wanted[item]]


@pytest.fixture(scope="session", autouse=True)
def logs_stay_in_the_test_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A Llama with random weights and a byte-level tokenizer."""
    return save_checkpoint(tmp_path_factory.mktemp("tiny"), "llama", max_position_embeddings=32_768)


@pytest.fixture(scope="session")
def client(tiny):
    """An engine on the tiny model that tests share, so none may break it."""
    with launch(tiny, device="cpu", bind="tcp://127.0.0.1:*", http="127.0.0.1:0", served_model_name="tiny") as client:
        yield client


@pytest.fixture(scope="session")
def real_client():
    with launch(DEFAULT_MODEL, device="cpu", http="127.0.0.1:0") as client:
        yield client
