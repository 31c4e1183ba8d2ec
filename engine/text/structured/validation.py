"""Checks a finished answer or call against its whole schema, for what the grammar could not hold."""

import json
from typing import Any
from urllib.parse import quote

import jsonschema_rs

from chairlift.engine.errors import RequestError
from chairlift.engine.text.structured.schemas import Node, Schema

PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)  # No pattern may hold up other streams.
ROOT = "urn:chairlift:schema"
MOST_LOOKS = 200  # For the place of a misfit.


def make_validator(schema: Node, pointer: str = "") -> jsonschema_rs.Validator:
    """For the schema or a part of it. Raises ValueError if it is not valid. References are never fetched."""
    options: dict[str, Any] = {"validate_formats": True, "pattern_options": PATTERNS, "offline": True}
    if not pointer:
        return jsonschema_rs.validator_for(schema, **options)
    registry = jsonschema_rs.Registry([(ROOT, schema)])
    return jsonschema_rs.validator_for({"$ref": ROOT + pointer}, registry=registry, **options)


def check_output(text: str, schema: Node, subject: str, field: str) -> None:
    try:
        value = json.loads(text)
        if make_validator(schema).is_valid(value):
            return
        path, value = find_misfit(schema, value)
    except (ValueError, RecursionError) as error:
        raise RequestError.invalid(field, f"{subject} could not be checked against its schema: {error}") from None
    place = ".".join(path) or "the top level"
    raise RequestError.invalid(field, f"{subject} does not fit its schema at {place}: {json.dumps(value)[:200]}")


def find_misfit(root: Node, value: Any) -> tuple[list[str], Any]:
    """The path of a value that does not fit, and that value. The library's own report can take exponential time."""
    schema, path = Schema(root), []
    pending = [("", "#", value)]
    for _ in range(MOST_LOOKS):
        if not pending:
            break
        name, pointer, part = pending.pop(0)
        if name and make_validator(root, pointer).is_valid(part):
            continue
        path += [name] if name else []
        value, node = part, schema.look_up(pointer)
        if isinstance(node, dict) and str(node.get("$ref")).startswith("#"):
            pending = [("", node["$ref"], value)]
        elif isinstance(node, dict) and isinstance(value, dict):
            keys = [key for key in value if key and key in node.get("properties", ())]
            pending = [(key, f"{pointer}/properties/{escape(key)}", value[key]) for key in keys]
        elif isinstance(node, dict) and isinstance(value, list) and isinstance(node.get("items"), dict):
            pending = [(str(index), f"{pointer}/items", item) for index, item in enumerate(value)]
        else:
            break
    return path, value


def escape(key: str) -> str:
    return quote(key.replace("~", "~0").replace("/", "~1"), safe="")
