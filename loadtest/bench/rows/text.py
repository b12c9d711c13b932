"""Decoding, prefill and throughput on text, in bfloat16 and in FP8."""

from collections.abc import Iterator
from functools import partial

from bench import models
from bench.figures import Figure
from bench.models import Model, token_weights
from bench.run import Row, Run, Server
from bench.traffic import Report, replay, text_chats, workload

H100_BANDWIDTH = 3.09  # TB/s, as the ceilings row measures it there

# The share of the read bandwidth in decoding, and the ms to the first token after 8,192.
TARGETS: list[tuple[Model, float, float | None]] = [
    (models.QWEN_08B, 55, 45),
    (models.QWEN_4B, 75, 135),
    (models.QWEN_9B, 82, 225),
    (models.QWEN_27B, 88, None),
    (models.QWEN_MOE, 50, None),
    (models.COMMAND_A, 80, None),
]


def alone(run: Run, tokens: int, out: int, runs: int) -> Report:
    """One request at a time, after one that is not counted."""
    warm_up, *chats = text_chats(run.cluster, 1 + runs, run.size(tokens), run.size(out))
    replay(run.cluster, [warm_up])
    return replay(run.cluster, chats)


def stream(run: Run) -> Report:
    return alone(run, 1024 - 32, 64, 3)


def long_prompt(run: Run) -> Report:
    return alone(run, 8192, 1, 3)


def decode(share: float, run: Run) -> Iterator[Figure]:
    """The share is a target on an H100. Another card must match the time that it implies there."""
    report, gigabytes = stream(run), 2 * sum(token_weights(run.folder)) / 1e9
    ms, h100 = report["tpot_ms"]["p50"], "H100" in run.card
    limit = gigabytes / (H100_BANDWIDTH * share / 100)
    yield Figure("a token", ms, "ms", f"median of {workload(report)}", most=None if h100 else limit)
    yield Figure(
        "of read bandwidth",
        100 * gigabytes / ms / run.value("ceilings"),
        "%",
        f"{gigabytes:.2f} GB of weights a token",
        least=share if h100 else None,
    )


def prefill(limit: float | None, run: Run) -> Iterator[Figure]:
    report = long_prompt(run)
    ms, tokens = report["ttft_ms"]["p50"], report["mean_input_tokens"]
    share = 2 * token_weights(run.folder)[0] * tokens / ms / 1e9 / run.value("ceilings", 1)
    note = f"median of {workload(report)}; the weights alone are {share:.0%} of cuBLAS"
    yield Figure("first token", ms, "ms", note, most=limit)


def saturated(run: Run) -> Iterator[Figure]:
    clients = run.size(96)
    chats = text_chats(run.cluster, clients, run.size(8192), run.size(1024))
    report = replay(run.cluster, chats, clients)
    note = f"{workload(report)}, all at once; {report['tpot_ms']['p50']:.1f} ms a token"
    yield Figure("in and out", report["total_token_throughput"], "tokens/s", note, least=28000)


def fp8(run: Run) -> Iterator[Figure]:
    for kind, report, key, gain in (
        ("decode", stream(run), "tpot_ms", 1.6),
        ("prefill", long_prompt(run), "ttft_ms", 1.3),
    ):
        ms, before = report[key]["p50"], run.value(f"{kind}/{models.QWEN_27B.name}")
        note = f"{ms:.2f} ms against {before:.2f}; median of {workload(report)}"
        yield Figure(f"{kind}, over bfloat16", before / ms, "×", note, least=gain)


ROWS = [
    Row(f"{kind}/{model.name}", measure, Server(model), ("ceilings",))
    for model, share, limit in TARGETS
    for kind, measure in (("decode", partial(decode, share)), ("prefill", partial(prefill, limit)))
] + [
    Row("saturated/qwen3.5-4b", saturated, Server(models.QWEN_4B)),
    Row(
        "fp8/qwen3.5-27b",
        fp8,
        Server(models.QWEN_27B_FP8),
        ("decode/qwen3.5-27b", "prefill/qwen3.5-27b"),
    ),
]
