"""`chairlift demo`"""

import asyncio
import contextlib
import enum
import time
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import typer
import uvloop
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from chairlift.actors.client.clients import AsyncClient
from chairlift.actors.client.launch import launch
from chairlift.bin.flags import MODEL_FORMS
from chairlift.bin.terminal import print_statistics, printable
from chairlift.engine.disk_cache.location import temporary_cache
from chairlift.engine.settings import DEFAULT_MODEL
from chairlift.engine.tracing.statistics import Timing, summarise_timings


class Question(NamedTuple):
    at: float  # Seconds after the start.
    max_tokens: int
    text: str


QUESTIONS = [
    Question(0.0, 260, "Write a story about a mountain goat who learns to ski."),
    Question(0.0, 24, "What is the capital of France?"),
    Question(0.4, 160, "Explain how a chairlift works."),
    Question(0.9, 90, "Write a short poem about snow."),
    Question(1.3, 200, "Write a Python function that checks whether a number is prime."),
    Question(1.8, 32, "Name three colours of the rainbow."),
    Question(2.2, 140, "Why is the sky blue?"),
    Question(2.7, 60, "Give me one tip for sleeping better."),
    Question(3.1, 150, "How do I make pancakes?"),
    Question(3.6, 40, "Say good morning in Spanish."),
    Question(4.0, 120, "What should I pack for a winter hike?"),
    Question(4.5, 70, "Describe the Moon in two sentences."),
]
TEMPERATURE = 0.3
OTHER_COLUMNS_WIDTH = 25  # The width of the table without its question and answer columns.


class DemoStatus(enum.Enum):
    """The values are shown in the table."""

    UNSENT = ""
    WAITING = "waiting"
    RUNNING = "riding"  # In the batch, as on a chairlift.
    DONE = "done"


STYLES = {DemoStatus.UNSENT: "dim", DemoStatus.WAITING: "yellow", DemoStatus.RUNNING: "green", DemoStatus.DONE: None}


@dataclass
class DemoRequest:
    number: int
    question: Question
    timing: Timing
    status: DemoStatus = DemoStatus.UNSENT
    answer: str = ""


def demo(
    context: typer.Context, model: Annotated[str, typer.Option(help=f"The model: {MODEL_FORMS}.")] = DEFAULT_MODEL
) -> None:
    """Start an engine, and watch a dozen chat requests join and leave its batch."""
    print(f"Starting {printable(model)}. A first start also downloads it and compiles kernels.", flush=True)
    began = time.perf_counter()
    # `context.obj` holds the engine flags from the command line.
    with temporary_cache() as empty_disk_cache, launch(model, **empty_disk_cache | context.obj) as client:
        info = client.info()
        start_seconds = time.perf_counter() - began
        print(f"Ready on {info.device} after {start_seconds:.1f} s. Kernels: {info.kernels or 'none'}.\n", flush=True)
        requests = [DemoRequest(number, each, Timing(sent=each.at)) for number, each in enumerate(QUESTIONS, 1)]
        seconds = uvloop.run(Demo(requests).run(client.endpoint))
    statistics = summarise_timings([request.timing for request in requests], seconds)
    del statistics["failed"], statistics["first_error"]  # A failure would have ended the demo.
    print()
    print_statistics([statistics])
    print(f"\nTo see every step: chairlift trace {printable(info.log)} --html trace.html")


class Demo:
    """Redraws a table on a terminal. If output is piped, prints a line whenever a request joins or leaves the batch."""

    def __init__(self, requests: list[DemoRequest]) -> None:
        self._requests = requests
        self._console = Console()
        self._start = time.perf_counter()

    async def run(self, endpoint: str) -> float:
        """Returns how many seconds the demo took."""
        with contextlib.ExitStack() as stack:
            if self._console.is_terminal:
                stack.enter_context(Live(console=self._console, get_renderable=self._table, refresh_per_second=8))
            async with AsyncClient(endpoint) as client:
                await asyncio.gather(*(self._ask(client, request) for request in self._requests))
            return self._now()

    async def _ask(self, client: AsyncClient, request: DemoRequest) -> None:
        question = request.question
        await asyncio.sleep(question.at - self._now())
        request.status = DemoStatus.WAITING
        messages = [{"role": "user", "content": question.text}]
        deltas = client.stream(messages, max_tokens=question.max_tokens, temperature=TEMPERATURE, seed=request.number)
        async for delta in deltas:
            request.timing.delta_times.append(self._now())
            request.timing.tokens += len(delta.token_ids)
            request.answer += delta.text
            if request.status is DemoStatus.WAITING:
                request.status = DemoStatus.RUNNING
                self._print_change(request, f"joins   {question.text}")
        request.status = DemoStatus.DONE
        self._print_change(request, f"leaves  {request.timing.tokens} tokens: {one_line(request.answer)}")

    def _print_change(self, request: DemoRequest, change: str) -> None:
        if not self._console.is_terminal:
            print(f"{self._now():5.1f} s  batch of {self._batch_size():2}  #{request.number:<2} {change}", flush=True)

    def _table(self) -> Table:
        question_width = min(36, self._console.width // 4)
        answer_width = max(10, self._console.width - question_width - OTHER_COLUMNS_WIDTH)
        table = Table(
            Column("#", justify="right", width=2),
            Column("question", width=question_width, no_wrap=True),
            Column("", width=7),
            Column("tokens", justify="right", width=6),
            Column("answer", width=answer_width, no_wrap=True),
            box=None,
            pad_edge=False,
            caption=f"{self._now():.1f} s   in the batch: {'●' * self._batch_size() or 'nobody'}",
            caption_justify="left",
        )
        for request in self._requests:
            answer = one_line(request.answer)
            if request.status is not DemoStatus.DONE:
                answer = answer[-answer_width:]  # The answer scrolls while it grows.
            table.add_row(
                str(request.number),
                request.question.text,
                request.status.value,
                str(request.timing.tokens or ""),
                Text(answer),
                style=STYLES[request.status],
            )
        return table

    def _batch_size(self) -> int:
        return len([request for request in self._requests if request.status is DemoStatus.RUNNING])

    def _now(self) -> float:
        return time.perf_counter() - self._start


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))
