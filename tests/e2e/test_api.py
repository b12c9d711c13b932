"""The routes and their fields, mostly through the `openai` client."""

import base64
import json
import math
import socket
from urllib.parse import urlencode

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
    generated,
    multipart,
    token_id,
    wait_until_idle,
)
from cluster import FIXTURES
from colour_task import QUESTION, Picture, Task

TWO = Task([Picture("cyan", "black", (95, 31), "JPEG"), Picture("white", "purple", (21, 17))])


@pytest.fixture
def cluster(serve):
    return serve(COLOUR, "--served-model-name", "colour")


@pytest.fixture
def llama(serve):
    """Random weights, so that sampling has something to choose from."""
    return serve(FIXTURES / "tiny-llama", "--served-model-name", "llama")


def arguments(task, extra=None, **fields):
    body = ask(task, model="colour", **fields)
    salt = {"cache_salt": body.pop("cache_salt")}
    return body | {"extra_body": salt | (extra or {})}


def chat(cluster, task, extra=None, **fields):
    return cluster.openai.chat.completions.create(**arguments(task, extra, **fields))


def sample(llama, **fields):
    body = {"prompt": "Once", "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    return llama.call("/v1/completions", body | fields)["choices"][0]["token_ids"]


@pytest.mark.parametrize("task", [Task(), LOOK, TWO, COUNT])
def test_chat_streamed_and_whole(cluster, task):
    whole = chat(cluster, task, {"return_token_ids": True})
    (choice,) = whole.choices
    assert (whole.object, whole.model) == ("chat.completion", "colour")
    assert (choice.message.role, choice.message.content) == ("assistant", task.answer)
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)
    tokens = cluster.call("/tokenize", {"messages": task.messages()})["tokens"]
    assert whole.prompt_token_ids == tokens
    assert whole.usage.prompt_tokens == len(tokens)
    assert whole.usage.completion_tokens == len(choice.token_ids)
    assert whole.usage.total_tokens == len(tokens) + len(choice.token_ids)
    assert whole.usage.prompt_tokens_details.cached_tokens == 0

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(cluster, task, {"return_token_ids": True}, **options)
    pieces = [chunk.choices[0] for chunk in chunks]
    assert {chunk.object for chunk in [*chunks, last]} == {"chat.completion.chunk"}
    assert (last.choices, last.usage) == ([], whole.usage)
    assert chunks[0].prompt_token_ids == tokens
    assert pieces[0].delta.content, "the role must wait for the first token"
    assert [p.delta.role for p in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
    assert [p.finish_reason for p in pieces] == [None] * (len(pieces) - 1) + ["stop"]
    assert "".join(p.delta.content for p in pieces) == task.answer
    assert [token for p in pieces for token in p.token_ids] == choice.token_ids


def test_the_clients_stream_helper(cluster):
    with cluster.openai.chat.completions.stream(**arguments(LOOK)) as stream:
        assert stream.get_final_completion().choices[0].message.content == LOOK.answer


def test_token_limits_and_continuous_usage(cluster):
    choice = chat(cluster, LOOK, max_tokens=100, max_completion_tokens=3).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("I see red", "length")
    options = {"continuous_usage_stats": True, "include_obfuscation": False}
    events = cluster.stream(CHAT, ask(LOOK, max_tokens=3, stream_options=options))
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3]


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": "d and b"}, "I see re", "d and b"),
        ({"stop": ["blue", "nd", "red and green"]}, "I see red a", "nd"),
        ({"stop": ["d and b"], "include_stop_str_in_output": True}, "I see red and b", "d and b"),
        ({"stop": [". And"]}, LOOK.answer, None),
        ({"stop": ["e"], "min_tokens": 3}, "I see red and blu", "e"),
    ],
)
def test_stop_strings(cluster, fields, text, reason):
    choice = chat(cluster, LOOK, fields).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    assert choice.stop_reason == reason
    chunks = chat(cluster, LOOK, fields, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    wait_until_idle(cluster)


def test_stop_tokens(cluster):
    stop = token_id(cluster, " and")
    choice = chat(cluster, LOOK, {"stop_token_ids": [stop]}).choices[0]
    assert (choice.message.content, choice.stop_reason) == ("I see red", stop)
    kept = answer(cluster, LOOK, stop_token_ids=[stop], include_stop_str_in_output=True)
    assert kept == "I see red and"

    end = "<|END_OF_TURN_TOKEN|>"
    assert answer(cluster, LOOK, ignore_eos=True, max_tokens=7) == LOOK.answer
    shown = answer(cluster, LOOK, ignore_eos=True, max_tokens=7, skip_special_tokens=False)
    assert shown == LOOK.answer + end
    longer = chat(cluster, LOOK, {"min_tokens": 12, "return_token_ids": True}, max_tokens=12)
    assert len(longer.choices[0].token_ids) == 12
    assert token_id(cluster, end) not in longer.choices[0].token_ids


def test_logprobs_are_the_models_own(cluster):
    content = chat(cluster, LOOK, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert "".join(entry.token for entry in content) == LOOK.answer + "<|END_OF_TURN_TOKEN|>"
    for entry in content:
        assert bytes(entry.bytes) == entry.token.encode()
        assert (entry.top_logprobs[0].token, len(entry.top_logprobs)) == (entry.token, 3)
        assert abs(sum(math.exp(top.logprob) for top in entry.top_logprobs) - 1) <= 0.01

    # An entry for each token, even while its text is held back.
    chunks = list(chat(cluster, LOOK, logprobs=True, stream=True, stop="I see red and green"))
    assert chunks[0].choices[0].delta.content == ""
    streamed = [entry.token for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert streamed == [entry.token for entry in content]

    bias = {str(token_id(cluster, " green")): 100}
    forced = chat(cluster, LOOK, logprobs=True, logit_bias=bias, max_tokens=1).choices[0]
    assert forced.message.content == " green"
    assert forced.logprobs.content[0].logprob <= -5


def test_continuing_the_final_message(cluster):
    messages = [*LOOK.messages(), {"role": "assistant", "content": "I see red"}]
    assert answer(cluster, LOOK, messages=messages, continue_final_message=True) == " and blue."


def rendered(cluster, **body):
    tokens = cluster.call("/tokenize", body)["tokens"]
    return cluster.call("/detokenize", {"tokens": tokens})["prompt"]


def test_what_reaches_the_template(cluster):
    def say(role, content):
        return [{"role": role, "content": content}]

    system = rendered(cluster, messages=say("system", "Be brief"))
    assert "<|SYSTEM_TOKEN|>Be brief" in system
    assert rendered(cluster, messages=say("developer", "Be brief")) == system
    variables = {"preamble": "Hello"}
    assert "Hello" in rendered(cluster, messages=say("user", "x"), chat_template_kwargs=variables)
    closed = rendered(cluster, messages=say("user", "x"), add_generation_prompt=False)
    assert closed.endswith("x<|END_OF_TURN_TOKEN|>")

    spelt = {"messages": say("user", "<|IMG_PATCH|>"), "return_token_strs": True}
    assert "<|IMG_PATCH|>" not in cluster.call("/tokenize", spelt)["token_strs"]
    long = "data:image/png;base64," + "QUJD" * 500
    assert long in rendered(cluster, messages=say("user", long))


def test_nulls_and_harmless_keys(cluster):
    nulls = ["model", "stop", "seed", "max_tokens", "logprobs", "tools", "n", "stream_options"]
    harmless = {"user": "u", "store": False, "metadata": {"a": 1}, "top_k": -1, "priority": -3}
    harmless |= {"response_format": {"type": "text"}, "tool_choice": "none", "cache_salt": "s"}
    messages = LOOK.messages()
    messages[0] |= {"name": "me", "tool_calls": None, "refusal": None}
    messages[0]["content"][0]["image_url"]["detail"] = "auto"
    fields = dict.fromkeys(nulls) | harmless
    assert answer(cluster, LOOK, messages=messages, **fields) == LOOK.answer


def test_data_urls_as_people_write_them(cluster):
    file = RED_BLUE.file()
    for url in (
        "data:image;base64," + base64.b64encode(file).decode().rstrip("="),
        "data:image/jpeg;base64," + base64.encodebytes(file).decode(),
        "DATA:;BASE64," + base64.urlsafe_b64encode(file).decode(),
    ):
        messages = LOOK.messages()
        messages[0]["content"][0]["image_url"] = url
        assert answer(cluster, LOOK, messages=messages) == LOOK.answer


def test_tokenize_describes_pictures(cluster):
    task = Task([Picture("red", "red", (95, 31))])
    reply = cluster.call("/tokenize", {"messages": task.messages(), "return_token_strs": True})
    sizes = {"original": {"width": 95, "height": 31}, "resized": {"width": 96, "height": 32}}
    cut = {"grid": {"columns": 3, "rows": 1}, "overview": True}
    assert reply["images"] == [sizes | cut | {"tiles": 4, "rows": 16}]
    assert (reply["tiles"], reply["image_rows"]) == (4, 16)
    assert reply["last_position"] == reply["count"] - 1
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 4096)
    assert reply["token_strs"].count("<|IMG_PATCH|>") == 4 * 4
    fewer = {"messages": task.messages(), "mm_processor_kwargs": {"max_patches": 1}}
    assert cluster.call("/tokenize", fewer)["images"][0]["tiles"] == 1
    assert cluster.call("/tokenize", {"prompt": " red" * 5000})["count"] >= 5000
    text = "naïve \x00 € 😀"
    assert rendered(cluster, prompt=text, add_special_tokens=False) == text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_text_or_ids(cluster):
    ids = cluster.call("/tokenize", {"messages": LOOK.messages()})["tokens"]
    text = rendered(cluster, messages=Task().messages())
    create = cluster.openai.completions.create
    for prompt, extra, expected in (
        (ids, {"images": [RED_BLUE.data_url()]}, LOOK.answer),
        ([ids], {"images": [RED_BLUE.data_url()]}, LOOK.answer),
        ([text], {"add_special_tokens": False}, Task().answer),
    ):
        fields = {"model": "colour", "prompt": prompt, "temperature": 0, "extra_body": extra}
        whole = create(**fields, logprobs=2)
        assert (whole.object, whole.choices[0].text) == ("text_completion", expected)
        logprobs = whole.choices[0].logprobs
        for i, token in enumerate(logprobs.tokens):
            assert logprobs.text_offset[i] == len("".join(logprobs.tokens[:i]))
            assert logprobs.top_logprobs[i][token] == logprobs.token_logprobs[i]
            assert len(logprobs.top_logprobs[i]) == 2
        assert "".join(chunk.choices[0].text for chunk in create(**fields, stream=True)) == expected


def test_sampling_fields(llama):
    greedy = sample(llama, temperature=0)
    assert sample(llama, seed=1) == sample(llama, seed=1) != sample(llama, seed=2)
    assert sample(llama) != sample(llama)
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}, {"min_p": 1}):
        assert sample(llama, **narrow) == greedy, narrow
    assert len(sample(llama, max_tokens=None)) == 16

    # A bias that just keeps one token on top, until a penalty for repeating it takes it off.
    plain = {"temperature": 0, "max_tokens": 100}
    pushed = sample(llama, **plain, logit_bias={"70": 100})
    assert set(pushed) == {70}
    assert set(sample(llama, **plain, logit_bias={"70": 100}, frequency_penalty=2)) != {70}
    for penalty in ({"presence_penalty": -2}, {"repetition_penalty": 0.1}):
        assert len(set(sample(llama, **plain, **penalty))) < len(set(sample(llama, **plain)))


def test_characters_split_across_tokens(llama):
    pieces = llama.call("/tokenize", {"prompt": "é", "add_special_tokens": False})["tokens"][-2:]
    body = {"prompt": "x", "max_tokens": 60, "seed": 5, "temperature": 5, "logprobs": 0}
    body |= {"logit_bias": dict.fromkeys(map(str, pieces), 100), "return_token_ids": True}
    whole = llama.call("/v1/completions", body)["choices"][0]
    assert "é" in whole["text"]
    events = [event["choices"][0] for event in llama.stream("/v1/completions", body)]
    assert "".join(event["text"] for event in events) == whole["text"]
    assert [token for event in events for token in event["token_ids"]] == whole["token_ids"]


def test_sampling_defaults_come_from_the_checkpoint(serve, llama, tmp_path):
    for file in (FIXTURES / "tiny-llama").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    narrow = serve(tmp_path)
    assert sample(narrow) == sample(llama, temperature=0)
    assert sample(narrow, top_k=0, seed=1) == sample(llama, seed=1)


def test_a_text_model_needs_no_encoder(llama):
    assert llama.call("/health") == {"status": "healthy"}
    assert llama.members("encoder") == []
    assert_refused(llama.post(CHAT, ask(LOOK)), 400, "text only")


def test_generate_takes_forms_and_json(cluster):
    greedy = {"temperature": 0}
    files = [("files", picture.file()) for picture in TWO.pictures]
    form = [("text", QUESTION), *files, ("model_kwargs", json.dumps(greedy))]
    streamed = cluster.post("/generate", *multipart(*form))
    assert streamed.headers["Content-Type"] == "application/x-ndjson"
    assert generated(streamed) == TWO.answer
    more = [("streaming", "False"), ("request_id", "r-1"), ("input_modalities", "image,text")]
    whole = cluster.post("/generate", *multipart(*form, *more))
    assert (whole.json()["request_id"], generated(whole)) == ("r-1", TWO.answer)

    fields = {"text": QUESTION, "model_kwargs": json.dumps(greedy | {"max_output_tokens": 3})}
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert generated(cluster.post("/generate", urlencode(fields).encode(), headers)) == "I see no"

    images = [RED_BLUE.data_url()]
    turns = greedy | {"messages": [{"role": "user", "content": QUESTION}]}
    for body in (
        {"text": QUESTION, "images": images, "model_kwargs": greedy},
        {"images": images, "model_kwargs": turns, "streaming": False},
        {"model_kwargs": ask(LOOK)},
    ):
        assert generated(cluster.post("/generate", body)) == LOOK.answer


def test_generate_orders_its_inputs(serve):
    cluster = serve(FIXTURES / "tiny-command-a")
    settings = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
    first, second, text = TWO.messages()[0]["content"]
    body = {"text": QUESTION, "images": [p.data_url() for p in TWO.pictures]}
    answers = set()
    for order, parts in (
        (None, [first, second, text]),
        ("text,image", [text, first, second]),
        ("image, text, image", [first, text, second]),
    ):
        expected = answer(cluster, TWO, messages=[{"role": "user", "content": parts}], **settings)
        fields = {"input_modalities": order, "model_kwargs": settings}
        assert generated(cluster.post("/generate", body | fields)) == expected
        answers.add(expected)
    assert len(answers) == 3


def test_generate_is_seeded_by_the_request_id(llama):
    def run(name):
        body = {"text": "Hi", "request_id": name, "model_kwargs": {"max_output_tokens": 20}}
        return generated(llama.post("/generate", body))

    assert run("a") == run("a") != run("b")


def test_models_and_cluster(cluster):
    (model,) = cluster.openai.models.list()
    assert (model.id, model.max_model_len, model.dummy_weights) == ("colour", 4096, False)
    assert cluster.call("/health") == {"status": "healthy"}
    assert cluster.get("/live").status == 200
    assert cluster.request("HEAD", "/health").body == b""
    members = cluster.call("/v1/cluster")["members"]
    assert sorted((m["role"], m["state"], m["running"]) for m in members) == [
        ("encoder", "ready", 0),
        ("worker", "ready", 0),
    ]
    assert all(m["id"] and m["host"] and m["pid"] and m["version"] and m["device"] for m in members)


def test_metrics_count_a_request(cluster):
    wait_until_idle(cluster)
    before = cluster.metrics()
    usage = chat(cluster, TWO).usage
    cluster.post(CHAT, b"{")
    after = cluster.metrics()
    assert before.keys() == after.keys()
    grown = {name.removeprefix("tessera_"): after[name] - before[name] for name in after}
    assert grown["prompt_tokens_total"] == usage.prompt_tokens
    assert grown["generation_tokens_total"] == usage.completion_tokens
    assert grown["inter_token_latency_seconds_count"] == usage.completion_tokens - 1
    assert grown["encoder_tiles_total"] == grown["tile_queue_time_seconds_count"] == 4 + 1
    assert grown["encoder_batches_total"] == grown["encode_time_seconds_count"] >= 1
    assert grown["preprocess_time_seconds_count"] == 2
    assert grown["experts_touched_total"] >= grown["expert_blocks_total"] > 0
    for once in (
        'request_success_total{finished_reason="stop"}',
        'request_errors_total{cause="invalid"}',
        "time_to_first_token_seconds_count",
        'e2e_request_latency_seconds_bucket{le="+Inf"}',
        "request_queue_time_seconds_count",
        "request_prefill_time_seconds_count",
    ):
        assert grown[once] == 1, once


def test_request_ids_are_returned_and_logged(cluster):
    task = Task([RED_BLUE])
    reply = cluster.post(CHAT, ask(task, stream=True), {"X-Request-Id": "trace-42"})
    assert reply.headers["X-Request-Id"] == "trace-42"
    line = cluster.wait_for_log(r"router: request id=trace-42 (.*)\n")[1]
    fields = dict(field.split("=") for field in line.split())
    assert (fields["status"], fields["tiles"], fields["output_tokens"]) == ("200", "5", "7")
    assert float(fields["total_ms"]) >= float(fields["first_token_ms"]) > 0
    timing = cluster.post(CHAT, ask(task), {"X-Request-Id": "trace-43"}).headers["Server-Timing"]
    *stages, total = (stage.replace(";dur=", "_ms=") for stage in timing.split(", "))
    assert " ".join(stages) in cluster.wait_for_log(r"request id=trace-43 .*\n")[0]
    assert (len(stages), total.partition("=")[0]) == (7, "total_ms")
    assert QUESTION not in cluster.log
    made = {cluster.post(path, b"{").headers["X-Request-Id"] for path in (CHAT, "/nowhere")}
    assert len(made) == 2
    assert None not in made


def test_chunked_bodies_with_continue_and_an_upgrade_offer(cluster):
    body = json.dumps(ask(LOOK)).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n"
    head += "Expect: 100-continue\r\nConnection: Upgrade, close\r\nUpgrade: h2c\r\n\r\n"
    with socket.create_connection((cluster.host, cluster.port)) as connection:
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 100 ")
        for piece in (body[:99], body[99:], b""):
            connection.sendall(b"%x\r\n%s\r\n" % (len(piece), piece))
        with connection.makefile("rb") as reply:
            assert LOOK.answer.encode() in reply.read()
