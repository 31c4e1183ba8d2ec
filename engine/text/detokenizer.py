"""Turns the scheduler's tokens into text, in such a way that no stream holds up the others.

A choice is one of a request's `n` outputs, and a stream is a choice's text. Each choice has its own request number.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from chairlift.engine.encoded import Encoded, PackedRequest, count_tokens, unpack_tokens
from chairlift.engine.errors import as_request_error
from chairlift.engine.messages import (
    NO_REQUEST,
    CheckedDraft,
    Failed,
    Generated,
    Logprob,
    PromptLogprobs,
    StartDetokenizer,
    Texts,
)
from chairlift.engine.protocol import Delta, FinishReason
from chairlift.engine.text.streams import TextStream
from chairlift.engine.text.vocabulary import Vocabulary

REPLAY_PIECE_TOKENS = 256  # After a restart, a stream's earlier output is decoded again in pieces of this size.


class PendingTokens(NamedTuple):
    """What one `Generated` message holds for one stream."""

    serial: int  # The scheduler numbers its `Generated` messages in order.
    tokens: list[int]
    finish_reason: FinishReason | None
    logprobs: list[Logprob] | None
    prompt_logprobs: PromptLogprobs | None
    drafted: int  # How many draft tokens the step checked.


@dataclass(slots=True)
class ChoiceState:
    request: PackedRequest
    index: int  # Which of the request's `n` choices this is.
    delivered_tokens: int  # How many tokens the client already had when this detokenizer took over the stream.
    stream: TextStream | None = None  # Made later, in `work`, because making a stream can be slow.
    replayed_tokens: int = 0  # How many of the delivered tokens have been pushed through `stream` again.
    pending: deque[PendingTokens] = field(default_factory=deque)


class Detokenizer:
    """`take` decodes running streams' tokens at once, and leaves slow jobs to `work`, which does a little per call.

    The slow jobs are a stream's start, which replays any earlier output, and its end, which checks a schema.
    `mark` is called with the number of the stream in progress, so that a crash can be blamed on that stream.
    """

    def __init__(
        self, start: StartDetokenizer, vocabulary: Vocabulary, log: Callable[..., object], mark: Callable[[int], None]
    ) -> None:
        self._vocabulary = vocabulary
        self._log = log
        self._mark_in_progress = mark
        self._ignored_streams = set(start.skipped)  # These streams have crashed an earlier detokenizer.
        self._choices: dict[int, ChoiceState] = {}
        self._slow_jobs: OrderedDict[int, ChoiceState] = OrderedDict()  # The choices with work left for `work`.
        self._serial = start.serial  # The serial number of the latest `Generated` message.
        self._texts = Texts(start.number)  # The next message to the frontend. The number identifies this detokenizer.
        for request in start.streams:
            self._add(request)

    @property
    def has_work(self) -> bool:
        return bool(self._slow_jobs)

    def take(self, generated: Generated) -> None:
        self._serial = generated.serial
        self._texts.cached_tokens.update(generated.cached_tokens)
        self._texts.disk_tokens.update(generated.disk_tokens)
        for request in generated.begun:
            self._add(request)
        finished = generated.finished
        logprobs = generated.logprobs
        for number, tokens, position in zip(generated.requests, generated.tokens, generated.positions, strict=True):
            choice = self._choices.get(number)
            if choice is None or position < choice.delivered_tokens:
                continue
            drafted = generated.drafted.get(number, 0)
            if choice.pending or choice.stream is None or number in finished:
                prompt_logprobs = generated.prompt_logprobs.get(number)
                choice.pending.append(
                    PendingTokens(
                        self._serial, tokens, finished.get(number), logprobs.get(number), prompt_logprobs, drafted
                    )
                )
                self._slow_jobs[number] = choice
                continue
            self._mark_in_progress(number)
            try:
                delta = choice.stream.push(tokens, None)
                if delta.finish_reason or number in logprobs:
                    self._add_logprobs_and_finish(delta, choice.stream, logprobs.get(number), ended_by_scheduler=False)
                self._queue_delta(delta, drafted)
            except Exception as error:
                self._fail(number, error)
        self._mark_in_progress(NO_REQUEST)
        for number, values in generated.pooled.items():
            self._log("request_decoded", request=number)
            self._texts.deltas.append(Delta(number, "", [], finish_reason="stop", pooled=values))
        self._texts.failed += generated.failed
        for number in (*generated.aborted, *(failed.request for failed in generated.failed)):
            self._remove(number)

    def work(self) -> None:
        """Do one piece of work for the first stream that has a slow job, and move that stream to the back."""
        number, choice = next(iter(self._slow_jobs.items()))
        self._slow_jobs.move_to_end(number)
        self._mark_in_progress(number)
        try:
            self._do_one_piece(number, choice)
        except Exception as error:
            self._fail(number, error)
        self._mark_in_progress(NO_REQUEST)
        if not choice.pending:
            self._slow_jobs.pop(number, None)

    def flush(self) -> Texts:
        """All that was decoded since the last call. `done_serial` is the last message with no tokens left pending."""
        texts = self._texts
        self._texts = Texts(texts.replay)  # `replay` holds this detokenizer's number.
        texts.done_serial = min((each.pending[0].serial - 1 for each in self._slow_jobs.values()), default=self._serial)
        return texts

    def _add(self, request: PackedRequest) -> None:
        for index, output in request.outputs.items():
            number = request.request + index
            if number not in self._choices and number not in self._ignored_streams:
                self._choices[number] = ChoiceState(request, index, count_tokens(output))

    def _do_one_piece(self, number: int, choice: ChoiceState) -> None:
        if choice.stream is None:
            choice.stream = self._open_stream(choice)
        elif choice.replayed_tokens < choice.delivered_tokens:
            # The client has this text, so it is discarded. The replay only restores the stream's state.
            output = unpack_tokens(choice.request.outputs[choice.index])
            tokens = output[choice.replayed_tokens : choice.replayed_tokens + REPLAY_PIECE_TOKENS].tolist()
            choice.stream.push(tokens, None)
            choice.replayed_tokens += len(tokens)
        else:
            pending = choice.pending.popleft()
            if pending.prompt_logprobs:
                self._texts.prompt_logprobs[number] = pending.prompt_logprobs
            delta = choice.stream.push(pending.tokens, pending.finish_reason)
            ended_by_scheduler = pending.finish_reason is not None
            self._add_logprobs_and_finish(delta, choice.stream, pending.logprobs, ended_by_scheduler)
            self._queue_delta(delta, pending.drafted)

    def _queue_delta(self, delta: Delta, drafted: int) -> None:
        """A step samples one token for each stream, so any further tokens in the delta are accepted drafts."""
        self._texts.deltas.append(delta)
        if drafted:
            self._texts.drafts.append(CheckedDraft(cast(int, delta.id), drafted, len(delta.token_ids[1:])))

    def _open_stream(self, choice: ChoiceState) -> TextStream:
        packed = choice.request
        options, rules = packed.unpack(packed.text)
        request = Encoded(packed.request, packed.tenant, unpack_tokens(packed.prompt), options, rules)
        return TextStream(request, choice.index, self._vocabulary)

    def _add_logprobs_and_finish(
        self, delta: Delta, stream: TextStream, logprobs: list[Logprob] | None, ended_by_scheduler: bool
    ) -> None:
        """Only a delta with a finish reason ends the stream. The schema check at that end may raise RequestError."""
        if logprobs:
            delta.logprobs, delta.top_logprobs = stream.split_logprobs(logprobs[: len(delta.token_ids)])
        if delta.finish_reason:
            number = cast(int, delta.id)
            self._remove(number)
            self._log("request_decoded", request=number)
            if not ended_by_scheduler:  # A stop string has ended the stream, and the scheduler does not know yet.
                self._texts.stopped.append(number)
            stream.check(delta.finish_reason)

    def _fail(self, number: int, error: Exception) -> None:
        self._remove(number)
        failure = as_request_error(error, "detokenizer", number)
        self._texts.failed.append(Failed(number, failure.as_event(None)))

    def _remove(self, number: int) -> None:
        self._choices.pop(number, None)
        self._slow_jobs.pop(number, None)
