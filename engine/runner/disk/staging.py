"""Moves a block between the cache's tensors and its file, through a buffer in host memory.

A block is only bytes here, so any layer's cache can be stored, whatever its layout.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from chairlift.engine.disk_cache.encryption import EncryptedFiles, FileKey
from chairlift.engine.disk_cache.folder import BoundedFolder


class StagedBlock:
    """A buffer for one block of a cache group: each layer's bytes in turn. Only one thread may use an instance."""

    def __init__(self, folder: BoundedFolder, caches: list[Tensor]) -> None:
        """`caches` has a tensor [blocks, ...] for each of the group's layers. It is empty if the group is unused."""
        self._layers = join_adjacent([cache.view(torch.uint8).view(len(cache), -1) for cache in caches])
        sizes = [layer.shape[1] for layer in self._layers]
        self.size = sum(sizes)
        gpu = caches[0].device if caches and caches[0].is_cuda else None
        buffer = torch.empty(self.size, dtype=torch.uint8, pin_memory=gpu is not None)
        self._parts = buffer.split_with_sizes(sizes)
        self._stream = torch.cuda.Stream(gpu) if gpu else None  # type: ignore[no-untyped-call]
        self._content = buffer.numpy().data
        self._files = EncryptedFiles(folder, self.size)

    def copy_from_cache(self, block: int) -> None:
        with self._on_copy_stream():
            for part, layer in zip(self._parts, self._layers, strict=True):
                part.copy_(layer[block], non_blocking=True)

    def copy_to_cache(self, block: int) -> None:
        with self._on_copy_stream():
            for part, layer in zip(self._parts, self._layers, strict=True):
                layer[block].copy_(part, non_blocking=True)

    def write_file(self, key: FileKey, used_ns: int) -> bool:
        """Returns False if the folder has no room."""
        return self._files.write(key, self._content, used_ns)

    def read_file(self, key: FileKey) -> bool:
        """Returns False if the file is missing or damaged."""
        return self._files.read_into(key, self._content)

    @contextlib.contextmanager
    def _on_copy_stream(self) -> Iterator[None]:
        """On a GPU, the copies run on a stream of their own, so they neither wait for a step nor delay one."""
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()


def join_adjacent(layers: list[Tensor]) -> list[Tensor]:
    """Each layer is [blocks, bytes]. Layers whose parts of a block are neighbours in memory become one tensor."""
    joined = layers[:1]
    for layer in layers[1:]:
        last = joined[-1]
        blocks, width = last.shape
        has_same_storage = layer.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()
        if has_same_storage and layer.stride() == last.stride() and layer.data_ptr() == last.data_ptr() + width:
            joined[-1] = last.as_strided((blocks, width + layer.shape[1]), last.stride())
        else:
            joined.append(layer)
    return joined
