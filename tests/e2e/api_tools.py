"""What the tests of the HTTP API share."""

import base64
import contextlib
import http.client
import json
import os
import signal
import socket
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cluster import DEVICE, FIXTURES, Client, Process, Reply, device_flags, uncached, wait_until
from colour_task import Picture, Task

COLOUR = FIXTURES / "colour"
CHAT = "/v1/chat/completions"
RED_BLUE = Picture("red", "blue")
LOOK = Task([RED_BLUE])
COUNT = Task([Picture("green", "yellow")], count_from=3)
# Some 8 MB of stream, far more than sockets hold, so it cannot end until the client reads.
ENDLESS = {
    "messages": COUNT.messages(),
    "temperature": 0,
    "ignore_eos": True,
    "max_tokens": 4000,
    "logprobs": True,
    "top_logprobs": 20,
    "stream": True,
}
SHORTER = ENDLESS | {"max_tokens": 800, "return_token_ids": True}


def ask(task: Task, **fields: object) -> dict[str, Any]:
    return {"messages": task.messages(), "temperature": 0, **uncached(), **fields}


def answer(client: Client, task: Task, **fields: object) -> str:
    return str(client.call(CHAT, ask(task, **fields))["choices"][0]["message"]["content"])


def text_of(events: Iterator[Any]) -> str:
    return "".join(event["choices"][0]["delta"]["content"] for event in events)


def token_id(client: Client, text: str) -> int:
    (token,) = client.call("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    return int(token)


def multipart(*fields: tuple[str, str | bytes]) -> tuple[bytes, dict[str, str]]:
    body = b""
    for name, value in fields:
        file = '; filename="a.png"' if isinstance(value, bytes) else ""
        body += f'--cut\r\nContent-Disposition: form-data; name="{name}"{file}\r\n\r\n'.encode()
        body += (value if isinstance(value, bytes) else value.encode()) + b"\r\n"
    return body + b"--cut--\r\n", {"Content-Type": "multipart/form-data; boundary=cut"}


def generated(reply: Reply) -> str:
    """The text of a reply from /generate, streamed or not."""
    assert reply.status == 200, reply.text
    if reply.headers["Content-Type"] == "application/x-ndjson":
        chunks = [json.loads(line) for line in reply.text.splitlines()]
        assert {chunk["modality"] for chunk in chunks} == {"text"}
    else:
        chunks = reply.json()["outputs"]["text"]
    return "".join(base64.b64decode(chunk["data"]).decode() for chunk in chunks)


def assert_refused(reply: Reply, status: int, *words: str) -> None:
    """In either dialect's shape."""
    assert reply.status == status, reply.text
    assert reply.headers["Content-Type"] == "application/json"
    body = reply.json()
    message = body["detail"] if "detail" in body else body["error"]["message"]
    for word in words:
        assert word in message


def wait_for(client: Client, **gauges: float) -> None:
    def reached() -> bool:
        metrics = client.metrics()
        return all(metrics[f"tessera_{name}"] == value for name, value in gauges.items())

    wait_until(reached, str(gauges))


def wait_until_idle(client: Client) -> None:
    wait_for(
        client,
        num_requests_open=0,
        num_requests_running=0,
        num_requests_waiting=0,
        kv_pages_used=0,
        tile_queue_depth=0,
        router_memory_bytes=0,
    )


def request_head(path: str, length: int) -> bytes:
    return f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n".encode()


def send_unread(client: Client, body: Mapping[str, object], path: str = CHAT) -> socket.socket:
    """Posts over a socket with a small window, and leaves the reply to the caller."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32768)
    connection.connect((client.host, client.port))
    data = json.dumps(body).encode()
    connection.sendall(request_head(path, len(data)) + data)
    return connection


def read_events(connection: socket.socket) -> list[Any]:
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        assert response.status == 200
        *events, done = response.read().removesuffix(b"\n\n").split(b"\n\n")
    assert done == b"data: [DONE]"
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


def assert_whole(events: list[Any]) -> None:
    choices = [event["choices"][0] for event in events]
    assert "".join(choice["delta"]["content"] for choice in choices).startswith(COUNT.answer)
    assert sum(len(choice["token_ids"]) for choice in choices) == SHORTER["max_tokens"]


def stalled(router: Client, body: Mapping[str, object] = SHORTER) -> socket.socket:
    """A stream that has begun, and is held because nobody reads it."""
    connection = send_unread(router, body)
    wait_for(router, num_requests_paused=1)
    return connection


@contextlib.contextmanager
def frozen(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):  # the test may have killed it
            os.kill(pid, signal.SIGCONT)


class Router(Client, contextlib.ExitStack):
    """`with Router(flags...) as router`: the router alone, whose members the test starts."""

    def __init__(self, *flags: object) -> None:
        contextlib.ExitStack.__init__(self)
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.env = {"TESSERA_ROUTER": f"ipc://{folder}/router", "TESSERA_HEARTBEAT_TIMEOUT": 120}
        url_file = folder / "url"
        self.process = self.enter_context(
            Process(
                "tessera-router", COLOUR, "--port", 0, "--url-file", url_file, *flags, env=self.env
            )
        )
        self.process.wait_for_log("members join at")
        Client.__init__(self, url_file.read_text().strip())

    def add(self, role: str, *flags: object) -> Process:
        device = device_flags() if role == "worker" else ["--device", DEVICE]
        member = self.enter_context(
            Process(f"tessera-{role}", COLOUR, *device, *flags, env=self.env)
        )
        wait_until(lambda: any(m["pid"] == member.pid for m in self.members()), f"the {role}")
        return member

    def lose(self, member: Process) -> None:
        member.popen.kill()
        member.wait()
        wait_until(lambda: all(m["pid"] != member.pid for m in self.members()), "the loss")
