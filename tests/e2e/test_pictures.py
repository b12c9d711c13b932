"""Pictures as people send them: formats, spellings, the shapes of parts, and limits on size."""

import base64
import io
import json
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from api_tools import CHAT, COLOUR, LOOK, RED_BLUE, assert_refused
from cluster import FIXTURES, data_url, uncached
from colour_task import QUESTION, Picture

PNG = RED_BLUE.file()
URL, DIGITS = data_url(PNG), base64.b64encode(PNG).decode()
SCENE = Image.open(io.BytesIO(PNG))
LARGE = data_url(Picture("red", "blue", (900, 600), "JPEG").file())
GRIDS = ["tiny-command-a", "tiny-smolvlm", "tiny-minicpm-4.6"]


@pytest.fixture(scope="module")
def cluster(serve):
    return serve(COLOUR)


def part(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def chat(*parts, **fields):
    content = [*parts, {"type": "text", "text": QUESTION}]
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, **fields}


def answer(cluster, body):
    return cluster.call(CHAT, body)["choices"][0]["message"]["content"]


def saved(image, kind, **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def half_clear():
    image = SCENE.copy()
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"exif": exif}


ANIMATED = {"save_all": True, "append_images": [SCENE.rotate(90)]}
FILES = {
    "WebP": saved(SCENE, "WEBP"),
    "lossless WebP": saved(SCENE, "WEBP", lossless=True),
    "WebP with alpha": saved(half_clear(), "WEBP"),
    "animated WebP": saved(SCENE, "WEBP", **ANIMATED),
    "turned WebP": saved(SCENE, "WEBP", **turned()),
    "GIF": saved(SCENE, "GIF", interlace=False),
    "interlaced GIF": saved(SCENE, "GIF", interlace=True),
    "GIF with a clear colour": saved(SCENE.quantize(4), "GIF", transparency=1),
    "animated GIF": saved(SCENE, "GIF", **ANIMATED),
    "animated PNG": saved(SCENE, "PNG", **ANIMATED),
    "CMYK JPEG": saved(SCENE.convert("CMYK"), "JPEG"),
    "progressive JPEG": saved(SCENE, "JPEG", progressive=True),
    "JPEG of two pictures": saved(SCENE, "MPO", **ANIMATED),
    **{f"1x1 {k}": saved(SCENE.resize((1, 1)), k) for k in ("PNG", "JPEG", "WEBP", "GIF")},
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_rows_of_its_pixels(cluster, name):
    colours = Image.open(io.BytesIO(FILES[name])).convert("RGBA")
    pixels = Image.new("RGB", colours.size, "white")
    pixels.paste(colours, mask=colours)
    pixels = pixels.rotate(-90 if "turned" in name else 0)
    got, wanted, other = (
        cluster.post("/encode", chat(part(data_url(file, "image/wrong"))))
        for file in (FILES[name], saved(pixels, "PNG"), saved(pixels.point(lambda v: v ^ 1), "PNG"))
    )
    assert got.status == 200, got.text
    assert got.body == wanted.body != other.body


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1miaf", "HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif", "AVIF"),
        (b'\xef\xbb\xbf<?xml version="1.0"?>\n<!-- a -->\n<svg/>', "SVG"),
        (b"<!DOCTYPE html><html><svg/></html>", "HTML"),
        *((saved(SCENE, kind), kind) for kind in ("PDF", "BMP", "TIFF", "ICO")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_refused_by_name(cluster, file, name):
    reply = cluster.post(CHAT, chat(part(URL), part(data_url(file))))
    assert_refused(reply, 400, f"image 2: {name} is not supported")


@pytest.mark.parametrize("name", ["WebP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(cluster, name):
    reply = cluster.post(CHAT, chat(part(data_url(FILES[name][:-40]))))
    assert_refused(reply, 400, f"image 1: the {name} is truncated")


SPELLINGS = {
    "no subtype": f"data:image;base64,{DIGITS}",
    "spaces": f" data: image/png; base64, {DIGITS}\n",
    "parameters": f"data:image/png;name=a.png;base64;charset=utf-8,{DIGITS}",
    "no word base64": f"data:image/png,{DIGITS}",
    "escaped": f"data:image/png;base64,{quote(base64.encodebytes(PNG), safe='')}",
    "escaped bytes": f"data:image/png,{quote(PNG)}",
    "two headers": f"data:image/jpeg;base64,{URL}",
    "Python's bytes": f"data:image/png;base64,{DIGITS.encode()}",
    "no header": DIGITS,
}
PARTS = {
    **{name: part(url) for name, url in SPELLINGS.items()},
    "detail": part(URL, detail="high"),
    "nulls": {"type": "image_url", "image_url": {"url": URL, "detail": None}, "image": None},
    "Qwen": {"type": "image", "image": URL},
    "transformers": {"type": "image", "url": URL},
    "LangChain": {"type": "image", "base64": DIGITS, "mime_type": "image/png"},
    "Anthropic": {"type": "image", "source": {"type": "base64", "data": DIGITS}},
    "Responses": {"type": "input_image", "image_url": URL, "detail": "auto"},
}


@pytest.mark.parametrize("name", PARTS)
def test_a_picture_however_it_is_written(cluster, name):
    assert answer(cluster, chat(PARTS[name])) == LOOK.answer


def test_parts_with_no_picture_take_the_requests_images_in_order(cluster):
    bare, green = {"type": "image"}, Picture("green", "yellow").data_url()
    body = chat(bare, part(URL), images=[green])
    assert answer(cluster, body) == "I see green and yellow, then red and blue."
    assert_refused(cluster.post(CHAT, chat(bare, bare, images=[URL])), 400, "content[1].image")
    assert_refused(cluster.post(CHAT, chat(bare, images=[URL, URL])), 400, "images has 2")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (part("data:image/svg+xml;utf8,%3Csvg xmlns='a'/%3E"), "SVG is not supported"),
        (part("abcd" * 20), "image_url.url must be an http(s) URL or a data URL"),
        (part(URL, detail="fine"), "image_url.detail must be"),
        (part(URL, max_tiles=0), "image_url.max_tiles must be"),
        (part(URL, max_pixels=1000), "max_pixels is 1000, and this model's one tile is 32x32"),
        (part(URL, min_pixels=5000), "min_pixels is 5000"),
        (part(URL, min_pixels=2000, max_pixels=1500), "min_pixels is more than max_pixels"),
        ({"type": "image", "image": URL, "resized_width": 64}, "content[0].resized_width"),
        ({"type": "image", "image": 7}, "content[0].image must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_named(cluster, given, words):
    assert_refused(cluster.post(CHAT, chat(given)), 400, words)


def plans(cluster, *parts, **fields):
    """Each picture's tiles in the grid, and its pixels."""
    images = cluster.call("/tokenize", chat(*parts, **fields))["images"]
    grids = [image["grid"]["columns"] * image["grid"]["rows"] for image in images]
    return grids, [image["resized"]["width"] * image["resized"]["height"] for image in images]


@pytest.mark.parametrize("model", GRIDS)
def test_limits_take_tiles_from_a_grid(serve, model):
    cluster = serve(FIXTURES / model)
    [tiles], [pixels] = plans(cluster, part(LARGE))
    assert tiles > 2
    own = [{"detail": "low"}, {"max_tiles": tiles - 1}, {"max_pixels": pixels - 1}]
    own += [{"max_tiles": tiles, "min_pixels": pixels, "max_pixels": pixels}]
    grids, areas = plans(cluster, *(part(LARGE, **limits) for limits in own))
    assert grids[0] == 1 and grids[1] < tiles and areas[2] < pixels and grids[3] == tiles
    general = {"mm_processor_kwargs": {"max_tiles": 1}}
    assert plans(cluster, part(LARGE), part(LARGE, max_tiles=tiles), **general)[0] == [1, tiles]


def test_limits_resize_a_picture_that_is_one_tile(serve):
    cluster = serve(FIXTURES / "tiny-qwen3.5")
    wide = {"mm_processor_kwargs": {"min_pixels": 4096, "max_pixels": 1 << 20, "max_tiles": 1}}
    parts = [part(LARGE), part(LARGE, detail="low"), part(LARGE) | {"max_pixels": 1536}]
    parts += [part(URL, min_pixels=128 * 128), part(LARGE, detail="low", max_pixels=96 * 64)]
    _, areas = plans(cluster, *parts, **wide)
    assert areas == [896 * 608, 624 * 416, 48 * 32, 128 * 128, 96 * 64]


def test_a_tile_made_by_several_threads_is_named_by_all_of_its_pixels(serve):
    cluster, salt = serve(FIXTURES / "tiny-qwen3.5-moe"), uncached()
    pixels = np.random.default_rng(0).integers(0, 256, (640, 512, 3), np.uint8)

    def tiles_encoded(level):
        file = saved(Image.fromarray(pixels), "PNG", compress_level=level)
        body = chat(part(data_url(file), max_pixels=1 << 20), **salt)
        before = cluster.metrics()["tessera_encoder_tiles_total"]
        assert cluster.post("/encode", body).status == 200
        return cluster.metrics()["tessera_encoder_tiles_total"] - before

    assert [tiles_encoded(0), tiles_encoded(1)] == [1, 0]
    for row in 0, 320, 639:
        pixels[row, 7] ^= 1
        assert tiles_encoded(0) == 1


def test_tiles_that_are_sent_as_they_are_cut_keep_their_places(serve):
    cluster = serve(FIXTURES / "tiny-smolvlm")
    pixels = np.random.default_rng(0).integers(0, 256, (512, 512, 3), np.uint8)

    def rows(picture):
        size = {"size": {"longest_edge": len(picture)}}
        url = data_url(saved(Image.fromarray(picture), "PNG"))
        file = cluster.post("/encode", chat(part(url), mm_processor_kwargs=size)).body
        length = int.from_bytes(file[:8], "little")
        start, end = json.loads(file[8 : 8 + length])["image_features"]["data_offsets"]
        return file[8 + length :][start:end]

    whole = rows(pixels)
    sides = range(0, 512, 128)
    assert whole.startswith(
        b"".join(rows(pixels[y : y + 128, x : x + 128]) for y in sides for x in sides)
    )


def test_the_choices_of_a_request_share_its_pictures_with_no_cache(serve):
    cluster = serve(COLOUR, "--embedding-cache-bytes", 0, "--no-enable-prefix-caching")
    reply = cluster.call(CHAT, chat(part(URL), n=4))
    assert [choice["message"]["content"] for choice in reply["choices"]] == [LOOK.answer] * 4
    assert cluster.metrics()["tessera_embedding_cache_hits_total"] == 0
