"""The decision API over HTTP: d3-lite and Cua-S1, whose merged adapter costs nothing."""

import json
import random
import re
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import decision_tools
import vocabulary
from api_tools import request_head
from bench.figures import Figure
from bench.models import QWEN_08B, QWEN_4B, Model
from bench.run import Row, Run, Server
from bench.traffic import photograph
from checkpoints import Shape
from cluster import PATIENCE, Client, data_url
from decision_tools import CUA, ROUTE, Body

WORDS = [word for word in vocabulary.WORDS.split() if word.isalpha()]
WARM_UPS = 3


def add_codes(_: Shape, folder: Path) -> None:
    decision_tools.write_decision_config(folder, decision_tools.teach(folder))


def add_words(_: Shape, folder: Path) -> None:
    decision_tools.teach(folder)


D3 = Server(Model("d3-lite", QWEN_08B.shape, QWEN_08B.tiny, add_codes))
CUA_TEXT = Server(
    Model("cua-s1", QWEN_4B.shape, QWEN_4B.tiny, add_words), ("--decision-contract", "cua-s1-text")
)


@dataclass
class Timing:
    ms: float
    stages: dict[str, float]  # from Server-Timing
    tokens: int


def exchange(connection: socket.socket, body: bytes) -> Timing:
    """Over a bare socket, since http.client would add a tenth to the shortest times."""
    message = request_head(ROUTE, len(body)) + body
    start, received = time.perf_counter(), b""
    connection.sendall(message)
    while not received.endswith(b'"output_tokens":0}}'):
        piece = connection.recv(1 << 16)
        received += piece
        assert piece and received.startswith(b"HTTP/1.1 200"), received
    ms = (time.perf_counter() - start) * 1e3
    head, _, reply = received.decode().partition("\r\n\r\n")
    assert '"error"' not in reply, reply
    stages = {name: float(took) for name, took in re.findall(r"(\w+);dur=([\d.]+)", head)}
    return Timing(ms, stages, json.loads(reply)["usage"]["input_tokens"])


def send_in_turn(client: Client, bodies: list[bytes]) -> list[Timing]:
    with socket.create_connection((client.host, client.port), PATIENCE) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return [exchange(connection, body) for body in bodies]


def request(words: int, questions: int = 1) -> Body:
    """Different each time, so that no cache helps past the contract's own opening."""
    question = {"type": "choice", "criteria": {"red": None, "blue": None}}
    return {
        "model": CUA,
        "state": "".join(f" {word}" for word in random.choices(WORDS, k=words)),
        "questions": {f"q{i}": question | {"instructions": WORDS[i]} for i in range(questions)},
    }


def words_for(run: Run, tokens: int) -> int:
    return max(1, tokens + 1 - int(run.cluster.call(ROUTE, request(1))["usage"]["input_tokens"]))


def latency(run: Run, name: str, make: Callable[[int], Body], runs: int, most: float) -> Figure:
    bodies = [json.dumps(make(i)).encode() for i in range(WARM_UPS + run.size(runs))]
    timings = send_in_turn(run.cluster, bodies)[WARM_UPS:]
    stages = {
        name: statistics.median(t.stages[name] for t in timings) for name in timings[0].stages
    }
    note = f"median of {len(timings)} requests of {timings[0].tokens:,} tokens, one at a time; "
    note += "ms: " + ", ".join(f"{stage} {ms:.2f}" for stage, ms in stages.items() if ms)
    return Figure(name, statistics.median(t.ms for t in timings), "ms", note, most=most)


def d3_text(run: Run) -> Iterator[Figure]:
    words = words_for(run, 330)
    yield latency(run, "one question", lambda _: request(words), 50, 4)
    yield latency(run, "16 questions", lambda _: request(words, 16), 15, 25)


def d3_picture(run: Run) -> Iterator[Figure]:
    side, words = run.size(1280), words_for(run, 330)

    def make(seed: int) -> Body:
        return request(words) | {"images": [data_url(photograph(side, side, seed), "image/jpeg")]}

    yield latency(run, f"a new {side}×{side} JPEG", make, 15, 40)


def d3_load(run: Run) -> Iterator[Figure]:
    clients, each, words = run.size(64), run.size(24), words_for(run, 330)
    shares = [[json.dumps(request(words)).encode() for _ in range(each)] for _ in range(clients)]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        done = list(pool.map(lambda share: send_in_turn(run.cluster, share), shares))
    rate = clients * each / (time.perf_counter() - start)
    ms = sorted(timing.ms for share in done for timing in share)
    note = f"{len(ms):,} requests of {done[0][0].tokens} tokens from {clients} clients; "
    note += f"median {statistics.median(ms):.0f} ms, p99 {ms[len(ms) * 99 // 100]:.0f}"
    yield Figure("one question each", rate, "requests/s", note, least=600)


def many_keys(run: Run) -> Iterator[Figure]:
    """`model` may be any value, and is read but never used."""

    def reading_ms(count: int) -> float:
        body = request(1) | {"model": {f"key {i * 7919 % count}": i for i in range(count)}}
        timings = send_in_turn(run.cluster, [json.dumps(body).encode()] * 5)
        return statistics.median(timing.stages["plan"] for timing in timings)

    small, large = reading_ms(20_000), reading_ms(200_000)
    note = f"{large:.1f} ms for an object of 200,000 keys, {small:.1f} for 20,000; medians of 5"
    yield Figure("time a key, at ten times the size", large / small / 10, "×", note, most=2)


def cua_text(run: Run) -> Iterator[Figure]:
    words = words_for(run, 139)
    yield latency(run, "one question", lambda _: request(words), 50, 5.5)


ROWS = [
    Row("decisions/d3-lite/text", d3_text, D3),
    Row("decisions/d3-lite/picture", d3_picture, D3),
    Row("decisions/d3-lite/load", d3_load, D3),
    Row("decisions/d3-lite/keys", many_keys, D3),
    Row("decisions/cua-s1/text", cua_text, CUA_TEXT),
]
