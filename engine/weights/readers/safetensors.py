"""Reads a Hugging Face checkpoint of safetensors files, with matrices of 32 or 16 bits, or of FP8 with scales."""

import functools
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.model.families import FAMILIES
from chairlift.engine.model.families.family import PartNaming
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.checkpoint_formats import Quantization
from chairlift.engine.weights.readers.quantized import Tiling, find_order, words_for
from chairlift.engine.weights.safetensors_check import TORCH_DTYPE_NAMES, UNNEEDED_TENSOR, text_model_name
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import WeightFormat

REMAP_AFTER_BYTES = 32 << 20
FLOAT8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
DTYPES: dict[str, torch.dtype] = {stored: getattr(torch, name) for stored, name in TORCH_DTYPE_NAMES.items()}


class SafetensorsReader:
    """A `CheckpointReader`, and the base class of the readers for other quantizations.

    A format that stores a matrix under another name, such as `qweight`, overrides `packed_name` and `read_packed`. A
    format that keeps the matrix's usual name overrides `read_unpacked`.

    The files are memory-mapped. Pages that have been read stay resident while their mapping lives, so the mappings are
    dropped every so often, and there is never a second whole copy of the model in memory.
    """

    def __init__(self, checkpoint: Checkpoint, part: PartNaming | None = None) -> None:
        """The reader sees only the text model's tensors, or with `part` only a vision tower's or a draft head's."""
        self._family = part or FAMILIES[checkpoint.config.family]
        self._own_name = part.own_name if part else text_model_name
        self.options = msgspec.convert(checkpoint.reader.options, Quantization)
        self._open_cached = functools.cache(open_file)
        self._mapped_bytes = 0
        self._locations: dict[str, tuple[Path, str]] = {}  # Maps a stored name to its file and its full key.
        for file in checkpoint.weight_files:
            self._index_file(Path(checkpoint.folder, file))
        self.tensor_count = len(self._locations)
        self.unread = set(self._locations)
        # A model that was saved without a head, as embedders are, has no prefix before its names.
        has_prefix = any(name.startswith(self._family.prefix) for name in self._locations)
        self._prefix_to_remove = "" if has_prefix else self._family.prefix
        self._has_transposed_experts = self._find_transposed_experts(checkpoint.config.hidden_size)

    def __contains__(self, name: str) -> bool:
        stored_name = self.stored_name(name)
        return self.has(stored_name) or self.has(self.packed_name(stored_name))

    def stored_name(self, name: str) -> str:
        return self._family.stored_name(name).removeprefix(self._prefix_to_remove)

    def loaded_bytes(self, max_bytes_per_float: float) -> int:
        total = 0.0
        for stored_name in self._locations:
            dtype = self.dtype_of(stored_name)
            is_converted = dtype in FLOATS and "scale" not in stored_name
            element_bytes = min(max_bytes_per_float, dtype.itemsize) if is_converted else dtype.itemsize
            total += math.prod(self._header(stored_name).get_shape()) * element_bytes
        return math.ceil(total)

    def has_act_order(self) -> bool:
        """With GPTQ's static_groups, the config says act-order but the inputs are in order. So check one matrix."""
        name = next((name for name in self._locations if name.endswith("g_idx")), None)
        if not self.options.act_order or not name:
            return False
        groups = self.read_stored(name, [torch.int32, torch.int64], dimensions=1)
        return bool((groups.diff() < 0).any())

    def tensor(self, name: str) -> Tensor:
        tensor = self.read_stored(self.stored_name(name), FLOATS)
        return tensor.flatten() if name.endswith("_bias") else tensor  # Experts' biases are concatenated.

    def matrix(self, name: str) -> Weight:
        """A quantized checkpoint may leave any matrix unquantized."""
        stored_name = self.stored_name(name)
        return self.read_unpacked(stored_name) if self.has(stored_name) else self.read_packed(stored_name)

    def packed_name(self, stored_name: str) -> str:
        """The name under which the matrix is stored if it is packed."""
        return stored_name

    def read_packed(self, stored_name: str) -> Weight:
        raise missing_tensor_error(stored_name)

    def read_unpacked(self, stored_name: str) -> Weight:
        values = self.read_output_major(stored_name, [*FLOATS, FLOAT8])
        if values.dim() < 2:  # The caller's shape check will refuse a tensor that is not a matrix.
            return Weight.dense(values)
        if values.dtype != FLOAT8:
            return Weight.dense(values.flatten(0, -2))
        scales = self.read_output_major(self.scales_name(stored_name), FLOATS).float()
        if scales.numel() == 1:  # All experts may share a single scale.
            scales = scales.reshape(()).expand(values.shape[:-2])
        tiling = Tiling.find(stored_name, values.shape, scales, self.options.tiles)
        return Weight(WeightFormat.of(FLOAT8, tiling.group), values.flatten(0, -2), tiling.by_group(scales))

    def scales_name(self, stored_name: str) -> str:
        """The name of the matrix's scales. The weights are multiplied by them, even if they are called `scale_inv`."""
        rarer_names = [f"{stored_name}_scale_inv", f"{stored_name}_weight_scale"]
        return next(filter(self.has, rarer_names), f"{stored_name}_scale")

    def read_output_major(self, stored_name: str, dtypes: Collection[torch.dtype]) -> Tensor:
        """The tensor as [..., outputs, inputs]."""
        tensor = self.read_stored(stored_name, dtypes)
        return tensor.mT if tensor.dim() == 3 and self._has_transposed_experts else tensor

    def read_order(self, stored_name: str, tiling: Tiling) -> Tensor | None:
        """Reads act-order's `g_idx` tensor, which gives each input's group, as an order of the inputs."""
        if not self.has(stored_name) and not self.options.act_order:
            return None
        return find_order(stored_name, self.read_stored(stored_name, [torch.int32, torch.int64], dimensions=1), tiling)

    def find_bits(self, stored_name: str, words: int, count: int) -> int:
        """The bits of each number, given that a row holds `count` numbers in `words` words."""
        for bits in self.options.bits:
            if words_for(count, bits) == words:
                return bits
        raise StartError(f"The shape of {stored_name} does not match any bit width in the quantization config.")

    def has(self, stored_name: str) -> bool:
        return stored_name in self._locations

    def dtype_of(self, stored_name: str, allowed: Collection[torch.dtype] = DTYPES.values()) -> torch.dtype:
        dtype = self._header(stored_name).get_dtype()
        if DTYPES.get(dtype) not in allowed:
            raise StartError(f"The tensor {stored_name} is stored as {dtype}, which is not supported.")
        return DTYPES[dtype]

    def read_stored(self, stored_name: str, dtypes: Collection[torch.dtype], dimensions: int | None = None) -> Tensor:
        if not self.has(stored_name):
            raise missing_tensor_error(stored_name)
        self.dtype_of(stored_name, allowed=dtypes)  # Refuses any other dtype.
        shape = self._header(stored_name).get_shape()
        if 0 in shape or dimensions not in (None, len(shape)):
            raise StartError(f"The tensor {stored_name} has shape {shape}, which does not fit its format.")
        path, key = self._locations[stored_name]
        tensor: Tensor = self._open_cached(path).get_tensor(key)
        self.unread.discard(stored_name)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > REMAP_AFTER_BYTES or not self.unread:
            self._open_cached.cache_clear()
            self._mapped_bytes = 0
        return tensor

    def _index_file(self, path: Path) -> None:
        for key in self._open_cached(path).keys():  # noqa: SIM118
            stored_name = None if UNNEEDED_TENSOR.fullmatch(key) else self._own_name(key)
            if stored_name in self._locations:
                raise StartError(f"The checkpoint has the tensor {stored_name} twice.")
            if stored_name:
                self._locations[stored_name] = (path, key)

    def _find_transposed_experts(self, hidden_size: int) -> bool:
        """Qwen3-VL is published with transposed experts, but may be saved again without. The shapes tell which."""
        shapes = (self._header(name).get_shape() for name in self._locations if name.endswith("experts.down_proj"))
        return self._family.transposed_experts and all(shape[-1:] == [hidden_size] for shape in shapes)

    def _header(self, stored_name: str) -> Any:
        """An object that gives the tensor's shape and dtype without reading its values."""
        path, key = self._locations[stored_name]
        return self._open_cached(path).get_slice(key)


def missing_tensor_error(stored_name: str) -> StartError:
    return StartError(f"The checkpoint lacks the tensor {stored_name}.")


def open_file(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartError(f"Cannot read {path}: {error}") from None
