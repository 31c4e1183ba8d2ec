"""The `chairlift` command."""

import sys

import typer

from chairlift.bin import bench, chat, demo, generate, serve, simulate, trace
from chairlift.bin.terminal import printable
from chairlift.engine.errors import ChairliftError

app = typer.Typer(
    help="A continuous-batching LLM serving engine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, serve.serve, generate.generate, chat.chat, bench.bench, trace.trace, simulate.simulate):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="chairlift")
    except ChairliftError as error:
        sys.exit(f"chairlift: {printable(str(error))}")


if __name__ == "__main__":
    main()
