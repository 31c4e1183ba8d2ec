"""Reads the streams of a call whose prompts have all been accepted."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from typing import cast

from chairlift.actors.gateway.memory import CHARACTER_BYTES, CallMemory
from chairlift.actors.gateway.pacer import Pacer
from chairlift.engine.api.dialect import ApiCall, Responder
from chairlift.engine.api.json_pieces import Json, Pieces
from chairlift.engine.api.replies import HeldChoice, Reply, texts_of
from chairlift.engine.protocol import Accepted, Delta

Events = AsyncGenerator[Accepted | Delta]
MERGED_TOKENS = 16  # A delta with more than this comes from a backlog.


class Exchange:
    def __init__(self, call: ApiCall, reply: Reply, streams: list[Events], memory: CallMemory, pacer: Pacer) -> None:
        self.responder = cast(Responder, call.make_responder(reply))  # It is one if the call streams.
        self.request = reply.request
        self._reply = reply
        self._streams = cast(list[AsyncIterator[Delta]], streams)
        self._memory = memory
        self._pacer = pacer
        self._holds_output = call.holds_streamed_output
        self._has_prompt_logprobs = bool(call.options.get("prompt_logprobs")) and "resume" not in call.options

    async def events(self) -> AsyncGenerator[Pieces]:
        """The prompts all run at once and each stream keeps its own backlog, so they are sent one after another."""
        yield self.responder.first_events()
        for prompt, stream in enumerate(self._streams):
            if self._has_prompt_logprobs:
                for delta in await self._read_to_prompt_logprobs(prompt):
                    yield self.responder.events(prompt, delta)
            async for delta in stream:
                if delta.usage or delta.prompt_logprobs is not None:
                    await self._note(prompt, delta)
                if self._holds_output:
                    self._memory.grow(CHARACTER_BYTES * sum(map(len, texts_of(delta))))
                yield self.responder.events(prompt, delta)
            if len(self._streams) > 1:  # The next ones may have finished, and then nothing would wait.
                await self._pacer.wait()

    async def whole(self) -> Json:
        """All the streams are read at once, because a reply is held more compactly than a backlog."""
        if len(self._streams) == 1:
            return self.responder.whole(await self._collect(0))
        tasks = []
        try:
            async with asyncio.TaskGroup() as group:
                for prompt in range(len(self._streams)):
                    tasks.append(group.create_task(self._collect(prompt)))
                    await asyncio.sleep(0)  # Its first step may read a whole answer.
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return self.responder.whole([choice for task in tasks for choice in task.result()])

    async def _collect(self, prompt: int) -> list[HeldChoice]:
        choices: dict[int, HeldChoice] = {}
        async for delta in self._streams[prompt]:
            if delta.usage or delta.prompt_logprobs is not None:
                await self._note(prompt, delta)
            if delta.index not in choices:
                choices[delta.index] = HeldChoice(prompt, delta.index)
            if growth := choices[delta.index].add(delta):
                self._memory.grow(growth)
                if len(delta.token_ids) > MERGED_TOKENS:  # Reading a backlog never waits by itself.
                    await asyncio.sleep(0)
        return [choices[index] for index in sorted(choices)]

    async def _read_to_prompt_logprobs(self, prompt: int) -> list[Delta]:
        """Every choice echoes them, but they come with choice 0, which may not be the first to begin."""
        deltas = []
        async for delta in self._streams[prompt]:
            await self._note(prompt, delta)
            deltas.append(delta)
            if delta.index == 0:
                break
        return deltas

    async def _note(self, prompt: int, delta: Delta) -> None:
        """Keep what the delta says about the whole prompt."""
        if delta.usage:
            self._reply.add_usage(delta.usage)
        if delta.prompt_logprobs is not None:
            await self._pacer.wait()
            await self._pacer.run(self._reply.prompts[prompt].pack_logprobs(delta))
