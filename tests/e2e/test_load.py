"""The colour model's known answers, under load, tight limits and lost members.

Where a test needs work to be at a certain stage, it freezes a member instead of racing it.
"""

import contextlib
import http.client
import itertools
import json
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_tools import frozen
from cluster import DEVICE, FIXTURES, run, uncached, wait_until
from colour_task import Picture, Task, random_task

COLOUR = FIXTURES / "colour"
HYBRID_COLOURS = [pytest.param(FIXTURES / n, id=n) for n in ("colour-qwen3.5", "colour-minicpm")]
CHAT = "/v1/chat/completions"
PLACEHOLDER = 9
ROWS_PER_TILE = 4
ONE_TILE = Task([Picture("red", "blue", (32, 32))])
FIVE_TILES = Task([Picture("green", "yellow", (64, 64))])
GAUGES = [
    "num_requests_running",
    "num_requests_waiting",
    "num_requests_open",
    "kv_pages_used",
    "tile_queue_depth",
    "router_memory_bytes",
]


@pytest.fixture
def start(serve):
    """Shared clusters, which must be idle again after each test. Freezing loses no member."""
    used = []

    def shared(*flags, model=COLOUR):
        used.append(serve(model, "--heartbeat-timeout", 600, "--max-model-len", 400, *flags))
        return used[-1]

    yield shared
    for cluster in used:
        wait_until(lambda c=cluster: not any(Counters(c).now(*GAUGES)), "the gauges to be zero")


@pytest.fixture
def plain(start):
    return start("--kv-cache-memory-bytes", "64MiB")


@pytest.fixture
def tight(start):
    """Room for about two long answers, and for the rows of three tiles."""
    return start(
        *("--num-gpu-blocks-override", 48, "--max-num-batched-tokens", 7),
        *("--max-num-seqs", 16, "--max-embedding-bytes", 3 * ROWS_PER_TILE * 64 * 4),
    )


@pytest.fixture
def stepwise(start, request):
    """One token a step, and one tile a batch. New for each test, so no encoder counts as slow."""
    return start(
        *("--kv-cache-memory-bytes", "64MiB", "--max-num-batched-tokens", 1),
        *("--encoders", 2, "--max-batch-patches", 1, "--served-model-name", request.node.name),
    )


@pytest.fixture
def pairs(start):
    cluster = start("--kv-cache-memory-bytes", "64MiB", "--encoders", 2, "--workers", 2)
    wait_until(lambda: len(cluster.members()) == 4, "a lost member's replacement")
    return cluster


class Counters:
    """counters["name"] is how much tessera_name has grown since this was made."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.before = cluster.metrics()

    def now(self, *names):
        metrics = self.cluster.metrics()
        return [metrics[f"tessera_{name}"] for name in names]

    def __getitem__(self, name):
        return self.now(name)[0] - self.before[f"tessera_{name}"]


def running_on(cluster, member):
    return next(m["running"] for m in cluster.members() if m["pid"] == member["pid"])


def body_of(task, **settings):
    return (
        {"messages": task.messages(), "temperature": 0, "max_tokens": 300} | uncached() | settings
    )


def check(cluster, task, stream=False, request_id=None):
    if stream:
        choices = [c for event in cluster.stream(CHAT, body_of(task)) for c in event["choices"]]
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
    else:
        reply = cluster.post(CHAT, body_of(task), request_id and {"X-Request-Id": request_id})
        assert reply.status == 200, reply.text
        choices = reply.json()["choices"]
        text = choices[0]["message"]["content"]
    assert (text, choices[-1]["finish_reason"]) == (task.answer, "stop")


def check_mix(cluster, count, concurrency, count_share=0.2):
    rng = random.Random(count)
    tasks = [random_task(rng, count_share) for _ in range(count)]
    assert {len(task.pictures) for task in tasks} == {0, 1, 2}
    assert any(task.count_from is not None for task in tasks)
    counters = Counters(cluster)
    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(check, itertools.repeat(cluster), tasks, itertools.cycle([False, True])))
    assert counters["request_success_total"] == count
    assert counters["request_errors_total"] == counters["request_migrations_total"] == 0
    return counters


@contextlib.contextmanager
def steady_load(cluster, clients=12):
    """Clients that check answers until the block ends."""
    over = threading.Event()

    def client(seed):
        rng = random.Random(seed)
        for _ in range(5000):
            check(cluster, random_task(rng, 0.5), stream=seed % 2)
            if over.is_set():
                return

    counters = Counters(cluster)
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client, seed) for seed in range(clients)]
        try:
            wait_until(lambda: counters["request_success_total"] >= clients, "the load to start")
            yield counters
        finally:
            over.set()
        for future in futures:
            future.result()
    assert counters["request_errors_total"] == 0


@pytest.mark.parametrize(("count", "concurrency"), [(32, 16), (500, 64)])
def test_mixed_requests_are_all_answered_right(plain, count, concurrency):
    counters = check_mix(plain, count, concurrency)
    assert counters["engine_steps_total"] < counters["generation_tokens_total"]
    assert counters["num_preemptions_total"] == 0


def test_preemption_and_chunks_of_seven_change_no_answer(tight):
    assert check_mix(tight, 48, 16, count_share=0.5)["num_preemptions_total"] > 0


@pytest.mark.parametrize("model", HYBRID_COLOURS)
def test_hybrid_models_answer_mixed_requests_right(start, model):
    counters = check_mix(start("--num-gpu-blocks-override", 1600, model=model), 200, 64)
    assert counters["engine_steps_total"] < counters["generation_tokens_total"]
    assert counters["num_preemptions_total"] == 0


@pytest.mark.parametrize("model", HYBRID_COLOURS)
def test_preemption_changes_no_answer_of_a_hybrid_model(start, model):
    flags = ["--num-gpu-blocks-override", 48, "--max-num-batched-tokens", 7, "--max-num-seqs", 8]
    counters = check_mix(start(*flags, model=model), 32, 16, count_share=0.5)
    assert counters["num_preemptions_total"] > 0


def test_chunks_of_one_change_no_answer(stepwise):
    counters = check_mix(stepwise, 32, 16)
    assert counters["engine_steps_total"] >= counters["prompt_tokens_total"]
    assert counters["encoder_batches_total"] == counters["encoder_tiles_total"]


def test_two_encoders_and_two_workers_share_the_work(pairs):
    check_mix(pairs, 64, 16)
    assert len(set(re.findall(r" (\S+): request \S+: \d+ tokens", pairs.log))) == 2
    assert len(set(re.findall(r" (\S+): batch \d+: \d+ tiles", pairs.log))) == 2


def test_tiles_of_different_requests_share_a_batch(plain):
    counters = Counters(plain)
    colours = ["red", "green", "blue", "yellow", "purple", "cyan", "white", "black"]
    tasks = [Task([Picture(left, right)]) for left, right in itertools.pairwise(colours)]
    with ThreadPoolExecutor(len(tasks)) as pool, frozen(plain.members("encoder")[0]["pid"]):
        futures = [pool.submit(check, plain, t, False, f"shared-{i}") for i, t in enumerate(tasks)]
        # The first two requests take the encoder's two slots.
        wait_until(lambda: counters["tile_queue_depth"] == 5 * (len(tasks) - 2), "tiles to queue")
    for future in futures:
        future.result()
    assert (counters["encoder_tiles_total"], counters["encoder_batches_total"]) == (35, 3)
    assert re.search(r"25 tiles for( shared-\d){5}\n", plain.log)


def test_prefill_starts_before_the_last_tile_is_encoded(stepwise):
    def text_before_picture(task):
        return stepwise.call("/tokenize", {"messages": task.messages()})["tokens"].index(
            PLACEHOLDER
        )

    def busy(*encoders):
        return all(running_on(stepwise, encoder) for encoder in encoders)

    quick, slow = stepwise.members("encoder")
    counters = Counters(stepwise)
    with ThreadPoolExecutor(3) as pool, frozen(slow["pid"]):
        # With one of its two slots taken, the slow encoder gets a tile, but not the first.
        with frozen(quick["pid"]):
            futures = [pool.submit(check, stepwise, ONE_TILE) for _ in range(2)]
            wait_until(lambda: busy(quick, slow), "a tile at each encoder")
            texts = 2 * text_before_picture(ONE_TILE)
            wait_until(lambda: counters["engine_steps_total"] == texts, "their text's prefill")
        wait_until(lambda: counters["request_success_total"] == 1, "the quick encoder's request")
        wait_until(lambda: counters["num_requests_running"] == 1, "its last step")

        counters = Counters(stepwise)
        futures.append(pool.submit(check, stepwise, FIVE_TILES))
        # A step is a token, and one may still be the last of the request before.
        first_tile_end = text_before_picture(FIVE_TILES) + ROWS_PER_TILE
        wait_until(lambda: counters["engine_steps_total"] >= first_tile_end, "a tile's prefill")
        assert counters["encoder_tiles_total"] < 5
    for future in futures:
        future.result()


@pytest.mark.parametrize("role", ["encoder", "worker"])
def test_a_killed_member_fails_no_request(pairs, role):
    victim = pairs.members(role)[0]
    with steady_load(pairs) as counters, frozen(victim["pid"]):
        wait_until(lambda: running_on(pairs, victim) > 0, "work at the victim")
        pairs.kill(victim["pid"])
        wait_until(lambda: victim["pid"] not in {m["pid"] for m in pairs.members()}, "the loss")
    assert (counters["request_migrations_total"] > 0) == (role == "worker")


@pytest.mark.parametrize("role", ["encoder", "worker"])
def test_sigterm_drains_a_member(pairs, role):
    leaver = pairs.members(role)[0]
    with steady_load(pairs):
        with frozen(leaver["pid"]):
            wait_until(lambda: running_on(pairs, leaver) > 0, "work at the member")
            pairs.kill(leaver["pid"], signal.SIGTERM)
        pairs.wait_for_log(rf"{re.escape(leaver['id'])} left: drained\n")
        pairs.wait_for_log(rf"\(pid {leaver['pid']}\) exited with status 0")


def test_a_departed_client_frees_its_work_at_every_stage(plain):
    counters = Counters(plain)
    with (
        frozen(plain.members("encoder")[0]["pid"]),
        contextlib.closing(http.client.HTTPConnection(plain.host, plain.port)) as waiting,
    ):
        waiting.request("POST", CHAT, json.dumps(body_of(FIVE_TILES)))
        wait_until(lambda: counters["kv_pages_used"] > 0, "the text before the picture")
        waiting.close()
        wait_until(lambda: counters["kv_pages_used"] == 0, "its pages")
    with contextlib.closing(plain.stream(CHAT, body_of(Task(count_from=0)))) as events:
        next(events)
    check(plain, FIVE_TILES)


@pytest.mark.skipif(DEVICE != "cpu", reason="in bf16 the batch can decide a near tie")
def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_preempted(plain, tight):
    def sample(cluster, seed):
        settings = {"temperature": 2, "top_k": 50, "repetition_penalty": 1.5, "seed": seed}
        settings |= {"frequency_penalty": 2, "max_tokens": 200, "min_tokens": 200}
        reply = cluster.call(CHAT, body_of(FIVE_TILES, return_token_ids=True, **settings))
        return tuple(reply["choices"][0]["token_ids"])

    def together(cluster):
        worker = cluster.members("worker")[0]
        with ThreadPoolExecutor(len(seeds)) as pool, frozen(worker["pid"]):
            answers = pool.map(sample, itertools.repeat(cluster), seeds)
            wait_until(lambda: running_on(cluster, worker) == len(seeds), "all to be submitted")
        return list(answers)

    seeds = range(6)
    alone = [sample(plain, seed) for seed in seeds]
    assert len(set(alone)) == len(seeds)
    counters = Counters(tight)
    for cluster in (plain, tight):
        assert together(cluster) == alone
    assert counters["num_preemptions_total"] > 0


def test_a_member_with_another_model_is_turned_away(plain):
    address = re.search(r"joined (ipc://\S+) as", plain.log)[1]
    done = run("tessera-worker", FIXTURES / "tiny-llama", "--device", "cpu", "--router", address)
    assert done.returncode == 1
    assert "turned away by ipc:" in done.stderr.splitlines()[-1]
    check(plain, ONE_TILE)
