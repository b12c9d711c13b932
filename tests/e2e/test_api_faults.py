"""Clients that leave or dawdle, members that are lost, overload and shutdown."""

import contextlib
import json
import random
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_tools import (
    CHAT,
    COUNT,
    ENDLESS,
    LOOK,
    SHORTER,
    Router,
    answer,
    ask,
    assert_refused,
    assert_whole,
    frozen,
    read_events,
    request_head,
    send_unread,
    stalled,
    wait_for,
    wait_until_idle,
)
from cluster import FIXTURES, PATIENCE, run, wait_until
from colour_task import Picture, Task, random_task


@pytest.fixture(scope="module")
def shared():
    with Router() as router:
        yield router, router.add("encoder"), router.add("worker")


def aborted(router):
    return router.metrics()['tessera_request_success_total{finished_reason="abort"}']


def test_a_slow_reader_holds_up_only_itself(shared):
    router, _, _ = shared
    connection = stalled(router)
    assert answer(router, COUNT) == COUNT.answer
    assert router.members("worker")[0]["running"] == 1
    assert_whole(read_events(connection))


def test_a_chat_too_long_to_render_is_named_as_too_long(shared):
    reply = shared[0].post(CHAT, {"messages": [{"role": "user", "content": "x" * 2_000_000}]})
    assert_refused(reply, 400, "maximum context length", "chat template")


def test_leaving_in_mid_stream(shared):
    router, _, _ = shared
    before = aborted(router)
    stalled(router, ENDLESS).close()
    wait_until_idle(router)
    assert aborted(router) == before + 1


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_before_the_first_token(shared, stream):
    router, encoder, worker = shared
    before = aborted(router)
    with frozen(encoder.pid):
        with contextlib.ExitStack() as clients:
            for _ in range(4):
                clients.enter_context(send_unread(router, ask(LOOK, stream=stream)))
            wait_for(router, tile_queue_depth=2 * 5)
        wait_until_idle(router)
    with frozen(worker.pid):
        with send_unread(router, ask(Task(), stream=stream)):
            wait_until(lambda: router.members("worker")[0]["running"], "the submission")
        wait_for(router, num_requests_open=0)
    wait_until_idle(router)
    assert aborted(router) == before + 5
    assert answer(router, LOOK) == LOOK.answer


def test_leaving_at_any_moment(shared):
    router, _, _ = shared
    big = Task([Picture("red", "blue", (900, 700), "JPEG")] * 2)
    body = json.dumps(ask(big, stream=True)).encode()
    whole = request_head(CHAT, len(body)) + body
    rng = random.Random(1)
    for _ in range(40):
        with socket.create_connection((router.host, router.port)) as connection:
            connection.sendall(whole[: rng.choice([None, None, None, 20, 5000])])
            connection.settimeout(rng.uniform(1e-4, 0.02))
            with contextlib.suppress(TimeoutError):
                connection.recv(1)
    wait_until_idle(router)
    wait_for(router, http_connections=1)
    assert answer(router, LOOK) == LOOK.answer


@pytest.mark.parametrize(
    ("flags", "batches"), [([], 3), (["--no-enable-cross-request-batching"], 6)]
)
def test_cross_request_batching(flags, batches):
    tasks = [Task([Picture(colour, "black")]) for colour in ["red", "green", "blue"] * 2]
    with Router(*flags) as router, ThreadPoolExecutor(6) as clients:
        router.add("worker")
        with frozen(router.add("encoder").pid):
            answers = clients.map(lambda task: answer(router, task), tasks)
            wait_for(router, tile_queue_depth=4 * 5)
        assert list(answers) == [task.answer for task in tasks]
        wait_for(router, encoder_tiles_total=6 * 5, encoder_batches_total=batches)


@pytest.mark.parametrize("cache", [0, "16k"])
def test_tight_budgets_and_preemption_lose_nothing(cache):
    rng = random.Random(2)
    tasks = [random_task(rng, count_share=0.4) for _ in range(40)]
    flags = ["--pixel-memory", "400k", "--embedding-memory", "20k"]
    flags += ["--embedding-cache-bytes", cache]
    with Router(*flags) as router, ThreadPoolExecutor(16) as clients:
        router.add("encoder")
        router.add("encoder")
        cold = [] if cache else ["--no-enable-prefix-caching"]
        router.add("worker", "--num-gpu-blocks-override", 60, "--max-num-seqs", 16, *cold)
        answers = clients.map(lambda task: answer(router, task), tasks)
        assert list(answers) == [task.answer for task in tasks]
        wait_until_idle(router)
        metrics = router.metrics()
        assert metrics["tessera_num_preemptions_total"] > 0
        pictures = sum(len(task.pictures) for task in tasks)
        assert cache or metrics["tessera_preprocess_time_seconds_count"] > pictures
        large = Task([Picture("red", "red", (500, 500), "JPEG")])
        assert_refused(router.post(CHAT, ask(large)), 413, "image 1", "--pixel-memory")


def test_health_follows_the_pools():
    with Router() as router:
        assert (router.get("/live").status, router.get("/health").status) == (200, 503)
        assert_refused(router.post(CHAT, ask(Task())), 503, "no worker")
        assert router.call("/tokenize", ask(LOOK))["count"] > 0
        worker = router.add("worker")
        assert "encoder" in router.get("/health").json()["reason"]
        encoder = router.add("encoder")
        assert router.call("/health") == {"status": "healthy"}
        router.lose(encoder)
        assert router.call("/health")["status"] == "degraded"
        assert answer(router, Task()) == Task().answer
        assert_refused(router.post(CHAT, ask(LOOK)), 503, "no encoder")

        before = router.metrics()
        router.lose(worker)
        reply = router.get("/health")
        assert (reply.status, reply.json()["reason"]) == (503, "no worker is ready")
        members = router.call("/v1/cluster")["members"]
        assert all(m["state"] == "gone" and m["last_exit_reason"] for m in members)
        after = router.metrics()
        assert before["tessera_expert_blocks_total"] > 0
        assert all(after[name] >= before[name] for name in before if "_total" in name)


def test_a_member_with_another_model_is_turned_away(shared):
    router, _, _ = shared
    done = run("tessera-worker", FIXTURES / "tiny-llama", "--device", "cpu", env=router.env)
    assert done.returncode == 1
    assert "serves another model" in done.stderr
    assert len(router.call("/v1/cluster")["members"]) == 2


@pytest.mark.parametrize("change", ["weights", "image_std", "dummy"])
def test_a_member_with_other_weights_or_preprocessing_is_turned_away(shared, tmp_path, change):
    router, _, _ = shared
    model = shutil.copytree(FIXTURES / "colour", tmp_path / "m", copy_function=shutil.copyfile)
    if change == "weights":
        data = (model / "model.safetensors").read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        (model / "model.safetensors").write_bytes(data[:start] + bytes(4) + data[start + 4 :])
    if change == "image_std":
        settings = json.loads((model / "processor_config.json").read_text())
        settings["image_processor"]["image_std"] = [0.25] * 3
        (model / "processor_config.json").write_text(json.dumps(settings))
    flags = ["--load-format", "dummy"] if change == "dummy" else []
    done = run("tessera-encoder", model, "--device", "cpu", *flags, env=router.env)
    assert done.returncode == 1
    assert "differ from those of the router's first member" in done.stderr
    assert len(router.call("/v1/cluster")["members"]) == 2


@pytest.mark.parametrize(("cache", "encodings"), [(0, 2), ("1MiB", 1)])
def test_work_outlives_its_members(cache, encodings):
    with Router("--embedding-cache-bytes", cache) as router:
        encoder, worker = router.add("encoder"), router.add("worker")
        with frozen(encoder.pid):
            connection = send_unread(router, SHORTER)
            wait_until(lambda: router.members("encoder")[0]["running"] == 5, "the batch")
            encoder.popen.kill()
        router.lose(encoder)
        wait_for(router, tile_queue_depth=5)
        router.add("encoder")
        wait_for(router, num_requests_paused=1)
        router.lose(worker)
        router.add("worker")
        assert_whole(read_events(connection))
        wait_for(router, request_migrations_total=1, encoder_tiles_total=encodings * 5)


def test_a_pool_that_stays_empty_ends_the_stream_with_an_error():
    with Router("--pool-wait-timeout", 0) as router:
        router.add("encoder")
        worker = router.add("worker")
        connection = stalled(router)
        router.lose(worker)
        error = read_events(connection)[-1]["error"]
        assert error["code"] == 503
        assert "--pool-wait-timeout" in error["message"]


def test_overload_is_429():
    with Router("--max-requests", 2, "--body-memory", "100k") as router:
        router.add("encoder")
        router.add("worker")
        with stalled(router, ENDLESS | {"user": "x" * 50_000}):
            reply = router.post(CHAT, ask(Task(), user="x" * 50_000))
            assert_refused(reply, 429, "--body-memory")
            with send_unread(router, ENDLESS):
                wait_for(router, num_requests_open=2)
                reply = router.post(CHAT, ask(Task()))
                assert_refused(reply, 429, "--max-requests (2)")
                assert reply.headers["Retry-After"] == "1"
        wait_until_idle(router)
        assert answer(router, LOOK) == LOOK.answer


def test_uploads_past_their_memory_wait_their_turn():
    body = json.dumps({"prompt": "x"}).encode().ljust(20 << 20)
    whole = request_head("/tokenize", len(body)) + body
    with Router("--body-memory", "21MiB") as router:
        address = (router.host, router.port)
        with socket.create_connection(address) as first, socket.create_connection(address) as late:
            first.sendall(whole[:-1])
            late.settimeout(1)
            sent = 0
            with pytest.raises(TimeoutError):
                while sent < len(whole):
                    sent += late.send(whole[sent : sent + 65536])
                    router.call("/live")
            first.sendall(whole[-1:])
            assert first.recv(100).startswith(b"HTTP/1.1 200")
            late.settimeout(PATIENCE)
            late.sendall(whole[sent:])
            assert late.recv(100).startswith(b"HTTP/1.1 200")


def test_connections_are_capped_and_stalled_ones_dropped():
    flags = ["--max-connections", 2, "--upload-timeout", 1, "--slow-reader-timeout", 1]
    with Router(*flags) as router:
        address = (router.host, router.port)
        with socket.create_connection(address) as one, socket.create_connection(address) as two:
            one.sendall(request_head(CHAT, 10))
            assert router.get("/live").status == 200
            one.setblocking(False)
            assert one.recv(1) == b"", "the third was served while two were open"
            assert two.recv(1) == b""
        router.add("encoder")
        router.add("worker")
        with send_unread(router, ENDLESS):
            wait_until(lambda: aborted(router), "the reader to be dropped")


@pytest.mark.parametrize("timeout", [600, 0])
def test_sigterm_drains_within_its_time(timeout):
    with Router("--shutdown-timeout", timeout) as router:
        router.add("encoder")
        router.add("worker")
        connection = stalled(router)
        router.process.popen.terminate()
        if timeout:
            wait_until(lambda: router.get("/health").status == 503, "the drain")
            assert_refused(router.post(CHAT, ask(LOOK)), 503, "shutting down")
            assert_whole(read_events(connection))
        with connection:
            assert router.process.wait() == 0
        assert f"status={200 if timeout else 503} images=1 tiles=5" in router.process.log


def test_bad_flags_are_named(tmp_path):
    env = {"TESSERA_ROUTER": f"ipc://{tmp_path}/router", "TESSERA_PORT": 0}
    for flags in (["--limit-mm-per-prompt", "4"], ["--url-file", tmp_path / "no" / "url"]):
        done = run("tessera-router", FIXTURES / "colour", *flags, env=env)
        assert done.returncode == 1
        assert flags[0] in done.stderr.splitlines()[-1]
