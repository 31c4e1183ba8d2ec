"""For jobs of many requests: embedding or reranking texts, retrying when the queue is full, and showing progress."""

import asyncio
import contextlib
import functools
from array import array
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from typing import Any, TypedDict, TypeVar

from chairlift.engine.api.fields import with_field_renamed
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Accepted, Delta

TEXTS_AT_ONCE = 512
RETRY_SECONDS = 0.25
T = TypeVar("T")


class PoolingOptions(TypedDict, total=False):
    """The keywords that the two pooling tasks, `embed` and `rerank`, share. `docs/embeddings.md` explains each."""

    model: str | None
    instruction: str | None
    truncate_prompt_tokens: int | None
    truncation: bool | None
    truncation_side: str | None
    use_activation: bool | None
    priority: int | None
    deadline_seconds: float | None
    cache_salt: str | None
    request_id: str | None


class EmbedOptions(PoolingOptions, total=False):
    dimensions: int | None
    add_special_tokens: bool | None
    input_type: str | None


class RerankOptions(PoolingOptions, total=False):
    max_tokens_per_query: int | None
    max_tokens_per_doc: int | None


async def embed_or_score_each(
    request_events: Callable[..., AsyncGenerator[Accepted | Delta]],
    field: str,
    texts: Iterable[Any],
    options: dict[str, Any],
) -> list[list[float]]:
    """Embeds or scores each text in its own request. The first error aborts the rest, and names `field[index]`.

    `request_events` is `AsyncClient.events`. `field` is the name of the caller's argument that holds the texts.
    """
    if isinstance(texts, str):
        raise RequestError.invalid(field, "it is one string, not a list of them")
    texts = list(texts)
    results: dict[int, list[float]] = {}

    async def pool(text: Any) -> list[float]:
        async with contextlib.aclosing(request_events(text, **options)) as stream:
            pooled = [event.pooled async for event in stream if type(event) is Delta]
        return array("f", pooled[0]).tolist()

    async def worker(pending: Iterator[tuple[int, Any]]) -> None:
        for index, text in pending:
            try:
                results[index] = await retry_while_overloaded(functools.partial(pool, text))
            except RequestError as error:
                raise with_field_renamed(error, {"prompt": f"{field}[{index}]"}) from None

    pending = enumerate(texts)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(len(texts), TEXTS_AT_ONCE)):
                group.create_task(worker(pending))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[index] for index in range(len(texts))]


async def retry_while_overloaded(
    attempt: Callable[[], Awaitable[T]], on_refusal: Callable[[RequestError, float], None] | None = None
) -> T:
    """Retries until the queue has room. `on_refusal` gets each refusal, and the seconds waited so far."""
    waited = 0.0
    while True:
        try:
            return await attempt()
        except RequestError as error:
            if error.code != "overloaded":
                raise
            if on_refusal:
                on_refusal(error, waited)
        await asyncio.sleep(RETRY_SECONDS)
        waited += RETRY_SECONDS


@contextlib.contextmanager
def progress_bar(total: int, done: int = 0, is_enabled: bool = True) -> Iterator[Callable[[], None]]:
    """Yields a function that advances the bar by one. The bar is drawn only on a terminal."""
    from rich.console import Console  # Slow to import, and most calls do not need it.
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not (is_enabled and console.is_terminal)) as bar:
        task = bar.add_task("Generating", total=total, completed=done)
        yield lambda: bar.advance(task)
