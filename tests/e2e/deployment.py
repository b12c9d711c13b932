"""What the tests of the deployment files share."""

import contextlib
import random
import re
import socket
from collections.abc import Callable
from functools import cache

from cluster import Client, run, wait_until


@cache
def flags_of(*command: str) -> set[str]:
    """The flags in a program's --help."""
    usage = run(*command, "--help").stdout
    return {f"--{name}" for name in re.findall(r"^  --(?:\[no-\])?([\w-]+)", usage, re.MULTILINE)}


def flag_of(variable: str) -> str:
    return "--" + variable.removeprefix("TESSERA_").lower().replace("_", "-")


def free_ports(count: int) -> list[int]:
    """Consecutive ones, below the range that the kernel hands to other sockets meanwhile."""

    def attempt() -> list[int] | None:
        first = random.SystemRandom().randrange(20000, 32000)
        ports = list(range(first, first + count))
        with contextlib.suppress(OSError):
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
            return ports
        return None

    return wait_until(attempt, "free ports")


def local(port: int, api_key: str | None = None) -> Client:
    return Client(f"http://127.0.0.1:{port}", api_key)


def gives(client: Client, path: str, status: int) -> Callable[[], bool]:
    """A condition for wait_until, which is false while nothing listens."""

    def condition() -> bool:
        with contextlib.suppress(ConnectionError):
            return client.get(path).status == status
        return False

    return condition
