"""What structured output costs in decoding, on the model whose steps are shortest."""

import json
import random
import string
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers

from bench import models
from bench.figures import Figure
from bench.run import Row, Run, Server
from bench.traffic import chat, replay, words, workload
from checkpoints import Shape

REQUESTS_BY_CLIENTS = {1: 2, 64: 64}
# Characters, and what may come before them. The weights are about those of Qwen3.5's vocabulary.
TOKEN_KINDS = {
    (string.ascii_lowercase, ("", " ", " ", "A", " T")): 42,
    ("".join(map(chr, range(0x4E00, 0x5600))), ("",)): 22,
    ("абвгдежзиклмнопрстуфاَبتسعفقلمنหกนมยร가나다이는", ("", " ")): 26,
    (string.ascii_letters, tuple("._(-/,=")): 8,
    ('"\n\\<>{}[](),:; ', ("", " ")): 2,
}


def vary_tokens(shape: Shape, folder: Path) -> None:
    """The made-up words that fill the vocabulary are all alike, which would flatter the masks."""
    file = json.loads((folder / "tokenizer.json").read_text())
    vocab, rng = file["model"]["vocab"], random.Random(0)
    speller = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    kinds, weights = list(TOKEN_KINDS), list(TOKEN_KINDS.values())
    for filler in [piece for piece in vocab if piece.startswith("Ġz")]:
        (letters, leads), piece = rng.choices(kinds, weights)[0], filler
        while piece in vocab:
            length = rng.randint(1, 4 if len(letters) > 100 else 10)
            text = rng.choice(leads) + "".join(rng.choices(letters, k=length))
            piece = speller.pre_tokenize_str(text)[0][0]
        vocab[piece] = vocab.pop(filler)
    (folder / "tokenizer.json").write_text(json.dumps(file))


def records(name: str) -> dict[str, Any]:
    """A list that outlasts the answer."""
    fields = {
        name: {"type": "string", "maxLength": 60},
        "colour": {"enum": ["red", "green", "blue"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 500},
        "day": {"type": "string", "format": "date"},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 200}, {"type": "null"}]},
    }
    item = {"type": "object", "properties": fields, "required": list(fields)}
    named = {"name": "records", "schema": {"type": "array", "items": item, "minItems": 1000}}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def measure(run: Run) -> Iterator[Figure]:
    def pace(clients: int, demands: list[dict[str, Any]]) -> tuple[float, str]:
        bodies = [chat(words(32), run.size(256), temperature=1, **fields) for fields in demands]
        report = replay(run.cluster, bodies, clients)
        return report["tpot_ms"]["p50"], workload(report)

    for clients, requests in REQUESTS_BY_CLIENTS.items():
        count = run.size(requests)
        shared, own = [records("name")] * count, [records(f"{clients}-{i}") for i in range(count)]
        pace(clients, shared)  # warms up
        usual, _ = pace(clients, [{}] * count)
        for what, demands in (("one schema", shared), ("a new schema each", own)):
            ms, note = pace(clients, demands)
            note = f"{ms:.2f} ms a token against {usual:.2f}; median of {note}"
            yield Figure(
                f"of the usual speed, {what}, {clients} at once",
                100 * usual / ms,
                "%",
                note,
                least=90,
            )


MODEL = replace(models.QWEN_08B, name="qwen3.5-0.8b-varied", finish=vary_tokens)
ROWS = [Row("structured/qwen3.5-0.8b", measure, Server(MODEL))]
