"""Members and routers as separate processes on the loopback addresses: joining, and a member's
own ports."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from api_tools import CHAT, COLOUR, COUNT, ENDLESS, LOOK, answer, ask, frozen, text_of
from cluster import DEVICE, FIXTURES, PATIENCE, Client, Process, device_flags, run, wait_until
from next_release import Lane, Relay, field, fields

SECRET = "correct horse battery staple"
ENV = {"TESSERA_JOIN_SECRET": SECRET, "TESSERA_HEARTBEAT_TIMEOUT": 120}
ROLES = ("encoder", "worker")


class Router(Process, Client):
    def __init__(self, join: str, *flags: object, model: Path = COLOUR) -> None:
        flags = ("--port", 0, "--router", join, *flags)
        Process.__init__(self, "tessera-router", model, *flags, env=ENV)
        said = self.wait_for_log(r"at (http://[^\s;]+); members join at (\S+)\n")
        Client.__init__(self, said[1])
        self.addresses = said[2].split(",")
        self.address = self.addresses[-1]
        self.join_port = int(self.address.rpartition(":")[2])

    def wait_for(self, *members: Process) -> None:
        """Until these are the ready members, each once."""
        pids = sorted(member.pid for member in members)
        wait_until(lambda: sorted(m["pid"] for m in self.members()) == pids, f"members {pids}")


def member_args(role: str, routers: str, *flags: object) -> list[object]:
    device = device_flags() if role == "worker" else ["--device", DEVICE]
    return [f"tessera-{role}", COLOUR, "--router", routers, *device, *flags]


def refusal(routers: str, *flags: object, env: dict[str, object] = ENV) -> str:
    """The last words of an encoder that must give up."""
    done = run(*member_args("encoder", routers, *flags), env=env)
    assert done.returncode == 1, done.stderr
    return done.stderr.splitlines()[-1]


class Stage(contextlib.ExitStack):
    def router(self, join: str = "tcp://127.0.0.1:0", *flags: object, **more: Path) -> Router:
        return self.enter_context(Router(join, *flags, **more))

    def member(self, role: str, routers: str, *flags: object, **env: object) -> Process:
        return self.enter_context(Process(*member_args(role, routers, *flags), env=ENV | env))

    def pools(self, routers: str, *flags: object) -> list[Process]:
        return [self.member(role, routers, *flags) for role in ROLES]

    def lane(self, port: int, secret: str = SECRET) -> Lane:
        return Lane(self.enter_context(socket.create_connection(("127.0.0.1", port))), secret)

    def port(self) -> int:
        """A free one on 127.0.0.3, where no outgoing connection can take it meanwhile."""
        with socket.create_server(("127.0.0.3", 0)) as probe:
            return int(probe.getsockname()[1])


@pytest.fixture
def stage() -> Iterator[Stage]:
    with Stage() as stack:
        yield stack


def test_tcp_and_a_local_socket_at_once(stage: Stage, tmp_path: Path) -> None:
    (tmp_path / "secret").write_text(SECRET + "\n")
    router = stage.router(f"ipc://{tmp_path}/join,tcp://127.0.0.1:0")
    by_name = f"tcp://localhost:{router.join_port}"
    # The worker has three ways to one router, and the encoder needs no secret.
    args = member_args("worker", ",".join([by_name, router.address, by_name]))
    worker = stage.enter_context(Process(*args, "--join-secret-file", tmp_path / "secret"))
    encoder = stage.enter_context(Process(*member_args("encoder", router.addresses[0])))
    router.wait_for(worker, encoder)
    assert answer(router, LOOK) == LOOK.answer
    assert (tmp_path / "join").stat().st_mode & 0o777 == 0o600

    wrong = refusal(by_name, env={"TESSERA_JOIN_SECRET": SECRET + "!"})
    assert "turned away by tcp://127.0.0.1" in wrong and "different join secrets" in wrong
    router.wait_for_log("caller from 127.0.0.1: .* different join secrets")
    assert worker.log.count("joined") == 1


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (["--router", "tcp://127.0.0.1:1"], {}, "needs a shared secret"),
        (["--router", "tcp://127.0.0.1:1"], {"TESSERA_JOIN_SECRET": "short"}, "16 to 1024 bytes"),
        (["--router", "tcp://127.0.0.1:1", "--join-secret-file", "/no"], {}, "/no: No such file"),
        (["--router", "tcp://127.0.0.1:1", "--join-tls-ca", "/no"], ENV, "no tls://"),
        (["--router", "tls://127.0.0.1:1"], ENV, "tls:// needs --join-tls-c"),
        (["--router", "127.0.0.1:1"], ENV, "is not tcp://HOST:PORT"),
    ],
)
def test_flags_that_cannot_work(flags: list[str], env: dict[str, object], cause: str) -> None:
    for name, more in [("tessera-router", ["--port", 0]), ("tessera-worker", [])]:
        done = run(name, COLOUR, *flags, *more, env=env)
        assert done.returncode == 1 and cause in done.stderr, done.stderr


def test_a_later_release_in_any_mix(stage: Stage) -> None:
    router = stage.router()
    relay = stage.enter_context(Relay(router.join_port, SECRET, hello=field(1, 2)))
    router.wait_for(*stage.pools(relay.url))
    assert answer(router, COUNT) == COUNT.answer
    assert relay.kinds >= {3, 10, 11, 20, 23, 24, 25}  # Load, and all that a request takes
    assert len(relay.joins) == 8 and SECRET.encode() not in b"".join(relay.joins)

    # A join that was overheard is of no use, and earns no proof from the router.
    lane = stage.lane(router.join_port)
    lane.take_challenge()
    lane.send(relay.joins[0])
    assert fields(lane.receive()) == {3: bytes(32)}

    with Relay(router.join_port, SECRET, hello=field(1, 3) + field(2, 2)) as too_new:
        assert "speaks protocols 2 to 3 and the router 1 to 1" in refusal(too_new.url)
    with Relay(router.join_port, SECRET, welcome=field(2, 2)) as too_new:
        assert "the router chose protocol 2" in refusal(too_new.url)


def test_a_router_must_prove_the_secret_too(stage: Stage) -> None:
    door = stage.enter_context(socket.create_server(("127.0.0.1", 0)))
    door.settimeout(PATIENCE)
    member = stage.member("encoder", f"tcp://127.0.0.1:{door.getsockname()[1]}")
    lane = Lane(stage.enter_context(door.accept()[0]), SECRET)
    lane.give_challenge()
    assert lane.unseal("member")
    lane.send(lane.received)  # its own proof, for want of the secret
    assert member.wait() == 1 and "different join secrets" in member.log


def certify(folder: Path, name: str, authority: str | None = None) -> Path:
    """One file with a key, and a certificate for 127.0.0.1."""
    path = folder / f"{name}.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", "-"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command += ["-CA", f"{folder}/{authority}.pem"] if authority else []
    path.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    return path


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_tls(stage: Stage, tmp_path: Path) -> None:
    ours, others = certify(tmp_path, "ours"), certify(tmp_path, "others")
    trust, identity = ["--join-tls-ca", ours], ["--join-tls-cert", certify(tmp_path, "a", "ours")]
    router = stage.router("tls://127.0.0.1:0", *trust, *identity)
    router.wait_for(*stage.pools(router.address, *trust, *identity))
    assert answer(router, COUNT) == COUNT.answer

    assert "not trusted" in refusal(router.address, "--join-tls-ca", others, *identity)
    assert "mismatch" in refusal(f"tls://localhost:{router.join_port}", *trust, *identity)
    assert "certificate required" in refusal(router.address, *trust)
    assert "unknown ca" in refusal(router.address, *trust, "--join-tls-cert", others)
    wrong = {"TESSERA_JOIN_SECRET": SECRET + "!"}
    assert "join secrets" in refusal(router.address, *trust, *identity, env=wrong)
    assert "--join-tls-key" in refusal(router.address, *trust, *identity, "--join-tls-key", others)


def test_several_routers(stage: Stage) -> None:
    steady, restarted = stage.router(), stage.router("tcp://127.0.0.3:0")
    other_model = stage.router("tcp://127.0.0.3:0", model=FIXTURES / "tiny-smolvlm")
    mute = stage.enter_context(socket.create_server(("127.0.0.1", 0)))
    routers = [f"tcp://127.0.0.1:{mute.getsockname()[1]}", other_model.address]
    members = stage.pools(",".join([*routers, restarted.address, steady.address]))
    for router in (steady, restarted):
        router.wait_for(*members)
    for member in members:
        member.wait_for_log(f"turned away by {re.escape(other_model.address)}")
    assert "turned away" in refusal(other_model.address)

    stream = restarted.stream(CHAT, ask(COUNT))
    first = next(stream)
    with frozen(restarted.pid):
        assert answer(steady, COUNT) == COUNT.answer
    assert text_of(iter([first, *stream])) == COUNT.answer

    restarted.popen.kill()
    restarted.wait()
    other_model.stop()
    for address in (restarted.address, other_model.address):
        router = stage.router(address)
        router.wait_for(*members)
        assert answer(router, LOOK) == LOOK.answer
    assert {member.log.count(f"joined {steady.address}") for member in members} == {1}


def test_a_name_is_followed(stage: Stage, tmp_path: Path) -> None:
    hosts, port = tmp_path / "hosts", stage.port()
    hosts.write_text("127.0.0.4 routers.test\n127.0.0.5 routers.test\n")
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    mounts = f"for f in hosts nsswitch.conf; do mount --bind {tmp_path}/$f /etc/$f || exit; done"
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mounts}; exec "$@"', "-"]
    if subprocess.run([*private, "true"], check=False).returncode != 0:
        pytest.skip("needs a mount namespace")

    routers = [stage.router(f"tcp://127.0.0.{n}:{port}") for n in (4, 5, 6)]
    args = member_args("encoder", f"tcp://routers.test:{port}")
    env = ENV | {"RESOLV_MULTI": "on"}
    member = stage.enter_context(Process(*args, env=env, wrapper=private))
    for router in routers[:2]:
        router.wait_for(member)
    assert not routers[2].members()
    hosts.write_text("127.0.0.5 routers.test\n127.0.0.6 routers.test\n")
    for router in routers:  # the first may be finishing its streams
        router.wait_for(member)


def test_drain_reaches_every_router_and_the_admin_port(stage: Stage) -> None:
    routers, port = [stage.router(), stage.router()], stage.port()
    flags = ["--member-id", "w", "--admin-host", "127.0.0.3", "--admin-port", port]
    worker = stage.member("worker", ",".join(router.address for router in routers), *flags)
    encoder = stage.member("encoder", routers[1].address)
    routers[0].wait_for(worker)
    routers[1].wait_for(worker, encoder)
    admin = Client(f"http://127.0.0.3:{port}")
    assert admin.call("/health?probe") == {"status": "healthy"}

    routers[0].call("/v1/cluster/drain", {"id": "w"})
    routers[1].wait_for(encoder)
    health = admin.get("/health")
    assert (health.status, health.json()) == (503, {"status": "drained"})
    routers[0].call("/v1/cluster/resume", {"id": "w"})
    routers[1].wait_for(worker, encoder)
    assert answer(routers[1], LOOK) == LOOK.answer

    wait_until(lambda: routers[0].metrics()["tessera_engine_steps_total"], "the other's steps")
    metrics = admin.metrics()
    assert metrics["tessera_member_routers"] == 2 and metrics["tessera_member_ready"] == 1
    assert metrics["tessera_member_work_total"] > metrics["tessera_member_steps_total"] > 0
    assert "--admin-port: cannot listen" in refusal(routers[0].address, *flags)


def test_a_stream_that_outlasts_the_drain_timeout_moves(stage: Stage) -> None:
    router = stage.router()
    encoder, leaving = stage.pools(router.address, "--drain-timeout", 0.1)
    router.wait_for(encoder, leaving)
    stream = router.stream(CHAT, ENDLESS | {"return_token_ids": True})
    events = [next(stream)]
    leaving.stop()
    stage.member("worker", router.address)
    events += stream
    assert text_of(iter(events)).startswith(COUNT.answer)
    tokens = [token for event in events for token in event["choices"][0].get("token_ids") or []]
    assert len(tokens) == ENDLESS["max_tokens"]
    metrics = router.metrics()
    assert metrics["tessera_request_migrations_total"] == 1
    assert metrics["tessera_members_lost_total"] == 0


def test_a_member_is_live_while_it_loads(stage: Stage, tmp_path: Path) -> None:
    port = stage.port()
    os.mkfifo(tmp_path / "config.json")  # opening it waits for ever
    flags = ["--admin-host", "127.0.0.3", "--admin-port", port, "--router", f"ipc://{tmp_path}/r"]
    stage.enter_context(Process("tessera-worker", tmp_path, *flags))

    def connect() -> socket.socket | None:
        with contextlib.suppress(ConnectionRefusedError):
            return stage.enter_context(socket.create_connection(("127.0.0.3", port), PATIENCE))
        return None

    idle = [wait_until(connect, "the admin port") for _ in range(40)]
    admin = Client(f"http://127.0.0.3:{port}")
    assert admin.call("/live") == {"status": "live"}
    health = admin.get("/health")
    assert (health.status, health.json()) == (503, {"status": "loading"})
    assert (admin.get("/").status, admin.request("DELETE", "/live").status) == (404, 405)
    assert idle[0].recv(1) == b""
    endless = wait_until(connect, "the admin port")
    endless.sendall(b"a" * 8192)
    assert endless.recv(100).startswith(b"HTTP/1.1 431")


def test_systemd_hears_of_a_member_that_has_no_router(stage: Stage, tmp_path: Path) -> None:
    systemd = stage.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(str(tmp_path / "notify"))
    systemd.settimeout(PATIENCE)
    env = {"NOTIFY_SOCKET": tmp_path / "notify", "WATCHDOG_USEC": 1_000_000}
    member = stage.member("worker", f"ipc://{tmp_path}/nobody", **env)

    def hear(line: str) -> None:
        wait_until(lambda: line in systemd.recv(1000).decode().split("\n"), line)

    for line in ("STATUS=loading", "READY=1", "WATCHDOG=1", "WATCHDOG=1"):
        hear(line)
    member.popen.terminate()
    hear("STOPPING=1")
    assert member.wait() == 0
