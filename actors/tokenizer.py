"""The tokenizer's process, or actor: checks and encodes each request. It keeps only caches, so it restarts freely."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec import Raw, msgpack

from chairlift.actors.runtime.process import Actor, ActorConfig, Log
from chairlift.actors.runtime.transport import Mailbox
from chairlift.engine.encoded import PackedRequest
from chairlift.engine.errors import as_request_error
from chairlift.engine.images.sources import Download, refuse_download
from chairlift.engine.messages import AnyMessage, Checked, Failed, GenerateTask, PackedTokens, Task, TokenizeTask
from chairlift.engine.text.pooling_prompts import PoolingPromptEncoder
from chairlift.engine.text.prompts import PromptEncoder
from chairlift.engine.text.vocabulary import load_tokenizer

THREADS = 16  # The frontend sends fewer slow tasks than this at once, so no task waits for a thread.
Reply = Checked | PackedTokens | Failed


def start(config: ActorConfig, log: Log) -> Actor:
    checkpoint = config.checkpoint
    settings = config.settings
    tokenizer = load_tokenizer(checkpoint.tokenizer_path)
    encoder: PromptEncoder
    if checkpoint.pooling:
        encoder = PoolingPromptEncoder(checkpoint, tokenizer, settings)
    else:
        encoder = PromptEncoder(checkpoint, tokenizer, settings, choose_download(settings.allowed_media_domains))
    threads = ThreadPoolExecutor(THREADS)
    return Actor(lambda mailbox: TokenizerActor(mailbox, encoder, threads, checkpoint.eos_token_ids, log))


def choose_download(allowed_hosts: Sequence[str]) -> Download:
    if not allowed_hosts:
        return refuse_download
    from chairlift.actors.runtime.image_downloads import ImageDownloader  # aiohttp is slow to import.

    return ImageDownloader(allowed_hosts).download


class TokenizerActor:
    def __init__(
        self, mailbox: Mailbox, encoder: PromptEncoder, threads: ThreadPoolExecutor, eos_token_ids: list[int], log: Log
    ) -> None:
        self._mailbox = mailbox
        self._encoder = encoder
        self._threads = threads
        self._eos_token_ids = eos_token_ids
        self._log = log
        mailbox.listen(self._handle)

    def _handle(self, task: AnyMessage) -> None:
        assert isinstance(task, TokenizeTask | GenerateTask)
        if task.light:  # The prompt is short, and has no schema or image.
            self._send(self._run(task))
        else:  # A slow task runs on a thread, so that it does not hold up quick tasks.
            running = asyncio.get_running_loop().run_in_executor(self._threads, self._run, task)
            running.add_done_callback(lambda done: self._send(done.result()))

    def _run(self, task: Task) -> Reply:
        try:
            return self._tokenize(task) if isinstance(task, TokenizeTask) else self._check_and_encode(task)
        except Exception as error:
            return Failed(task.request, as_request_error(error, "tokenizer", task.request).as_event(None))

    def _tokenize(self, task: TokenizeTask) -> PackedTokens:
        tokens = self._encoder.tokenize(task).tokens
        return PackedTokens(task.request, as_msgpack(tokens.token_ids), as_msgpack(tokens.pieces))

    def _check_and_encode(self, task: GenerateTask) -> Checked:
        encoded = self._encoder.encode(task)
        packed = PackedRequest.pack(encoded, encoded.opening_tokens or self._guess_system_prompt_length(encoded.prompt))
        # These are echoed to the client, which may have asked for only the numbers and booleans.
        options = encoded.options.scalars() if task.brief_accepted else encoded.options
        token_ids = as_msgpack(encoded.prompt)
        return Checked(packed, token_ids, as_msgpack(options), encoded.finished_tokens, encoded.replaced_images)

    def _guess_system_prompt_length(self, prompt: Sequence[int]) -> int:
        """Guess the system message's length in a prompt that the client rendered: up to the first EOS token."""
        return min((prompt.index(token) + 1 for token in self._eos_token_ids if token in prompt), default=0)

    def _send(self, reply: Reply) -> None:
        if isinstance(reply, Checked):
            packed = reply.packed
            for choice in packed.outputs:
                self._log(
                    "request_encoded",
                    request=packed.request + choice,
                    priority=packed.priority,
                    prompt_tokens=packed.prompt_tokens,
                    max_tokens=packed.max_tokens,
                )
        self._mailbox.send("frontend", reply)


def as_msgpack(value: object) -> Raw:
    return Raw(msgpack.encode(value))
