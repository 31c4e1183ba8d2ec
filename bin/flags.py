"""The flags that several commands share: those of the engine that a command starts, and those for sampling."""

import functools
import inspect
from collections import deque
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import typer
from typer.core import TyperCommand

from chairlift.actors.client.clients import Client
from chairlift.actors.client.launch import launch
from chairlift.bin.config import Config
from chairlift.bin.config_sources import Given, is_flag, name_of, read_flag
from chairlift.bin.setting_table import flag_type, help_rows
from chairlift.engine.errors import ChairliftError
from chairlift.engine.protocol import Options
from chairlift.engine.settings import DEFAULT_ENDPOINT, Settings, flag_of

Command = Callable[..., None]
Flags = dict[str, Any]

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Connect = Annotated[str | None, typer.Option(help=f"A running engine. Default: {DEFAULT_ENDPOINT}.")]
MODEL_FORMS = "a Hugging Face name, a folder, a GGUF file, or REPO:Q4_K_M"
MODEL_HELP = f"Start an engine on this model: {MODEL_FORMS}. With --connect, pick one that is served there."
Model = Annotated[str | None, typer.Option(help=MODEL_HELP)]

# An engine that a command starts has one model and no other clients, so it needs no addresses or keys.
ENGINE_FLAGS = [
    *(name for name in Settings.__struct_fields__ if name not in ("model", "key_priorities")),
    *("log", "max_queued_requests", "max_queued_tokens", "drain_seconds"),
]
# The defaults of `Options` are not shown here, because the model's generation_config.json overrides them.
SAMPLING_HELP = {
    "max_tokens": "Default: until the end token or the context limit.",
    "temperature": "0 is greedy. Default: the model's, else 1.",
    "top_k": "Keep this many of the likeliest tokens.",
    "top_p": "Keep the likeliest tokens up to this total probability.",
    "min_p": "Keep the tokens with at least this share of the best one's probability.",
    "repetition_penalty": "Above 1, tokens that have occurred become less likely.",
    "seed": "Default: a random one.",
    "stop": "End at this text. Can be repeated.",
    "ignore_eos": "Go on past the model's end token.",
}


class EngineCommand(TyperCommand):
    """A command that can start an engine. It reads the engine's flags into `ctx.obj`, with the parser of `serve`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        command_flags_with_value = {
            flag for each in self.params if not getattr(each, "is_flag", True) for flag in each.opts
        }
        words = deque(args)
        command_words = []
        given: Given = {}
        while words and words[0] != "--":
            word = words.popleft()
            if is_flag(word) and name_of(word.partition("=")[0]).removeprefix("no_") in ENGINE_FLAGS:
                # A flag takes only one value, so that it does not swallow the command's positional arguments.
                read_flag(word, words, given, takes_lists=False)
            else:
                command_words.append(word)
                if word in command_flags_with_value and words:
                    command_words.append(words.popleft())
        config = Config()
        config.add(given, error_prefix="")
        ctx.obj = config.values
        return super().parse_args(ctx, [*command_words, *words])

    def format_options(self, ctx: Any, formatter: Any) -> None:
        super().format_options(ctx, formatter)
        with formatter.section("Engine options"):
            formatter.write_dl(help_rows(ENGINE_FLAGS))


def sampling_flags(command: Command) -> Command:
    """A decorator that gives a command a flag for each sampling option.

    Typer reads a command's signature, so the flags replace the `sampling` parameter in it. The command is
    then called with `sampling` set to a dict of the flags that were given.
    """

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in SAMPLING_HELP}
        command(**arguments, sampling={name: value for name, value in values.items() if value not in (None, [])})

    hints = get_type_hints(Options)
    parameters = [each for each in inspect.signature(command).parameters.values() if each.name != "sampling"]
    for name, text in SAMPLING_HELP.items():
        option = typer.Option(None, help=text, show_default=False)
        annotation = flag_type(hints[name]) | None
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)
        )
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def open_client(connect: str | None, model: str | None, engine_flags: Flags) -> Client:
    """A client for a running engine, or for a new one that stops when the client is closed."""
    if model and not connect:
        return launch(model, **engine_flags)
    if engine_flags:
        flag = flag_of(next(iter(engine_flags)))
        raise ChairliftError(f"{flag} sets up a new engine, so it needs --model, and no --connect.")
    return Client(connect or DEFAULT_ENDPOINT)


def model_option(connect: str | None, model: str | None) -> Flags:
    """The request option that picks one of a running server's models or adapters."""
    return {"model": model} if connect and model else {}
