"""Checks a finished answer or call against its whole schema, for what the grammar could not enforce."""

import functools
import json
from collections import deque
from typing import Any, NamedTuple
from urllib.parse import quote

import jsonschema_rs

from chairlift.engine.errors import RequestError
from chairlift.engine.text.structured.schemas import Schema, as_node, objects_in

ROOT_URI = "urn:chairlift:schema"
# These limits keep a check from holding up other streams.
MAX_BACKTRACKING = 100_000
MAX_PATTERN_BYTES = 10 << 20  # When compiled. A schema's patterns have equal shares of it.
MAX_TRIES = 200  # Parts of a schema that are tried in the search for a misfit.
MAX_TRIED_OBJECTS = 20_000  # A try can compile all of a schema's objects again, so a large one gets fewer tries.


class Place(NamedTuple):
    """A part of an output, and the part of the schema that describes it."""

    path: tuple[str, ...]
    value: Any
    pointer: str


class Validator:
    """Building one raises ValueError if the schema is not valid. References are never fetched."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        objects = list(objects_in(schema.root))
        patterns = {node["pattern"] for node in objects if isinstance(node.get("pattern"), str)}
        patterns.update(pattern for node in objects for pattern in as_node(node.get("patternProperties")))
        pattern_options = jsonschema_rs.FancyRegexOptions(
            backtrack_limit=MAX_BACKTRACKING, size_limit=MAX_PATTERN_BYTES // max(1, len(patterns))
        )
        self._options: dict[str, Any] = {"validate_formats": True, "pattern_options": pattern_options, "offline": True}
        self._tries = min(MAX_TRIES, MAX_TRIED_OBJECTS // len(objects))
        self._whole = jsonschema_rs.validator_for(schema.root, **self._options)
        self._parts: dict[str, jsonschema_rs.Validator] = {}  # By pointer.

    def check(self, text: str, subject: str, field: str) -> None:
        """Raises RequestError, which blames this field, unless the text is JSON that fits."""
        try:
            value = json.loads(text)
            if self._whole.is_valid(value):
                return
            misfit = self._find_misfit(value)
        except (ValueError, RecursionError) as error:
            raise RequestError.invalid(field, f"{subject} could not be checked against its schema: {error}") from None
        where = ".".join(misfit.path) or "the top level"
        shown = json.dumps(misfit.value)[:200]
        raise RequestError.invalid(field, f"{subject} does not fit its schema at {where}: {shown}")

    def _find_misfit(self, value: Any) -> Place:
        """Go down into the first part that does not fit. The library's own report can take exponential time."""
        misfit = Place(path=(), value=value, pointer="#")
        pending = deque(self._inside(misfit))
        for _ in range(self._tries):
            if not pending:
                break
            place = pending.popleft()
            is_same_value = place.path == misfit.path
            if is_same_value or not self._validator_at(place.pointer).is_valid(place.value):
                misfit = place
                pending = deque(self._inside(misfit))
        return misfit

    def _inside(self, place: Place) -> list[Place]:
        """The target of its reference, or else its first properties or items."""
        path, value, pointer = place
        node = as_node(self._schema.look_up(pointer))
        if str(node.get("$ref")).startswith("#"):
            return [Place(path, value, node["$ref"])]
        if isinstance(value, dict):
            keys = [key for key in value if key and key in node.get("properties", ())]
            return [Place((*path, key), value[key], f"{pointer}/properties/{escape(key)}") for key in keys[:MAX_TRIES]]
        if isinstance(value, list) and isinstance(node.get("items"), dict):
            items = enumerate(value[:MAX_TRIES])
            return [Place((*path, str(index)), item, f"{pointer}/items") for index, item in items]
        return []

    def _validator_at(self, pointer: str) -> jsonschema_rs.Validator:
        if pointer not in self._parts:
            reference = {"$ref": ROOT_URI + pointer}
            self._parts[pointer] = jsonschema_rs.validator_for(reference, registry=self._registry, **self._options)
        return self._parts[pointer]

    @functools.cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        return jsonschema_rs.Registry([(ROOT_URI, self._schema.root)])


def escape(key: str) -> str:
    """For a JSON pointer in a URI."""
    return quote(key.replace("~", "~0").replace("/", "~1"), safe="")
