"""What the tests of the caches share: each family's pictures, and replies with their logits."""

import io
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from api_tools import CHAT
from cluster import DEVICE, FIXTURES, Client, Cluster, data_url

STEPS = 4
FORCED = 40  # with random weights, a near tie could otherwise part two runs
# A hit may stop this far short of the end of what two prompts share.
GRAIN = 32
NO_PREFIXES = ["--no-enable-prefix-caching"]
NO_EMBEDDINGS = ["--embedding-cache-bytes", 0]
SMALL = ["--num-gpu-blocks-override", 512, "--max-num-seqs", 8, "--num-state-snapshots", 32]
# A size that is cut without scaling, and settings that make fewer rows of it.
PICTURES = {
    "tiny-command-a": ((96, 64), {"max_patches": 2}),
    "tiny-smolvlm": ((256, 256), {"size": {"longest_edge": 128}}),
    "tiny-qwen3.5": ((160, 128), {"max_pixels": 10000}),
    "tiny-qwen3.5-moe": ((320, 256), {"max_pixels": 40000}),
    "tiny-minicpm-4.6": ((336, 336), {"max_slice_nums": 2}),
    "tiny-minicpm-4.7": ((336, 336), {"max_slice_nums": 2}),
}


def pixels(size: tuple[int, int], seed: int) -> Any:
    """Blocks of random colour, which scaling does not wash out."""
    blocks = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    return np.array(Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST))


def png(array: Any, level: int = 1) -> dict[str, Any]:
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG", compress_level=level)
    return {"type": "image_url", "image_url": {"url": data_url(file.getvalue())}}


def numbers(count: int, seed: int) -> str:
    """One token each."""
    return "".join(f" {n}" for n in np.random.default_rng(seed).integers(0, 128, count))


def subject(model: str, seed: int) -> dict[str, Any]:
    """A picture, or some text for a model that takes none."""
    if model in PICTURES:
        return png(pixels(PICTURES[model][0], seed))
    return {"type": "text", "text": numbers(80, seed)}


def turn(role: str, *parts: str | dict[str, Any]) -> dict[str, Any]:
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "content": content}


def chat(*messages: dict[str, Any], **fields: object) -> dict[str, Any]:
    body = {"messages": list(messages), "max_tokens": STEPS, "temperature": 0, "ignore_eos": True}
    return body | {"logit_bias": {str(FORCED): 100}, "return_token_ids": True} | fields


def about(part: dict[str, Any], question: str = "What is it?", **fields: object) -> dict[str, Any]:
    return chat(turn("user", part, question), **fields)


def next_turn(body: dict[str, Any], question: str = "And then?") -> dict[str, Any]:
    later = [turn("assistant", "I see red."), turn("user", question)]
    return body | {"messages": body["messages"] + later}


def cached_tokens(client: Client, body: dict[str, Any]) -> int:
    return int(client.call(CHAT, body)["usage"]["prompt_tokens_details"]["cached_tokens"])


@contextmanager
def counting(client: Client) -> Iterator[dict[str, float]]:
    """After the block, ["x"] is how much tessera_x or tessera_x_total grew in it."""
    before, grown = client.metrics(), dict[str, float]()
    yield grown
    for name, value in client.metrics().items():
        grown[name.removeprefix("tessera_").removesuffix("_total")] = value - before.get(name, 0)


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[int]
    cached: int
    logits: Any

    def agrees_with(self, other: "Answer") -> bool:
        """Within the parity limits."""
        if self.tokens != other.tokens:
            return False
        if DEVICE == "cpu":  # so that logprobs are within 0.01
            return bool(np.abs(self.logits - other.logits).max() <= 0.005)
        lengths = np.linalg.norm(self.logits, axis=-1) * np.linalg.norm(other.logits, axis=-1)
        return bool(((self.logits * other.logits).sum(-1) / lengths).min() >= 0.996)

    def covers(self, length: int) -> bool:
        """Whether about that many tokens were cached. The last is always computed."""
        return 0 < self.cached < len(self.prompt) and length - GRAIN <= self.cached <= length


class Server(Cluster):
    """A tiny model's cluster that keeps logits. `check` compares them with those of `cold`."""

    def __init__(
        self, model: str, folder: Path, *flags: object, cold: "Server | None" = None
    ) -> None:
        patient = ["--heartbeat-timeout", 600]
        super().__init__(FIXTURES / model, "--logits-dir", folder, *patient, *SMALL, *flags)
        self.model, self.folder, self.cold = model, folder, cold
        self._known: dict[str, Answer] = {}

    def ask(self, body: dict[str, Any]) -> Answer:
        name = uuid.uuid4().hex
        reply = self.post(CHAT, body, {"X-Request-Id": name})
        assert reply.status == 200, reply.text
        whole = reply.json()
        tokens = whole["choices"][0]["token_ids"]
        logits = np.fromfile(self.folder / f"{name}.f32", np.float32).reshape(len(tokens), -1)
        cached = whole["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Answer(whole["prompt_token_ids"], tokens, cached, logits)

    def reference(self, body: dict[str, Any]) -> Answer:
        key = json.dumps(body)
        if key not in self._known:
            self._known[key] = self.ask(body)
            assert self._known[key].cached == 0
        return self._known[key]

    def check(self, body: dict[str, Any]) -> Answer:
        assert self.cold
        answer = self.ask(body)
        assert answer.agrees_with(self.cold.reference(body)), f"with {answer.cached} cached"
        return answer

    def picture_rows(self, answer: Answer) -> range:
        """From the prompt's first placeholder to its last."""
        config = json.loads((FIXTURES / self.model / "config.json").read_text())
        places = [i for i, token in enumerate(answer.prompt) if token == config["image_token_id"]]
        return range(places[0], places[-1] + 1)

    def tiles(self, body: dict[str, Any]) -> int:
        return int(self.call("/tokenize", body)["tiles"])
