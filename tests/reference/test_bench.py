"""The benchmark's own workings, rehearsed on the CPU."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from bench import plot
from bench.figures import Figure
from cluster import ROOT

# Runs the benchmark with one more row, which fails between two rows of the same server.
WITH_A_FAILURE = """
import os, sys, time
from bench import __main__ as bench
from bench.run import Row
at = [row.name for row in bench.ROWS].index("prefill/qwen3.5-4b")
def lose_the_worker(run):
    os.kill(run.cluster.members("worker")[0]["pid"], 9)
    time.sleep(600)
bench.ROWS.insert(at, Row("broken", lose_the_worker, bench.ROWS[at].server))
sys.exit(bench.main())
"""


def test_rows_bring_what_they_need_and_outlive_a_failure(tmp_path):
    rows = ["decode/qwen3.5-4b", "broken", "prefill/*-4b"]
    paths = os.pathsep.join(str(ROOT / p) for p in ("loadtest", "tests/e2e", "tests/reference"))
    command = [sys.executable, "-c", WITH_A_FAILURE, "--rehearse", "--output", tmp_path, *rows]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert done.returncode == 1, done.stderr
    results = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert [(name, bool(row["failure"])) for name, row in results.items()] == [
        ("ceilings", False),
        ("decode/qwen3.5-4b", False),
        ("broken", True),
        ("prefill/qwen3.5-4b", False),
    ]
    assert "a member of the cluster died" in results["broken"]["failure"]
    assert "requests of 512 tokens in" in results["prefill/qwen3.5-4b"]["figures"][0]["note"]
    words = "".join(ElementTree.parse(tmp_path / "bench.svg").getroot().itertext())
    assert "prefill/qwen3.5-4b: first token" in words and "≤ 135 ms" in words


@pytest.mark.parametrize(
    ("value", "target", "met", "share"),
    [(4, {"most": 5}, True, 1.25), (4, {"least": 5}, False, 0.8), (5, {"most": 4}, False, 0.8)],
)
def test_a_figure_is_judged_the_way_it_counts(value, target, met, share):
    figure = Figure("", value, "", **target)
    assert (figure.met, plot.share_of_target(figure)) == (met, share)
    assert Figure("", float("nan"), "", **target).met is False
