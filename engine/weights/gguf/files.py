"""Finds the files of a GGUF model by name. A name has a quantization tag, such as Q4_K_M, and maybe a part number."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Literal

from chairlift.engine.errors import StartError
from chairlift.engine.weights.gguf.header import Header, damaged, read_header

SUFFIX = ".gguf"
PART_SUFFIX = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf$")
# A companion is a GGUF file beside a model: an encoder of images or sound, a draft model or calibration data.
# "mtp" matches only in lower case, since a whole model that includes its draft head is often named "...-MTP-...".
COMPANION = re.compile(r"(?i:mmproj)|imatrix|(mtp|dflash|eagle3|dspark)-")
CompanionKind = Literal["mmproj", "mtp"]  # The companions that are used by default: a vision tower and a draft head.
COMPANION_KINDS = {"mmproj": re.compile("mmproj", re.IGNORECASE), "mtp": re.compile("^mtp-")}
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
QUANTIZATION = r"[IT]?Q\d(?:_[A-Z\d]{1,3})+|BF16|FP?16|FP?32|[A-Z]{2}FP4(?:_MOE)?"
TAG = re.compile(rf"(?<![A-Z\d])(?:UD-)?(?:{QUANTIZATION})(?![A-Z\d])", re.IGNORECASE)


def list_models(names: Iterable[str]) -> list[str]:
    """The first file of each model. A model that is offered both whole and split counts once.

    Some publishers put "imatrix" in the name of every model. If all the files look like companions, all are listed.
    """
    first_files: dict[str, str] = {}
    for name in sorted(names):
        part = PART_SUFFIX.search(name)
        if name.endswith(SUFFIX) and (not part or int(part["number"]) == 1):
            first_files.setdefault(PART_SUFFIX.sub(SUFFIX, name), name)
    models = [name for name in first_files.values() if not COMPANION.search(PurePosixPath(name).name)]
    return models or list(first_files.values())


def find_tag(tag: str | None, names: Collection[str]) -> str | None:
    """Pick the first model whose name has the tag as a word, in any case, as llama.cpp does. Returns its first file.

    Unlike llama.cpp, we also accept a whole file name as the tag, and a tag after an underscore. Without a tag,
    `DEFAULT_TAGS` are tried. If none matches and there are several models, the result is None.
    """
    models = list_models(names)
    if not tag:
        defaults = [find_tag(default, names) for default in DEFAULT_TAGS]
        return next(filter(None, defaults), models[0] if len(models) == 1 else None)
    if tag.endswith(SUFFIX) and tag in names:
        return tag
    for word_start in (r"(^|[-./])", "_"):
        for name in models:
            if re.search(rf"{word_start}{re.escape(tag)}[.-]", name, re.IGNORECASE):
                return name
    return None


def list_tags(names: Collection[str]) -> list[str]:
    """For each model, a tag that picks it: its quantization, or else its file's name."""
    tags = []
    for name in list_models(names):
        candidates = TAG.findall(name)
        tags.append(candidates[-1].upper() if candidates and find_tag(candidates[-1], names) == name else name)
    return tags


def find_companion(kind: CompanionKind, model: str, names: Iterable[str]) -> str | None:
    """The name of the model's file of this kind. It lies in the model's folder, or in a folder above.

    The nearest folder wins, then a file that is named after the model, and then the quantization whose bits are
    closest to the model's.
    """
    folders = list(PurePosixPath(model).parents)
    candidates = [
        path
        for path in map(PurePosixPath, sorted(names))
        if path.suffix == SUFFIX and COMPANION_KINDS[kind].search(path.name) and path.parent in folders
    ]

    def distance(path: PurePosixPath) -> tuple[int, bool, int]:
        has_other_name = model_name(path.name) != model_name(model)
        return folders.index(path.parent), has_other_name, abs(bits_in_name(path.name) - bits_in_name(model))

    return str(min(candidates, key=distance)) if candidates else None


def model_name(path: str) -> str:
    """What the names of one model's files have in common: no tag, part number, kind, punctuation or upper case."""
    name = TAG.sub("", PART_SUFFIX.sub("", PurePosixPath(path).name).removesuffix(SUFFIX))
    return re.sub(r"mmproj|^mtp-|[\W_]", "", name.lower())


def bits_in_name(name: str) -> int:
    """The first number in the name's quantization tag, such as 4 for Q4_K_M. A name without a tag counts as 16 bits."""
    tags = TAG.findall(name)
    return int(re.findall(r"\d+", tags[-1])[0]) if tags else 16


def part_names(name: str) -> list[str]:
    """The names of all parts of the model that the named file belongs to."""
    part = PART_SUFFIX.search(name)
    if not part:
        return [name]
    count = int(part["count"])
    return [f"{name[: part.start()]}-{number:05}-of-{count:05}{SUFFIX}" for number in range(1, count + 1)] or [name]


def read_parts(first: Path) -> Header:
    """The first part's metadata, and the tensors of all parts."""
    metadata, tensors = read_header(first)
    paths = [first.with_name(name) for name in part_names(first.name)]
    if metadata.get("split.no"):
        raise StartError(f"{first} is a later part of a split model. Give the first part.")
    count = metadata.get("split.count") or 1
    if count != len(paths) or first != paths[0]:
        raise StartError(f"The name of {first} does not fit its header, which says that it is part 1 of {count}.")
    for index, path in enumerate(paths[1:], start=1):
        if not path.is_file():
            raise StartError(f"{path} is missing. All {count} parts of the model must be in one folder.")
        part = read_header(path)
        if (part.metadata.get("split.no"), part.metadata.get("split.count")) != (index, count):
            raise StartError(f"{path} is not part {index + 1} of {count}, as its name says.")
        tensors |= part.tensors
    expected = metadata.get("split.tensors.count", len(tensors))
    if len(tensors) != expected:
        raise damaged(first, f"its parts have {len(tensors)} tensors, and should have {expected}")
    return Header(metadata, tensors)
