"""The join of docs/protocol.md, written a second time, and a relay that poses as a later release.

These bytes are what released programs send and expect, so they must not change with the product.
"""

import contextlib
import hmac
import os
import socket
import struct
import threading
from typing import Self

from cluster import PATIENCE

UNKNOWN_FIELD = b"\xc2\x3e\x04next"  # number 1000; on its own, a message of an unknown kind


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def fields(message: bytes) -> dict[int, bytes]:
    """Those that are strings, bytes or messages."""
    found, at = {}, 0

    def number() -> int:
        nonlocal at
        at += 1
        byte = message[at - 1]
        return byte if byte < 128 else byte & 127 | number() << 7

    while at < len(message):
        key = number()
        size = {1: 8, 5: 4}.get(key & 7) or number()
        if key & 7 == 2:
            found[key >> 3] = message[at : at + size]
        at += size if key & 7 else 0
    return found


class Lane:
    """One end of a TCP connection."""

    def __init__(self, connection: socket.socket, secret: str) -> None:
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection, self.secret = connection, secret
        self.router_nonce = self.member_nonce = self.received = b""

    def send(self, message: bytes) -> None:
        self.connection.sendall(struct.pack("<I", len(message)) + message)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self.connection.recv(size - len(data))):
                raise ConnectionError("the peer hung up")
            data += more
        return data

    def receive(self) -> bytes:
        return self._read(struct.unpack("<I", self._read(4))[0])

    def proof(self, sender: str, body: bytes) -> bytes:
        text = f"tessera {sender}".encode() + self.router_nonce + self.member_nonce + bytes(32)
        return hmac.digest(self.secret.encode(), text + body, "sha256")

    def seal(self, sender: str, body: bytes) -> bytes:
        nonce = field(2, self.member_nonce) if sender == "member" else b""
        return field(1, body) + nonce + field(3, self.proof(sender, body)) + UNKNOWN_FIELD

    def unseal(self, sender: str) -> bytes | None:
        """None if the proof is wrong."""
        self.received = self.receive()
        sealed = fields(self.received)
        self.member_nonce = sealed.get(2, self.member_nonce)
        body = sealed.get(1, b"")
        return body if sealed[3] == self.proof(sender, body) else None

    def take_challenge(self) -> bytes:
        challenge = self.receive()
        self.router_nonce, self.member_nonce = fields(challenge)[1], os.urandom(32)
        return challenge

    def give_challenge(self, rest: bytes = b"") -> None:
        self.router_nonce = os.urandom(32)
        self.send(rest + field(1, self.router_nonce) + UNKNOWN_FIELD)


class Relay:
    """Stands between members and a router. Each sees a peer that says things it does not know.

    `hello` and `welcome` are fields that take the place of the real ones.
    """

    def __init__(self, port: int, secret: str, hello: bytes = b"", welcome: bytes = b"") -> None:
        self._router, self._secret = ("127.0.0.1", port), secret
        self._hello, self._welcome = hello, welcome
        self._door = socket.create_server(("127.0.0.1", 0))
        self.url = f"tcp://127.0.0.1:{self._door.getsockname()[1]}"
        self.joins: list[bytes] = []  # as the two programs sent them
        self.kinds: set[int] = set()  # of the messages after those
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = self._door.accept()[0]
                threading.Thread(target=self._join, args=[connection], daemon=True).start()

    def _join(self, caller: socket.socket) -> None:
        with contextlib.suppress(OSError), caller, socket.create_connection(self._router) as called:
            member, router = Lane(caller, self._secret), Lane(called, self._secret)
            member.give_challenge(router.take_challenge())
            hello = member.unseal("member")
            assert hello
            router.send(router.seal("member", hello + self._hello + UNKNOWN_FIELD))
            welcome = router.unseal("router")
            assert welcome
            self.joins += [member.received, router.received]
            member.send(member.seal("router", welcome + self._welcome + UNKNOWN_FIELD))
            back = threading.Thread(target=self._copy, args=[router, member], daemon=True)
            back.start()
            self._copy(member, router)
            back.join()

    def _copy(self, source: Lane, sink: Lane) -> None:
        with contextlib.suppress(OSError):
            while True:
                ((kind, body),) = fields(source.receive()).items()
                self.kinds.add(kind)
                sink.send(UNKNOWN_FIELD)
                sink.send(field(kind, body + UNKNOWN_FIELD))
        with contextlib.suppress(OSError):
            sink.connection.shutdown(socket.SHUT_WR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._door.shutdown(socket.SHUT_RDWR)
        self._door.close()
