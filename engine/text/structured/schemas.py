"""Reads a JSON Schema leniently: its references, its properties, and the alternatives (branches) for a value.

Callers put a lead-in such as "its schema is not valid: " before each error, so the messages call the schema "it".
"""

import functools
import json
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

Node = dict[str, Any]  # A schema, or a part of a schema that is a schema itself.

# What reading a faulty schema can raise.
SCHEMA_FAULTS = (TypeError, AttributeError, ValueError, LookupError, OverflowError, RecursionError)
SIMPLE_KEYWORDS = {  # These keywords hold no other schema, and constrained decoding always enforces them.
    "type",
    "enum",
    "const",
    "required",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
}
COMBINERS = ("allOf", "anyOf", "oneOf")  # The keywords that combine several schemas for one value.
IMPLIED_TYPES = {"properties": "object", "items": "array", "pattern": "string"}
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
MAX_REFERENCE_CHAIN = 32
MAX_BRANCHES = 1024  # A branch is one alternative for a value, from `anyOf`, `oneOf` or a list of types.
MAX_KEYWORDS = 256  # In one part of a schema. Each alternative of the part gets a copy of its keywords.


class Property(NamedTuple):
    key: str
    node: Any
    required: bool


def as_node(schema: Any) -> Node:
    """The schema as a dict. The schema `true` allows anything, as an empty dict does."""
    return schema if isinstance(schema, dict) else {}


def without(node: Node, *keywords: str) -> Node:
    rest = dict(node)
    for keyword in keywords:
        rest.pop(keyword, None)
    return rest


def objects_in(value: Any) -> Iterator[Node]:
    """Every JSON object in the value, at any depth, in the order in which they are written."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += reversed(value.values())
        elif isinstance(value, list):
            pending += reversed(value)


def properties_of(node: Node) -> list[Property]:
    """The keys that an object may have. A required key that is not described may have any value."""
    required = dict.fromkeys(node.get("required", ()), True)
    described = required | node["properties"]
    return [Property(key, schema, key in required) for key, schema in described.items() if schema is not False]


class ValueTypes:
    """The types and `enum` values that a value's schema allows, indexed for quick look-ups."""

    def __init__(self, branches: list[Node]) -> None:
        self._types = {branch.get("type") for branch in branches if "enum" not in branch}  # None means any type.
        self._enum_scalars: set[Any] = set()
        self._enum_containers: list[Any] = []
        is_string_by_branch = [type_name == "string" for type_name in self._types]
        enums = {id(branch["enum"]): branch["enum"] for branch in branches if "enum" in branch}  # Each list once.
        for values in enums.values():
            is_string_by_branch.append(all(isinstance(value, str) for value in values))
            self._enum_scalars.update(value for value in values if not isinstance(value, list | dict))
            self._enum_containers += [value for value in values if isinstance(value, list | dict)]
        self.has_string_branch = any(is_string_by_branch)
        self.has_only_strings = all(is_string_by_branch)

    def is_in_enum(self, value: Any) -> bool:
        if isinstance(value, list | dict):
            return value in self._enum_containers
        return value in self._enum_scalars

    def allows(self, value: Any) -> bool:
        """Whether a value that is not a string has an allowed type, or is in an `enum`."""
        type_names = {None, JSON_TYPES[type(value)]}
        if "integer" in type_names:
            type_names.add("number")
        return not self._types.isdisjoint(type_names) or self.is_in_enum(value)


class Schema:
    """A whole schema, which resolves its parts' references. An invalid schema raises one of `SCHEMA_FAULTS`."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self._targets: dict[str, Any] = {}  # The subschema that each `$ref` value points to.
        self._value_types: dict[int, ValueTypes] = {}  # By the Python `id` of a property's schema.

    @functools.cached_property
    def resolved_root(self) -> Node:
        return self.resolve(self.root)

    def resolve(self, schema: Any) -> Node:
        """The schema with its `$ref`, or an `allOf` that has a single entry, replaced by the target's keywords."""
        if not isinstance(schema, dict | bool | None):
            raise ValueError(f"{json.dumps(schema)[:60]} is not a schema")
        node = as_node(schema)
        for _ in range(MAX_REFERENCE_CHAIN):
            if len(node) > MAX_KEYWORDS:
                raise ValueError(f"a part of it has more than {MAX_KEYWORDS} keywords")
            if "$ref" in node:
                node = as_node(self.look_up(node["$ref"])) | without(node, "$ref")
            elif len(node.get("allOf", ())) == 1:
                node = as_node(node["allOf"][0]) | without(node, "allOf")
            else:
                return node
        raise ValueError("its references go round in a circle")

    def branches(self, schema: Any) -> list[Node]:
        """The schema's alternatives. Each has an `enum`, or one `type`, or neither if it allows anything."""
        pending = deque([schema])
        found: list[Node] = []
        branch_count = 1
        while pending:
            node = self.resolve(pending.popleft())
            alternatives = node.get("anyOf") or node.get("oneOf") or ()
            type_names = node["type"] if isinstance(node.get("type"), list) else ()
            branch_count += len(alternatives) + len(type_names)
            if branch_count > MAX_BRANCHES:
                raise ValueError(f"it has more than {MAX_BRANCHES} alternatives")
            if alternatives:
                common = without(node, "anyOf", "oneOf")
                if SIMPLE_KEYWORDS.isdisjoint(common):
                    pending += alternatives
                else:  # Keywords beside `anyOf` restrict every alternative.
                    pending += [common | as_node(alternative) for alternative in alternatives]
            elif "const" in node:
                found.append({"enum": [node["const"]]})
            elif type_names and "enum" not in node:
                found += [node | {"type": type_name} for type_name in type_names]
            else:
                found.append(with_implied_type(node))
        return found

    def types_of_property(self, key: str) -> ValueTypes:
        """The types that a key of the root object may have. If its schema is faulty, any type is allowed."""
        root = self.resolved_root
        node = root.get("properties", {}).get(key, root.get("additionalProperties"))
        if id(node) not in self._value_types:
            try:
                self._value_types[id(node)] = ValueTypes(self.branches(node))
            except SCHEMA_FAULTS:
                self._value_types[id(node)] = ValueTypes([{}])
        return self._value_types[id(node)]

    def look_up(self, reference: str) -> Any:
        if reference not in self._targets:
            if reference == "#" or reference.startswith("#/"):
                self._targets[reference] = self._follow_pointer(reference)
            elif reference in self._named_parts:
                self._targets[reference] = self._named_parts[reference]
            else:
                raise ValueError(f"it refers to {reference[:200]}, which is not a part of it")
        return self._targets[reference]

    def _follow_pointer(self, reference: str) -> Any:
        target: Any = self.root
        try:
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except LookupError:
            raise ValueError(f"it has nothing at {reference[:200]}") from None
        return target

    @functools.cached_property
    def _named_parts(self) -> dict[str, Node]:
        """The parts with an `$id` or an `$anchor`, keyed by the `$ref` value that points to each."""
        named: dict[str, Node] = {}
        for node in objects_in(self.root):
            if isinstance(node.get("$id"), str):
                named.setdefault(node["$id"], node)
            if isinstance(node.get("$anchor"), str):
                named.setdefault(f"#{node['$anchor']}", node)
        return named


def with_implied_type(node: Node) -> Node:
    """Add a missing `type` from `IMPLIED_TYPES`. For example, a schema with `properties` describes an object."""
    implied: Node = {}
    for keyword, type_name in IMPLIED_TYPES.items():
        if keyword in node:
            implied["type"] = type_name
    return implied | node
