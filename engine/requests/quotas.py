"""Limits the number, prompt tokens and bytes of live requests.

A tenant is an API key, or one connection on a server without keys. One tenant may use half of each limit.
"""

import itertools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from chairlift.engine.encoded import SharedOptions
from chairlift.engine.errors import RequestError

MAX_QUEUED_BYTES = 256 << 20
RESERVATION_BYTES = 1024  # Each reservation is charged this much, which bounds the number of reservations.


class Amount(NamedTuple):
    requests: int = 0  # Each choice counts as a request.
    tokens: int = 0  # Prompt tokens, counted once for all choices, plus a resumed request's earlier output tokens.
    bytes: int = 0  # The size of the requests' options and images, and of prompts that are not tokenized yet.


UNITS = ("queued requests", "queued prompt tokens", "queued bytes")  # The words for an Amount's fields.


class Charge(NamedTuple):
    """What one request holds."""

    amount: Amount
    shared: tuple[SharedOptions, ...] = ()  # Equal options are charged once, however many requests have them.


@dataclass(slots=True)
class Account:
    """What one tenant holds, or what all tenants hold together."""

    number: int  # Identifies the tenant to the other processes.
    held: Amount = field(default_factory=Amount)
    shared: Counter[SharedOptions] = field(default_factory=Counter)
    reserved: dict[str, Amount] = field(default_factory=dict)  # What is left of each reservation. Part of `held`.

    def apply(self, charge: Charge, sign: int) -> None:
        """Add the charge if `sign` is +1, and remove it if `sign` is -1."""
        size = charge.amount.bytes
        for options in charge.shared:
            was_held = options in self.shared
            self.shared[options] += sign
            if not self.shared[options]:
                del self.shared[options]
            if was_held != (options in self.shared):
                size += len(options.data)
        self.held = Amount(
            self.held.requests + sign * charge.amount.requests,
            self.held.tokens + sign * charge.amount.tokens,
            self.held.bytes + sign * size,
        )


NO_CHARGE = Charge(Amount())


class Quotas:
    def __init__(self, requests: int, tokens: int, size: int = MAX_QUEUED_BYTES) -> None:
        self.set_limits(requests, tokens, size)
        self._total = Account(0)
        self._accounts: dict[Hashable, Account] = {}
        self._tenant_numbers = itertools.count(1)

    @property
    def held(self) -> Amount:
        return self._total.held

    def set_limits(self, requests: int, tokens: int, size: int = MAX_QUEUED_BYTES) -> None:
        self.limit = Amount(requests, tokens, size)
        self.tenant_limit = Amount(*(each // 2 for each in self.limit))

    def tenant_number(self, tenant: Hashable) -> int:
        """A tenant keeps its number while it has live requests."""
        return self._accounts[tenant].number

    def reserve(self, tenant: Hashable, name: str, requests: int, tokens: int) -> None:
        """Set aside quota for requests that are yet to arrive. They draw on it by passing `name` to `take`.

        The tenant must have no other reservation of that name.
        """
        amount = Amount(requests, tokens, RESERVATION_BYTES)
        for wanted, limit, unit in zip(amount, self.tenant_limit, UNITS, strict=True):
            if wanted > limit:
                problem = f"the call needs {wanted:,} {unit}, and a tenant's limit is {limit:,} at once"
                raise RequestError.invalid("prompt", problem, "too_large")
        self.take(tenant, Charge(amount))
        self._accounts[tenant].reserved[name] = amount

    def release(self, tenant: Hashable, name: str) -> None:
        """Give back what is left of a reservation."""
        account = self._accounts.get(tenant)
        if account and name in account.reserved:
            self.give_back(tenant, Charge(account.reserved.pop(name)))

    def take(self, tenant: Hashable, charge: Charge, instead_of: Charge = NO_CHARGE, reservation: str = "") -> None:
        """Charge the tenant, replacing the charge `instead_of`. The named reservation is used up first.

        Raises RequestError, and changes nothing, if there is no room. If a tenant has no other request, this one may
        exceed the tenant's half of the limits.
        """
        account = self._accounts.get(tenant)
        reserved = account.reserved.get(reservation) if account else None
        if not (account and reserved):
            self._take(tenant, charge, instead_of)
            return
        old = instead_of.amount
        requests = min(reserved.requests, charge.amount.requests - old.requests)
        tokens = min(reserved.tokens, charge.amount.tokens - old.tokens)
        replaced = Amount(old.requests + requests, old.tokens + tokens, old.bytes)
        self._take(tenant, charge, Charge(replaced, instead_of.shared))
        account.reserved[reservation] = Amount(reserved.requests - requests, reserved.tokens - tokens, reserved.bytes)

    def give_back(self, tenant: Hashable, charge: Charge) -> None:
        account = self._accounts[tenant]
        self._replace_charge(account, NO_CHARGE, charge)
        if not (account.held.requests or account.reserved):
            del self._accounts[tenant]

    def _take(self, tenant: Hashable, charge: Charge, instead_of: Charge) -> None:
        request_only = Account(0)
        request_only.apply(charge, +1)
        for wanted, limit, unit in zip(request_only.held, self.limit, UNITS, strict=True):
            if wanted > limit:
                raise RequestError(f"The request needs {wanted:,} of the engine's {limit:,} {unit}.", "too_large")
        account = self._accounts.get(tenant) or Account(next(self._tenant_numbers))
        has_other_requests = account.held.requests > instead_of.amount.requests
        self._replace_charge(account, charge, instead_of)
        try:
            self._check("The engine", self._total.held, self.limit)
            if has_other_requests:
                self._check("This tenant", account.held, self.tenant_limit)
        except RequestError:
            self._replace_charge(account, instead_of, charge)
            raise
        self._accounts[tenant] = account

    def _replace_charge(self, account: Account, new: Charge, old: Charge) -> None:
        for each in (self._total, account):
            each.apply(new, +1)
            each.apply(old, -1)

    @staticmethod
    def _check(who: str, held: Amount, limits: Amount) -> None:
        for amount, limit, unit in zip(held, limits, UNITS, strict=True):
            if amount > limit:
                raise RequestError(f"{who} is at its limit of {limit:,} {unit}. Retry later.", "overloaded")
