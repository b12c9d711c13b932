"""What transformers makes of a chat. Run as a script, it rewrites tests/fixtures/parity:

PYTHONPATH=tests/e2e python tests/reference/oracle.py [FIXTURE...]
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import pytest
import safetensors.torch
import torch
import transformers as hf
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from transformers.models.smolvlm import processing_smolvlm

import parity
from cluster import FIXTURES
from parity import Chat
from scenes import write_scene
from shapes.minicpm_v import crops

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

PICTURE_INPUTS = ["pixel_values", "image_grid_thw", "target_sizes", "mm_token_type_ids"]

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


def read_config(folder: Path) -> Any:
    """Skips the test if this release of transformers lacks the model."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] not in hf.CONFIG_MAPPING:
        pytest.skip(f"{config['model_type']} needs a later transformers than {hf.__version__}")
    return config


def is_text_only(folder: Path) -> bool:
    return "vision_config" not in read_config(folder)


def load_processor(folder: Path) -> Any:
    return (hf.AutoTokenizer if is_text_only(folder) else hf.AutoProcessor).from_pretrained(folder)


def load_model(folder: Path, dequantize: bool = False) -> Any:
    auto = hf.AutoModelForCausalLM if is_text_only(folder) else hf.AutoModelForImageTextToText
    padded = read_config(folder)["model_type"] == "minicpmv4_7"
    more = {"quantization_config": hf.FineGrainedFP8Config(dequantize=True)} if dequantize else {}
    model = auto.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False, ignore_mismatched_sizes=padded, **more
    )
    model.requires_grad_(False)
    if padded:  # transformers does not load a head with rows past the vocabulary
        head = safetensors.torch.load_file(folder / "model.safetensors")["lm_head.weight"]
        model.lm_head.weight.copy_(head[: model.lm_head.out_features])
    return model


def in_4x_mode(name: str, folder: Path) -> Path:
    """A copy of a MiniCPM-V fixture that skips the tower's first merge."""
    if name.endswith("4.6") and "minicpmv4_7" in hf.CONFIG_MAPPING:
        pytest.skip("in this mode, 4.6's crops are rounded as in transformers 5.17")
    shutil.copytree(FIXTURES / name, folder)
    for file in (folder / "config.json", folder / "processor_config.json"):
        file.write_text(file.read_text().replace('"16x"', '"4x"'))
    return folder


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


def positions(config: Any, inputs: Any) -> torch.Tensor:
    """Time, height and width for each token."""
    with torch.device("meta"):
        model = hf.AutoModel.from_config(config)
    ids = inputs["input_ids"]
    if "pixel_values" not in inputs or not hasattr(model, "get_rope_index"):
        return torch.arange(ids.shape[1])[:, None].expand(-1, 3)
    given = {key: inputs[key] for key in PICTURE_INPUTS[1:] if key in inputs}
    planes: torch.Tensor = model.get_rope_index(ids, **given)[0]
    return planes[:, 0].T


def prefill(model: Any, inputs: Any) -> Any:
    keys = ["input_ids", *(PICTURE_INPUTS if "pixel_values" in inputs else [])]
    given = {key: inputs[key].to(model.device) for key in keys if key in inputs}
    if model.config.model_type == "minicpmv4_6" and "pixel_values" in given:
        calls = crops(given["pixel_values"], given["target_sizes"])
        rows = torch.cat([model.model.get_image_features(*c).pooler_output[0] for c in calls])
        embeds = model.get_input_embeddings()(given["input_ids"])
        embeds[given["input_ids"] == model.config.image_token_id] = rows
        given = {"inputs_embeds": embeds}
    model.model.rope_deltas = None  # or a text would go on from the last picture's positions
    return model(**given, use_cache=True, logits_to_keep=1)


def feed(model: Any, before: Any, tokens: list[int]) -> Any:
    """Apart from the prompt, so that a generated placeholder is an ordinary token."""
    ids = torch.tensor([tokens], device=model.device)
    return model(input_ids=ids, past_key_values=before.past_key_values, use_cache=True)


def forced_logits(model: Any, inputs: Any, tokens: list[int]) -> torch.Tensor:
    """The logits from which each of `tokens` would have been drawn."""
    first = prefill(model, inputs)
    return torch.cat([first.logits[0, -1:], feed(model, first, tokens[:-1]).logits[0]]).float()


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
    """The steps take even the shortest chat past tiny-command-a's sliding window. One answer of
    the hybrid models is long enough to outgrow its pages, and so to be preempted."""
    model, processor = load_model(FIXTURES / name), load_processor(FIXTURES / name)
    chats = parity.tiny_chats(name)
    steps = {"one picture": 64} if name in parity.HYBRID_MODELS else {}
    return {key: greedy(model, processor, chat, steps.get(key, 20)) for key, chat in chats.items()}


def main() -> None:
    parity.STORED.mkdir(exist_ok=True)
    sizes = {
        "small.png": (31, 29),
        "other.png": (31, 29),
        "large.jpg": (61, 53),
        "wide.png": (90, 23),
        "broad.jpg": (450, 190),
        "tall.jpg": (210, 500),
    }
    for seed, (file, size) in enumerate(sizes.items()):
        write_scene(parity.STORED / file, size, seed)
    for name in sys.argv[1:] or parity.TINY_MODELS:
        lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in tiny_expected(name).items()]
        (parity.STORED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
