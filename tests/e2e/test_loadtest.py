"""tessera-loadtest against a real cluster, and against a scripted server for what can go wrong."""

import base64
import io
import json
import os
import pty
import re
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from cluster import FIXTURES, PATIENCE, Process, environment, program, run, wait_until

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
TOKEN = {"choices": [{"delta": {"content": "x"}, "finish_reason": None}]}
END = {"choices": [{"delta": {}, "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 2}}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, text, length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def stream(self, *events, length=None):
        self.reply(200, "".join(f"data: {json.dumps(event)}\n\n" for event in events), length)

    def succeed(self):
        self.stream(ROLE, TOKEN, TOKEN, END, USAGE)

    def do_GET(self):
        self.reply(
            200 if self.path == "/v1/models" else 404, json.dumps({"data": [{"id": "scripted"}]})
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.path == ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        with self.server.lock:
            number = len(self.server.bodies)
            self.server.bodies.append(body)
        self.server.script(self, number)


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as scripted:
        scripted.url = f"http://127.0.0.1:{scripted.server_port}"
        scripted.bodies, scripted.lock = [], threading.Lock()
        scripted.script = lambda handler, number: handler.succeed()
        thread = threading.Thread(target=scripted.serve_forever, args=(0.01,))
        thread.start()
        yield scripted
        scripted.shutdown()
        thread.join()


def load(url, flags, status=0):
    done = run("tessera-loadtest", url, "--output-json", "-", "--num-warmups", 0, *flags.split())
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("loop", ["--concurrency 4", "--request-rate 200"])
def test_a_real_cluster_agrees_with_the_report(serve, loop):
    cluster = serve(FIXTURES / "tiny-command-a", "--api-key", "secret")
    before = cluster.metrics()
    flags = "--workload mixed --image-size 64x32 --input-len 8 --max-tokens 5 --api-key secret"
    report = load(cluster.url, f"{loop} --num-prompts 12 {flags}")
    after = cluster.metrics()

    def counted(name):
        return after[f"tessera_{name}_total"] - before[f"tessera_{name}_total"]

    assert (report["completed"], report["failed"]) == (12, 0)
    assert report["total_output_tokens"] == counted("generation_tokens") == 12 * 5
    assert report["total_input_tokens"] == counted("prompt_tokens")
    assert counted("encoder_tiles") == 6 * 3
    text, image = report["by_kind"]["text"], report["by_kind"]["image"]
    assert text["completed"] == image["completed"] == 6
    assert image["mean_input_tokens"] > text["mean_input_tokens"]
    assert 0 < report["ttft_ms"]["p50"] <= report["ttft_ms"]["p99"] <= report["e2el_ms"]["max"]


@pytest.mark.parametrize(("workload", "tiles"), [("chat", 3), ("agent", 3 + 2 + 2)])
def test_conversations_reuse_what_they_resend(serve, workload, tiles):
    cluster = serve(FIXTURES / "tiny-command-a", "--api-key", "secret")
    before = cluster.metrics()["tessera_encoder_tiles_total"]
    flags = "--image-size 64x32 --image-format png --input-len 8 --max-tokens 5 --api-key secret"
    report = load(cluster.url, f"--workload {workload} --turns 3 --num-prompts 9 {flags}")
    first, later = report["by_turn"]["first"], report["by_turn"]["later"]
    assert (first["completed"], later["completed"]) == (3, 6)
    assert first["mean_cached_tokens"] < 16 < first["mean_input_tokens"]
    assert first["mean_input_tokens"] <= later["mean_cached_tokens"] < later["mean_input_tokens"]
    assert cluster.metrics()["tessera_encoder_tiles_total"] - before == 3 * tiles


def test_a_conversation_resends_the_servers_replies(server):
    report = load(server.url, "--workload chat --image-size 8x8 --concurrency 2 --num-prompts 23")
    assert report["completed"] == 23
    lengths = sorted(len(body["messages"]) // 2 for body in server.bodies)
    assert lengths == sorted([*range(10), *range(10), *range(3)])
    histories = [body["messages"] for body in server.bodies]
    for messages in histories:
        assert len(messages) == 1 or messages[:-2] in histories
        assert all(m == {"role": "assistant", "content": "xx"} for m in messages[1::2])


@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_requests_are_distinct_and_follow_the_seed(server, kind):
    flags = f"--workload image --image-format {kind} --image-size 48x20 --images-per-request 2"
    for seed in (5, 5, 6):
        report = load(server.url + "/v1/", f"{flags} --num-warmups 1 --num-prompts 3 --seed {seed}")
        assert report["completed"] == 3
    assert server.bodies[:4] == server.bodies[4:8]
    assert {(body["model"], body["ignore_eos"]) for body in server.bodies} == {("scripted", True)}
    parts = [part for body in server.bodies[4:] for part in body["messages"][0]["content"]]
    assert len({json.dumps(part) for part in parts}) == 8 * 3
    label, data = parts[0]["image_url"]["url"].split(",")
    picture = Image.open(io.BytesIO(base64.b64decode(data)))
    picture.load()
    assert label == f"data:image/{kind};base64"
    assert (picture.format.lower(), picture.size) == (kind, (48, 20))


def test_a_closed_loop_keeps_its_concurrency(server):
    together, answered, peak = threading.Barrier(4, timeout=PATIENCE), [], []

    def script(handler, number):
        peak.append(number + 1 - len(answered))
        together.wait()
        answered.append(number)
        handler.succeed()

    server.script = script
    assert load(server.url, "--concurrency 4 --num-prompts 12")["completed"] == 12
    assert max(peak) == 4


def test_an_open_loop_waits_for_no_answer(server):
    together = threading.Barrier(10, timeout=PATIENCE)
    server.script = lambda handler, number: (together.wait(), handler.succeed())
    assert load(server.url, "--request-rate 1000 --num-prompts 10")["completed"] == 10


def test_an_open_loop_counts_the_wait_for_room(server):
    server.script = lambda handler, number: (time.sleep(0.05), handler.succeed())
    report = load(server.url, "--request-rate 1000000 --concurrency 1 --num-prompts 5")
    assert report["ttft_ms"]["max"] >= 5 * 50 - 1


def test_errors_are_counted_by_cause(server):
    scripts = [
        lambda h: h.succeed(),
        lambda h: h.reply(429, json.dumps({"error": {"message": "too busy"}})),
        lambda h: h.reply(429, "again"),
        lambda h: h.stream(TOKEN, {"error": {"message": "worker lost"}}),
        lambda h: h.stream(TOKEN),
        lambda h: h.stream(TOKEN, length=10000),
        lambda h: h.reply(200, "data: {\n\n"),
    ]
    server.script = lambda handler, number: scripts[number](handler)
    report = load(server.url, f"--num-prompts {len(scripts)}", status=1)
    assert (report["completed"], report["failed"], report["total_input_tokens"]) == (1, 6, 11)
    once = dict.fromkeys(["stream_error", "unfinished", "connection_lost", "bad_stream"], 1)
    assert report["errors"] == {"http_429": 2} | once
    assert report["error_messages"]["http_429"] == "too busy"
    assert report["error_messages"]["stream_error"] == "worker lost"


def test_a_server_that_is_absent_or_silent():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        done = run("tessera-loadtest", url)
        assert done.returncode == 1 and f"{url}/v1/models" in done.stderr
        done = run("tessera-loadtest", url, "--model", "m")
        assert done.returncode == 1 and "warm-up request failed with connect" in done.stderr
        silent.listen()
        report = load(url, "--model m --num-prompts 1 --timeout 0.1", status=1)
        assert report["errors"] == {"timeout": 1} and report["ttft_ms"] is None


@pytest.mark.parametrize(
    "flag",
    [
        *("--image-size=512", "--max-image-memory=1M", "--concurrency=0", "--soak", "--duration=1"),
        "--find-max-rate",
    ],
)
def test_bad_settings_send_nothing(server, flag):
    done = run("tessera-loadtest", server.url, "--workload", "image", flag)
    assert done.returncode == 2 and flag.split("=")[0] in done.stderr
    assert not server.bodies


def test_progress_shows_only_on_a_terminal(server, tmp_path):
    args = [server.url, "--num-prompts", "3", "--output-json", tmp_path / "report.json"]
    done = run("tessera-loadtest", *args)
    assert "3 completed and 0 failed" in done.stdout and done.stderr == ""
    assert json.loads((tmp_path / "report.json").read_text())["total_output_tokens"] == 6
    screen, terminal = pty.openpty()
    command = [program("tessera-loadtest"), *args]
    subprocess.run(command, stderr=terminal, env=environment(), check=True, timeout=PATIENCE)
    os.close(terminal)
    assert b"Measuring: " in os.read(screen, 65536)
    os.close(screen)


def test_a_soak_gets_the_colour_models_answers_while_clients_leave(serve):
    cluster = serve(FIXTURES / "colour", "--kv-cache-memory-bytes", "64MiB")
    report = load(cluster.url, "--soak --num-prompts 150 --hang-up-share 0.3 --seed 1")
    assert (report["wrong"], report["failed"]) == (0, 0)
    assert report["completed"] + report["hung_up"] == 150
    assert 0 < report["hung_up"] <= 60
    assert all(report["pools"][role]["busy"] > 0 for role in ("encoder", "worker"))
    wait_until(lambda: cluster.metrics()["tessera_num_requests_open"] == 0, "the last to leave")


def test_a_soak_finds_another_models_answers_wrong(serve):
    cluster = serve(FIXTURES / "tiny-command-a", "--api-key", "secret")
    report = load(cluster.url, "--soak --num-prompts 3 --seed 1 --api-key secret", status=1)
    assert (report["completed"], report["wrong"], report["errors"]) == (0, 3, {})
    assert all(re.match(r"request \d: ", text) for text in report["wrong_answers"])
    done = run("tessera-loadtest", cluster.url, "--soak", "--seed", 1, "--api-key", "secret")
    assert done.returncode == 1 and "needs the colour model" in done.stderr


def test_a_run_reaches_both_its_duration_and_its_count(server):
    assert load(server.url, "--duration 0.3")["duration_s"] >= 0.3
    assert load(server.url, "--duration 0.001 --num-prompts 20")["completed"] == 20


def test_a_signal_ends_the_sending_and_keeps_the_report(server):
    with Process("tessera-loadtest", server.url, "--duration", PATIENCE) as process:
        wait_until(lambda: len(server.bodies) > 5, "some requests")
        process.stop()
        assert f"{len(server.bodies) - 2} completed and 0 failed" in process.log


CHAT = {"messages": [{"role": "user", "content": "café"}], "max_tokens": 3}
PICTURE = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_is_replayed_in_order(server, tmp_path, encoding, newline):
    lines = [
        CHAT | {"model": "old", "stream": False},
        {"custom_id": "b", "body": PICTURE},
        {"prompt": "c"},
    ]
    text = "\n \n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "r.jsonl").write_text(text, encoding, newline=newline)
    report = load(server.url, f"--replay {tmp_path}/r.jsonl")
    added = {"model": "scripted", "stream": True, "stream_options": {"include_usage": True}}
    assert server.bodies == [body | added for body in (CHAT, PICTURE, {"prompt": "c"})]
    assert (report["completed"], report["by_kind"]["image"]["completed"]) == (3, 1)
    load(server.url, f"--replay {tmp_path}/r.jsonl --num-prompts 4")
    assert server.bodies[3:] == [*server.bodies[:3], server.bodies[0]]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"\n", "holds no request"),
        (b'{"prompt": "a"}\n\n{"prompt": }\n', "line 3: "),
        (b'{"text": "a"}', 'line 1: expected an object with "messages" or "prompt"'),
        ('{"prompt": "a"}'.encode("utf-16"), "must be UTF-8"),
        (b'{"prompt": "a"}\n' * 100, "larger than --max-image-memory"),
    ],
)
def test_a_bad_file_sends_nothing(server, tmp_path, content, complaint):
    (tmp_path / "r.jsonl").write_bytes(content)
    flags = ["--replay", tmp_path / "r.jsonl", "--max-image-memory", 1000]
    done = run("tessera-loadtest", server.url, *flags)
    assert done.returncode == 2 and complaint in done.stderr
    assert not server.bodies


def test_a_search_stops_short_of_the_rate_that_fails(server, tmp_path):
    """A trial lasts 0.1 s, so the server can tell its rate from how many requests it holds."""
    sent = []

    def count_from_zero(handler):
        sent.clear()
        handler.reply(404, "")

    def script(handler, number):
        sent.append(number)
        return handler.succeed() if len(sent) <= 12 else handler.reply(429, "<b>busy")

    server.RequestHandlerClass = type("Counting", (Handler,), {"do_GET": count_from_zero})
    server.script = script
    flags = "--model m --find-max-rate --max-ttft-ms 1e6 --duration 0.1 --num-prompts 1"
    report = load(server.url, f"{flags} --request-rate 50 --output-html {tmp_path}/r.html")
    search = report["search"]
    assert 120 / 1.05 <= search["max_request_rate"] <= 120 and report["completed"] == 12
    assert all(bool(t["over"]) == (t["request_rate"] > 120) for t in search["trials"])
    assert (tmp_path / "r.html").read_text().count('<path class="limit"') == 1


def test_a_search_shows_the_pools_and_fails_if_no_rate_will_do(serve):
    cluster = serve(FIXTURES / "colour", "--kv-cache-memory-bytes", "64MiB")
    flags = "--find-max-rate --max-e2el-ms 0.001 --request-rate 400 --duration 0.01 --num-prompts 2"
    done = run("tessera-loadtest", cluster.url, "--soak", *flags.split())
    assert done.returncode == 1 and "no rate" in done.stderr
    rates = re.findall(r"^ +([\d.]+) .* \d+% +\d+%  over: e2el_ms$", done.stdout, re.MULTILINE)
    assert list(map(float, rates)) == [400, 200, 100, 50, 25]


def test_the_page_stands_alone_and_quotes_the_server(server, tmp_path):
    server.script = lambda h, number: h.succeed() if number else h.reply(500, "<script>&")
    load(server.url, f"--num-prompts 5 --output-html {tmp_path}/r.html", status=1)
    page = (tmp_path / "r.html").read_text()
    assert "4 completed and 1 failed" in page and "&lt;script>&amp;" in page
    assert page.count("<svg") == 5 and "<circle" in page
    assert not re.search(r"<script|src=|href=|url\(|\bnan\b|\binf\b", page)
    done = run("tessera-loadtest", server.url, "--output-html", tmp_path / "absent" / "r.html")
    assert done.returncode == 2 and len(server.bodies) == 5
