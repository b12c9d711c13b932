"""With --deterministic, nothing but the request decides a reply's bits (docs/determinism.md)."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_tools import CHAT, COLOUR, SHORTER, Router, frozen, read_events, stalled
from cache_tools import NO_EMBEDDINGS, NO_PREFIXES, counting, next_turn, numbers, subject, turn
from cluster import FIXTURES, Cluster, device_flags, run, wait_until
from parity import TINY_MODELS
from test_tensor_parallel import degree

CLIENTS, GRID = 64, 64
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3},
]
ALONE = [*NO_PREFIXES, *NO_EMBEDDINGS, "--enforce-eager"]


def serve(model, *flags):
    return Cluster(FIXTURES / model, "--deterministic", "--heartbeat-timeout", 600, *flags)


def request(number, *parts, out=12):
    body = {"messages": [turn("user", *parts)], "max_tokens": out, "ignore_eos": True}
    body |= {"seed": number, "logprobs": True, "top_logprobs": 3, "return_token_ids": True}
    return body | SAMPLINGS[number % len(SAMPLINGS)]


def requests(client, model):
    """Text that ends before, on and after the grid, pictures, and prompts that start alike."""
    bare = client.call("/tokenize", {"messages": [turn("user", numbers(1, 0))]})["count"] - 1
    parts = [[numbers(length - bare, 0)] for length in (GRID - 1, 2 * GRID, 2 * GRID + 1, 300)]
    parts += [[subject(model, 1), numbers(70, 2)], [subject(model, 1), numbers(70, 2), " more"]]
    parts += [[numbers(9, 3), subject(model, 4), "And", subject(model, 5)]]
    bodies = [request(i, *each) for i, each in enumerate(parts)]
    return [*bodies, next_turn(bodies[4])]


def answer(client, body):
    choice = client.call(CHAT, body)["choices"][0]
    return choice["token_ids"], choice["logprobs"]["content"]


def answers(client, bodies, clients=1):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda body: answer(client, body), bodies))


def crowd(bodies):
    """Every other copy has a salt of its own, and so is computed from the start."""
    copies = enumerate(itertools.islice(itertools.cycle(bodies), CLIENTS))
    return [body | ({"cache_salt": str(i)} if i // len(bodies) % 2 else {}) for i, body in copies]


@pytest.mark.parametrize("model", TINY_MODELS)
def test_batches_chunks_and_caches_change_no_bit(model):
    with serve(model, *ALONE, "--max-batch-patches", 1, "--max-tile-patches", 65536) as plain:
        bodies = requests(plain, model)
        wanted = answers(plain, bodies)
    assert len({repr(each) for each in wanted}) == len(bodies)
    for chunk in 1, 200:
        with serve(model, "--max-num-batched-tokens", chunk) as server:
            assert answers(server, crowd(bodies), CLIENTS) == wanted * (CLIENTS // len(bodies))
            with counting(server) as grown:
                assert answers(server, bodies) == wanted
            assert grown["prefix_cache_hits"] >= 4 * GRID


def together(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool, frozen(server.members("worker")[0]["pid"]):
        got = pool.map(lambda body: answer(server, body), bodies)
        wait_until(lambda: server.members("worker")[0]["running"] == len(bodies), "all to wait")
    return list(got)


@pytest.mark.parametrize("model", ["tiny-smolvlm", "tiny-qwen3.5"])
def test_preemption_changes_no_bit(model):
    bodies = [request(i, numbers(70, i), out=200) for i in range(3)]
    with serve(model, "--num-gpu-blocks-override", 24, "--max-num-seqs", 3) as server:
        wanted = answers(server, bodies)
        with counting(server) as grown:
            assert together(server, bodies) == wanted
    assert grown["num_preemptions"] > 0


def test_generated_tokens_are_not_reused_as_a_prompt():
    body = {"max_tokens": 3 * GRID, "temperature": 1, "seed": 1, "ignore_eos": True}
    body |= {"prompt": list(range(10, 80)), "logprobs": 2, "return_token_ids": True}
    with serve("tiny-llama") as server:
        tokens = server.call("/v1/completions", body)["choices"][0]["token_ids"]
        body |= {"prompt": body["prompt"] + tokens, "max_tokens": 4}
        warm = server.call("/v1/completions", body)
        cold = server.call("/v1/completions", body | {"cache_salt": "cold"})
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == GRID
    assert warm["choices"] == cold["choices"]


@pytest.mark.parametrize(("model", "ranks"), [("tiny-qwen3.5-moe", 2), ("tiny-qwen3.5", 4)])
def test_ranks_sum_alike_in_any_batch(model, ranks):
    small = ["--max-num-batched-tokens", 2 * GRID, "--max-num-seqs", 3, "--max-model-len", 1024]
    bodies = [request(i, numbers(30 + 40 * i, i), out=4) for i in range(3)]
    with serve(model, *NO_PREFIXES, *small, *degree(ranks)) as server:
        assert together(server, bodies) == answers(server, bodies)


def test_a_stream_goes_on_with_the_same_bits_at_another_worker():
    body = SHORTER | {"temperature": 1, "seed": 5, "max_tokens": 600}
    with Router() as router:
        router.add("encoder", "--deterministic")
        first = router.add("worker", "--deterministic")
        wanted = [event["choices"] for event in router.stream(CHAT, body)]
        connection = stalled(router, body)
        router.add("worker", "--deterministic", "--max-num-batched-tokens", GRID)
        router.lose(first)
        assert [event["choices"] for event in read_events(connection)] == wanted
        assert router.metrics()["tessera_request_migrations_total"] == 1


@pytest.mark.parametrize("flags", [["--deterministic"], []])
def test_a_cluster_does_not_mix_the_modes(flags):
    with Router() as router:
        router.add("encoder", *flags)
        other = [] if flags else ["--deterministic"]
        refused = run("tessera-worker", COLOUR, *device_flags(), *other, env=router.env)
    assert refused.returncode == 1
    assert f"runs {'with' if other else 'without'} --deterministic" in refused.stderr
