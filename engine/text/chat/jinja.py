"""Compiles a chat template with the filters and functions that transformers gives it, in a sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from chairlift.engine.errors import StartError
from chairlift.engine.text.limits import MAX_RENDERED_CHARACTERS, TimeLimit, too_large

TIME_LIMIT_VARIABLE = "chairlift_time_limit"


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here its body is simply rendered."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Replaces Jinja's own `tojson`, which escapes characters for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def make_environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.filters["check_time"] = TimeLimit.check
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class LimitedTemplate:
    """A template with limits on its time and output, as some templates take time quadratic in the chat's length."""

    def __init__(self, source: str) -> None:
        environment = make_environment()
        try:
            tree = environment.parse(source)
            for loop in list(tree.find_all(nodes.For)):  # Insert a time check at the top of every loop's body.
                check = environment.parse(f"{{% if {TIME_LIMIT_VARIABLE} | check_time %}}{{% endif %}}")
                check.set_lineno(loop.lineno, override=True)
                loop.body = [*check.body, *loop.body]
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise StartError(f"The chat template has an error on line {error.lineno}: {error.message}") from None

    def render(self, variables: dict[str, Any], time_limit: TimeLimit) -> str:
        pieces = []
        length = 0
        for piece in self._template.generate(variables | {TIME_LIMIT_VARIABLE: time_limit}):
            pieces.append(piece)
            length += len(piece)
            if length > MAX_RENDERED_CHARACTERS:
                raise too_large("prompt", f"the chat template makes over {MAX_RENDERED_CHARACTERS:,} characters of it")
        return "".join(pieces)
