"""The `chairlift` command."""

import sys

import typer

from chairlift.bin.batch import batch
from chairlift.bin.bench import bench
from chairlift.bin.chat import chat
from chairlift.bin.cluster import cluster
from chairlift.bin.demo import demo
from chairlift.bin.flags import Command
from chairlift.bin.generate import generate
from chairlift.bin.keys import keys
from chairlift.bin.serve import serve
from chairlift.bin.simulate import simulate
from chairlift.bin.terminal import printable
from chairlift.bin.trace import trace
from chairlift.engine.errors import ChairliftError

app = typer.Typer(
    help="A continuous-batching LLM serving engine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
COMMANDS: list[Command] = [demo, serve, cluster, generate, chat, batch, keys, bench, trace, simulate]
for command in COMMANDS:
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="chairlift")
    except ChairliftError as error:
        sys.exit(f"chairlift: {printable(str(error))}")


if __name__ == "__main__":
    main()
