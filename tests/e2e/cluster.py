"""Starts Tessera's real programs and talks to them, with the standard library alone.

TESSERA_BUILD names the folder that holds bin/ (a build or an unpacked tarball), and
TESSERA_TEST_DEVICE the device, cpu or cuda.
"""

from __future__ import annotations

import base64
import contextlib
import http.client
import itertools
import json
import os
import re
import signal
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import urlsplit

if TYPE_CHECKING:
    import openai

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("TESSERA_BUILD", "build")
FIXTURES = ROOT / "tests" / "fixtures"
DEVICE = os.environ.get("TESSERA_TEST_DEVICE", "cpu")
# Only ends a test that hangs; no test asserts that anything is quick.
PATIENCE = 180.0

SANITIZER_REPORT = re.compile(r"ERROR: \w+Sanitizer|: runtime error: ")
# What `tessera serve` logs when a child dies, or will not stop cleanly.
CHILD_FAILURE = re.compile(r" serve: \w+ \(pid (\d+)\) (?:exited with status|was killed by) ")

T = TypeVar("T")
Env = Mapping[str, object] | None
Headers = Mapping[str, str] | None


def program(name: str) -> Path:
    return BUILD / "bin" / name


def environment(extra: Env = None) -> dict[str, str]:
    """This process's variables, less any that would act as a flag, plus `extra`."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TESSERA_") or name == "TESSERA_CUDA_PORTABLE"
    }
    return kept | {name: str(value) for name, value in (extra or {}).items()}


def drive(tool: str, requests: list[dict[str, Any]], *args: Path) -> list[Any]:
    """The replies of a program in tests/tools, one for each request."""
    done = subprocess.run(
        [BUILD / "tests" / "tools" / tool, *args],
        input="".join(json.dumps(request) + "\n" for request in requests),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    replies = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(replies) == len(requests)
    return replies


def run(name: str, *args: object, env: Env = None) -> subprocess.CompletedProcess[str]:
    """Runs one of the programs to its end."""
    done = subprocess.run(
        [str(arg) for arg in (program(name), *args)],
        env=environment(env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=PATIENCE,
    )
    assert not SANITIZER_REPORT.search(done.stderr), done.stderr
    return done


def wait_until(condition: Callable[[], T | None], what: str) -> T:
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def data_url(picture: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(picture).decode()}"


def uncached() -> dict[str, str]:
    """A field that keeps a request from sharing any work with another."""
    return {"cache_salt": uuid.uuid4().hex}


class Process:
    """One program in the background, in a process group of its own, with its output in a log.

    Leaving its `with` block stops it and demands a clean exit, unless `wait` already took the
    status. The log is printed when anything fails.
    """

    running: list[Process] = []

    def __init__(
        self, name: str, *args: object, env: Env = None, wrapper: Sequence[str] = ()
    ) -> None:
        """`wrapper` is a command that ends by executing its arguments."""
        self.name = name
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._waited = False
        self.popen = subprocess.Popen(
            [str(arg) for arg in (*wrapper, program(name), *args)],
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        self.pid = self.popen.pid
        Process.running.append(self)

    @property
    def log(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        def found() -> re.Match[str] | None:
            status = self.popen.poll()
            match = re.search(pattern, self.log)
            assert match or status is None, f"{self.name} ended with {status}:\n{self.log}"
            return match

        return wait_until(found, f"/{pattern}/ in the log of {self.name}")

    def wait(self) -> int:
        """Waits for the end and hands the exit status to the test to judge."""
        self._waited = True
        return self.popen.wait(PATIENCE)

    def stop(self) -> None:
        """Sends SIGTERM and checks that the program ends cleanly."""
        self.popen.terminate()
        status = self.wait()
        assert status == 0, f"{self.name} ended with {status}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        failed = True
        try:
            if error is None:
                if not self._waited:
                    self.stop()
                assert not SANITIZER_REPORT.search(self.log), "a sanitizer made a report"
                failed = False
        finally:
            if self.popen.poll() is None:
                os.killpg(self.pid, signal.SIGKILL)
                self.popen.wait()
            if failed:
                print(f"--- log of {self.name} ---\n{self.log}", file=sys.stderr)
            Process.running.remove(self)
            self._log.close()


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode()

    def json(self) -> Any:
        return json.loads(self.body)


class Client:
    """HTTP to one router. Every call has a connection of its own, so threads may share it."""

    def __init__(self, url: str, api_key: str | None = None, trust: str | None = None) -> None:
        """`trust` is the file of the certificate that an https URL must show."""
        self.tls = ssl.create_default_context(cafile=trust) if trust else None
        self.url = url
        self.api_key = api_key
        parts = urlsplit(url)
        self.host, self.port = parts.hostname or "", parts.port or 80

    @contextlib.contextmanager
    def open(
        self, method: str, path: str, body: object = None, headers: Headers = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Yields the unread response, then hangs up. Bytes go as they are, the rest as JSON."""
        sent = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        if body is not None:
            sent["Content-Type"] = "application/json"
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = (
            http.client.HTTPSConnection(self.host, self.port, timeout=PATIENCE, context=self.tls)
            if self.tls
            else http.client.HTTPConnection(self.host, self.port, timeout=PATIENCE)
        )
        with contextlib.closing(connection):
            connection.request(method, path, data, sent | dict(headers or {}))
            with connection.getresponse() as response:
                yield response

    def request(
        self, method: str, path: str, body: object = None, headers: Headers = None
    ) -> Reply:
        with self.open(method, path, body, headers) as response:
            return Reply(response.status, response.headers, response.read())

    def get(self, path: str, headers: Headers = None) -> Reply:
        return self.request("GET", path, None, headers)

    def post(self, path: str, body: object, headers: Headers = None) -> Reply:
        return self.request("POST", path, body, headers)

    def call(self, path: str, body: object = None) -> Any:
        """The JSON of a POST (or of a GET, without a body) that must succeed."""
        reply = self.get(path) if body is None else self.post(path, body)
        assert reply.status == 200, f"{path} gave {reply.status}: {reply.text}"
        return reply.json()

    def stream(self, path: str, body: Mapping[str, object]) -> Iterator[Any]:
        """Posts with "stream": true and yields each event's JSON. The stream must end in [DONE].

        Closing the generator early hangs up.
        """
        with self.open("POST", path, {**body, "stream": True}) as response:
            assert response.status == 200, f"{path} gave {response.status}: {response.read()!r}"
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    yield json.loads(line.removeprefix(b"data:"))
        raise AssertionError("the stream ended without [DONE]")

    def metrics(self) -> dict[str, float]:
        """Every series under its full name with labels, and each name's sum under the name."""
        values: dict[str, float] = {}
        for line in self.get("/metrics").text.splitlines():
            if line and not line.startswith("#"):
                series, value = line.rsplit(" ", 1)
                for key in {series, series.partition("{")[0]}:
                    values[key] = values.get(key, 0.0) + float(value)
        return values

    def members(self, role: str | None = None) -> list[dict[str, Any]]:
        """The ready members, of one role or of both."""
        listed = self.call("/v1/cluster")["members"]
        return [m for m in listed if m["state"] == "ready" and role in (None, m["role"])]

    @cached_property
    def openai(self) -> openai.OpenAI:
        import openai  # GPU hosts often lack the package, and most tests do without it.

        key = self.api_key or "none"
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE
        )


def device_flags() -> list[str]:
    """Flags for `serve` or a worker; on a GPU they leave room for several clusters at once."""
    return ["--device", DEVICE] + (["--gpu-memory-utilization", "0.1"] if DEVICE == "cuda" else [])


class Cluster(Process, Client):
    """`with Cluster(model, flags...) as cluster`: `tessera serve`, with every member ready.

    A child that dies or stops uncleanly fails the test, unless `kill` did it.
    """

    def __init__(self, model: object, *flags: object, env: Env = None) -> None:
        Process.__init__(
            self, "tessera", "serve", model, "--port", 0, *device_flags(), *flags, env=env
        )
        self._killed: set[int] = set()
        after = dict(itertools.pairwise(map(str, flags)))
        try:
            url = self.wait_for_log(r"is ready at (https?://\S+)\n")[1]
            Client.__init__(self, url, after.get("--api-key"), after.get("--ssl-certfile"))
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def kill(self, pid: int, number: int = signal.SIGKILL) -> None:
        """Signals one of the cluster's processes, whose death is then no failure."""
        self._killed.add(pid)
        os.kill(pid, number)

    def stop(self) -> None:
        super().stop()
        failed = {int(pid) for pid in CHILD_FAILURE.findall(self.log)} - self._killed
        assert not failed, f"processes {sorted(failed)} of the cluster ended badly"
