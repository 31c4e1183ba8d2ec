"""The cache of compiled kernels saves time, and nothing that is wrong with it stops a start."""

import errno
import os
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

from chairlift.kernels.cpu.codegen.cache import MAX_FOLDERS, CacheFolder
from chairlift.kernels.cpu.codegen.compiler import CompiledFunction
from chairlift.kernels.cpu.codegen.signature import Longs


def double(value: int, out: Longs) -> None:
    out[0] = 2 * value


def start():
    """Get the function as a new process would, and check it. Says where it came from."""
    function = CompiledFunction(double, CacheFolder())
    out = np.zeros(1, np.int64)
    function.call(21, out.ctypes.data)
    assert out[0] == 42
    return "cache" if function._code.cache_hits else "compiler"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeros in the middle": lambda data: data[:500] + bytes(500) + data[1000:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_and_replaced(damage):
    assert start() == "compiler"
    (file,) = CacheFolder().path.iterdir()
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert start() == "compiler"
    assert start() == "cache"


def test_a_full_disk_is_named_and_leaves_no_partial_file(monkeypatch):
    def write_until_full(path, data):
        path.write_text("the first few bytes")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    folder = CacheFolder().path
    with pytest.warns(UserWarning, match=f"{re.escape(str(folder))}: No space left on device"):
        assert start() == "compiler"
    assert not list(folder.iterdir())


def test_a_folder_that_cannot_be_made_is_named(home):
    (home / "chairlift").write_text("A file is in the way.")
    with pytest.warns(UserWarning, match=f"cannot be saved in {re.escape(str(home))}"):
        assert start() == "compiler"


def test_only_the_first_failed_write_gives_a_warning(home, recwarn):
    (home / "chairlift").write_text("A file is in the way.")
    folder = CacheFolder()
    warnings.simplefilter("always")
    folder.write("first", b"code")
    folder.write("second", b"code")
    assert len(recwarn) == 1


def test_a_new_version_removes_the_least_recently_used_folders_and_nothing_else(home):
    parent = home / "chairlift" / "numba"
    newest_first = [parent / f"{age:016x}" for age in range(MAX_FOLDERS + 3)]
    foreign = parent / "notes"
    for age, folder in enumerate([*newest_first, foreign]):
        folder.mkdir(parents=True)
        (folder / "file").touch()
        os.utime(folder, (0, 1000 - age))
    current = CacheFolder().path
    assert set(parent.iterdir()) == {current, foreign, *newest_first[: MAX_FOLDERS - 1]}


def test_a_start_counts_as_a_use_of_its_folder():
    folder = CacheFolder().path
    os.utime(folder, (0, 0))
    assert CacheFolder().path.stat().st_mtime > 0
