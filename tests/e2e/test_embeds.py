"""/encode, and /generate with `embeds`."""

import base64
import json
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensor_files
from api_tools import (
    CHAT,
    COLOUR,
    COUNT,
    LOOK,
    Router,
    answer,
    ask,
    assert_refused,
    frozen,
    generated,
    multipart,
    send_unread,
    wait_for,
    wait_until_idle,
)
from cluster import DEVICE, FIXTURES, wait_until
from colour_task import Picture, Task

GREEDY = {"temperature": 0}
FIXED = GREEDY | {"ignore_eos": True, "max_tokens": 24}
TWO = Task([Picture("cyan", "black", (95, 31), "JPEG"), Picture("white", "purple", (27, 61))])


def load(file, widen=True):
    """BF16 comes as float32, or else as its bits."""
    return {
        name: tensor_files.widen(values) if widen and values.dtype == np.uint16 else values.copy()
        for name, values in tensor_files.parse_tensors(file).items()
    }


def save(tensors):
    """Unlike write_tensors it does not pad the header, so the values may be unaligned."""
    header, body = {"__metadata__": {"format": "np"}}, b""
    for name, values in tensors.items():
        if values is not None:
            offsets = [len(body), len(body) + values.nbytes]
            header[name] = {"dtype": tensor_files.NAMES[values.dtype], "shape": values.shape}
            header[name]["data_offsets"] = offsets
            body += values.tobytes()
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def encode(client, task):
    reply = client.post("/encode", {"messages": task.messages()})
    assert reply.status == 200, reply.text
    return reply.body


def post(client, file, settings=GREEDY):
    return client.post(
        "/generate", *multipart(("embeds", file), ("model_kwargs", json.dumps(settings)))
    )


@pytest.fixture
def cluster(serve):
    return serve(COLOUR)


@pytest.mark.parametrize("task", [Task(), LOOK, TWO, COUNT])
def test_a_file_gives_the_pictures_answer(cluster, task):
    file = encode(cluster, task)
    tensors = load(file)
    plan = cluster.call("/tokenize", {"messages": task.messages()})
    assert tensors["input_ids"].tolist() == plan["tokens"]
    assert tensors["image_features"].shape == (plan["image_rows"], 64)
    assert tensors["position_ids"].tolist() == [[list(range(plan["count"]))]] * 3

    tiles = cluster.metrics()["tessera_encoder_tiles_total"]
    assert generated(post(cluster, file)) == task.answer
    body = {"embeds": base64.b64encode(file).decode(), "model_kwargs": GREEDY, "streaming": False}
    assert generated(cluster.post("/generate", body)) == task.answer
    assert cluster.metrics()["tessera_encoder_tiles_total"] == tiles
    wait_until_idle(cluster)


def test_the_rows_decide_the_answer(cluster):
    other = Task([Picture("purple", "green")])
    features = load(encode(cluster, other))["image_features"]
    tensors = load(encode(cluster, LOOK)) | {"image_features": features}
    assert generated(post(cluster, save(tensors))) == other.answer


def test_files_from_other_producers(cluster):
    tensors = load(encode(cluster, TWO))
    ids, features, positions = (tensors[n] for n in ("input_ids", "image_features", "position_ids"))
    for change in (
        {"input_ids": ids[None].astype("<i4"), "position_ids": positions[:, 0].astype("<i4")},
        {"image_features": features[None].astype("<f2")},
        {"image_features": (features.view("<u4") >> 16).astype("<u2")},
        {"position_ids": None},
    ):
        assert generated(post(cluster, save(tensors | change))) == TWO.answer
    text = {"input_ids": load(encode(cluster, Task()))["input_ids"]}
    assert generated(post(cluster, save(text))) == Task().answer


def changed(values, index, value):
    copy = values.copy()
    copy[index] = value
    return copy


FAULTS = {
    "no ids": ("input_ids", lambda t: None, "input_ids is missing"),
    "no tokens": ("input_ids", lambda t: t[:0], "input_ids has the shape [0]"),
    "a batch": ("input_ids", lambda t: np.stack([t, t]), "input_ids has the shape [2, "),
    "real ids": ("input_ids", lambda t: t.astype("<f4"), "input_ids is F32"),
    "large id": ("input_ids", lambda t: changed(t, 2, 2**32 + 5), "4294967301 for token 2"),
    "negative id": ("input_ids", lambda t: changed(t, 0, -100), "-100 for token 0"),
    "too long": ("input_ids", lambda t: np.resize(t, 4096), "maximum context length"),
    "few rows": ("image_features", lambda t: t[:-1], "19 rows, but input_ids has 20"),
    "no rows": ("image_features", lambda t: None, "0 rows, but input_ids has 20"),
    "narrow rows": ("image_features", lambda t: t[:, :63], "[20, 63], and must be [rows, 64]"),
    "flat rows": ("image_features", lambda t: t.ravel(), "must be [rows, 64]"),
    "doubles": ("image_features", lambda t: t.astype("<f8"), "image_features is F64"),
    "NaN": ("image_features", lambda t: changed(t, (19, 63), np.nan), "[19, 63] is not finite"),
    "F16 infinity": (
        "image_features",
        lambda t: changed(t.astype("<f2"), (3, 0), -np.inf),
        "[3, 0] is not finite",
    ),
    "BF16 infinity": (
        "image_features",
        lambda t: changed(np.zeros(t.shape, "<u2"), (0, 1), 0x7F80),
        "[0, 1] is not finite",
    ),
    "one plane": ("position_ids", lambda t: t[:1], "position_ids has the shape [1, 1, "),
    "short planes": ("position_ids", lambda t: t[..., 1:], "must be [3, 1, S]"),
    "far position": ("position_ids", lambda t: changed(t, (2, 0, 5), 4095), "4095 for token 5"),
    "negative position": ("position_ids", lambda t: t - 1, "-1 for token 0"),
    "unequal planes": ("position_ids", lambda t: changed(t, (1, 0, 7), 0), "differ at token 7"),
    "surplus": ("attention_mask", lambda t: np.ones(3, "<i8"), "attention_mask"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_tensor_is_named(cluster, fault):
    name, spoil, words = FAULTS[fault]
    tensors = load(encode(cluster, LOOK))
    reply = post(cluster, save(tensors | {name: spoil(tensors.get(name))}))
    assert_refused(reply, 400, "embeds: ", words)


def test_bad_files_and_company(cluster):
    file = encode(cluster, LOOK)
    assert_refused(post(cluster, file[:-1]), 400, "embeds", "cut short")
    assert_refused(post(cluster, LOOK.pictures[0].file()), 400, "embeds", "safetensors")
    assert_refused(post(cluster, file.replace(b'"I64"', b'"I32"', 1)), 400, "size in bytes")
    assert_refused(cluster.post("/generate", {"embeds": "*"}), 400, "embeds", "base64")
    assert_refused(post(cluster, file, ask(LOOK)), 400, "model_kwargs.messages")
    for field in (("text", "x"), ("files", LOOK.pictures[0].file()), ("embeds", file)):
        assert_refused(
            cluster.post("/generate", *multipart(("embeds", file), field)), 400, "embeds"
        )
    tensors = load(file)
    late = save(tensors | {"position_ids": tensors["position_ids"] + 4000})
    assert_refused(post(cluster, late, {"max_tokens": 100}), 400, "maximum context length")
    wait_until_idle(cluster)


def test_each_half_needs_only_its_own_pool():
    with Router("--body-memory", "100k") as router:
        assert_refused(router.post("/encode", ask(LOOK)), 503, "no encoder")
        encoder = router.add("encoder")
        with frozen(encoder.pid):
            with send_unread(router, ask(LOOK), "/encode"):
                wait_until(lambda: router.members("encoder")[0]["running"], "the batch")
            wait_until_idle(router)
        file = encode(router, LOOK)
        many = Task([Picture("red", "red", (4, 4))] * 100)
        assert_refused(router.post("/encode", ask(many)), 413, "a reply", "--body-memory")
        router.lose(encoder)
        router.add("worker")
        assert generated(post(router, file)) == LOOK.answer


def test_embeds_outlive_migration_and_preemption():
    tasks = [Task([Picture(c, "black")], i) for i, c in enumerate(["red", "green", "blue"] * 2)]
    with Router() as router, ThreadPoolExecutor(6) as clients:
        encoder = router.add("encoder")
        files = [encode(router, task) for task in tasks]
        router.lose(encoder)
        worker = router.add("worker")
        with frozen(worker.pid):
            answers = clients.map(lambda file: generated(post(router, file)), files)
            wait_until(lambda: router.members("worker")[0]["running"] == 6, "the submissions")
            worker.popen.kill()
        router.lose(worker)
        router.add("worker", "--num-gpu-blocks-override", 60, "--max-num-seqs", 6)
        assert list(answers) == [task.answer for task in tasks]
        wait_for(router, request_migrations_total=6)
        assert router.metrics()["tessera_num_preemptions_total"] > 0


@pytest.mark.parametrize(
    "model",
    ["tiny-command-a", "tiny-smolvlm", "tiny-qwen3.5", "tiny-minicpm-4.6", "tiny-minicpm-4.7"],
)
def test_random_weights_answer_the_same_either_way(serve, model):
    # In bfloat16, what shares a step or a pass decides near ties, so there nothing may.
    alone = ["--max-num-batched-tokens", 1, "--max-batch-patches", 1] if DEVICE == "cuda" else []
    cluster = serve(FIXTURES / model, *alone)
    text = answer(cluster, Task(), **FIXED)
    answers = [answer(cluster, task, **FIXED) for task in (TWO, LOOK)]
    assert [generated(post(cluster, encode(cluster, t), FIXED)) for t in (TWO, LOOK)] == answers
    assert answers[0] != answers[1]
    assert answer(cluster, Task(), **FIXED) == text


def test_three_planes_reach_the_model(serve):
    cluster = serve(FIXTURES / "tiny-qwen3.5")
    tensors = load(encode(cluster, TWO))
    positions = tensors["position_ids"]
    plan = cluster.call("/tokenize", {"messages": TWO.messages()})
    assert plan["last_position"] == positions.max() < plan["count"] - 1

    def answer_with(planes):
        return post(cluster, save(tensors | {"position_ids": planes}), FIXED | {"max_tokens": 64})

    assert generated(answer_with(positions)) != generated(answer_with(positions[[1, 0, 2]] * 9))
    assert_refused(answer_with(None), 400, "position_ids is missing")


def test_a_language_only_checkpoint_takes_another_programs_rows(serve, tmp_path):
    whole = FIXTURES / "tiny-qwen3.5"
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (tmp_path / name).write_bytes((whole / name).read_bytes())
    config = json.loads((whole / "config.json").read_text())["text_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = load((whole / "model.safetensors").read_bytes(), widen=False)
    kept = {
        name.replace("language_model.", ""): w
        for name, w in weights.items()
        if "visual" not in name
    }
    (tmp_path / "model.safetensors").write_bytes(save(kept))

    seeing, blind = serve(whole), serve(tmp_path)
    assert blind.members("encoder") == []
    assert generated(post(blind, encode(seeing, TWO), FIXED)) == answer(seeing, TWO, **FIXED)


def test_large_tiles_go_alone_or_are_refused(serve):
    model = FIXTURES / "tiny-qwen3.5"
    cluster = serve(model, "--max-batch-patches", 64, "--max-tile-patches", 256)
    sizes = [(128, 128), (48, 32), (192, 80), (32, 48)]
    tasks = [Task([Picture("red", "blue", size)]) for size in sizes] * 3
    with ThreadPoolExecutor(len(tasks)) as clients:
        files = list(clients.map(lambda task: encode(cluster, task), tasks))
    for task, file in zip(tasks, files, strict=True):
        expected = load(encode(serve(model), task))["image_features"]
        error = np.abs(load(file)["image_features"] - expected).max()
        assert error <= 0.02 * np.abs(expected).max()
    huge = Task([Picture("red", "blue", (144, 128))])
    assert_refused(
        cluster.post("/encode", ask(huge)), 413, "--max-tile-patches (256)", "max_pixels"
    )
    fewer = {"mm_processor_kwargs": {"max_pixels": 128 * 128}, "max_tokens": 1}
    assert cluster.post(CHAT, ask(huge, **fewer)).status == 200
