"""Attention's kernels on their own: prompts and tiles beside cuDNN, and decoding."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bench.figures import Figure
from bench.run import Row, Run, tool


@dataclass(frozen=True)
class Case:
    name: str
    kind: str  # as time_attention has them
    heads: int
    kv_heads: int
    head_size: int
    sequences: int
    tokens: int

    @property
    def argument(self) -> str:
        queries = 1 if self.kind == "token" else self.tokens
        sizes = self.heads, self.kv_heads, self.head_size, self.sequences, queries, self.tokens
        return ":".join([self.kind, *map(str, sizes)])

    @property
    def operations(self) -> float:
        pairs = self.tokens**2 / (2 if self.kind == "prompt" else 1)
        return 4 * self.sequences * self.heads * self.head_size * pairs


CASES = [
    Case("head 72, 16 tiles of 1,024", "tile", 16, 16, 72, 16, 1024),
    Case("head 64, a picture of 6,400 patches", "tile", 12, 12, 64, 1, 6400),
    Case("head 128, causal 8,192", "prompt", 32, 8, 128, 1, 8192),
    Case("head 256, causal 8,192", "prompt", 16, 4, 256, 1, 8192),
]
MANY = Case("64 sequences of 8,700 tokens", "token", 16, 4, 256, 64, 8700)
ONE = Case("one sequence of 1,024 tokens", "token", 8, 2, 256, 1, 1024)


def our_us(cases: list[Case]) -> list[float]:
    printed = tool("time_attention", *(case.argument for case in cases)).stdout
    return [float(line) for line in printed.split()]


def cudnn_us(run: Run, case: Case) -> float:
    """With keys and values in one piece, since cuDNN has no pages here."""
    calls = 10
    shapes = (
        (case.sequences, heads, case.tokens, case.head_size)
        for heads in (case.heads, case.kv_heads, case.kv_heads)
    )
    # The values that time_attention has, since they decide how much power the card draws.
    q, k, v = (
        torch.empty(shape, device="cuda", dtype=torch.bfloat16).uniform_(-(3**0.5), 3**0.5)
        for shape in shapes
    )

    def attend() -> None:
        scaled_dot_product_attention(q, k, v, is_causal=case.kind == "prompt", enable_gqa=True)

    graph = torch.cuda.CUDAGraph()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attend()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                attend()
    return run.median_ms(graph.replay, 7) * 1e3 / calls


def prompts(run: Run) -> Iterator[Figure]:
    if run.rehearsal:  # both run only on a GPU
        return
    for case, ours in zip(CASES, our_us(CASES), strict=True):
        theirs = cudnn_us(run, case)
        rates = [f"{case.operations / us / 1e6:.0f}" for us in (ours, theirs)]
        note = f"of cuDNN: {' against '.join(rates)} TFLOP/s; each the median of 7 graphs"
        yield Figure(case.name, 100 * theirs / ours, "%", note, least=80)


def decoding(run: Run) -> Iterator[Figure]:
    if run.rehearsal:
        return
    many, one = our_us([MANY, ONE])
    read = 4 * MANY.sequences * MANY.tokens * MANY.kv_heads * MANY.head_size / many / 1e6
    note = f"of the read bandwidth: {read:.2f} TB/s in a layer of Qwen3.5-4B; median of 7 graphs"
    yield Figure(MANY.name, 100 * read / run.value("ceilings"), "%", note)
    yield Figure(ONE.name, one, "µs", "a layer of Qwen3.5-0.8B, with its rotation and its store")


ROWS = [Row("attention/prompts", prompts), Row("attention/decoding", decoding, needs=("ceilings",))]
