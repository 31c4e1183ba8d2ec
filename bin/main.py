"""The `chairlift` command."""

import importlib.metadata
import sys
from typing import Annotated, Any

import typer

from chairlift.bin.batch import batch
from chairlift.bin.bench import bench
from chairlift.bin.chat import chat
from chairlift.bin.cluster import cluster
from chairlift.bin.demo import demo
from chairlift.bin.flags import Command, EngineCommand
from chairlift.bin.generate import generate
from chairlift.bin.keys import keys
from chairlift.bin.serve import ServeCommand, serve
from chairlift.bin.simulate import simulate
from chairlift.bin.terminal import printable, say
from chairlift.bin.trace import trace
from chairlift.engine.errors import ChairliftError

UsageError: Any = typer.BadParameter.__base__  # Click's class, which some versions of Typer keep private.

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables cut off long flags on a narrow terminal.
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS: list[Command] = [demo, serve, cluster, generate, chat, batch, keys, bench, trace, simulate]
# The engine's flags are not declared to Typer. These command classes parse them instead.
COMMAND_CLASSES: dict[Command, Any] = {
    serve: ServeCommand,
    **dict.fromkeys((demo, generate, chat, batch, bench), EngineCommand),
}
for command in COMMANDS:
    app.command(cls=COMMAND_CLASSES.get(command))(command)


def print_version(wanted: bool) -> None:
    if wanted:
        print(f"chairlift {importlib.metadata.version('chairlift')}")
        raise typer.Exit


@app.callback()
def chairlift(
    version: Annotated[bool, typer.Option("--version", callback=print_version, help="Print the version.")] = False,
) -> None:
    """A continuous-batching LLM serving engine."""


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="chairlift", standalone_mode=False))
    except UsageError as error:
        problem = " ".join(error.format_message().split()).removesuffix(".")
        command = error.ctx.command_path if error.ctx else "chairlift"
        say(f"chairlift: {problem}. See `{command} --help`.")
        sys.exit(2)
    except ChairliftError as error:
        sys.exit(f"chairlift: {printable(str(error))}")


if __name__ == "__main__":
    main()
