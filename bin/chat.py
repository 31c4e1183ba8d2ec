"""`chairlift chat`"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from chairlift.actors.client.clients import Client
from chairlift.bin.flags import Connect, Flags, Model, engine_flags, open_client, sampling_flags
from chairlift.bin.terminal import print_stream, printable
from chairlift.engine.errors import RequestError

Message = dict[str, str]


@engine_flags
@sampling_flags
def chat(
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    connect: Connect = None,
    model: Model = None,
    *,
    sampling: Flags,
    engine: Flags,
) -> None:
    """Hold a conversation. Ctrl-C stops an answer, /new starts afresh, and Ctrl-D leaves."""
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    interactive = sys.stdin.isatty()
    with open_client(connect, model, engine) as client:
        model_name = client.info().model
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  Gives `input` line editing.
            print(f"Talking to {printable(model_name)}. /new starts afresh, and Ctrl-D leaves.")

        history = opening
        for line in read_lines(prompt="> " if interactive else ""):
            if line == "/new":
                history = opening
                continue
            try:
                history = take_turn(client, history, line, sampling)
            except KeyboardInterrupt:
                print()
            except RequestError as error:
                can_go_on = interactive and error.field == "prompt"  # With a shorter line, or after /new.
                if not can_go_on:
                    raise
                print(printable(str(error)), file=sys.stderr)


def read_lines(prompt: str) -> Iterator[str]:
    """The user's lines that are not blank, until the end of the input."""
    with contextlib.suppress(EOFError):
        while True:
            line = input(prompt).strip()
            if line:
                yield line


def take_turn(client: Client, history: list[Message], line: str, sampling: Flags) -> list[Message]:
    """Print the answer to a line, and return the history with both added."""
    messages = [*history, {"role": "user", "content": line}]
    with contextlib.closing(client.stream(messages, **sampling)) as stream:
        answer = print_stream(stream)
    return [*messages, {"role": "assistant", "content": answer}]
