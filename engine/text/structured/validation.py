"""Checks a finished answer or tool call against its JSON schema, as constrained decoding enforces only part of it."""

import functools
import json
from typing import Any, NamedTuple
from urllib.parse import quote

import jsonschema_rs

from chairlift.engine.errors import RequestError
from chairlift.engine.text.structured.formats import CHECKS
from chairlift.engine.text.structured.patterns import limited_pattern_options, patterns_in, unrolled_cost
from chairlift.engine.text.structured.schemas import MAX_REFERENCE_CHAIN, Schema, as_node, objects_in

ROOT_URI = "urn:chairlift:schema"
MAX_SEARCHED_PARTS = 200  # To say where an output is invalid, we search this many keys or items of each value.
# Each level of that search can recompile the schema, so the search's depth is this budget over the schema's cost.
SEARCH_BUDGET = 50_000  # The cost is the number of objects in the schema, plus its patterns' `unrolled_cost`.
MIN_SEARCH_DEPTH = 2
MAX_SEARCH_DEPTH = 64


class OutputPart(NamedTuple):
    """A part of an output, and the part of the schema that describes it."""

    path: tuple[str, ...]
    value: Any
    pointer: str  # A JSON pointer into the schema.


class Validator:
    """Building a validator raises ValueError if the schema is not valid. References are never fetched."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        objects = list(objects_in(schema.root))
        patterns = patterns_in(objects)
        self._options: dict[str, Any] = {
            "validate_formats": True,
            "pattern_options": limited_pattern_options(patterns),
            "formats": CHECKS,
            "offline": True,
        }
        cost = len(objects) + sum(map(unrolled_cost, patterns))
        self._search_depth = max(MIN_SEARCH_DEPTH, min(MAX_SEARCH_DEPTH, SEARCH_BUDGET // cost))
        self._root_validator = jsonschema_rs.validator_for(schema.root, **self._options)

    def check(self, text: str, text_name: str, field: str) -> None:
        """Raises RequestError for the request's `field` unless the text is JSON that fits the schema."""
        try:
            value = json.loads(text)
            if self._root_validator.is_valid(value):
                return
            invalid_part = self._find_invalid_part(value)
        except (ValueError, RecursionError) as error:
            raise RequestError.invalid(field, f"{text_name} could not be checked against its schema: {error}") from None
        where = ".".join(invalid_part.path) or "the top level"
        shown = json.dumps(invalid_part.value)[:200]
        raise RequestError.invalid(field, f"{text_name} does not fit its schema at {where}: {shown}")

    def _find_invalid_part(self, value: Any) -> OutputPart:
        """Descend to the first invalid part. We do not ask jsonschema_rs, as its report can take exponential time."""
        invalid_part = OutputPart(path=(), value=value, pointer="#")
        for _ in range(self._search_depth):
            deeper = self._first_invalid(self._parts_inside(invalid_part))
            if deeper is None:
                break
            invalid_part = deeper
        return invalid_part

    def _parts_inside(self, part: OutputPart) -> list[OutputPart]:
        path, value, pointer = part
        node = as_node(self._schema.look_up(pointer))
        for _ in range(MAX_REFERENCE_CHAIN):
            if not str(node.get("$ref")).startswith("#"):
                break
            pointer = node["$ref"]
            node = as_node(self._schema.look_up(pointer))
        if isinstance(value, dict):
            keys = [key for key in value if key and key in node.get("properties", ())][:MAX_SEARCHED_PARTS]
            return [OutputPart((*path, key), value[key], f"{pointer}/properties/{escape_key(key)}") for key in keys]
        if isinstance(value, list) and isinstance(node.get("items"), dict):
            items = enumerate(value[:MAX_SEARCHED_PARTS])
            return [OutputPart((*path, str(index)), item, f"{pointer}/items") for index, item in items]
        return []

    def _first_invalid(self, parts: list[OutputPart]) -> OutputPart | None:
        """One validator checks all the parts, so that what their schemas share is compiled once."""
        by_pointer = {"properties": {part.pointer: {"$ref": ROOT_URI + part.pointer} for part in parts}}
        validator = jsonschema_rs.validator_for(by_pointer, registry=self._registry, **self._options)
        return next((part for part in parts if not validator.is_valid({part.pointer: part.value})), None)

    @functools.cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        return jsonschema_rs.Registry([(ROOT_URI, self._schema.root)])


def escape_key(key: str) -> str:
    """Escape a key for a JSON pointer in a URI."""
    return quote(key.replace("~", "~0").replace("/", "~1"), safe="")
