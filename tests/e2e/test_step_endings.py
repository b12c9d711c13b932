"""Readouts and masked samples where steps are unusual: split over ranks, small, and mixed."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import decision_tools as tools
from api_tools import CHAT
from cache_tools import chat, counting, numbers, turn
from cluster import FIXTURES, Cluster
from decision_tools import LIMIT, cua_cases, d3_cases, errors, stored
from test_tensor_parallel import degree

FEW = ["--max-num-seqs", 4, "--max-num-batched-tokens", 100, "--heartbeat-timeout", 600]
PATTERN = r"[a-c]{6}-\d{3}"


def constrained(client, seed):
    body = {"prompt": "red", "max_tokens": 20, "temperature": 1, "seed": seed}
    reply = client.call("/v1/completions", body | {"structured_outputs": {"regex": PATTERN}})
    return reply["choices"][0]["text"]


def test_ranks_read_out_prompts_longer_than_a_steps_budget(tmp_path):
    folder = tools.write_d3(tmp_path / "d3")
    with Cluster(folder, *FEW, "--max-model-len", 3072, *degree(2)) as server:
        found = errors(server, d3_cases(), stored("d3"))
    assert max(found.values()) <= LIMIT, found


def test_ranks_take_readouts_and_masks_at_once(tmp_path):
    folder = tools.write_cua(tmp_path)
    flags = ["--lora", folder / "text", *FEW, *degree(2)]
    with Cluster(folder / "base", *flags) as server, ThreadPoolExecutor(2) as pool:
        texts = pool.map(lambda seed: constrained(server, seed), range(6))
        found = errors(server, cua_cases("text"), stored("text"))
        assert all(re.fullmatch(PATTERN, text) for text in texts)
    assert max(found.values()) <= LIMIT, found


@pytest.mark.parametrize("model", ["tiny-llama", "tiny-qwen3.5"])
def test_choices_compute_their_prompt_once(model):
    with Cluster(FIXTURES / model) as server, counting(server) as grown:
        reply = server.call(CHAT, chat(turn("user", numbers(200, 0)), n=4, temperature=1))
    assert grown["prefix_cache_hits"] >= 3 * (reply["usage"]["prompt_tokens"] - 16)
