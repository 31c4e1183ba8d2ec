"""The frontend's record of live requests: enough to answer their clients, and to submit each one again."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import structs

from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Encoded, Failed, Submit, Texts
from chairlift.engine.protocol import Accepted, Delta, Event, Failure, FinishReason, Generate, RequestId, Usage


@dataclass(slots=True, eq=False)
class Caller:
    """One connection, and what has yet to be sent to it."""

    address: bytes
    tenant: int
    live: dict[RequestId, "Entry"] = field(default_factory=dict)
    questions: list[RequestId] = field(default_factory=list)  # `describe` commands that came before the engine was up.
    backlog: list[Event] = field(default_factory=list)

    def merge_backlog(self) -> None:
        """Join each stream's deltas, so that a reader who has paused costs only the bytes of its answers."""
        merged: list[Event] = []
        open_deltas: dict[RequestId, Delta] = {}
        for event in self.backlog:
            if not isinstance(event, Delta):
                merged.append(event)
                if isinstance(event, Accepted):  # An id that is used again starts a new stream.
                    open_deltas.pop(event.id, None)
            elif (earlier := open_deltas.get(event.id)) and not earlier.finish_reason:
                earlier.extend(event)
            else:
                merged.append(event)
                open_deltas[event.id] = event
        self.backlog = merged


@dataclass(slots=True, eq=False)
class Entry:
    caller: Caller
    id: RequestId
    message: Submit | Encoded
    output: list[int] = field(default_factory=list)
    cached_tokens: int = 0


class Ledger:
    """Turns what the actors report into events, in each caller's backlog. A request gets exactly one final event."""

    def __init__(self, log: Callable[..., object]) -> None:
        self.callers: dict[bytes, Caller] = {}
        self.entries: dict[int, Entry] = {}
        self.unsent: set[Caller] = set()
        self._log = log
        self._requests, self._tenants = itertools.count(1), itertools.count(1)

    def caller(self, address: bytes) -> Caller:
        if address not in self.callers:
            self.callers[address] = Caller(address, next(self._tenants))
        return self.callers[address]

    def post(self, caller: Caller, event: Event) -> None:
        caller.backlog.append(event)
        self.unsent.add(caller)

    def open(self, caller: Caller, command: Generate, seed: int) -> Submit:
        submit = Submit(next(self._requests), caller.tenant, command.prompt, command.options, seed)
        caller.live[command.id] = self.entries[submit.request] = Entry(caller, command.id, submit)
        self._log("request_received", request=submit.request, tenant=caller.tenant)
        return submit

    def accept(self, encoded: Encoded) -> bool:
        """False if the request was given up while it was on its way to the scheduler."""
        entry = self.entries.get(encoded.request)
        if entry and isinstance(entry.message, Submit):
            entry.message = encoded
            self.post(entry.caller, Accepted(entry.id, encoded.request, encoded.prompt, encoded.options))
        return entry is not None

    def deliver(self, texts: Texts) -> None:
        for request, count in texts.cached_tokens.items():
            if entry := self.entries.get(request):
                entry.cached_tokens = count
        for piece in texts.pieces:
            if entry := self.entries.get(piece.request):
                if not entry.output:
                    self._log("request_first_token", request=piece.request)
                entry.output += piece.tokens
                delta = Delta(entry.id, piece.text, piece.tokens, piece.logprobs)
                if piece.finish_reason:
                    self._finish(entry, delta, piece.finish_reason)
                else:
                    self.post(entry.caller, delta)

    def abort(self, entry: Entry) -> None:
        self._finish(entry, Delta(entry.id, "", []), "abort")

    def fail(self, failed: Failed) -> None:
        if entry := self.entries.get(failed.request):
            self._close(entry, structs.replace(failed.failure, id=entry.id), failed.failure.code)

    def fail_all(self, error: RequestError) -> None:
        for request in list(self.entries):
            self.fail(Failed(request, error.as_event(None)))

    def forget(self, caller: Caller) -> None:
        self.unsent.discard(caller)
        del self.callers[caller.address]

    def resubmissions(self) -> list[Submit | Encoded]:
        """Every live request, oldest first, from where its client last heard of it."""
        return [
            structs.replace(entry.message, output=entry.output) if isinstance(entry.message, Encoded) else entry.message
            for entry in self.entries.values()
        ]

    def _finish(self, entry: Entry, delta: Delta, reason: FinishReason) -> None:
        prompt_tokens = len(entry.message.prompt) if isinstance(entry.message, Encoded) else 0
        delta.finish_reason, delta.usage = reason, Usage(prompt_tokens, len(entry.output), entry.cached_tokens)
        self._close(entry, delta, reason)

    def _close(self, entry: Entry, final: Delta | Failure, reason: str) -> None:
        request = entry.message.request
        del self.entries[request], entry.caller.live[entry.id]
        self.post(entry.caller, final)
        self._log("request_ended", request=request, reason=reason, output_tokens=len(entry.output))
