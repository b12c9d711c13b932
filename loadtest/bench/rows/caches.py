"""What the caches save a conversation, and what they cost prompts that never come again."""

import json
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench.figures import Figure
from bench.models import COMMAND_A, QWEN_9B
from bench.run import Row, Run, Server
from bench.traffic import (
    CHAT,
    chat,
    count_tokens,
    load,
    photograph,
    picture_flags,
    picture_part,
    workload,
)
from cluster import Cluster, uncached

OFF = ("--no-enable-prefix-caching", "--embedding-cache-bytes=0")
SCREENS = {"chat": "1920x1080", "agent": "1280x720"}
RUNS = 11


def second_turn(cluster: Cluster, opening: list[Any]) -> tuple[float, dict[str, Any]]:
    """Its ms to the first token, and its usage."""
    body = chat(opening, 2, **uncached())
    cluster.call(CHAT, body)
    # Dummy weights' own replies would differ in length once they were tokenized again.
    body["messages"] += [{"role": "assistant", "content": "The picture is red and blue."}]
    body["messages"] += [{"role": "user", "content": "What do you see on the left?"}]
    data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    start = time.perf_counter()
    with cluster.open("POST", CHAT, data) as response:
        first = response.readline()
        ms = (time.perf_counter() - start) * 1e3
        assert response.status == 200, first
        events = [line for line in response if line.startswith(b"data: {")]
    return ms, json.loads(events[-1].removeprefix(b"data:"))["usage"]


def second_turns(run: Run) -> Iterator[Figure]:
    question = {"type": "text", "text": "What is this?"}
    picture = [picture_part(photograph(1920, 1080)), question]
    length = count_tokens(run.cluster, picture) - count_tokens(run.cluster, [question])
    text = [{"type": "text", "text": " red" * length}, question]
    for name, opening in ("a 1920×1080 JPEG", picture), ("as much text", text):
        turns = [second_turn(run.cluster, opening) for _ in range(RUNS + 1)][1:]
        usage = turns[-1][1]
        note = f"median of {RUNS}; {usage['prompt_tokens_details']['cached_tokens']:,} of "
        note += f"{usage['prompt_tokens']:,} tokens were cached"
        yield Figure(f"after {name}", statistics.median(ms for ms, _ in turns), "ms", note)


def distinct_prompts(run: Run) -> Iterator[Figure]:
    """The two clusters take turns, so that a drifting clock speed favours neither."""
    half, flags = "--gpu-memory-utilization=0.46", picture_flags("512x512", 16, run.size(64), 8)
    with (
        run.serve(Server(QWEN_9B, (half,))) as on,
        run.serve(Server(QWEN_9B, (half, *OFF))) as off,
    ):
        rates: dict[Cluster, list[float]] = {on: [], off: []}
        for cluster in on, off, on, off, off, on, on, off:
            rates[cluster].append(load(cluster, *flags)["total_token_throughput"])
    cached, plain = (statistics.mean(each[1:]) for each in rates.values())
    note = f"{cached:,.0f} tokens/s against {plain:,.0f}; means of 3 runs of 64 requests"
    yield Figure("cost of the caches", 100 * (1 - cached / plain), "%", note)


def conversations(kind: str, run: Run) -> Iterator[Figure]:
    """Two clients, with ten turns each."""
    flags = ["--workload", kind, "--image-size", SCREENS[kind], "--input-len", 8, "--max-tokens", 8]
    load(run.cluster, *flags, "--num-prompts", 2)
    report = load(run.cluster, *flags, "--concurrency", 2, "--num-prompts", 20)
    first, later = (report["by_turn"][turn]["ttft_ms"]["p50"] for turn in ("first", "later"))
    note = f"first turns {first:.1f}; {workload(report)}, {report['mean_cached_tokens']:,.0f} "
    note += (
        f"cached; {report['tiles']:.0f} tiles encoded, {report['request_throughput']:.1f} turns/s"
    )
    yield Figure("later turns' first token", later, "ms", note)


ROWS = [
    Row("caches/second-turn", second_turns, Server(QWEN_9B), extra=True),
    Row("caches/distinct", distinct_prompts, models=(QWEN_9B,), extra=True),
] + [
    Row(
        f"caches/{kind}-{model.name}{'-off' if flags else ''}",
        partial(conversations, kind),
        Server(model, flags),
        extra=True,
    )
    for kind, model in (("chat", QWEN_9B), ("agent", QWEN_9B), ("agent", COMMAND_A))
    for flags in ((), OFF)
]
