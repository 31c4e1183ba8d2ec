"""A loopback web server with one image at /file, and routes that misbehave. It records the paths it is asked for."""

import contextlib
import gzip
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route, _, argument = self.path.partition("?")
        with contextlib.suppress(ConnectionError):
            match route:
                case "/file":
                    self.answer(200, self.server.file, {"Content-Length": len(self.server.file)})
                case "/compressed":
                    self.answer(200, gzip.compress(bytes(1 << 20), mtime=0), {"Content-Encoding": "gzip"})
                case "/redirect":
                    self.answer(302, b"", {"Location": argument or self.path})
                case "/endless" | "/slow":
                    self.answer(200, b"", {})
                    while True:
                        self.wfile.write(self.server.file if route == "/endless" else b"a")
                        time.sleep(0.01)
                case _:
                    self.answer(404, b"secret", {})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(file):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.file = file
        server.paths = []
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
