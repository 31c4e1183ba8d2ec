"""Turns the scheduler's tokens into text. A stream is one choice's output, and no stream may hold up the others."""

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

CATCH_UP_TOKENS = 256  # A resumed stream replays its earlier output in pieces of this many tokens.


class PendingTokens(NamedTuple):
    """What one `Generated` message holds for one stream."""

    serial: int  # The message's serial number.
    tokens: list[int]
    finish_reason: FinishReason | None
    logprobs: list[Logprob] | None
    prompt_logprobs: PromptLogprobs | None
    drafted: int


@dataclass(slots=True)
class ChoiceState:
    source: PackedRequest
    index: int
    sent: int  # How many tokens the client already had when this detokenizer took over the stream.
    text: TextStream | None = None  # Made later, in `work`, because making a stream can be slow.
    caught_up: int = 0  # How many of the `sent` tokens `text` has replayed.
    updates: deque[PendingTokens] = field(default_factory=deque)


class Detokenizer:
    """`take` decodes running streams' tokens at once, and leaves slow jobs to `work`, which does one piece a call.

    The slow jobs are a stream's start, which replays any earlier output, and its end, which checks a schema.
    `mark` is called with the number of the stream in progress, so that a crash can be blamed on that stream.
    """

    def __init__(
        self, start: StartDetokenizer, vocabulary: Vocabulary, log: Callable[..., object], mark: Callable[[int], None]
    ) -> None:
        self._vocabulary = vocabulary
        self._log = log
        self._mark = mark
        self._ignored_numbers = set(start.skipped)  # These streams have crashed an earlier detokenizer.
        self._choices: dict[int, ChoiceState] = {}
        self._behind: OrderedDict[int, ChoiceState] = OrderedDict()  # The choices with pending work, which take turns.
        self._serial = start.serial  # The serial number of the latest `Generated` message.
        self._texts = Texts(start.number)  # Tells the frontend which detokenizer sent these texts.
        for request in start.streams:
            self._add(request)

    @property
    def has_work(self) -> bool:
        return bool(self._behind)

    def take(self, generated: Generated) -> None:
        self._serial = generated.serial
        self._texts.cached_tokens.update(generated.cached_tokens)
        for request in generated.begun:
            self._add(request)
        finished = generated.finished
        logprobs = generated.logprobs
        for number, tokens, position in zip(generated.requests, generated.tokens, generated.positions, strict=True):
            choice = self._choices.get(number)
            if choice is None or position < choice.sent:
                continue
            drafted = generated.drafted.get(number, 0)
            if choice.updates or choice.text is None or number in finished:
                prompt_logprobs = generated.prompt_logprobs.get(number)
                choice.updates.append(
                    PendingTokens(
                        self._serial, tokens, finished.get(number), logprobs.get(number), prompt_logprobs, drafted
                    )
                )
                self._behind[number] = choice
                continue
            self._mark(number)
            try:
                delta = choice.text.push(tokens, None)
                if delta.finish_reason or number in logprobs:
                    self._annotate(delta, choice.text, logprobs.get(number), is_scheduler_done=False)
                self._queue_delta(delta, drafted)
            except Exception as error:
                self._fail(number, error)
        self._mark(NO_REQUEST)
        for number, values in generated.pooled.items():
            self._log("request_decoded", request=number)
            self._texts.deltas.append(Delta(number, "", [], finish_reason="stop", pooled=values))
        self._texts.failed += generated.failed
        for number in (*generated.aborted, *(failed.request for failed in generated.failed)):
            self._remove(number)

    def work(self) -> None:
        """Do the next piece for the stream whose turn it is."""
        number, choice = next(iter(self._behind.items()))
        self._behind.move_to_end(number)
        self._mark(number)
        try:
            self._advance(number, choice)
        except Exception as error:
            self._fail(number, error)
        self._mark(NO_REQUEST)
        if not choice.updates:
            self._behind.pop(number, None)

    def flush(self) -> Texts:
        """All that was decoded since the last call. `done_serial` is the last message with no tokens left pending."""
        texts = self._texts
        self._texts = Texts(texts.replay)
        texts.done_serial = min((each.updates[0].serial - 1 for each in self._behind.values()), default=self._serial)
        return texts

    def _add(self, request: PackedRequest) -> None:
        for index, output in request.outputs.items():
            number = request.request + index
            if number not in self._choices and number not in self._ignored_numbers:
                self._choices[number] = ChoiceState(request, index, count_tokens(output))

    def _advance(self, number: int, choice: ChoiceState) -> None:
        if choice.text is None:
            choice.text = self._open_stream(choice)
        elif choice.caught_up < choice.sent:
            # The client has this text, so it is discarded. The replay only restores the stream's state.
            output = unpack_tokens(choice.source.outputs[choice.index])
            tokens = output[choice.caught_up : choice.caught_up + CATCH_UP_TOKENS].tolist()
            choice.text.push(tokens, None)
            choice.caught_up += len(tokens)
        else:
            update = choice.updates.popleft()
            if update.prompt_logprobs:
                self._texts.prompt_logprobs[number] = update.prompt_logprobs
            delta = choice.text.push(update.tokens, update.finish_reason)
            self._annotate(delta, choice.text, update.logprobs, is_scheduler_done=update.finish_reason is not None)
            self._queue_delta(delta, update.drafted)

    def _queue_delta(self, delta: Delta, drafted: int) -> None:
        """A step samples one token for each stream, so any further tokens in the delta are accepted drafts."""
        self._texts.deltas.append(delta)
        if drafted:
            self._texts.drafts.append(CheckedDraft(cast(int, delta.id), drafted, len(delta.token_ids[1:])))

    def _open_stream(self, choice: ChoiceState) -> TextStream:
        source = choice.source
        options, rules = source.unpack(source.text)
        prompt = unpack_tokens(source.prompt)
        request = Encoded(source.request, source.tenant, prompt, options, rules)
        return TextStream(request, choice.index, self._vocabulary)

    def _annotate(self, delta: Delta, text: TextStream, scores: list[Logprob] | None, is_scheduler_done: bool) -> None:
        """Add the log-probabilities. A last delta also ends the stream, whose schema check may raise RequestError."""
        if scores:
            delta.logprobs, delta.top_logprobs = text.split_logprobs(scores[: len(delta.token_ids)])
        if delta.finish_reason:
            number = cast(int, delta.id)
            self._remove(number)
            self._log("request_decoded", request=number)
            if not is_scheduler_done:  # A stop string has ended the stream, and the scheduler does not know yet.
                self._texts.stopped.append(number)
            text.check(delta.finish_reason)

    def _fail(self, number: int, error: Exception) -> None:
        self._remove(number)
        failure = as_request_error(error, "detokenizer", number)
        self._texts.failed.append(Failed(number, failure.as_event(None)))

    def _remove(self, number: int) -> None:
        self._choices.pop(number, None)
        self._behind.pop(number, None)
