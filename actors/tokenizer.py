"""The tokenizer actor: checks and encodes each request, and keeps nothing."""

import asyncio
from pathlib import Path

from chairlift.actors.runtime.process import Actor, ActorConfig, Log, unforeseen_failure
from chairlift.actors.runtime.transport import Mailbox
from chairlift.engine.errors import RequestError
from chairlift.engine.messages import AnyMessage, Encoded, Failed, GenerateTask, Task, Tokenized, TokenizeTask
from chairlift.engine.text.prompts import PromptEncoder
from chairlift.engine.text.vocabulary import load_tokenizer

INLINE_BYTES = 32 << 10  # A larger prompt is encoded on a thread, so that others can pass it.


def load(orders: ActorConfig, log: Log) -> Actor:
    tokenizer = load_tokenizer(Path(orders.checkpoint.folder))
    encoder = PromptEncoder(orders.checkpoint, tokenizer, orders.settings)
    return Actor(lambda post: TokenizerActor(post, encoder, log))


class TokenizerActor:
    def __init__(self, post: Mailbox, encoder: PromptEncoder, log: Log) -> None:
        self._post, self._encoder, self._log = post, encoder, log
        post.connect("scheduler", "executor")
        post.listen(self._handle)

    def _handle(self, message: AnyMessage) -> None:
        match message:
            case TokenizeTask() | GenerateTask() if len(message.prompt) + len(message.options) <= INLINE_BYTES:
                self._pass_on(self._encode(message))
            case TokenizeTask() | GenerateTask():
                encoding = asyncio.get_running_loop().run_in_executor(None, self._encode, message)
                encoding.add_done_callback(lambda done: self._pass_on(done.result()))

    def _encode(self, submit: Task) -> Encoded | Tokenized | Failed:
        try:
            return self._encoder.tokenize(submit) if isinstance(submit, TokenizeTask) else self._encoder.encode(submit)
        except RequestError as error:
            return Failed(submit.request, error.as_event(None))
        except Exception as error:
            return unforeseen_failure(submit.request, "tokenizer", error)

    def _pass_on(self, message: Encoded | Tokenized | Failed) -> None:
        if isinstance(message, Encoded):
            counts = {"prompt_tokens": len(message.prompt), "max_tokens": message.options.max_tokens}
            for choice in message.outputs:
                self._log(
                    "request_encoded", request=message.request + choice, priority=message.options.priority, **counts
                )
        self._post.send(message.next_stop if isinstance(message, Encoded) else "frontend", message)
