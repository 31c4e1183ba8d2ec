"""Writes grammars in llguidance's Lark syntax. Each method returns an expression, and keeps the rules that it needs."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

import llguidance

from chairlift.engine.text.structured.schemas import Node, compiles

# With free white space, a weak model can fill its whole answer with it.
JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}
MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")  # The shapes of the added tokens that are part of a syntax.
ANCHORED = re.compile(r"\^((?:[^^$]|(?<=\[)\^)*)\$")  # A pattern for the whole string, with no other anchor in it.
ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{1,2}/?"
DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
LONGEST_COUNTED = 4096  # A larger `maxLength` is only checked at the end.
COUNTED_KEYS = 64  # The bits of a rule's parameter. Later keys are neither required nor kept from repeating.


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/"


class Member(NamedTuple):
    """The expressions for one key of an object."""

    key: str
    value_then_more: str  # The value, and all up to the next key.
    value_then_end: str
    required: bool


class LarkWriter:
    def __init__(self, added_tokens: dict[str, int]) -> None:
        self._added = added_tokens
        self._rules: dict[str, str] = {}
        self._terminals: dict[str, str] = {}  # Their names, by their bodies.

    def is_token(self, text: str) -> bool:
        return text in self._added

    def text(self, text: str) -> str:
        """A marker that the model has as one token must be written as that token."""
        pieces, plain = [], ""
        for index, part in enumerate(MARKER.split(text)):
            if index % 2 and part in self._added:
                pieces += [literal(plain)] if plain else []
                pieces.append(f"<[{self._added[part]}]>")
                plain = ""
            else:
                plain += part
        return " ".join([*pieces, literal(plain)] if plain or not pieces else pieces)

    def json(self, schema: Node) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE})}")

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the marker's first occurrence, whether that is spelled out or one token."""
        spelled = self.rule(f"{ANY_TEXT} {literal(marker)}", attributes="[lazy]")
        return f"({spelled} | {ANY_TEXT} {self.text(marker)})" if self.is_token(marker) else spelled

    def bare_string(self, node: Node, forbidden: Iterable[str]) -> str:
        """A terminal for a string's own characters, without quotes or escapes."""
        conditions = [f"~({ANY_TEXT} {either(map(literal, forbidden))} {ANY_TEXT})"]
        least, most = int(node.get("minLength", 0)), int(node.get("maxLength", LONGEST_COUNTED + 1))
        conditions.append(f"/(?s:.{{{min(least, LONGEST_COUNTED)},{most if most <= LONGEST_COUNTED else ''}}})/")
        if node.get("format") in FORMATS:
            conditions.append(regex(FORMATS[node["format"]]))
        anchored = ANCHORED.fullmatch(node.get("pattern", ""))
        if anchored and compiles(json.dumps({"type": "string", "pattern": node["pattern"]})):
            conditions.append(regex(anchored[1]))
        return self.terminal(" & ".join(conditions))

    def members(self, members: list[Member]) -> str:
        """One key or more, in any order and each once. With a fixed order a model would lose those that it put late.

        The rules' parameter has a bit for each key that has come.
        """
        members = sorted(members, key=lambda member: not member.required)
        required = min(sum(member.required for member in members), COUNTED_KEYS)
        has_more = f" %if not(is_ones([0:{len(members)}]))" if len(members) <= COUNTED_KEYS else ""
        may_end = f" %if is_ones([0:{required}])" if required else ""
        name, options = self.reserve(), []
        for bit, member in enumerate(members):
            value = f"{member.value_then_more} {name}::_{has_more} | {member.value_then_end}{may_end}"
            state = f"set_bit({bit}) %if bit_clear({bit})" if bit < COUNTED_KEYS else "_"
            options.append(f"{member.key} {self.rule(value, attributes='::_')}::{state}")
        self.define(name, " | ".join(options), attributes="::_")
        return f"{name}::0x0"

    def terminal(self, body: str) -> str:
        """Unlike a rule's parts, a terminal's are matched as one, so each may end where the next could begin."""
        return self._terminals.setdefault(body, f"TERMINAL_{len(self._terminals)}")

    def rule(self, body: str, attributes: str = "") -> str:
        name = self.reserve()
        self.define(name, body, attributes)
        return name

    def reserve(self) -> str:
        """A name for a rule that refers to itself."""
        name = f"rule_{len(self._rules)}"
        self._rules[name] = ""
        return name

    def define(self, name: str, body: str, attributes: str = "") -> None:
        self._rules[name] = f"{name}{attributes}: {body}"

    def grammar(self, start: str) -> str:
        terminals = [f"{name}: {body}" for body, name in self._terminals.items()]
        return "\n".join([f"start: {start}", *filter(None, self._rules.values()), *terminals, ""])
