"""`chairlift chat`"""

import contextlib
import re
import select
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from chairlift.actors.client.clients import Client
from chairlift.actors.client.images import encoded_image
from chairlift.bin.flags import MODEL_HELP, Connect, Flags, model_option, open_client, sampling_flags
from chairlift.bin.terminal import print_stream, printable, say
from chairlift.engine.errors import RequestError

Message = dict[str, Any]

COMMAND = re.compile(r"/[a-z?]+(?= |$)")
HELP = """\
/image FILE   Show the model this image with your next message.
/new          Start afresh.
/bye          Leave. Ctrl-D does too.
/help         Show this.
Ctrl-C stops an answer. Pasted lines are one message. To send a line that starts with /, put a space before it."""
PASTE_SECONDS = 0.05  # A line that follows another within this time was pasted.


@sampling_flags
def chat(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    connect: Connect = None,
    model: Annotated[str | None, typer.Option(help="The same as MODEL.")] = None,
    *,
    sampling: Flags,
) -> None:
    """Hold a conversation with a model, or with a running engine."""
    initial_history: list[Message] = [{"role": "system", "content": system}] if system else []
    interactive = sys.stdin.isatty()
    model = name or model
    options = sampling | model_option(connect, model)
    with open_client(connect, model, context.obj) as client:
        info = client.info(options.get("model"))
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  Gives `input` line editing.
            print(f"Talking to {printable(model or info.model)}. /help lists the commands, and Ctrl-D leaves.")

        history = initial_history
        images: list[bytes] = []  # The files that go with the next message.
        for text in read_messages(interactive):
            if not COMMAND.match(text):
                content = [*images, text.strip()] if images else text.strip()
                history = take_turn(client, history, content, options, interactive)
                images = []
            elif text.startswith("/image "):
                images += read_image(client, text.removeprefix("/image "), options, interactive)
            elif text in ("/new", "/clear"):
                history = initial_history
                images = []
            elif text in ("/bye", "/exit", "/quit"):
                return
            else:
                say(HELP)


def read_messages(interactive: bool) -> Iterator[str]:
    """Yields the user's messages, skipping blank ones. If the input is a pipe or a file, each line is one message."""
    with contextlib.suppress(EOFError):
        while True:
            text = read_typed_or_pasted() if interactive else input()
            if text.strip():
                yield text.rstrip()


def read_typed_or_pasted() -> str:
    lines = [input("> ")]
    with contextlib.suppress(EOFError):
        while select.select([sys.stdin], [], [], PASTE_SECONDS)[0]:
            lines.append(input())
    return "\n".join(lines)


def read_image(client: Client, name: str, options: Flags, interactive: bool) -> list[bytes]:
    """A list with the image's bytes, if the model accepts it. If not, the user is told why, and the list is empty."""
    path = Path(name.strip())
    if not path.exists():  # A terminal quotes or escapes the name of a file that is dropped on it.
        with contextlib.suppress(ValueError):
            path = Path(" ".join(shlex.split(name)))
    try:
        file = encoded_image(path)
        client.tokenize([{"role": "user", "content": [file]}], model=options.get("model") or "")
    except RequestError as error:
        if not interactive:
            raise
        say(str(error))
        return []
    return [file]


def take_turn(
    client: Client, history: list[Message], content: object, options: Flags, interactive: bool
) -> list[Message]:
    """Prints the answer, and returns the longer history. A turn that is interrupted or too long is not added."""
    messages = [*history, {"role": "user", "content": content}]
    try:
        with contextlib.closing(client.stream(messages, **options)) as stream:
            return [*messages, {"role": "assistant", "content": print_stream(stream)}]
    except KeyboardInterrupt:
        print()
    except RequestError as error:
        if not interactive or error.reason != "context_length_exceeded":
            raise
        say(f"{error} Send less, or start afresh with /new.")
    return history
