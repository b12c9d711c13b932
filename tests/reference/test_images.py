"""Decoding against Pillow, and resizing against torchvision. Both must be exactly equal.

TESSERA_TEST_IMAGES may name a folder of more files. As in PngSuite, those whose names begin with x
are damaged.
"""

import io
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision.transforms.v2 import InterpolationMode, functional

from cluster import BUILD
from scenes import scene


def run_tool(*args):
    tool = BUILD / "tests/tools/router/picture"
    return subprocess.run([tool, *map(str, args)], capture_output=True)


def ours(*args):
    done = run_tool(*args)
    assert done.returncode == 0, (args, done.stderr)
    return np.asarray(Image.open(io.BytesIO(done.stdout)))


def pillows(path):
    """Upright and on white. Pillow would clip 16-bit grey where we keep its high byte."""
    image = ImageOps.exif_transpose(Image.open(path))
    key = image.info.get("transparency")
    if image.mode == "I;16":
        grey = np.asarray(image)
        image = Image.fromarray(np.where(grey == key, 255, grey >> 8).astype(np.uint8))
    elif image.mode == "L" and path.suffix == ".png" and key is not None:
        # Pillow widens samples of fewer than 8 bits, but not the transparent one.
        image.info["transparency"] = key * (255 // (2 ** path.read_bytes()[24] - 1))
    colours = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(colours, mask=colours)
    return np.asarray(white)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpeg(mode, subsampling, progressive, tmp_path):
    path = tmp_path / "a.jpg"
    image = scene((131, 77), 0)
    if mode == "CMYK":
        image = Image.merge(mode, [*image.split(), scene(image.size, 1).convert("L")])
    image.convert(mode).save(path, subsampling=subsampling, progressive=progressive)
    assert np.array_equal(ours(path), pillows(path))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_png(mode, tmp_path):
    image = scene((131, 77), 0)
    image.putalpha(scene(image.size, 1).convert("L"))
    image.convert(mode).save(tmp_path / "a.png")
    assert np.array_equal(ours(tmp_path / "a.png"), pillows(tmp_path / "a.png"))


@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
@pytest.mark.parametrize(
    ("name", "setting"), [("a.webp", "lossless"), ("a.webp", "exact"), ("a.gif", "interlace")]
)
def test_webp_and_gif(name, setting, mode, frames, tmp_path):
    image = scene((131, 77), 0)
    # Clear at the edges, so that an animation's first frame is smaller than its canvas.
    image.putalpha(ImageOps.expand(scene((111, 57), 1).convert("L"), 10))
    first, *rest = (image.convert(mode).rotate(180 * i) for i in range(frames))
    for value in False, True:
        first.save(tmp_path / name, save_all=True, append_images=rest, **{setting: value})
        assert np.array_equal(ours(tmp_path / name), pillows(tmp_path / name))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation(orientation, name, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    scene((131, 77), 0).save(tmp_path / name, exif=exif)
    assert np.array_equal(ours(tmp_path / name), pillows(tmp_path / name))


def test_a_folder_of_files():
    folder = os.environ.get("TESSERA_TEST_IMAGES") or pytest.skip("TESSERA_TEST_IMAGES is not set")
    paths = [
        path for path in Path(folder).rglob("*") if path.suffix in (".png", ".jpg", ".gif", ".webp")
    ]
    damaged = [path for path in paths if path.name.startswith("x")]
    sound = [path for path in paths if path not in damaged]
    assert sound
    assert [path.name for path in damaged if run_tool(path).returncode != 1] == []
    assert [path.name for path in sound if not np.array_equal(ours(path), pillows(path))] == []
    print(f"{len(sound)} files equal, {len(damaged)} refused")


@pytest.mark.parametrize(("number", "name"), [(1, "LANCZOS"), (2, "BILINEAR"), (3, "BICUBIC")])
def test_resizing(number, name, tmp_path):
    rng = random.Random(number)
    for seed in range(100):
        width, height, to_width, to_height = (round(2 ** rng.uniform(0, 10)) for _ in range(4))
        pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
        image = Image.fromarray(pixels)
        image.save(tmp_path / "a.png", compress_level=0)
        wanted = functional.resize(
            functional.pil_to_tensor(image), [to_height, to_width], InterpolationMode[name]
        )
        got = ours(tmp_path / "a.png", to_width, to_height, number)
        assert np.array_equal(got, wanted.movedim(0, -1).numpy()), (image.size, got.shape)
