"""Measures one router's ceiling, and how the pools scale, against stand-in members on loopback.

    TESSERA_BUILD=build PYTHONPATH=tests/e2e python3 loadtest/ceiling.py

Prints Markdown, and exits with 1 if a request failed or a pool did not scale. docs/scaling.md
explains the figures.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cluster import Process, wait_until
from stand_ins import ROWS_BYTES, Router, Stage

CORES = len(os.sched_getaffinity(0))
# One load generator cannot keep up with a router that has cores to itself.
GENERATORS = max(1, min(4, CORES // 4))
WARM_UP = 0.7
REQUESTS = "request_success_total"
TOKENS = "generation_tokens_total"
TILES = "encoder_tiles_total"
TEXT = ("--input-len", 32)
# 4 x 3 tiles and a thumbnail.
PHOTOS = ("--workload", "image", "--image-size", "2048x1536", "--distinct-images", 2, *TEXT)
ONE_TILE = ("--workload", "image", "--image-size", "512x512", "--distinct-images", 2, *TEXT)
LEAST_GAIN = 1.5  # from doubling the pool that limits the work
WORD = ("--token", 300)  # an ordinary one, so that every event has text


@dataclass(frozen=True)
class Reading:
    """Totals over the routers, or the difference of two such."""

    seconds: float
    count: float
    cpu: float
    loop_cpu: float

    @property
    def rate(self) -> float:
        return self.count / self.seconds


def cpu_seconds(stat: Path) -> float:
    fields = stat.read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read(routers: Sequence[Router], counter: str) -> Reading:
    count = sum(router.metrics()[f"tessera_{counter}"] for router in routers)
    return Reading(
        time.monotonic(),
        count,
        sum(cpu_seconds(Path(f"/proc/{r.pid}/stat")) for r in routers),
        sum(cpu_seconds(Path(f"/proc/{r.pid}/task/{r.pid}/stat")) for r in routers),
    )


def measure(
    routers: Sequence[Router], counter: str, seconds: float, clients: int, *load: object
) -> Reading:
    """Keeps that many requests open, and reads the routers once all have begun."""
    targets = list(routers) * max(1, GENERATORS // len(routers))
    each = -(-clients // len(targets))
    flags = (*load, "--concurrency", each, "--num-warmups", 0, "--duration", 600)
    with contextlib.ExitStack() as stack:
        generators = []
        for router in targets:
            generators.append(
                stack.enter_context(Process("tessera-loadtest", router.url, *flags)),
            )

        def connected() -> bool:
            for generator in generators:
                assert generator.popen.poll() is None, generator.log
            return sum(r.metrics()["tessera_http_connections"] for r in routers) > clients

        wait_until(connected, "the clients")
        time.sleep(WARM_UP)
        before = read(routers, counter)
        time.sleep(seconds)
        after = read(routers, counter)
        errors = sum(router.metrics()["tessera_request_errors_total"] for router in routers)
        assert not errors and after.count > before.count, f"{errors:g} requests failed"
        for generator in generators:
            generator.popen.kill()
            generator.wait()
    wait_until(lambda: not any(r.metrics()["tessera_num_requests_open"] for r in routers), "quiet")
    return Reading(
        after.seconds - before.seconds,
        after.count - before.count,
        after.cpu - before.cpu,
        after.loop_cpu - before.loop_cpu,
    )


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def ceilings(tls: bool, seconds: float) -> None:
    def show(load: str, unit: str, r: Reading, more: str = "") -> None:
        costs = (f"{1e6 * cpu / r.count:,.1f}" for cpu in (r.cpu, r.loop_cpu))
        rate = f"{r.rate:,.0f} {unit}/s{more}"
        row(load, "TLS" if tls else "TCP", rate, *costs, f"{r.loop_cpu / r.seconds:.0%}")

    with Stage(tls) as stage:
        routers = [stage.add_router()]
        for _ in range(GENERATORS):
            stage.add("encoder")
            stage.add("worker", *WORD)
        short = measure(routers, REQUESTS, seconds, 64, *TEXT, "--max-tokens", 1)
        show("one-token answers", "requests", short)
        long = measure(routers, TOKENS, seconds, 64, *TEXT, "--max-tokens", 1000)
        show("1,000-token answers", "tokens", long)
        tiles = measure(routers, TILES, seconds, 2 * min(CORES, 8), *PHOTOS, "--max-tokens", 1)
        show("13-tile photographs", "tiles", tiles, f", {tiles.rate * ROWS_BYTES / 1e9:.2f} GB/s")
    with Stage(tls) as stage:
        routers = [stage.add_router()]
        stage.add("worker", *WORD, "--service-time", 0.02)
        streams = measure(routers, TOKENS, seconds, 1000, *TEXT, "--max-tokens", 50_000)
        show("1,000 streams of 50 tokens/s", "tokens", streams)


def pools(n_routers: int, encoders: int, workers: int, seconds: float) -> tuple[float, float]:
    """Tiles and tokens a second. An encoder can do 25 tiles, and a worker 400 tokens."""
    with Stage() as stage:
        routers = [stage.add_router() for _ in range(n_routers)]
        for _ in range(encoders):
            stage.add("encoder", "--service-time", 0.04)
        for _ in range(workers):
            stage.add("worker", *WORD, "--service-time", 0.02, "--max-num-seqs", 8)
        tokens = measure(routers, TOKENS, seconds, 64, *TEXT, "--max-tokens", 25)
        tiles = measure(routers, TILES, seconds, 24, *ONE_TILE, "--max-tokens", 1)
        assert all(r.metrics()[f"tessera_{TILES}"] for r in routers), "a router was starved"
    row(n_routers, encoders, workers, f"{tiles.rate:,.0f}", f"{tokens.rate:,.0f}")
    return tiles.rate, tokens.rate


def scaling(seconds: float) -> bool:
    columns = ("Routers", "Encoders", "Workers", "Tiles/s", "Tokens/s")
    heading("Pools of stand-ins: 25 tiles/s an encoder, 400 tokens/s a worker", *columns)
    shapes = [(1, 1, 1), (1, 2, 1), (1, 4, 1), (1, 1, 2), (1, 1, 4), (2, 4, 4)]
    one, encoders_2, encoders_4, workers_2, workers_4, shared = (pools(*s, seconds) for s in shapes)
    gains = [encoders_2[0] / one[0], encoders_4[0] / encoders_2[0], shared[0] / encoders_2[0]]
    gains += [workers_2[1] / one[1], workers_4[1] / workers_2[1], shared[1] / workers_2[1]]
    return min(gains) >= LEAST_GAIN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    parser.add_argument("--only", choices=["ceiling", "scaling"])
    args = parser.parse_args()
    print(f"{CORES} cores for the router, stand-ins and clients; load {os.getloadavg()[0]:.1f}")
    if args.only != "scaling":
        columns = ("Load", "Link", "Rate", "Router CPU, µs each", "Of it the loop's", "Loop busy")
        heading("One router", *columns)
        for tls in (False, True):
            ceilings(tls, args.seconds)
    if args.only != "ceiling" and not scaling(args.seconds):
        print(f"\nDoubling a pool raised its rate by less than {LEAST_GAIN} times.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
