"""Lists and fetches the files of a Hugging Face repository, and remembers that a download is complete.

`snapshot_download` does the fetching, with its threads, retries, locks and cache. `huggingface_hub` is slow to import,
so it is imported where it is used, and a local model avoids it.
"""

import contextlib
import glob
import json
import os
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from chairlift.engine.errors import StartError, first_line
from chairlift.engine.weights.text_files import read_json

TIMEOUT_SECONDS = 20
RECEIPTS_FOLDER = "chairlift-receipts-1"  # Holds the `Receipt` files, in each repository's folder of the cache.


class Listing(NamedTuple):
    """The files of one commit. Every method reads that commit, even if the repository changes meanwhile."""

    repository: str
    commit: str
    files: set[str]

    @property
    def folder(self) -> Path:
        """The cache's folder for this commit, which holds the files that have been fetched."""
        return cache_folder(self.repository) / "snapshots" / self.commit

    def fetch(self, names: Iterable[str]) -> Path:
        return fetch(self.repository, self.commit, names)

    def size_of(self, name: str) -> int:
        """The file's size in bytes. The server is asked for it, because a mirror's listing may have no sizes."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            return get_hf_file_metadata(hf_hub_url(self.repository, name, revision=self.commit)).size or 0
        except Exception as error:
            raise download_error(self.repository, error) from None

    def read_range(self, name: str, start: int, count: int) -> bytes:
        """Raises `ConnectionError` if the server does not send just that part of the file."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(self.repository, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
        options: dict[str, Any] = {"follow_redirects": True, "timeout": TIMEOUT_SECONDS}
        try:
            with get_session().stream("GET", url, headers=headers, **options) as response:
                data = response.read() if response.status_code == HTTPStatus.PARTIAL_CONTENT else b""
        except Exception as error:  # The types of error differ between versions of the hub's library.
            raise ConnectionError(error) from None
        if len(data) != count:
            raise ConnectionError(response.status_code)
        return bytes(data)


def list_repository(repository: str, revision: str | None, timeout: float = TIMEOUT_SECONDS) -> Listing:
    import huggingface_hub

    try:
        info = huggingface_hub.model_info(repository, revision=revision, timeout=timeout)
    except Exception as error:
        raise download_error(repository, error) from None
    files = {file.rfilename for file in info.siblings or ()}
    if any(name.startswith("/") or ".." in name.split("/") for name in files):
        raise StartError(f"{repository} lists a file that lies outside it.")
    return Listing(repository, str(info.sha), files)


def fetch(repository: str, commit: str | None, names: Iterable[str]) -> Path:
    import huggingface_hub

    # The hub's Xet client keeps its own cache in HF_HOME, even with --download-dir, and HF_HOME may be read-only.
    xet_cache_or_parent = nearest_existing(Path(huggingface_hub.constants.HF_XET_CACHE))
    if not (xet_cache_or_parent.is_dir() and os.access(xet_cache_or_parent, os.W_OK)):
        os.environ.setdefault("HF_XET_CACHE", str(cache_folder(repository) / "xet"))
    patterns = [glob.escape(name) for name in names]
    try:
        return Path(str(huggingface_hub.snapshot_download(repository, revision=commit, allow_patterns=patterns)))
    except Exception as error:
        raise download_error(repository, error) from None


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def download_error(repository: str, error: Exception) -> StartError:
    response = getattr(error, "response", None)
    if getattr(response, "status_code", None) in (401, 403, 404):
        advice = "Check its name and revision. A gated or private model also needs `hf auth login`."
        return StartError(f"{repository} is not a folder, and Hugging Face does not offer it. {advice}")
    advice = ". Choose another folder with --download-dir." if getattr(error, "filename", None) else ""
    return StartError(f"{repository} is not a folder, and cannot be downloaded: {first_line(error)}{advice}")


def cache_folder(repository: str) -> Path:
    from huggingface_hub import constants

    # Resolve symlinks as `huggingface_hub` does, so that the paths which that library returns lie in this folder.
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / ("models--" + repository.replace("/", "--"))


def cached_folders(repository: str, revision: str | None) -> list[Path]:
    """The cache's folder for this revision. If the commit of `main` is unknown, every folder, newest first."""
    cache = cache_folder(repository)
    reference = cache / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    folders = [folder for folder in cache.glob("snapshots/*") if commit in (None, folder.name)]
    return sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True)


def find_older_download(name: str, revision: str | None) -> Path | None:
    """The first file of a download that an earlier Chairlift release completed, and recorded outside the cache."""
    from huggingface_hub import constants

    receipt = Path(constants.HF_ASSETS_CACHE, "chairlift", quote(f"{name}@{revision or 'main'}", safe=""))
    with contextlib.suppress(OSError):  # With --download-dir, HF_HOME need not be readable.
        files = [Path(file) for file in read_json(receipt).get("files", ())]
        if files and all(file.exists() for file in files):
            return files[0]
    return None


class Receipt:
    """Lists the files of a finished download, so that a later start need not ask Hugging Face.

    Older versions of `huggingface_hub` cannot do that themselves: their cache does not tell an optional file that was
    never fetched, such as a chat template, from one that the repository does not have.

    A receipt is stored in the cache and holds relative paths, so it stays valid if the cache is moved.
    """

    def __init__(self, repository: str, revision: str | None, kind: str) -> None:
        """`kind` tells apart the downloads from one repository: it is "model", "adapter", or a GGUF model's tag."""
        self._cache = cache_folder(repository)
        self._path = self._cache / RECEIPTS_FOLDER / quote(f"{kind.lower()}@{revision or 'main'}", safe="")

    def read(self) -> Path | None:
        """The folder or GGUF file that was downloaded, if all its files are still there."""
        receipt = read_json(self._path)
        if receipt and all((self._cache / name).exists() for name in receipt["files"]):
            return self._cache / str(receipt["path"])
        return None

    def write(self, path: Path, files: list[Path]) -> None:
        """Writes by a rename, so that an engine that starts at the same time never reads half a receipt."""
        relative_path, *names = (os.path.relpath(each, self._cache) for each in (path, *files))
        unfinished = self._path.with_name(f"{self._path.name}.{os.getpid()}")
        with contextlib.suppress(OSError):  # A read-only cache gets no receipt, so each start asks the hub.
            self._path.parent.mkdir(exist_ok=True)
            unfinished.write_text(json.dumps({"path": relative_path, "files": names}))
            unfinished.replace(self._path)
