"""SigLIP-400M, as Command A+'s encoder runs it and as PyTorch does, and Qwen3.5's tower."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from bench.figures import Figure
from bench.models import COMMAND_A, QWEN_08B
from bench.run import Row, Run, tool

METHOD = "median of 5 runs of 20 batches"


def time_tiles(folder: Path, side: int, *counts: int) -> list[float]:
    """The ms a tile in batches of each count."""
    rounds = json.loads(tool("time_tower", folder, side, *counts).stdout)
    return [statistics.median(rounds[str(count)]) for count in counts]


def ours(run: Run) -> Iterator[Figure]:
    if run.rehearsal:  # the tool runs only on a GPU
        return
    alone, five, sixteen = time_tiles(run.shelf.folder(COMMAND_A), 512, 1, 5, 16)
    note = f"512×512, with the projector and the copies to and from the host; {METHOD}"
    yield Figure("a tile among 16", sixteen, "ms", f"{note}, two at a time", most=2.0)
    yield Figure("a tile among 5", five, "ms")
    yield Figure("a tile alone", alone, "ms", most=2.8)


def large_picture(run: Run) -> Iterator[Figure]:
    if run.rehearsal:
        return
    (ms,) = time_tiles(run.shelf.folder(QWEN_08B), 1280, 1)
    yield Figure("1280×1280", ms, "ms", f"6,400 patches, from host to host; {METHOD}")


def graphed_ms(run: Run, tower: Any, pixels: torch.Tensor) -> float:
    eager = run.median_ms(lambda: tower(pixels), 1)
    if run.rehearsal:
        return eager
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tower(pixels)
    return run.median_ms(graph.replay, 5)


def pytorch(run: Run) -> Iterator[Figure]:
    config = hf.AutoConfig.from_pretrained(run.shelf.folder(COMMAND_A)).vision_config
    note = "transformers in a CUDA graph, without the projector or the copies; median of 5"
    for name, tiles in ("a tile among 16", 16), ("a tile alone", 1):
        with torch.device(run.device), torch.inference_mode():
            tower = hf.SiglipVisionModel(config).to(torch.bfloat16)
            side = config.image_size
            ms = graphed_ms(run, tower, torch.randn(tiles, 3, side, side, dtype=torch.bfloat16))
        yield Figure(name, ms / tiles, "ms", note)


ROWS = [
    Row("tower/tessera", ours, models=(COMMAND_A,)),
    Row("tower/qwen3.5-0.8b", large_picture, models=(QWEN_08B,)),
    Row("tower/pytorch", pytorch, models=(COMMAND_A,)),
]
