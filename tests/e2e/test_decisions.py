"""d3's contract, through a whole cluster, against probabilities that transformers gave."""

import contextlib
import json
import math
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import decision_tools as tools
from api_tools import frozen, send_unread, wait_for, wait_until_idle
from cluster import FIXTURES, Cluster, data_url, run, wait_until
from decision_tools import LIMIT, ROUTE, choice, d3_cases, errors, picture, stored
from mock_hub import NAME, MockHub
from tensor_files import read_tensors, write_tensors

CONTEXT = 3072
SHORT_CASES = ["no state", "literal tokens", "transparent picture"]
NOUL = {"type": "noul"}
ONE = {"q": NOUL}
PNG = picture(64, 48)
CUT_PNG = data_url(PNG[:-40])
CUT_JPEG = data_url(picture(64, 48, "JPEG")[:-200])
NOT_JSON = "not representable as JSON: Out of range float values are not JSON compliant: "


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tools.write_d3(tmp_path_factory.mktemp("decisions") / "d3-tiny")


@pytest.fixture(scope="module")
def d3(serve, folder):
    flags = ["--max-model-len", CONTEXT, "--max-decision-tokens", 20000, "--heartbeat-timeout", 600]
    return serve(folder, *flags, "--embedding-cache-bytes", 0, "--deterministic")


def detail(client, body, status=422):
    reply = client.post(ROUTE, body.encode() if isinstance(body, str) else body)
    assert reply.status == status and list(reply.json()) == ["detail"], reply.text
    return reply.json()["detail"]


def test_probabilities_are_those_of_transformers(d3):
    found = errors(d3, d3_cases(), stored("d3"))
    print(found)
    assert max(found.values()) <= LIMIT, found


def test_causal_attention_is_told_apart_and_bad_logits_fail_one_answer(tmp_path):
    folder = tools.write_d3(tmp_path / "causal", attention_mode="causal", max_length=2000)
    (folder / "MODEL_MANIFEST.json").write_text('{"model_name": "d3-named"}')
    weight = read_tensors(folder / "readout.safetensors")["weight"].copy()
    weight[30] = np.nan
    write_tensors(folder / "readout.safetensors", {"weight": weight})
    cases = {name: body for name, body in d3_cases().items() if name in SHORT_CASES}
    with Cluster(folder) as cluster:
        found = errors(cluster, cases, stored("d3"))
        reply = cluster.call(ROUTE, {"questions": {"bad": choice(31), "good": choice(30)}})
        (listed,) = cluster.call(f"{ROUTE}/models")["data"]
    assert min(found["literal tokens"], found["transparent picture"]) > 2 * 0.02, found
    assert reply["answers"]["bad"] == {
        "type": "choice",
        "error": "invalid_model_output",
        "message": "option probabilities must be finite and non-negative",
    }
    assert len(reply["answers"]["good"]["probabilities"]) == 30
    assert (reply["model"], listed["max_input_tokens"]) == ("d3-named", 2000)


def test_a_reply_is_what_python_would_write_from_its_probabilities(d3):
    body = d3_cases()["three types"]
    body["questions"]["é\n"] = {"type": "choice", "criteria": {"返\x08": None}}
    reply = d3.post("/v1/decisions", body)
    answers = reply.json()["answers"]

    def spread(name):
        p = answers[name]["probabilities"]
        assert abs(math.fsum(p.values()) - 1) <= 1e-15
        entropy = -math.fsum(x * math.log(x) for x in p.values())
        return {"probabilities": p, "confidence": 1 - entropy / math.log(len(p))}

    team, level = answers["team"]["probabilities"], answers["level"]["probabilities"]
    assert list(team) == list(body["questions"]["team"]["criteria"])
    expected = {
        "team": {"type": "choice", "choice": max(team, key=team.get), **spread("team")},
        "sure": {"type": "noul", "noul": answers["sure"]["noul"]},
        "level": {
            "type": "score",
            "score": math.fsum(int(k) * p for k, p in level.items()),
            **spread("level"),
            "legend": {"0": "low", "1": "1.5", "2": '{"a":[2],"b":1}'},
        },
        "é\n": {
            "type": "choice",
            "choice": "返\x08",
            "probabilities": {"返\x08": 1.0},
            "confidence": 1.0,
        },
    }
    whole = {"model": "d3-tiny", "answers": expected, "usage": reply.json()["usage"]}
    assert reply.text == json.dumps(whole, ensure_ascii=False, separators=(",", ":"))


def test_replies_are_the_same_bytes_alone_and_among_8_clients(d3):
    bodies = [body for name, body in d3_cases().items() if name in SHORT_CASES]
    alone = [d3.post(ROUTE, body).body for body in bodies]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda body: d3.post(ROUTE, body).body, bodies * 3))
    assert together == alone * 3 and all(b'"usage"' in reply for reply in alone)


def test_questions_share_one_pass_and_each_pictures_encoding(d3):
    def gains(body):
        before = d3.metrics()
        d3.call(ROUTE, body)
        after = d3.metrics()
        return {name.removeprefix("tessera_"): after[name] - before[name] for name in before}

    questions = {f"q{i}": choice(2 + i) for i in range(4)}
    gained = gains({"images": [data_url(PNG)], "questions": questions})
    assert (gained["encoder_tiles_total"], gained["request_migrations_total"]) == (1, 0)
    assert gained["generation_tokens_total"] == 0 and gained["prompt_tokens_total"] > 4 * 256
    # The worker waits only a moment for the rest, which a loaded machine may miss.
    steps = (gains({"questions": questions})["engine_steps_total"] for _ in range(50))
    assert 1 in steps


def test_more_questions_than_run_at_once_keep_their_order(d3):
    questions = {f"q{70 - i}": choice(2 + i % 2) for i in range(70)}
    answers = d3.call(ROUTE, {"questions": questions})["answers"]
    assert list(answers) == list(questions)
    assert list(answers.values()) == [answers["q70"], answers["q69"]] * 35


def test_a_client_that_leaves_takes_its_questions_with_it(d3):
    body = {"state": " red" * 100, "questions": {f"q{i}": NOUL for i in range(80)}}
    before = d3.metrics()["tessera_prompt_tokens_total"]
    with frozen(d3.members("worker")[0]["pid"]):
        with send_unread(d3, body, ROUTE):
            wait_until(lambda: d3.members("worker")[0]["running"] > 0, "the questions")
        wait_for(d3, num_requests_open=0)
    wait_until_idle(d3)
    assert d3.metrics()["tessera_prompt_tokens_total"] == before


def test_a_prompt_may_reach_the_limit_and_past_it_fails_alone(d3):
    base = d3.call(ROUTE, {"state": " red", "questions": ONE})["usage"]["input_tokens"]
    longer = NOUL | {"instructions": "Choose the best matching option. red"}
    body = {"state": " red" * (CONTEXT - base + 1), "questions": {"over": longer, "at": NOUL}}
    reply = d3.call(ROUTE, body)
    ending = f", over the maximum context length of {CONTEXT} tokens; nothing was truncated"
    assert reply["answers"]["over"] == {
        "type": "noul",
        "error": "max_length_exceeded",
        "message": f"the question prompt has {CONTEXT + 1} tokens{ending}",
    }
    assert 0 < reply["answers"]["at"]["noul"] < 1 and reply["usage"]["input_tokens"] == CONTEXT

    # Patches of 8 make a token of 256 pixels, and the picture shrinks to 1472 x 1104.
    images = [data_url(picture(2000, 1500, "JPEG"), "image/jpg")]
    reply = d3.call(ROUTE, {"state": " red", "images": images, "questions": ONE})
    words = f"the question prompt has {base + 2 + 6348} tokens (6348 for 1 image(s)){ending}"
    assert reply["answers"]["q"]["message"] == words and reply["usage"]["input_tokens"] == 0
    reply = d3.call(ROUTE, {"state": " red" * 1_100_000, "questions": ONE})
    assert "has more than 1048576 tokens" in reply["answers"]["q"]["message"]
    reply = d3.call(ROUTE, {"state": "x" * (9 << 20), "questions": ONE})
    assert f"has more than {CONTEXT} tokens" in reply["answers"]["q"]["message"]


def test_a_request_is_checked_in_upstreams_order(d3):
    """Each body has every fault that is still to come."""
    narrow = data_url(picture(401, 2))
    body = {"z": 1, "it's": 2, "questions": [], "images": "x", "videos": 3, "state": ["INF"]}
    steps = [
        (
            "\"it's\", 'z' not understood; "
            "a request may carry state, questions, images, videos, model",
            {"z": ..., "it's": ...},
        ),
        (
            "questions is required: an object of one or more question IDs, each to a question",
            {"questions": {"": NOUL, "q": 1}},
        ),
        ("images takes a list of base64 data URLs", {"images": [narrow, CUT_JPEG, 5]}),
        ("images[1]: the image could not be decoded (", {"images": [narrow, 5]}),
        ("images[1]: strict mode: images must be given as a data: URL", {"images": [narrow]}),
        ("videos takes a list of base64 data URLs", {"videos": ["x"]}),
        ("video inputs are not available: ", {"videos": []}),
        ("question IDs must be nonempty strings", {"questions": {"q": 1}}),
        (f"{NOT_JSON}-inf", {"state": None}),
        (
            "image rejected by the processor: "
            "absolute aspect ratio must be smaller than 200, got 200.5",
            {"images": [data_url(picture(400, 2))], "questions": ONE, "model": [1]},
        ),
    ]
    for words, repair in steps:
        assert detail(d3, json.dumps(body).replace('"INF"', "-1e999")).startswith(words)
        body = {key: value for key, value in (body | repair).items() if value is not ...}
    assert d3.post(ROUTE, json.dumps(body).encode("utf-16")).status == 200


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("", "Expecting value: line 1 column 1 (char 0)"),
        ('{"é":\n1 2}', "Expecting ',' delimiter: line 2 column 3 (char 8)"),
        ('{"state": NaN}', "NaN is not valid JSON"),
        ('{"state": "\\ud800"}', "Lone surrogate at: line 1 column 12 (char 11)"),
    ],
)
def test_a_body_that_is_not_json(d3, body, words):
    assert detail(d3, body) == f"could not read the body as JSON ({words})"


def test_every_faulty_question_is_reported(d3):
    choices = "choice criteria must map 1 to 255 option keys to descriptions"
    nouls = 'noul criteria may only describe "false" and "true"'
    levels = "score criteria must be an ordered list of 2 to 10 levels"
    distinct = "score levels must be distinct and nonempty"
    literal = "the state or question contains a literal image or video placeholder token"
    faults = [
        ([], "a question is an object with a type"),
        ({"type": 5, "instructions": ["INF"]}, f"{NOT_JSON}inf"),
        ({}, "unsupported question type None (choice, noul or score)"),
        ({"type": [True, "a"]}, "unsupported question type [True, 'a'] (choice, noul or score)"),
        (choice(0), choices),
        (choice(256), choices),
        ({"type": "choice", "criteria": ["a"]}, choices),
        (
            {"type": "choice", "criteria": {"": "INF"}},
            "choice option keys must be nonempty strings",
        ),
        ({"type": "choice", "criteria": {"a": "INF"}}, f"{NOT_JSON}inf"),
        ({"type": "noul", "criteria": {"true": "INF", "yes": 1}}, nouls),
        ({"type": "noul", "criteria": []}, nouls),
        ({"type": "noul", "criteria": {"true": "INF"}}, f"{NOT_JSON}inf"),
        ({"type": "score", "criteria": ["a"]}, levels),
        ({"type": "score", "criteria": list(range(11))}, levels),
        ({"type": "score", "criteria": ["", "INF"]}, f"{NOT_JSON}inf"),
        ({"type": "score", "criteria": [1, "b", "1"]}, distinct),
        ({"type": "score", "criteria": ["a", ""]}, distinct),
        (choice(2, "a <|video_pad|>"), literal),
    ]
    questions = {"sound": NOUL} | {f"q{i}": question for i, (question, _) in enumerate(faults)}
    body = json.dumps({"images": [data_url(PNG)], "questions": questions})
    found = detail(d3, body.replace('"INF"', "1e999"))["invalid_questions"]
    assert list(found.items()) == [(f"q{i}", words) for i, (_, words) in enumerate(faults)]
    body = {"state": ["<|image_pad|>"], "images": [data_url(PNG)], "questions": ONE}
    assert detail(d3, body) == {"invalid_questions": {"q": literal}}


def test_each_rule_for_a_picture(d3):
    url, jpeg = data_url(PNG), picture(64, 48, "JPEG")
    shape = "expected a base64 data URL: data:image/<type>;base64,<data>"
    base64 = "the data URL does not hold valid base64"
    unknown = "the image could not be identified (UnidentifiedImageError: cannot identify image"
    faults = [
        (
            "https://example.invalid/a.png",
            "strict mode: images must be given as a data: URL string",
        ),
        ("data:image/png;base64", shape),
        ("data:text/plain;base64,AAAA", shape),
        (data_url(PNG, "image/PNG;x=1"), "take the types png, jpeg, jpg, webp, got 'png;x=1'"),
        (url[:22] + "A" * 10_666_669, "the encoded data exceeds the 8,000,000 byte limit"),
        *((url[:22] + text, base64) for text in ["AAA", "AA-A", "AA\nA", "AAAA====", "AA==AAAA"]),
        (url[:22] + "A" * 10_666_668, "data has 8,000,001 bytes, over the 8,000,000 byte limit"),
        (url[:22], unknown),
        *((data_url(file), unknown) for file in [b"%PDF-1.7", b"<html>", b"\xff\x0a"]),
        (data_url(picture(8, 8, "GIF")), "the image is GIF; send PNG, JPEG or WebP"),
        (
            data_url(jpeg.replace(struct.pack(">HH", 48, 64), struct.pack(">HH", 4000, 4001), 1)),
            "the image has 16,004,000 pixels; at most 16,000,000 are accepted",
        ),
        (CUT_PNG, "the image failed the integrity check ("),
        (CUT_JPEG, "the image could not be decoded ("),
    ]
    for image, words in faults:
        found = detail(d3, {"images": [url, image, CUT_JPEG], "questions": ONE})
        assert found.startswith("images[1]: ") and words in found
    sloppy = data_url(jpeg, "IMAGE/WebP").replace(",", " ,")
    assert d3.post(ROUTE, {"images": [sloppy], "questions": ONE}).status == 200


def test_the_servers_own_limits_are_named(d3):
    assert "--max-json-depth (128)" in detail(d3, "[" * 129, 413)
    assert "--max-json-values (1000000)" in detail(d3, "[" + "0," * 1_000_000, 413)
    assert "--limit-mm-per-prompt" in detail(
        d3, {"images": [data_url(PNG)] * 257, "questions": ONE}, 413
    )
    for count, words in (400, 1), (20, 1000):
        body = {"state": " red" * words, "questions": {f"q{i}": NOUL for i in range(count)}}
        assert "--max-decision-tokens (20000)" in detail(d3, body, 413)
    assert detail(d3, "[]").startswith('expected a JSON object such as {"questions": {...}, ')


def test_the_other_routes_of_a_model_with_no_head(d3):
    listed = {"id": "d3-tiny", "object": "model", "api": "systemone", "max_input_tokens": CONTEXT}
    listed |= {"modalities": ["text", "image"], "image_max_pixels": 1638400, "contract": "d3"}
    assert d3.call(f"{ROUTE}/models") == {"object": "list", "data": [listed]}
    chat = {"messages": [{"role": "user", "content": "red"}]}
    for route, body in ("/v1/chat/completions", chat), ("/v1/completions", {"prompt": "red"}):
        reply = d3.post(route, body)
        assert reply.status == 400 and ROUTE in reply.json()["error"]["message"]
    assert d3.call("/tokenize", chat)["count"] > 0
    assert d3.get(ROUTE).json() == {"detail": f"{ROUTE} answers POST only"}


def test_the_greeting_and_the_probe_ask_what_it_can_answer(d3, tmp_path):
    assert tools.paste_greeting(d3)["answers"]["team"]["choice"] in ("returns", "billing")
    (tmp_path / "a.png").write_bytes(PNG)
    done = run("tessera", "probe", "--url", d3.url, "--image", tmp_path / "a.png", "Is it red?")
    body = {"images": [data_url(PNG)], "questions": {"q": NOUL | {"instructions": "Is it red?"}}}
    yes = d3.call(ROUTE, body)["answers"]["q"]["noul"]
    words = f"{'yes' if yes > 0.5 else 'no'} (probability {max(yes, 1 - yes):.4f})\n"
    assert done.returncode == 0 and done.stdout.endswith(words), done


def test_it_is_pulled_whole_and_served_under_its_name(folder, tmp_path):
    with contextlib.closing(MockHub()) as hub:
        hub.publish({path.name: path.read_bytes() for path in folder.iterdir()})
        env = dict.fromkeys(["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"], "")
        env |= {"HF_HOME": tmp_path, "HF_ENDPOINT": hub.url, "no_proxy": "*"}
        with Cluster(NAME, "--max-model-len", 256, env=env) as cluster:
            assert cluster.call(ROUTE, {"questions": ONE})["model"] == NAME.partition("/")[2]


def test_a_chat_model_has_no_decisions():
    with Cluster(FIXTURES / "tiny-llama") as cluster:
        assert cluster.call(f"{ROUTE}/models") == {"object": "list", "data": []}
        assert "no decision model is served" in detail(cluster, {"questions": ONE}, 404)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format_version": 2}, "format_version must be 1"),
        ({"attention_mode": "prefix_bidir"}, "attention_mode"),
        ({"prompt_layout": "header_v1"}, "prompt_layout is not supported"),
        ({"pooling": "mean"}, "pooling"),
        ({"temperature": 0}, "temperature"),
        ({"codes": tools.CODES[:-1]}, "must each list 255"),
        ({"codes": [*tools.CODES[:-1], "ZZ"]}, f"whose code 254 is {tools.CODES[-1]}"),
        ({"token_ids": list(range(255))}, "whose code 0 is A, token 39"),
    ],
)
def test_a_checkpoint_that_would_answer_wrongly_is_refused(folder, tmp_path, changes, words):
    copy = shutil.copytree(folder, tmp_path / "d3", ignore=shutil.ignore_patterns("*.safetensors"))
    tools.edit_json(copy / "decision_config.json", **changes)
    done = run("tessera-router", copy, "--port", 0)
    assert done.returncode == 1 and "decision_config.json: " in done.stderr and words in done.stderr
