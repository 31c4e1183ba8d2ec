"""Reads and checks the header of a GGUF file: its metadata, and its list of tensors.

The `gguf` package's reader makes NumPy arrays of every string, which for a vocabulary of 150,000 tokens takes 8 s and
500 MB. It also trusts any count that a damaged file gives it.
"""

import io
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from msgspec.structs import replace

from chairlift.engine.errors import StartError
from chairlift.engine.weights.gguf.tensors import TYPES, UNSUPPORTED_TYPES, StoredTensor

Metadata = dict[str, Any]

MAGIC = b"GGUF"
LFS_POINTER = b"version https://git-lfs"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
# Each metadata value has a type id. These are the ids of numbers, with their `struct` formats, and of the other types.
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING = 8
ARRAY = 9
# These limits bound the time and memory that a damaged file can take. Gemma 4 needs 16 MB and 1.3 million values.
MAX_HEADER_BYTES = 64 << 20
MAX_VALUES = 3_000_000
MAX_ENTRIES = 1 << 14  # The most metadata keys, and also the most tensors.
MAX_NAME_LENGTH = 256
MAX_DIMENSIONS = 4


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            check_magic(path, file.read(len(LFS_POINTER)))
            header = HeaderParser(path, file).parse()
        check_layout(header.tensors, path.stat().st_size)
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except struct.error:
        raise damaged(path, "its header does not end") from None
    except UnicodeDecodeError:
        raise damaged(path, "its header has text that is not UTF-8") from None
    except ValueError as error:
        raise damaged(path, error) from None
    return header


def needs_more_bytes(start: bytes) -> bool:
    """Whether the header is longer than `start`, a file's first bytes. `read_header` reports any other fault."""
    try:
        HeaderParser(Path(), io.BytesIO(start)).parse()
    except (struct.error, ValueError, StartError) as error:
        return isinstance(error, struct.error) and len(start) < MAX_HEADER_BYTES
    return False


def damaged(path: Path, problem: object) -> StartError:
    return StartError(f"{path} is cut short or damaged: {problem}.")


def check_magic(path: Path, start: bytes) -> None:
    if start == LFS_POINTER:
        raise StartError(f"{path} is only a Git LFS pointer. Fetch the model with `git lfs pull`.")
    if not start.startswith(MAGIC):
        raise StartError(f"{path} is not a GGUF file. For safetensors weights, give the folder that holds config.json.")


def check_layout(tensors: dict[str, StoredTensor], file_size: int) -> None:
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset < end:
            raise ValueError(f"the tensor {name} overlaps the one before it")
        end = tensor.offset + tensor.bytes
    if end > file_size:
        raise ValueError(f"it has {file_size:,} bytes, and its tensors need {end:,}")


class HeaderParser:
    """A damaged header raises `ValueError`. A header that is cut short or too long raises `struct.error`.

    The file is read and not mapped, because the process is killed if a mapped file is truncated while in use.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._position = file.seek(len(MAGIC))
        self._value_count = 0

    def parse(self) -> Header:
        version = self._number("I")
        if version not in VERSIONS:
            raise StartError(f"{self._path} has GGUF version {version}. Only 2 and 3, little-endian, are supported.")
        tensor_count = self._entry_count("tensors")
        key_count = self._entry_count("keys")
        metadata: Metadata = {}
        for _ in range(key_count):
            key = self._unique_name(metadata)
            metadata[key] = self._value()
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 8 or alignment.bit_count() != 1:
            raise ValueError("its alignment is not a power of two, from 8 up")
        tensors: dict[str, StoredTensor] = {}
        for _ in range(tensor_count):
            name = self._unique_name(tensors)
            tensors[name] = self._tensor(name, alignment)
        data_start = self._position + -self._position % alignment
        tensors = {name: replace(tensor, offset=data_start + tensor.offset) for name, tensor in tensors.items()}
        return Header(metadata, tensors)

    def _tensor(self, name: str, alignment: int) -> StoredTensor:
        """The returned offset counts from the end of the header. `parse` adds the header's size."""
        dimensions = self._number("I")
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise ValueError(f"the tensor {name} has {dimensions:,} dimensions")
        shape = self._numbers("Q", dimensions)[::-1]
        type_number = self._number("I")
        offset = self._number("Q")
        if type_number not in TYPES:
            type_name = UNSUPPORTED_TYPES.get(type_number, f"type {type_number}")
            supported = ", ".join(each.name for each in TYPES.values())
            raise StartError(f"{self._path} stores {name} as {type_name}. The supported types are {supported}.")
        tensor_type = TYPES[type_number]
        if 0 in shape or shape[-1] % tensor_type.block_inputs:
            raise ValueError(f"the tensor {name} has shape {list(shape)}, which {tensor_type.name} cannot have")
        if offset % alignment:
            raise ValueError(f"the tensor {name} is not aligned")
        return StoredTensor(str(self._path), offset, tensor_type, shape)

    def _value(self) -> Any:
        type_id = self._number("I")
        if type_id != ARRAY:
            return self._list(type_id, 1)[0]
        type_id = self._number("I")
        return self._list(type_id, self._number("Q"))

    def _list(self, type_id: int, count: int) -> list[Any]:
        self._value_count += count
        if self._value_count > MAX_VALUES:
            raise ValueError(f"its metadata claims to have {self._value_count:,} values")
        if type_id == STRING:
            return self._strings(count)
        if type_id not in NUMBER_FORMATS:
            raise ValueError(f"its metadata has a value of the unknown type {type_id}")
        return list(self._numbers(NUMBER_FORMATS[type_id], count))

    def _unique_name(self, names_so_far: dict[str, Any]) -> str:
        (name,) = self._strings(1)
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise ValueError(f"its header has a name of {len(name):,} characters")
        if name in names_so_far:
            raise ValueError(f"it has {name} twice")
        return name

    def _entry_count(self, entries_name: str) -> int:
        count = self._number("Q")
        if count > MAX_ENTRIES:
            raise ValueError(f"it claims to have {count:,} {entries_name}")
        return count

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has up to a million strings, so for speed the loop calls none of this class's methods."""
        read = self._file.read
        end = self._position
        length_field = struct.Struct("<Q")
        strings = []
        for _ in range(count):
            (length,) = length_field.unpack(read(length_field.size))
            end += length_field.size + length
            if end > MAX_HEADER_BYTES or len(text := read(length)) < length:
                raise struct.error
            strings.append(text.decode())
        self._position = end
        return strings

    def _number(self, code: str) -> int:
        number: int = self._numbers(code, 1)[0]
        return number

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        numbers = layout.unpack(self._file.read(layout.size))
        self._position += layout.size
        return numbers
