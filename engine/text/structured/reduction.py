"""Reduces a JSON Schema to what llguidance can enforce. `validation.py` checks the rest when the output has ended."""

import contextlib
import graphlib
import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import llguidance

from chairlift.engine.text.limits import MAX_GRAMMAR_BYTES, MAX_PATTERN_CHARACTERS, GrammarTooLarge, TimeLimit
from chairlift.engine.text.structured.formats import format_pattern
from chairlift.engine.text.structured.schemas import (
    COMBINERS,
    SIMPLE_KEYWORDS,
    Node,
    Schema,
    as_node,
    objects_in,
    without,
)

SOMETIMES_ENFORCED = {  # llguidance enforces these keywords for some values. Each maps to the type it constrains.
    "pattern": "string",
    "format": "string",
    "multipleOf": "number",
    "minProperties": "object",
    "maxProperties": "object",
    "patternProperties": "object",
}
NEVER_ENFORCED = {
    "not",
    "if",
    "contains",
    "uniqueItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedProperties",
    "unevaluatedItems",
    "oneOf",
    "$dynamicRef",
}
KEYWORDS_WITH_SCHEMA_MAPS = ("properties", "patternProperties")
KEYWORDS_WITH_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")

# A `$ref` that is combined with other schemas is inlined, so without these limits a small schema could become huge.
MAX_PARTS = 100_000  # A part is a subschema, counted each time that it is inlined.
MAX_COPIED_CHARACTERS = 16 * MAX_GRAMMAR_BYTES
MAX_PROPERTIES = 5000  # As in OpenAI's API. llguidance's time grows faster than the square of an object's keys.
MAX_DEPTH = 1000  # The deepest nesting, counted through references. llguidance's stack overflows at about 1,500.
MAX_REMAINDERS = 100_000  # llguidance needs a state, of about a kilobyte, for each remainder of a `multipleOf`.


class SchemaReducer:
    """Reduces all the schemas of one grammar. The `_charge` methods count their total against the limits above."""

    def __init__(self, time_limit: TimeLimit) -> None:
        self.is_exact = True  # False once any keyword has been left out.
        self._time_limit = time_limit
        self._part_count = 0
        self._copied_characters = 0
        self._property_count = 0
        self._pattern_characters = 0
        self._remainder_count = 1  # The least common multiple of every `multipleOf` so far.
        self._does_compile: dict[str, bool] = {}  # For each one-keyword grammar that `can_enforce` has tried.

    def reduce(self, schema: Schema, node: Any) -> Node:
        """Turn a part of the schema into a self-contained schema, with only the keywords that llguidance enforces."""
        references = References(schema)
        reduced = as_node(self._reduce(node, references))
        definitions = {}
        for number, target in enumerate(references.targets):  # Reducing a target may append more targets.
            definitions[str(number)] = self._reduce(target, references)
        if depth_through_references(definitions) > MAX_DEPTH:
            raise ValueError(f"through its references, it is nested more than {MAX_DEPTH:,} deep")
        return reduced | {"$defs": definitions} if definitions else reduced

    def can_enforce(self, keyword: str, node: Node) -> bool:
        """Whether llguidance can enforce this keyword of `SOMETIMES_ENFORCED`, with the value that it has here."""
        value = node[keyword]
        if keyword == "patternProperties":
            value = dict.fromkeys(value, True)
        if keyword in ("minProperties", "maxProperties") and "properties" in node:
            return False
        if keyword == "multipleOf" and not self._try_charge_multiple_of(value):
            return False
        grammar = json.dumps({"grammars": [{"json_schema": {"type": SOMETIMES_ENFORCED[keyword], keyword: value}}]})
        if grammar not in self._does_compile:
            if keyword in ("pattern", "patternProperties") and not self._try_charge_pattern(str(value)):
                return False
            self._does_compile[grammar] = not llguidance.LLMatcher.validate_grammar(grammar)
        return self._does_compile[grammar]

    def _try_charge_pattern(self, pattern: str) -> bool:
        """Charge the pattern to the `MAX_PATTERN_CHARACTERS` budget. Returns False if it does not fit."""
        if self._pattern_characters + len(pattern) > MAX_PATTERN_CHARACTERS:
            return False
        self._pattern_characters += len(pattern)
        return True

    def _try_charge_multiple_of(self, value: Any) -> bool:
        """Charge a `multipleOf` to `MAX_REMAINDERS`, if it fits. The total cost is the least common multiple."""
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            return False
        digits = Decimal(str(float(value))).normalize().as_tuple().digits
        divisor = int(value) if value == int(value) else int("".join(map(str, digits)))
        remainders = math.lcm(self._remainder_count, divisor)
        if remainders > MAX_REMAINDERS:
            return False
        self._remainder_count = remainders
        return True

    def _reduce(self, node: Any, references: "References", is_combined: bool = False) -> Any:
        """`is_combined` means that sibling schemas describe the same value, and may list keys that `node` lacks."""
        self._charge_part()
        if isinstance(node, bool):
            return node
        schema = references.schema
        schema.resolve(node)  # Raises ValueError if the node is not a schema, or has a broken reference.
        if "$ref" in node and (is_combined or "properties" in node):
            node = without(node, "$ref") | {"allOf": [schema.look_up(node["$ref"]), *node.get("allOf", [True])]}
        reduced = self._enforced_keywords(node)
        self._charge_keys([key for key in node.get("required", ()) if key not in node.get("properties", ())])
        if "$ref" in node:
            reduced["$ref"] = references.renumber(node["$ref"])
        self._reduce_children(node, reduced, references)
        has_combined_parts = "properties" in node or len(node.get("allOf", ())) > 1
        for keyword in COMBINERS:
            if keyword in node:
                parts = [self._reduce(each, references, is_combined or has_combined_parts) for each in node[keyword]]
                reduced.setdefault("anyOf" if keyword == "oneOf" else keyword, parts)
        if is_combined:
            return reduced
        if keys := schema.resolve(node.get("propertyNames")).get("enum"):
            self._allow_only_keys(keys, reduced)
        elif has_combined_parts:
            forbid_unlisted_keys(reduced)
        return reduced

    def _enforced_keywords(self, node: Node) -> Node:
        reduced = {}
        for keyword, value in node.items():
            if keyword in SIMPLE_KEYWORDS or (keyword in SOMETIMES_ENFORCED and self.can_enforce(keyword, node)):
                self._charge_copy(value)
                reduced[keyword] = value
            elif keyword in SOMETIMES_ENFORCED or keyword in NEVER_ENFORCED:
                self.is_exact = False
        if "format" in node:  # A pattern cannot fully enforce some formats, such as a network or a URI.
            self.is_exact = False
        if "pattern" not in reduced and (pattern := format_pattern(node)):
            self._charge_copy(pattern)
            reduced = without(reduced, "format") | {"pattern": f"^({pattern})$"}
        return reduced

    def _reduce_children(self, node: Node, reduced: Node, references: "References") -> None:
        drops_patterns = "patternProperties" in node and "patternProperties" not in reduced
        if drops_patterns:
            node = without(node, "patternProperties")
        for keyword in KEYWORDS_WITH_SCHEMA_MAPS:
            if keyword in node:
                self._charge_keys(list(node[keyword]))
                reduced[keyword] = {key: self._reduce(each, references) for key, each in node[keyword].items()}
        for keyword in KEYWORDS_WITH_SUBSCHEMAS:
            if isinstance(node.get(keyword), list):
                reduced[keyword] = [self._reduce(each, references) for each in node[keyword]]
            elif keyword in node:
                reduced[keyword] = self._reduce(node[keyword], references)
        if drops_patterns:
            reduced["additionalProperties"] = True

    def _allow_only_keys(self, keys: list[str], reduced: Node) -> None:
        value = reduced.get("additionalProperties", True)
        self._charge_keys(keys)
        self._charge_copy(value, times=len(keys))
        reduced["properties"] = dict.fromkeys(keys, value) | reduced.get("properties", {})
        reduced["additionalProperties"] = False

    def _charge_part(self) -> None:
        self._time_limit.check()
        self._part_count += 1
        if self._part_count > MAX_PARTS:
            raise ValueError(f"it has more than {MAX_PARTS:,} parts")

    def _charge_keys(self, keys: list[str]) -> None:
        self._charge_copy(keys)
        self._property_count += len(keys)
        if self._property_count > MAX_PROPERTIES:
            raise ValueError(f"it has more than {MAX_PROPERTIES:,} properties")

    def _charge_copy(self, value: Any, times: int = 1) -> None:
        self._copied_characters += times * len(json.dumps(value))
        if self._copied_characters > MAX_COPIED_CHARACTERS:
            raise GrammarTooLarge


class References:
    """The parts that a reduced schema refers to, which become its `$defs`."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.targets: list[Any] = []
        self._numbers: dict[str, int] = {}

    def renumber(self, reference: str) -> str:
        if reference not in self._numbers:
            self._numbers[reference] = len(self.targets)
            self.targets.append(self.schema.look_up(reference))
        return f"#/$defs/{self._numbers[reference]}"


def depth_through_references(definitions: Node) -> int:
    """An upper bound on the nesting. Definitions that lead to a cycle count as if each were inside the next."""
    nodes = {f"#/$defs/{name}": node for name, node in definitions.items()}
    depths = {reference: nesting_depth(node) for reference, node in nodes.items()}
    targets = {
        reference: {str(part.get("$ref")) for part in objects_in(node)} & nodes.keys()
        for reference, node in nodes.items()
    }
    sorter = graphlib.TopologicalSorter(targets)
    with contextlib.suppress(graphlib.CycleError):
        sorter.prepare()
    acyclic: dict[str, int] = {}  # The whole depth of each definition that leads to no cycle.
    while ready := sorter.get_ready():
        for reference in ready:
            acyclic[reference] = depths.pop(reference) + max(map(acyclic.__getitem__, targets[reference]), default=0)
        sorter.done(*ready)
    return sum(depths.values()) + max(acyclic.values(), default=0)


def nesting_depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(nesting_depth, value.values() if isinstance(value, dict) else value), default=0)


def forbid_unlisted_keys(reduced: Node) -> None:
    """Forbid keys outside `properties` unless the schema asks for them, or a model could invent keys for ever."""
    parts = list(combined_parts(reduced))
    lists_keys = any("properties" in part for part in parts)
    asks_for_others = any("additionalProperties" in part or "patternProperties" in part for part in parts)
    if not lists_keys or asks_for_others:
        return
    own = reduced.get("properties", {})
    keys = [key for part in parts for key in (*part.get("properties", ()), *part.get("required", ()))]
    reduced["properties"] = {key: own.get(key, True) for key in keys}
    reduced["additionalProperties"] = False


def combined_parts(reduced: Any) -> Iterator[Node]:
    """The schema, and every schema nested in its `allOf` and `anyOf`."""
    node = as_node(reduced)
    yield node
    for each in (*node.get("allOf", ()), *node.get("anyOf", ())):
        yield from combined_parts(each)
