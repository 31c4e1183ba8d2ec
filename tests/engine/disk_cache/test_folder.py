"""The folder's bound, its order of eviction and its budget for writes, and the remembered hashes of weights."""

import errno
import hashlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

from chairlift.engine.disk_cache import folder as folder_module
from chairlift.engine.disk_cache import image_sizes, weight_hashes
from chairlift.engine.disk_cache.encryption import read_or_create_secret
from chairlift.engine.disk_cache.folder import BUDGET_REFILL_SECONDS, PAGE_BYTES, BoundedFolder, page_buffer
from chairlift.engine.disk_cache.image_sizes import StoredImageSizes
from chairlift.engine.disk_cache.location import CacheLocation
from chairlift.engine.disk_cache.weight_hashes import current_version, hash_weights
from chairlift.engine.images.preprocessing import ImageSize
from tests.support.disk_engines import bytes_on_disk

PAGE = page_buffer(PAGE_BYTES)
WRITE_FOREVER = """
import itertools, os, pathlib, sys
from chairlift.engine.disk_cache.folder import BoundedFolder, page_buffer
folder = BoundedFolder(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
for number in itertools.count():
    folder.write(f"{os.getpid()}-{number}", page_buffer(50_000), used_ns=number)
    if number == 0:
        print(flush=True)
"""


def names(folder):
    return {path.stem for path in folder.path.glob("*.kv")}


def test_the_least_recently_used_files_go_first(tmp_path):
    folder = BoundedFolder(tmp_path, 11 * PAGE_BYTES)
    for number in range(10):
        assert folder.write(str(number), PAGE, used_ns=number)
    assert folder.mark_used("0", used_ns=100)
    assert folder.mark_used("9", used_ns=0)  # A time of use never moves back.
    assert folder.write("new", PAGE, used_ns=50)
    assert names(folder) == {"0", "4", "5", "6", "7", "8", "9", "new"}


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    folder = BoundedFolder(tmp_path, 3 * PAGE_BYTES)
    (tmp_path / "mine.kv").write_text("text")
    for number in range(10):
        folder.write(str(number), PAGE, used_ns=number)
    assert (tmp_path / "mine.kv").exists()


def test_a_file_that_is_larger_than_the_bound_is_refused(tmp_path):
    folder = BoundedFolder(tmp_path, 2 * PAGE_BYTES)
    assert not folder.write("large", page_buffer(3 * PAGE_BYTES), used_ns=1)
    assert not names(folder)


def test_the_folder_shrinks_when_its_disk_fills_up(tmp_path, monkeypatch):
    folder = BoundedFolder(tmp_path, 100 * PAGE_BYTES)
    for number in range(20):
        folder.write(str(number), PAGE, used_ns=number)
    ten_pages_short = shutil.disk_usage(tmp_path)._replace(total=1000 * PAGE_BYTES, free=90 * PAGE_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: ten_pages_short)
    folder.write("new", PAGE, used_ns=50)
    assert len(names(folder)) <= 10


def test_writes_stop_when_their_budget_is_used_up_and_resume_as_it_refills(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "MIN_WRITE_BUDGET", 0)
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)

    def files_written():
        return sum(BoundedFolder(tmp_path, 10 * PAGE_BYTES).write(str(each), PAGE, each) for each in range(30))

    assert files_written() == 10
    now += 0.55 * BUDGET_REFILL_SECONDS
    assert files_written() == 5


def test_a_file_system_without_direct_io_still_stores_files(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(folder_module.fcntl, "fcntl", refuse)
    folder = BoundedFolder(tmp_path, 10 * PAGE_BYTES)
    written, read = page_buffer(PAGE_BYTES), page_buffer(PAGE_BYTES)
    written[:5] = b"hello"
    assert folder.write("name", written, used_ns=1)
    assert folder.read_into("name", read)
    assert read == written


def test_a_folder_that_is_a_link_is_not_written_to(tmp_path):
    folder = BoundedFolder(tmp_path, 10 * PAGE_BYTES)
    (tmp_path / "elsewhere").mkdir()
    folder.path.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(PermissionError):
        folder.write("name", PAGE, used_ns=1)


def test_writers_that_share_a_folder_and_are_killed_keep_it_within_its_bound(tmp_path):
    rng = random.Random(0)
    bound = 500_000
    for _ in range(3):
        command = [sys.executable, "-c", WRITE_FOREVER, tmp_path, str(bound)]
        writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            time.sleep(rng.uniform(0, 0.02))
            writer.kill()
            writer.communicate()
            assert writer.returncode == -signal.SIGKILL
        assert bound / 2 < bytes_on_disk(tmp_path) <= bound
        complete = [path for path in tmp_path.glob("*/*.kv") if path.name != folder_module.INCOMING]
        assert {path.stat().st_size for path in complete} == {len(page_buffer(50_000))}


def test_an_image_is_measured_once_across_servers_but_once_for_each_name(tmp_path, monkeypatch):
    monkeypatch.setattr(image_sizes, "MAX_WAIT_SECONDS", 60)
    location = CacheLocation(tmp_path / "cache", tmp_path / "secret", max_bytes=10**6)
    first = StoredImageSizes(location)
    assert first.get("alice", lambda: ImageSize(3, 4)) == (3, 4)
    assert first.get("alice", pytest.fail) == (3, 4)
    second = StoredImageSizes(location)
    assert second.get("alice", pytest.fail) == (3, 4)
    assert second.get("bob", lambda: ImageSize(5, 6)) == (5, 6)
    without_secret = StoredImageSizes(location._replace(secret_file=tmp_path))
    assert without_secret.get("alice", lambda: ImageSize(7, 8)) == (7, 8)


def test_the_secret_is_made_once(tmp_path):
    path = tmp_path / "state" / "secret"
    secret = read_or_create_secret(path)
    assert read_or_create_secret(path) == secret != read_or_create_secret(tmp_path / "other")
    path.write_bytes(b"short")
    with pytest.raises(OSError, match="shorter than 32 bytes"):
        read_or_create_secret(path)


def test_a_hash_of_weights_is_remembered_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_hashes, "SETTLED_NS", -(10**9))
    folder = BoundedFolder(tmp_path, 10 * PAGE_BYTES)
    path = tmp_path / "weights"
    path.write_bytes(b"a" * 1000)
    first = current_version(str(path))
    assert hash_weights(first, folder, b"secret") == hashlib.sha256(b"a" * 1000).digest()
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert hash_weights(first, folder, b"secret") == hashlib.sha256(b"a" * 1000).digest()

    while current_version(str(path)) == first:  # The same size and modification time, so only `ctime` can tell.
        path.write_bytes(b"b" + b"a" * 999)
        os.utime(path, ns=(first.mtime_ns, first.mtime_ns))
    assert hash_weights(current_version(str(path)), folder, b"secret") == hashlib.sha256(path.read_bytes()).digest()
    with pytest.raises(OSError, match="changed since they were loaded"):
        hash_weights(first, folder, b"another secret")
