"""The `chairlift` command."""

import sys

import typer

from chairlift.bin import batch, bench, chat, demo, generate, keys, serve, simulate, trace
from chairlift.bin.terminal import printable
from chairlift.engine.errors import ChairliftError

app = typer.Typer(
    help="A continuous-batching LLM serving engine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (demo, serve, generate, chat, batch, keys, bench, trace, simulate):
    app.command()(getattr(module, module.__name__.rpartition(".")[2]))


def main() -> None:
    try:
        app(prog_name="chairlift")
    except ChairliftError as error:
        sys.exit(f"chairlift: {printable(str(error))}")


if __name__ == "__main__":
    main()
