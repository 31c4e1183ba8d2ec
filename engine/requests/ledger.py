"""The record of one engine's live requests: enough to answer them, and to resubmit them after a worker crashes."""

import itertools
import secrets
import time
from array import array
from collections.abc import Callable, Iterator
from typing import Any, cast

from msgspec import Raw, structs

from chairlift.engine.encoded import PackedRequest, SharedOptionsTable, count_tokens, unpack_tokens
from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Checked, CheckedDraft, GenerateTask, PackedTokens, Task, Texts, TokenizeTask
from chairlift.engine.protocol import Delta, Failure, Generate, Reserve, Tokenize, Usage
from chairlift.engine.requests.backlog import RawAccepted, RawTokens
from chairlift.engine.requests.entry import Caller, Entry, Outbox
from chairlift.engine.requests.quotas import Amount, Charge, Quotas

IMAGES_REPLACED = "This model is served without a vision tower, so a note replaced each image in a tool's result."


def logged_ids(caller: Caller, command: Tokenize | Reserve) -> dict[str, str]:
    names = {"key": caller.key or command.key, "request_id": command.request_id, "response_id": command.response_id}
    return {field: name for field, name in names.items() if name}


class Ledger:
    """Turns reports from the engine's processes into events for callers (clients). A request gets one final event."""

    def __init__(
        self,
        quotas: Quotas,
        outbox: Outbox,
        numbers: Iterator[int],
        log: Callable[..., object],
        count_delivered: Callable[[int, list[CheckedDraft]], None] = lambda tokens, drafts: None,
    ) -> None:
        self._count_delivered = count_delivered
        self.quotas = quotas
        self.entries: dict[int, Entry] = {}  # The keys are request numbers, oldest first.
        # A choice is one of a request's `n` outputs. Choice i has the number `entry.request + i`.
        self.by_choice: dict[int, Entry] = {}  # The keys are the numbers of the unfinished choices.
        self._post = outbox.post
        self._request_numbers = numbers
        self._log = log
        self._shared_options = SharedOptionsTable()

    @property
    def adapter_paths(self) -> set[str]:
        """The adapters that live requests use. A reload of the server's config may since have removed some of them."""
        messages = (entry.message for entry in self.entries.values())
        return {each.adapter_path for each in messages if isinstance(each, PackedRequest)}

    def open(self, caller: Caller, command: Tokenize, choices: int, light: bool, has_images: bool = False) -> Entry:
        """Record a new request, or raise RequestError if it exceeds a quota. A `light` prompt is quick to tokenize."""
        key = caller.key or command.key
        tenant = caller.tenant_of(command)
        options = self._shared_options.intern(bytes(command.options))
        charge = Charge(Amount(requests=choices, bytes=len(command.prompt)), (options,))  # Counted against the quota.
        self.quotas.take(tenant, charge, reservation=command.response_id)
        request, *_ = itertools.islice(self._request_numbers, choices)  # Use up a number for each choice.
        prompt = command.prompt.copy()  # A view would keep the whole received message in memory, options included.
        task: Task = TokenizeTask(request, prompt, Raw(options.data), light, key, has_images)
        if isinstance(command, Generate):
            tenant_id = self.quotas.tenant_number(tenant)
            seed = secrets.randbits(63)
            task = GenerateTask(
                request, prompt, task.options, seed, choices, tenant_id, key, light, command.brief_accepted, has_images
            )
        outputs = {choice: array("i") for choice in range(choices)}
        entry = Entry(caller, command.id, request, tenant, charge, task, outputs, asked_model=command.model)
        entry.reservation = command.response_id
        entry.log_fields |= logged_ids(caller, command)
        # A client with an API key could fake its arrival time. Our HTTP gateway has no key, so its times are trusted.
        if command.arrived and not caller.key:
            entry.log_fields["gateway_seconds"] = round(max(0.0, time.time() - command.arrived), 6)
        caller.entries[command.id] = entry
        self._add(entry)
        return entry

    def move(self, entry: Entry, successor: "Ledger") -> None:
        """Hand a request that has no output yet to another engine, whose log shows it as a new request."""
        del self.entries[entry.request]
        for number in entry.numbers:
            del self.by_choice[number]
        successor._add(entry)
        if isinstance(entry.message, PackedRequest):
            successor._log_accepted(entry, entry.message)

    def accept(self, entry: Entry, checked: Checked) -> None:
        """Record the tokenizer's answer. Raises RequestError if the prompt's tokens or images would exceed a quota."""
        packed = checked.packed
        resumed_tokens = sum(map(count_tokens, packed.outputs.values()))
        amount = Amount(entry.charge.amount.requests, packed.prompt_tokens + resumed_tokens, packed.image_bytes)
        charge = Charge(amount, (packed.sampling, packed.text))
        self.quotas.take(entry.tenant, charge, instead_of=entry.charge, reservation=entry.reservation)
        entry.charge = charge
        entry.message = packed
        self._log_accepted(entry, packed)
        if checked.replaced_images:
            self._log("images_replaced", request=entry.request, count=checked.replaced_images, message=IMAGES_REPLACED)
        for choice in entry.outputs.keys() - packed.outputs.keys():
            self._end_choice(entry, choice, "stop")  # The client is resuming an answer in which this choice had ended.
        entry.outputs = {choice: unpack_tokens(output) for choice, output in packed.outputs.items()}
        entry.generated = resumed_tokens + checked.finished_tokens
        accepted = RawAccepted(entry.id, entry.request, checked.prompt_token_ids, checked.options, entry.model)
        self._post(entry.caller, accepted)

    def answer(self, entry: Entry, tokens: PackedTokens) -> None:
        """End a request that asked only for its tokens."""
        self._post(entry.caller, RawTokens(entry.id, tokens.token_ids, tokens.pieces))
        del self.by_choice[entry.request]
        self._close(entry)

    def deliver(self, texts: Texts) -> list[Entry]:
        """Pass the detokenizer's output on to the callers. Returns the requests that have finished."""
        finished = []
        for number, count in texts.cached_tokens.items():
            entry = self.by_choice.get(number)
            if entry and not entry.has_sent_token and number == entry.numbers[0]:
                entry.cached_tokens = min(count, entry.prompt_tokens)
                entry.disk_cached_tokens = min(texts.disk_tokens.get(number, 0), entry.cached_tokens)
        drafts = [draft for draft in texts.drafts if draft.request in self.by_choice]
        for draft in drafts:
            counts = self.by_choice[draft.request].draft_counts
            drafted, accepted = counts.get(draft.request, (0, 0))
            counts[draft.request] = drafted + draft.drafted, accepted + draft.accepted
        delivered_tokens = 0
        for delta in texts.deltas:
            number = cast(int, delta.id)
            entry = self.by_choice.get(number)
            if entry is None:
                continue
            delta.id = entry.id
            delta.index = number - entry.request
            output = entry.outputs[delta.index]
            if not output:
                self._begin_choice(entry, delta, texts)
            output.fromlist(delta.token_ids)
            entry.generated += len(delta.token_ids)
            delivered_tokens += len(delta.token_ids)
            entry.has_sent_token = True
            self._post(entry.caller, delta)
            if delta.finish_reason:
                self._finish_choice(entry, delta)
                if entry.ended:
                    finished.append(entry)
        self._count_delivered(delivered_tokens, drafts)
        return finished

    def abort(self, entry: Entry) -> None:
        for choice in list(entry.outputs):
            delta = Delta(entry.id, "", [], choice, finish_reason="abort")
            self._post(entry.caller, delta)
            self._finish_choice(entry, delta)

    def fail(self, entry: Entry, failure: Failure) -> None:
        self._post(entry.caller, structs.replace(failure, id=entry.id))
        for choice in list(entry.outputs):
            self._end_choice(entry, choice, failure.code)
        self._close(entry)

    def fail_all(self, error: RequestError) -> None:
        for entry in list(self.entries.values()):
            self.fail(entry, error.as_event(None))

    def _add(self, entry: Entry) -> None:
        self.entries[entry.request] = entry
        self.by_choice.update(dict.fromkeys(entry.numbers, entry))
        if not isinstance(entry.message, TokenizeTask):
            fields = {"tenant": entry.message.tenant, **entry.log_fields}
            for choice in entry.outputs:
                self._log("request_received", request=entry.request + choice, choice=choice, **fields)

    def _log_accepted(self, entry: Entry, packed: PackedRequest) -> None:
        sizes = {"prompt_tokens": packed.prompt_tokens, "max_tokens": packed.max_tokens}
        self._log("request_accepted", request=entry.request, **sizes, adapter=entry.adapter_name)

    def _begin_choice(self, entry: Entry, delta: Delta, texts: Texts) -> None:
        number = entry.request + delta.index
        cached_tokens = 0 if entry.has_sent_token else entry.cached_tokens  # A prompt counts once for all its choices.
        from_disk = (
            {"disk_cached_tokens": entry.disk_cached_tokens} if cached_tokens and entry.disk_cached_tokens else {}
        )
        self._log("request_first_token", request=number, cached_tokens=cached_tokens, **from_disk)
        if prompt := texts.prompt_logprobs.get(number):  # Each field is an already encoded list, hence the casts.
            delta.prompt_logprobs = cast(Any, prompt.logprobs)
            delta.prompt_top_logprobs = cast(Any, prompt.top_logprobs)
            delta.prompt_ranks = cast(Any, prompt.ranks)

    def _finish_choice(self, entry: Entry, delta: Delta) -> None:
        self._end_choice(entry, delta.index, delta.finish_reason or "")
        if not entry.outputs:
            delta.usage = Usage(
                prompt_tokens=entry.prompt_tokens,
                completion_tokens=entry.generated,
                cached_tokens=entry.cached_tokens,
                disk_cached_tokens=entry.disk_cached_tokens,
                accepted_draft_tokens=sum(accepted for _, accepted in entry.draft_counts.values()),
                rejected_draft_tokens=sum(drafted - accepted for drafted, accepted in entry.draft_counts.values()),
            )
            self._close(entry)

    def _end_choice(self, entry: Entry, choice: int, reason: str) -> None:
        output = entry.outputs.pop(choice)
        number = entry.request + choice
        del self.by_choice[number]
        drafts = entry.draft_counts.get(number, (0, 0))
        self._log("request_ended", request=number, reason=reason, output_tokens=len(output), drafts=drafts)

    def _close(self, entry: Entry) -> None:
        entry.ended = True
        del self.entries[entry.request]
        del entry.caller.entries[entry.id]
        if entry.cancel_deadline:
            entry.cancel_deadline()
        self.quotas.give_back(entry.tenant, entry.charge)
