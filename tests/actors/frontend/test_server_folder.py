"""Where the sockets and the kept files go."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from chairlift.actors.frontend.server_folder import server_folder


@pytest.fixture
def state(monkeypatch):
    """Its path is short enough for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("XDG_STATE_HOME", folder)
        yield Path(folder)


def test_it_is_in_the_state_folder_and_goes_with_the_server(state):
    with server_folder() as folder:
        assert Path(folder).parent == state / "chairlift"
    assert not Path(folder).exists()


@pytest.mark.parametrize("home", ["file/cannot-be-written", "long" * 20])
def test_a_home_that_cannot_hold_sockets_is_passed_over(state, monkeypatch, home):
    (state / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(state / home))
    with server_folder() as folder:
        assert Path(folder).parent == Path("/var/tmp")
        assert list(state.rglob("chairlift-*")) == []


def test_a_start_removes_the_folder_of_a_killed_server_and_not_that_of_a_running_one(state):
    with server_folder() as running:
        abandoned = Path(shutil.copytree(running, f"{running}x"))
        for folder in (running, abandoned):
            os.utime(folder, (0, 0))
        with server_folder():
            assert (Path(running).exists(), abandoned.exists()) == (True, False)
