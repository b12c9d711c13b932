"""The units and the Debian package. The test plays systemd's part for the units' own commands."""

import contextlib
import re
import shlex
import socket
import subprocess
import tempfile
import threading
from collections import defaultdict
from pathlib import Path

import pytest

import cluster
from cluster import BUILD, FIXTURES, ROOT, Cluster, Process, wait_until
from deployment import flag_of, flags_of, free_ports, gives, local

UNITS = ROOT / "systemd"
SERVICES = {"router": "tessera-router", "encoder": "tessera-encoder@", "worker": "tessera-worker@"}


def settings(role, **specifiers):
    """Each key's values, with %x replaced by specifiers[x]."""
    values = defaultdict(list)
    text = (UNITS / f"{SERVICES[role]}.service").read_text()
    for key, value in re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE):
        values[key].append(re.sub("%(.)", lambda m: str(specifiers.get(m[1], m[0])), value))
    return values


def test_systemd_analyze_finds_nothing(tmp_path):
    for unit in [*UNITS.glob("*.service"), UNITS / "tessera.target"]:
        # It looks for a bare name only where an installation would put it.
        text = re.sub(r"(?m)^(Exec\w+=[-+]*)", rf"\1{BUILD}/bin/", unit.read_text())
        (tmp_path / unit.name).write_text(text)
    names = ["tessera.target", "tessera-router.service"]
    names += ["tessera-encoder@0.service", "tessera-worker@0.service"]
    command = ["systemd-analyze", "verify", "--recursive-errors=no"]
    done = subprocess.run(
        [*command, *(tmp_path / name for name in names)], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_every_variable_is_a_flag():
    for role in SERVICES:
        names = re.findall(r"TESSERA_\w+", " ".join(settings(role)["Environment"]))
        assert names and set(map(flag_of, names)) <= flags_of(f"tessera-{role}")
    names = re.findall(r"TESSERA_\w+", (UNITS / "tessera.env").read_text())
    assert names and set(map(flag_of, names)) <= flags_of("tessera-router")


class Service(Process):
    """A unit's ExecStart, with its variables. `heard` gathers what it tells systemd."""

    def __init__(self, role, folder, overrides):
        unit = settings(role, i=0, H="host", d=folder)
        assert unit["Type"] == ["notify"] and unit["WatchdogSec"]
        self.heard = []
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(f"{folder}/{role}.notify")
        threading.Thread(target=self.listen, daemon=True).start()
        env = dict(v.replace("/run/tessera", folder).split("=", 1) for v in unit["Environment"])
        env |= {"NOTIFY_SOCKET": self.socket.getsockname(), "WATCHDOG_USEC": 1_000_000}
        super().__init__(*shlex.split(unit["ExecStart"][0]), env=env | overrides)

    def listen(self):
        with self.socket:
            while "STOPPING=1" not in self.heard:
                self.heard += self.socket.recv(4096).decode().splitlines()

    def says(self, word, times=1):
        wait_until(lambda: self.heard.count(word) >= times, f"{word} from {self.name}")


def test_the_services_report_to_systemd_and_serve():
    (port,) = free_ports(1)
    model = FIXTURES / "tiny-command-a"
    overrides = {"TESSERA_MODEL": model, "TESSERA_PORT": port, "TESSERA_DEVICE": "cpu"}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "join-secret").write_text("a secret of this test alone\n")
        services = []
        # Members must become ready with no router, or a host of members could never start.
        for role in ("worker", "encoder", "router"):
            services.append(stack.enter_context(Service(role, folder, overrides)))
            services[-1].says("READY=1")
        client = local(port)
        wait_until(gives(client, "/health", 200), "the members")
        assert {member["id"] for member in client.members()} == {"host-encoder-0", "host-worker-0"}
        for service in services:
            service.says("WATCHDOG=1", service.heard.count("WATCHDOG=1") + 2)
        for service in services:
            service.stop()
            service.says("STOPPING=1")


def test_the_package_holds_all_that_is_needed(tmp_path, monkeypatch):
    if not (BUILD / "obj").exists():
        pytest.skip("TESSERA_BUILD is not a build folder")
    subprocess.run(["make", "-C", ROOT, "deb", f"BUILD={BUILD}", "NVCC="], check=True)
    (package,) = (BUILD / "deb").glob("*.deb")
    subprocess.run(["dpkg-deb", "--raw-extract", package, tmp_path], check=True)
    control = (tmp_path / "DEBIAN/control").read_text()
    assert re.search(r"^Depends: .*libh2o-evloop.*libnng", control, re.MULTILINE)
    for role, name in SERVICES.items():
        unit = settings(role)
        assert (tmp_path / f"lib/systemd/system/{name}.service").exists()
        assert (tmp_path / unit["EnvironmentFile"][0].lstrip("/")).exists()
        assert (tmp_path / unit["Documentation"][0].removeprefix("file:///")).exists()
    manual = tmp_path / "usr/share/doc/tessera"
    for page in {manual / "README.md", *manual.glob("*.md")}:
        for link in re.findall(r"\]\((?!http)([\w./-]+)", page.read_text()):
            assert (manual / link).exists(), f"{page.name}: {link}"
    monkeypatch.setattr(cluster, "BUILD", tmp_path / "usr")
    monkeypatch.chdir(tmp_path)
    with Cluster(FIXTURES / "tiny-command-a", "--device", "cpu") as served:
        assert served.call("/v1/completions", {"prompt": "one", "max_tokens": 1})["choices"]
