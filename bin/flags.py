"""The flags that several commands share. Their types and fixed defaults come from the structs that they fill."""

import functools
import inspect
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import msgspec
import typer

from chairlift.actors.client.clients import Client
from chairlift.actors.client.launch import launch
from chairlift.engine.errors import ChairliftError
from chairlift.engine.protocol import Options
from chairlift.engine.settings import DEFAULT_ENDPOINT, SERVER_SETTINGS, Settings, flag_of

Command = Callable[..., None]
Flags = dict[str, Any]

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Connect = Annotated[str | None, typer.Option(help=f"A running engine. Default: {DEFAULT_ENDPOINT}.")]
MODEL_FORMS = "a Hugging Face name, a folder, a GGUF file, or REPO:Q4_K_M"
MODEL_HELP = f"Start an engine on this model: {MODEL_FORMS}. With --connect, pick one that is served there."
Model = Annotated[str | None, typer.Option(help=MODEL_HELP)]

SETTING_HELP = {name: hint.__metadata__[-1] for name, hint in get_type_hints(Settings, include_extras=True).items()}
MAPPINGS = ("key_priorities", "override_generation_config", "default_chat_template_kwargs")  # Typer cannot read them.
NOT_ENGINE_FLAGS = ("model", "models", "quantization", *MAPPINGS, *SERVER_SETTINGS)
# For the commands that start an engine of their own. It has no other clients, so it needs no addresses or keys.
ENGINE_HELP = {name: text for name, text in SETTING_HELP.items() if name == "log" or name not in NOT_ENGINE_FLAGS}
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


def with_defaults(helps: dict[str, str], struct: type[msgspec.Struct]) -> dict[str, str]:
    """Add to each text its field's default, unless that is None."""
    defaults = {field.name: field.default for field in msgspec.structs.fields(struct)}
    texts = {}
    for name, text in helps.items():
        default = defaults[name]
        if isinstance(default, bool):
            default = "on" if default else "off"
        texts[name] = text if default in (None, (), msgspec.NODEFAULT) else f"{text} Default: {default}."
    return texts


def flag_type(hint: Any) -> Any:
    """A field's type as Typer wants it: without None, and with a list for a flag that can be repeated."""
    if get_origin(hint) in (Union, UnionType):
        hint = next(member for member in get_args(hint) if member is not NoneType)
    if get_origin(hint) is tuple:
        item_type = get_args(hint)[0]
        return list[item_type]  # type: ignore[valid-type]
    return hint


SETTING_TYPES = {name: flag_type(hint) for name, hint in get_type_hints(Settings).items()}


def flag_group(parameter: str, struct: type, helps: dict[str, str]) -> Callable[[Command], Command]:
    """A decorator that gives a command a flag for each field in `helps`.

    Typer reads a command's signature, so the flags take the place of `parameter` there. The command is then called
    with `parameter` set to a dict of the flags that were given.
    """
    hints = get_type_hints(struct)
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=typer.Option(None, help=text, show_default=False),
            annotation=flag_type(hints[name]) | None,
        )
        for name, text in helps.items()
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in helps}
            arguments[parameter] = {name: value for name, value in values.items() if value not in (None, [])}
            command(**arguments)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
        parameters = [*own, *flags]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


engine_flags = flag_group("engine", Settings, with_defaults(ENGINE_HELP, Settings))
# The struct's defaults are not shown for these, because the model's generation_config.json overrides them.
sampling_flags = flag_group("sampling", Options, SAMPLING_HELP)


def open_client(connect: str | None, model: str | None, engine: Flags) -> Client:
    """A client for a running engine, or for a new one that stops when the client is closed."""
    if model and not connect:
        return launch(model, **engine)
    if engine:
        flag = flag_of(next(iter(engine)))
        raise ChairliftError(f"{flag} sets up a new engine, so it needs --model, and no --connect.")
    return Client(connect or DEFAULT_ENDPOINT)


def model_option(connect: str | None, model: str | None) -> Flags:
    """What each request needs to reach the chosen one of a running server's models and adapters."""
    return {"model": model} if connect and model else {}
