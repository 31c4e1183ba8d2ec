"""The progress bar of `generate_many` and of `chairlift batch`."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(total: int, done: int = 0, wanted: bool = True) -> Iterator[Callable[[], None]]:
    """Gives a function that counts one more. The bar is drawn only on a terminal."""
    from rich.console import Console  # Slow to import, and most calls do not need it.
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not (wanted and console.is_terminal)) as bar:
        task = bar.add_task("Generating", total=total, completed=done)
        yield lambda: bar.advance(task)
