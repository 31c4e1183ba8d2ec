"""Templates look for an earlier message's thinking in different places. Each function here fills one such place."""

from collections.abc import Callable
from typing import Any

PlaceThinking = Callable[[dict[str, Any], str], dict[str, Any]]


def as_reasoning_content(message: dict[str, Any], thinking: str) -> dict[str, Any]:
    return message | {"reasoning_content": thinking}


def as_thinking_field(message: dict[str, Any], thinking: str) -> dict[str, Any]:
    return message | {"thinking": thinking}  # For gpt-oss's template.


def as_content_part(message: dict[str, Any], thinking: str) -> dict[str, Any]:
    """Mistral's template reads thinking as the first part of the content."""
    parts = message["content"] or []
    if isinstance(parts, str):
        parts = [{"type": "text", "text": parts}]
    return message | {"content": [{"type": "thinking", "thinking": thinking}, *parts]}


PLACES = (as_reasoning_content, as_thinking_field, as_content_part)
