"""A stand-in for the Hugging Face hub on loopback, with a second server as its file store."""

from __future__ import annotations

import hashlib
import json
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

NAME = "owner/model"
PAGE_SIZE = 3


def is_large(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".onnx"))


def checksum(name: str, content: bytes) -> str:
    if is_large(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@dataclass
class Seen:
    path: str
    port: int
    authorization: str | None
    range: str | None


class Handler(BaseHTTPRequestHandler):
    hub: MockHub

    def log_message(self, format: str, *args: object) -> None:
        pass

    def reply(self, status: int, body: bytes = b"", **headers: object) -> None:
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        hub, headers = self.hub, self.headers
        port = self.connection.getsockname()[1]
        hub.seen.append(Seen(self.path, port, headers["Authorization"], headers["Range"]))
        if hub.outages:
            hub.outages -= 1
            self.reply(503)
        elif found := re.fullmatch(f"/api/models/{NAME}/revision/([^/]+)", self.path):
            self.resolve(unquote(found[1]))
        elif found := re.fullmatch(rf"/api/models/{NAME}/tree/(\w+)(?:\?from=(\d+))?", self.path):
            self.list_page(found[1], int(found[2] or 0))
        elif found := re.fullmatch(rf"/({NAME}/resolve|store)/(\w+)/(.+)", self.path):
            name = unquote(found[3])
            if found[1] != "store" and not self.is_allowed():
                self.reply(401, X_Error_Code="GatedRepo")
            elif found[1] != "store" and is_large(name):
                self.reply(302, Location=f"{hub.store_url}/store/{found[2]}/{found[3]}")
            else:
                self.send_file(name, hub.commits[found[2]][name])
        else:
            self.reply(401)

    def is_allowed(self) -> bool:
        return not self.hub.token or self.headers["Authorization"] == f"Bearer {self.hub.token}"

    def resolve(self, revision: str) -> None:
        commit = self.hub.refs.get(revision, revision)
        if commit in self.hub.commits:
            self.reply(200, json.dumps({"sha": commit}).encode())
        else:
            self.reply(404, X_Error_Code="RevisionNotFound")

    def list_page(self, commit: str, start: int) -> None:
        files = sorted(self.hub.commits[commit].items())
        page = []
        for name, content in files[start : start + PAGE_SIZE]:
            oid = self.hub.listed_checksums.get(name, checksum(name, content))
            entry = {"type": "file", "path": name, "size": len(content), "oid": oid}
            if is_large(name):
                lfs = {"oid": oid if self.is_allowed() else "*" * 64, "size": len(content)}
                entry |= {"oid": "0" * 40, "lfs": lfs}
            page.append(entry)
        following = f"{self.hub.url}/api/models/{NAME}/tree/{commit}?from={start + PAGE_SIZE}"
        more = {"Link": f'<{following}>; rel="next"'} if start + PAGE_SIZE < len(files) else {}
        self.reply(200, json.dumps(page).encode(), **more)

    def send_file(self, name: str, content: bytes) -> None:
        if not is_large(name):
            return self.reply(200, self.hub.alter(name, content))
        content = self.hub.alter(name, content)
        asked = self.headers["Range"] if self.hub.resumes else None
        start = int(asked.removeprefix("bytes=").removesuffix("-")) if asked else 0
        rest = content[start:]
        span = {"Content_Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
        sent = rest[: self.hub.break_after]
        self.reply(206 if asked else 200, sent, Content_Length=len(rest), **(span if asked else {}))


class MockHub:
    """Serves one model, NAME. Its attributes make it misbehave."""

    def __init__(self) -> None:
        self.commits: dict[str, Mapping[str, bytes]] = {}
        self.refs: dict[str, str] = {}
        self.seen: list[Seen] = []
        self.token: str | None = None  # gates the model
        self.outages = 0  # requests to answer with 503
        self.break_after: int | None = None  # bytes of a large file that a connection carries
        self.resumes = True
        self.listed_checksums: dict[str, str] = {}
        self.alter: Callable[[str, bytes], bytes] = lambda name, content: content
        handler = type("BoundHandler", (Handler,), {"hub": self})
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), handler) for _ in range(2)]
        self.port, self.store_port = (server.server_port for server in self._servers)
        self.url = f"http://127.0.0.1:{self.port}"
        self.store_url = f"http://127.0.0.1:{self.store_port}"
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.02,)).start()

    def publish(self, files: Mapping[str, bytes], revision: str = "main") -> str:
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[revision] = commit
        return commit

    def downloads(self, name: str) -> list[Seen]:
        """The requests for a large file that reached the store."""
        return [s for s in self.seen if s.port == self.store_port and s.path.endswith(name)]

    def close(self) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()
