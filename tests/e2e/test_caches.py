"""Caches save the work that they should, and change no reply (docs/caching.md).

Replies are compared with those of a cluster whose caches are off. Tests that share a cluster use
pictures and prompts of their own.
"""

import contextlib
import itertools
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from api_tools import (
    CHAT,
    COLOUR,
    frozen,
    generated,
    multipart,
    send_unread,
    token_id,
    wait_for,
    wait_until_idle,
)
from cache_tools import (
    GRAIN,
    NO_EMBEDDINGS,
    NO_PREFIXES,
    PICTURES,
    SMALL,
    STEPS,
    Server,
    about,
    cached_tokens,
    chat,
    counting,
    next_turn,
    numbers,
    pixels,
    png,
    subject,
    turn,
)
from cluster import DEVICE, FIXTURES, Cluster, wait_until
from colour_task import Picture, Task
from fleet import Fleet
from parity import LIMIT, TINY_MODELS
from test_tensor_parallel import SMALL as SMALL_STEPS
from test_tensor_parallel import degree

# Like Qwen3.5's own, it opens an answer with <think>, which the history does not keep.
THINKING_TEMPLATE = """\
{%- for turn in messages -%}
  {{ "<|im_start|>" ~ turn.role ~ "\\n" }}
  {%- for part in turn.content -%}
    {{ "<|vision_start|><|image_pad|><|vision_end|>" if part.type == "image"
       else part.text.split("</think>")[-1] }}
  {%- endfor -%}
  {{ "<|im_end|>\\n" }}
{%- endfor -%}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n<think>\\n" }}{% endif -%}
"""


@pytest.fixture(scope="module", params=TINY_MODELS)
def cold(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logits")
    with Server(request.param, folder, *NO_PREFIXES, *NO_EMBEDDINGS) as server:
        yield server


def beside(cold, *flags):
    return Server(cold.model, cold.folder, *flags, cold=cold)


@pytest.fixture(scope="module")
def warm(cold):
    with beside(cold) as server:
        yield server


@pytest.fixture
def size(cold):
    if cold.model not in PICTURES:
        pytest.skip("the model takes no pictures")
    return PICTURES[cold.model][0]


def shared_length(a, b):
    return len(os.path.commonprefix([a.prompt, b.prompt]))


def check_conversation(server, seed):
    """A first turn, the same again, and two more turns."""
    body = about(subject(server.model, seed), numbers(30, seed))
    last = server.check(body)
    assert last.cached < GRAIN
    for later in body, next_turn(body), next_turn(next_turn(body)):
        with counting(server) as grown:
            answer = server.check(later)
        assert answer.covers(len(last.prompt))
        assert grown["prefix_cache_queries"] == len(answer.prompt)
        assert grown["prefix_cache_hits"] == answer.cached
        assert grown["pictures_decoded"] == grown["encoder_tiles"] == grown["tiles_sent"] == 0
        last = answer


def test_each_turn_reuses_the_last(warm):
    check_conversation(warm, 1)


def test_a_held_picture_is_neither_encoded_nor_sent_without_the_routers_cache(cold, size):
    with beside(cold, *NO_EMBEDDINGS) as server:
        check_conversation(server, 1)
        assert server.metrics()["tessera_embedding_cache_bytes"] == 0


def test_every_rank_reuses_its_slice(cold):
    if cold.model == "tiny-minicpm-4.6":
        pytest.skip("its one recurrent head does not split; 4.7 has the same text model")
    ranks = 3 if cold.model == "tiny-smolvlm" else 2
    with beside(cold, *degree(ranks), *SMALL_STEPS) as server:
        check_conversation(server, 1)


def test_a_shared_system_prompt_hits_on_the_second_request(warm):
    system = turn("system", numbers(200, 2))
    first, second = (warm.check(chat(system, turn("user", numbers(40, i)))) for i in (3, 4))
    assert first.cached < GRAIN
    assert second.covers(shared_length(first, second))
    assert second.cached >= 200 - 16


def test_prompts_that_part_within_a_turn_share_what_comes_before(warm):
    """Far past tiny-command-a's window. A recurrent model must first see where they part."""
    bodies = [chat(turn("user", numbers(150, 5) + numbers(60, i))) for i in (6, 7, 8)]
    first, _, third = map(warm.check, bodies)
    assert third.covers(shared_length(first, third))


def test_penalties_count_the_cached_tokens(warm):
    seen, unseen = token_id(warm, " purple"), token_id(warm, " cyan")
    body = chat(turn("user", " purple" + numbers(80, 9)))
    body["logit_bias"] = {str(seen): 100, str(unseen): 75}
    assert warm.check(body).tokens[0] == seen
    body |= {"repetition_penalty": 2, "presence_penalty": 1.5}
    answer = warm.check(body)
    assert answer.covers(len(answer.prompt))
    assert answer.tokens[0] == unseen
    if DEVICE == "cpu":
        free = body | {"logit_bias": {}, "max_tokens": 24}
        assert warm.check(free).covers(len(answer.prompt))


def check_never_confused(server, a, b, alike=False):
    """A, A, B, B, A. The first B may reuse only what comes before its picture."""
    answers = [server.check(body) for body in (a, a, b, b, a)]
    assert answers[2].cached <= server.picture_rows(answers[2]).start
    for again in answers[1], answers[3], answers[4]:
        assert again.covers(len(again.prompt))
    # In bfloat16 the limit is too wide to tell every such pair apart.
    assert alike or DEVICE != "cpu" or not answers[0].agrees_with(answers[2])


def test_two_pictures_under_one_prompt_are_not_confused(warm, size):
    check_never_confused(warm, about(png(pixels(size, 10))), about(png(pixels(size, 11))))


@pytest.mark.parametrize("plain", [False, True])
def test_the_same_bytes_in_two_shapes_are_not_confused(warm, size, plain):
    """A plain picture's bytes are still the same once it is scaled."""
    tall = np.full((150, 30, 3), 200, np.uint8) if plain else pixels((30, 150), 12)
    alike = plain and warm.model == "tiny-command-a"  # whose prompt does not show the grid
    check_never_confused(warm, about(png(tall)), about(png(tall.reshape(30, 150, 3))), alike)


def test_one_file_under_two_pixel_limits_is_not_confused(warm, size):
    body = about(png(pixels(size, 13)))
    check_never_confused(warm, body, body | {"mm_processor_kwargs": PICTURES[warm.model][1]})


def test_another_question_reuses_the_picture(warm, size):
    picture = png(pixels(size, 14))
    warm.check(about(picture, numbers(50, 1)))
    with counting(warm) as grown:
        answer = warm.check(about(picture, numbers(50, 2)))
    assert answer.cached >= warm.picture_rows(answer).stop - 16
    assert grown["pictures_decoded"] == grown["encoder_tiles"] == 0


def test_a_known_file_is_not_decoded_and_known_pixels_are_not_encoded(warm, size):
    """Each prompt starts differently, so the worker wants every tile."""
    for i, (level, decoded, encoded) in enumerate([(1, 1, 1), (1, 0, 0), (9, 1, 0)]):
        body = chat(turn("user", numbers(5, i), png(pixels(size, 15), level)))
        with counting(warm) as grown:
            warm.check(body)
        tiles = warm.tiles(body)
        assert grown["tiles_sent"] == grown["embedding_cache_queries"] == tiles
        assert (grown["pictures_decoded"], grown["encoder_tiles"]) == (decoded, encoded * tiles)
        assert grown["embedding_cache_hits"] == (1 - encoded) * tiles


def test_a_changed_corner_is_all_that_is_encoded_again(warm, size):
    screen = pixels(size, 16)
    warm.check(about(png(screen)))
    screen[-12:, -12:] ^= 128
    body = about(png(screen))
    with counting(warm) as grown:
        warm.check(body)
    # Its tile and the thumbnail; to Qwen3.5 the picture is one tile.
    assert grown["encoder_tiles"] == (1 if "qwen" in warm.model else 2)
    assert "qwen" in warm.model or warm.tiles(body) >= 5


def test_identical_tiles_in_flight_are_encoded_once_though_the_first_client_leaves(warm, size):
    bodies = [chat(turn("user", numbers(5, i), png(pixels(size, 17)))) for i in range(4)]
    tiles, encoder = warm.tiles(bodies[0]), warm.members("encoder")[0]["pid"]
    asked = warm.metrics()["tessera_embedding_cache_queries_total"]
    with counting(warm) as grown, ThreadPoolExecutor(3) as pool:
        with frozen(encoder):
            with send_unread(warm, bodies[0]):
                wait_for(warm, embedding_cache_queries_total=asked + tiles)
                answers = pool.map(warm.check, bodies[1:])
                wait_for(warm, embedding_cache_queries_total=asked + 4 * tiles)
            wait_for(warm, num_requests_open=3)
        list(answers)
    assert grown["encoder_tiles"] == tiles


def test_a_salt_separates_every_cache(warm):
    body = about(subject(warm.model, 18))
    tiles = warm.tiles(body)
    warm.check(body)
    for salt in "one", "two":
        with counting(warm) as grown:
            assert warm.check(body | {"cache_salt": salt}).cached == 0
        assert (grown["pictures_decoded"], grown["encoder_tiles"]) == (min(tiles, 1), tiles)
        assert grown["embedding_cache_hits"] == 0
    again = warm.check(body | {"cache_salt": "one"})
    assert again.covers(len(again.prompt))


def test_cancelled_requests_leave_only_what_is_right(warm):
    body = about(subject(warm.model, 19), numbers(40, 19))
    if warm.model in PICTURES:
        with frozen(warm.members("encoder")[0]["pid"]):
            with send_unread(warm, body):
                wait_until(lambda: warm.members("encoder")[0]["running"], "tiles at the encoder")
            wait_for(warm, num_requests_open=0)
    for cancelled in body, next_turn(body):
        with contextlib.closing(warm.stream(CHAT, cancelled | {"max_tokens": 1500})) as events:
            next(events)
        answer = warm.check(cancelled)
        assert answer.covers(len(answer.prompt))
    wait_until_idle(warm)


def test_a_preempted_request_asks_for_no_tile_that_another_still_holds():
    picture = png(pixels((256, 256), 1))
    flags = ["--num-gpu-blocks-override", 64, "--max-num-seqs", 4, *NO_EMBEDDINGS]
    with Cluster(FIXTURES / "tiny-smolvlm", *flags) as server, ThreadPoolExecutor(2) as pool:
        prompt = server.call(CHAT, about(picture))["usage"]["prompt_tokens"]
        bodies = [about(picture, numbers(4, i), max_tokens=900 - prompt) for i in range(2)]
        with counting(server) as grown:
            with frozen(server.members("worker")[0]["pid"]):
                replies = [pool.submit(server.call, CHAT, body) for body in bodies]
                wait_until(lambda: server.members("worker")[0]["running"] == 2, "the submissions")
            assert all(reply.result()["usage"]["completion_tokens"] for reply in replies)
            wait_until_idle(server)
    assert grown["num_preemptions"] > 0
    assert grown["tiles_sent"] == 0


def test_caches_that_thrash_change_no_reply(cold, warm):
    bodies = [about(subject(cold.model, 20 + i % 3), numbers(20, i)) for i in range(6)]
    bodies += map(next_turn, bodies[:3])
    with counting(warm) as grown:
        pages = len(warm.check(next_turn(bodies[0])).prompt) // 16 + 1
    room = int(1.5 * grown["embedding_cache_bytes"])
    pages += 4 if cold.model == "tiny-command-a" else 0  # its windowed layers have their own
    flags = ["--num-gpu-blocks-override", 2 * pages, "--num-state-snapshots", 2]
    flags += ["--embedding-cache-bytes", room, "--max-num-batched-tokens", 23]
    rng = random.Random(0)
    with beside(cold, *flags) as server:
        with counting(server) as grown:
            pairs = [server.check(body) for body in 2 * bodies[:3] for _ in range(2)]
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(server.check, rng.choices(bodies, k=24)))
        wait_until_idle(server)
        assert server.metrics()["tessera_embedding_cache_bytes"] <= room
    assert all(answer.cached for answer in pairs[1::2])
    assert not all(answer.covers(len(answer.prompt)) for answer in pairs[6::2])
    assert grown["encoder_tiles"] > 3 * cold.tiles(bodies[0]) or cold.model not in PICTURES


@pytest.mark.parametrize("model", ["tiny-qwen3.5", "tiny-qwen3.5-moe"])
def test_a_second_turn_hits_though_the_history_drops_the_thinking(model, tmp_path):
    (tmp_path / "template").write_text(THINKING_TEMPLATE)
    flags = ["--chat-template", tmp_path / "template"]
    body = about(subject(model, 1), numbers(100, 1))
    later = [turn("assistant", "<think>\nred or blue</think>I see red."), turn("user", "And then?")]
    with Server(model, tmp_path, *flags, *NO_PREFIXES) as cold, beside(cold, *flags) as server:
        first = server.check(body)
        second = server.check(body | {"messages": body["messages"] + later})
    assert shared_length(first, second) < len(first.prompt)
    assert second.covers(len(first.prompt))


def test_embeddings_under_the_same_token_ids_are_not_confused():
    a, b = Task([Picture("red", "blue")]), Task([Picture("green", "white")])
    with Cluster(COLOUR, *SMALL) as cluster:
        for task, hits in (a, False), (a, True), (b, False), (b, True), (a, True):
            file = cluster.post("/encode", {"messages": task.messages()}).body
            form = multipart(("embeds", file), ("model_kwargs", '{"temperature": 0}'))
            with counting(cluster) as grown:
                assert generated(cluster.post("/generate", *form)) == task.answer
            assert (grown["prefix_cache_hits"] > 0) == hits


@contextlib.contextmanager
def two_workers(model, routers=1):
    with Fleet(FIXTURES / model, 600, SMALL) as fleet:
        for _ in range(routers):
            fleet.add_router()
        roles = ["worker", "worker", *(["encoder"] if model in PICTURES else [])]
        fleet.wait_for_state([fleet.add_member(role) for role in roles])
        yield fleet


@contextlib.contextmanager
def only_at(fleet, worker):
    """Keeps the other worker out of the pool."""
    (other,) = (member for member in fleet.pool("worker") if member is not worker)
    fleet.routers[0].call("/v1/cluster/drain", {"id": other.id})
    fleet.wait_for_state([other], "drained")
    yield
    fleet.routers[0].call("/v1/cluster/resume", {"id": other.id})
    fleet.wait_for_state([other])


def test_a_migrated_stream_goes_on_from_the_other_workers_cache(cold):
    def logprobs(step):
        return [entry["logprob"] for entry in [step, *step["top_logprobs"]]]

    body = about(subject(cold.model, 1), numbers(30, 1), logprobs=True, top_logprobs=5)
    with two_workers(cold.model) as fleet:
        (router,), (heir, victim) = fleet.routers, fleet.pool("worker")
        with only_at(fleet, heir):
            router.call(CHAT, body)
        with contextlib.closing(router.stream(CHAT, body | {"max_tokens": 1500})) as events:
            with only_at(fleet, victim):
                first = next(events)
                victim.popen.send_signal(signal.SIGSTOP)
            with counting(router) as grown:
                victim.popen.kill()
                wait_for(router, request_migrations_total=1)
                count = int(fleet.total("generation_tokens_total")) + STEPS
                chunks = [first, *itertools.islice(events, count - 1)]
        assert grown["tiles_sent"] == 0
    got = [logprobs(chunk["choices"][0]["logprobs"]["content"][0]) for chunk in chunks]
    wanted = cold.call(CHAT, body | {"max_tokens": count})["choices"][0]["logprobs"]["content"]
    # On a GPU, the near tie of tests/reference/test_logits.py.
    limit = LIMIT if DEVICE == "cpu" else 0.15 * cold.reference(body).logits.std()
    assert np.abs(np.array(got) - [logprobs(step) for step in wanted]).max() <= limit


@pytest.mark.parametrize("by_key", [False, True])
def test_any_router_sends_a_conversation_back_to_its_worker(by_key):
    def conversation(number, question):
        system = turn("system", numbers(100, number))
        if by_key:
            return chat(system, turn("user", question), prompt_cache_key=f"key {number}")
        return next_turn(chat(system, turn("user", "What is it?")), question)

    with two_workers("tiny-llama", routers=3) as fleet:
        late = fleet.routers[2]
        fleet.stop(late)
        # Two for each router at each worker, so that no mistake warms the way for another.
        for number in range(12):
            with only_at(fleet, fleet.pool("worker")[number // 2 % 2]):
                assert cached_tokens(fleet.routers[0], conversation(number, "Red?")) < GRAIN
        fleet.add_router(late.address)
        fleet.wait_for_state(fleet.members)
        for number in range(12):
            assert cached_tokens(fleet.routers[number // 4], conversation(number, "Blue?")) >= 96
