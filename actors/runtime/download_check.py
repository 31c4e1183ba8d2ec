"""Checks that a repository's model can be served, before its weights are downloaded.

The checks are those that a local model gets. They run on a temporary copy of the model in which each weight file is
sparse: it has its header and its full size, and holes in place of its tensors.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from chairlift.actors.runtime.hub import Listing, nearest_existing
from chairlift.engine.errors import StartError
from chairlift.engine.weights import safetensors_check
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.engine.weights.draft_heads.checkpoints import is_head
from chairlift.engine.weights.gguf import header as gguf_header
from chairlift.engine.weights.gguf.architectures import ROPE_DIVISORS
from chairlift.engine.weights.gguf.files import SUFFIX

# One read of this size usually holds a safetensors header. A GGUF header takes more reads, each twice as large.
FIRST_READ_BYTES = 256 << 10


def check_before_download(listing: Listing, small_files: list[str], weights: list[str]) -> None:
    """Raises StartError if the model cannot be served or stored. `small_files` must already have been fetched."""
    for name in weights:
        if name not in listing.files:
            raise StartError(f"{listing.repository} has no {name}, which is a part of its weights.")
    missing_sizes = {name: listing.size_of(name) for name in weights if not (listing.folder / name).exists()}
    if not missing_sizes:
        return
    with tempfile.TemporaryDirectory(prefix="chairlift-") as temporary:
        sparse_copy = Path(temporary)
        for name in small_files + weights:
            (sparse_copy / name).parent.mkdir(parents=True, exist_ok=True)
            if name in missing_sizes:
                (sparse_copy / name).touch()
            else:
                (sparse_copy / name).symlink_to(listing.folder / name)
        try:
            check_copy(listing, sparse_copy, weights, missing_sizes)
        except StartError as error:
            raise StartError(str(error).replace(temporary, listing.repository)) from None
    check_disk_space(listing, sum(missing_sizes.values()))


def check_copy(listing: Listing, copy: Path, weights: list[str], missing_sizes: dict[str, int]) -> None:
    is_gguf = weights[0].endswith(SUFFIX)
    if not is_gguf and is_head(copy):  # A draft head is small, and is checked against its model after the download.
        return
    checkpoint = None if is_gguf else read_checkpoint(copy)  # The configs alone may be enough to refuse a model.
    try:
        for name, size in missing_sizes.items():
            copy_header(listing, name, size, copy / name)
    except OSError:  # Range requests or sparse files are refused. The model is checked after the download instead.
        return
    if checkpoint:
        safetensors_check.check_safetensors(checkpoint)
    elif not is_head(copy / weights[0]):
        read_checkpoint(copy / weights[0])


def copy_header(listing: Listing, name: str, size: int, path: Path) -> None:
    is_gguf = name.endswith(SUFFIX)
    needs_more_bytes = gguf_header.needs_more_bytes if is_gguf else safetensors_check.needs_more_bytes
    header = b""
    while len(header) < size and needs_more_bytes(header):
        header += listing.read_range(name, len(header), min(max(len(header), FIRST_READ_BYTES), size - len(header)))
    path.write_bytes(header)
    os.truncate(path, size)
    divisors = gguf_header.read_header(path).tensors.get(ROPE_DIVISORS) if is_gguf else None
    if divisors:  # This small tensor scales RoPE's frequencies and is read with the config, so it cannot be a hole.
        with path.open("r+b") as file:
            file.seek(divisors.offset)
            file.write(listing.read_range(name, divisors.offset, min(divisors.bytes, FIRST_READ_BYTES)))


def check_disk_space(listing: Listing, needed_bytes: int) -> None:
    cache = nearest_existing(listing.folder)
    with contextlib.suppress(OSError):
        # The cache may hold some of these bytes: in a download that broke off, or as the files of another commit.
        cached_bytes = sum(path.stat().st_size for path in listing.folder.parent.with_name("blobs").glob("*"))
        disk = shutil.disk_usage(cache)
        if disk.total and needed_bytes - cached_bytes > disk.free:  # Some network file systems report no size.
            sizes = f"{needed_bytes / 1e9:,.1f} GB, and the disk of {cache} has {disk.free / 1e9:,.1f} GB free"
            raise StartError(f"The weights of {listing.repository} take {sizes}. Choose another --download-dir.")
