"""`chairlift demo`"""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Annotated

import typer
import uvloop
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from chairlift.actors.client.clients import AsyncClient
from chairlift.actors.client.launch import launch
from chairlift.bin.flags import Flags, engine_flags
from chairlift.bin.terminal import print_figures, printable
from chairlift.engine.settings import DEFAULT_MODEL
from chairlift.engine.tracing.statistics import Timing, summarise_timings

QUESTIONS = [  # Seconds after the start, the most tokens, and the question.
    (0.0, 260, "Write a story about a mountain goat who learns to ski."),
    (0.0, 24, "What is the capital of France?"),
    (0.4, 160, "Explain how a chairlift works."),
    (0.9, 90, "Write a short poem about snow."),
    (1.3, 200, "Write a Python function that checks whether a number is prime."),
    (1.8, 32, "Name three colours of the rainbow."),
    (2.2, 140, "Why is the sky blue?"),
    (2.7, 60, "Give me one tip for sleeping better."),
    (3.1, 150, "How do I make pancakes?"),
    (3.6, 40, "Say good morning in Spanish."),
    (4.0, 120, "What should I pack for a winter hike?"),
    (4.5, 70, "Describe the Moon in two sentences."),
]


@dataclass
class Rider:
    number: int
    question: str
    max_tokens: int
    timing: Timing
    state: str = ""
    answer: str = ""


@engine_flags
def demo(
    model: Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")] = DEFAULT_MODEL, *, engine: Flags
) -> None:
    """Start an engine, and watch a dozen chat requests join and leave its batch."""
    print(f"Starting {printable(model)}. A first start also downloads it and compiles kernels.", flush=True)
    began = time.perf_counter()
    with launch(model, **engine) as client:
        info = client.info()
        print(
            f"Ready on {info.device} after {time.perf_counter() - began:.1f} s. Kernels: {info.kernels or 'none'}.\n",
            flush=True,
        )
        riders = [Rider(number, text, most, Timing(at)) for number, (at, most, text) in enumerate(QUESTIONS, 1)]
        seconds = uvloop.run(Ride(riders).run(client.endpoint))
    figures = summarise_timings([rider.timing for rider in riders], seconds)
    print()
    print_figures([{name: value for name, value in figures.items() if name not in ("failed", "first_error")}])
    print(f"\nTo see every step: chairlift trace {printable(info.log)} --html trace.html")


class Ride:
    def __init__(self, riders: list[Rider]) -> None:
        self._riders, self._console = riders, Console()
        self._start = time.perf_counter()

    async def run(self, endpoint: str) -> float:
        live = Live(console=self._console, get_renderable=self._table, refresh_per_second=8)
        with live if self._console.is_terminal else contextlib.nullcontext():
            async with AsyncClient(endpoint) as client:
                await asyncio.gather(*(self._ask(client, rider) for rider in self._riders))
            return self._now()

    async def _ask(self, client: AsyncClient, rider: Rider) -> None:
        await asyncio.sleep(rider.timing.sent - self._now())
        rider.state = "waiting"
        messages = [{"role": "user", "content": rider.question}]
        async for delta in client.stream(messages, max_tokens=rider.max_tokens, temperature=0.3, seed=rider.number):
            rider.timing.deltas.append(self._now())
            rider.timing.tokens += len(delta.token_ids)
            rider.answer += delta.text
            if rider.state == "waiting":
                self._change(rider, "riding", f"joins   {rider.question}")
        self._change(rider, "done", f"leaves  {rider.timing.tokens} tokens: {one_line(rider.answer)}")

    def _change(self, rider: Rider, state: str, news: str) -> None:
        rider.state = state
        if not self._console.is_terminal:
            print(f"{self._now():5.1f} s  batch of {self._riding():2}  #{rider.number:<2} {news}", flush=True)

    def _table(self) -> Table:
        question_width = min(36, self._console.width // 4)
        answer_width = max(10, self._console.width - question_width - 25)
        table = Table(
            Column("#", justify="right", width=2), Column("question", width=question_width, no_wrap=True),
            Column("", width=7), Column("tokens", justify="right", width=6),
            Column("answer", width=answer_width, no_wrap=True),
            box=None, pad_edge=False, caption_justify="left",
            caption=f"{self._now():.1f} s   in the batch: {'●' * self._riding() or 'nobody'}",
        )  # fmt: skip
        for rider in self._riders:
            answer = one_line(rider.answer)
            table.add_row(
                str(rider.number), rider.question, rider.state, str(rider.timing.tokens or ""),
                Text(answer if rider.state == "done" else answer[-answer_width:]),
                style={"": "dim", "waiting": "yellow", "riding": "green"}.get(rider.state),
            )  # fmt: skip
        return table

    def _riding(self) -> int:
        return sum(rider.state == "riding" for rider in self._riders)

    def _now(self) -> float:
        return time.perf_counter() - self._start


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))
