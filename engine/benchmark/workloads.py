"""The built-in workloads. Prompts are random and each request runs to `max_tokens`, so the work is fixed.

A workload is a function in WORKLOADS. Its docstring is its description in `chairlift bench --help`.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from chairlift.engine.benchmark.conversations import Conversation, ConversationMaker
from chairlift.engine.benchmark.traffic import Arrival

ORDINARY_IDS = range(100, 30_000)  # No real vocabulary has special tokens in this range.
CHAT_TEMPERATURE = 0.7


class Job(NamedTuple):
    """One request of a workload."""

    prompt: list[int]
    max_tokens: int
    at: float = 0.0  # When it is sent, in seconds from the start.
    temperature: float = 0.0
    priority: int = 0
    cached_tokens: int = 0  # This many of the prompt's first tokens are put in the prefix cache before timing starts.


Workload = Sequence[Job | Conversation]


@dataclass
class WorkloadRng:
    """`content` draws tokens and their order, and depends on the seed. `lengths` does not, so the work is fixed."""

    lengths: random.Random
    content: random.Random
    vocab_size: int

    @classmethod
    def of(cls, name: str, seed: int, vocab_size: int) -> "WorkloadRng":
        return cls(lengths=random.Random(name), content=random.Random(f"{name}{seed}"), vocab_size=vocab_size)

    def prompt(self, length: int) -> list[int]:
        return [self.content.choice(ORDINARY_IDS) % self.vocab_size for _ in range(length)]


def single(rng: WorkloadRng) -> list[Job]:
    """one stream of 256 tokens"""
    return [Job(rng.prompt(32), 256)]


def chat(rng: WorkloadRng) -> list[Job]:
    """48 uneven requests at once"""
    jobs = []
    for _ in range(48):
        tokens = rng.prompt(rng.lengths.randint(16, 160))
        output = round(rng.lengths.lognormvariate(mu=4.0, sigma=0.9))
        jobs.append(Job(tokens, max(4, min(output, 320)), temperature=CHAT_TEMPERATURE))
    return rng.content.sample(jobs, k=len(jobs))


def few(rng: WorkloadRng) -> list[Job]:
    """8 requests at once, of 64 tokens each"""
    return [Job(rng.prompt(rng.lengths.randint(16, 160)), 64, temperature=CHAT_TEMPERATURE) for _ in range(8)]


def prompt(rng: WorkloadRng) -> list[Job]:
    """one prompt of 1,024 tokens, for the time to its first token"""
    return [Job(rng.prompt(1024), 2)]


def long(rng: WorkloadRng) -> list[Job]:
    """two prompts of 2,048 tokens"""
    return [Job(rng.prompt(2048), 64), Job(rng.prompt(2048), 64)]


def prefix(rng: WorkloadRng) -> list[Job]:
    """24 requests that share 768 tokens"""
    common = rng.prompt(768)
    return [Job(common + rng.prompt(rng.lengths.randint(8, 32)), 48) for _ in range(24)]


def deep(rng: WorkloadRng) -> list[Job]:
    """one prompt of 6,000 tokens"""
    return [Job(rng.prompt(6000), 48)]


def shared(rng: WorkloadRng) -> list[Job]:
    """8 streams that continue one cached prompt of 2,048 tokens"""
    common = rng.prompt(2048)
    return [Job(common + rng.prompt(4), 48, temperature=CHAT_TEMPERATURE, cached_tokens=len(common)) for _ in range(8)]


def agent(rng: WorkloadRng) -> list[Conversation]:
    """4 chats of 6 turns that share 2,000 tokens of system prompt and tools; a turn adds a call and its result"""
    maker = ConversationMaker(rng.lengths, rng.content)
    return [maker.conversation(turns=6) for _ in range(4)]


def stall(rng: WorkloadRng) -> list[Job]:
    """four streams, which a long prompt joins after a second"""
    running = [Job(rng.prompt(16), 200) for _ in range(4)]
    return [*running, Job(rng.prompt(2048), 1, at=1.0)]


def streams(rng: WorkloadRng) -> list[Job]:
    """256 streams of 1,000 tokens; with --device none, it measures everything but the model"""
    return [Job(rng.prompt(16), 1000) for _ in range(256)]


def offline(rng: WorkloadRng) -> list[Job]:
    """nano-vllm's 256 requests of 100 to 1,024 tokens in and out, for a GPU"""
    fixed_rng = random.Random(0)
    prompts = []
    for _ in range(256):
        length = fixed_rng.randint(100, 1024)
        prompts.append([fixed_rng.randint(0, 10_000) % rng.vocab_size for _ in range(length)])
    return [Job(tokens, fixed_rng.randint(100, 1024), temperature=0.6) for tokens in prompts]


WORKLOADS: dict[str, Callable[[WorkloadRng], Workload]] = {
    make.__name__: make
    for make in (single, few, chat, prompt, long, deep, prefix, shared, agent, stall, streams, offline)
}


def cache_filling_jobs(jobs: Workload) -> list[Job]:
    """One request for each distinct prefix that the jobs expect to find in the prefix cache."""
    prefixes = {tuple(job.prompt[: job.cached_tokens]) for job in jobs if isinstance(job, Job) and job.cached_tokens}
    return [Job(list(tokens), max_tokens=1) for tokens in prefixes]


def replay(arrivals: list[Arrival], rng: WorkloadRng) -> list[Job]:
    """Recorded traffic, with random tokens."""
    return [
        Job(
            prompt=rng.prompt(arrival.prompt_tokens),
            max_tokens=arrival.output_tokens,
            at=arrival.time,
            temperature=CHAT_TEMPERATURE,
            priority=arrival.priority,
        )
        for arrival in arrivals
    ]


def poisson(jobs: Workload, rate: float, rng: WorkloadRng) -> Workload:
    """The same jobs, arriving as a Poisson process with this mean rate."""
    time = 0.0
    timed_jobs = []
    for job in jobs:
        timed_jobs.append(job._replace(at=time))
        time += rng.lengths.expovariate(rate)
    return timed_jobs
