"""Cua-S1's two contracts, through whole clusters, against probabilities that transformers gave."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import decision_tools as tools
from cluster import Cluster, data_url
from decision_tools import CUA, LIMIT, ROUTE, choice, cua_cases, errors, picture, stored
from tensor_files import read_tensors, write_tensors

IDENTITY = "cua-ai/cua-s1-4b-0.2@16818868b0cc7813808aae4e87b417657046ab79"
PNG = picture(64, 48)
KINDS = ["text", "multimodal"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tools.write_cua(tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def cua(serve, folder):
    return lambda kind: serve(folder / "base", "--lora", folder / kind, "--deterministic")


def asking(question, state="a window", **fields):
    return {"model": CUA, "state": state, "questions": {"q\n": question}} | fields


def refusal(client, body):
    reply = client.post(ROUTE, body)
    return reply.status, reply.json()["detail"]


@pytest.mark.parametrize("kind", KINDS)
def test_probabilities_are_those_of_transformers(cua, kind):
    found = errors(cua(kind), cua_cases(kind), stored(kind))
    print(found)
    assert max(found.values()) <= LIMIT, found


@pytest.mark.parametrize("kind", KINDS)
def test_replies_are_the_same_bytes_alone_and_among_8_clients(cua, kind):
    bodies = list(cua_cases(kind).values())
    for body in bodies:  # so that the first time, no cache has them
        body["questions"] = {"new": choice(5, f"about {kind}"), "other": choice(2)}
    alone = [cua(kind).post(ROUTE, body).body for body in bodies]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda body: cua(kind).post(ROUTE, body).body, bodies * 4))
    assert together == alone * 4
    reply = json.loads(alone[0])
    assert reply["model"] == f"{IDENTITY}:{kind}"
    answer = reply["answers"]["new"]
    assert list(answer) == ["type", "choice", "probabilities", "confidence"]
    assert all(float(np.float32(p)) == p for p in answer["probabilities"].values())


def test_questions_share_their_screenshot_and_its_prefill(cua):
    cluster, state = cua("multimodal"), {"image": data_url(picture(256, 256))}
    before = cluster.metrics()
    questions = {f"q{i}": choice(3, f"goal {i}") for i in range(4)}
    cluster.call(ROUTE, {"model": CUA, "state": state, "questions": questions})
    gained = {name: value - before[name] for name, value in cluster.metrics().items()}
    assert gained["tessera_encoder_tiles_total"] == 1
    assert gained["tessera_prefix_cache_hits_total"] >= 3 * 256


def test_chat_is_still_served_beside_the_listing(cua):
    chat = {"messages": [{"role": "user", "content": "red"}], "max_tokens": 2, "ignore_eos": True}
    assert cua("text").call("/v1/chat/completions", chat)["usage"]["completion_tokens"] == 2
    text, screenshot = (cua(kind).call(f"{ROUTE}/models")["data"][0] for kind in KINDS)
    assert (text["id"], text["modalities"], text["max_input_tokens"]) == (CUA, ["text"], 16384)
    assert (screenshot["modalities"], screenshot["max_input_tokens"]) == (["image"], 4096)


@pytest.mark.parametrize("kind", KINDS)
def test_the_greeting_asks_a_decision(cua, kind):
    assert tools.paste_greeting(cua(kind))["answers"]["next"]["choice"] in ("record", "wait")


def test_an_export_is_recognised_and_the_adapter_is_what_counts(folder, tmp_path):
    export = shutil.copytree(folder / "base", tmp_path / "export")
    (export / "cua_s1_export.json").write_text('{"format": "cua-s1-text-merged/1"}')
    with Cluster(export, "--encoders", 1) as cluster:
        assert min(errors(cluster, cua_cases("text"), stored("text")).values()) > 0.02


def test_the_text_contracts_checks(cua):
    question, plain = 'question "q\\n"', "must be a string, an object or an array"
    not_json = "request body is not valid JSON: "
    faults = [
        (b" " * (4 * 2**20 + 1), 413, "request body exceeds 4 MiB"),
        (b"\xef\xbb\xbf{}", 400, not_json),
        ("{}".encode("utf-16-le"), 400, not_json),
        (b'{"a": {"b": 1, "b": 1}}', 400, f"{not_json}Repeated key"),
        (b'{"a": 1e999}', 400, f"{not_json}Number out of range"),
        (b"[" * 128 + b"]" * 128, 400, f"{not_json}Nested too deeply"),
        (b"[" * 127 + b"]" * 127, 400, "request body must be a JSON object"),
        ({"state": 1}, 422, f"'model' must be '{CUA}'"),
        (asking(1, state=[]), 422, "'state' must not be empty"),
        (asking(1, state=0), 422, f"'state' {plain}"),
        (asking(1, questions=["q"]), 422, "'questions' must be a non-empty object"),
        (asking(1, questions=dict.fromkeys(range(65))), 413, "more than 64 questions"),
        (asking(1), 422, f"{question} must be an object"),
        (asking({"type": "noul"}), 422, f"{question}: type 'noul' is not supported"),
        (asking({"type": ["a", 1]}), 422, f'{question}: unknown type ["a",1]'),
        (asking({}), 422, f"{question}: unknown type null"),
        (asking({"type": "choice"}), 422, f"{question}: 'instructions' is required"),
        (asking(choice(0, True)), 422, f"{question} {plain}"),
        (asking(choice(27)), 422, f"{question}: 'criteria' must be an object with 1 to 26 options"),
        (asking(choice(1) | {"criteria": {"k": 1}}), 422, f'{question}: "k" {plain}'),
    ]
    for body, status, words in faults:
        found = refusal(cua("text"), body)
        assert found[0] == status and found[1].startswith(words), found
    short = cua("text").call(ROUTE, asking(choice(1), " red", unknown=1))["usage"]["input_tokens"]
    words = f"{question}: 16385 prompt tokens, over 16384"
    assert refusal(cua("text"), asking(choice(1), " red" * (16386 - short))) == (413, words)


def test_the_screenshot_contracts_checks(cua):
    def showing(url, question=None):
        return asking(question or choice(2), {"image": url})

    def labelled(criteria, goal=None):
        return asking({"type": "choice", "instructions": goal, "criteria": criteria})

    cut = data_url(picture(64, 48, "JPEG")[:-200], "image/jpeg")
    frames = {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}
    size = "image must be single-frame, at most 2048 per side and 1048576 pixels"
    faults = [
        (asking(1, more=1), "request must contain model, state and questions only"),
        (asking(1, model="other"), f"model must be {CUA}"),
        (asking(1, questions=dict.fromkeys(range(9))), "questions must contain 1 to 8 questions"),
        (asking(1, questions={"é" * 257: 1}), "question names must contain 1 to 256 characters"),
        (asking(1, questions={"é" * 256: 1}), "only choice questions are supported"),
        (asking({"type": "choice", "x": 1}), "unsupported question fields"),
        (asking({"type": "choice"}), "instructions is required for every question"),
        (asking(choice(27, 1)), "choice requires 1 to 26 options"),
        (labelled({"": 1}), "option keys must contain 1 to 256 characters"),
        (labelled({"a": 1}, 1), "criteria must be a string, object or array"),
        (labelled({"a": "é" * 16385}), "criteria exceeds 16384 characters"),
        (
            labelled({"<|vision_end|>": None}),
            "criteria contains an unsupported media control token",
        ),
        (labelled({"a": None}, False), "instructions must be a string, object or array"),
        (labelled({"a": "\n" * 8192}, "g"), "combined question text exceeds 16384 characters"),
        (labelled({"a": "\n" * 8192}), "state must contain exactly one image data URL"),
        (showing(1), "state.image must be a PNG/JPEG base64 data URL"),
        (showing(data_url(PNG, "image/jpg")), "only inline PNG/JPEG images are supported"),
        (showing(data_url(b"") + "A" * 5_592_409), "encoded image exceeds 4 MiB"),
        (showing(data_url(b"") + "A" * 5_592_408), "image exceeds 4 MiB"),
        (showing(data_url(PNG, "image/jpeg")), "image format does not match its MIME type"),
        (showing(data_url(picture(2049, 10))), "image aspect ratio must not exceed 200:1"),
        (showing(data_url(picture(2049, 11))), size),
        (showing(data_url(picture(1025, 1024, "JPEG"), "image/jpeg")), size),
        (showing(data_url(picture(8, 8, **frames))), size),
        (showing(data_url(PNG) + "\n"), "invalid image data"),
        (showing(data_url(PNG[:-40])), "invalid image data"),
        (showing(cut), "invalid image data"),
        (showing(cut, choice(2, " red" * 4000)), "invalid image data"),
        (
            showing(data_url(PNG), choice(2, " red" * 4000)),
            "processed prompt exceeds 4096 tokens or is empty",
        ),
    ]
    for body, words in faults:
        assert refusal(cua("multimodal"), body) == (422, words)
    assert refusal(cua("multimodal"), b" " * (8 * 2**20 + 1))[0] == 413
    assert refusal(cua("multimodal"), b"{")[0] == 400


def test_logits_that_are_not_finite_fail_the_request(folder, tmp_path):
    base = shutil.copytree(folder / "base", tmp_path / "base")
    tensors = read_tensors(base / "model.safetensors")
    tensors["model.language_model.norm.weight"] = np.full(64, 0x7FC0, np.uint16)
    write_tensors(base / "model.safetensors", tensors)
    with Cluster(base, "--decision-contract", "cua-s1-text") as cluster:
        assert refusal(cluster, cua_cases("text")["tree"]) == (500, "inference failed")
