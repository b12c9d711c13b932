"""Measures the figures of docs/performance.md in one run on one GPU, and prints them as Markdown.

Models have their published shapes and dummy weights; Command A+ is cut to four layers.
"""

import argparse
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image

import checkpoints
from cluster import Cluster, data_url, run

SHAPE = checkpoints.cut(checkpoints.PUBLISHED["command-a-plus"], layers=4)
QWENS = [f"qwen3.5-{size}" for size in ("0.8b", "4b", "9b", "27b", "35b-a3b")]
WORKLOADS = {
    "text": ["--workload", "text"],
    "one tile": ["--workload", "image", "--image-size", "512x512"],
    "five tiles": ["--workload", "image", "--image-size", "1024x768"],
}
REQUESTS_BY_CLIENTS = {1: 12, 4: 24, 16: 64}
CHAT = "/v1/chat/completions"
CACHES = {"on": [], "off": ["--no-enable-prefix-caching", "--embedding-cache-bytes", "0"]}
SCREENS = {"chat": "1920x1080", "agent": "1280x720"}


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
        "tiles": after["tessera_encoder_tiles_total"] - before["tessera_encoder_tiles_total"],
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


def photograph() -> bytes:
    """A 1920x1080 JPEG of about 500 KB."""
    slope = np.linspace(40, 200, 1920)[:, None] * np.array([1, 0.8, 0.6])
    pixels = slope + np.random.default_rng(0).integers(-8, 8, (1080, 1920, 1))
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG", quality=91)
    return file.getvalue()


def second_turn(cluster: Cluster, opening: list[Any], salt: str) -> tuple[float, int, int]:
    """Its TTFT in ms, its prompt's tokens and the cached ones. A new salt makes the first cold."""
    messages = [{"role": "user", "content": opening}]
    body = {"max_tokens": 2, "ignore_eos": True, "temperature": 0, "cache_salt": salt}
    cluster.call(CHAT, body | {"messages": messages})
    # Dummy weights' own replies would differ in length once they were tokenized again.
    later = [{"role": "assistant", "content": "The picture is red and blue."}]
    later += [{"role": "user", "content": "What do you see on the left?"}]
    body |= {"messages": messages + later, "stream": True}
    data = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
    start = time.perf_counter()
    with cluster.open("POST", CHAT, data) as response:
        first = response.readline()
        ms = (time.perf_counter() - start) * 1e3
        assert response.status == 200, first
        events = [line for line in response if line.startswith(b"data: {")]
    usage = json.loads(events[-1].removeprefix(b"data:"))["usage"]
    return ms, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def report_second_turns(cluster: Cluster, runs: int = 11) -> None:
    def count(parts: list[Any]) -> int:
        body = {"messages": [{"role": "user", "content": parts}]}
        return int(cluster.call("/tokenize", body)["count"])

    file, question = photograph(), {"type": "text", "text": "What is this?"}
    picture = [{"type": "image_url", "image_url": {"url": data_url(file, "image/jpeg")}}, question]
    text = [{"type": "text", "text": " red" * (count(picture) - count([question]))}, question]
    print("\n| Second turn about | Tokens | Cached | Median TTFT, ms | Least | Most |")
    print("|---|---|---|---|---|---|")
    for name, opening in (f"a 1920x1080 JPEG of {len(file) // 1000} KB", picture), ("text", text):
        turns = [second_turn(cluster, opening, str(i)) for i in range(runs + 1)][1:]
        ms, tokens, cached = zip(*turns, strict=True)
        print(
            f"| {name} | {max(tokens)} | {min(cached)} | {statistics.median(ms):.1f} "
            f"| {min(ms):.1f} | {max(ms):.1f} |"
        )


def report_distinct_prompts(clusters: dict[str, Cluster]) -> None:
    """The two clusters take turns, so that a drifting clock speed favours neither."""
    flags = ["--workload", "image", "--concurrency", 16, "--max-tokens", 8, "--num-warmups", 0]
    rates: dict[str, list[float]] = {name: [] for name in clusters}
    for cluster in clusters.values():
        load(cluster, *flags, "--num-prompts", 16)
    for name in "on", "off", "off", "on", "on", "off":
        seed = 1 + len(rates[name])
        result = load(clusters[name], *flags, "--num-prompts", 64, "--seed", seed)
        rates[name].append(result["total_token_throughput"])
    print("\n| Distinct prompts, caches | Tokens/s | In each run of 64 requests |\n|---|---|---|")
    for name, each in rates.items():
        runs = ", ".join(f"{rate:.0f}" for rate in each)
        print(f"| {name} | {statistics.mean(each):,.0f} | {runs} |")
    print(f"\nThe caches cost {1 - sum(rates['on']) / sum(rates['off']):.1%}.")


def report_conversations(model: str, workload: str, caches: str, cluster: Cluster) -> None:
    """One row: two clients, with ten turns each."""
    flags = ["--workload", workload, "--image-size", SCREENS[workload], "--input-len", 8]
    load(cluster, *flags, "--max-tokens", 2, "--num-prompts", 2, "--num-warmups", 0)
    flags += ["--max-tokens", 8, "--concurrency", 2, "--num-prompts", 20, "--num-warmups", 0]
    result = load(cluster, *flags)
    first, later = (result["by_turn"][turn]["ttft_ms"]["p50"] for turn in ("first", "later"))
    print(
        f"| {model} | {workload}, {SCREENS[workload]} | {caches} "
        f"| {result['mean_input_tokens']:.0f} | {result['mean_cached_tokens']:.0f} "
        f"| {result['tiles']:.0f} | {first:.1f} | {later:.1f} "
        f"| {result['request_throughput']:.1f} |"
    )


def report_caches(folder: Path, log: Path | None) -> None:
    qwen, command_a = folder / "qwen", folder / "command-a"
    checkpoints.write_weightless(checkpoints.PUBLISHED["qwen3.5-9b"], qwen)
    half = ["--gpu-memory-utilization", "0.46"]
    with serving(qwen, log, *half) as on, serving(qwen, log, *half, *CACHES["off"]) as off:
        clusters = {"on": on, "off": off}
        report_second_turns(on)
        report_distinct_prompts(clusters)
        print(
            "\n| Model | Workload | Caches | Tokens | Cached | Tiles encoded "
            "| First turns' TTFT, ms | Later turns' | Turns/s |\n" + "|---" * 9 + "|"
        )
        for workload in SCREENS:
            for name, cluster in clusters.items():
                report_conversations("qwen3.5-9b", workload, name, cluster)
    checkpoints.write_weightless(SHAPE, command_a)
    for name, flags in CACHES.items():
        with serving(command_a, log, *flags) as cluster:
            report_conversations("command-a-plus", "agent", name, cluster)


def main() -> None:
    parts = ["command-a-plus", *QWENS, "pictures", "caches"]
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
            if part == "caches":
                report_caches(folder, args.log)
                continue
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
