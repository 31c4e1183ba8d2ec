"""The executor actor: runs every step that it is sent, in order, and reports each result as soon as it is there."""

import asyncio
import contextlib
import time

import torch

from chairlift.actors.runtime.process import Actor, ActorConfig, Log
from chairlift.actors.runtime.process_group import ProcessGroup
from chairlift.actors.runtime.progress import show_progress
from chairlift.actors.runtime.transport import Mailbox
from chairlift.engine.errors import RequestError
from chairlift.engine.messages import AnyMessage, Capacity, Encoded, Failed, Message, Step
from chairlift.engine.runner.model_runner import ModelRunner
from chairlift.engine.runner.startup import choose_device, ignore, start_runner
from chairlift.engine.scheduling.fake_executor import FakeExecutor
from chairlift.kernels.interface import BLOCK_SIZE

STUCK_FACTOR = 6  # A GPU gives no sign of progress within a step, so it gets this many times `hang_seconds`.


def load(orders: ActorConfig, log: Log) -> Actor:
    if orders.settings.device == "none":
        return Actor(lambda post: answer_at_once(post, orders))
    size, on_gpu = orders.settings.tensor_parallel_size, choose_device(orders.settings) == "cuda"
    ranks = ProcessGroup(orders.rank, size, f"{orders.directory}/{orders.epoch}-ranks", on_gpu) if size > 1 else None
    if not on_gpu:
        torch.set_num_threads(1)  # Its pool would only take cores from the kernels' own.
    with contextlib.nullcontext(ignore) if orders.rank else show_progress() as report:
        runner, capacity = start_runner(orders.checkpoint, orders.settings, ranks, report)
    torch.set_num_threads(1)  # On a GPU, only loading had a use for the pool.
    patience = STUCK_FACTOR * orders.settings.hang_seconds
    return Actor(
        lambda post: ExecutorActor(post, runner, None if orders.rank else capacity, patience), runner.kernels.progress
    )


class ExecutorActor:
    def __init__(self, post: Mailbox, runner: ModelRunner, capacity: Capacity | None, patience: float) -> None:
        """Only the first rank has the capacity to announce, and only it answers."""
        self._answers = capacity is not None
        self._post, self._runner, self._patience = post, runner, patience
        self._loop = asyncio.get_running_loop()
        self._polling: asyncio.Handle | None = None
        self._stuck_at = 0.0
        runner.collect(wait=True)  # The last epoch's.
        post.connect("scheduler")
        if capacity:
            post.send("scheduler", capacity)
        post.listen(self._handle)

    def _handle(self, message: AnyMessage) -> None:
        match message:
            case Step():
                self._runner.launch(message)
                self._stuck_at = time.monotonic() + self._patience
                self._report()
            case Encoded():
                self._loop.run_in_executor(None, self._prepare, message).add_done_callback(
                    lambda done: self._post.send(*done.result())
                )

    def _prepare(self, request: Encoded) -> tuple[str, Message]:
        """Compiles its grammar, on a thread, so that streams go on meanwhile."""
        try:
            self._runner.grammars.prepare(request)
        except RequestError as error:
            return "frontend", Failed(request.request, error.as_event(None))
        return "scheduler", request

    def _report(self) -> None:
        """While a GPU is busy this polls through the loop, so that the next step is launched the moment it comes."""
        if self._polling:
            self._polling.cancel()
        if self._post.closed:
            return
        for result in self._runner.collect():
            if self._answers:
                self._post.send("scheduler", result)
        if self._runner.busy:
            if time.monotonic() > self._stuck_at:
                raise TimeoutError
            self._polling = self._loop.call_soon(self._report)


def answer_at_once(post: Mailbox, orders: ActorConfig) -> None:
    """`--device none`: no model runs, so a benchmark measures everything else."""
    checkpoint, (rows, tokens) = orders.checkpoint, orders.settings.batch_limits(on_cpu=False)
    blocks = -(-(orders.settings.kv_cache_tokens or 1 << 20) // BLOCK_SIZE)
    stand_in = FakeExecutor(checkpoint.config.vocab_size // 2)

    def handle(message: AnyMessage) -> None:
        if isinstance(message, Step):
            post.send("scheduler", stand_in.run(message, 0.0, 0.0, time.time()))
        else:
            post.send("scheduler", message)

    post.connect("scheduler")
    post.send("scheduler", Capacity("none", blocks, BLOCK_SIZE, checkpoint.max_model_len, rows, tokens))
    post.listen(handle)
