"""Checks a checkpoint's safetensors files by their headers alone, without torch.

The check finds a file that is cut short, and weights that do not belong to the config. The loader checks the rest,
such as each quantized matrix's scales.
"""

import re
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from chairlift.engine.errors import StartError
from chairlift.engine.model.families import FAMILIES
from chairlift.engine.model.families.family import NESTING, NOT_TEXT_MODEL
from chairlift.engine.model.towers import TOWERS
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.tower_check import check_tower_tensors

UNNEEDED_TENSOR = re.compile(
    # We compute RoPE's tables and an encoder's position and token type ids from the config.
    r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)|.*embeddings\.(position|token_type)_ids"
    # Other engines need calibrated scales to quantize activations and the KV cache. We do not.
    r"|.*[._](input|output|activation|q|k|v|kv)_(scale|global_scale|zero_point)|.*_proj\.[kv]_bias"
)
# The dtypes that we read, by their names in a file's header.
TORCH_DTYPE_NAMES = {
    "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": "float8_e4m3fn",
    "I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64",
}  # fmt: skip
LENGTH_BYTES = 8  # A file begins with the length of its header.
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class TensorEntry(Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]  # The tensor's start and end, counted from the end of the header.


def needs_more_bytes(start: bytes) -> bool:
    """Whether the header is longer than `start`, which holds the first bytes of a file."""
    header_bytes = int.from_bytes(start[:LENGTH_BYTES], "little")
    return len(start) < LENGTH_BYTES + header_bytes and header_bytes <= MAX_HEADER_BYTES


def text_model_name(key: str) -> str | None:
    """A tensor's name without the prefix that a multimodal model adds. None if serving text does not need it."""
    name = NESTING.sub("model.", key).replace("model.lm_head.", "lm_head.")
    return None if NOT_TEXT_MODEL.match(name) or UNNEEDED_TENSOR.fullmatch(name) else name


def check_safetensors(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    family = FAMILIES[config.family]
    shapes: dict[str, list[int]] = {}
    for file in checkpoint.weight_files:
        shapes |= read_shapes(Path(checkpoint.folder, file))
    # A model that was saved without a head, as embedders are, lacks a prefix such as "model.", so we strip that prefix.
    shapes = {name.removeprefix(family.prefix): shape for name, shape in shapes.items()}

    # Norms are never quantized, so their names and shapes are the same in every format.
    norm = "attention_norm" if config.encoder else "mixer_norm"  # A mixer is attention, or a recurrent layer.
    for index in range(len(config.layers)):
        name = family.stored_name(f"layers.{index}.{norm}.weight")
        shape = shapes.get(name.removeprefix(family.prefix))
        if shape is None:
            raise StartError(f"The checkpoint lacks the tensor {name}.")
        if shape != [config.hidden_size]:
            raise StartError(f"The tensor {name} has shape {shape}; the config implies {[config.hidden_size]}.")

    # A quantized matrix is stored as several tensors, whose names add a suffix to the module's name.
    module_patterns = [
        re.escape(name.removeprefix(family.prefix)).replace(r"\*", r"\d+") for name in family.tensor_names.values()
    ]
    known_name = re.compile(rf"({'|'.join(module_patterns)}|score)([._]|$)")
    if unused := next((name for name in shapes if not known_name.match(name)), None):
        raise StartError(f"The checkpoint has tensors that this architecture does not use, such as {unused}.")


def without_absent_tower(checkpoint: Checkpoint) -> Checkpoint:
    """Drops a vision tower that config.json names but whose tensors are missing or wrong. Text can still be served."""
    if checkpoint.tower is None:
        return checkpoint
    family = TOWERS[checkpoint.tower.family]
    shapes = {
        name: entry.shape
        for file in checkpoint.weight_files
        for key, entry in read_entries(Path(checkpoint.folder, file)).items()
        if not UNNEEDED_TENSOR.fullmatch(key) and (name := family.own_name(key))
    }
    try:
        check_tower_tensors(checkpoint.tower, family, shapes, checkpoint.config.hidden_size)
    except StartError as error:
        return checkpoint.without_tower(str(error))
    return checkpoint


def read_shapes(path: Path) -> dict[str, list[int]]:
    """The shapes of the text model's tensors in one file."""
    try:
        entries = read_entries(path)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise StartError(f"Cannot read {path}: {error}") from None
    shapes = {}
    for key, entry in entries.items():
        if name := text_model_name(key):
            if entry.dtype not in TORCH_DTYPE_NAMES:
                raise StartError(f"The tensor {name} is stored as {entry.dtype}, which is not supported.")
            shapes[name] = entry.shape
    return shapes


def read_entries(path: Path) -> dict[str, TensorEntry]:
    """Avoids `safe_open`, which maps the file: if a mapped file is truncated meanwhile, the process is killed."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if header_bytes > MAX_HEADER_BYTES:
            raise ValueError("it is not a safetensors file.")
        header = msgspec.json.decode(file.read(header_bytes), type=dict[str, Raw])
    header.pop("__metadata__", None)
    entries = {key: msgspec.json.decode(raw, type=TensorEntry) for key, raw in header.items()}
    expected = LENGTH_BYTES + header_bytes + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if (size := path.stat().st_size) != expected:
        raise ValueError(f"it has {size:,} bytes, and its header implies {expected:,}.")
    return entries
