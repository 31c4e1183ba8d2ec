"""`chairlift generate`"""

import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from chairlift.bin.flags import Connect, Flags, Json, Model, model_option, open_client, sampling_flags
from chairlift.bin.terminal import print_json, print_stream
from chairlift.engine.errors import ChairliftError


@sampling_flags
def generate(
    context: typer.Context,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read it.", show_default=False)],
    chat: Annotated[bool, typer.Option("--chat", help="Send it as a user's message.")] = False,
    image: Annotated[
        list[Path] | None,
        typer.Option(exists=True, dir_okay=False, help="An image file to show the model. It implies --chat."),
    ] = None,
    connect: Connect = None,
    model: Model = None,
    json: Json = False,
    *,
    sampling: Flags,
) -> None:
    """Stream the answer to one prompt."""
    text = read_standard_input() if prompt == "-" else prompt
    content = [*image, text] if image else text
    request = [{"role": "user", "content": content}] if chat or image else text
    options = sampling | model_option(connect, model)
    with open_client(connect, model, context.obj) as client:
        if json:
            print_json(msgspec.to_builtins(client.generate(request, **options)))
        else:
            print_stream(client.stream(request, **options))


def read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ChairliftError("The prompt on standard input is not UTF-8 text.") from None
