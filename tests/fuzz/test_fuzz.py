"""Runs each fuzzer on its seeds, on what it once found, and on inputs of its own making.

By default that is brief and seeded. With TESSERA_FUZZ_SECONDS each runs that long, from a random
seed, and keeps what it has learnt for next time.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from cluster import BUILD, PATIENCE, ROOT
from seeds import SEEDS

HERE = Path(__file__).parent
SECONDS = int(os.environ.get("TESSERA_FUZZ_SECONDS", 0))
BRIEF_RUNS = 3000


@pytest.mark.parametrize(
    "name", sorted(p.stem.removesuffix("_fuzz") for p in HERE.glob("*_fuzz.c"))
)
def test_fuzzer(name, tmp_path):
    home = BUILD / "fuzz"
    corpus = home / "corpus" / name if SECONDS else tmp_path
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[name]()):
        (corpus / f"seed-{number}").write_bytes(seed)
    for finding in HERE.glob(f"findings/{name}-*"):
        shutil.copy(finding, corpus)
    length = [f"-max_total_time={SECONDS}"] if SECONDS else ["-seed=1", f"-runs={BRIEF_RUNS}"]
    limits = [
        "-max_len=8192",
        "-malloc_limit_mb=512",
        f"-timeout={20 if SECONDS else PATIENCE:.0f}",
    ]
    command = [home / "tests" / "fuzz" / f"{name}_fuzz", f"-artifact_prefix={home}/{name}-"]
    done = subprocess.run(
        [*command, *length, *limits, corpus],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        report = [line for line in done.stdout.splitlines() if not re.match(r"#\d+\t|\tNEW", line)]
        pytest.fail("\n".join(line[:300] for line in report[-90:]), pytrace=False)
    print(name, re.findall(r"#\d+\tDONE.*", done.stdout)[0])
