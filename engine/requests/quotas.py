"""How many requests and prompt tokens may be live: in all, and half of that for one tenant."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

from chairlift.engine.errors import RequestError

BYTES_PER_TOKEN = 3  # Until a prompt is encoded, its size stands in for its tokens.


@dataclass(slots=True)
class Account:
    number: int
    requests: int = 0
    tokens: int = 0


class Quotas:
    def __init__(self, requests: int, tokens: int) -> None:
        self._requests, self._tokens = requests, tokens
        self._total = Account(0)
        self._accounts: dict[Hashable, Account] = {}
        self._numbers = itertools.count(1)

    def take(self, tenant: Hashable, requests: int, tokens: int) -> int:
        """Returns the tenant's number, which it keeps while it has live requests. Nobody is refused a first one."""
        account = self._accounts.get(tenant) or Account(next(self._numbers))
        for who, held, share in (("The engine", self._total, 1), ("This tenant", account, 2)):
            for unit, wanted, limit in (
                ("requests", held.requests + requests, self._requests // share),
                ("prompt tokens", held.tokens + tokens, self._tokens // share),
            ):
                if held.requests and wanted > limit:
                    raise RequestError(f"{who} is at its limit of {limit:,} queued {unit}. Retry later.", "overloaded")
        self._accounts[tenant] = account
        self.adjust(tenant, requests, tokens)
        return account.number

    def adjust(self, tenant: Hashable, requests: int, tokens: int) -> None:
        for account in (self._total, self._accounts[tenant]):
            account.requests += requests
            account.tokens += tokens
        if not self._accounts[tenant].requests:
            del self._accounts[tenant]
