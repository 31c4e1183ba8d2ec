import json

import pytest
from starlette.testclient import TestClient

from chairlift.actors.gateway.app import Gateway
from chairlift.actors.runtime.keys import Keys, add_key
from chairlift.engine.protocol import Health

PAGE = "https://app.example.org"
LOCAL = ("127.0.0.1", 1)
REMOTE = ("192.0.2.7", 1)


class IdleEngine:
    def on_behalf_of(self, tenant, key):
        return self

    async def health(self):
        return Health(0, healthy=True, metrics="")


def in_process(peer=LOCAL, keys=None, **access):
    return TestClient(Gateway(IdleEngine(), keys, **access), base_url="http://127.0.0.1:8000", client=peer)


def is_let_in(client, headers):
    """Whoever is let in learns that the route does not exist."""
    status = client.get("/nowhere", headers=headers).status_code
    assert status in (401, 403, 404)
    return status == 404


@pytest.mark.parametrize(
    ("peer", "headers", "access", "expected"),
    [
        (LOCAL, {}, {}, True),
        (REMOTE, {}, {}, False),
        (LOCAL, {"Host": "llm.internal"}, {}, False),
        (REMOTE, {"Host": "llm.internal"}, {"allow_keyless": True}, True),
        (REMOTE, {"Origin": PAGE}, {"allow_keyless": True}, False),
        (LOCAL, {"Host": "rebound.example.org", "Sec-Fetch-Site": "same-origin"}, {"allow_keyless": True}, False),
        (LOCAL, {"Origin": PAGE}, {"allowed_origins": (PAGE,)}, True),
        (LOCAL, {"Origin": PAGE + ".example.com"}, {"allowed_origins": (PAGE,)}, False),
        (LOCAL, {"Sec-Fetch-Site": "cross-site"}, {"allowed_origins": (PAGE,)}, False),
        (REMOTE, {"Origin": PAGE}, {"allowed_origins": (PAGE,)}, False),
        (LOCAL, {"Origin": "null"}, {"allowed_origins": ("*",)}, True),
        (
            LOCAL,
            {"Host": "app.example.org", "Sec-Fetch-Site": "same-origin"},
            {"allowed_origins": (PAGE,), "allow_keyless": True},
            True,
        ),
    ],
)
def test_without_keys_only_those_whom_the_operator_names_are_let_in(peer, headers, access, expected):
    assert is_let_in(in_process(peer, **access), headers) == expected


def test_with_keys_no_flag_lets_anyone_in_without_one(tmp_path):
    key = add_key(tmp_path / "keys", "alice")
    client = in_process(keys=Keys.read(tmp_path / "keys"), allowed_origins=("*",), allow_keyless=True)
    assert not is_let_in(client, {"Origin": PAGE})
    assert is_let_in(client, {"Authorization": f"Bearer {key}"})
    assert is_let_in(client, {"x-api-key": key})
    assert [client.get(path).status_code for path in ("/live", "/version", "/metrics")] == [200, 200, 401]


def test_an_allowed_page_passes_its_preflight_without_a_key_and_can_read_a_refusal(tmp_path):
    add_key(tmp_path / "keys", "alice")
    client = in_process(keys=Keys.read(tmp_path / "keys"), allowed_origins=(PAGE,))
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    allowed = client.options("/v1/completions", headers=asking | {"Origin": PAGE})
    other = client.options("/v1/completions", headers=asking | {"Origin": "https://example.com"})
    refused = client.post("/v1/completions", headers={"Origin": PAGE})
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert (other.status_code, other.headers.get("access-control-allow-origin")) == (401, None)
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, PAGE)


def test_a_refusal_is_logged_with_the_callers_id_and_none_of_its_text():
    lines = []
    client = in_process(log=lambda event, **fields: lines.append(fields))
    unknown = client.get("/secret", headers={"X-Request-Id": "a" * 5000})
    client.post("/v1/completions", json={"prompt": "secret", "stream": "secret"})
    wrong_method = client.get("/v1/completions")
    assert unknown.headers["x-request-id"] == lines[0]["request_id"] == "a" * 200
    assert "POST /v1/completions" in wrong_method.json()["error"]["message"]
    assert [line["status"] for line in lines] == [404, 400, 405]
    assert "secret" not in json.dumps(lines)
