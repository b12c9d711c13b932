"""Seeded pictures: soft patches of colour under fine noise."""

from pathlib import Path

import numpy as np
from PIL import Image


def scene(size: tuple[int, int], seed: int) -> Image.Image:
    rng = np.random.default_rng(seed)
    # A tint of its own sets a picture apart even when averaged over all its patches.
    colours = (rng.uniform(0, 255, 3) + rng.normal(0, 70, (4, 4, 3))).clip(0, 255)
    soft = Image.fromarray(colours.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)
    noise = rng.integers(-25, 26, (size[1], size[0], 3), dtype=np.int16)
    return Image.fromarray((np.asarray(soft) + noise).clip(0, 255).astype(np.uint8))


def write_scene(path: Path, size: tuple[int, int], seed: int) -> Path:
    """The format follows from the path."""
    scene(size, seed).save(path)
    return path
