"""`tessera probe` against the colour model, whose right answers are known."""

import json
import re
import signal
import socket
import tempfile
from pathlib import Path

import pytest

from cluster import FIXTURES, Process, device_flags, run, wait_until
from colour_task import QUESTION, Picture, Task

COLOUR = FIXTURES / "colour"
KEY = ["--api-key", "secret"]


@pytest.fixture
def cluster(serve):
    return serve(COLOUR, *KEY)


def probe(*args, status=0, env=None):
    """The report's lines by label, with what went to standard error under "errors"."""
    done = run("tessera", "probe", *args, env=env)
    assert done.returncode == status, done.stdout + done.stderr
    lines = (re.split(r"  +", line, maxsplit=1) for line in done.stdout.splitlines())
    return dict(line for line in lines if len(line) == 2) | {"errors": done.stderr}


def ask(cluster, *args, **options):
    return probe("--url", cluster.url, *KEY, *args, QUESTION, **options)


@pytest.mark.parametrize(
    ("picture", "answer"),
    [
        (["--halves", "red:blue"], "I see red and blue."),
        (["--halves", "blue:red"], "I see blue and red."),
        (["--halves", "#1eb432:White", "--size", "95x31"], "I see green and white."),
        (["--solid", "yellow"], "I see yellow and yellow."),
        (["--none"], "I see no picture."),
    ],
)
def test_the_answer_follows_the_picture(cluster, picture, answer):
    assert ask(cluster, *picture)["answer"] == answer


def test_reports_what_was_really_used(cluster, tmp_path):
    picture = Picture("cyan", "black", (95, 31), "JPEG")
    (tmp_path / "picture").write_bytes(picture.file())
    length = cluster.call("/tokenize", {"messages": Task([picture]).messages()})["count"]
    expected = {
        "size": "95x31",
        "resized": "96x32",
        "tiles": "4",
        "image rows": "16",
        "prompt length": str(length),
        "last position": str(length - 1),
        "answer length": "7 (stop)",
        "answer": "I see cyan and black.",
    }
    report = ask(cluster, "--image", tmp_path / "picture")
    assert {label: report[label] for label in expected} == expected
    for stage in ("preprocess", "tile queue", "encode", "worker queue", "prefill", "round trip"):
        assert re.fullmatch(r"\d+\.\d ms", report[stage])


def test_settings_reach_the_request(cluster):
    one_tile = ["--mm-processor-kwargs", '{"max_patches": 1}']
    report = ask(cluster, "--solid", "red", "--max-tokens", 2, *one_tile)
    assert (report["tiles"], report["answer length"]) == ("1", "2 (length)")


def test_expect_ids(cluster, tmp_path):
    body = {"messages": Task().messages(), "temperature": 0, "return_token_ids": True}
    reply = cluster.call("/v1/chat/completions", body)
    prompt, answer = reply["prompt_token_ids"], reply["choices"][0]["token_ids"]
    n = len(prompt)

    def verdict(text, status):
        (tmp_path / "ids").write_text(text)
        return ask(cluster, "--none", "--expect-ids", tmp_path / "ids", status=status)["ids"]

    assert verdict(json.dumps(prompt), 0) == f"identical ({n} of the prompt, 0 of the answer)"
    whole = "\n".join(map(str, prompt + answer))
    assert verdict(whole, 0) == f"identical ({n} of the prompt, {len(answer)} of the answer)"
    for ids, place in [
        ([*prompt[:3], 9999, *prompt[4:]], f"3 of the prompt: expected 9999, got {prompt[3]}"),
        (prompt[:-1], f"{n - 1} of the prompt: expected the end, got {prompt[-1]}"),
        ([*prompt, answer[0], 9999], f"1 of the answer: expected 9999, got {answer[1]}"),
        ([*prompt, *answer, 7], f"{len(answer)} of the answer: expected 7, got the end"),
    ]:
        assert verdict(json.dumps(ids), 1) == f"first differ at index {place}"


def test_failures_name_the_route_and_the_cause(cluster, tmp_path):
    assert "/tokenize: HTTP status 401" in ask(cluster, "--none", "--api-key=x", status=1)["errors"]
    (tmp_path / "cut").write_bytes(Picture("red", "red", format="JPEG").file()[:-200])
    report = ask(cluster, "--image", tmp_path / "cut", status=1)
    assert report["size"] == "64x64" and "/completions: HTTP status 400" in report["errors"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert f"{url}/tokenize" in probe("hi", "--url", f"{url}/v1/", "--none", status=1)["errors"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "give one of --image"),
        (["--none", "--solid", "red"], "give one of --image"),
        (["--none", "--url", "http://127.0.0.1:1"], "not both"),
        (["--none", "--size", "8x8"], "--size is only for"),
        (["--solid", "reddish"], "'reddish' is not a colour"),
        (["--halves", "red"], "not LEFT:RIGHT"),
        (["--solid", "red", "--size", "0x8"], "not WIDTHxHEIGHT"),
        (["--solid", "red", "--size", "8x-8"], "not WIDTHxHEIGHT"),
        (["--image", "./absent.png"], "./absent.png"),
        (["--none", "--expect-ids", COLOUR / "config.json"], "byte 0 of"),
        (["--none", "--mm-processor-kwargs", "{"], "is not JSON"),
    ],
)
def test_bad_arguments_are_named(args, cause):
    assert cause in probe(COLOUR, *args, QUESTION, status=2)["errors"]


def test_a_private_cluster_is_quiet_and_leaves_nothing():
    with tempfile.TemporaryDirectory() as folder:
        env = {"TMPDIR": folder, "TESSERA_ROUTER": "ipc:///not/ours"}
        report = probe(COLOUR, *device_flags(), "--halves", "red:blue", QUESTION, env=env)
        assert (report["answer"], report["errors"]) == ("I see red and blue.", "")
        assert not list(Path(folder).iterdir())


def test_a_private_cluster_stops_when_the_probe_is_killed():
    slow = [FIXTURES / "tiny-command-a", "--max-num-batched-tokens", 1, "--none", "a " * 1500]
    with (
        tempfile.TemporaryDirectory() as folder,
        Process("tessera", "probe", *slow, *device_flags(), env={"TMPDIR": folder}) as process,
    ):
        wait_until(lambda: list(Path(folder).iterdir()), "the socket folder")
        process.popen.kill()
        assert process.wait() == -signal.SIGKILL
        wait_until(lambda: not list(Path(folder).iterdir()), "the cluster to clean up")


def test_a_private_cluster_that_cannot_start_says_why(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    last = probe(tmp_path, "--none", QUESTION, status=1)["errors"].splitlines()[-1]
    assert last.startswith("tessera probe: starting failed") and "mamba" in last
