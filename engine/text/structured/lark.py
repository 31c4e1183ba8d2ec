"""Writes grammars in llguidance's Lark syntax. `LarkWriter` returns expressions, and collects the rules they use."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import llguidance

from chairlift.engine.text.limits import MAX_GRAMMAR_BYTES, GrammarTooLarge, TimeLimit
from chairlift.engine.text.structured.formats import format_pattern
from chairlift.engine.text.structured.reduction import SchemaReducer
from chairlift.engine.text.structured.schemas import Node, Schema

# White space is fixed, because a weak model that may add any amount can fill its whole answer with spaces.
JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}
BARE_SEPARATORS = {"item_separator": ",", "key_separator": ":"}
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # Text that may be an added token, such as <think> or [ARGS].
ANCHORED_PATTERN = re.compile(r"\^((?:[^^$]|(?<=\[)\^)*)\$")  # `^...$`, with no other anchor inside.
ANY_TEXT = "/(?s:.*)/"
MAX_ENFORCED_LENGTH = 4096  # A grammar does not enforce a larger `maxLength`. The finished output is validated.
MAX_TRACKED_KEYS = 64  # The grammar has 64 bits to track an object's keys. Further keys may be missing or repeated.


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(alternatives))})"


def regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/"


class Member(NamedTuple):
    """The expressions for one key of an object."""

    key: str
    value_then_more: str  # The value, and the separator before the next key.
    value_then_end: str  # The value, and the end of the object.
    required: bool


def object_member(key: str, value: str, separator: str, required: bool) -> Member:
    """A member of an object that ends with a closing brace. `key` and `separator` are plain text."""
    return Member(literal(key), f"{value} {literal(separator)}", f'{value} "}}"', required)


class LarkWriter:
    """Raises GrammarTooLarge as soon as what it has written exceeds `MAX_GRAMMAR_BYTES`."""

    def __init__(self, added_tokens: dict[str, int], time_limit: TimeLimit) -> None:
        self._added_tokens = added_tokens
        self._time_limit = time_limit
        self._reducer = SchemaReducer(time_limit)
        self._rules: list[str] = []
        self._rule_count = 0
        self._terminals: dict[str, str] = {}  # Each terminal's name, by its body.
        self._size = 0

    @property
    def is_exact(self) -> bool:
        """Whether every schema given to `json` so far is enforced in full."""
        return self._reducer.is_exact

    def is_token(self, text: str) -> bool:
        return text in self._added_tokens

    def text(self, text: str) -> str:
        """An expression for exactly this text. Any added token in the text must be generated as that one token."""
        self._time_limit.check()
        pieces = []
        written_length = 0
        for marker in MARKER.finditer(text):
            if self.is_token(marker[0]):
                if marker.start() > written_length:
                    pieces.append(literal(text[written_length : marker.start()]))
                pieces.append(f"<[{self._added_tokens[marker[0]]}]>")
                written_length = marker.end()
        if written_length < len(text) or not pieces:
            pieces.append(literal(text[written_length:]))
        return " ".join(pieces)

    def json(self, schema: Schema, node: Any, whitespace: str | None = None) -> str:
        """JSON that fits this part of the schema, as far as llguidance can enforce it.

        `whitespace` is a regex for the white space that is allowed between JSON elements.
        """
        style = JSON_STYLE if whitespace is None else JSON_STYLE | BARE_SEPARATORS | {"whitespace_pattern": whitespace}
        reduced = self._reducer.reduce(schema, node)
        return self.rule(f"%json {json.dumps(reduced | {'x-guidance': style})}")

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the marker's first occurrence, whether that is spelled out or one token."""
        spelled = self.rule(f"{ANY_TEXT} {literal(marker)}", attributes="[lazy]")
        return f"({spelled} | {ANY_TEXT} {self.text(marker)})" if self.is_token(marker) else spelled

    def bare_string(self, node: Node, forbidden: Iterable[str]) -> str:
        """A terminal for a string that fits the schema `node`, has no quotes or escapes, and avoids `forbidden`."""
        shortest = min(int(node.get("minLength", 0)), MAX_ENFORCED_LENGTH)
        longest = int(node.get("maxLength", MAX_ENFORCED_LENGTH + 1))
        upper_bound = longest if longest <= MAX_ENFORCED_LENGTH else ""
        conditions = [
            f"~({ANY_TEXT} {either(map(literal, forbidden))} {ANY_TEXT})",
            f"/(?s:.{{{shortest},{upper_bound}}})/",
        ]
        anchored = ANCHORED_PATTERN.fullmatch(node.get("pattern", ""))
        if anchored and self._reducer.can_enforce("pattern", node):
            conditions.append(regex(anchored[1]))
        elif pattern := format_pattern(node):
            conditions.append(regex(pattern))
        return self.terminal(" & ".join(conditions))

    def members(self, members: list[Member]) -> str:
        """An object's keys, each once. Any order is allowed, so that a model can go back to a key that it skipped.

        This uses llguidance's parametric rules. Their parameter, `_`, has a bit for each key generated so far.
        """
        required = [member for member in members if member.required]
        optional = [member for member in members if not member.required]
        if_keys_remain = f" %if not(is_ones([0:{len(members)}]))" if len(members) <= MAX_TRACKED_KEYS else ""
        if_complete = f" %if is_ones([0:{min(len(required), MAX_TRACKED_KEYS)}])" if required else ""
        name = self.reserve()
        alternatives = []
        for bit, member in enumerate([*required, *optional]):
            then_more = f"{member.value_then_more} {name}::_{if_keys_remain}"
            then_end = f"{member.value_then_end}{if_complete}"
            after_key = self.rule(f"{then_more} | {then_end}", attributes="::_")
            parameter = f"set_bit({bit}) %if bit_clear({bit})" if bit < MAX_TRACKED_KEYS else "_"
            alternatives.append(f"{member.key} {after_key}::{parameter}")
        self.define(name, " | ".join(alternatives), attributes="::_")
        return f"{name}::0x0"

    def terminal(self, body: str) -> str:
        """Define a terminal, which is one regex. In a rule, a greedy part would swallow the text of the next part."""
        self._time_limit.check()
        if body not in self._terminals:
            self._count_size(body)
            self._terminals[body] = f"TERMINAL_{len(self._terminals)}"
        return self._terminals[body]

    def rule(self, body: str, attributes: str = "") -> str:
        name = self.reserve()
        self.define(name, body, attributes)
        return name

    def reserve(self) -> str:
        """Reserve a rule's name before `define` gives its body, so that the rule can refer to itself."""
        self._rule_count += 1
        return f"rule_{self._rule_count}"

    def define(self, name: str, body: str, attributes: str = "") -> None:
        self._time_limit.check()
        self._count_size(body)
        self._rules.append(f"{name}{attributes}: {body}")

    def grammar(self, start: str) -> str:
        terminals = [f"{name}: {body}" for body, name in self._terminals.items()]
        grammar = "\n".join([f"start: {start}", *self._rules, *terminals, ""])
        if len(grammar) > MAX_GRAMMAR_BYTES:
            raise GrammarTooLarge
        return grammar

    def _count_size(self, body: str) -> None:
        self._size += len(body)
        if self._size > MAX_GRAMMAR_BYTES:
            raise GrammarTooLarge
