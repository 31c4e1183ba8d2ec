"""Bounds the bytes that the gateway holds for calls: their bodies, and the replies that it has not sent yet."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from chairlift.engine.errors import RequestError

MAX_CALL_BYTES = 128 << 20
MAX_TENANT_BYTES = 256 << 20
MAX_TOTAL_BYTES = 512 << 20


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
    def reservation(self, tenant: str) -> Iterator["Reservation"]:
        reservation = Reservation(self, tenant)
        try:
            yield reservation
        finally:
            self.held -= reservation.bytes
            self._held_by_tenant[tenant] -= reservation.bytes
            if not self._held_by_tenant[tenant]:
                del self._held_by_tenant[tenant]

    def take(self, tenant: str, size: int) -> None:
        if self.held + size > self._total:
            raise self._full("The gateway", self._total)
        if self._held_by_tenant[tenant] + size > self._per_tenant:
            raise self._full("This tenant", self._per_tenant)
        self.held += size
        self._held_by_tenant[tenant] += size

    @staticmethod
    def _full(who: str, limit: int) -> RequestError:
        message = f"{who} is at its limit of {limit >> 20} MiB of bodies and replies. Retry later."
        return RequestError(message, "overloaded")


class Reservation:
    """What one call holds. It only grows, and is given back when the call ends."""

    def __init__(self, budget: MemoryBudget, tenant: str) -> None:
        self.bytes = 0
        self._budget = budget
        self._tenant = tenant

    def check_could_grow(self, size: int) -> None:
        if self.bytes + size > self._budget.per_call:
            problem = f"The call and its reply need more than the limit of {self._budget.per_call >> 20} MiB."
            raise RequestError(f"{problem} Stream it, or ask for less at once.", "too_large")

    def grow(self, size: int) -> None:
        """Raises `too_large` if the call could never have that much, and `overloaded` if it cannot now."""
        self.check_could_grow(size)
        self._budget.take(self._tenant, size)
        self.bytes += size
