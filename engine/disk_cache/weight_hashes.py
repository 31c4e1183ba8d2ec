"""Hashes the whole content of a model's weights, so that blocks are shared only between identical weights.

Hashing takes about a second for each gigabyte, so a file's hash is remembered in the cache's folder. The hash is
remembered under the file's inode, size and times, which no write leaves unchanged.
"""

import contextlib
import hashlib
import os
import threading
import time
from pathlib import Path

from chairlift.engine.disk_cache.encryption import EncryptedFiles, FileKey, derive, read_or_create_secret
from chairlift.engine.disk_cache.folder import BoundedFolder
from chairlift.engine.disk_cache.location import CacheLocation
from chairlift.engine.disk_messages import WeightFile
from chairlift.engine.weights.checkpoint import Checkpoint

HASH_BYTES = hashlib.sha256().digest_size
SECOND_NS = 10**9
# A file system's clock is coarse, so a file that has just changed could change again and keep the same times.
SETTLED_NS = 2 * SECOND_NS
# A remembered hash is dated this far ahead, so that the folder evicts the model's blocks before the hash.
KEPT_NS = 30 * 24 * 3600 * SECOND_NS
# Some read-only images give all files the same times. A sample of the content tells such files apart.
SAMPLE_BYTES = 1 << 18


class WeightHasher:
    """Outlives the restarts of an engine's scheduler and executors."""

    def __init__(self, location: CacheLocation) -> None:
        self.folder = location.folder()
        self._secret_file = location.secret_file
        self._keys: dict[tuple[WeightFile, ...], bytes] = {}
        self._hashing = threading.Lock()

    def start_early(self, checkpoint: Checkpoint) -> None:
        """Hash the files on a thread while the executor starts, so that the first requests do not compete with that."""

        def hash_files() -> None:
            with contextlib.suppress(OSError):  # The later call of `weights_key` reports the error.
                self.weights_key(weight_versions(checkpoint))

        threading.Thread(target=hash_files, daemon=True).start()

    def weights_key(self, files: list[WeightFile]) -> bytes:
        """A key that is made from the secret and the files' content. This may take long, or raise OSError."""
        with self._hashing:
            if tuple(files) not in self._keys:
                secret = read_or_create_secret(self._secret_file)
                self._keys[tuple(files)] = derive(secret, [hash_weights(file, self.folder, secret) for file in files])
            return self._keys[tuple(files)]


def weight_versions(*checkpoints: Checkpoint) -> list[WeightFile]:
    """The present version of each weight file. Give all the checkpoints whose weights decide the bits of a block."""
    return [current_version(str(Path(each.folder, name))) for each in checkpoints for name in each.weight_files]


def current_version(path: str) -> WeightFile:
    status = Path(path).stat()
    return WeightFile(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def hash_weights(loaded: WeightFile, folder: BoundedFolder, secret: bytes) -> bytes:
    """The SHA-256 hash of the version of the file that was loaded. Raises OSError if that version is gone."""
    with Path(loaded.path).open("rb") as file:
        sample = os.pread(file.fileno(), SAMPLE_BYTES, loaded.size // 2)
        key = FileKey(derive(secret, loaded.inode, loaded.size, loaded.mtime_ns, loaded.ctime_ns, sample))
        hashes = EncryptedFiles(folder, HASH_BYTES)
        remembered = memoryview(bytearray(HASH_BYTES))
        now_ns = time.time_ns()
        if hashes.read_into(key, remembered):
            folder.mark_used(key.name, now_ns + KEPT_NS)
            return bytes(remembered)
        content_hash = hashlib.file_digest(file, "sha256").digest()
    if current_version(loaded.path) != loaded:
        raise OSError("the model's files have changed since they were loaded")
    if now_ns - loaded.ctime_ns > SETTLED_NS:
        with contextlib.suppress(OSError):  # A read-only folder can still give hits.
            hashes.write(key, content_hash, now_ns + KEPT_NS)
    return content_hash
