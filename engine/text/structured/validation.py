"""Checks a finished answer or call against its whole schema, for what the grammar could not enforce."""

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
MAX_PLACES = 200  # To say where an output is invalid, we search at most this many keys or items of each value.
# Each level of that search can compile the schema again, so its depth is this budget over the schema's cost.
SEARCH_BUDGET = 50_000  # The cost is the number of objects in the schema, plus its patterns' `unrolled_cost`.
MIN_LEVELS = 2
MAX_LEVELS = 64


class Place(NamedTuple):
    """A part of an output, and the part of the schema that describes it."""

    path: tuple[str, ...]
    value: Any
    pointer: str


class Validator:
    """Building a validator raises ValueError if the schema is not valid. References are never fetched."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        objects = list(objects_in(schema.root))
        patterns = patterns_in(objects)
        pattern_options = limited_pattern_options(patterns)
        self._options: dict[str, Any] = {
            "validate_formats": True,
            "pattern_options": pattern_options,
            "formats": CHECKS,
            "offline": True,
        }
        cost = len(objects) + sum(map(unrolled_cost, patterns))
        self._levels = max(MIN_LEVELS, min(MAX_LEVELS, SEARCH_BUDGET // cost))
        self._whole = jsonschema_rs.validator_for(schema.root, **self._options)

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
        """Descend to the first invalid part of the value. The library's own error report can take exponential time."""
        misfit = Place(path=(), value=value, pointer="#")
        for _ in range(self._levels):
            deeper = self._first_misfit(self._places_inside(misfit))
            if deeper is None:
                break
            misfit = deeper
        return misfit

    def _places_inside(self, place: Place) -> list[Place]:
        path, value, pointer = place
        node = as_node(self._schema.look_up(pointer))
        for _ in range(MAX_REFERENCE_CHAIN):
            if not str(node.get("$ref")).startswith("#"):
                break
            pointer = node["$ref"]
            node = as_node(self._schema.look_up(pointer))
        if isinstance(value, dict):
            keys = [key for key in value if key and key in node.get("properties", ())]
            return [Place((*path, key), value[key], f"{pointer}/properties/{escape(key)}") for key in keys[:MAX_PLACES]]
        if isinstance(value, list) and isinstance(node.get("items"), dict):
            items = enumerate(value[:MAX_PLACES])
            return [Place((*path, str(index)), item, f"{pointer}/items") for index, item in items]
        return []

    def _first_misfit(self, places: list[Place]) -> Place | None:
        """One validator checks all the places, so that what their schemas share is compiled once."""
        by_pointer = {"properties": {place.pointer: {"$ref": ROOT_URI + place.pointer} for place in places}}
        validator = jsonschema_rs.validator_for(by_pointer, registry=self._registry, **self._options)
        return next((place for place in places if not validator.is_valid({place.pointer: place.value})), None)

    @functools.cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        return jsonschema_rs.Registry([(ROOT_URI, self._schema.root)])


def escape(key: str) -> str:
    """Escape a key for a JSON pointer in a URI."""
    return quote(key.replace("~", "~0").replace("/", "~1"), safe="")
