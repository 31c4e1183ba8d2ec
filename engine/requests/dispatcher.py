"""Sends each request to the tokenizer and then the scheduler, and resends it after a crash. It does no I/O itself.

An `Entry` is a live request. Its `message` becomes a `PackedRequest` once it has been tokenized. Each of its `n`
choices is a sequence with a request number of its own.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from chairlift.engine.encoded import PackedRequest
from chairlift.engine.errors import RequestError
from chairlift.engine.messages import (
    NO_REQUEST,
    Abort,
    AnyMessage,
    Checked,
    Delivered,
    Failed,
    PackedTokens,
    Running,
    StartDetokenizer,
    Texts,
)
from chairlift.engine.protocol import Failure
from chairlift.engine.requests.entry import Entry
from chairlift.engine.requests.ledger import Ledger
from chairlift.engine.requests.recovery import Recovery
from chairlift.engine.requests.suspects import Suspects
from chairlift.engine.requests.tokenizer_queue import TokenizerQueue

CRASH_ERROR = RequestError("This request crashed the engine each time that it ran, and has been dropped.", "internal")


class Adapter(NamedTuple):
    """A LoRA adapter that an engine serves."""

    folder: str  # The server's own copy of the files, which the executor reads each time that it loads the adapter.
    rank: int  # The highest rank among its modules.
    identity: str  # A quick fingerprint of the original files, which `chairlift batch` stores with its results.
    content_hash: str  # A hash of every byte of the files, which separates adapters in the prefix cache.


Send = Callable[[str, AnyMessage], None]  # Takes an actor's name and a message.
FindAdapter = Callable[[str], Adapter | None]  # Finds a served adapter by its name.


class Dispatcher:
    """Each `..._lost` method handles a crash, and returns whether some request is suspected of causing it."""

    def __init__(self, ledger: Ledger, send: Send, find_adapter: FindAdapter = lambda name: None) -> None:
        self._ledger = ledger
        self._send = send
        self._find_adapter = find_adapter
        self._tokenizer_queue = TokenizerQueue()
        self._recovery = Recovery()  # The queue of tokenized requests for the scheduler, which a crash reorders.
        self._longest_sequence = 0
        self.epoch_is_open = False  # An epoch lasts from when the scheduler and the executor are up until one fails.
        self._tokenizer_is_ready = False
        self._detokenizer_starts = 0  # Echoed in `Texts.replay`, so that a dead detokenizer's output can be ignored.
        self._delivered_serial = 0  # The scheduler numbers its outputs. This is the last that clients have been sent.
        self._detokenizer_suspects = Suspects()
        # The sequences that have crashed a detokenizer, whose tokens a new detokenizer must ignore.
        self._ignored: deque[int] = deque(maxlen=1024)

    @property
    def can_dispatch(self) -> bool:
        return self.epoch_is_open and self._recovery.can_release

    def add(self, entry: Entry) -> None:
        if isinstance(entry.message, PackedRequest):  # The request was tokenized by an engine that has since failed.
            self._recovery.add(entry)
        else:
            self._tokenizer_queue.add(entry)

    def dispatch(self) -> None:
        """Send the requests that may go now. A long queue takes several calls, while `can_dispatch` is true."""
        if not self.epoch_is_open:
            return
        if self._tokenizer_is_ready:
            for task in self._tokenizer_queue.release():
                self._send("tokenizer", task)
        for entry in self._recovery.release():
            self._send("scheduler", entry.resumed())

    def abort(self, entry: Entry) -> None:
        self._withdraw(entry)
        self._ledger.abort(entry)

    def fail(self, entry: Entry, failure: Failure) -> None:
        self._withdraw(entry)
        self._ledger.fail(entry, failure)

    def handle(self, message: AnyMessage) -> None:
        match message:
            case Texts() if message.replay == self._detokenizer_starts:
                self._deliver(message)
            case Running(numbers):
                for number in numbers:
                    self.note_running(number)
            case Checked(packed):
                if entry := self._tokenizer_queue.answered(packed.request):
                    self._accept(entry, message)
            case PackedTokens(request):
                if entry := self._tokenizer_queue.answered(request):
                    self._ledger.answer(entry, message)
            case Failed(request):
                self._tokenizer_queue.answered(request)
                self._fail_choice(message)

    def note_running(self, number: int) -> None:
        """The engine has begun to work on this sequence, so its request could be to blame for the next crash."""
        if entry := self._ledger.by_choice.get(number):
            self._recovery.admitted(entry)

    def acknowledge(self) -> None:
        """Let the scheduler forget the tokens that clients have been sent."""
        if self.epoch_is_open:
            self._send("scheduler", Delivered(self._delivered_serial))

    def open_epoch(self, longest_sequence: int) -> None:
        self._longest_sequence = longest_sequence
        self.epoch_is_open = True
        self._delivered_serial = 0
        self.tokenizer_ready()
        self.detokenizer_ready()

    def epoch_lost(self) -> bool:
        self.epoch_is_open = False
        self._tokenizer_queue.take_back()
        accepted = [entry for entry in self._ledger.entries.values() if isinstance(entry.message, PackedRequest)]
        has_suspect = self._recovery.crashed(accepted)
        self._drop_culprits(self._recovery.suspects)
        return has_suspect

    def tokenizer_ready(self) -> None:
        self._tokenizer_is_ready = True

    def tokenizer_lost(self) -> bool:
        self._tokenizer_is_ready = False
        has_suspect = self._tokenizer_queue.crashed()
        self._drop_culprits(self._tokenizer_queue.suspects)
        return has_suspect

    def detokenizer_ready(self) -> None:
        """Have the scheduler resend the undelivered tokens to a new detokenizer, so that none is computed again."""
        self._detokenizer_starts += 1
        streams = [entry.resumed() for entry in self._recovery.running]
        for stream in streams:  # Skip choices with no output. The detokenizer learns of each with its first token.
            stream.outputs = {choice: output for choice, output in stream.outputs.items() if output}
            stream.images = []
        start = StartDetokenizer(self._detokenizer_starts, self._delivered_serial, streams, list(self._ignored))
        self._send("scheduler", start)

    def detokenizer_lost(self, working_on: int) -> bool:
        """`working_on` is the request number of the sequence that the detokenizer was handling when it died."""
        if working_on == NO_REQUEST:
            return False
        entry = self._ledger.by_choice.get(working_on)
        if entry is None:  # The request has ended, so nobody needs its tokens.
            self._ignored.append(working_on)
            return True
        progress = (working_on, len(entry.outputs[working_on - entry.request]))
        self._detokenizer_suspects.note_crash({entry: progress}, alone=True)
        for culprit in self._detokenizer_suspects.to_blame:
            self._ignored.extend(culprit.numbers)
        self._drop_culprits(self._detokenizer_suspects)
        return True

    def _accept(self, entry: Entry, checked: Checked) -> None:
        try:
            checked.packed.check_fits(self._longest_sequence)
            if entry.adapter_name:
                self._attach_adapter(checked.packed, entry.adapter_name)
            self._ledger.accept(entry, checked)
        except RequestError as error:
            self.fail(entry, error.as_event(None))
        else:
            self._recovery.add(entry)

    def _attach_adapter(self, packed: PackedRequest, adapter_name: str) -> None:
        adapter = self._find_adapter(adapter_name)
        if adapter is None:
            message = f"model: a reload has just removed the adapter {adapter_name}."
            raise RequestError(message, "invalid_request", "model", "model_not_found")
        packed.adapter_path = adapter.folder
        packed.adapter_hash = adapter.content_hash

    def _deliver(self, texts: Texts) -> None:
        if texts.stopped:
            self._send("scheduler", Abort(texts.stopped, "stop"))
        for finished in self._ledger.deliver(texts):
            self._recovery.discard(finished)
            self._detokenizer_suspects.clear(finished)
        self._delivered_serial = texts.done_serial
        for failed in texts.failed:
            self._fail_choice(failed)

    def _fail_choice(self, failed: Failed) -> None:
        if entry := self._ledger.by_choice.get(failed.request):
            self.fail(entry, failed.failure)

    def _drop_culprits(self, suspects: Suspects) -> None:
        for entry in suspects.to_blame:
            self.fail(entry, CRASH_ERROR.as_event(None))

    def _withdraw(self, entry: Entry) -> None:
        if not isinstance(entry.message, PackedRequest):
            self._tokenizer_queue.discard(entry)
            return
        self._recovery.discard(entry)
        self._detokenizer_suspects.clear(entry)
        if self.epoch_is_open:
            self._send("scheduler", Abort(entry.numbers, "abort"))
