"""tessera-loadtest against a real cluster, and against a scripted server for what can go wrong."""

import base64
import io
import json
import os
import pty
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from cluster import FIXTURES, PATIENCE, environment, program, run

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
        assert self.path == "/v1/models"
        self.reply(200, json.dumps({"data": [{"id": "scripted"}]}))

    def do_POST(self):
        assert self.path == "/v1/chat/completions"
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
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


@pytest.mark.parametrize("flag", ["--image-size=512", "--max-image-memory=1M", "--concurrency=0"])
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
