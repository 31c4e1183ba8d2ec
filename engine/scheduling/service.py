"""Handles the scheduler's messages to and from the other processes. Its caller supplies the time and does the I/O."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Protocol

from chairlift.engine.disk_messages import BlocksRead, BlocksWritten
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
    ImageLoaded,
    Running,
    StartDetokenizer,
    StepResult,
)
from chairlift.engine.scheduling.scheduler import Scheduler

MAX_REPLAY_BYTES = 64 << 20


class Sender(Protocol):
    encode: Callable[[AnyMessage], bytes]

    def send(self, name: str, message: AnyMessage) -> None: ...

    def send_encoded(self, name: str, frame: bytes) -> None: ...


class ReplayBuffer:
    """Numbers each message to the detokenizer, and keeps the message in case the detokenizer restarts.

    The detokenizer passes the output on to the frontend, whose `Delivered` says which messages may be forgotten.
    """

    def __init__(self, encode: Callable[[Generated], bytes]) -> None:
        self.frames: deque[bytes] = deque()
        self._encode = encode
        self._last_serial = 0
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        """A full buffer means that the frontend is not taking the tokens, so the steps must wait."""
        return self._bytes > MAX_REPLAY_BYTES

    def append(self, generated: Generated) -> bytes:
        self._last_serial += 1
        generated.serial = self._last_serial
        frame = self._encode(generated)
        self.frames.append(frame)
        self._bytes += len(frame)
        return frame

    def forget_through(self, serial: int) -> None:
        while len(self.frames) > self._last_serial - serial:
            self._bytes -= len(self.frames.popleft())


class SchedulerService:
    def __init__(self, scheduler: Scheduler, sender: Sender, executors: list[str], mark: Callable[[int], None]) -> None:
        """`mark` is given the id of each request while it is being queued, so a crash can be blamed on that request."""
        self._mark_request = mark
        self.scheduler = scheduler
        self._sender = sender
        self._executors = executors
        self._replay_buffer = ReplayBuffer(sender.encode)
        self._aborted: list[int] = []
        # The executors' answers so far, by an adapter's path or by an image's slot.
        self._load_outcomes: defaultdict[str | int, list[bool]] = defaultdict(list)

    def handle(self, message: AnyMessage, now: float) -> None:
        match message:
            case StepResult():
                generated = self.scheduler.commit(message, now)
                if generated.requests or generated.pooled or generated.failed:
                    self._send_generated(generated)
            case PackedRequest():
                self._add(message, now)
            case Abort(requests, reason):
                self._aborted += [request for request in requests if self.scheduler.finish(request, reason)]
            case GrammarLoaded(request):
                self.scheduler.grammar_loaded(request)
            case Failed(request):  # The executor could not compile the sequence's grammar.
                if self.scheduler.finish(request, "error"):
                    self._send_generated(Generated(failed=[message]))
                self.scheduler.grammars.finish_loading(request)
            case AdapterLoaded(path, succeeded):
                if (outcome := self._outcome_on_all_ranks(path, succeeded)) is not None:
                    self.scheduler.adapter_slots.finish_loading(path, outcome)
                    if not outcome:
                        self._fail(self.scheduler.waiting_for(path), "The adapter could not be read.")
            case ImageLoaded(slot, succeeded):
                if (outcome := self._outcome_on_all_ranks(slot, succeeded)) is not None:
                    self._fail(self.scheduler.image_loaded(slot, outcome), "An image could not be decoded.")
            case BlocksRead() | BlocksWritten() if self.scheduler.disk:
                self.scheduler.disk.handle(message)
            case Delivered(serial):
                self._replay_buffer.forget_through(serial)
            case StartDetokenizer():
                self._replay_buffer.forget_through(message.serial)
                self._sender.send("detokenizer", message)
                for frame in self._replay_buffer.frames:
                    self._sender.send_encoded("detokenizer", frame)

    def send_steps(self, now: float) -> None:
        """Call this method after each batch of messages, and at `Scheduler.due`, when the next step may be planned."""
        if self._aborted:
            self._send_generated(Generated(aborted=self._aborted))
            self._aborted = []
        disk = self.scheduler.disk
        while not self._replay_buffer.is_full and (step := self.scheduler.schedule(now)):
            if step.new_requests:  # If the step crashes the executor, the frontend then suspects these requests.
                self._sender.send("frontend", Running([new.request for new in step.new_requests]))
            self._send_to_executors([*disk.commands_before_step(), step] if disk else [step])
        if disk:
            self._send_to_executors(disk.commands_after_steps())
        for message in self.scheduler.grammars.take_messages(now):
            self._sender.send(self._executors[0], message)  # Only the first rank samples.
        image_loads = self.scheduler.images.take_messages() if self.scheduler.images else []
        self._send_to_executors([*self.scheduler.adapter_slots.take_messages(), *image_loads])

    def _send_to_executors(self, messages: Iterable[AnyMessage]) -> None:
        for message in messages:
            for executor in self._executors:
                self._sender.send(executor, message)

    def _add(self, request: PackedRequest, now: float) -> None:
        # A choice's id is the request's id plus the choice's index. `outputs` has the unfinished choices by index,
        # which are not all the choices if the request is sent again after a crash.
        choice_id = request.request + min(request.outputs)
        self._mark_request(choice_id)
        try:
            self.scheduler.add(request, now)
        except Exception as error:
            failure = as_request_error(error, "scheduler", request.request).as_event(None)
            self._sender.send("frontend", Failed(choice_id, failure))
        self._mark_request(NO_REQUEST)

    def _outcome_on_all_ranks(self, loaded: str | int, succeeded: bool) -> bool | None:
        """With tensor parallelism, every rank loads an adapter or an image. None until the last rank has answered."""
        self._load_outcomes[loaded].append(succeeded)
        if len(self._load_outcomes[loaded]) < len(self._executors):
            return None
        return all(self._load_outcomes.pop(loaded))

    def _fail(self, requests: list[int], problem: str) -> None:
        for request in requests:
            self.scheduler.finish(request, "error")
        if requests:
            failure = RequestError(f"{problem} The server's console has the reason.", "internal").as_event(None)
            self._send_generated(Generated(failed=[Failed(request, failure) for request in requests]))

    def _send_generated(self, generated: Generated) -> None:
        self._sender.send_encoded("detokenizer", self._replay_buffer.append(generated))
