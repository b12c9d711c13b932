"""What the card can do at all."""

from collections.abc import Iterator

import torch

from bench.figures import Figure
from bench.run import Row, Run


def ceilings(run: Run) -> Iterator[Figure]:
    data = torch.rand(run.size(1 << 15), run.size(1 << 15), device=run.device)
    ms = run.median_ms(lambda: [data.sum() for _ in range(10)], 5) / 10
    yield Figure("read bandwidth", data.nbytes / ms / 1e9, "TB/s", "a sum over 4 GiB; median of 5")
    side = run.size(8192)
    a = torch.randn(side, side, device=run.device, dtype=torch.bfloat16)
    ms = run.median_ms(lambda: [a @ a for _ in range(5)], 5) / 5
    yield Figure("cuBLAS", 2 * side**3 / ms / 1e9, "TFLOP/s", "two 8192² matrices; median of 5")


ROWS = [Row("ceilings", ceilings)]
