"""Plain HTTP, for what the openai package would not send."""

import http.client
import json


def connect(client):
    return http.client.HTTPConnection(client.url.removeprefix("http://"), timeout=30)


def fetch(client, path, body=None, **headers):
    """The status, and the body, parsed if it is JSON."""
    connection = connect(client)
    try:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if data is None else "POST", path, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.getheader("content-type") else text
    finally:
        connection.close()
