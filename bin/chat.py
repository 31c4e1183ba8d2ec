"""`chairlift chat`"""

import contextlib
import sys
from typing import Annotated

import typer

from chairlift.bin.flags import Connect, Flags, Model, engine_flags, open_client, sampling_flags
from chairlift.bin.terminal import print_stream, printable
from chairlift.engine.errors import RequestError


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
    opening = [{"role": "system", "content": system}] if system else []
    history, interactive = opening, sys.stdin.isatty()
    with open_client(connect, model, engine) as client, contextlib.suppress(EOFError):
        name = client.info().model
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  Gives `input` line editing.
            print(f"Talking to {printable(name)}. /new starts afresh, and Ctrl-D leaves.")
        while True:
            line = input("> " if interactive else "").strip()
            if line == "/new":
                history = opening
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    with contextlib.closing(client.stream(asked, **sampling)) as stream:
                        history = [*asked, {"role": "assistant", "content": print_stream(stream)}]
                except KeyboardInterrupt:
                    print()
                except RequestError as error:
                    if not interactive or error.field != "prompt":
                        raise
                    print(printable(str(error)), file=sys.stderr)
