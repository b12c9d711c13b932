"""What transformers makes of a chat. Run as a script, it rewrites tests/fixtures/parity:

PYTHONPATH=tests/e2e python tests/reference/oracle.py
"""

import json
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers as hf
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from transformers.models.smolvlm import processing_smolvlm

import parity
from cluster import FIXTURES
from parity import Chat
from scenes import write_scene

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# SmolVLMProcessor insists on this package, which it only calls for video.
processing_smolvlm.num2words = str


def folder_of(model: str) -> Path:
    """A fixture, or a published checkpoint in the hub cache. Skips the test if it is not there."""
    if "/" not in model:
        return FIXTURES / model
    config = try_to_load_from_cache(model, "config.json")
    if not isinstance(config, str):
        pytest.skip(f"run `tessera pull {model}` first")
    return Path(config).parent


def is_text_only(folder: Path) -> bool:
    return "vision_config" not in json.loads((folder / "config.json").read_text())


def load_processor(folder: Path) -> Any:
    return (hf.AutoTokenizer if is_text_only(folder) else hf.AutoProcessor).from_pretrained(folder)


def load_model(folder: Path) -> Any:
    auto = hf.AutoModelForCausalLM if is_text_only(folder) else hf.AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def process(processor: Any, chat: Chat, **image_settings: Any) -> Any:
    """The model's inputs. The template has written any BOS, so the tokenizer adds none."""
    messages = chat.messages(with_files=False)
    settings: dict[str, Any] = {"add_special_tokens": False, "return_tensors": "pt"}
    if not hasattr(processor, "image_processor"):
        messages = [m | {"content": "\n".join(p["text"] for p in m["content"])} for m in messages]
    elif chat.pictures:
        images = [Image.open(path) for path in chat.pictures]
        settings |= {"images": [images], **chat.processor_kwargs, **image_settings}
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=[text], **settings)


def prefill(model: Any, inputs: Any) -> Any:
    given = {"input_ids": inputs["input_ids"].to(model.device)}
    if "pixel_values" in inputs:
        given["pixel_values"] = inputs["pixel_values"].to(model.device, model.dtype)
    return model(**given, use_cache=True, logits_to_keep=1)


def feed(model: Any, before: Any, tokens: list[int]) -> Any:
    """Apart from the prompt, so that a generated placeholder is an ordinary token."""
    ids = torch.tensor([tokens], device=model.device)
    return model(input_ids=ids, past_key_values=before.past_key_values, use_cache=True)


def forced_logits(model: Any, inputs: Any, tokens: list[int]) -> torch.Tensor:
    """The logits from which each of `tokens` would have been drawn."""
    first = prefill(model, inputs)
    return torch.cat([first.logits[0], feed(model, first, tokens[:-1]).logits[0]]).float()


def greedy(model: Any, processor: Any, chat: Chat, steps: int) -> dict[str, Any]:
    """The expected values that parity.logprob_error takes."""
    inputs = process(processor, chat)
    expected = {"prompt": inputs["input_ids"][0].tolist(), "tokens": [], "logprobs": []}
    if chat.pictures:
        rows = (inputs["input_ids"][0] == model.config.image_token_id).nonzero()
        expected["picture_rows"] = [int(rows[0]), int(rows[-1]) + 1]
    out = prefill(model, inputs)
    for _ in range(steps):
        top = out.logits[0, -1].log_softmax(-1).topk(parity.TOP)
        expected["tokens"].append(int(top.indices[0]))
        expected["logprobs"].append([round(value, 5) for value in top.values.tolist()])
        out = feed(model, out, expected["tokens"][-1:])
    return expected


def tiny_expected(name: str) -> dict[str, Any]:
    """The steps take even the shortest chat past tiny-command-a's sliding window."""
    model, processor = load_model(FIXTURES / name), load_processor(FIXTURES / name)
    chats = parity.tiny_chats(name)
    return {title: greedy(model, processor, chat, steps=20) for title, chat in chats.items()}


def main() -> None:
    parity.STORED.mkdir(exist_ok=True)
    sizes = {
        "small.png": (31, 29),
        "other.png": (31, 29),
        "large.jpg": (61, 53),
        "wide.png": (90, 23),
    }
    for seed, (file, size) in enumerate(sizes.items()):
        write_scene(parity.STORED / file, size, seed)
    for name in parity.TINY_MODELS:
        lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in tiny_expected(name).items()]
        (parity.STORED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
