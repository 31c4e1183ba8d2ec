"""The frontend's record of live requests: enough to answer their clients, and to submit each one again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import structs

from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Encoded, GenerateTask, Task, Texts, Tokenized, TokenizeTask
from chairlift.engine.protocol import Accepted, Delta, Event, Failure, RequestId, Tokenize, Usage
from chairlift.engine.requests.backlog import Caller
from chairlift.engine.requests.quotas import BYTES_PER_TOKEN, Quotas


class Cancellable(Protocol):
    def cancel(self) -> None: ...


@dataclass(slots=True, eq=False)
class Entry:
    caller: Caller
    id: RequestId
    tenant: Hashable
    message: Task | Encoded
    choices: int
    tokens: int  # What it counts for against the quotas.
    outputs: dict[int, list[int]] = field(default_factory=dict)  # For each unfinished choice, once it is accepted.
    generated: int = 0
    cached_tokens: int = 0
    deadline: Cancellable | None = None

    @property
    def numbers(self) -> list[int]:
        """Of its unfinished choices."""
        return [self.message.request + choice for choice in self.outputs or range(self.choices)]

    def submission(self) -> Task | Encoded:
        """The request from where its client last heard of it."""
        if isinstance(self.message, Task):
            return self.message
        return structs.replace(self.message, outputs=self.outputs, recovered=True)


class Ledger:
    """Turns what the actors report into events, in each caller's backlog. A request gets exactly one final event."""

    def __init__(self, quotas: Quotas, log: Callable[..., object]) -> None:
        self.entries: dict[int, Entry] = {}  # By request, oldest first.
        self.by_id: dict[Caller, dict[RequestId, Entry]] = {}
        self.unsent: set[Caller] = set()
        self._by_choice: dict[int, Entry] = {}
        self._quotas, self._log, self._next = quotas, log, 1

    def post(self, caller: Caller, event: Event) -> None:
        caller.backlog.append(event)
        self.unsent.add(caller)

    def find(self, caller: Caller, id: RequestId | None) -> Entry | None:
        return self.by_id.get(caller, {}).get(id) if id is not None else None

    def open(self, caller: Caller, command: Tokenize, choices: int, seed: int | None) -> Entry:
        """Raises RequestError if there is no room for it."""
        key = caller.key or command.key
        tenant = ("key", key) if key else command.tenant or caller.address
        tokens = choices * (len(command.prompt) + len(command.options)) // BYTES_PER_TOKEN
        number = self._quotas.take(tenant, choices, tokens)
        submit: Task = (
            TokenizeTask(self._next, command.prompt, command.options)
            if seed is None
            else GenerateTask(self._next, command.prompt, command.options, seed, choices, number, key)
        )
        entry = self.entries[submit.request] = Entry(caller, command.id, tenant, submit, choices, tokens)
        self.by_id.setdefault(caller, {})[command.id] = entry
        self._next += choices
        self._by_choice |= dict.fromkeys(entry.numbers, entry)
        for request in entry.numbers if seed is not None else ():
            self._log("request_received", request=request, tenant=number)
        return entry

    def accept(self, encoded: Encoded) -> bool:
        """False if the request was given up while it was on its way to the scheduler."""
        entry = self.entries.get(encoded.request)
        if entry and isinstance(entry.message, Task):
            for choice in set(range(entry.choices)) - encoded.outputs.keys():
                self._end_choice(entry, choice, "stop")  # It had finished before the client resumed.
            entry.message, entry.outputs = encoded, encoded.outputs
            entry.generated = sum(map(len, entry.outputs.values()))
            tokens = entry.choices * len(encoded.prompt)
            self._quotas.adjust(entry.tenant, 0, tokens - entry.tokens)
            entry.tokens = tokens
            self.post(entry.caller, Accepted(entry.id, encoded.request, list(encoded.prompt), encoded.options))
            self._log("request_accepted", request=encoded.request, prompt_tokens=len(encoded.prompt))
        return entry is not None

    def deliver(self, texts: Texts) -> None:
        for request, count in texts.cached_tokens.items():
            if (entry := self.entries.get(request)) and not entry.outputs.get(0, True):
                entry.cached_tokens = count
        for delta in texts.deltas:
            if entry := self._by_choice.get(number := delta.id):  # type: ignore[arg-type]
                delta.id, delta.index = entry.id, number - entry.message.request  # type: ignore[operator]
                output = entry.outputs[delta.index]
                if not output:
                    self._log("request_first_token", request=number)
                output += delta.token_ids
                entry.generated += len(delta.token_ids)
                self.post(entry.caller, delta)
                if delta.finish_reason:
                    self._finish(entry, delta)

    def answer(self, tokenized: Tokenized) -> None:
        if entry := self.entries.get(tokenized.request):
            self.post(entry.caller, structs.replace(tokenized.tokens, id=entry.id))
            del self._by_choice[tokenized.request]
            self._close(entry)

    def abort(self, entry: Entry) -> None:
        for number in entry.numbers:
            delta = Delta(entry.id, "", [], number - entry.message.request, finish_reason="abort")
            self.post(entry.caller, delta)
            self._finish(entry, delta)

    def fail(self, entry: Entry, failure: Failure) -> None:
        self.post(entry.caller, structs.replace(failure, id=entry.id))
        for number in entry.numbers:
            self._end_choice(entry, number - entry.message.request, failure.code)
        self._close(entry)

    def owner(self, number: int) -> Entry | None:
        return self._by_choice.get(number)

    def fail_all(self, error: RequestError) -> None:
        for entry in list(self.entries.values()):
            self.fail(entry, error.as_event(None))

    def _finish(self, entry: Entry, delta: Delta) -> None:
        self._end_choice(entry, delta.index, delta.finish_reason or "")
        first = entry.message.request
        if not any(number in self._by_choice for number in range(first, first + entry.choices)):
            prompt_tokens = len(entry.message.prompt) if isinstance(entry.message, Encoded) else 0
            delta.usage = Usage(prompt_tokens, entry.generated, entry.cached_tokens)
            self._close(entry)

    def _end_choice(self, entry: Entry, choice: int, reason: str) -> None:
        number, output = entry.message.request + choice, entry.outputs.pop(choice, ())
        del self._by_choice[number]
        self._log("request_ended", request=number, reason=reason, output_tokens=len(output))

    def _close(self, entry: Entry) -> None:
        del self.entries[entry.message.request], self.by_id[entry.caller][entry.id]
        if not self.by_id[entry.caller]:
            del self.by_id[entry.caller]
        if entry.deadline:
            entry.deadline.cancel()
        self._quotas.adjust(entry.tenant, -entry.choices, -entry.tokens)
