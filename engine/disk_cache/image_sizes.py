"""Remembers the sizes of images that have decoded without error, so that a new server need not decode them again."""

import contextlib
import functools
import struct
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from chairlift.engine.disk_cache.encryption import EncryptedFiles, FileKey, derive, read_or_create_secret
from chairlift.engine.disk_cache.location import CacheLocation
from chairlift.engine.disk_cache.searcher import BACKOFF_SECONDS
from chairlift.engine.images.preprocessing import ImageSize

WIDTH_AND_HEIGHT = struct.Struct("<II")
MAX_WAIT_SECONDS = 0.05  # The longest wait for the disk. Decoding a large image takes about as long.


class StoredImageSizes:
    """Several threads may call `get` at once. Only this class's own thread touches the disk."""

    def __init__(self, location: CacheLocation) -> None:
        self._folder = location.folder()
        self._files = EncryptedFiles(self._folder, WIDTH_AND_HEIGHT.size)
        self._secret = functools.cache(lambda: read_or_create_secret(location.secret_file))
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._skip_disk_until = 0.0

    def get(self, image_id: object, measure: Callable[[], ImageSize]) -> ImageSize:
        """The stored size, or else the result of `measure`. `image_id` is the image's digest, API key and salt."""
        if time.monotonic() < self._skip_disk_until:
            return measure()
        try:
            size = self._thread.submit(self._read, image_id).result(MAX_WAIT_SECONDS)
        except OSError:  # This includes TimeoutError.
            self._skip_disk_until = time.monotonic() + BACKOFF_SECONDS
            size = None
        if size is None:
            size = measure()
            self._thread.submit(self._write, image_id, size)
        return size

    def _key(self, image_id: object) -> FileKey:
        return FileKey(derive(self._secret(), "image size", image_id))

    def _read(self, image_id: object) -> ImageSize | None:
        content = memoryview(bytearray(WIDTH_AND_HEIGHT.size))
        key = self._key(image_id)
        if not self._files.read_into(key, content):
            return None
        self._folder.mark_used(key.name, time.time_ns())
        return ImageSize(*WIDTH_AND_HEIGHT.unpack(content))

    def _write(self, image_id: object, size: ImageSize) -> None:
        with contextlib.suppress(OSError):  # The writer of KV blocks already warns if this folder cannot be written.
            self._files.write(self._key(image_id), WIDTH_AND_HEIGHT.pack(*size), time.time_ns())
