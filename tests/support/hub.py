"""A Hub on loopback that serves one folder, keeps its weights on a second host, and misbehaves on request."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPO = "org/tiny"
COMMIT = "c0ffee" * 6 + "abcd"


class Hub:
    def __init__(self, folder):
        self.folder = folder
        self.requests = []  # (is_storage, path, headers)
        self.fault = lambda number: None  # names the fault of each request for weights
        self.signature = 0  # of the storage addresses that are valid
        self.url = self.storage_url = None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body) if length is None else length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server.hub, unquote(self.path)
        hub.requests.append((self.server.is_storage, path, dict(self.headers)))
        name = path.removeprefix(f"/{REPO}/resolve/{COMMIT}/")
        if self.server.is_storage:
            self.serve_range(hub, *path[1:].split("/"))
        elif path in (f"/api/models/{REPO}/revision/{revision}" for revision in ("main", "refs/pr/1", COMMIT)):
            siblings = [{"rfilename": file.name} for file in hub.folder.iterdir()]
            self.reply(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        elif name == path:
            self.reply(404, X_Error_Code="RevisionNotFound" if REPO in path else "RepoNotFound")
        elif name.endswith(".safetensors"):
            self.reply(302, Location=f"{hub.storage_url}/{hub.signature}/{name}")
        else:
            self.reply(200, (hub.folder / name).read_bytes())

    def serve_range(self, hub, signature, name):
        data = (hub.folder / name).read_bytes()
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        fault = hub.fault(sum(is_storage for is_storage, _, _ in hub.requests))
        hub.signature += fault == "expire"
        if fault == "shift":
            first, last = first + 1, last + 1
        body, stated = data[first : last + 1], f"bytes {first}-{last}/{len(data)}"
        self.close_connection = fault in ("drop", "hang up", "stall")
        if int(signature) != hub.signature:
            self.reply(403)
        elif fault == "stall":
            threading.Event().wait(0.6)
        elif fault == "ignore":
            self.reply(200, data)
        elif fault in ("throttle", "fail"):
            self.reply(429 if fault == "throttle" else 503, Retry_After=0)
        elif fault == "drop":
            self.reply(206, body[: len(body) // 2], len(body), Content_Range=stated)
        elif fault != "hang up":
            self.reply(206, {"short": body[:-1], "long": body + b"x"}.get(fault, body), Content_Range=stated)


@contextmanager
def serving(folder):
    hub = Hub(folder)
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
    hub.url, hub.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in servers)
    for is_storage, server in enumerate(servers):
        server.hub, server.is_storage = hub, bool(is_storage)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        for server in servers:
            server.shutdown()
            server.server_close()
