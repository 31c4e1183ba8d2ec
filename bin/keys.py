"""`chairlift keys`: makes, lists and revokes the API keys in a server's key file."""

from pathlib import Path
from typing import Annotated

import typer

from chairlift.actors.runtime.keys import KeyFile, add_key, revoke_key
from chairlift.bin.terminal import printable, say
from chairlift.engine.errors import ChairliftError

VERBS = ("add", "create", "new", "list", "revoke")  # A FILE with such a name was probably meant as a subcommand.


def keys(
    file: Annotated[Path, typer.Argument(help="The server's file. It is made if it is new.", show_default=False)],
    name: Annotated[str | None, typer.Option(help="Whose key to make. Each is a tenant. Default: default.")] = None,
    list_names: Annotated[bool, typer.Option("--list", help="Print the keys' names.")] = False,
    revoke: Annotated[str | None, typer.Option(metavar="NAME", help="Remove this key.")] = None,
) -> None:
    """Make, list or revoke keys. A running server follows its file. A new key is printed only once."""
    action_count = sum((name is not None, list_names, revoke is not None))
    if action_count > 1 or str(file) in VERBS:
        raise ChairliftError("Write `chairlift keys FILE` with one of --name NAME, --list and --revoke NAME.")
    if list_names:
        for each in KeyFile.read(file).clients:
            print(printable(each))
    elif revoke is not None:
        revoke_key(file, revoke)
    else:
        print(add_key(file, name or "default"))
        say(f"Serve with --keys {file}. Clients use this key as CHAIRLIFT_KEY, or as their OpenAI API key.")
