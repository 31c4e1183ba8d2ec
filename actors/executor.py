"""The executor actor: runs every step that it is sent, in order, and reports each result as soon as it is there."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

import torch

from chairlift.actors.child import Joiner, Log, Orders
from chairlift.actors.transport import Post
from chairlift.engine.messages import AnyMessage, Capacity, Step
from chairlift.engine.model.runner import Launched
from chairlift.engine.model.startup import start_runner
from chairlift.engine.scheduling.stand_in import StandIn
from chairlift.kernels.interface import BLOCK_SIZE


def load(orders: Orders, log: Log) -> Joiner:
    if orders.settings.device == "none":
        return lambda post: answer_at_once(post, orders)
    runner, capacity = start_runner(orders.checkpoint, orders.settings)
    torch.set_num_threads(1)  # From here on, its pool would only take cores from the kernels' own.
    return lambda post: ExecutorActor(post, runner.launch, capacity)


class ExecutorActor:
    def __init__(self, post: Post, launch: Callable[[Step], Launched], capacity: Capacity) -> None:
        self._post, self._launch = post, launch
        self._launched: deque[Launched] = deque()
        post.connect("scheduler")
        post.send("scheduler", capacity)
        post.listen(self._handle)

    def _handle(self, message: AnyMessage) -> None:
        if isinstance(message, Step):
            self._launched.append(self._launch(message))
            if len(self._launched) == 1:
                self._report()

    def _report(self) -> None:
        """While a GPU is busy this polls through the loop, so that the next step is launched the moment it comes."""
        while self._launched and self._launched[0].done():
            self._post.send("scheduler", self._launched.popleft().result())
        if self._launched:
            asyncio.get_running_loop().call_soon(self._report)


def answer_at_once(post: Post, orders: Orders) -> None:
    """`--device none`: no model runs, so a benchmark measures everything else."""
    checkpoint, (rows, tokens) = orders.checkpoint, orders.settings.batch_limits(on_cpu=False)
    blocks = -(-(orders.settings.kv_cache_tokens or 1 << 20) // BLOCK_SIZE)
    stand_in = StandIn(checkpoint.config.vocab_size // 2)

    def handle(message: AnyMessage) -> None:
        if isinstance(message, Step):
            post.send("scheduler", stand_in.run(message, 0.0, 0.0, time.time()))

    post.connect("scheduler")
    post.send("scheduler", Capacity("none", blocks, BLOCK_SIZE, checkpoint.max_model_len, rows, tokens))
    post.listen(handle)
