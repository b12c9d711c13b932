"""From `tessera serve` to a first token, with real files."""

import statistics
import time
from collections.abc import Iterator

from bench.figures import Figure
from bench.models import QWEN_4B_FILES
from bench.run import Row, Run, Server
from bench.traffic import CHAT, chat


def seconds_to_a_token(run: Run) -> float:
    start = time.perf_counter()
    with run.serve(Server(QWEN_4B_FILES)) as cluster:
        cluster.call(CHAT, chat("What is this?", 1))
        return time.perf_counter() - start


def startup(run: Run) -> Iterator[Figure]:
    size = (run.shelf.folder(QWEN_4B_FILES) / "model.safetensors").stat().st_size
    times = [seconds_to_a_token(run) for _ in range(3)]
    note = f"median of {', '.join(f'{t:.2f}' for t in times)}; {size / 1e9:.1f} GB of noise in "
    note += "safetensors, just written and so in the page cache"
    yield Figure("to the first token", statistics.median(times), "s", note, most=4)


ROWS = [Row("startup/qwen3.5-4b", startup, models=(QWEN_4B_FILES,))]
