import os
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from chairlift import launch
from chairlift.engine.disk_cache.location import FOLDER_VARIABLE, SECRET_VARIABLE
from chairlift.engine.settings import DEFAULT_MODEL
from tests.support.checkpoints import save_checkpoint
from tests.support.processes import eventually

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

PREFIX_CACHES = pytest.StashKey[Path]()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slower checks instead of the others")


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="chairlift-test-prefixes-", ignore_cleanup_errors=True)
    config.stash[PREFIX_CACHES] = Path(folder.name)
    config.add_cleanup(folder.cleanup)


def pytest_collection_modifyitems(config, items):
    wanted = {item: bool(item.get_closest_marker("slow")) == config.getoption("--slow") for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = [item for item in items if wanted[item]]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI has all that the tests need, apart from a GPU, so there a skipped test is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI") and "GPU" not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"Skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Each test's engines get an empty prefix cache on disk, so that no test finds another's blocks, or the user's.

    This is a hook and not a fixture, so that it also covers the engines that fixtures of a wider scope start.
    """
    folder = item.config.stash[PREFIX_CACHES] / uuid.uuid4().hex
    os.environ[FOLDER_VARIABLE] = str(folder)
    os.environ[SECRET_VARIABLE] = str(folder / "secret")
    return (yield)


@pytest.fixture(scope="session", autouse=True)
def no_engine_is_left_running():
    """Every process that these tests start inherits the mark, even one whose parent has gone."""
    mark = os.environ["CHAIRLIFT_TEST_MARK"] = uuid.uuid4().hex

    def engines():
        return [
            process.info["cmdline"]
            for process in psutil.process_iter(["cmdline", "environ"])
            if (process.info["environ"] or {}).get("CHAIRLIFT_TEST_MARK") == mark
            and "-m chairlift." in " ".join(process.info["cmdline"] or ())
        ]

    yield
    try:
        eventually(lambda: not engines(), seconds=15)
    except AssertionError:
        pytest.fail(f"Still running: {engines()}")


@pytest.fixture(scope="session", autouse=True)
def logs_stay_in_the_test_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A Llama with random weights and a byte-level tokenizer."""
    return save_checkpoint(tmp_path_factory.mktemp("tiny"), "llama", max_position_embeddings=32_768)


@pytest.fixture(scope="session")
def client(tiny):
    """An engine on the tiny model that tests share, so none may break it. No test's output drafts for another."""
    addresses = {"bind": "tcp://127.0.0.1:*", "http": "127.0.0.1:0"}
    with launch(tiny, device="cpu", served_model_name="tiny", share_outputs="none", **addresses) as client:
        yield client


@pytest.fixture(scope="session")
def real_client():
    with launch(DEFAULT_MODEL, device="cpu", http="127.0.0.1:0") as client:
        yield client
