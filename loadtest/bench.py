"""Measures the figures of docs/performance.md in one run on one GPU, and prints them as Markdown.

Models have their published shapes and dummy weights; Command A+ is cut to four layers.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import checkpoints
from cluster import Cluster, run

SHAPE = checkpoints.cut(checkpoints.PUBLISHED["command-a-plus"], layers=4)
QWENS = [f"qwen3.5-{size}" for size in ("0.8b", "4b", "9b", "27b", "35b-a3b")]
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


def product_rate() -> float:
    """Operations a second of cuBLAS on two 8192 x 8192 matrices."""
    a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    return 5 * 2 * 8192**3 / median_ms(lambda: [a @ a for _ in range(5)], 5) * 1e3


def token_weights(folder: Path) -> tuple[int, int]:
    """The weights that one token is multiplied by: in the layers, and in the head."""
    text = json.loads((folder / "config.json").read_text())["text_config"]
    qwen = text["model_type"].startswith("qwen")
    heads = (3 if qwen else 2) * text["num_attention_heads"] + 2 * text["num_key_value_heads"]
    rows = 0
    for kind in text["layer_types"]:
        if kind == "linear_attention":
            values = text["linear_num_value_heads"]
            rows += (2 * text["linear_num_key_heads"] + 3 * values) * 128 + 2 * values
        else:
            rows += heads * text["head_dim"]
        mlps = text.get("num_experts_per_tok", 0) + text.get("num_shared_experts", 1)
        width = text.get("moe_intermediate_size") or text["intermediate_size"]
        rows += text.get("num_experts", 0) + 3 * mlps * width
    return rows * text["hidden_size"], text["vocab_size"] * text["hidden_size"]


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
    with Cluster(
        folder,
        "--device",
        "cuda",
        "--load-format",
        "dummy",
        "--gpu-memory-utilization",
        0.95,
        *flags,
    ) as cluster:
        try:
            yield cluster
        finally:
            if log:
                with log.open("a") as file:
                    file.write(cluster.log)


def report_rates(name: str, cluster: Cluster, folder: Path, ceilings: tuple[float, float]) -> None:
    """One row: a stream decoding after about 1,024 tokens, and a prefill of about 8,192."""
    layers, head = token_weights(folder)
    alone = ["--concurrency", 1, "--num-prompts", 3, "--num-warmups", 1]
    decode = load(cluster, *alone, "--input-len", 268, "--max-tokens", 64)
    prefill = load(cluster, *alone, "--input-len", 2120, "--max-tokens", 1)
    step, first = decode["tpot_ms"]["p50"], prefill["ttft_ms"]["p50"]
    tokens = prefill["mean_input_tokens"]
    experts = f"{decode['experts_a_step']:.0f}, {prefill['experts_a_step']:.0f}"
    print(
        f"| {name} | {decode['mean_input_tokens']:.0f} | {step:.2f} "
        f"| {2 * (layers + head) / step * 1e3 / ceilings[0]:.0%} | {tokens:.0f} | {first:.0f} "
        f"| {tokens / first * 1e3:,.0f} | {2 * layers * tokens / first * 1e3 / ceilings[1]:.0%} "
        f"| {experts if decode['experts_a_step'] else ''} |"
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


def report_pictures(folder: Path, log: Path | None) -> None:
    print(f"\nPyTorch's tower, ms a tile in batches of 16: {pytorch_ms_a_tile(folder, 16):.2f}")
    torch.cuda.empty_cache()
    print(f"Tessera's encoder, ms a tile by batch size: {run('time_tower', folder).stdout}")
    for flag in "--enable-cross-request-batching", "--no-enable-cross-request-batching":
        with serving(folder, log, flag) as cluster:
            print(f"\nWith {flag}:")
            report_first_tokens(cluster)


def main() -> None:
    parts = ["command-a-plus", *QWENS, "pictures"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(parts)}")
    parser.add_argument("--log", type=Path, help="a file for the clusters' logs")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part called {unknown.pop()}")

    ceilings = read_bandwidth(), product_rate()
    torch.cuda.empty_cache()
    print(
        f"{torch.cuda.get_device_name()}: reads {ceilings[0] / 1e12:.2f} TB/s, "
        f"multiplies {ceilings[1] / 1e12:.0f} TFLOP/s.\n\n"
        "| Model | Context | ms a token | Of bandwidth | Prompt | TTFT, ms | Tokens/s | Of cuBLAS "
        "| Experts a step |\n|---|---|---|---|---|---|---|---|---|"
    )
    for part in args.parts or parts:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            checkpoints.write_weightless(
                checkpoints.PUBLISHED[part] if part in QWENS else SHAPE, folder
            )
            if part == "pictures":
                report_pictures(folder, args.log)
                continue
            with serving(folder, args.log) as cluster:
                report_rates(part, cluster, folder, ceilings)


if __name__ == "__main__":
    main()
