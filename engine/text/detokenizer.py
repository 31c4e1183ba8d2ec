"""Turns the scheduler's tokens into every stream's text, without letting one stream hold up the others."""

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

    serial: int
    tokens: list[int]
    finish_reason: FinishReason | None
    logprobs: list[Logprob] | None
    prompt_logprobs: PromptLogprobs | None
    drafted: int


@dataclass(slots=True)
class ChoiceState:
    source: PackedRequest
    index: int
    sent: int  # How many tokens the client already had when this detokenizer took the stream on.
    text: TextStream | None = None  # Made later, in `work`, because making a stream can be slow.
    caught_up: int = 0  # How many of the `sent` tokens `text` has replayed.
    updates: deque[PendingTokens] = field(default_factory=deque)


class Detokenizer:
    """`take` decodes the next tokens of running streams at once. What can be slow waits for `work`, a piece at a time.

    The slow parts are a stream's start, which replays any earlier output, and its end, which checks a schema.
    `mark` is told which sequence is being worked on, so that a crash can be blamed on it.
    """

    def __init__(
        self, replay: StartDetokenizer, vocabulary: Vocabulary, log: Callable[..., object], mark: Callable[[int], None]
    ) -> None:
        self._vocabulary = vocabulary
        self._log = log
        self._mark = mark
        self._skipped = set(replay.skipped)
        self._choices: dict[int, ChoiceState] = {}
        self._behind: OrderedDict[int, ChoiceState] = OrderedDict()  # The choices with pending work, which take turns.
        self._serial = replay.serial
        self._texts = Texts(replay.number)
        for request in replay.streams:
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
                    self._complete(delta, choice.text, logprobs.get(number), was_finished=False)
                self._release(delta, drafted)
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
        """All that has been decoded since the last call."""
        texts = self._texts
        self._texts = Texts(texts.replay)
        texts.done_serial = min((each.updates[0].serial - 1 for each in self._behind.values()), default=self._serial)
        return texts

    def _add(self, request: PackedRequest) -> None:
        for index, output in request.outputs.items():
            number = request.request + index
            if number not in self._choices and number not in self._skipped:
                self._choices[number] = ChoiceState(request, index, count_tokens(output))

    def _advance(self, number: int, choice: ChoiceState) -> None:
        if choice.text is None:
            choice.text = self._open_stream(choice)
        elif choice.caught_up < choice.sent:
            # The same tokens release the same text, so this skips exactly what the client has.
            output = unpack_tokens(choice.source.outputs[choice.index])
            tokens = output[choice.caught_up : choice.caught_up + CATCH_UP_TOKENS].tolist()
            choice.text.push(tokens, None)
            choice.caught_up += len(tokens)
        else:
            update = choice.updates.popleft()
            if update.prompt_logprobs:
                self._texts.prompt_logprobs[number] = update.prompt_logprobs
            delta = choice.text.push(update.tokens, update.finish_reason)
            self._complete(delta, choice.text, update.logprobs, was_finished=update.finish_reason is not None)
            self._release(delta, update.drafted)

    def _release(self, delta: Delta, drafted: int) -> None:
        """A step gives a stream one token of its own, so all the others in the delta were drafted."""
        self._texts.deltas.append(delta)
        if drafted:
            self._texts.drafts.append(CheckedDraft(cast(int, delta.id), drafted, len(delta.token_ids[1:])))

    def _open_stream(self, choice: ChoiceState) -> TextStream:
        source = choice.source
        options, rules = source.unpack(source.text)
        prompt = unpack_tokens(source.prompt)
        request = Encoded(source.request, source.tenant, prompt, options, rules)
        return TextStream(request, choice.index, self._vocabulary)

    def _complete(self, delta: Delta, text: TextStream, logprobs: list[Logprob] | None, was_finished: bool) -> None:
        """Add the log-probabilities, and end the stream if this is its last delta. The end can raise RequestError."""
        if logprobs:
            delta.logprobs, delta.top_logprobs = text.unpack(logprobs[: len(delta.token_ids)])
        if delta.finish_reason:
            number = cast(int, delta.id)
            self._remove(number)
            self._log("request_decoded", request=number)
            if not was_finished:  # A stop string has ended it, and the scheduler does not know yet.
                self._texts.stopped.append(number)
            text.check(delta.finish_reason)

    def _fail(self, number: int, error: Exception) -> None:
        self._remove(number)
        failure = as_request_error(error, "detokenizer", number)
        self._texts.failed.append(Failed(number, failure.as_event(None)))

    def _remove(self, number: int) -> None:
        self._choices.pop(number, None)
        self._behind.pop(number, None)
