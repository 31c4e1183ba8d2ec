"""Reads a checkpoint's small files, with errors that name the file."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from chairlift.engine.errors import StartError


@contextlib.contextmanager
def explain_invalid(subject: object) -> Iterator[None]:
    """Turns an error from msgspec into a StartError that names the file or flag at fault."""
    try:
        yield
    except msgspec.MsgspecError as error:
        raise StartError(f"{subject} is not valid: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """An absent file counts as an empty object."""
    if not path.exists():
        return {}
    try:
        fields = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise StartError(f"{path} does not hold a JSON object.")
    return fields


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartError(f"Cannot read {path}: it is not UTF-8 text.") from None
