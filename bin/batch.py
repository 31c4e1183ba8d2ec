"""`chairlift batch`"""

import contextlib
import fcntl
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Annotated

import typer
import uvloop

from chairlift.actors.client.clients import AsyncClient
from chairlift.bin.batch_runner import BatchRun
from chairlift.bin.flags import Connect, Flags, Model, engine_flags, open_client, sampling_flags
from chairlift.bin.terminal import printable
from chairlift.engine.api.batch_files import Line, check_layout, holds_requests, read_lines
from chairlift.engine.api.batch_results import Results
from chairlift.engine.errors import ChairliftError


@engine_flags
@sampling_flags
def batch(
    source: Annotated[Path, typer.Argument(metavar="IN", help="OpenAI batch JSON Lines, or one prompt a line.")],
    target: Annotated[
        Path, typer.Argument(metavar="OUT", help="Results, in order. A rerun does only what is missing.")
    ],
    chat: Annotated[bool, typer.Option("--chat", help="Send each plain prompt as a user's message.")] = False,
    connect: Connect = None,
    model: Model = None,
    *,
    sampling: Flags,
    engine: Flags,
) -> None:
    """Answer every line of a file."""
    first, total = survey(source)
    check_layout(source.name, first)
    route = None if holds_requests(source.name, first) else "/v1/chat/completions" if chat else "/v1/completions"
    defaults = ({"max_tokens": sys.maxsize} if route else {}) | sampling
    with open_client(connect, model, engine) as client, open_results(target) as file:
        settings = client.info().model, route, sorted(sampling.items())

        def lines() -> Iterator[Line]:
            with open_source(source) as text:
                yield from read_lines(text, settings)

        def write(line: Line, result: bytes) -> None:
            results.append(line, result)
            advance()

        async def run() -> None:
            async with AsyncClient(client.endpoint) as engine:
                await BatchRun(engine, route, defaults).run(results.to_run(lines()), write)  # type: ignore[arg-type]

        results = Results(file, target, lines())
        done = results.done
        with progress_bar(done, total) as advance:
            uvloop.run(run())
        results.finish(lines())
    earlier = f" ({done:,} from an earlier run)" if done else ""
    report = f"{total:,} results are in {target}{earlier}. {results.failed:,} of them are errors."
    if results.superseded:
        report += (
            f" {results.superseded:,} earlier results of lines that have changed are in {results.superseded_path}."
        )
    print(printable(report), file=sys.stderr)


def open_source(path: Path) -> IO[str]:
    """A byte that is not UTF-8 spoils only its own line."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def survey(path: Path) -> tuple[str, int]:
    """The first line, and the count."""
    if not path.is_file():
        raise ChairliftError(f"{path} is not a file. The input is read more than once, so it cannot be a pipe.")
    with open_source(path) as file:
        lines = read_lines(file, None)
        first = next(lines, None)
        if first is None or "\0" in first.text:
            raise ChairliftError(f"{path} " + ("is not UTF-8 text. Save it as that." if first else "is empty."))
        return first.text, 1 + sum(1 for _ in lines)


@contextlib.contextmanager
def open_results(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.seek(0)
            yield file
    except BlockingIOError:
        raise ChairliftError(f"Another run is writing {path}.") from None
    except OSError as error:
        raise ChairliftError(f"Cannot write {path}: {error.strerror or error}.") from None


@contextlib.contextmanager
def progress_bar(done: int, total: int) -> Iterator[Callable[[], None]]:
    """Without a terminal, a line at each tenth."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, counter = Console(stderr=True), itertools.count(done + 1)

    def advance() -> None:
        bar.update(task, completed=(count := next(counter)))
        if not console.is_terminal and total >= 100 and count % (total // 10) == 0:
            print(f"{count:,} of {total:,}", file=sys.stderr)

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("Generating", total=total, completed=done)
        yield advance
