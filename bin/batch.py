"""`chairlift batch`: answers each line of an input file, and resumes from the results of an earlier run."""

import contextlib
import fcntl
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Annotated

import typer
import uvloop

from chairlift.actors.client.bulk import progress_bar
from chairlift.actors.client.clients import AsyncClient, Client
from chairlift.bin.batch_runner import BatchRun
from chairlift.bin.flags import Connect, Flags, Model, model_option, open_client, sampling_flags
from chairlift.bin.terminal import say
from chairlift.engine.api.batch_files import (
    CHAT_ROUTE,
    EMBEDDINGS_ROUTE,
    TEXT_ROUTE,
    Line,
    check_layout,
    holds_requests,
    read_lines,
)
from chairlift.engine.api.batch_results import Results
from chairlift.engine.errors import ChairliftError


@sampling_flags
def batch(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(metavar="IN", help="OpenAI batch JSON Lines, or one prompt a line.")],
    output: Annotated[
        Path, typer.Argument(metavar="OUT", help="Results, in order. A rerun does only what is missing.")
    ],
    chat: Annotated[bool, typer.Option("--chat", help="Send each plain prompt as a user's message.")] = False,
    keep_results: Annotated[
        bool, typer.Option("--keep-results", help="Keep the answers in OUT even if the model has changed since.")
    ] = False,
    connect: Connect = None,
    model: Model = None,
    *,
    sampling: Flags,
) -> None:
    """Answer every line of a file."""
    first_line, total = first_line_and_count(source)
    check_layout(source.name, first_line)
    model_choice = model_option(connect, model)
    with open_client(connect, model, context.obj) as client, open_results(output) as file:
        info = client.info(model_choice.get("model"))
        digests = served_digests(client)
        defaults = sampling | model_choice
        if holds_requests(source.name, first_line):
            prompt_route = None  # Each line names its own API route.
        elif info.task == "embed":
            prompt_route = EMBEDDINGS_ROUTE
        else:
            prompt_route = CHAT_ROUTE if chat else TEXT_ROUTE
            defaults = {"max_tokens": sys.maxsize} | defaults
        model_name = model_choice.get("model", info.model)  # For an adapter, `info` names only its base model.
        # These are hashed with each line, so that an earlier result is reused only if they have not changed.
        digest_inputs = (model_name, prompt_route, sorted(sampling.items()))

        def lines() -> Iterator[Line]:
            with open_source(source) as text:
                yield from read_lines(text, digest_inputs)

        def write(line: Line, result: bytes) -> None:
            results.append(line, result)
            advance()

        async def run() -> None:
            async with AsyncClient(client.endpoint) as async_client:
                await BatchRun(async_client, prompt_route, defaults, digests, say).run(results.to_run(lines()), write)

        results = Results(file, output, lines(), None if keep_results else set(digests.values()))
        done_earlier = results.done
        with show_progress(done_earlier, total) as advance:
            uvloop.run(run())
        results.finish(lines())
    say(summary(results, output, total, done_earlier))


def served_digests(client: Client) -> dict[str, str]:
    """The hash that identifies each served model's or adapter's weights, by name. Waits for models that are loading."""
    engines = [client.info(name) for name, state in client.health().models.items() if state != "failed"]
    return {name: digest for engine in engines for name, digest in engine.digests.items()}


def summary(results: Results, output: Path, total: int, done_earlier: int) -> str:
    earlier = f" ({done_earlier:,} from an earlier run)" if done_earlier else ""
    text = f"{total:,} results are in {output}{earlier}. {results.failed:,} of them are errors."
    if unchecked := results.without_digest_count:
        text += f" {unchecked:,} earlier results do not record their weights, so those were not checked."
    if results.superseded:
        text += f" {results.superseded:,} earlier results of lines that have changed are in {results.superseded_path}."
    return text


def open_source(path: Path) -> IO[str]:
    """Invalid UTF-8 does not raise here, so that only the line that holds it gets an error as its result."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def first_line_and_count(path: Path) -> tuple[str, int]:
    if not path.is_file():
        raise ChairliftError(f"{path} is not a file. The input is read more than once, so it cannot be a pipe.")
    with open_source(path) as file:
        lines = read_lines(file, None)
        first = next(lines, None)
        if first is None:
            raise ChairliftError(f"{path} is empty.")
        if "\0" in first.text:
            raise ChairliftError(f"{path} is not UTF-8 text. Save it as UTF-8.")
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
def show_progress(done: int, total: int) -> Iterator[Callable[[], None]]:
    """Shows a bar on a terminal. Without a terminal, prints a line after each tenth of the work."""
    counter = itertools.count(done + 1)
    prints_lines = total >= 100 and not sys.stderr.isatty()

    def advance() -> None:
        advance_bar()
        count = next(counter)
        if prints_lines and count % (total // 10) == 0:
            say(f"{count:,} of {total:,}")

    with progress_bar(total, done) as advance_bar:
        yield advance
