"""Requests for rows to send, and tessera-loadtest to send them."""

import io
import json
import random
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

import vocabulary
from bench.run import tool
from cluster import Cluster, data_url

CHAT = "/v1/chat/completions"
# Each is one token, after a space, in the tokenizers of these checkpoints.
WORDS = [*vocabulary.WORDS.split(), *map(str, vocabulary.NUMBERS)]
STAGES = {
    "plan": "request_plan_time",
    "cut": "preprocess_time",
    "tile queue": "tile_queue_time",
    "encode": "encode_time",
    "worker queue": "request_queue_time",
    "prefill": "request_prefill_time",
}

Body = dict[str, Any]
Report = dict[str, Any]


def words(count: int, variety: int = len(WORDS)) -> str:
    """Different each time, so that no cache helps. `variety` is the number of distinct ones."""
    return "".join(f" {word}" for word in random.choices(WORDS[:variety], k=count))


def chat(content: str | list[Any], max_tokens: int, **fields: Any) -> Body:
    body = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
    return body | {"messages": [{"role": "user", "content": content}]} | fields


def count_tokens(cluster: Cluster, content: str | list[Any]) -> int:
    return int(cluster.call("/tokenize", {"messages": chat(content, 1)["messages"]})["count"])


def text_chats(
    cluster: Cluster, count: int, tokens: int, out: int, variety: int = len(WORDS), **fields: Any
) -> list[Body]:
    """Distinct chats whose prompts have that many tokens, the template's included."""
    length = max(4, tokens - count_tokens(cluster, " red") + 1)
    return [chat(words(length, variety), out, **fields) for _ in range(count)]


def photograph(width: int, height: int, seed: int = 0) -> bytes:
    """A JPEG of about two bits a pixel."""
    slope = np.linspace(40, 200, width)[:, None] * np.array([1, 0.8, 0.6])
    grain = np.random.default_rng(seed).integers(0, 16, (height, width, 1), np.uint8)
    file = io.BytesIO()
    Image.fromarray(slope.astype(np.uint8) + grain).save(file, "JPEG", quality=91)
    return file.getvalue()


def picture_part(jpeg: bytes) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(jpeg, "image/jpeg")}}


def load(cluster: Cluster, *flags: object) -> Report:
    """tessera-loadtest's report, with what the router's counters gained meanwhile."""
    before = cluster.metrics()
    done = tool("tessera-loadtest", cluster.url, "--output-json", "-", "--num-warmups", 0, *flags)
    after = cluster.metrics()

    def gained(name: str) -> float:
        return after[f"tessera_{name}"] - before[f"tessera_{name}"]

    def ratio(top: str, bottom: str) -> float:
        return gained(top) / max(gained(bottom), 1)

    return dict(json.loads(done.stdout)) | {
        "tiles": gained("encoder_tiles_total"),
        "tiles_a_batch": ratio("encoder_tiles_total", "encoder_batches_total"),
        "experts": ratio("experts_touched_total", "expert_blocks_total"),
        "stage_ms": {
            stage: 1e3 * ratio(f"{name}_seconds_sum", f"{name}_seconds_count")
            for stage, name in STAGES.items()
        },
    }


def replay(cluster: Cluster, bodies: Iterable[Body], clients: int = 1) -> Report:
    """Sends each once, in a closed loop."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(json.dumps(body) + "\n" for body in bodies)
        file.flush()
        return load(cluster, "--replay", file.name, "--concurrency", clients)


def picture_flags(size: str, clients: int, requests: int, out: int) -> list[object]:
    """Distinct JPEGs, each with a short question."""
    flags = ["--workload", "image", "--image-size", size, "--input-len", 8, "--max-tokens", out]
    return [*flags, "--concurrency", clients, "--num-prompts", requests]


def workload(report: Report) -> str:
    """What a figure must say of the requests that it came from."""
    text = f"{report['completed']} requests of {report['mean_input_tokens']:,.0f} tokens in"
    text += f" and {report['mean_output_tokens']:,.0f} out"
    experts = f", {report['experts']:.0f} experts a step over prefill and decode"
    return text + (experts if report["experts"] else "")
