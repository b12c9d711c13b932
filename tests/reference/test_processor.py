"""Token ids and tile pixels against transformers' processors. Both must be exactly equal."""

import json
import random
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import checkpoints
import oracle
from cluster import BUILD
from parity import Chat
from scenes import write_scene

PICTURE_MODELS = ["tiny-command-a", "tiny-smolvlm", oracle.SMOLVLM, oracle.SMOLVLM2]
PUBLISHED_SETTINGS = ["command-a-plus", "smolvlm-2.2b"]
SIZES = [(1, 1), (2, 3), (37, 41), (512, 512), (513, 511), (640, 480), (1920, 1080)]
SIZES += [(5000, 7), (3, 4001), (1, 700)]


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    """A folder and its processor."""
    if request.param in PUBLISHED_SETTINGS:
        folder = tmp_path_factory.mktemp("model")
        shape = checkpoints.PUBLISHED[request.param]
        checkpoints.write_weightless(replace(shape, text=replace(shape.text, vocab=None)), folder)
    else:
        folder = oracle.folder_of(request.param)
    return folder, oracle.load_processor(folder)


def models(*names):
    return pytest.mark.parametrize("model", names, indirect=True)


def plan(folder, request):
    tool = BUILD / "tests/tools/router/plan"
    done = subprocess.run([tool, folder], input=json.dumps(request).encode(), capture_output=True)
    assert done.returncode == 0, done.stderr
    line, _, pixels = done.stdout.partition(b"\n")
    return json.loads(line), np.frombuffer(pixels, np.uint8)


def check(model, chat):
    """Returns the number of tiles."""
    folder, processor = model
    request = {
        "messages": chat.messages(with_files=False),
        "images": [str(path) for path in chat.pictures],
        "mm_processor_kwargs": chat.processor_kwargs,
    }
    got, pixels = plan(folder, request)
    wanted = oracle.process(processor, chat, do_rescale=False, do_normalize=False)
    ids = wanted["input_ids"][0].tolist()
    assert got["tokens"] == ids
    if chat.pictures:
        rows = [i for start, count in got["spans"] for i in range(start, start + count)]
        assert rows == [i for i, token in enumerate(ids) if token == processor.image_token_id]
        assert np.array_equal(pixels, wanted["pixel_values"].movedim(-3, -1).flatten().numpy())
    return len(got["spans"])


@models(*PICTURE_MODELS, *PUBLISHED_SETTINGS, "tiny-llama", oracle.SMOLLM2)
def test_no_picture(model):
    assert check(model, Chat([["Grüße,\n\n世界 12345 ", " and"], ["Yes?"], ["🙂"]])) == 0


@models(*PICTURE_MODELS, *PUBLISHED_SETTINGS)
def test_one_picture(model, tmp_path):
    for seed, size in enumerate(SIZES):
        path = write_scene(tmp_path / f"{seed}.{('png', 'jpg')[seed % 2]}", size, seed)
        assert check(model, Chat([["\n", path, "\nWhat is this?"]])) >= 1


@models(*PICTURE_MODELS, *PUBLISHED_SETTINGS)
def test_two_pictures_with_one_of_five_tiles(model, tmp_path):
    images = model[1].image_processor
    if hasattr(images, "max_image_size"):
        tile = images.max_image_size["longest_edge"]
        kwargs = {"size": {"longest_edge": 2 * tile}}
    else:
        tile, kwargs = images.size["width"], {}
    five = write_scene(tmp_path / "five.jpg", (2 * tile - 1, 2 * tile - 9), 0)
    three = write_scene(tmp_path / "three.png", (tile // 2, 2 * tile - 3), 1)
    assert check(model, Chat([[five, three, "Which?"]], kwargs)) == 8
    assert check(model, Chat([["This", three], ["Yes"], ["or", five]], kwargs)) == 8


@models("tiny-command-a", "tiny-smolvlm")
def test_seeded_sizes_and_settings(model, tmp_path):
    rng = random.Random(1)
    for seed in range(150):
        size = (round(2 ** rng.uniform(0, 9)), round(2 ** rng.uniform(0, 9)))
        split = rng.random() < 0.85
        if hasattr(model[1].image_processor, "max_patches"):
            kwargs = {"crop_to_patches": split, "max_patches": rng.randint(1, 30)}
        else:
            kwargs = {"do_image_splitting": split, "size": {"longest_edge": rng.randint(60, 900)}}
        check(model, Chat([[write_scene(tmp_path / "a.png", size, seed)]], kwargs))


@models("tiny-command-a", "tiny-smolvlm", oracle.SMOLVLM)
def test_continuing_the_final_message(model):
    folder, processor = model
    messages = Chat([["Hello"], ["It is ", "a  "]]).messages(with_files=False)
    text = processor.apply_chat_template(messages, continue_final_message=True)
    got, _ = plan(folder, {"messages": messages, "continue_final_message": True})
    assert got["tokens"] == processor.tokenizer.encode(text, add_special_tokens=False)
