"""Turns the engine's deltas (pieces of output) into one HTTP response, once the engine has accepted every prompt."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from typing import cast

from chairlift.actors.gateway.memory import CHARACTER_BYTES, CallMemory
from chairlift.actors.gateway.pacer import LoopPacer
from chairlift.engine.api.dialect import ApiCall, Responder
from chairlift.engine.api.json_pieces import Json, Pieces
from chairlift.engine.api.replies import BufferedChoice, Reply, texts_of
from chairlift.engine.protocol import Accepted, Delta

Events = AsyncGenerator[Accepted | Delta]
MAX_UNMERGED_TOKENS = 16  # A delta with more tokens than this is several deltas, merged while they waited unread.


class Exchange:
    """Reads a call's streams, one for each prompt. `responder` formats their output for the call's API."""

    def __init__(
        self, call: ApiCall, reply: Reply, streams: list[Events], memory: CallMemory, pacer: LoopPacer
    ) -> None:
        self.responder = cast(Responder, call.make_responder(reply))  # An API that never streams has only `whole`.
        self.reply = reply
        self._streams = cast(list[AsyncIterator[Delta]], streams)
        self._memory = memory
        self._pacer = pacer
        self._holds_output = call.holds_streamed_output
        self._has_prompt_logprobs = bool(call.options.get("prompt_logprobs")) and "resume" not in call.options

    async def events(self) -> AsyncGenerator[Pieces]:
        """Yields the events of one prompt after another. Meanwhile the later prompts run, and their deltas wait."""
        yield self.responder.first_events()
        for prompt, stream in enumerate(self._streams):
            if self._has_prompt_logprobs:
                for delta in await self._read_to_prompt_logprobs(prompt):
                    yield self.responder.events(prompt, delta)
            async for delta in stream:
                if delta.usage or delta.prompt_logprobs is not None:
                    await self._move_to_reply(prompt, delta)
                if self._holds_output:
                    self._memory.grow(CHARACTER_BYTES * sum(map(len, texts_of(delta))))
                yield self.responder.events(prompt, delta)
            if len(self._streams) > 1:  # Later prompts may have finished, and reading those never yields to the loop.
                await self._pacer.wait()

    async def whole(self) -> Json:
        """The unstreamed response. Streams are read concurrently, because unread deltas take more memory."""
        if len(self._streams) == 1:
            return self.responder.whole(await self._collect(0))
        tasks = []
        try:
            async with asyncio.TaskGroup() as group:
                for prompt in range(len(self._streams)):
                    tasks.append(group.create_task(self._collect(prompt)))
                    await asyncio.sleep(0)  # Start one task at a time, since each may read a whole answer at once.
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return self.responder.whole([choice for task in tasks for choice in task.result()])

    async def _collect(self, prompt: int) -> list[BufferedChoice]:
        choices: dict[int, BufferedChoice] = {}
        async for delta in self._streams[prompt]:
            if delta.usage or delta.prompt_logprobs is not None:
                await self._move_to_reply(prompt, delta)
            if delta.index not in choices:
                choices[delta.index] = BufferedChoice(prompt, delta.index)
            if growth := choices[delta.index].add(delta):
                self._memory.grow(growth)
                if len(delta.token_ids) > MAX_UNMERGED_TOKENS:  # Reading a long backlog would block the event loop.
                    await asyncio.sleep(0)
        return [choices[index] for index in sorted(choices)]

    async def _read_to_prompt_logprobs(self, prompt: int) -> list[Delta]:
        """Reads up to choice 0's first delta, the only one with the prompt logprobs, which every choice must echo."""
        deltas = []
        async for delta in self._streams[prompt]:
            await self._move_to_reply(prompt, delta)
            deltas.append(delta)
            if delta.index == 0:
                break
        return deltas

    async def _move_to_reply(self, prompt: int, delta: Delta) -> None:
        """Moves the delta's usage and its prompt's log-probabilities into the reply."""
        if delta.usage:
            self.reply.add_usage(delta.usage)
        if delta.prompt_logprobs is not None:
            await self._pacer.wait()
            # `pack_logprobs` yields nothing but chances to pause, so that other tasks can run.
            async for _ in self._pacer.paced(self.reply.prompts[prompt].pack_logprobs(delta)):
                pass
