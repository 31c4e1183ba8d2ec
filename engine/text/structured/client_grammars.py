"""Translates a grammar that a client has written, in GBNF or in Lark, into llguidance's Lark syntax.

llguidance's own converter for GBNF is not used. It garbles `\\u` escapes, and it turns some rules into terminals,
which match greedily. So in `root ::= word "s"`, `word` would swallow the final "s", and the grammar could never end.
"""

import graphlib
import re
from collections.abc import Iterator

import llguidance

from chairlift.engine.errors import first_line
from chairlift.engine.text.structured.lark import literal

GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
LARK_RULE = re.compile(r"^[ \t]*[?!]?([a-z_][a-z0-9_-]*)\s*:", re.MULTILINE)
GBNF_TOKEN = re.compile(
    r"""(?P<space>\s+|\#.*)
    |(?P<head>[\w-]+)\s*::=
    |(?P<name>[\w-]+)
    |"(?P<literal>(?:[^"\\]|\\.)*)"
    |\[(?P<characters>(?:[^\]\\]|\\.)*)\]
    |(?P<operator>[()|*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
    |(?P<any>\.)
    |(?P<unknown>.+)""",
    re.VERBOSE,
)
CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}
SAME_IN_LARK_CLASSES = {"-", *(f"\\{letter}" for letter in "dDsSwW")}  # Parts of a [...] that stay as is.

# llguidance follows rules and groups by recursion, and a few thousand nested levels overflow its stack.
MAX_RULES_AND_GROUPS = 1000

Rule = list[re.Match[str]]  # A GBNF rule is held as the tokens of its body.


def as_lark(grammar: str) -> str:
    """Raises ValueError if the grammar has a fault."""
    is_gbnf = GBNF_RULE.search(grammar)
    rule_and_group_signs = ("::=", "(") if is_gbnf else (":", "(", "[")
    if sum(map(grammar.count, rule_and_group_signs)) > MAX_RULES_AND_GROUPS:
        raise ValueError(f"it has more than {MAX_RULES_AND_GROUPS:,} rules and groups")
    lark = gbnf_as_lark(grammar) if is_gbnf else prepare_lark(grammar)
    if fault := llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_lark(lark)):
        raise ValueError(first_line(fault))
    return lark


def prepare_lark(grammar: str) -> str:
    """Refuse `%json`, and add a `start` rule if there is none. As in vLLM, `start` is then the first rule."""
    if "%json" in grammar:  # `%json` embeds a JSON schema, which would bypass our limits on a schema's cost.
        raise ValueError("%json is not supported; give the schema as structured_outputs.json")
    names = LARK_RULE.findall(grammar)
    return grammar if "start" in names or not names else f"{grammar}\nstart: {names[0]}"


def gbnf_as_lark(grammar: str) -> str:
    """llguidance takes the longest match of each terminal, and never backtracks, unlike GBNF.

    So a grammar without recursion becomes a single terminal, and in a recursive grammar each terminal is one character.
    """
    rules = read_rules(grammar)
    prefix = "rule" if is_recursive(rules) else "RULE"  # In Lark, a name in capitals is a terminal's.
    names = {name: f"{prefix}_{index}" for index, name in enumerate(rules)}
    lines = [f"{names[name]}: {' '.join(translate_body(rule, names))}" for name, rule in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def read_rules(grammar: str) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    body: Rule | None = None
    for token in GBNF_TOKEN.finditer(grammar):
        if token["head"]:
            body = rules[token["head"]] = []
        elif token["unknown"] or (body is None and not token["space"]):
            line = grammar.count("\n", 0, token.start()) + 1
            raise ValueError(f"line {line} cannot be read from {token[0][:40]!r} on")
        elif body is not None and not token["space"]:
            body.append(token)
    for name in ("root", *(token["name"] for rule in rules.values() for token in rule)):
        if name and name not in rules:
            raise ValueError(f"it has no rule named {name[:64]}")
    return rules


def is_recursive(rules: dict[str, Rule]) -> bool:
    references = {name: {token["name"] for token in rule if token["name"]} for name, rule in rules.items()}
    try:
        graphlib.TopologicalSorter(references).prepare()
    except graphlib.CycleError:
        return True
    return False


def translate_body(rule: Rule, names: dict[str, str]) -> Iterator[str]:
    """An alternative may be empty in GBNF. In Lark it is written as the empty string."""
    previous = "("
    for token in rule:
        written = translate_token(token, names)
        if previous in ("(", "|") and written in (")", "|"):
            yield '""'
        yield written
        previous = written
    if previous in ("(", "|"):
        yield '""'


def translate_token(token: re.Match[str], names: dict[str, str]) -> str:
    match token.lastgroup:
        case "name":
            return names[token["name"]]
        case "literal":
            characters = [literal(read_character(each)) for each in CHARACTER.findall(token["literal"])]
            return f"({' '.join(characters)})" if characters else '""'
        case "characters":
            negation = "^" if token["characters"].startswith("^") else ""
            members = CHARACTER.findall(token["characters"].removeprefix("^"))
            written = [
                each if each in SAME_IN_LARK_CLASSES else f"\\x{{{ord(read_character(each)):x}}}" for each in members
            ]
            return f"/[{negation}{''.join(written)}]/"
        case "any":
            return "/(?s:.)/"
    return "".join(token["operator"].split())


def read_character(written: str) -> str:
    """Decode one character of a literal or a character class, which may be written as an escape."""
    if len(written) > 2:
        return chr(int(written[2:], 16))
    return CONTROL_CHARACTERS.get(written[1], written[1]) if len(written) == 2 else written
