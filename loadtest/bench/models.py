"""The checkpoints that rows are measured on, written by other processes while the card works."""

import json
import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch

import checkpoints
from checkpoints import PUBLISHED, TINY, TINY_FP8, Shape


@dataclass(frozen=True)
class Model:
    """Unless `finish` adds weights, it is served with dummy ones."""

    name: str
    shape: Shape
    tiny: Shape  # stands in for it in a rehearsal
    finish: Callable[[Shape, Path], None] | None = None  # changes the folder once it is written
    flags: tuple[str, ...] = ()


def add_weights(shape: Shape, folder: Path) -> None:
    """Noise, without ever building the model."""
    blueprint = shape.blueprint()
    with torch.device("meta"):
        model = blueprint.model_class(blueprint.config)
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).bfloat16() / 64
    tensors = {
        name: noise.repeat(-(-w.numel() // len(noise)))[: w.numel()].view(w.shape).clone()
        for name, w in model.named_parameters()
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def published(name: str, tiny: str = "tiny-qwen3.5") -> Model:
    return Model(name, PUBLISHED[name], (TINY | TINY_FP8)[tiny])


COMMAND_A = Model(
    "command-a-plus", checkpoints.cut(PUBLISHED["command-a-plus"], layers=4), TINY["tiny-command-a"]
)
QWEN_08B = published("qwen3.5-0.8b")
QWEN_4B = published("qwen3.5-4b")
QWEN_9B = published("qwen3.5-9b")
QWEN_27B = published("qwen3.5-27b")
QWEN_MOE = replace(
    published("qwen3.5-35b-a3b", "tiny-qwen3.5-moe"),
    flags=("--gpu-memory-utilization=0.98",),  # the default share of an H100 holds little else
)
MINICPM = published("minicpm-v-4.6", "tiny-minicpm-4.6")
SMOLVLM = published("smolvlm-2.2b", "tiny-smolvlm")
QWEN_27B_FP8 = published("qwen3.5-27b-fp8", "tiny-qwen3.5-fp8")
QWEN_08B_FILES = Model("qwen3.5-0.8b-files", QWEN_08B.shape, QWEN_08B.tiny, add_weights)
QWEN_4B_FILES = Model("qwen3.5-4b-files", QWEN_4B.shape, QWEN_4B.tiny, add_weights)


def write(model: Model, tiny: bool, folder: Path) -> Path:
    torch.set_num_threads(1)
    shape = model.tiny if tiny else model.shape
    checkpoints.write_weightless(shape, folder)
    if model.finish:
        model.finish(shape, folder)
    return folder


class Shelf:
    """Make it before CUDA is first used, since it forks."""

    def __init__(self, models: Iterable[Model], root: Path, tiny: bool) -> None:
        by_name = {model.name: model for model in models}
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(min(len(by_name) or 1, context.cpu_count()), context)
        self._folders = {
            name: self._pool.submit(write, model, tiny, root / name)
            for name, model in by_name.items()
        }

    def folder(self, model: Model) -> Path:
        return self._folders[model.name].result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def token_weights(folder: Path) -> tuple[int, int]:
    """The weights that one token is multiplied by: in the layers, and in the head."""
    text = json.loads((folder / "config.json").read_text())["text_config"]
    qwen = text["model_type"].startswith("qwen")
    heads = (3 if qwen else 2) * text["num_attention_heads"] + 2 * text["num_key_value_heads"]
    rows = 0
    for kind in text["layer_types"]:
        if kind == "linear_attention":
            values = text["linear_num_value_heads"]
            rows += (2 * text["linear_num_key_heads"] + 3 * values) * 128 + 2 * values
        else:
            rows += heads * text["head_dim"]
        mlps = text.get("num_experts_per_tok", 0) + text.get("num_shared_experts", 1)
        width = text.get("moe_intermediate_size") or text["intermediate_size"]
        rows += text.get("num_experts", 0) + 3 * mlps * width
    return rows * text["hidden_size"], text["vocab_size"] * text["hidden_size"]
