import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chairlift import RequestError
from chairlift.engine.encoded import SharedOptions
from chairlift.engine.requests.quotas import Amount, Charge, Quotas


def refusal(quotas, tenant, charge, **more):
    before = quotas.held
    with pytest.raises(RequestError) as caught:
        quotas.take(tenant, charge, **more)
    assert quotas.held == before
    return caught.value.code


@pytest.mark.parametrize("amount", [Amount(11, 0, 0), Amount(1, 101, 0), Amount(1, 0, 1001)])
def test_what_can_never_fit_is_too_large(amount):
    assert refusal(Quotas(10, 100, 1000), "a", Charge(amount)) == "too_large"


def test_a_tenant_gets_half_unless_it_has_only_one_request():
    quotas = Quotas(10, 100)
    large = Charge(Amount(1, 70))
    quotas.take("a", large)
    assert refusal(quotas, "a", Charge(Amount(1, 1))) == "overloaded"
    quotas.take("b", Charge(Amount(1, 30)))
    assert refusal(quotas, "c", Charge(Amount(1, 1))) == "overloaded"
    quotas.give_back("a", large)
    quotas.take("c", Charge(Amount(1, 1)))
    assert quotas.held == Amount(2, 31)


def test_a_refused_exchange_leaves_the_old_charge():
    quotas = Quotas(10, 100)
    unencoded = Charge(Amount(1, 0, 50))
    quotas.take("a", unencoded)
    quotas.take("a", unencoded)
    assert refusal(quotas, "a", Charge(Amount(1, 51)), instead_of=unencoded) == "overloaded"
    quotas.take("a", Charge(Amount(1, 50)), instead_of=unencoded)
    assert quotas.held == Amount(2, 50, 50)


def test_shared_options_count_once_and_until_their_last_request_ends():
    quotas = Quotas(1000, 100, 1000)
    charge = Charge(Amount(1), (SharedOptions(bytes(400)),))
    for _ in range(500):
        quotas.take("a", charge)
    assert refusal(quotas, "a", Charge(Amount(0), (SharedOptions(bytes(101)),))) == "overloaded"
    for _ in range(499):
        quotas.give_back("a", charge)
    assert quotas.held == Amount(1, 0, 400)
    quotas.give_back("a", charge)
    assert quotas.held == Amount()


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 20)), max_size=20), st.integers(0, 4))
def test_reserved_room_is_there_whatever_others_take_and_all_of_it_comes_back(others, used):
    quotas = Quotas(10, 100)
    quotas.reserve("a", "call", requests=4, tokens=40)
    held = []
    for tenant, tokens in others:
        with contextlib.suppress(RequestError):
            quotas.take(tenant, Charge(Amount(1, tokens)))
            held.append((tenant, Charge(Amount(1, tokens))))
    for _ in range(used):
        unencoded = Charge(Amount(1, 0, 50))
        quotas.take("a", unencoded, reservation="call")
        quotas.take("a", Charge(Amount(1, 10)), instead_of=unencoded, reservation="call")
        held.append(("a", Charge(Amount(1, 10))))
    assert quotas.held.requests <= 10
    assert quotas.held.tokens <= 100
    for tenant, charge in held:
        quotas.give_back(tenant, charge)
    assert quotas.held[:2] == (4 - used, 40 - 10 * used)
    quotas.release("a", "call")
    assert quotas.held == Amount()


def test_a_reservation_may_not_pass_a_tenants_half():
    with pytest.raises(RequestError, match="a tenant's limit is 5"):
        Quotas(10, 100).reserve("a", "call", requests=6, tokens=0)
