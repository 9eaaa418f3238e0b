"""A Hub on loopback that serves one folder, keeps its weights on a second host, and misbehaves on request.

Like the real one, it signs an address for the Range that it was resolved with, lets signatures expire, holds its
resolver to a quota, and redirects small files and renamed repositories by relative addresses. The same folder is also
a data set.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support.command import run
from tests.support.waiting import WAIT_SECONDS

REPO = "org/tiny"
DATASET = "org/talks"
FORMER_NAME = "org/former"
COMMIT = "c0ffee" * 6 + "abcd"
_PIECE = 2**20
_LARGE_FILES = (".safetensors", ".gguf", ".parquet", ".gz")


class Hub:
    def __init__(self, folder):
        self.folder = folder
        self.commit = COMMIT
        self.requests = []  # (is_storage, path, headers)
        self.served = 0  # bytes of weight files
        # Each names the fault of a request, if it is to have one: a word that `_Handler` knows, or a status.
        self.fault = lambda number: None  # for weights, by the request's number
        self.hub_fault = lambda path: None  # for all else
        self.signature = 0  # of the storage addresses that are valid
        self.quota = 3000  # of the resolver in a window, which a 429 ends
        self.is_mirror = False  # which serves every file itself
        self.is_gated = False
        self.is_stuck = threading.Event()  # set once a client has been left to wait
        self.is_closing = threading.Event()
        self.url = self.storage_url = None
        self.lock = threading.Lock()
        self.reads = self.resolved_in_window = 0

    def resolutions(self):
        return [path for is_storage, path, _ in self.requests if not is_storage and path.endswith(".safetensors")]

    def shards(self):
        return sorted(self.folder.glob("*.safetensors"))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = WAIT_SECONDS

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response_only(status)
        for name, value in {"Content_Length": len(body) if length is None else length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        self.hub, parts = self.server.hub, urlsplit(self.path)
        path = unquote(parts.path)
        self.hub.requests.append((self.server.is_storage, path, dict(self.headers)))
        if self.server.is_storage:
            self.serve_weights(path[1:], parse_qs(parts.query))
        elif self.misbehaves(self.hub.hub_fault(path)):
            pass
        elif FORMER_NAME in path:
            self.reply(307, Location=self.path.replace(FORMER_NAME, REPO))
        elif match := re.fullmatch(rf"/api/(?:models/{REPO}|datasets/{DATASET})/revision/(.+)", path):
            self.serve_listing(match[1])
        elif match := re.fullmatch(rf"/{REPO}/resolve/(refs/pr/1|[^/]+)/(.+)", path):
            self.resolve(match[2], f"models/{REPO}")
        elif match := re.fullmatch(rf"/datasets/{DATASET}/resolve/{self.hub.commit}/(.+)", path):
            self.resolve(match[1], f"datasets/{DATASET}")
        elif match := re.fullmatch(rf"/api/resolve-cache/datasets/{DATASET}/\w+/(.+)", path):
            self.serve_unsigned(match[1])
        elif match := re.fullmatch(rf"/api/resolve-cache/models/{REPO}/\w+/(.+)", path):
            self.reply(200, (self.hub.folder / match[1]).read_bytes(), **self.identity(match[1]))
        else:
            self.reply(404, X_Error_Code="RepoNotFound")

    def do_HEAD(self):
        self.do_GET()

    def serve_listing(self, revision):
        if revision not in ("main", "refs/pr/1", self.hub.commit):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = (path.relative_to(self.hub.folder) for path in self.hub.folder.rglob("*") if path.is_file())
        siblings = [{"rfilename": file.as_posix()} for file in files]
        return self.reply(200, json.dumps({"id": REPO, "sha": self.hub.commit, "siblings": siblings}).encode())

    def identity(self, name):
        return {"X_Repo_Commit": self.hub.commit, "ETag": f'"{hashlib.sha256(name.encode()).hexdigest()}"'}

    def resolve(self, name, repository):
        hub, identity, size = self.hub, self.identity(name), (self.hub.folder / name).stat().st_size
        with hub.lock:
            is_over = hub.resolved_in_window >= hub.quota
            hub.resolved_in_window = 0 if is_over else hub.resolved_in_window + 1
        if is_over:
            self.reply(429, RateLimit='"resolvers";r=0;t=0')
        elif hub.is_gated:
            self.reply(403, X_Error_Code="GatedRepo")
        elif not name.endswith(_LARGE_FILES):
            self.reply(307, Location=f"/api/resolve-cache/{repository}/{hub.commit}/{quote(name)}")
        elif not hub.is_mirror:
            signed = f"signature={hub.signature}&range={quote(self.headers.get('Range', 'any'))}"
            location = f"{hub.storage_url}/{quote(name)}?{signed}"
            self.reply(302, Location=location, X_Linked_Size=size, X_Linked_ETag=identity["ETag"], **identity)
        else:
            self.serve_unsigned(name)

    def serve_unsigned(self, name):
        if self.command == "HEAD":
            self.reply(200, length=(self.hub.folder / name).stat().st_size, **self.identity(name))
        else:
            self.serve_weights(name, None)

    def serve_weights(self, name, signed):
        hub, asked = self.hub, self.headers.get("Range")
        with hub.lock:
            hub.reads += 1
            fault = hub.fault(hub.reads)
            hub.signature += fault == "expire"
        if signed and (signed["signature"] != [str(hub.signature)] or signed["range"] not in (["any"], [asked])):
            return self.reply(403)
        if self.misbehaves(fault):
            return None
        size = (hub.folder / name).stat().st_size
        if not asked or fault == "ignore":
            self.reply(200, length=size)
            return self.send_bytes(name, 0, size, fault)
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", asked).groups()
        first, end = int(first) + (fault == "shift"), min(int(last or size) + 1, size)
        if first >= size:
            return self.reply(416)
        length = end - first + {"short": -1, "long": 1}.get(fault, 0)
        self.reply(206, length=length, Content_Range=f"bytes {first}-{end - 1}/{size}")
        return self.send_bytes(name, first, length, fault)

    def send_bytes(self, name, first, length, fault):
        self.close_connection = fault is not None
        with (self.hub.folder / name).open("rb") as file:
            file.seek(first)
            left = length // 2 if fault in ("drop", "stall in body", "trickle") else length
            while piece := file.read(min(left, _PIECE)):
                with self.hub.lock:
                    self.hub.served += len(piece)
                self.wfile.write(piece)
                left -= len(piece)
            if fault == "stall in body":
                self.stall()
            while fault == "trickle" and file.tell() < first + length - 1 and not self.hub.is_closing.wait(0.05):
                self.wfile.write(file.read(1))
            if fault == "trickle":
                self.stall()

    def misbehaves(self, fault):
        """Act out a fault that takes the place of the whole reply."""
        if isinstance(fault, int):
            self.reply(fault, Retry_After=0)
        elif fault == "pause":
            self.reply(429, Retry_After=300)
            self.hub.is_stuck.set()
        elif fault == "pause until":
            self.reply(503, Date="Wed, 21 Oct 2015 07:28:00 GMT", Retry_After="Wed, 21 Oct 2015 07:30:00 GMT")
        elif fault == "stall":
            self.stall()
        elif fault == "trickle in headers":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Padding: ")
            while not self.hub.is_closing.wait(0.05):
                self.wfile.write(b"x")
        elif fault != "hang up":
            return False
        self.close_connection = not isinstance(fault, int) and not fault.startswith("pause")
        return True

    def stall(self):
        self.hub.is_stuck.set()
        self.hub.is_closing.wait(WAIT_SECONDS)


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(folder):
    hub = Hub(folder)
    servers = [_Server(("127.0.0.1", 0), _Handler) for _ in range(2)]
    hub.url, hub.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in servers)
    for is_storage, server in enumerate(servers):
        server.hub, server.is_storage = hub, bool(is_storage)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.is_closing.set()
        for server in servers:
            server.shutdown()
            server.server_close()


@contextmanager
def as_the_hub(folder, monkeypatch):
    """Serve a folder to this process, which gets an empty cache beside it, a token and short pauses."""
    with serving(folder) as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder.parent / "cache"))
        monkeypatch.setattr("convert.sources.hub.http.BACKOFF_SECONDS", (0.001,) * 7)
        monkeypatch.setenv("HF_TOKEN", "secret")
        yield hub


def environment_for(hub):
    """The same for another process."""
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_CACHE": str(hub.folder.parent / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_TOKEN": "secret",
    }


def from_hub(hub, *options, repo=REPO):
    """Convert in this process, and return how that went and the output's path."""
    path = hub.folder.parent / "from-hub.gguf"
    return run(repo, "--outfile", path, "--model-name", "Tiny", *options), path
