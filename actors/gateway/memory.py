"""Limits the memory that the HTTP server holds for calls (HTTP requests): their bodies, and their unsent replies.

The sizes are estimates. An unstreamed choice reports its own size, from `BufferedChoice.add`. The unread events of slow
streams have a separate limit, in `engine_client.py`.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

from chairlift.engine.api.dialect import ApiCall
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import MAX_TEXT_REQUEST_BYTES, Accepted

MAX_CALL_BYTES = 128 << 20
MAX_TENANT_BYTES = 256 << 20  # A tenant is an API key, or one connection on a server without keys.
MAX_TOTAL_BYTES = 512 << 20

BODY_COPIES = 3  # The copies are the JSON as received, its msgpack for the engine, and the one in the socket's queue.
PROMPT_OVERHEAD_BYTES = 16 << 10  # A prompt's asyncio task, its event queue, and a few queued deltas.
CHARACTER_BYTES = 4
ID_BYTES = 4
FLOAT_BYTES = 32
TOKEN_TEXT_BYTES = 64  # A short string in a list.
PACKED_LOGPROB_BYTES = 13  # A token's id and its log-probability, in msgpack.
# Each of these options can end an answer before `max_tokens`, even with `ignore_eos`.
EARLY_END_OPTIONS = ("stop", "stop_token_ids", "response_format", "structured_outputs", "tools", "resume")


class MemoryBudget:
    def __init__(
        self, per_call: int = MAX_CALL_BYTES, per_tenant: int = MAX_TENANT_BYTES, total: int = MAX_TOTAL_BYTES
    ) -> None:
        self.per_call = per_call
        self.held = 0
        self._per_tenant = per_tenant
        self._total = total
        self._held_by_tenant: Counter[str] = Counter()

    @contextlib.contextmanager
    def reservation(self, tenant: str) -> Iterator["CallMemory"]:
        memory = CallMemory(self, tenant)
        try:
            yield memory
        finally:
            self.held -= memory.held
            self._held_by_tenant[tenant] -= memory.held
            if not self._held_by_tenant[tenant]:
                del self._held_by_tenant[tenant]

    def take(self, tenant: str, size: int) -> None:
        for holder, held, limit in (
            ("The gateway", self.held, self._total),
            ("This tenant", self._held_by_tenant[tenant], self._per_tenant),
        ):
            if held + size > limit:
                message = f"{holder} is at its limit of {limit >> 20} MiB of bodies and replies. Retry later."
                raise RequestError(message, "overloaded")
        self.held += size
        self._held_by_tenant[tenant] += size


class CallMemory:
    """One call's share of the budget. The share only grows, and is given back when the call ends."""

    def __init__(self, budget: MemoryBudget, tenant: str) -> None:
        self.held = 0
        self._budget = budget
        self._tenant = tenant
        self._min_reply_bytes = 0
        self._body_bytes = 0

    def grow(self, size: int) -> None:
        """Raises `too_large` if the call would pass its own limit, and `overloaded` if there is no room now."""
        self._check_fits(size)
        self._budget.take(self._tenant, size)
        self.held += size

    def add_body(self, size: int) -> None:
        """Counts one more piece of the body."""
        self._body_bytes += size
        self.grow(BODY_COPIES * size)

    def add_prompt(self, call: ApiCall, accepted: Accepted) -> None:
        """Counts an accepted prompt. A reply that is sure to be too large is refused here, before it is generated."""
        options = accepted.options
        top_logprobs_bytes = PACKED_LOGPROB_BYTES * options.top_logprobs
        per_prompt_token = ID_BYTES + (FLOAT_BYTES + top_logprobs_bytes if options.prompt_logprobs else 0)
        self.grow(per_prompt_token * len(accepted.prompt_token_ids))
        if not call.stream:
            reaches_max_tokens = options.ignore_eos and call.options.keys().isdisjoint(EARLY_END_OPTIONS)
            tokens = options.n * (options.max_tokens if reaches_max_tokens else options.min_tokens)
            per_output_token = PACKED_LOGPROB_BYTES + top_logprobs_bytes if options.logprobs else ID_BYTES
            self._min_reply_bytes += tokens * per_output_token
            self._check_fits(self._min_reply_bytes)

    def _check_fits(self, size: int) -> None:
        # Only images can take a body past the text limit. That excess counts toward the tenant's limit, not the call's.
        image_bytes = BODY_COPIES * max(0, self._body_bytes - MAX_TEXT_REQUEST_BYTES)
        if self.held + size - image_bytes > self._budget.per_call:
            problem = f"The call and its reply need more than the limit of {self._budget.per_call >> 20} MiB."
            raise RequestError(f"{problem} Stream it, or ask for less at once.", "too_large")
