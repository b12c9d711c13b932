"""Runs and counts the named cmocka programs, then the fuzzers and tests/e2e."""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

HANG_SECONDS = 600
GROUP_TOTAL = re.compile(r"^\[ +(PASSED|FAILED|SKIPPED) +\] (\d+) test\(s\)", re.MULTILINE)


def settle(counts: Counter[str], status: int) -> Counter[str]:
    """A program that crashes, leaks or runs nothing has failed, whatever it reported."""
    if status != 0 or not counts.total():
        counts["failed"] = max(counts["failed"], 1)
    return counts


def run_unit_test(program: str) -> Counter[str]:
    done = subprocess.run(
        ["timeout", "--foreground", "--kill-after=5", str(HANG_SECONDS), program],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    counts: Counter[str] = Counter()
    for outcome, number in GROUP_TOTAL.findall(done.stdout):
        counts[outcome.lower()] += int(number)
    if settle(counts, done.returncode)["failed"]:
        print(f"{done.stdout}FAILED {program} (status {done.returncode})", flush=True)
    else:
        skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
        print(f"ok     {program} ({counts['passed']}{skipped})", flush=True)
    return counts


def run_pytest(tests: str, output: IO[str] | None = None) -> Counter[str]:
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [sys.executable, "-m", "pytest", tests]
        status = subprocess.run([*command, f"--junit-xml={report}"], stdout=output).returncode
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else []:
            marks = {child.tag for child in case}
            if marks & {"failure", "error"}:
                counts["failed"] += 1
            else:
                counts["skipped" if "skipped" in marks else "passed"] += 1
    return settle(counts, status)


def main() -> int:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        counts = sum(pool.map(run_unit_test, sys.argv[1:]), Counter[str]())
    # The end-to-end tests mostly wait, which leaves a core for the fuzzers.
    with ThreadPoolExecutor() as pool, tempfile.TemporaryFile("w+") as output:
        fuzzing = pool.submit(run_pytest, "tests/fuzz", output)
        counts += run_pytest("tests/e2e") + fuzzing.result()
        output.seek(0)
        print(output.read(), end="")
    if counts["skipped"]:
        print(f"{counts['skipped']} skipped")
    print(f"{counts['passed']} passed, {counts['failed']} failed")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
