"""What --deterministic costs each family at 1 and 64 clients, and whether it holds."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from bench import models
from bench.figures import Figure
from bench.run import Row, Run, Server
from bench.traffic import CHAT, Body, chat, photograph, picture_part, replay, words, workload
from cluster import uncached

FAMILIES = [models.COMMAND_A, models.QWEN_4B, models.QWEN_MOE, models.MINICPM, models.SMOLVLM]
REQUESTS_BY_CLIENTS = {1: 4, 64: 64}
RUNS, COMPARED = 3, 8


def mixed_chats(run: Run, count: int, out: int, first_seed: int) -> list[Body]:
    """Of several lengths, and every fourth with a picture."""
    chats = []
    for i in range(count):
        text = {"type": "text", "text": words(run.size(200 + 37 * (i % 8)))}
        pictures = [] if i % 4 else [picture_part(photograph(448, 336, first_seed + i))]
        chats.append(chat([*pictures, text], run.size(out)))
    return chats


def count_changed(run: Run) -> int:
    """The replies whose tokens or logprobs are not the same among 64, cached, and alone."""

    def answer(body: Body) -> Any:
        fields = {"temperature": 1, "seed": 1, "logprobs": True, "top_logprobs": 2}
        return run.cluster.call(CHAT, body | fields)["choices"][0]["logprobs"]["content"]

    chats = mixed_chats(run, run.size(64), 16, 0)
    with ThreadPoolExecutor(len(chats)) as clients:
        together = list(clients.map(answer, chats))
    pairs = list(zip(chats, together, strict=True))[-COMPARED:]
    return sum(not first == answer(body) == answer(body | uncached()) for body, first in pairs)


def measure(usual: str | None, run: Run) -> Iterator[Figure]:
    """`usual` names the row that measured the same without the flag."""
    changed = count_changed(run)  # and so warms up
    for i, (clients, count) in enumerate(REQUESTS_BY_CLIENTS.items()):
        seeds = (100 * (1 + RUNS * i + turn) for turn in range(RUNS))
        reports = [
            replay(run.cluster, mixed_chats(run, run.size(count), 64, seed), clients)
            for seed in seeds
        ]
        rate = statistics.median(report["output_throughput"] for report in reports)
        note = f"median of {RUNS} runs of {workload(reports[0])}, a quarter with a picture"
        if usual:
            share, note = 100 * rate / run.value(usual, i), f"{rate:,.0f} tokens/s; {note}"
            yield Figure(f"of the usual speed, {clients} at once", share, "%", note, least=90)
        else:
            yield Figure(f"output, {clients} at once", rate, "tokens/s", note)
    note = f"of {COMPARED}, sampled among 64, again from the caches, and alone"
    yield Figure("replies that changed", changed, "", note, most=0 if usual else None)


ROWS = [
    row
    for model in FAMILIES
    for usual in [f"mixed/{model.name}"]
    for row in (
        Row(usual, partial(measure, None), Server(model)),
        Row(
            f"deterministic/{model.name}",
            partial(measure, usual),
            Server(model, ("--deterministic",)),
            (usual,),
        ),
    )
]
