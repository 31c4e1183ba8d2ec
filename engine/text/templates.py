"""Renders chat messages with the model's own template, as transformers would."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from chairlift.engine.errors import RequestError, StartError
from chairlift.engine.model.checkpoint import read_json, read_text
from chairlift.engine.protocol import Options
from chairlift.engine.text.chat import ChatMessage


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here its body is simply rendered."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own `tojson` escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: dict[str, str]) -> None:
        self.source, self.special_tokens = source or "", special_tokens
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = to_json
        environment.globals["raise_exception"] = raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise StartError(f"The chat template has an error on line {error.lineno}: {error.message}") from None

    @classmethod
    def load(cls, folder: Path, override: str | None = None) -> "ChatTemplate":
        config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        tokens = {name: value for name, value in config.items() if name.endswith("_token")}
        tokens = {name: value["content"] if isinstance(value, dict) else value for name, value in tokens.items()}
        source, file = config.get("chat_template"), Path(override or folder / "chat_template.jinja")
        if override or file.exists():
            source = read_text(file)
        elif isinstance(source, list):
            source = {named["name"]: named["template"] for named in source}.get("default")
        return cls(source, {name: value for name, value in tokens.items() if isinstance(value, str)})

    def render(self, messages: list[ChatMessage], options: Options) -> str:
        if self._template is None:
            problem = "this model has no chat template; send a string, or start the engine with --chat-template"
            raise RequestError.invalid("prompt", problem)
        variables: dict[str, Any] = {"add_generation_prompt": True, "documents": None, **self.special_tokens}
        variables |= options.chat_template_kwargs
        variables |= {"messages": [message.for_template() for message in messages], "tools": options.tools or None}
        try:
            text = self._template.render(variables)
            text.encode()  # JSON inside a message can spell a lone surrogate.
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError.invalid("prompt", f"the chat template refused these messages: {error}") from None
        return text
