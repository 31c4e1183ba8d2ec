"""Reads a checkpoint's small files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from chairlift.engine.errors import StartError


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
