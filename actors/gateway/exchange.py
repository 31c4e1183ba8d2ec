"""Reads the streams of a call whose prompts have all been accepted."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from typing import cast

from chairlift.actors.gateway.memory import CHARACTER_BYTES, CallMemory
from chairlift.actors.gateway.pacer import LoopPacer
from chairlift.engine.api.dialect import ApiCall, Responder
from chairlift.engine.api.json_pieces import Json, Pieces
from chairlift.engine.api.replies import HeldChoice, Reply, texts_of
from chairlift.engine.protocol import Accepted, Delta

Events = AsyncGenerator[Accepted | Delta]
MERGED_TOKENS = 16  # A delta with more tokens than this was merged while it waited in a backlog.


class Exchange:
    def __init__(
        self, call: ApiCall, reply: Reply, streams: list[Events], memory: CallMemory, pacer: LoopPacer
    ) -> None:
        self.responder = cast(Responder, call.make_responder(reply))  # A call that streams has a full `Responder`.
        self.request = reply.request
        self._reply = reply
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
                    await self._record(prompt, delta)
                if self._holds_output:
                    self._memory.grow(CHARACTER_BYTES * sum(map(len, texts_of(delta))))
                yield self.responder.events(prompt, delta)
            if len(self._streams) > 1:  # If the next prompts have finished, reading them never yields the loop.
                await self._pacer.wait()

    async def whole(self) -> Json:
        """The unstreamed response. All streams are read at once, because a `HeldChoice` is smaller than a backlog."""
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

    async def _collect(self, prompt: int) -> list[HeldChoice]:
        choices: dict[int, HeldChoice] = {}
        async for delta in self._streams[prompt]:
            if delta.usage or delta.prompt_logprobs is not None:
                await self._record(prompt, delta)
            if delta.index not in choices:
                choices[delta.index] = HeldChoice(prompt, delta.index)
            if growth := choices[delta.index].add(delta):
                self._memory.grow(growth)
                if len(delta.token_ids) > MERGED_TOKENS:  # Reading a backlog never yields the event loop.
                    await asyncio.sleep(0)
        return [choices[index] for index in sorted(choices)]

    async def _read_to_prompt_logprobs(self, prompt: int) -> list[Delta]:
        """Reads up to choice 0's first delta, which has the prompt's log-probabilities that every choice echoes."""
        deltas = []
        async for delta in self._streams[prompt]:
            await self._record(prompt, delta)
            deltas.append(delta)
            if delta.index == 0:
                break
        return deltas

    async def _record(self, prompt: int, delta: Delta) -> None:
        """Moves the delta's usage and its prompt's log-probabilities into the reply."""
        if delta.usage:
            self._reply.add_usage(delta.usage)
        if delta.prompt_logprobs is not None:
            await self._pacer.wait()
            await self._pacer.run(self._reply.prompts[prompt].pack_logprobs(delta))
