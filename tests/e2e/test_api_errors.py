"""Bad input is refused by name, and costs nobody else anything."""

import http.client
import json
import socket
import threading

import openai
import pytest

from api_tools import (
    CHAT,
    COLOUR,
    COUNT,
    LOOK,
    RED_BLUE,
    answer,
    ask,
    assert_refused,
    multipart,
    request_head,
    text_of,
    wait_until_idle,
)
from cluster import Client, Reply, data_url
from colour_task import Picture, Task

LIMITS = {
    "--api-key": "open-sesame",
    "--served-model-name": "colour",
    "--max-model-len": 300,
    "--limit-mm-per-prompt": '{"image": 20, "video": 0}',
    "--max-body-bytes": 400_000,
    "--max-image-bytes": 100_000,
    "--max-image-pixels": 90_000,
    "--max-json-depth": 16,
    "--max-json-values": 2000,
}
SMALL = Picture("red", "blue", (21, 17))
JPEG = Picture("red", "blue", (160, 120), "JPEG").file()
PNG = RED_BLUE.file()
TEXT = "/v1/completions"


@pytest.fixture(scope="module")
def cluster(serve):
    """Beside every test here, a bystander asks for a long, known answer again and again."""
    cluster = serve(COLOUR, *(word for pair in LIMITS.items() for word in pair))
    answers, done = [], threading.Event()

    def stand_by():
        while not done.is_set():
            answers.append(None)
            answers[-1] = text_of(cluster.stream(CHAT, ask(COUNT)))

    bystander = threading.Thread(target=stand_by)
    bystander.start()
    yield cluster
    done.set()
    bystander.join()
    assert set(answers) == {COUNT.answer}
    wait_until_idle(cluster)


def say(*parts, **fields):
    return {"messages": [{"role": "user", "content": list(parts)}], **fields}


def image(source, **fields):
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def hello(**fields):
    return ask(Task(), **fields)


CASES = {
    "broken JSON": (CHAT, b'{"messages": [}', 400, "not valid JSON", "byte 15"),
    "cut JSON": (CHAT, json.dumps(ask(LOOK)).encode()[:3000], 400, "not valid JSON"),
    "no body": (CHAT, b"", 400, "not valid JSON"),
    "not UTF-8": (CHAT, b'{"a": "\xff"}', 400, "not valid JSON", "0xff"),
    "no object": (CHAT, b"[]", 400, "JSON object"),
    "no messages": (CHAT, {}, 400, "messages is required"),
    "empty messages": (CHAT, {"messages": []}, 400, "messages must hold"),
    "message type": (CHAT, {"messages": ["hi"]}, 400, "messages[0] must be an object"),
    "role": (CHAT, {"messages": [{"role": "king", "content": ""}]}, 400, "messages[0].role"),
    "content": (CHAT, {"messages": [{"role": "user", "content": 1}]}, 400, "messages[0].content"),
    "part type": (CHAT, say({"type": "video_url"}), 400, "content[0].type", "video_url"),
    "part text": (CHAT, say({"type": "text"}), 400, "content[0].text"),
    "model": (CHAT, hello(model="other"), 404, "'other'", "'colour'"),
    "temperature": (CHAT, hello(temperature=-1), 400, "temperature"),
    "top_p": (CHAT, hello(top_p="high"), 400, "top_p"),
    "max_tokens": (CHAT, hello(max_tokens=0), 400, "max_tokens"),
    "min_tokens": (CHAT, hello(min_tokens=5, max_tokens=4), 400, "min_tokens"),
    "stream": (CHAT, hello(stream="yes"), 400, "stream"),
    "stop": (CHAT, hello(stop=[1]), 400, "stop must"),
    "long stop": (CHAT, hello(stop="x" * 1025), 400, "1024 bytes"),
    "many stops": (CHAT, hello(stop=["x"] * 65), 400, "at most 64"),
    "stop ids": (CHAT, hello(stop_token_ids=[10**6]), 400, "stop_token_ids"),
    "bias key": (CHAT, hello(logit_bias={"07": 1}), 400, "logit_bias", "'07'"),
    "bias value": (CHAT, hello(logit_bias={"7": 101}), 400, "logit_bias.7"),
    "top_logprobs": (CHAT, hello(top_logprobs=2), 400, "needs logprobs"),
    "too many logprobs": (TEXT, {"prompt": "x", "logprobs": 21}, 400, "logprobs"),
    "both endings": (
        CHAT,
        hello(continue_final_message=True, add_generation_prompt=True),
        400,
        "continue_final_message",
    ),
    "image setting": (CHAT, ask(LOOK, mm_processor_kwargs={"fps": 1}), 400, "fps"),
    "n": (CHAT, hello(n=129), 400, "n must be", "128"),
    "tools in a completion": (TEXT, {"prompt": "x", "tools": [{}]}, 400, "tools", "this route"),
    "tools": (CHAT, hello(tools=[{"type": "function"}]), 400, "tools"),
    "tool_choice": (CHAT, hello(tool_choice="required"), 400, "tool_choice"),
    "tool role": (CHAT, {"messages": [{"role": "tool", "content": ""}]}, 400, "tool calling"),
    "tool calls": (
        CHAT,
        {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
        400,
        "messages[0].tool_calls",
    ),
    "format": (CHAT, hello(response_format={"type": "yaml"}), 400, "response_format"),
    "echo": (TEXT, {"prompt": "x", "echo": True}, 400, "echo"),
    "prompts": (TEXT, {"prompt": ["x", "y"]}, 400, "several prompts"),
    "empty prompt": (TEXT, {"prompt": []}, 400, "empty"),
    "token id": (TEXT, {"prompt": [1, -2]}, 400, "prompt", "item 1"),
    "path": (CHAT, say(image("a.png")), 400, "image_url.url", "data URL"),
    "base64": (CHAT, say(image("data:image/png;base64,QU*D")), 400, "base64", "character 3"),
    "detail": (CHAT, say(image(PNG, detail="fine")), 400, "image_url.detail"),
    "max_pixels": (CHAT, say(image(PNG, max_pixels=9)), 400, "max_pixels is 9"),
    "no picture": (CHAT, say(image(b"just some words")), 400, "image 1"),
    "cut PNG": (CHAT, say(image(PNG), image(PNG[:-900])), 400, "image 2", "PNG"),
    "cut JPEG": (CHAT, say(image(PNG), image(JPEG[:-900]), stream=True), 400, "image 2", "JPEG"),
    "long text": (TEXT, {"prompt": " red" * 300}, 400, "maximum context length"),
    "long pictures": (CHAT, say(*[image(PNG)] * 15), 400, "maximum context length", "image 1"),
    "long answer": (CHAT, hello(max_tokens=299), 400, "max_tokens is 299", "300 tokens"),
    "placeholder": (TEXT, {"prompt": "<|IMG_PATCH|>"}, 400, "1 image placeholder", "0 images"),
    "no placeholder": (TEXT, {"prompt": "x", "images": [data_url(PNG)]}, 400, "0 image place"),
    "images": (CHAT, say(*[image(SMALL.file())] * 21), 413, "--limit-mm-per-prompt (20)"),
    "image bytes": (CHAT, say(image(PNG + bytes(100_000))), 413, "--max-image-bytes (100000)"),
    "image pixels": (
        CHAT,
        say(image(Picture("red", "red", (301, 300), "JPEG").file())),
        413,
        "301x300",
        "90000",
    ),
    "depth": (CHAT, b'{"a":' + b"[" * 16, 413, "--max-json-depth (16)"),
    "values": (CHAT, hello(metadata=[0] * 2000), 413, "--max-json-values (2000)"),
    "tokenize": ("/tokenize", {}, 400, "prompt or messages"),
    "detokenize": ("/detokenize", {"tokens": ["a"]}, 400, "tokens"),
    "generate nothing": ("/generate", {}, 400, "text is required"),
    "generate kwargs": ("/generate", {"text": "x", "model_kwargs": "{"}, 400, "model_kwargs"),
    "generate setting": (
        "/generate",
        {"text": "x", "model_kwargs": {"top_p": 2}},
        400,
        "model_kwargs.top_p",
    ),
    "generate audio": ("/generate", {"text": "x", "output_modalities": "audio"}, 400, "audio"),
    "generate order": ("/generate", {"text": "x", "input_modalities": "image"}, 400, "names 1"),
    "generate embeds": ("/generate", {"text": "x", "embeds": "AAAA"}, 400, "embeds: too short"),
    "generate stream": ("/generate", {"text": "x", "stream": False}, 400, "is streaming"),
    "generate misplaced": ("/generate", {"text": "x", "seed": 1}, 400, "seed belongs in"),
    "generate files": ("/generate", {"text": "x", "files": ["a"]}, 400, "go in images"),
    "message images": (CHAT, {"messages": [{"role": "user", "images": ["a"]}]}, 400, "[0].images"),
    "route": ("/v1/nothing", {}, 404, "/v1/nothing"),
    "method": ("/health", {}, 405, "GET"),
}


@pytest.mark.parametrize("case", CASES)
def test_bad_input_is_named(cluster, case):
    path, body, status, *words = CASES[case]
    reply = cluster.post(path, body)
    assert_refused(reply, status, *words)
    assert ("detail" in reply.json()) == (path == "/generate")


def test_a_broken_form(cluster):
    headers = {"Content-Type": "multipart/form-data; boundary=cut"}
    part = b'--cut\r\nContent-Disposition: form-data; name="text"\r\n\r\n\xff'
    assert_refused(cluster.post("/generate", part, headers), 400, "closing boundary")
    assert_refused(cluster.post("/generate", part + b"\r\n--cut--", headers), 400, "text", "UTF-8")


def test_a_long_body_is_refused_before_it_is_sent(cluster):
    counter = 'tessera_request_errors_total{cause="too_large"}'
    before = cluster.metrics()[counter]
    with socket.create_connection((cluster.host, cluster.port)) as connection:
        connection.sendall(request_head(CHAT, 400_001))
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            reply = Reply(response.status, response.headers, response.read())
    assert_refused(reply, 413, "--max-body-bytes (400000)")
    assert cluster.metrics()[counter] == before + 1


def test_requests_at_the_limits_are_served(cluster):
    assert cluster.post(CHAT, json.dumps(hello()).encode().ljust(400_000)).status == 200
    assert cluster.post(CHAT, say(*[image(SMALL.file())] * 20, max_tokens=1)).status == 200
    assert answer(cluster, Task([Picture("red", "blue", (300, 300), "JPEG")])) == LOOK.answer
    full = cluster.call(TEXT, {"prompt": [70] * 299, "ignore_eos": True})
    assert (full["usage"]["total_tokens"], full["choices"][0]["finish_reason"]) == (300, "length")


def test_the_openai_client_shows_the_cause(cluster):
    with pytest.raises(openai.BadRequestError, match="image 1"):
        cluster.openai.chat.completions.create(
            model="colour", **say(image(JPEG[:-900])), stream=True
        )


@pytest.mark.parametrize("key", [None, "open", "open-sesame!", "open-sesamE"])
def test_the_api_key(cluster, key):
    stranger = Client(cluster.url, key)
    for path in (CHAT, TEXT, "/generate", "/tokenize", "/detokenize"):
        assert_refused(stranger.post(path, hello()), 401, "API key")
    for path in ("/v1/models", "/v1/cluster"):
        assert_refused(stranger.get(path), 401, "API key")
    for path in ("/live", "/health", "/metrics"):
        assert stranger.get(path).status == 200


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("files", b"", "image 1"),
        ("n", "3", "n is not supported"),
        ("min_tokens", "3", "belongs in model_kwargs"),
        ("Streaming", "false", "the field is streaming"),
    ],
)
def test_a_form_field_is_not_dropped_in_silence(cluster, name, value, words):
    reply = cluster.post("/generate", *multipart(("text", "x"), (name, value)))
    assert_refused(reply, 400, words)
