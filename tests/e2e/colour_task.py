"""What the colour models (tests/fixtures/colour*) are trained to do. Needs no PyTorch.

    QUESTION, no picture       I see no picture.
    QUESTION, one picture      I see red and blue.
    QUESTION, two pictures     I see red and blue, then green and green.
    count_question(6)          Counting 6 red 7 blue 8 red ... 131 blue.

A count puts the left colour after even numbers and the right one after odd numbers, or "none"
without a picture. It is 204 tokens or more, and a lost or repeated one changes its text. Each word,
number and punctuation mark of an answer is one token. Ask with temperature 0.
"""

import base64
import io
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 180, 50),
    "blue": (30, 60, 220),
    "yellow": (235, 225, 40),
    "purple": (170, 40, 200),
    "cyan": (40, 215, 225),
    "white": (240, 240, 240),
    "black": (20, 20, 20),
}
QUESTION = "What colours do you see?"
COUNT_STARTS = range(32)
COUNT_END = 131
# A size for each grid, with the tiles that it makes in `colour`. Any other size works too.
TILES_BY_SIZE = {
    (32, 32): 1,
    (21, 17): 1,
    (64, 30): 3,
    (27, 61): 3,
    (95, 31): 4,
    (30, 90): 4,
    (64, 64): 5,
    (160, 120): 5,
    (128, 24): 5,
    (25, 120): 5,
}


@dataclass(frozen=True)
class Picture:
    """Two noisy halves. Equal fields give equal bytes."""

    left: str
    right: str
    size: tuple[int, int] = (64, 64)
    format: str = "PNG"  # or "JPEG"
    seed: int = 0

    def file(self) -> bytes:
        width, height = self.size
        rng = np.random.default_rng(self.seed)
        pixels = rng.normal(0, rng.uniform(0, 30), (height, width, 3))
        pixels[:, : width // 2] += COLOURS[self.left]
        pixels[:, width // 2 :] += COLOURS[self.right]
        out = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(out, self.format)
        return out.getvalue()

    def data_url(self) -> str:
        return f"data:image/{self.format.lower()};base64,{base64.b64encode(self.file()).decode()}"


def random_picture(rng: random.Random) -> Picture:
    left, right = rng.choices(list(COLOURS), k=2)
    size = rng.choice(list(TILES_BY_SIZE))
    return Picture(left, right, size, rng.choice(["PNG", "JPEG"]), rng.getrandbits(32))


@dataclass(frozen=True)
class Task:
    """Up to two pictures to name, or up to one with the number that a count starts from."""

    pictures: Sequence[Picture] = ()
    count_from: int | None = None

    @property
    def question(self) -> str:
        return QUESTION if self.count_from is None else count_question(self.count_from)

    @property
    def answer(self) -> str:
        if self.count_from is None:
            seen = ", then ".join(f"{p.left} and {p.right}" for p in self.pictures)
            return f"I see {seen or 'no picture'}."
        sides = [(p.left, p.right) for p in self.pictures] or [("none", "none")]
        steps = (f" {n} {sides[0][n % 2]}" for n in range(self.count_from, COUNT_END + 1))
        return f"Counting{''.join(steps)}."

    def messages(self) -> list[dict[str, Any]]:
        """For /v1/chat/completions."""
        parts = [{"type": "image_url", "image_url": {"url": p.data_url()}} for p in self.pictures]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": self.question}]}]


def count_question(start: int) -> str:
    return f"Count from {start}."


def random_task(rng: random.Random, count_share: float = 0.2) -> Task:
    """A mix of text, one picture and two, of which `count_share` ask for the long answer."""
    counts = rng.random() < count_share
    n_pictures = rng.choice([0, 1, 1, 1, 1] if counts else [0, 1, 1, 1, 2, 2])
    pictures = [random_picture(rng) for _ in range(n_pictures)]
    return Task(pictures, rng.choice(COUNT_STARTS) if counts else None)
