"""Chats, and the comparison of a cluster's logprobs with those that transformers gave for them.

tests/reference makes the expected values, live or into tests/fixtures/parity.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster import FIXTURES, Client, Cluster, data_url, uncached

LIMIT = 0.01
TOP = 5
STORED = FIXTURES / "parity"
HYBRID_MODELS = ["tiny-qwen3.5", "tiny-qwen3.5-moe", "tiny-minicpm-4.6", "tiny-minicpm-4.7"]
TINY_MODELS = ["tiny-command-a", "tiny-smolvlm", "tiny-llama", *HYBRID_MODELS]

Part = str | Path


@dataclass(frozen=True)
class Chat:
    """Turns of the user and the assistant in alternation, made of text and image files."""

    turns: Sequence[Sequence[Part]]
    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def pictures(self) -> list[Path]:
        return [part for turn in self.turns for part in turn if isinstance(part, Path)]

    def messages(self, with_files: bool) -> list[dict[str, Any]]:
        def spell(part: Part) -> dict[str, Any]:
            if isinstance(part, str):
                return {"type": "text", "text": part}
            if with_files:
                return {"type": "image_url", "image_url": {"url": data_url(part.read_bytes())}}
            return {"type": "image"}

        return [
            {"role": ("user", "assistant")[i % 2], "content": [spell(part) for part in turn]}
            for i, turn in enumerate(self.turns)
        ]

    def greedy_request(self, steps: int) -> dict[str, Any]:
        return {
            "messages": self.messages(with_files=True),
            "mm_processor_kwargs": self.processor_kwargs,
            "max_tokens": steps,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            **uncached(),
        }


def text_chats(long_words: int) -> dict[str, Chat]:
    numbers = " ".join(str(i * i % 127) for i in range(long_words))
    return {
        "short text": Chat([["What is red?"]]),
        "long text": Chat([[f"Count from {numbers}"]]),
        "three turns": Chat([["Grüße, 世界!"], ["I see no picture."], ["And then?"]]),
    }


def picture_chats(small: Path, large: Path, wide: Path) -> dict[str, Chat]:
    return {
        "one picture": Chat([["See this:", small, "What is it?"]]),
        "large picture": Chat([[large, "What is on the left?"]]),
        "two pictures": Chat([[wide, "And"], ["Yes?"], [large, "What do you see?"]]),
    }


def tiny_chats(model: str, first: str = "small.png") -> dict[str, Chat]:
    others = ["tall.jpg", "broad.jpg"] if model in HYBRID_MODELS else ["large.jpg", "wide.png"]
    pictures = picture_chats(*(STORED / file for file in [first, *others]))
    return text_chats(150) | ({} if model == "tiny-llama" else pictures)


def logprob_error(client: Client, chat: Chat, expected: Mapping[str, Any]) -> float:
    """The largest difference over every step's likeliest tokens; infinite if a token differs."""
    request = chat.greedy_request(len(expected["tokens"])) | {"logprobs": True, "top_logprobs": TOP}
    reply = client.call("/v1/chat/completions", request)
    assert reply["prompt_token_ids"] == expected["prompt"]
    choice = reply["choices"][0]
    if choice["token_ids"] != expected["tokens"]:
        return float("inf")
    errors = []
    for step, wanted in zip(choice["logprobs"]["content"], expected["logprobs"], strict=True):
        got = [entry["logprob"] for entry in [step, *step["top_logprobs"]]]
        errors += [abs(a - b) for a, b in zip(got, [wanted[0], *wanted], strict=True)]
    return float(max(error if error == error else float("inf") for error in errors))


def check(client: Client, chats: Mapping[str, Chat], expected: Mapping[str, Any]) -> float:
    """Sends each chat alone, then all at once. Returns the largest error."""

    def error(name: str) -> float:
        return logprob_error(client, chats[name], expected[name])

    errors = {f"{name}, alone": error(name) for name in chats}
    with ThreadPoolExecutor(len(chats)) as pool:
        errors |= zip((f"{name}, mixed" for name in chats), pool.map(error, chats), strict=True)
    assert all(value <= LIMIT for value in errors.values()), errors
    return max(errors.values())


def step_budgets(expected: Mapping[str, Any]) -> list[int]:
    """Token budgets that end a chunk at the start of a picture, inside a tile and at its end."""
    if "one picture" not in expected:
        return [1, 7, 2048]
    start, end = expected["one picture"]["picture_rows"]
    # While the rows are on their way, the text before them may go as a chunk of its own.
    return sorted({1, start, start + 5, end - start, end, 2048})


def check_tiny(model: str, expected: Mapping[str, Any]) -> float:
    errors = []
    for budget in step_budgets(expected):
        with Cluster(FIXTURES / model, "--max-num-batched-tokens", budget) as cluster:
            errors.append(check(cluster, tiny_chats(model), expected))
    return max(errors)
