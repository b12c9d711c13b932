"""What the tokenizer and template comparisons share: real files, awkward text and the drivers.

Real files come from the hub cache, and from the folder in TESSERA_REFERENCE_DATA if it is set.
"""

import os
import random
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

CHECKPOINTS = [
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]

FRAGMENTS = [
    *("the", "The", "QUICK", "camelCase", "HTTPServer", "naïve", "straße", "ǅemal", "İstanbul"),
    *("'s", "'T", "'re", "'LL", "'ſ", "don't", "’s", "_", "a_b", "x²", "½", "Ⅷ", "ⓐ", "🅰"),
    *("0", "12", "345", "6789", "1000000", "3.14", "١٢٣٤", "４２", "१२३४५"),
    *(" ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\x0b", "\x0c", "\x1c"),
    *("\x00", "\x04", "\x7f", "\x85", "\xa0", "\xad", "\u180e", "\u2028", "\u3000", "\ufeff"),
    *("\u200b", "\u200d", "\ufffd", "▁", "Ġ", "<0x41>", "\U0010ffff", "\ue000"),
    *(".", ",", "...", "?!", "/", "\\", '"', "<", ">", "<|", "|>", "{}", "-->", "$"),
    *("e\u0301", "\u0301", "a\u0315\u0300\u0323", "\u0338", "\u212b", "ﬁ", "\u0958", "\u0344"),
    *("日本語", "한국어", "\u1112\u1161\u11ab", "हिन्दी", "ภาษาไทย", "مرحبا", "Привет", "Ωμέγα"),
    *("😀", "👩\u200d👩\u200d👧", "🇫🇷", "❤\ufe0f", "𝔘𝔫𝔦", "𠀀"),
]
# Blocks that no recent Unicode version has changed, since the two sides know different versions.
BLOCKS = [(0, 0x52F), (0x900, 0x97F), (0x1E00, 0x206F), (0x3000, 0x30FF), (0xAC00, 0xAD00)]


def awkward_text(rng: random.Random, extra: list[str], most: int = 24) -> str:
    """Seeded text full of boundary cases, with some of `extra`, whole or cut."""

    def piece() -> str:
        roll = rng.random()
        if roll < 0.12 and extra:
            word = rng.choice(extra)
            return word if roll < 0.09 else word[: rng.randrange(len(word))]
        if roll < 0.25:
            return chr(rng.randint(*rng.choice(BLOCKS)))
        return rng.choice(FRAGMENTS) * (rng.randint(2, 40) if roll > 0.97 else 1)

    return "".join(piece() for _ in range(rng.randint(0, most)))


def reference_files(pattern: str) -> list[Path]:
    folder = os.environ.get("TESSERA_REFERENCE_DATA")
    return sorted(Path(folder).rglob(pattern)) if folder else []


def cached_file(checkpoint: str, name: str) -> Path:
    path = try_to_load_from_cache(checkpoint, name)
    if not isinstance(path, str):
        pytest.skip(f"needs `tessera pull {checkpoint}`")
    return Path(path)
