"""Token ids, tile pixels and positions against transformers. All must be exactly equal."""

import gzip
import json
import random
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import transformers as hf

import checkpoints
import oracle
from cluster import BUILD
from parity import HYBRID_MODELS, Chat
from scenes import write_scene
from text_sources import reference_files
from unpacking import tiles_of

PICTURE_MODELS = ["tiny-command-a", "tiny-smolvlm", oracle.SMOLVLM, oracle.SMOLVLM2]
PUBLISHED_SETTINGS = ["command-a-plus", "smolvlm-2.2b"]
ANY_SHAPE = [*HYBRID_MODELS, "real qwen3_5", "real minicpmv4_6", "real minicpmv4_7"]
SIZES = [(1, 1), (2, 3), (37, 41), (512, 512), (513, 511), (640, 480), (1920, 1080)]
SIZES += [(5000, 7), (3, 4001), (1, 700)]


def assemble_published(model_type, folder):
    """Published settings and template from TESSERA_REFERENCE_DATA, with Qwen3.5's vocabulary."""
    sources = [
        path.parent
        for path in reference_files("*processor_config.json")
        if json.loads((path.parent / "config.json").read_text())["model_type"] == model_type
    ]
    vocabularies = reference_files("qwen3.5/tokenizer*.json.gz")
    if not sources or not vocabularies:
        pytest.skip(f"TESSERA_REFERENCE_DATA has no {model_type} settings or Qwen3.5 tokenizer")
    shutil.copytree(sources[0], folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    folder.chmod(0o700)
    tokenizer = tokenizers.Tokenizer.from_buffer(gzip.decompress(vocabularies[0].read_bytes()))
    if model_type != "qwen3_5":
        added = {248078: "<image>", 248079: "</image>", 248088: "<slice>", 248089: "</slice>"}
        added |= {248090: "<image_id>", 248091: "</image_id>"}
        free = range(tokenizer.get_vocab_size(), 248092)
        tokenizer.add_special_tokens([added.get(i, f"<unused {i}>") for i in free])
    tokenizer.save(str(folder / "tokenizer.json"))
    if not (folder / "chat_template.jinja").exists():  # 4.7 borrows 4.6's
        template = next(sources[0].parent.rglob("chat_template.jinja"))
        shutil.copyfile(template, folder / template.name)


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    """A folder and its processor."""
    if request.param in PUBLISHED_SETTINGS:
        folder = tmp_path_factory.mktemp("model")
        shape = checkpoints.PUBLISHED[request.param]
        checkpoints.write_weightless(replace(shape, text=replace(shape.text, vocab=None)), folder)
    elif request.param.startswith("real "):
        folder = tmp_path_factory.mktemp("model")
        assemble_published(request.param.removeprefix("real "), folder)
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
        rows = [i for start, count, *_ in got["spans"] for i in range(start, start + count)]
        assert rows == [i for i, token in enumerate(ids) if token == processor.image_token_id]
        tiles = tiles_of(processor, wanted)
        assert [(*span[:1:-1], 3) for span in got["spans"]] == [tile.shape for tile in tiles]
        assert np.array_equal(pixels, np.concatenate([tile.flatten() for tile in tiles]))
    config = hf.AutoConfig.from_pretrained(folder)
    assert got["positions"] == oracle.positions(config, wanted).flatten().tolist()
    return len(got["spans"])


@models(*PICTURE_MODELS, *PUBLISHED_SETTINGS, *ANY_SHAPE, "tiny-llama", oracle.SMOLLM2)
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


@models(*ANY_SHAPE)
def test_pictures_of_any_shape(model, tmp_path):
    sizes = [(1, 1), (37, 41), (500, 500), (640, 480), (1920, 1080), (9, 1800), (3000, 15)]
    paths = [write_scene(tmp_path / f"{i}.jpg", size, i) for i, size in enumerate(sizes)]
    assert check(model, Chat([[*paths[:4], "\nWhich?"], ["That."], ["or", *paths[4:]]])) >= 7


@models("real qwen3_5", "real minicpmv4_6", "real minicpmv4_7")
def test_a_photograph_past_every_limit(model, tmp_path):
    path = write_scene(tmp_path / "large.jpg", (5200, 3300), 0)
    assert check(model, Chat([[path, "What is this?"]])) in (1, 9, 10)


def seeded_settings(processor, rng):
    if isinstance(processor, hf.Qwen3VLProcessor):
        least, most = sorted(round(2 ** rng.uniform(6, 17)) for _ in range(2))
        if rng.random() < 0.5:
            return {"min_pixels": least, "max_pixels": most}
        return {"size": {"shortest_edge": least, "longest_edge": most}}
    return {
        "max_slice_nums": rng.randint(1, 20),
        "scale_resolution": rng.randint(30, 300),
        "slice_mode": rng.random() < 0.9,
        "use_image_id": rng.random() < 0.5,
    }


def check_seeded_chats(model, folder, count):
    rng = random.Random(2)
    for seed in range(count):
        sizes = [[round(2 ** rng.uniform(2.5, 10)) for _ in range(2)] for _ in range(2)]
        first, second = (write_scene(folder / f"{i}.jpg", s, seed) for i, s in enumerate(sizes))
        between = rng.choice([[], ["and"], ["\n"]])
        check(model, Chat([[first, *between, second]], seeded_settings(model[1], rng)))


@models(*HYBRID_MODELS)
def test_seeded_shapes_and_settings(model, tmp_path):
    check_seeded_chats(model, tmp_path, 100)


@pytest.mark.parametrize("name", ["tiny-minicpm-4.6", "tiny-minicpm-4.7"])
def test_four_times_the_rows(name, tmp_path):
    folder = oracle.in_4x_mode(name, tmp_path / "model")
    check_seeded_chats((folder, oracle.load_processor(folder)), tmp_path, 30)


@models("tiny-command-a", "tiny-smolvlm", oracle.SMOLVLM, "real qwen3_5")
def test_continuing_the_final_message(model):
    folder, processor = model
    messages = Chat([["Hello"], ["It is ", "a  "]]).messages(with_files=False)
    text = processor.apply_chat_template(messages, continue_final_message=True)
    got, _ = plan(folder, {"messages": messages, "continue_final_message": True})
    assert got["tokens"] == processor.tokenizer.encode(text, add_special_tokens=False)
