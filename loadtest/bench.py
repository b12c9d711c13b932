"""Measures the figures of docs/performance.md in one run on one GPU, and prints them as Markdown.

The model is Command A+ in its published shapes, cut to four layers, with dummy weights.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import checkpoints
from cluster import Cluster, program, run

SHAPE = checkpoints.cut(checkpoints.PUBLISHED["command-a-plus"], layers=4)
WORKLOADS = {
    "text": ["--workload", "text"],
    "one tile": ["--workload", "image", "--image-size", "512x512"],
    "five tiles": ["--workload", "image", "--image-size", "1024x768"],
}
REQUESTS_BY_CLIENTS = {1: 12, 4: 24, 16: 64}


def median_ms(work: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs + 2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times[2:])


def read_bandwidth() -> float:
    """Bytes a second of a sum over 4 GiB."""
    data = torch.rand(1 << 30, device="cuda")
    return (10 << 32) / median_ms(lambda: [data.sum() for _ in range(10)], 5) * 1e3


def pytorch_ms_a_tile(folder: Path, tiles: int) -> float:
    """transformers' SigLIP in bfloat16, without the projector or the copies."""
    config = hf.AutoConfig.from_pretrained(folder).vision_config
    with torch.device("cuda"), torch.inference_mode():
        tower = hf.SiglipVisionModel(config).to(torch.bfloat16)
        pixels = torch.randn(tiles, 3, config.image_size, config.image_size, dtype=torch.bfloat16)
        return median_ms(lambda: tower(pixels), 7) / tiles


def decode_weight_bytes(folder: Path) -> int:
    """What one token reads: attention, the router, its experts, and the head."""
    text = json.loads((folder / "config.json").read_text())["text_config"]
    attention = 2 * (text["num_attention_heads"] + text["num_key_value_heads"]) * text["head_dim"]
    mlps = text["num_experts_per_tok"] + text["num_shared_experts"]
    layer = attention + text["num_experts"] + 3 * mlps * text["intermediate_size"]
    return int(2 * text["hidden_size"] * (text["num_hidden_layers"] * layer + text["vocab_size"]))


def load(cluster: Cluster, *flags: object) -> dict[str, Any]:
    """One run of tessera-loadtest, with the mean sizes of its batches and expert blocks."""
    before = cluster.metrics()
    done = run("tessera-loadtest", cluster.url, "--output-json", "-", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    after = cluster.metrics()

    def ratio(top: str, bottom: str) -> float:
        gained = [after[f"tessera_{n}_total"] - before[f"tessera_{n}_total"] for n in (top, bottom)]
        return gained[0] / max(gained[1], 1)

    return dict(json.loads(done.stdout)) | {
        "tiles_a_batch": ratio("encoder_tiles", "encoder_batches"),
        "experts_a_step": ratio("experts_touched", "expert_blocks"),
    }


@contextmanager
def serving(folder: Path, log: Path | None, *flags: str) -> Iterator[Cluster]:
    start = time.perf_counter()
    with Cluster(
        folder,
        "--device",
        "cuda",
        "--load-format",
        "dummy",
        "--gpu-memory-utilization",
        0.9,
        *flags,
    ) as cluster:
        print(f"\nReady {time.perf_counter() - start:.1f} s after the start.")
        try:
            yield cluster
        finally:
            if log:
                with log.open("a") as file:
                    file.write(cluster.log)


def report_decode(cluster: Cluster, weight_bytes: int, bandwidth: float) -> None:
    print("\n| Streams | Prompt tokens | ms a token | Experts a step | Share of read bandwidth |")
    print("|---|---|---|---|---|")
    for streams, requests in (1, 3), (16, 16):
        flags = ["--concurrency", streams, "--num-prompts", requests, "--num-warmups", 0]
        result = load(cluster, *flags, "--input-len", 268, "--max-tokens", 128)
        ms = result["tpot_ms"]["p50"]
        share = f"{weight_bytes / ms * 1e3 / bandwidth:.0%}" if streams == 1 else ""
        print(
            f"| {streams} | {result['mean_input_tokens']:.0f} | {ms:.2f} "
            f"| {result['experts_a_step']:.1f} | {share} |"
        )


def report_first_tokens(cluster: Cluster) -> None:
    print("\n| Prompt | Tokens | Clients | Median TTFT, ms | Tiles a batch | Experts a step |")
    print("|---|---|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        for clients, requests in REQUESTS_BY_CLIENTS.items():
            flags = ["--concurrency", clients, "--num-prompts", requests, "--num-warmups", 1]
            result = load(cluster, *workload, *flags, "--input-len", 8, "--max-tokens", 16)
            print(
                f"| {name} | {result['mean_input_tokens']:.0f} | {clients} "
                f"| {result['ttft_ms']['p50']:.1f} | {result['tiles_a_batch']:.1f} "
                f"| {result['experts_a_step']:.0f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", type=Path, help="a file for the clusters' logs")
    log = parser.parse_args().log
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoints.write_weightless(SHAPE, folder)
        bandwidth = read_bandwidth()
        print(f"{torch.cuda.get_device_name()}, reading {bandwidth / 1e12:.2f} TB/s.")
        print(f"PyTorch's tower, ms a tile in batches of 16: {pytorch_ms_a_tile(folder, 16):.2f}")
        torch.cuda.empty_cache()
        print("Tessera's encoder, ms a tile by batch size: ", end="")
        sys.stdout.flush()
        subprocess.run([program("time_tower"), folder], check=True, stderr=subprocess.STDOUT)

        with serving(folder, log) as cluster:
            report_decode(cluster, decode_weight_bytes(folder), bandwidth)
            report_first_tokens(cluster)
        with serving(folder, log, "--no-enable-cross-request-batching") as cluster:
            print("Without cross-request batching:")
            report_first_tokens(cluster)


if __name__ == "__main__":
    main()
