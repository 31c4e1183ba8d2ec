"""Arguments as a JSON object."""

from typing import Any

from chairlift.engine.text.scanner import Emit, Scan, Scanner
from chairlift.engine.text.structured.lark import LarkWriter, Member, literal
from chairlift.engine.text.structured.schemas import COMBINERS, Schema, properties_of
from chairlift.engine.text.tool_calls.interface import to_json

OTHER_KEYS = {*COMBINERS, "patternProperties"}  # With these, an object can have keys beside its `properties`.


class JsonArguments:
    markers = ()

    def write(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)

    def parse(self, scanner: Scanner, schema: Schema, emit: Emit) -> Scan[None]:
        if (yield from scanner.sees("{")):
            yield from scanner.skip_space()
            yield from scanner.json_object(emit)

    def grammar(self, schema: Schema, lark: LarkWriter) -> str:
        root = schema.resolved_root
        may_have_other_keys = root.get("additionalProperties") or root.keys() & OTHER_KEYS
        if may_have_other_keys or not root.get("properties"):
            return lark.json(schema, schema.root)
        members = []
        for key, node, required in properties_of(root):
            value = lark.json(schema, node)
            member = Member(
                key=literal(f"{to_json(key)}: "),
                value_then_more=f'{value} ", "',
                value_then_end=f'{value} "}}"',
                required=required,
            )
            members.append(member)
        if root.get("required"):
            return f'"{{" {lark.members(members)}'
        return f'"{{" ({lark.members(members)} | "}}")'
