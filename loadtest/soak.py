"""The chaos soak: checked answers from a cluster whose members keep failing (docs/loadtest.md).

Needs the standard library and tests/e2e on PYTHONPATH. TESSERA_BUILD names the folder with bin/.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import shlex
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from chaos import FAULTS, SMALLEST_POOL, Chaos
from cluster import DEVICE, FIXTURES, PATIENCE, Process, wait_until
from fleet import ROLES, Fleet, Node

MIB = 1 << 20
TICK_SECONDS = 0.1
SAMPLE_SECONDS = 1
PROGRESS_SECONDS = 60
SPARE_FILES = 4
# A run that has not yet seen all of the evidence goes on until this many decks have been dealt.
MOST_ROUNDS = 8
# What a run must have seen, and the counter that shows it.
EVIDENCE = {
    "mid-stream migrations": "request_stream_migrations_total",
    "re-encoded tiles": "encoder_tiles_retried_total",
    "preemptions": "num_preemptions_total",
    "hits in the prefix cache": "prefix_cache_hits_total",
    "hits in the embedding cache": "embedding_cache_hits_total",
}
# Every router reports the workers' whole count of these.
SHARED_COUNTERS = ("num_preemptions_total",)
OTHER_COUNTERS = (
    *("request_migrations_total", "encoder_tiles_remade_total"),
    *("request_isolations_total", "members_lost_total"),
)


@dataclass
class Outcome:
    seconds: float = 0
    completed: int = 0
    hung_up: int = 0
    tokens: int = 0
    wrong: int = 0
    failed: int = 0
    faults: dict[str, int] = field(default_factory=dict)
    counters: dict[str, int] = field(default_factory=dict)
    memory: dict[str, list[int]] = field(default_factory=dict)  # bytes, once a second
    files: dict[str, tuple[int, int]] = field(default_factory=dict)  # open before and after
    problems: list[str] = field(default_factory=list)


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--duration", type=float, default=1200, help="at least this many seconds")
    add("--requests", type=int, default=20000, help="at least this many right answers")
    add("--seed", type=int, default=random.randrange(1, 10**6), help="for requests and faults")
    add("--model", type=Path, default=FIXTURES / "colour", help="a colour model's folder")
    add("--device", choices=["cpu", "cuda"], default=DEVICE, help="where members run")
    add("--concurrency", type=int, default=64, help="clients, over all routers")
    add("--routers", type=int, default=2, help="routers, which share the pools")
    add("--hang-up-share", type=float, default=0.05, help="the part of the clients that leave")
    add("--faults", nargs="+", choices=FAULTS, default=FAULTS, help="the kinds to deal")
    add("--interval", type=float, default=3, help="mean seconds between faults")
    add("--heartbeat-timeout", type=float, default=2, help="for routers and members")
    add("--kv-pages", type=int, default=96, help="the size of each worker's KV cache")
    add("--embedding-cache-bytes", default="256KiB", help="the size of each router's cache")
    add("--worker-flags", default="", help="more flags for workers, as one word")
    add("--max-growth", type=float, default=4, help="MiB that a process's memory may grow")
    add("--output", type=Path, help="a folder for logs and reports, in place of a temporary one")
    return parser.parse_args(argv)


def private_memory(node: Node) -> int:
    lines = Path(f"/proc/{node.pid}/status").read_text().splitlines()
    return sum(int(s.split()[1]) << 10 for s in lines if s.startswith(("RssAnon:", "VmSwap:")))


def open_files(node: Node) -> int:
    return len(list(Path(f"/proc/{node.pid}/fd").iterdir()))


def early_and_late(samples: list[int]) -> tuple[float, float]:
    """The medians of the second fifth and the last. In the first, buffers find their size."""
    fifth = max(len(samples) // 5, 1)
    early = samples[fifth : 2 * fifth] or samples
    return statistics.median(early), statistics.median(samples[-fifth:])


@contextlib.contextmanager
def clients(fleet: Fleet, args: argparse.Namespace, outcome: Outcome) -> Iterator[list[Process]]:
    """A tessera-loadtest for each router, until the block ends."""
    reports = [args.output / f"load-{i}.json" for i in range(args.routers)]
    for report in reports:
        report.write_text("")
    loads = [
        Process(
            *("tessera-loadtest", router.url, "--soak", "--seed", args.seed * args.routers + i),
            *("--concurrency", (args.concurrency + i) // args.routers),
            *("--hang-up-share", args.hang_up_share, "--timeout", PATIENCE),
            *("--duration", 3 * args.duration + PATIENCE),
            *("--output-json", reports[i], "--output-html", reports[i].with_suffix(".html")),
        )
        for i, router in enumerate(fleet.routers)
    ]
    try:
        yield loads
    except BaseException:
        # Or the clients would wait for a member that is never thawed.
        for member in fleet.members:
            member.popen.send_signal(signal.SIGCONT)
        raise
    finally:
        for load in loads:
            load.popen.terminate()
        for load in loads:
            with load:
                if load.wait() != 0:
                    outcome.problems.append(load.log.strip().rpartition("\n")[2])
        for report in reports:
            if text := report.read_text():
                add_report(outcome, json.loads(text))


def add_report(outcome: Outcome, report: dict[str, Any]) -> None:
    outcome.seconds = max(outcome.seconds, report["duration_s"])
    outcome.completed += report["completed"]
    outcome.hung_up += report["hung_up"]
    outcome.tokens += report["total_output_tokens"]
    outcome.wrong += report["wrong"]
    outcome.failed += report["failed"]
    outcome.problems += report["wrong_answers"]
    for cause, count in report["errors"].items():
        outcome.problems.append(f"{count} x {cause}: {report['error_messages'][cause]}")


def torment(chaos: Chaos, watched: list[Node], args: argparse.Namespace, outcome: Outcome) -> None:
    """Deals faults under load until the time, the requests and a whole deck are all reached."""
    with clients(chaos.fleet, args, outcome) as loads:
        start, samples, enough = time.monotonic(), 0, False
        while (not enough or chaos.active) and all(p.popen.poll() is None for p in loads):
            if not enough:
                chaos.deal()
            chaos.advance()
            time.sleep(TICK_SECONDS)
            elapsed = time.monotonic() - start
            if elapsed < (samples + 1) * SAMPLE_SECONDS:
                continue
            samples += 1
            for node in watched:
                outcome.memory.setdefault(node.id, []).append(private_memory(node))
            answered = chaos.fleet.total('request_success_total{finished_reason="stop"}')
            # A router also counts answers that were whole just as their clients left.
            enough = answered * (1 - args.hang_up_share) >= args.requests + args.concurrency
            enough = enough and elapsed >= args.duration + SAMPLE_SECONDS
            seen = all(chaos.fleet.total(name) for name in EVIDENCE.values())
            enough = enough and chaos.rounds >= (1 if seen else MOST_ROUNDS)
            if samples * SAMPLE_SECONDS % PROGRESS_SECONDS == 0:
                errors, faults = chaos.fleet.total("request_errors_total"), chaos.done.total()
                progress = f"{answered:.0f} answers, {errors:.0f} errors, {faults} faults"
                print(f"{elapsed:.0f} s: {progress}", flush=True)
        assert not chaos.active, "the load ended in the middle of a fault"


def read_counters(fleet: Fleet, outcome: Outcome) -> None:
    for name in (*EVIDENCE.values(), *OTHER_COUNTERS):
        counts = [router.metrics()[f"tessera_{name}"] for router in fleet.routers]
        outcome.counters[name] = int(max(counts) if name in SHARED_COUNTERS else sum(counts))


def settle(fleet: Fleet, chaos: Chaos, outcome: Outcome) -> None:
    """Checks that the cluster is idle, and takes it back to the members that it began with."""
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not fleet.busy_gauges(), "the gauges to be zero")
    outcome.problems += fleet.busy_gauges()
    for member in list(fleet.members):
        if member not in chaos.elders:
            fleet.stop(member)


def soak(args: argparse.Namespace, outcome: Outcome) -> None:
    flags = ["--max-model-len", 400, "--num-gpu-blocks-override", args.kv_pages]
    flags += ["--max-num-batched-tokens", 48, "--max-num-seqs", 32, *shlex.split(args.worker_flags)]
    with Fleet(args.model, args.heartbeat_timeout, flags, args.device, args.output) as fleet:
        cache = ["--embedding-cache-bytes", args.embedding_cache_bytes]
        watched: list[Node] = [fleet.add_router(None, *cache) for _ in range(args.routers)]
        watched += [fleet.add_member(role) for role in ROLES]
        fleet.wait_for_state(fleet.members)
        files = [open_files(node) for node in watched]
        fleet.wait_for_state(fleet.add_member(role) for role in ROLES * (SMALLEST_POOL - 1))
        chaos = Chaos(fleet, args.seed, args.faults, args.heartbeat_timeout, args.interval)
        try:
            torment(chaos, watched, args, outcome)
        finally:
            outcome.faults = dict(chaos.done)
            (args.output / "faults.log").write_text("\n".join(chaos.history) + "\n")
            with contextlib.suppress(ConnectionError):  # a router's death is reported already
                read_counters(fleet, outcome)
        settle(fleet, chaos, outcome)
        for node, before in zip(watched, files, strict=True):
            outcome.files[node.id] = (before, open_files(node))
        fleet.stop_all()


def judge(outcome: Outcome, args: argparse.Namespace) -> list[str]:
    """Every reason why the run does not pass."""
    reasons = list(outcome.problems)
    if outcome.wrong or outcome.failed:
        reasons.append(f"{outcome.wrong} wrong answers and {outcome.failed} failed requests")
    if outcome.completed < args.requests or outcome.seconds < args.duration:
        reasons.append(f"only {outcome.completed} right answers in {outcome.seconds:.0f} s")
    if args.hang_up_share and not outcome.hung_up:
        reasons.append("it saw no hang-ups")
    reasons += [f"it saw no {k}" for k, name in EVIDENCE.items() if not outcome.counters.get(name)]
    for name, samples in outcome.memory.items():
        early, late = early_and_late(samples)
        if not late - early <= args.max_growth * MIB:
            reasons.append(f"the memory of {name} grew by {(late - early) / MIB:.1f} MiB")
    for name, (before, after) in outcome.files.items():
        if not after <= before + SPARE_FILES:
            reasons.append(f"{name} began with {before} open files and ended with {after}")
    return reasons


def describe(outcome: Outcome) -> None:
    print(
        f"Requests  {outcome.completed} right, {outcome.wrong} wrong, {outcome.failed} failed and "
        f"{outcome.hung_up} hung up; {outcome.tokens} tokens in {outcome.seconds:.0f} s"
    )
    print(
        "Faults   ", ", ".join(f"{count} {kind}" for kind, count in sorted(outcome.faults.items()))
    )
    for name, count in outcome.counters.items():
        print(f"Counter   {count} {name}")
    for name, samples in outcome.memory.items():
        early, late = early_and_late(samples)
        print(f"Memory    {name}: {early / MIB:.1f} MiB early, {late / MIB:.1f} MiB late")


def main() -> int:
    args = parse_args()
    args.output = args.output or Path(tempfile.mkdtemp(prefix="tessera-soak-"))
    args.output.mkdir(parents=True, exist_ok=True)
    print(f"Seed {args.seed}; logs and reports go to {args.output}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcome = Outcome()
    try:
        soak(args, outcome)
    except (AssertionError, OSError, KeyboardInterrupt) as error:
        outcome.problems.append(f"the run broke off: {str(error) or 'interrupted'}")
    (args.output / "soak.json").write_text(json.dumps(asdict(outcome)))
    describe(outcome)
    reasons = judge(outcome, args)
    print("\n".join(f"FAILED: {reason}" for reason in reasons) or "PASSED")
    return 1 if reasons else 0


if __name__ == "__main__":
    sys.exit(main())
