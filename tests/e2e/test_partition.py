"""Hosts in network namespaces of their own, joined over TCP, are cut off and come back.

The namespaces have no name and no way out, and end with the test's processes.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess

import pytest

from cluster import FIXTURES, PATIENCE, Process, wait_until
from fleet import ROLES, Fleet

CLONE_NEWNET = 0x40000000
THIS_NAMESPACE = "/proc/thread-self/ns/net"
TOOLS_PATH = f"{os.environ['PATH']}:/usr/sbin"
# Packets vanish in both directions, so no socket learns anything from them.
BLACK_HOLE = """
table inet cut {
    chain inbound { type filter hook prerouting priority 0; iifname "wire" drop; }
    chain outbound { type filter hook postrouting priority 0; oifname "wire" drop; }
}
"""
libc = ctypes.CDLL(None, use_errno=True)


def enter(namespace):
    assert libc.setns(namespace, CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


@contextlib.contextmanager
def coming_back():
    with open(THIS_NAMESPACE, "rb") as home:
        try:
            yield
        finally:
            if os.stat(THIS_NAMESPACE).st_ino != os.fstat(home.fileno()).st_ino:
                enter(home.fileno())


class Host:
    def __init__(self):
        with coming_back():
            if libc.unshare(CLONE_NEWNET) != 0:
                pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
            self.namespace = os.open(THIS_NAMESPACE, os.O_RDONLY)

    @contextlib.contextmanager
    def inside(self):
        """Sockets and processes that this thread makes in the block belong to the host."""
        with coming_back():
            enter(self.namespace)
            yield

    def run(self, command, script=None):
        with self.inside():
            subprocess.run(
                command.split(), input=script, env={"PATH": TOOLS_PATH}, text=True, check=True
            )


@pytest.fixture
def hosts():
    """Three, at 10.77.0.1 to 10.77.0.3, on a bridge in the first."""
    for tool, package in (("ip", "iproute2"), ("nft", "nftables")):
        if not shutil.which(tool, path=TOOLS_PATH):
            pytest.skip(f"needs {package}")
    made = [Host() for _ in range(3)]
    made[0].run("ip link add wire type bridge")
    for number, host in enumerate(made, 1):
        if number > 1:
            there = f"/proc/{os.getpid()}/fd/{host.namespace}"
            made[0].run(f"ip link add port{number} type veth peer name wire netns {there}")
            made[0].run(f"ip link set port{number} master wire up")
        host.run(f"ip address add 10.77.0.{number}/24 dev wire")
        host.run("ip link set wire up")
        host.run("ip link set lo up")
    yield made
    for host in made:
        os.close(host.namespace)


def test_a_partition_and_its_healing_fail_no_request(hosts, tmp_path):
    flags = ["--kv-cache-memory-bytes", "64MiB"]
    with hosts[0].inside(), Fleet(FIXTURES / "colour", 2, flags) as fleet:
        router = fleet.add_router("tcp://10.77.0.1:7000")
        members = {}
        for host in hosts[1:]:
            with host.inside():
                members[host] = [fleet.add_member(role) for role in ROLES]
        fleet.wait_for_state(fleet.members)

        def wait_for_answers():
            goal = fleet.total("request_success_total") + 64
            wait_until(lambda: fleet.total("request_success_total") >= goal, "more answers")

        flags = ["--soak", "--seed", 1, "--duration", PATIENCE, "--output-json", tmp_path / "r"]
        with Process("tessera-loadtest", router.url, *flags):
            # While the second host is cut off, only the one that came back can answer.
            for host, its_members in members.items():
                wait_for_answers()
                host.run("nft --file -", BLACK_HOLE)
                fleet.wait_for_state(its_members, "gone")
                wait_for_answers()
                host.run("nft delete table inet cut")
                fleet.wait_for_state(its_members)
            wait_for_answers()

        report = json.loads((tmp_path / "r").read_text())
        assert (report["wrong"], report["errors"]) == (0, {})
        assert fleet.total("request_stream_migrations_total") > 0
        assert fleet.total("encoder_tiles_retried_total") > 0
        wait_until(lambda: not fleet.busy_gauges(), "the gauges to be zero")
        fleet.stop_all()
