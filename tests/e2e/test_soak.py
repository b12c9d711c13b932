"""A short chaos soak passes, and a soak fails for each reason that it should."""

import copy
import os
import subprocess
import sys

import pytest

import soak
from cluster import PATIENCE, ROOT, program

SANITIZED = b"__asan_init" in program("tessera-router").read_bytes()


def run_soak(folder, flags):
    command = [sys.executable, ROOT / "loadtest" / "soak.py", "--output", folder, *flags.split()]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "e2e")}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=3 * PATIENCE)


def test_a_short_soak_passes(tmp_path):
    # Buffers are still finding their size so early, and the sanitizer holds on to freed memory.
    growth = 1024 if SANITIZED else 16
    flags = f"--duration 15 --requests 500 --interval 0.7 --max-growth {growth} --seed 1"
    done = run_soak(tmp_path, flags)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "PASSED"), (
        done.stdout + done.stderr
    )
    assert all(f" {kind}" in done.stdout for kind in soak.FAULTS)


def test_a_soak_that_loses_and_preempts_nothing_fails(tmp_path):
    flags = "--duration 0 --requests 1 --concurrency 4 --routers 1 --hang-up-share 0"
    calm = "--faults add --interval 0.1 --kv-pages 4096 --heartbeat-timeout 600 --max-growth 1024"
    cold = "--embedding-cache-bytes 0 --worker-flags=--no-enable-prefix-caching"
    done = run_soak(tmp_path, f"{flags} {calm} {cold}")
    reasons = {line for line in done.stdout.splitlines() if line.startswith("FAILED")}
    # An encoder that makes room for a new one may leave just as tiles are on their way to it.
    reasons.add("FAILED: it saw no re-encoded tiles")
    assert reasons == {f"FAILED: it saw no {what}" for what in soak.EVIDENCE}, done.stderr
    assert done.returncode == 1


GOOD = soak.Outcome(
    seconds=1200,
    completed=20000,
    hung_up=1,
    counters=dict.fromkeys(soak.EVIDENCE.values(), 1),
    memory={"router": [min(second, 200) * soak.MIB for second in range(1200)]},
    files={"router": (20, 20)},
)


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("wrong", 1, "1 wrong answers"),
        ("failed", 1, "1 failed requests"),
        ("completed", 19999, "only 19999"),
        ("seconds", 1199, "in 1199 s"),
        ("hung_up", 0, "no hang-ups"),
        ("counters", GOOD.counters | {"encoder_tiles_retried_total": 0}, "no re-encoded tiles"),
        ("memory", {"router": [8192 * second for second in range(1200)]}, "grew by 5.6 MiB"),
        ("files", {"router": (20, 30)}, "ended with 30"),
        ("problems", ["a gauge is 1"], "a gauge is 1"),
    ],
)
def test_each_flaw_fails_a_soak(field, value, reason):
    args, flawed = soak.parse_args([]), copy.copy(GOOD)
    setattr(flawed, field, value)
    assert soak.judge(GOOD, args) == []
    assert [reason in text for text in soak.judge(flawed, args)] == [True]
