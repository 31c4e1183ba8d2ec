"""Renders chat messages with the model's own template, and finds its syntax for tool calls and for thinking."""

import contextlib
import functools
import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from msgspec import structs

from chairlift.engine.errors import RequestError, StartError, first_line
from chairlift.engine.images.preprocessing import Preprocessing
from chairlift.engine.model.specs.delta_net import DeltaNetSpec
from chairlift.engine.protocol import Options
from chairlift.engine.settings import Settings
from chairlift.engine.text.chat.conversation import fit_conversation
from chairlift.engine.text.chat.image_marks import MARK_WORD, ImageRenderer, source_with_marks
from chairlift.engine.text.chat.jinja import LimitedTemplate
from chairlift.engine.text.chat.messages import ChatMessage, ChatTurn, read_turns
from chairlift.engine.text.chat.template_files import find_sources
from chairlift.engine.text.chat.traits import (
    ROLES,
    Message,
    TemplateTraits,
    Tools,
    drops_role,
    find_traits,
    said_by,
    tools_for_template,
)
from chairlift.engine.text.limits import TimeLimit
from chairlift.engine.text.syntaxes import CALL_SYNTAXES, EFFORTS, FALLBACK_SYNTAX, THINKING_SYNTAXES, turn_syntax
from chairlift.engine.text.tool_calls.tools import shown_tools
from chairlift.engine.weights.checkpoint import Checkpoint

CONTINUE_HERE = "CONTINUE\ue000HERE"  # Marks the end of a message that the model must continue.
USER_SPEAKS_HERE = "USER\ue000HERE"  # Marks where the template puts the user's first message.
ThinkingState = Literal["open", "possible", "closed"]  # "possible" means that the next token may start thinking.


class CallStyle(NamedTuple):
    syntax: str  # The format in which the model writes tool calls, as a key of CALL_SYNTAXES.
    is_native: bool  # False if the template does not write it. We then explain it in the prompt, for one call a turn.


@dataclass(frozen=True)
class RenderedChat:
    text: str
    call_style: CallStyle
    thinking_syntax: str | None
    thinking_state: ThinkingState  # Whether the model is thinking at the end of the text.
    # The text before the user's first message. Set only for a recurrent model, whose state is worth caching there.
    opening: str = ""


class ChatTemplates:
    """A model's default template, and its separate template for requests with tools, if it has one."""

    def __init__(self, checkpoint: Checkpoint, added_tokens: Collection[str], settings: Settings) -> None:
        self.special_tokens = checkpoint.special_tokens
        self._is_recurrent = any(isinstance(layer.mixer, DeltaNetSpec) for layer in checkpoint.config.layers)
        self._templates = {
            name: ChatTemplate(source, self.special_tokens, added_tokens, settings, checkpoint.preprocessing)
            for name, source in find_sources(checkpoint).items()
        }

    def render(self, messages: list[ChatMessage], options: Options) -> RenderedChat:
        options = structs.replace(options, tools=shown_tools(options.tools))
        name = "tool_use" if options.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            problem = "this model has no chat template; send a string, or start the engine with --chat-template"
            raise RequestError.invalid("prompt", problem)
        template = self._templates[name]
        chat = template.render(messages, options)
        if not self._is_recurrent:
            return chat
        opening = template.render_opening(messages, options)
        return replace(chat, opening=opening) if chat.text.startswith(opening) else chat


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: dict[str, str],
        added_tokens: Collection[str],
        settings: Settings,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        """`preprocessing` is None for a model that reads no images."""
        self._template = LimitedTemplate(source_with_marks(source, preprocessing) if preprocessing else source)
        self._variables: dict[str, Any] = {"add_generation_prompt": True, "documents": None, **special_tokens}
        self._default_kwargs = settings.default_chat_template_kwargs
        self._traits = find_traits(self._render_probe)  # What it can render, found with test chats called probes.
        self._empty_tools: Tools = [] if self._traits.needs_tool_list else None
        render_probe = functools.partial(self._render_probe, tools=self._empty_tools)
        self._image_renderer = ImageRenderer(preprocessing, render_probe) if preprocessing else None
        syntax = choose_call_syntax(self._traits, settings.tool_call_parser)
        # `turn_syntax` is set only for gpt-oss's format. It covers calls and thinking, so either choice sets both.
        reasoning_parser = THINKING_SYNTAXES[syntax].parsers[0] if turn_syntax(syntax) else settings.reasoning_parser
        self._thinking_syntax = choose_thinking_syntax(source, added_tokens, reasoning_parser)
        if self._thinking_syntax and turn_syntax(self._thinking_syntax):
            syntax = self._thinking_syntax
        self._call_style = CallStyle(syntax, is_native=syntax == self._traits.call_syntax)
        if not self._call_style.is_native:  # The template must not render past calls, because its syntax differs.
            self._traits = replace(self._traits, call_syntax=None)
        known_efforts = THINKING_SYNTAXES[self._thinking_syntax].efforts if self._thinking_syntax else EFFORTS
        self._accepted_efforts = [effort for effort in known_efforts if self._takes_effort(effort)]

    def render(self, messages: list[ChatMessage], options: Options) -> RenderedChat:
        turns = read_turns(messages)
        self._check_roles(turns)
        if not options.continue_final_message:
            text = self._render_or_refuse(turns, options)
            return RenderedChat(text, self._call_style, self._thinking_syntax, self._thinking_state(text))
        if options.add_generation_prompt:
            raise RequestError.invalid("continue_final_message", "it does not go with add_generation_prompt")
        *earlier, last = turns
        text = cut_for_continuing(self._render_or_refuse([*earlier, with_suffix(last, f"{CONTINUE_HERE} ")], options))
        return RenderedChat(text, self._call_style, self._thinking_syntax, self._thinking_state(text, last.text))

    def render_opening(self, messages: list[ChatMessage], options: Options) -> str:
        """The text before the user's first message. It is shared by all chats with these system messages and tools."""
        system_turns = itertools.takewhile(lambda turn: turn.role == "system", map(ChatMessage.read, messages))
        try:
            text = self._render_or_refuse([*system_turns, ChatTurn("user", USER_SPEAKS_HERE)], options)
        except RequestError:
            return ""
        before_user = text.partition(USER_SPEAKS_HERE)[0]
        return before_user.partition(MARK_WORD)[0]  # An image in a system message ends the opening early.

    def _render_probe(self, messages: list[Message], tools: Tools, **extra_variables: Any) -> str:
        variables = self._variables | {"messages": messages, "tools": tools} | extra_variables
        return self._template.render(variables, TimeLimit.for_template())

    def _takes_effort(self, effort: str) -> bool:
        """Whether the template accepts this `reasoning_effort`. Some templates check it only with thinking on."""
        try:
            self._render_probe([said_by("user", "Go")], [], reasoning_effort=effort, enable_thinking=True)
        except Exception:  # A template is a program, and can raise anything.
            return False
        return True

    def _check_roles(self, turns: list[ChatTurn]) -> None:
        time_limit = TimeLimit.for_template()
        for role in dict.fromkeys(turn.role for turn in turns if turn.role not in ROLES):
            time_limit.check()
            if drops_role(self._render_probe, role):
                problem = f"the chat template would drop the message with the role {role[:40]!r}"
                raise RequestError.invalid("prompt", f"{problem}; use one of {', '.join(ROLES)}")

    def _render_or_refuse(self, turns: list[ChatTurn], options: Options) -> str:
        try:
            text = self._render_turns(turns, options)
            text.encode()  # Raises on a lone surrogate, which an escape in a message's JSON can produce.
        except Exception as error:  # A template is a program, and can raise anything.
            if isinstance(error, RequestError) and error.code == "too_large":
                raise
            problem = f"the chat template refused these messages: {first_line(error)}"
            raise RequestError.invalid("prompt", problem) from None
        return text

    def _render_turns(self, turns: list[ChatTurn], options: Options) -> str:
        traits = self._traits
        syntax = CALL_SYNTAXES[self._call_style.syntax]
        variables = self._variables | self._default_kwargs | template_variables(options, self._accepted_efforts)
        time_limit = TimeLimit.for_template()
        tools_to_describe = [] if options.tool_choice == "none" else options.tools
        if options.tools and traits.call_syntax and traits.shows_tools:
            # Some templates fail on a schema with a `$ref`. The tools are then described in plain text, below.
            with contextlib.suppress(Exception):
                messages = fit_conversation(turns, traits, syntax, tools_to_describe=[])
                tools = tools_for_template(options.tools, traits)
                return self._render_messages(messages, variables | {"tools": tools}, time_limit)
            time_limit.check()
            tools_to_describe = options.tools
        messages = fit_conversation(turns, traits, syntax, tools_to_describe)
        return self._render_messages(messages, variables | {"tools": self._empty_tools}, time_limit)

    def _render_messages(self, messages: list[Message], variables: dict[str, Any], time_limit: TimeLimit) -> str:
        def render(messages: list[Message]) -> str:
            return self._template.render(variables | {"messages": messages}, time_limit)

        return self._image_renderer.render(messages, render) if self._image_renderer else render(messages)

    def _thinking_state(self, text: str, continued_message: str = "") -> ThinkingState:
        if not self._thinking_syntax:
            return "closed"
        syntax = THINKING_SYNTAXES[self._thinking_syntax]
        if continued_message:
            is_open = continued_message.rfind(syntax.start) > continued_message.rfind(syntax.end)
            return "open" if is_open else "closed"
        ending = text.rstrip()
        if ending.endswith(syntax.end):
            return "closed"
        if ending.endswith(syntax.start + syntax.label.rstrip()):
            return "open"
        return "possible"


def choose_call_syntax(traits: TemplateTraits, parser: str | None) -> str:
    if parser is None:
        return traits.call_syntax or FALLBACK_SYNTAX
    named = [name for name, syntax in CALL_SYNTAXES.items() if parser in syntax.parsers]
    return traits.call_syntax if traits.call_syntax in named else named[0]


def choose_thinking_syntax(source: str, added_tokens: Collection[str], parser: str | None) -> str | None:
    """The syntax that --reasoning-parser names, or else the first that the template and the tokenizer both use."""
    for name, syntax in THINKING_SYNTAXES.items():
        has_tokens = syntax.start in added_tokens and syntax.end in added_tokens
        if parser in syntax.parsers:
            if not has_tokens:
                raise StartError(f"--reasoning-parser {parser} needs the tokens {syntax.start} and {syntax.end}.")
            return name
        if parser is None and has_tokens and syntax.end in source:
            return name
    return None


def nearest_effort(wanted: str, efforts: list[str]) -> str:
    """The nearest of `efforts`, and the higher in a tie. A request for some thinking never gets `none`."""
    candidates = [effort for effort in reversed(efforts) if effort != "none" or wanted == "none"]
    return min(candidates, key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted)), default=wanted)


def template_variables(options: Options, efforts: list[str]) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if options.continue_final_message or options.add_generation_prompt is False:
        variables["add_generation_prompt"] = False
    if options.reasoning_effort:
        variables["reasoning_effort"] = nearest_effort(options.reasoning_effort, efforts)
        variables["enable_thinking"] = options.reasoning_effort != "none"
    return variables | options.chat_template_kwargs


def with_suffix(turn: ChatTurn, suffix: str) -> ChatTurn:
    if isinstance(turn.content, list):
        *earlier, last = turn.content
        return replace(turn, content=[*earlier, last + suffix])
    return replace(turn, content=turn.text + suffix)


def cut_for_continuing(text: str) -> str:
    """Cut the text at `CONTINUE_HERE`. If the template stripped the space after that mark, strip the cut text too."""
    before, mark, after = text.rpartition(CONTINUE_HERE)
    if not mark:
        raise RequestError.invalid("continue_final_message", "the chat template does not render that message")
    return before if after.startswith(" ") else before.rstrip()
