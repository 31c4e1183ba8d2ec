"""Hands out a checkpoint's tensors one at a time, and accounts for every one of them."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.model.checkpoint import Checkpoint

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
SKIPPED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")  # Derived from the config.


class Weights:
    """The files are mapped, not read, so there is never a second whole copy of the model."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._files: dict[str, Any] = {}
        for name in checkpoint.weight_files:
            path = Path(checkpoint.folder, name)
            try:
                file: Any = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartError(f"Cannot read {path}: {error}") from None
            self._files |= {key: file for key in file.keys() if not key.endswith(SKIPPED)}  # noqa: SIM118
        self._unused = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def size(self, dtype: torch.dtype | None) -> int:
        """The bytes that all tensors take in this format, or as they are stored."""
        shapes = {name: file.get_slice(name).get_shape() for name, file in self._files.items()}
        return sum(math.prod(shape) * (dtype or self.dtype(name)).itemsize for name, shape in shapes.items())

    def dtype(self, name: str) -> torch.dtype:
        stored = self._files[name].get_slice(name).get_dtype()
        if stored not in DTYPES:
            raise StartError(f"The tensor {name} is stored as {stored}, which is not supported.")
        return DTYPES[stored]

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise StartError(f"The checkpoint lacks the tensor {name}.")
        self.dtype(name)
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise StartError(f"The tensor {name} has shape {list(tensor.shape)}; config.json implies {list(shape)}.")
        self._unused.discard(name)
        return tensor

    def check_all_used(self) -> None:
        if self._unused:
            names = ", ".join(sorted(self._unused)[:3]) + (", ..." if len(self._unused) > 3 else "")
            raise StartError(f"The checkpoint has tensors that this architecture does not use: {names}")
