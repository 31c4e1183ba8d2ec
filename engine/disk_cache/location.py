"""Where the prefix cache on disk and its secret are kept."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from chairlift.engine.disk_cache.folder import GB, BoundedFolder
from chairlift.engine.settings import Settings, expand_home
from chairlift.engine.weights.checkpoint import Checkpoint

# Only `serve` reads all its settings from CHAIRLIFT_* environment variables. These two apply to every command.
FOLDER_VARIABLE = "CHAIRLIFT_PREFIX_CACHE_DIR"
SECRET_VARIABLE = "CHAIRLIFT_PREFIX_CACHE_SECRET_FILE"


class CacheLocation(NamedTuple):
    directory: Path
    secret_file: Path
    max_bytes: int

    def folder(self) -> BoundedFolder:
        return BoundedFolder(self.directory, self.max_bytes)

    def describe(self) -> str:
        return f"up to {self.max_bytes / GB:g} GB of prefixes in {self.directory}"


def cache_location(settings: Settings, checkpoint: Checkpoint) -> CacheLocation | None:
    """None if the engine has no cache on disk. An embedder or a reranker has none, as it sees most texts only once."""
    if not (settings.prefix_cache and settings.prefix_cache_gb) or settings.device == "none" or checkpoint.pooling:
        return None
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    state_home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    directory = settings.prefix_cache_dir or os.environ.get(FOLDER_VARIABLE) or f"{cache_home}/chairlift/prefixes"
    secret_file = settings.prefix_cache_secret_file or os.environ.get(SECRET_VARIABLE)
    secret_file = secret_file or f"{state_home}/chairlift/prefix-cache-secret"
    max_bytes = int(settings.prefix_cache_gb * GB)
    return CacheLocation(Path(expand_home(directory)).absolute(), Path(expand_home(secret_file)), max_bytes)


@contextlib.contextmanager
def temporary_cache() -> Iterator[dict[str, str]]:
    """The settings for an empty cache with a secret of its own, so that no earlier run speeds up a benchmark."""
    with tempfile.TemporaryDirectory(prefix="chairlift-prefixes-", ignore_cleanup_errors=True) as directory:
        yield {"prefix_cache_dir": directory, "prefix_cache_secret_file": f"{directory}/secret"}
