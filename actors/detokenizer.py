"""The detokenizer actor: turns each step's tokens into text, and stops requests at their stop strings."""

from pathlib import Path

from chairlift.actors.runtime.process import Actor, ActorConfig, Log, unforeseen_failure
from chairlift.actors.runtime.transport import Mailbox
from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Abort, AnyMessage, Encoded, Failed, Generated, Texts
from chairlift.engine.protocol import Delta
from chairlift.engine.text.streams import TextStream
from chairlift.engine.text.vocabulary import Vocabulary, load_tokenizer


def load(orders: ActorConfig, log: Log) -> Actor:
    vocabulary = Vocabulary(load_tokenizer(Path(orders.checkpoint.folder)))
    return Actor(lambda post: DetokenizerActor(post, vocabulary, log))


class DetokenizerActor:
    def __init__(self, post: Mailbox, vocabulary: Vocabulary, log: Log) -> None:
        self._post, self._vocabulary, self._log = post, vocabulary, log
        self._streams: dict[int, TextStream] = {}
        post.connect("scheduler")
        post.listen(self._handle)

    def _handle(self, message: AnyMessage) -> None:
        match message:
            case Generated():
                self._decode(message)
            case Encoded(request):
                for choice in message.outputs:
                    self._streams[request + choice] = TextStream(message, choice, self._vocabulary)
                self._post.send("frontend", message)
            case Failed(request):
                if self._streams.pop(request, None):
                    self._post.send("frontend", message)
            case Abort(request):
                self._streams.pop(request, None)

    def _decode(self, generated: Generated) -> None:
        deltas, failures = [], []
        for request, tokens in zip(generated.requests, generated.tokens, strict=True):
            if stream := self._streams.get(request):
                try:
                    deltas.append(self._next_delta(stream, request, tokens, generated))
                except RequestError as error:
                    failures.append(Failed(request, error.as_event(None)))
                except Exception as error:
                    self._streams.pop(request, None)
                    failures.append(unforeseen_failure(request, "detokenizer", error))
        self._post.send("frontend", Texts(deltas, generated.cached_tokens))
        for failure in failures:
            self._post.send("frontend", failure)

    def _next_delta(self, stream: TextStream, request: int, tokens: list[int], generated: Generated) -> Delta:
        delta = stream.push(tokens, generated.finished.get(request))
        if request in generated.scores:
            delta.logprobs, delta.top_logprobs = stream.unpack(generated.scores[request][: len(delta.token_ids)])
        if request in generated.prompt_scores:
            delta.prompt_logprobs, delta.prompt_top_logprobs = stream.unpack(generated.prompt_scores[request])
        if delta.finish_reason:
            del self._streams[request]
            self._log("request_decoded", request=request)
            if request not in generated.finished:
                self._post.send("scheduler", Abort(request, "stop"))
            stream.check(delta.finish_reason)
        return delta
