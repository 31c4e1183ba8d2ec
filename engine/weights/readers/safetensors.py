"""Hands out a checkpoint's tensors one at a time, and accounts for every one of them."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.kernels.formats import LONGEST_GROUP, SHORTEST_GROUP, Weight, WeightFormat

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}
SKIPPED = re.compile(
    # Draft heads, images and sound.
    r"(model\.)?(mtp|visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector)\..*"
    r"|.*rotary_emb\.(inv_freq|cos_cached|sin_cached)"  # Derived from the config.
    r"|.*\.(input|activation|k|v|kv)_scale"  # For rounding what stays wide here.
)
# Multimodal checkpoints nest the text model, and some exports nest it more than once.
NESTING = re.compile(r"^(model\.)?(language_model\.)+(model\.)?")
MAPPED_BYTES = 32 << 20
Stored = TypeVar("Stored", bound=Tensor | Weight)


def without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def open_file(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartError(f"Cannot read {path}: {error}") from None


class Weights:
    """The files are mapped, and mapped afresh every so often, so there is never a second whole copy of the model."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._block = checkpoint.config.float8_block
        self._places: dict[str, tuple[Path, str]] = {}
        self._open, self._bytes_read = functools.cache(open_file), 0
        for path in (Path(checkpoint.folder, file) for file in checkpoint.weight_files):
            for key in self._open(path).keys():  # noqa: SIM118
                name = NESTING.sub("model.", key).replace("model.lm_head.", "lm_head.")
                if name in self._places:
                    raise StartError(f"The checkpoint has the tensor {name} twice.")
                if not SKIPPED.fullmatch(name):
                    self._places[name] = path, key
        self._unused = set(self._places)
        self.on_read: Callable[[float], None] = lambda share: None  # Told the share of tensors that have been read.

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def size(self, most_bytes: int) -> int:
        """The bytes that all tensors take, if each number takes at most this many."""
        slices = {name: self._open(path).get_slice(key) for name, (path, key) in self._places.items()}
        return sum(
            math.prod(each.get_shape()) * min(most_bytes, self._dtype(name).itemsize) for name, each in slices.items()
        )

    def vector(self, name: str, *shape: int, parts: Sequence[int] = ()) -> Tensor:
        """`parts` are the lengths of different things that lie end to end in its first dimension."""
        return self._checked(name, self._read(name), shape)

    def matrix(self, name: str, rows: int, inputs: int, parts: Sequence[int] = ()) -> Weight:
        """Leading dimensions, such as that of experts, count as rows."""
        return self._checked(name, self._read_matrix(name), (rows, inputs))

    def skip(self, prefix: str) -> None:
        self._unused -= {name for name in self._unused if name.startswith(prefix)}

    def check_all_used(self) -> None:
        if self._unused:
            names = ", ".join(sorted(self._unused)[:3]) + (", ..." if len(self._unused) > 3 else "")
            raise StartError(f"The checkpoint has tensors that this architecture does not use: {names}")

    def _read_matrix(self, name: str) -> Weight:
        values = self._read(name)
        if values.dim() < 2 or values.dtype != torch.float8_e4m3fn:
            return Weight.dense(values.flatten(0, max(0, values.dim() - 2)))
        *stack, rows, inputs = values.shape
        scales = self._read(f"{name}_scale_inv" if f"{name}_scale_inv" in self else f"{name}_scale").float()
        tall, wide = self._block or (
            rows if scales.numel() == math.prod(stack) else 1,
            inputs + -inputs % LONGEST_GROUP,
        )
        shape, group = (*stack, -(-rows // tall), -(-inputs // wide)), math.gcd(wide, LONGEST_GROUP)
        if without_ones(scales.shape) != without_ones(shape) or group % SHORTEST_GROUP:
            raise StartError(f"The scales of {name} have shape {list(scales.shape)}, which is not supported.")
        scales = scales.view(shape).repeat_interleave(tall, -2).repeat_interleave(wide // group, -1)
        scales = scales[..., :rows, : -(-inputs // group)].flatten(0, -2)
        return Weight(WeightFormat.of(values.dtype, group), values.flatten(0, -2), scales)

    def _read(self, name: str) -> Tensor:
        if name not in self._places:
            raise StartError(f"The checkpoint lacks the tensor {name}.")
        self._dtype(name)
        self._unused.discard(name)
        self.on_read(1 - len(self._unused) / len(self._places))
        path, key = self._places[name]
        tensor: Tensor = self._open(path).get_tensor(key)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > MAPPED_BYTES or not self._unused:
            self._open.cache_clear()
            self._bytes_read = 0
        return tensor

    def _dtype(self, name: str) -> torch.dtype:
        path, key = self._places[name]
        if (stored := self._open(path).get_slice(key).get_dtype()) not in DTYPES:
            raise StartError(f"The tensor {name} is stored as {stored}, which is not supported.")
        return DTYPES[stored]

    @staticmethod
    def _checked(name: str, tensor: Stored, shape: tuple[int, ...]) -> Stored:
        if tensor.shape != shape:
            raise StartError(f"The tensor {name} has shape {list(tensor.shape)}; config.json implies {list(shape)}.")
        return tensor
