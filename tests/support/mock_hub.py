"""One Hugging Face repository on the loopback address, for the hub's own client."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub


class MockHub(ThreadingHTTPServer):
    """It serves the files in `folder`. The main branch moves on to a new commit each time that it is listed."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.listings = 0
        self.fetched = set()  # The files that were sent whole.
        self.takes_ranges = True

    def names(self):
        return sorted(str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file())

    def go_offline(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        with contextlib.suppress(ConnectionError):
            self.wfile.write(self._send_headers())

    def _send_headers(self):
        hub = self.server
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if hub.takes_ranges else None
        named_commit = re.search("[0-9a-f]{40}", self.path)
        files = {name: (hub.folder / name).read_bytes() for name in hub.names()}
        if "/resolve/" in self.path:
            name = unquote(self.path.split("/", 5)[-1])
            body = files[name][int(wanted[1]) : int(wanted[2]) + 1] if wanted else files[name]
            if self.command == "GET" and not wanted:
                hub.fetched.add(name)
        elif "/tree/" in self.path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            hub.listings += not named_commit
            siblings = [{"rfilename": name} for name in files]
            commit = named_commit[0] if named_commit else f"{hub.listings:040}"
            body = json.dumps({"id": "a/b", "sha": commit, "siblings": siblings}).encode()
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", digest(body))
        self.send_header("X-Repo-Commit", named_commit[0] if named_commit else "")
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def mock_hub(folder, cache, monkeypatch):
    """This process has read the environment already, and an engine's processes have not, so both are changed."""
    with MockHub(folder) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        variables = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_TELEMETRY": "1"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(endpoint).model_info)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
