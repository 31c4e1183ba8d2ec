"""The scheduler's side of the actors' protocol. It is handed the time and a way to send, and has no socket."""

from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from chairlift.engine.encoded import PackedRequest
from chairlift.engine.errors import RequestError, as_request_error
from chairlift.engine.messages import (
    NO_REQUEST,
    Abort,
    AdapterLoaded,
    AnyMessage,
    Delivered,
    Failed,
    Generated,
    GrammarLoaded,
    Replay,
    Running,
    StepResult,
)
from chairlift.engine.scheduling.replay_buffer import ReplayBuffer
from chairlift.engine.scheduling.scheduler import Scheduler

UNREADABLE_ADAPTER = RequestError("The adapter could not be read. The server's console has the reason.", "internal")


class Outbox(Protocol):
    encode: Callable[[AnyMessage], bytes]

    def send(self, name: str, message: AnyMessage) -> None: ...

    def send_encoded(self, name: str, frame: bytes) -> None: ...


class SchedulerService:
    def __init__(self, scheduler: Scheduler, outbox: Outbox, executors: list[str], mark: Callable[[int], None]) -> None:
        """`mark` is told which new request is being queued, so that a crash can be blamed on it."""
        self._mark = mark
        self.scheduler = scheduler
        self._outbox = outbox
        self._executors = executors
        self._replay_buffer = ReplayBuffer(outbox.encode)
        self._aborted: list[int] = []
        self._load_outcomes: defaultdict[str, list[bool]] = defaultdict(list)  # By adapter, from each executor.

    def handle(self, message: AnyMessage, now: float) -> None:
        match message:
            case StepResult():
                generated = self.scheduler.commit(message, now)
                if generated.requests or generated.pooled or generated.failed:
                    self._send_generated(generated)
            case PackedRequest():
                self._add(message, now)
            case Abort(requests, reason):
                ended = [request for request in requests if self.scheduler.finish(request, reason)]
                self._aborted += ended
            case GrammarLoaded(request):
                self.scheduler.grammar_loaded(request)
            case Failed(request):  # Its grammar.
                if self.scheduler.finish(request, "error"):
                    self._send_generated(Generated(failed=[message]))
                self.scheduler.waiting.grammar_answered(request)
            case AdapterLoaded():
                self._note_adapter(message)
            case Delivered(serial):
                self._replay_buffer.forget_through(serial)
            case Replay():
                self._replay_buffer.forget_through(message.serial)
                self._outbox.send("detokenizer", message)
                for frame in self._replay_buffer.frames:
                    self._outbox.send_encoded("detokenizer", frame)

    def send_steps(self, now: float) -> None:
        """Call it after each run of messages, and when the scheduler is due."""
        if self._aborted:
            self._send_generated(Generated(aborted=self._aborted))
            self._aborted = []
        while not self._replay_buffer.is_full and (step := self.scheduler.schedule(now)):
            if step.new_requests:  # First, in case the step is the executor's last.
                self._outbox.send("frontend", Running([new.request for new in step.new_requests]))
            for executor in self._executors:
                self._outbox.send(executor, step)
        for message in self.scheduler.waiting.grammar_messages(now):
            self._outbox.send(self._executors[0], message)  # The one that samples.
        for load in self.scheduler.adapter_slots.take_messages():
            for executor in self._executors:
                self._outbox.send(executor, load)

    def _add(self, request: PackedRequest, now: float) -> None:
        number = request.request + min(request.outputs)
        self._mark(number)
        try:
            self.scheduler.add(request, now)
        except Exception as error:
            failure = as_request_error(error, "scheduler", request.request).as_event(None)
            self._outbox.send("frontend", Failed(number, failure))
        self._mark(NO_REQUEST)

    def _note_adapter(self, message: AdapterLoaded) -> None:
        """With tensor parallelism, an adapter is ready once every rank has read its shard."""
        self._load_outcomes[message.folder].append(message.succeeded)
        if len(self._load_outcomes[message.folder]) < len(self._executors):
            return
        succeeded = all(self._load_outcomes.pop(message.folder))
        self.scheduler.adapter_slots.finish_loading(message.folder, succeeded)
        if not succeeded:
            requests = self.scheduler.waiting_for(message.folder)
            for request in requests:
                self.scheduler.finish(request, "error")
            failure = UNREADABLE_ADAPTER.as_event(None)
            self._send_generated(Generated(failed=[Failed(request, failure) for request in requests]))

    def _send_generated(self, generated: Generated) -> None:
        self._outbox.send_encoded("detokenizer", self._replay_buffer.append(generated))
