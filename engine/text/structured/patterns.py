"""Limits on a schema's regular expressions. Even a short pattern can take seconds and a gigabyte to compile."""

import re

import jsonschema_rs

from chairlift.engine.text.limits import MAX_PATTERN_CHARACTERS
from chairlift.engine.text.structured.schemas import Node, as_node

MAX_BACKTRACK_STEPS = 100_000
MAX_COMPILED_BYTES = 10 << 20  # This is divided equally among a schema's patterns.
MAX_BACKTRACKING_COST = 25_000  # The sum of `unrolled_cost` over patterns that backtrack. 1 ms compiles a few hundred.
UNICODE_CLASS_COST = 100  # A class such as \p{L}.
CLASS_COST = 3  # A character class, an escape or a dot. A plain character costs 1.

NEEDS_BACKTRACKING = re.compile(r"\(\?<?[=!>]|\\[1-9k]")
PATTERN_PART = re.compile(
    r"\{(?P<least>\d{1,9})(?:,(?P<most>\d{0,9}))?\}|(?P<class>\\[pP]\{\w*\}|\\.|\[(?:\\.|[^\]\[\\])*\]|\.)|.", re.DOTALL
)


def unrolled_cost(pattern: str) -> int:
    """Roughly the pattern's size when compiled, with each repetition such as `x{3}` written out as `xxx`."""
    group_costs = [0]  # The cost so far of each group that is open.
    last_item_cost = 0  # A following {n,m} would repeat this item.
    for part in PATTERN_PART.finditer(pattern):
        if part[0] == "(":
            group_costs.append(0)
            continue
        if part["least"]:
            last_item_cost *= max(0, int(part["most"] or part["least"]) - 1)
        elif part[0] == ")" and len(group_costs) > 1:
            last_item_cost = group_costs.pop()
        elif part["class"]:
            last_item_cost = UNICODE_CLASS_COST if r"\p" in part[0].lower() else CLASS_COST
        else:
            last_item_cost = 1
        group_costs[-1] += last_item_cost
    return sum(group_costs)


def patterns_in(objects: list[Node]) -> set[str]:
    patterns = {node["pattern"] for node in objects if isinstance(node.get("pattern"), str)}
    for node in objects:
        patterns.update(as_node(node.get("patternProperties")))
    return patterns


def limited_pattern_options(patterns: set[str]) -> jsonschema_rs.FancyRegexOptions:
    """The regex limits for the validator of a schema with these patterns. Raises ValueError if they are too large."""
    if sum(map(len, patterns)) > MAX_PATTERN_CHARACTERS:
        raise ValueError(f"its patterns have more than {MAX_PATTERN_CHARACTERS:,} characters")
    # jsonschema_rs compiles a backtracking pattern in pieces, and limits only each piece, not their sum.
    cost = sum(unrolled_cost(pattern) for pattern in patterns if NEEDS_BACKTRACKING.search(pattern))
    if cost > MAX_BACKTRACKING_COST:
        raise ValueError("its patterns that look ahead or behind repeat too much")
    size_limit = MAX_COMPILED_BYTES // max(1, len(patterns))
    return jsonschema_rs.FancyRegexOptions(backtrack_limit=MAX_BACKTRACK_STEPS, size_limit=size_limit)
