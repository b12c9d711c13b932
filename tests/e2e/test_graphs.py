"""Replaying a CUDA graph gives what launching its kernels one by one gives."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import colour_task
from api_tools import frozen
from cluster import DEVICE, FIXTURES, Cluster, uncached, wait_until

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="only CUDA has graphs")

STEPS = 12
# Lone requests, with bursts of other batch sizes between them. Text and pictures alternate.
WAVES = [1, 1, 1, 3, 1, 1, 9, 1, 20, 1, 1]


def request(number):
    rng = random.Random(number)
    pictures = [colour_task.random_picture(rng) for _ in range(number % 2)]
    # A prompt of the number's own, so that each replay of a graph sees other ids.
    messages = [{"role": "system", "content": f"{number} " * (1 + number % 5)}]
    messages += colour_task.Task(pictures).messages()
    forced = rng.randrange(10, 60)  # so that a near tie cannot part the two runs
    return {
        "messages": messages,
        "temperature": 0,
        "max_tokens": STEPS,
        "ignore_eos": True,
        "logit_bias": {str(forced): 100},
        **uncached(),
    }


def logits_by_wave(model, folder, *flags):
    folder.mkdir()
    waves, first = [], 0
    with Cluster(
        FIXTURES / model, "--logits-dir", folder, "--log-level", "debug", *flags
    ) as cluster:

        def ask(number):
            reply = cluster.post(
                "/v1/chat/completions", request(number), {"X-Request-Id": str(number)}
            )
            assert reply.status == 200, reply.text
            return np.fromfile(folder / f"{number}.f32", np.float32).reshape(STEPS, -1)

        for size in WAVES:
            with ThreadPoolExecutor(size) as pool:
                waves.append(np.stack(list(pool.map(ask, range(first, first + size)))))
            first += size
        widths = set(re.findall(r"graph (\d+)", cluster.log)) - {"0"}
    assert bool(widths) != ("--enforce-eager" in flags)
    return waves


@pytest.mark.parametrize("chunk", [1, 512])
@pytest.mark.parametrize("model", ["tiny-command-a", "tiny-qwen3.5-moe", "tiny-minicpm-4.6"])
def test_replay_equals_eager(model, chunk, tmp_path):
    flags = ["--max-num-batched-tokens", chunk]
    replayed = logits_by_wave(model, tmp_path / "graphs", *flags)
    eager = logits_by_wave(model, tmp_path / "eager", *flags, "--enforce-eager")
    for wave, (got, wanted) in enumerate(zip(replayed, eager, strict=True)):
        # Timing decides who shares a step or an encoder pass, and where a picture's prompt is cut,
        # and so how bfloat16 rounds. Where it decides nothing, every bit must agree.
        for i, number in enumerate(range(sum(WAVES[:wave]), sum(WAVES[: wave + 1]))):
            settled = (chunk == 1, len(got) == 1, number % 2 == 0)
            assert sum(settled) < 2 or np.array_equal(got[i], wanted[i]), number
        lengths = np.linalg.norm(got, axis=-1) * np.linalg.norm(wanted, axis=-1)
        assert ((got * wanted).sum(-1) / lengths).min() >= 0.996, wave
    assert not np.array_equal(replayed[0], replayed[2])


def decode_together(cluster, tokens):
    def ask(token):
        body = {"prompt": [token], "temperature": 0, "max_tokens": 24, "ignore_eos": True}
        return cluster.post("/v1/completions", body, {"X-Request-Id": str(token)}).status

    with ThreadPoolExecutor(len(tokens)) as pool, frozen(cluster.members("worker")[0]["pid"]):
        statuses = pool.map(ask, tokens)
        wait_until(lambda: cluster.members("worker")[0]["running"] == len(tokens), "all to wait")
    assert set(statuses) == {200}


@pytest.mark.parametrize("model", ["tiny-command-a", "tiny-qwen3.5-moe"])
def test_padding_rows_change_no_bit(model, tmp_path):
    """With prompts of one token, every step is a decode, whose rows do not depend on each other."""
    logits = {}
    for name, flags in ("graphs", []), ("eager", ["--enforce-eager"]):
        folder = tmp_path / name
        folder.mkdir()
        with Cluster(FIXTURES / model, "--logits-dir", folder, "--log-level", "debug", *flags) as c:
            for tokens in range(20, 23), range(30, 35), range(40, 51):
                decode_together(c, tokens)
            steps = re.findall(r"step: (\d+) sequences.*graph (\d+)", c.log)
        assert any(int(n) < int(width) for n, width in steps) == (name == "graphs")
        logits[name] = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert len(logits["eager"]) == 19
    assert logits["graphs"] == logits["eager"]
