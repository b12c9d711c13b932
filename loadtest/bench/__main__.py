"""Measures speed in one run on one GPU, and prints each figure beside its target as Markdown.

Models have their published shapes and dummy weights; Command A+ is cut to four layers.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from bench import plot
from bench.figures import HEADING, table_line
from bench.models import Shelf
from bench.rows import ROWS
from bench.run import Row, Run
from cluster import BUILD, CHILD_FAILURE, Process


def choose(patterns: Sequence[str]) -> list[Row]:
    """The rows that match and those that they need, with each server's rows together."""
    rows = {row.name: row for row in ROWS}
    names = {row.name for row in ROWS if not row.extra and not patterns}
    for pattern in patterns:
        found = {n for n in rows if fnmatch(n, pattern) or n.startswith(f"{pattern}/")}
        names |= found or sys.exit(f"no row is called {pattern}: see --list")
    while missing := {need for name in names for need in rows[name].needs} - names:
        names |= missing
    waiting = [row for row in ROWS if row.name in names]
    ordered: list[Row] = []
    while waiting:
        ready = [row for row in waiting if set(row.needs) <= {done.name for done in ordered}]
        same = [row for row in ready if ordered and row.server and row.server == ordered[-1].server]
        ordered.append((same or ready)[0])
        waiting.remove(ordered[-1])
    return ordered


def watch(deadline: float, *_: object) -> None:
    """Ends a row whose server has lost a member, for which requests would wait a minute."""
    lost = any(CHILD_FAILURE.search(process.log) for process in Process.running)
    if not lost and time.monotonic() < deadline:
        return
    signal.setitimer(signal.ITIMER_REAL, 0)
    for process in Process.running:
        if process.popen.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    raise RuntimeError("a member of the cluster died" if lost else "it took over --timeout")


@contextmanager
def watched(seconds: float) -> Iterator[None]:
    signal.signal(signal.SIGALRM, partial(watch, time.monotonic() + seconds))
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def measure(run: Run, row: Row, timeout: int) -> dict[str, Any]:
    """A failure ends only this row, which keeps the figures that it had."""
    start, failure = time.monotonic(), None
    figures = run.figures[row.name] = []
    try:
        if failed := [need for need in row.needs if not run.figures[need]]:
            raise LookupError(f"it needs {failed[0]}")
        with watched(timeout):
            run.switch_to(row.server)
            for figure in row.measure(run):
                figures.append(figure)
                print(table_line(row.name, figure), flush=True)
    except Exception as error:
        failure = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
        traceback.print_tb(error.__traceback__, limit=-3)
        run.abandon(error)
        print(f"| {row.name} | | | | **failed** | {failure} |", flush=True)
    seconds = round(time.monotonic() - start, 1)
    return {"figures": [asdict(f) for f in figures], "seconds": seconds, "failure": failure}


def measure_all(run: Run, rows: list[Row], output: Path, timeout: int) -> bool:
    results: dict[str, Any] = {"card": run.card, "arguments": sys.argv[1:], "rows": {}}
    print(f"{run.card}; dummy weights in published shapes, Command A+ cut to four layers.\n")
    print(HEADING, flush=True)
    for row in rows:
        results["rows"][row.name] = measure(run, row, timeout)
        (output / "bench.json").write_text(json.dumps(results, indent=1))
    (output / "bench.svg").write_text(plot.draw([results]))
    seconds = sum(row["seconds"] for row in results["rows"].values())
    print(f"\n{seconds:.0f} s. The figures, their plot and the servers' logs are in {output}.")
    return not any(row["failure"] for row in results["rows"].values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="a name, its part before a slash, or a glob")
    add("--list", action="store_true", help="name the rows, in the order of a run")
    add("--output", type=Path, default=BUILD / "bench", help="a folder for the results")
    add("--timeout", type=int, default=120, help="the seconds that one row may take")
    add("--rehearse", action="store_true", help="try the rows on the CPU, with tiny shapes")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    rows = choose(args.rows or ["*"] * args.list)
    if args.list:
        print("\n".join(row.name + " (only when asked for)" * row.extra for row in rows))
        return 0
    args.output.mkdir(parents=True, exist_ok=True)
    log = args.output / "servers.log"
    log.write_text("")
    models = [m for row in rows for m in (*row.models, *([row.server.model] if row.server else []))]
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(Shelf(models, Path(scratch), args.rehearse), Path(scratch), log, args.rehearse)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        try:
            return 0 if measure_all(run, rows, args.output, args.timeout) else 1
        except BaseException as error:
            run.abandon(error)
            raise
        finally:
            run.switch_to(None)
            run.shelf.close()


if __name__ == "__main__":
    sys.exit(main())
