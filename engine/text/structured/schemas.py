"""JSON Schemas as clients write them, reduced to what a grammar can hold. `validation` checks the rest at the end."""

import functools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import llguidance

Node = dict[str, Any]

HELD = {
    "type", "enum", "const", "required", "minItems", "maxItems", "minLength", "maxLength",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
}  # fmt: skip
SOMETIMES_HELD = {"pattern", "format", "multipleOf", "minProperties", "maxProperties", "patternProperties"}
NEVER_HELD = {
    "not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedProperties", "unevaluatedItems", "oneOf", "$dynamicRef",
}  # fmt: skip
COMBINERS = ("allOf", "anyOf", "oneOf")
DEEPEST_REFERENCE = 32
MOST_BRANCHES = 1024
MOST_NODES = 100_000  # Combined references are copied, so a small schema could otherwise grow without bound.
TYPE_HINTS = {"properties": "object", "items": "array", "pattern": "string"}


@functools.lru_cache(1024)
def compiles(schema_json: str) -> bool:
    return not llguidance.LLMatcher.validate_grammar(
        json.dumps({"grammars": [{"json_schema": json.loads(schema_json)}]})
    )


def as_node(schema: Any) -> Node:
    """`true` allows anything."""
    return schema if isinstance(schema, dict) else {}


def nodes_in(value: Any) -> Iterator[Node]:
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from nodes_in(each)


class Schema:
    """A whole schema, in which the references of its parts are looked up."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.fully_held = True  # Until `for_grammar` has had to leave something out.
        self._nodes = 0

    def resolve(self, schema: Any) -> Node:
        """With its reference, or its `allOf` of one, replaced by what that stands for."""
        if not isinstance(schema, dict | bool | None):
            raise ValueError(f"{json.dumps(schema)[:60]} is no schema")
        node = as_node(schema)
        for _ in range(DEEPEST_REFERENCE):
            if "$ref" in node:
                keyword, target = "$ref", self.look_up(node["$ref"])
            elif len(node.get("allOf", ())) == 1:
                keyword, target = "allOf", node["allOf"][0]
            else:
                return node
            node = as_node(target) | {name: value for name, value in node.items() if name != keyword}
        raise ValueError("its references go round in a circle")

    @staticmethod
    def properties(node: Node) -> dict[str, tuple[Any, bool]]:
        """Each key of an object, with its schema and whether it is required."""
        required = node.get("required", ())
        listed = dict.fromkeys(required, True) | node["properties"]
        return {key: (schema, key in required) for key, schema in listed.items() if schema is not False}

    def branches(self, schema: Any) -> list[Node]:
        """Its alternatives. Each has an `enum`, or one `type`, or neither if it allows anything."""
        pending = [schema]
        found: list[Node] = []
        for _ in range(MOST_BRANCHES):
            if not pending:
                return found
            node = self.resolve(pending.pop(0))
            rest = {name: value for name, value in node.items() if name not in ("anyOf", "oneOf")}
            if options := node.get("anyOf") or node.get("oneOf"):
                pending += [rest | as_node(option) if rest.keys() & HELD else option for option in options]
            elif "const" in node:
                found.append({"enum": [node["const"]]})
            elif isinstance(node.get("type"), list) and "enum" not in node:
                found += [node | {"type": kind} for kind in node["type"]]
            else:
                implied: Node = {"type": kind for hint, kind in TYPE_HINTS.items() if hint in node}  # noqa: B035
                found.append(implied | node)
        raise ValueError(f"it has more than {MOST_BRANCHES} alternatives")

    def for_grammar(self, schema: Any) -> Node:
        """A schema that stands by itself, and has only keywords that llguidance enforces."""
        references: list[str] = []
        reduced = as_node(self._reduce(schema, references))
        definitions = {}
        for number, reference in enumerate(references):  # The list grows meanwhile.
            definitions[str(number)] = self._reduce(self.look_up(reference), references)
        return reduced | {"$defs": definitions} if definitions else reduced

    def look_up(self, reference: str) -> Any:
        if reference == "#" or reference.startswith("#/"):
            target: Any = self.root
            try:
                for part in unquote(reference).split("/")[1:]:
                    name = part.replace("~1", "/").replace("~0", "~")
                    target = target[int(name) if isinstance(target, list) else name]
            except LookupError:
                raise ValueError(f"it has nothing at {reference[:200]}") from None
            return target
        for node in nodes_in(self.root):
            if reference in (node.get("$id"), f"#{node.get('$anchor')}"):
                return node
        raise ValueError(f"it refers to {reference[:200]}, which is not a part of it")

    def _reduce(self, schema: Any, references: list[str], is_part: bool = False) -> Any:
        """`is_part` says that other schemas describe the same value, so this one does not know all of its keys."""
        if isinstance(schema, bool):
            return schema
        self._nodes += 1
        if self._nodes > MOST_NODES:
            raise ValueError(f"it has more than {MOST_NODES:,} parts")
        self.resolve(schema)  # Refuses what is no schema, and references that lead nowhere.
        if "$ref" in schema and (is_part or "properties" in schema):
            schema = self._inline(schema)
        reduced = {name: value for name, value in schema.items() if name in HELD}
        reduced |= {name: schema[name] for name in SOMETIMES_HELD & schema.keys() if self._is_held(name, schema)}
        if schema.keys() & (NEVER_HELD | SOMETIMES_HELD) - reduced.keys():
            self.fully_held = False
        if "$ref" in schema:
            if schema["$ref"] not in references:
                references.append(schema["$ref"])
            reduced["$ref"] = f"#/$defs/{references.index(schema['$ref'])}"
        for name in schema.keys() & {"properties", *reduced.keys() & {"patternProperties"}}:
            reduced[name] = {key: self._reduce(each, references) for key, each in schema[name].items()}
        for name in schema.keys() & {"items", "prefixItems", "additionalItems", "additionalProperties"}:
            given = schema[name]
            many = isinstance(given, list)
            reduced[name] = (
                [self._reduce(each, references) for each in given] if many else self._reduce(given, references)
            )
        if "patternProperties" in schema and "patternProperties" not in reduced:
            reduced["additionalProperties"] = True
        combined = "properties" in schema or len(schema.get("allOf", ())) > 1
        for name in schema.keys() & set(COMBINERS):
            parts = [self._reduce(each, references, is_part or combined) for each in schema[name]]
            reduced.setdefault("anyOf" if name == "oneOf" else name, parts)
        if not is_part:
            self._close(schema, reduced, combined)
        return reduced

    def _inline(self, schema: Node) -> Node:
        rest = {name: value for name, value in schema.items() if name != "$ref"}
        return rest | {"allOf": [self.look_up(schema["$ref"]), *rest.get("allOf", [True])]}

    @staticmethod
    def _is_held(keyword: str, schema: Node) -> bool:
        value = dict.fromkeys(schema[keyword], True) if keyword == "patternProperties" else schema[keyword]
        if keyword in ("minProperties", "maxProperties") and "properties" in schema:
            return False
        kind = {"pattern": "string", "format": "string", "multipleOf": "number"}.get(keyword, "object")
        return compiles(json.dumps({"type": kind, keyword: value}))

    def _close(self, schema: Node, reduced: Node, combined: bool) -> None:
        """An object that lists its keys gets no others unless it asks for them: a model would invent keys for ever."""
        if names := self.resolve(schema.get("propertyNames")).get("enum"):
            reduced["properties"] = dict.fromkeys(names, reduced.get("additionalProperties", True)) | reduced.get(
                "properties", {}
            )
            reduced["additionalProperties"] = False
            return
        parts = list(parts_of(reduced)) if combined else []
        listed = any("properties" in part for part in parts)
        if listed and not any(part.keys() & {"additionalProperties", "patternProperties"} for part in parts):
            keys = [key for part in parts for key in (*part.get("properties", ()), *part.get("required", ()))]
            reduced["properties"] = {key: reduced.get("properties", {}).get(key, True) for key in keys}
            reduced["additionalProperties"] = False


def parts_of(reduced: Any) -> Iterator[Node]:
    """The schema, and all that it combines."""
    yield (node := as_node(reduced))
    for each in (*node.get("allOf", ()), *node.get("anyOf", ())):
        yield from parts_of(each)
