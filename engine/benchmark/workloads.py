"""The built-in workloads. Prompts are random token ids and each request runs to its length, so work is fixed."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from chairlift.engine.benchmark.traffic import Arrival

FIRST_ID, END_ID = 100, 30_000  # Ordinary tokens in any real vocabulary.


class Job(NamedTuple):
    prompt: list[int]
    max_tokens: int
    at: float = 0.0
    temperature: float = 0.0
    priority: int = 0


@dataclass
class Dice:
    """A seed changes the tokens and the order, and never the lengths."""

    lengths: random.Random
    content: random.Random
    vocab_size: int

    @classmethod
    def of(cls, name: str, seed: int, vocab_size: int) -> "Dice":
        return cls(random.Random(name), random.Random(f"{name}{seed}"), vocab_size)

    def prompt(self, length: int) -> list[int]:
        return [self.content.randrange(FIRST_ID, END_ID) % self.vocab_size for _ in range(length)]


def single(dice: Dice) -> list[Job]:
    """one stream of 256 tokens"""
    return [Job(dice.prompt(32), 256)]


def chat(dice: Dice) -> list[Job]:
    """48 uneven requests at once"""
    jobs = []
    for _ in range(48):
        tokens = dice.prompt(dice.lengths.randint(16, 160))
        output = round(dice.lengths.lognormvariate(mu=4.0, sigma=0.9))
        jobs.append(Job(tokens, max(4, min(output, 320)), temperature=0.7))
    return dice.content.sample(jobs, k=len(jobs))


def few(dice: Dice) -> list[Job]:
    """8 requests at once, of 64 tokens each"""
    return [Job(dice.prompt(dice.lengths.randint(16, 160)), 64, temperature=0.7) for _ in range(8)]


def prompt(dice: Dice) -> list[Job]:
    """one prompt of 1,024 tokens, for the time to its first token"""
    return [Job(dice.prompt(1024), 2)]


def long(dice: Dice) -> list[Job]:
    """two prompts of 2,048 tokens"""
    return [Job(dice.prompt(2048), 64), Job(dice.prompt(2048), 64)]


def prefix(dice: Dice) -> list[Job]:
    """24 requests that share 768 tokens"""
    common = dice.prompt(768)
    return [Job(common + dice.prompt(dice.lengths.randint(8, 32)), 48) for _ in range(24)]


def stall(dice: Dice) -> list[Job]:
    """four streams, which a long prompt joins after a second"""
    return [Job(dice.prompt(16), 200) for _ in range(4)] + [Job(dice.prompt(2048), 1, at=1.0)]


def streams(dice: Dice) -> list[Job]:
    """256 streams of 1,000 tokens; with --device none, it measures everything but the model"""
    return [Job(dice.prompt(16), 1000) for _ in range(256)]


def offline(dice: Dice) -> list[Job]:
    """nano-vllm's 256 requests of 100 to 1,024 tokens in and out, for a GPU"""
    fixed = random.Random(0)
    prompts = [[fixed.randint(0, 10_000) for _ in range(fixed.randint(100, 1024))] for _ in range(256)]
    return [
        Job([token % dice.vocab_size for token in tokens], fixed.randint(100, 1024), temperature=0.6)
        for tokens in prompts
    ]


WORKLOADS: dict[str, Callable[[Dice], list[Job]]] = {
    make.__name__: make for make in (single, few, chat, prompt, long, prefix, stall, streams, offline)
}


def replay(arrivals: list[Arrival], dice: Dice) -> list[Job]:
    return [Job(dice.prompt(one.prompt_tokens), one.output_tokens, one.time, 0.7, one.priority) for one in arrivals]


def poisson(jobs: list[Job], rate: float, dice: Dice) -> list[Job]:
    """The same jobs, arriving at random with this mean rate."""
    time, spread = 0.0, []
    for job in jobs:
        spread.append(job._replace(at=time))
        time += dice.lengths.expovariate(rate)
    return spread
