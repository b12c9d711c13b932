"""Workers of several ranks. On CUDA the ranks share the first card, over real NCCL."""

import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import colour_task
from cluster import DEVICE, FIXTURES, Cluster, run, wait_until

STEPS = 4
# Collectives between ranks on one card take many milliseconds each, so steps are few and small.
SMALL = ["--max-num-batched-tokens", 48, "--max-num-seqs", 2, "--max-model-len", 1024]
# Shapes that split 8 ways, with fewer KV heads than that and widths that do not divide evenly.
WIDER = {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 104,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "moe_intermediate_size": 72,
    "shared_expert_intermediate_size": 72,
    # All are chosen: among dummy experts, bfloat16 can flip a near tie that decides the logits.
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "vocab_size": 571,
}


def degree(n):
    cards = ["--worker-gpus", ",".join("0" * n), "--gpu-memory-utilization", 0.04 * n + 0.05]
    return ["--tp", n, *(cards if DEVICE == "cuda" else [])]


def logits_of(model, folder, *flags):
    """Of a text and a picture request sent together, with their tokens forced."""
    folder.mkdir()
    picture = colour_task.Picture("red", "blue", (64, 30))
    tasks = [colour_task.Task(), colour_task.Task([] if "llama" in str(model) else [picture], 7)]
    with Cluster(model, "--logits-dir", folder, *SMALL, *flags) as cluster:

        def ask(i):
            body = {"messages": tasks[i].messages(), "max_tokens": STEPS, "ignore_eos": True}
            body |= {"logit_bias": {str(17 + 490 * i): 100}, "temperature": 0}
            reply = cluster.post("/v1/chat/completions", body, {"X-Request-Id": str(i)})
            assert reply.status == 200, reply.text
            return np.fromfile(folder / f"{i}.f32", np.float32).reshape(STEPS, -1)

        with ThreadPoolExecutor(2) as pool:
            return np.concatenate(list(pool.map(ask, range(2))))


def agree(got, wanted):
    if DEVICE == "cpu":
        return np.abs(got - wanted).max() <= 0.005  # so that logprobs are within 0.01
    lengths = np.linalg.norm(got, axis=-1) * np.linalg.norm(wanted, axis=-1)
    cosine = ((got * wanted).sum(-1) / lengths).min()
    print(f"least cosine {cosine:.6f}", end="; ")
    return cosine >= 0.996


def check_degrees(model, degrees, folder, *flags):
    with ThreadPoolExecutor(1 if DEVICE == "cpu" else 3) as pool:
        wanted, *others = pool.map(
            lambda n: logits_of(model, folder / str(n), *degree(n), *flags), [1, *degrees]
        )
    for n, got in zip(degrees, others, strict=True):
        assert agree(got, wanted), f"degree {n}"
    if DEVICE == "cuda":
        assert agree(wanted, logits_of(model, folder / "cpu", *flags, "--device", "cpu"))
    assert not agree(wanted[:STEPS], wanted[STEPS:])


@pytest.mark.parametrize(
    ("model", "degrees"),
    [
        ("tiny-command-a", [2, 4]),
        ("tiny-qwen3.5", [2, 4]),
        ("tiny-qwen3.5-moe", [2]),
        ("tiny-minicpm-4.7", [2]),
        ("tiny-smolvlm", [3]),
        ("tiny-llama", [2]),
    ],
)
def test_each_rank_reads_its_slice_of_the_checkpoint(model, degrees, tmp_path):
    check_degrees(FIXTURES / model, degrees, tmp_path)


@pytest.mark.parametrize(
    "model", ["tiny-command-a", "tiny-qwen3.5-moe", "tiny-minicpm-4.6", "tiny-smolvlm"]
)
def test_wider_shapes_split_up_to_eight_ways(model, tmp_path):
    """Dummy weights are the same numbers however they are sharded."""
    folder = shutil.copytree(FIXTURES / model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= WIDER
    (folder / "config.json").write_text(json.dumps(config))
    check_degrees(folder, [2, 4, 8] if DEVICE == "cpu" else [4], tmp_path, "--load-format", "dummy")


def test_a_degree_that_does_not_fit_names_those_that_do():
    done = run(
        "tessera", "serve", FIXTURES / "tiny-command-a", "--port", 0, "--device", DEVICE, *degree(3)
    )
    assert done.returncode == 1
    assert "--tensor-parallel-size can be 1, 2, 4" in done.stderr.splitlines()[-1]


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize(
    ("rank", "number"), [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGKILL)]
)
def test_a_dead_or_hung_rank_ends_its_group_and_the_stream_goes_on(rank, number):
    task = colour_task.Task([colour_task.Picture("green", "white")], 3)
    flags = [*degree(2), *SMALL, "--heartbeat-timeout", 3]
    with Cluster(FIXTURES / "colour", *flags) as cluster:
        pids = [
            cluster.members("worker")[0]["pid"],
            int(re.search(r"rank 1 is pid (\d+)", cluster.log)[1]),
        ]
        cluster.kill(pids[0], 0)  # its end is expected
        # Far more tokens than the answer has, so that the signal finds the stream running.
        body = {"messages": task.messages(), "temperature": 0, "ignore_eos": True}
        events = cluster.stream("/v1/chat/completions", body | {"max_tokens": 900})
        text = next(events)["choices"][0]["delta"].get("content", "")
        os.kill(pids[rank], number)
        wait_until(lambda: all(map(is_gone, pids)), "the group to end")
        while len(text) < len(task.answer):
            text += next(events)["choices"][0]["delta"].get("content", "")
        assert text.startswith(task.answer)
        wait_until(
            lambda: cluster.metrics()["tessera_request_migrations_total"] == 1, "a migration"
        )
        wait_until(lambda: cluster.members("worker"), "the new worker")
        events.close()
