"""A cluster whose routers and members are started apart, as on many hosts. Standard library."""

from __future__ import annotations

import itertools
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from cluster import DEVICE, SANITIZER_REPORT, Client, Process, wait_until

ROLES = ("encoder", "worker")
# Each is zero in a cluster that has no work.
GAUGES = [
    f"tessera_{name}"
    for name in (
        *("num_requests_running", "num_requests_waiting", "num_requests_open"),
        *("num_requests_paused", "kv_pages_used", "tile_queue_depth", "worker_queue_depth"),
        "router_memory_bytes",
    )
]


class Node(Process):
    id: str


class Router(Node, Client):
    address: str  # where members join it

    def listing(self, member: Member) -> dict[str, Any]:
        """The member's entry in /v1/cluster; one that is not listed counts as gone."""
        listed = [m for m in self.call("/v1/cluster")["members"] if m["id"] == member.id]
        live = [m for m in listed if m["state"] != "gone"]
        return live[0] if live else {"state": "gone", "running": 0}


class Member(Node):
    role: str
    flags: list[object]


class Fleet:
    """Leaving its `with` block kills what still runs. Logs go to `logs`, if that is given."""

    def __init__(
        self,
        model: Path,
        heartbeat: float,
        worker_flags: Sequence[object] = (),
        device: str = DEVICE,
        logs: Path | None = None,
    ) -> None:
        self.routers: list[Router] = []
        self.members: list[Member] = []
        self.folder = Path(tempfile.mkdtemp(prefix="tessera-"))
        self._common = [model, "--heartbeat-timeout", heartbeat]
        self._env = {"TESSERA_JOIN_SECRET": secrets.token_hex(16)}
        self._device = device
        self._worker_flags = worker_flags
        self._logs = logs
        self._numbers = itertools.count()

    def add_router(self, address: str | None = None, *flags: object) -> Router:
        """Without an address, the first router takes a local socket and the others TCP ports."""
        name = f"router-{next(self._numbers)}"
        # Outgoing connections use 127.0.0.1, so none takes this port before a replacement does.
        address = address or ("tcp://127.0.0.2:0" if self.routers else f"ipc://{self.folder}/join")
        url_file = self.folder / f"{name}.url"
        flags = ("--port", 0, "--url-file", url_file, "--router", address, *flags)
        router = Router("tessera-router", *self._common, *flags, env=self._env)
        router.id = name
        self.routers.append(router)
        router.address = router.wait_for_log(r"((?:ipc|tcp)://[^\s,;]+)[\s,;]")[1]
        url = wait_until(lambda: url_file.exists() and url_file.read_text(), f"{name}'s URL")
        Client.__init__(router, str(url).strip())
        return router

    def add_member(self, role: str) -> Member:
        """Starts one that joins every router, and does not wait for it."""
        name = f"{role}-{next(self._numbers)}"
        flags: list[object] = ["--router", ",".join(router.address for router in self.routers)]
        flags += ["--member-id", name, "--device", self._device, "--threads", 1]
        if role == "worker":
            flags += ["--gpu-memory-utilization", 0.05, *self._worker_flags]
        member = Member(f"tessera-{role}", *self._common, *flags, env=self._env)
        member.id, member.role, member.flags = name, role, flags
        self.members.append(member)
        return member

    def pool(self, role: str) -> list[Member]:
        return [member for member in self.members if member.role == role]

    def is_in_state(self, member: Member, state: str) -> bool:
        """Whether every router says so."""
        assert member.popen.poll() is None, f"{member.id} ended:\n{member.log[-2000:]}"
        return all(router.listing(member)["state"] == state for router in self.routers)

    def wait_for_state(self, members: Iterable[Member], state: str = "ready") -> None:
        members = list(members)
        names = ", ".join(member.id for member in members)
        wait_until(lambda: all(self.is_in_state(m, state) for m in members), f"{names}: {state}")

    def has_work(self, member: Member) -> bool:
        return any(router.listing(member)["running"] for router in self.routers)

    def total(self, series: str) -> float:
        return sum(router.metrics()[f"tessera_{series}"] for router in self.routers)

    def busy_gauges(self) -> list[str]:
        readings = [(router.id, router.metrics()) for router in self.routers]
        return [f"{g} is {now[g]:g} on {name}" for name, now in readings for g in GAUGES if now[g]]

    def remove(self, node: Node) -> int:
        """Waits for the end of a router or member, forgets it, and returns its exit status."""
        status, log = node.wait(), node.log
        self.routers = [router for router in self.routers if router is not node]
        self.members = [member for member in self.members if member is not node]
        if self._logs:
            (self._logs / f"{node.id}.log").write_text(log)
        assert not SANITIZER_REPORT.search(log), f"{node.id}:\n{log[-6000:]}"
        node.__exit__(None, None, None)
        return status

    def stop(self, node: Node) -> None:
        """Sends SIGTERM and demands a clean exit."""
        node.popen.terminate()
        status = self.remove(node)
        assert status == 0, f"{node.id} ended with {status} after SIGTERM"

    def stop_all(self) -> None:
        for node in [*self.members, *self.routers]:
            self.stop(node)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        nodes: list[Node] = [*self.members, *self.routers]
        for node in nodes:
            node.popen.kill()
        shutil.rmtree(self.folder)
        for node in nodes:
            self.remove(node)
