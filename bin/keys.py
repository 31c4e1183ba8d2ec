"""`chairlift keys`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from chairlift.actors.runtime.keys import add_key
from chairlift.bin.terminal import printable


def keys(
    file: Annotated[Path, typer.Argument(help="The server's file. It is made if it is new.", show_default=False)],
    name: Annotated[str, typer.Option(help="Whose key this is. Each key is a tenant.")] = "default",
) -> None:
    """Make a key for one client, and print it. It cannot be shown again."""
    print(add_key(file, name))
    advice = f"Start the engine with --keys {file}. Clients use this key as CHAIRLIFT_KEY, or as their OpenAI API key."
    print(printable(advice), file=sys.stderr)
