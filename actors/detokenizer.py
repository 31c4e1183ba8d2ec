"""The detokenizer's process, or actor: turns each step's tokens into text, and stops requests at their stop strings."""

import asyncio
import time
from collections.abc import Callable

from chairlift.actors.runtime.process import Actor, ActorConfig, Log
from chairlift.actors.runtime.transport import TURN_SECONDS, Mailbox
from chairlift.actors.runtime.work_marker import marker_setter
from chairlift.engine.messages import AnyMessage, Generated, StartDetokenizer
from chairlift.engine.text.detokenizer import Detokenizer
from chairlift.engine.text.vocabulary import Vocabulary, load_tokenizer


def start(config: ActorConfig, log: Log) -> Actor:
    vocabulary = Vocabulary(load_tokenizer(config.checkpoint.tokenizer_path))
    mark = marker_setter(config.work_marker, "detokenizer")  # Notes the current request, to blame it for a crash.
    return Actor(lambda mailbox: DetokenizerActor(mailbox, lambda message: Detokenizer(message, vocabulary, log, mark)))


class DetokenizerActor:
    def __init__(self, mailbox: Mailbox, make_detokenizer: Callable[[StartDetokenizer], Detokenizer]) -> None:
        self._mailbox = mailbox
        self._make_detokenizer = make_detokenizer
        # None until `StartDetokenizer` arrives. Earlier messages were meant for the process that this one replaces.
        self._detokenizer: Detokenizer | None = None
        self._scheduled_work: asyncio.Handle | None = None
        mailbox.listen(self._handle, self._work)

    def _handle(self, message: AnyMessage) -> None:
        match message:
            case Generated() if self._detokenizer:
                self._detokenizer.take(message)
            case StartDetokenizer():
                self._detokenizer = self._make_detokenizer(message)

    def _work(self) -> None:
        """Runs whenever the mailbox is drained. Decodes for one time slice, and reschedules itself if work is left."""
        if self._scheduled_work:
            self._scheduled_work.cancel()
            self._scheduled_work = None
        detokenizer = self._detokenizer
        if detokenizer is None or self._mailbox.closed:
            return
        deadline = time.perf_counter() + TURN_SECONDS
        while detokenizer.has_work and time.perf_counter() < deadline:
            detokenizer.work()
        self._mailbox.send("frontend", detokenizer.flush())
        if detokenizer.has_work:
            self._scheduled_work = asyncio.get_running_loop().call_soon(self._work)
