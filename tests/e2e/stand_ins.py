"""Routers served by tests/tools/proto/stand_in.c in place of models. Standard library."""

from __future__ import annotations

import contextlib
import hashlib
import json
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from cluster import BUILD, FIXTURES, Client, Process, program, wait_until

# Command A+'s sizes: a tile of 512 x 512 pixels becomes 256 rows of 4,096 bfloat16 values.
TILE_BYTES, ROWS_BYTES = 512 * 512 * 3, 256 * 4096 * 2
STAND_IN = program("stand_in")
if not STAND_IN.exists():
    STAND_IN = BUILD / "tests" / "tools" / "proto" / "stand_in"


def write_model(folder: Path) -> str:
    """The colour model's tokenizer at those sizes, with no weights. Returns the fingerprint."""
    ignored = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(FIXTURES / "colour", folder, ignore=ignored, copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    # The fingerprint is of the router's own spelling, which for fractions is not Python's.
    for part in ("text_config", "vision_config"):
        config[part] = {key: value for key, value in config[part].items() if type(value) is int}
    config["text_config"] |= {"hidden_size": 4096, "max_position_embeddings": 1 << 16}
    config["vision_config"] |= {"image_size": 512, "patch_size": 16}
    text = json.dumps(config, sort_keys=True, separators=(",", ":"))
    (folder / "config.json").write_text(text)
    processor = json.loads((folder / "processor_config.json").read_text())
    size = {"height": 512, "width": 512}
    processor["image_processor"] |= {"size": size, "patch_size": 16, "max_patches": 12}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return hashlib.sha256(text.encode()).hexdigest()


class Router(Process, Client):
    address: str


class Stage(contextlib.ExitStack):
    """`with Stage() as stage`: add routers, and then stand-ins, which join them all over TCP."""

    def __init__(self, tls: bool = False) -> None:
        super().__init__()
        self.routers: list[Router] = []
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._fingerprint = write_model(self.folder / "model")
        self._env = {"TESSERA_JOIN_SECRET": secrets.token_hex(16), "TESSERA_HEARTBEAT_TIMEOUT": 120}
        self._address = f"{'tls' if tls else 'tcp'}://127.0.0.1:0"
        self._router_flags: list[object] = []
        self._member_flags: list[object] = []
        if tls:
            self._certify()

    def _certify(self) -> None:
        key, certificate = self.folder / "key.pem", self.folder / "certificate.pem"
        command = "openssl req -x509 -newkey ed25519 -nodes -days 1 -subj /CN=router"
        name = ["-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", str(key), "-out", str(certificate)]
        subprocess.run([*command.split(), *name, *files], check=True, capture_output=True)
        self._router_flags = ["--join-tls-cert", certificate, "--join-tls-key", key]
        self._member_flags = ["--join-tls-ca", certificate]

    def add_router(self, *flags: object) -> Router:
        flags = ("--port", 0, "--router", self._address, *self._router_flags, *flags)
        flags = ("--embedding-cache-bytes", 0, *flags)  # loads repeat a few pictures
        router = Router("tessera-router", self.folder / "model", *flags, env=self._env)
        self.routers.append(self.enter_context(router))
        found = router.wait_for_log(r" at (http://\S+); members join at (\S+)\n")
        Client.__init__(router, found[1])
        router.address = found[2]
        return router

    def start(self, role: str, *flags: object) -> Process:
        """Does not wait for it to join."""
        routers = ",".join(router.address for router in self.routers)
        flags = ("--role", role, "--fingerprint", self._fingerprint, "--router", routers, *flags)
        return self.enter_context(
            Process(str(STAND_IN), *flags, *self._member_flags, env=self._env)
        )

    def add(self, role: str, *flags: object) -> Process:
        member = self.start(role, *flags)

        def joined() -> bool:
            assert member.popen.poll() is None, member.log
            return all(any(m["pid"] == member.pid for m in r.members()) for r in self.routers)

        wait_until(joined, f"the {role}")
        return member
