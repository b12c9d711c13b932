"""Frozen, drained and poisoned members, priority, the queue's limit, and a router that stops."""

import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_tools import (
    CHAT,
    COUNT,
    ENDLESS,
    LOOK,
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
from cluster import PATIENCE, Client, wait_until
from colour_task import Task
from stand_ins import Stage

COMPLETIONS = "/v1/completions"
DEADLY = 301


def state_of(client, member_id):
    (member,) = (m for m in client.call("/v1/cluster")["members"] if m["id"] == member_id)
    return member["state"]


def test_frozen_members_are_replaced_in_mid_stream():
    with Router("--heartbeat-timeout", 2, "--embedding-cache-bytes", 0) as router:
        encoder, worker = router.add("encoder"), router.add("worker")
        connection = stalled(router)
        with frozen(worker.pid), frozen(encoder.pid):
            wait_for(router, members=0)
            assert_refused(router.post(CHAT, ask(LOOK)), 503, "no worker")
            assert all(m["last_exit_reason"] for m in router.call("/v1/cluster")["members"])
            router.add("worker")
            router.add("encoder")
            assert_whole(read_events(connection))
        # Those that thaw join again, with nothing of what they had.
        wait_for(router, members=4)
        wait_until_idle(router)
        for name in ("members_lost", "request_stream_migrations", "encoder_tiles_remade"):
            assert router.metrics()[f"tessera_{name}_total"] > 0


def test_a_stream_that_saw_many_deaths_still_ends_whole():
    with Router() as router:
        router.add("encoder")
        worker = router.add("worker")
        connection = stalled(router)
        for _ in range(3):
            router.lose(worker)
            worker = router.add("worker")
            assert answer(router, LOOK) == LOOK.answer
        assert_whole(read_events(connection))
        assert router.metrics()['tessera_request_isolations_total{role="worker"}'] == 1


def test_poison_fails_and_nobody_beside_it_at_either_router():
    def complete(router, first_token):
        return router.post(COMPLETIONS, {"prompt": [first_token, 300], "max_tokens": 300})

    flags = ["--deadly-token", DEADLY, "--service-time", 0.005]
    with Stage() as stage, ThreadPoolExecutor(7) as clients:
        routers = [stage.add_router(), stage.add_router()]
        worker = stage.add("worker", *flags)
        with frozen(worker.pid):
            innocent = [clients.submit(complete, router, 300) for router in routers * 3]
            poison = clients.submit(complete, routers[0], DEADLY)
            for router, count in zip(routers, (4, 3), strict=True):
                wait_until(lambda r=router, n=count: r.members()[0]["running"] == n, "requests")
        for death in range(1, 6):
            wait_until(lambda w=worker: w.popen.poll() or poison.done(), "a death")
            assert not poison.done() or death == 5
            assert worker.wait() == 3
            worker = (stage.start if death < 5 else stage.add)("worker", *flags)
        assert_refused(poison.result(), 400, "3 workers in a row died", "alone")
        for reply in innocent:
            assert reply.result().json()["usage"]["completion_tokens"] == 300


def test_a_member_is_drained_at_every_router_and_comes_back():
    with Stage() as stage:
        first, second = stage.add_router("--api-key", "k"), stage.add_router()
        stranger, first.api_key = Client(first.url), "k"
        stage.add("worker", "--token", 300)
        order = {"id": first.members()[0]["id"]}
        assert_refused(stranger.post("/v1/cluster/drain", order), 401, "API key")
        assert_refused(first.post("/v1/cluster/drain", {"id": "nobody"}), 404, "nobody")
        assert_refused(first.post("/v1/cluster/drain", {}), 400, "id")
        assert_refused(first.get("/v1/cluster/drain"), 405, "POST")
        with frozen(first.members()[0]["pid"]):
            (listed,) = first.call("/v1/cluster/drain", order)["members"]
            assert listed["id"] == order["id"] and listed["state"] != "ready"
        wait_until(lambda: state_of(second, order["id"]) == "drained", "the other router")
        assert_refused(second.post(COMPLETIONS, {"prompt": [300]}), 503, "no worker")
        second.call("/v1/cluster/resume", order)
        wait_until(lambda: state_of(first, order["id"]) == "ready", "its return")
        assert first.call(COMPLETIONS, {"prompt": [300]})["usage"]["completion_tokens"] == 16


def test_a_drained_worker_finishes_its_stream_and_gets_no_more():
    with Router() as router:
        router.add("encoder")
        router.add("worker", "--member-id", "old")
        connection = stalled(router)
        router.add("worker")
        assert router.call("/v1/cluster/drain", {"id": "old"})["members"][0]["state"] == "draining"
        assert answer(router, LOOK) == LOOK.answer
        assert_whole(read_events(connection))
        wait_until(lambda: state_of(router, "old") == "drained", "the end of its work")
        wait_for(router, request_migrations_total=0, members_lost_total=0)


def test_an_urgent_picture_passes_the_bulk():
    with Router("--no-enable-cross-request-batching") as router, ThreadPoolExecutor(13) as clients:
        router.add("worker")
        encoder = router.add("encoder")
        with frozen(encoder.pid):
            replies = [clients.submit(answer, router, LOOK, priority=5) for _ in range(12)]
            wait_for(router, tile_queue_depth=10 * 5)
            replies.append(clients.submit(router.post, CHAT, ask(LOOK), {"X-Request-Id": "urgent"}))
            wait_for(router, tile_queue_depth=11 * 5)
        assert [reply.result() for reply in replies[:-1]] == [LOOK.answer] * 12
        assert replies[-1].result().status == 200
        order = re.findall(r"\b(urgent|[0-9a-f]{32})\b", encoder.log)
        assert len(order) == 13 and order.index("urgent") <= 2


def test_too_long_a_wait_at_the_worker_is_429():
    with Stage() as stage:
        router = stage.add_router("--queue-timeout", 1)
        stage.add("worker", "--max-num-seqs", 1, "--service-time", 0.01)
        with send_unread(router, {"prompt": [300], "max_tokens": 60_000}, COMPLETIONS):
            wait_until(lambda: router.metrics()["tessera_generation_tokens_total"], "a token")
            reply = router.post(COMPLETIONS, {"prompt": [300]})
            assert_refused(reply, 429, "--queue-timeout")
            assert reply.headers["Retry-After"] == "1"
            wait_for(router, num_requests_open=1, num_requests_waiting=0)


def test_prompts_and_unstreamed_answers_count_against_the_memory():
    with Stage() as stage:
        router = stage.add_router("--body-memory", "100k")
        stage.add("worker", "--token", 300)
        assert_refused(router.post(COMPLETIONS, {"prompt": [3] * 20_000}), 413, "a prompt")
        long = {"prompt": [300], "max_tokens": 2000, "logprobs": 20}
        assert_refused(router.post(COMPLETIONS, long), 429, "--body-memory")
        assert sum(1 for _ in router.stream(COMPLETIONS, long)) == 2000
        wait_until_idle(router)


def test_a_stopping_router_serves_on_while_balancers_notice(tmp_path, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(PATIENCE)
        monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "notify"))
        monkeypatch.setenv("WATCHDOG_USEC", str(600 * 10**6))

        def hear(word):
            while word not in systemd.recv(1000):
                pass

        with Router("--shutdown-delay", 600) as router:
            monkeypatch.delenv("NOTIFY_SOCKET")
            hear(b"READY=1")
            hear(b"WATCHDOG=1")
            router.add("worker")
            router.process.popen.send_signal(signal.SIGTERM)
            hear(b"STOPPING=1")
            assert router.get("/health").json()["status"] == "draining"
            reply = router.post(CHAT, ask(Task()))
            assert (reply.status, reply.headers["Connection"]) == (200, "close")


@pytest.fixture(scope="module")
def logged():
    with Router("--max-body-bytes", "100k") as router:
        router.add("encoder")
        router.add("worker")
        yield router


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, ask(COUNT, user="private"), 200),
        (CHAT, ask(LOOK, user="private", stream=True), 200),
        (CHAT, ask(LOOK, model="private"), 404),
        (CHAT, ENDLESS | {"user": "private"}, 499),
        (CHAT, None, 413),
        (COMPLETIONS, {"prompt": "private", "logit_bias": {"private": 1}}, 400),
        ("/generate", {"text": "private", "model_kwargs": {"max_new_tokens": 2}}, 200),
        ("/tokenize", {"prompt": "private"}, 200),
        ("/detokenize", {"tokens": [300]}, 200),
        ("/encode", ask(LOOK, user="private"), 200),
        ("/v1/cluster/resume", {"id": "private"}, 404),
        ("/private", {}, 404),
    ],
)
def test_each_request_has_one_line_in_the_log(logged, path, body, status):
    name = f"r{len(logged.process.log)}"
    data = json.dumps(body).encode() if body is not None else b""
    head = request_head(path, len(data) or 10**6).replace(b"Host", b"X-Request-Id: %s\r\nHost")
    with socket.create_connection((logged.host, logged.port)) as connection:
        connection.sendall(head % name.encode() + data)
        connection.recv(1)
        if status != 499:
            logged.process.wait_for_log(f"id={name} ")
    logged.process.wait_for_log(f"id={name} ")
    wait_until_idle(logged)
    (line,) = re.findall(f"request (id={name} .*)", logged.process.log)
    fields = dict(field.split("=") for field in line.split())
    assert fields["route"] == path.replace("/private", "-")
    assert fields["status"] == str(status)
    assert status not in (200, 400, 499) or float(fields["total_ms"]) > 0
    assert "private" not in logged.process.log
