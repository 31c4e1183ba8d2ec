"""Renders chat messages with the model's own template, and says how the model will write its answer."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from chairlift.engine.errors import RequestError, StartError
from chairlift.engine.protocol import Options
from chairlift.engine.settings import Settings
from chairlift.engine.text.chat.conversation import fit_conversation
from chairlift.engine.text.chat.jinja import compile_template
from chairlift.engine.text.chat.messages import ChatMessage, Turn
from chairlift.engine.text.chat.traits import Message, Traits, probe
from chairlift.engine.text.syntaxes import CALL_SYNTAXES, PLAIN_SYNTAX, THINKING_SYNTAXES
from chairlift.engine.weights.checkpoint import read_json, read_special_tokens, read_text

CONTINUE_HERE = "CONTINUE\ue000HERE"


@dataclass(frozen=True)
class Chat:
    """A rendered conversation."""

    text: str
    call_syntax: str
    knows_calls: bool  # If not, the model has only been told of them, and gets one call a turn.
    thinking_syntax: str | None
    thinking_state: Literal["open", "possible"] | None  # At its end.


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: dict[str, str],
        added_tokens: Collection[str],
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self._template = compile_template(source)
        self._variables: dict[str, Any] = {"add_generation_prompt": True, "documents": None, **special_tokens}
        traits = probe(lambda messages, tools: self._render(messages, tools, {}))
        self.call_syntax = choose_call_syntax(traits, tool_call_parser)
        # Calls that the template writes in another syntax would teach the model that one.
        self.traits = traits if traits.call_syntax == self.call_syntax else replace(traits, call_syntax=None)
        self.thinking_syntax = choose_thinking_syntax(source, added_tokens, reasoning_parser)

    def render(self, messages: list[ChatMessage], options: Options) -> Chat:
        turns = [message.read() for message in messages]
        continued = turns[-1].text if options.continue_final_message else None
        if continued is not None:
            if options.add_generation_prompt:
                raise RequestError.invalid("continue_final_message", "it does not go with add_generation_prompt")
            turns[-1] = with_ending(turns[-1], f"{CONTINUE_HERE} ")
        try:
            text = self._render_turns(turns, options)
            text.encode()  # JSON inside a message can spell a lone surrogate.
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError.invalid("prompt", f"the chat template refused these messages: {error}") from None
        if continued is not None:
            text = cut_for_continuing(text)
        state = self._thinking_state(text, continued)
        return Chat(text, self.call_syntax, self.traits.call_syntax is not None, self.thinking_syntax, state)

    def _render_turns(self, turns: list[Turn], options: Options) -> str:
        syntax, variables = CALL_SYNTAXES[self.call_syntax], template_variables(options)
        no_tools: list[dict[str, Any]] | None = [] if self.traits.needs_tool_list else None
        if options.tools and self.traits.call_syntax and self.traits.shows_tools:
            try:
                return self._render(fit_conversation(turns, self.traits, syntax, []), options.tools, variables)
            except Exception:  # Some templates fail on a schema with a `$ref`, or on a tool with no description.
                return self._render(fit_conversation(turns, self.traits, syntax, options.tools), no_tools, variables)
        described = [] if options.tool_choice == "none" else options.tools
        return self._render(fit_conversation(turns, self.traits, syntax, described), no_tools, variables)

    def _render(self, messages: list[Message], tools: list[dict[str, Any]] | None, variables: dict[str, Any]) -> str:
        return self._template.render(self._variables | variables | {"messages": messages, "tools": tools})

    def _thinking_state(self, text: str, continued: str | None) -> Literal["open", "possible"] | None:
        if not self.thinking_syntax:
            return None
        syntax, ending = THINKING_SYNTAXES[self.thinking_syntax], text.rstrip()
        if continued:
            return "open" if continued.rfind(syntax.start) > continued.rfind(syntax.end) else None
        if ending.endswith(syntax.end):
            return None
        return "open" if ending.endswith(syntax.start + syntax.label.rstrip()) else "possible"


class ChatTemplates:
    """A model's template, and the one for requests with tools if it has a second."""

    def __init__(self, folder: Path, added_tokens: Collection[str], settings: Settings) -> None:
        self.special_tokens = read_special_tokens(folder)
        sources = (
            {"default": read_own_template(Path(settings.chat_template))}
            if settings.chat_template
            else find_sources(folder)
        )
        parsers = settings.tool_call_parser, settings.reasoning_parser
        self._templates = {
            name: ChatTemplate(source, self.special_tokens, added_tokens, *parsers)
            for name, source in sources.items()
            if source and name in ("default", "tool_use")
        }

    def render(self, messages: list[ChatMessage], options: Options) -> Chat:
        name = "tool_use" if options.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            problem = "this model has no chat template; send a string, or start the engine with --chat-template"
            raise RequestError.invalid("prompt", problem)
        return self._templates[name].render(messages, options)


def read_own_template(path: Path) -> str:
    """An editor can leave white space after a tag, at the end of a line or of the file. It would enter every prompt."""
    return re.sub(r"(?<=%\})(\s+\Z|[ \t]+$)", "", read_text(path), flags=re.MULTILINE)


def find_sources(folder: Path) -> dict[str, str]:
    """By name. As in transformers, template files take the place of the config's templates."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    if found := {name: read_text(file) for name, file in files.items() if file.exists()}:
        return found
    source = (read_json(folder / "chat_template.json") | read_json(folder / "tokenizer_config.json")).get(
        "chat_template"
    )
    if isinstance(source, list):
        return {named["name"]: named["template"] for named in source}
    return source if isinstance(source, dict) else {"default": source or ""}


def choose_call_syntax(traits: Traits, parser: str | None) -> str:
    if parser is None:
        return traits.call_syntax or PLAIN_SYNTAX
    named = [name for name, syntax in CALL_SYNTAXES.items() if parser in syntax.parsers]
    return traits.call_syntax if traits.call_syntax in named else named[0]


def choose_thinking_syntax(source: str, added_tokens: Collection[str], parser: str | None) -> str | None:
    for name, syntax in THINKING_SYNTAXES.items():
        has_tokens = syntax.start in added_tokens and syntax.end in added_tokens
        if parser in syntax.parsers and not has_tokens:
            raise StartError(f"--reasoning-parser {parser} needs the tokens {syntax.start} and {syntax.end}.")
        if parser in syntax.parsers or (parser is None and has_tokens and syntax.end in source):
            return name
    return None


def template_variables(options: Options) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if options.continue_final_message or options.add_generation_prompt is False:
        variables["add_generation_prompt"] = False
    if options.reasoning_effort:
        variables |= {
            "reasoning_effort": options.reasoning_effort,
            "enable_thinking": options.reasoning_effort != "none",
        }
    return variables | options.chat_template_kwargs


def with_ending(turn: Turn, ending: str) -> Turn:
    if isinstance(turn.content, list):
        return replace(turn, content=[*turn.content[:-1], turn.content[-1] + ending])
    return replace(turn, content=turn.text + ending)


def cut_for_continuing(text: str) -> str:
    """A template that has trimmed the space after the mark would also have trimmed the message's own."""
    before, mark, after = text.rpartition(CONTINUE_HERE)
    if not mark:
        raise RequestError.invalid("continue_final_message", "the chat template does not render that message")
    return before if after.startswith(" ") else before.rstrip()
