"""Seeded checkpoints of any shape, saved by transformers.

checkpoints.py tiny-qwen3.5               rewrites a tiny one in tests/fixtures
checkpoints.py command-a-plus DIR --layers 4 --experts 16
checkpoints.py command-a-plus DIR --layers 4 --no-weights     for --load-format dummy
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers as hf

from shapes.command_a import CommandA
from shapes.common import Blueprint, Text, Tower
from shapes.fp8 import COMMAND_A_CHANNELS, QWEN_BLOCKS, Fp8
from shapes.minicpm_v import MiniCPMV
from shapes.qwen3_5 import Hybrid, Qwen35
from shapes.smolvlm import Llama, SmolVLM

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"

Shape = CommandA | SmolVLM | Llama | Qwen35 | MiniCPMV

TINY: dict[str, Shape] = {
    "tiny-command-a": CommandA(
        Text(layers=4, hidden=64, heads=4, kv_heads=2, head_dim=64, mlp=32, theta=50000.0),
        Tower(layers=2, width=144, heads=2, mlp=88, tile=32, patch=4, fold=2),
        experts=8,
        top_k=6,
        shared=2,
        window=24,
        projector=96,
    ),
    # Like the 2.2B's, this tile is no multiple of its patch.
    "tiny-smolvlm": SmolVLM(
        Text(layers=2, hidden=96, heads=3, kv_heads=1, head_dim=64, mlp=136, theta=100000.0),
        Tower(layers=2, width=64, heads=1, mlp=104, tile=128, patch=14, fold=3),
        longest_edge=256,
    ),
    "tiny-llama": Llama(
        Text(layers=2, hidden=64, heads=2, kv_heads=1, head_dim=128, mlp=104, theta=10000.0)
    ),
    "tiny-qwen3.5": Qwen35(
        Hybrid(4, 64, heads=4, kv_heads=2, mlp=104, key_heads=2, value_heads=4, tied=True),
        Tower(layers=2, width=144, heads=2, mlp=88, tile=56, patch=8, fold=2),
        rows=(6, 120),
    ),
    "tiny-qwen3.5-moe": Qwen35(
        Hybrid(4, 64, 2, 1, mlp=32, key_heads=2, value_heads=6, experts=8, top_k=4),
        Tower(layers=2, width=64, heads=1, mlp=104, tile=192, patch=16, fold=2),
        rows=(6, 120),
    ),
    "tiny-minicpm-4.6": MiniCPMV(
        Hybrid(4, 64, heads=2, kv_heads=1, mlp=104, key_heads=1, value_heads=1, tied=True),
        Tower(layers=3, width=72, heads=1, mlp=56, tile=168, patch=14, fold=4),
        merge_after=1,
    ),
    "tiny-minicpm-4.7": MiniCPMV(
        Hybrid(4, 64, 2, 1, mlp=32, key_heads=1, value_heads=2, experts=8, top_k=4),
        Tower(layers=2, width=64, heads=1, mlp=56, tile=168, patch=14, fold=4),
        merge_after=0,
        canvas=True,
    ),
}


def in_fp8(shape: Any, **text: int) -> Shape:
    """In its family's published form, and with these other sizes."""
    form = COMMAND_A_CHANNELS if isinstance(shape, CommandA) else QWEN_BLOCKS
    changed: Shape = replace(shape, text=replace(shape.text, **text), fp8=form)
    return changed


# Too large for fixtures. Three blocks do not split evenly between two ranks. A tied stack
# is too unsteady for a GPU's FP8 activations, which would cost transformers a cosine of 0.98 too.
TINY_FP8 = {
    "tiny-command-a-fp8": in_fp8(TINY["tiny-command-a"], mlp=48),
    "tiny-qwen3.5-fp8": in_fp8(TINY["tiny-qwen3.5"], hidden=256, mlp=384, tied=False),
    "tiny-qwen3.5-moe-fp8": in_fp8(TINY["tiny-qwen3.5-moe"], hidden=256, mlp=256),
}

QWEN: dict[str, Any] = {"vocab": 248320, "context": 262144, "key_heads": 16}
QWEN_SMALLEST = Hybrid(24, 1024, 8, 2, mlp=3584, value_heads=16, tied=True, **QWEN)
QWEN_TOWER = Tower(27, 1152, 16, mlp=4304, tile=768, patch=16, fold=2)

PUBLISHED: dict[str, Shape] = {
    "command-a-plus": CommandA(
        Text(32, 4096, 128, 8, 128, mlp=4096, theta=50000.0, vocab=262144, context=131072),
        Tower(27, 1152, 16, mlp=4304, tile=512, patch=16, fold=2),
        experts=128,
        top_k=8,
        shared=4,
        window=4096,
        projector=12288,
    ),
    "smolvlm-256m": SmolVLM(
        Text(30, 576, 9, 3, 64, mlp=1536, theta=100000.0, vocab=49280, context=8192),
        Tower(12, 768, 12, mlp=3072, tile=512, patch=16, fold=4),
        longest_edge=2048,
    ),
    "smolvlm-2.2b": SmolVLM(
        Text(24, 2048, 32, 32, 64, mlp=8192, theta=130000.0, vocab=49280, context=8192),
        Tower(27, 1152, 16, mlp=4304, tile=384, patch=14, fold=3),
        longest_edge=1536,
    ),
    "qwen3.5-0.8b": Qwen35(
        QWEN_SMALLEST, replace(QWEN_TOWER, layers=12, width=768, heads=12, mlp=3072)
    ),
    "qwen3.5-4b": Qwen35(
        Hybrid(32, 2560, 16, 4, mlp=9216, value_heads=32, tied=True, **QWEN),
        replace(QWEN_TOWER, layers=24, width=1024, mlp=4096),
    ),
    "qwen3.5-9b": Qwen35(Hybrid(32, 4096, 16, 4, mlp=12288, value_heads=32, **QWEN), QWEN_TOWER),
    "qwen3.5-27b": Qwen35(Hybrid(64, 5120, 24, 4, mlp=17408, value_heads=48, **QWEN), QWEN_TOWER),
    "qwen3.5-35b-a3b": Qwen35(
        Hybrid(40, 2048, 16, 2, mlp=512, value_heads=32, experts=256, top_k=8, **QWEN), QWEN_TOWER
    ),
    "minicpm-v-4.6": MiniCPMV(
        replace(QWEN_SMALLEST, vocab=248094),
        Tower(27, 1152, 16, mlp=4304, tile=448, patch=14, fold=4),
        merge_after=6,
    ),
}
PUBLISHED |= {
    f"{name}-fp8": in_fp8(PUBLISHED[name])
    for name in ("command-a-plus", "qwen3.5-27b", "qwen3.5-35b-a3b")
}


def cut(shape: Shape, layers: int | None = None, experts: int | None = None) -> Shape:
    """The same widths with fewer text layers or routed experts."""
    if layers:
        text: Any = replace(shape.text, layers=layers)
        shape = replace(shape, text=text)
    if experts and isinstance(shape, CommandA):
        shape = replace(shape, experts=experts)
    if experts and isinstance(shape, Qwen35 | MiniCPMV) and shape.text.experts:
        shape = replace(shape, text=replace(shape.text, experts=experts))
    return shape


# A matrix's entries have a deviation of gain / sqrt(inputs); the first match counts. Attention is
# sharp enough for positions to matter. Routed experts are small beside the residual stream, as in a
# trained model, so that a near tie between two of them does not decide the logits.
GAINS = {
    "experts.down_proj": 0.4,
    "q_proj": 1.5,
    "out_proj": 0.5,
    "fc2": 0.5,
    "embed_tokens": 2.0,
    "lm_head": 2.0,
}


# These stay float32 in a bfloat16 checkpoint.
FLOAT32 = ("A_log", "linear_attn.norm.weight")


def norm_offset(module: Any) -> int:
    """What a norm adds to its weight before multiplying."""
    return int(type(module).__name__ in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"))


def seed_weight(model: Any, name: str, weight: torch.Tensor, generator: torch.Generator) -> None:
    if name.endswith("bias"):
        weight.normal_(0, 0.1, generator=generator)
    elif name.endswith("A_log"):
        # From heads that remember hundreds of tokens to heads that remember one.
        weight.normal_(0, 0.2, generator=generator)
        weight += torch.linspace(-6, 0, len(weight), device=weight.device)
    elif weight.ndim == 1:
        offset = norm_offset(model.get_submodule(name.removesuffix(".weight")))
        weight.normal_((2 if "q_norm" in name else 1) - offset, 0.2, generator=generator)
    elif "position_embedding" in name or "pos_embed" in name:
        weight.normal_(0, 0.3, generator=generator)
    elif "embed_tokens" in name and weight is not model.lm_head.weight:
        weight.normal_(0, 2, generator=generator)  # steadies a deep stack
    else:
        inputs = weight[0].numel() if "patch_embed" in name else weight.shape[-1]
        gain = next((g for part, g in GAINS.items() if f".{part}" in f".{name}"), 1.0)
        weight.normal_(0, gain / inputs**0.5, generator=generator)


def cast_weights(model: Any, dtype: torch.dtype) -> None:
    """Unlike model.to, leaves the RoPE frequencies alone."""
    for name, weight in model.named_parameters():
        if not name.endswith(FLOAT32):
            weight.data = weight.data.to(dtype)


def seeded_model(blueprint: Blueprint, device: str = "cpu", seed: int = 0) -> Any:
    """A float32 model whose weights a bfloat16 checkpoint holds exactly."""
    with torch.device(device):
        model = blueprint.model_class(blueprint.config).eval().requires_grad_(False)
    generator = torch.Generator(device).manual_seed(seed)
    for name, weight in model.named_parameters():
        seed_weight(model, name, weight, generator)
    cast_weights(model, torch.bfloat16)
    cast_weights(model, torch.float32)
    return model


def save(blueprint: Blueprint, model: Any, folder: Path, dtype: torch.dtype) -> None:
    cast_weights(model, dtype)
    model.save_pretrained(folder, save_original_format=not blueprint.stacked_experts)
    cast_weights(model, torch.float32)
    blueprint.processor.save_pretrained(folder)


def declare_fp8(form: Fp8, folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": form.config()}))


def quantize(form: Fp8, model: Any, folder: Path) -> Any:
    """Rewrites the model's folder. Returns a model of exactly the values that it then holds."""
    file = folder / "model.safetensors"
    exact = safetensors.torch.load(file.read_bytes())
    stored = dict(exact)
    for name in [name for name, weight in exact.items() if form.covers(name, weight)]:
        values, scales = form.quantize(exact[name].to(model.device))
        stored |= {name: values.cpu(), form.scale_name(name): scales.cpu()}
        exact[name] = values.float() * form.spread(scales)
    safetensors.torch.save_file(stored, file, {"format": "pt"})
    declare_fp8(form, folder)
    widened = type(model).from_pretrained(
        None, config=model.config, state_dict=exact, dtype=torch.float32
    )
    widened.name_or_path = str(folder)  # or peft would look for it on the hub
    return widened.to(model.device).requires_grad_(False)


def write_seeded(
    shape: Shape,
    folder: Path,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cpu",
    stacked: bool = False,
) -> tuple[Any, Any]:
    """Returns the model, in float32 on `device`, and its processor. With `stacked`, experts are
    saved so even if the family's are not."""
    blueprint = shape.blueprint()
    blueprint = replace(blueprint, stacked_experts=stacked or blueprint.stacked_experts)
    model = seeded_model(blueprint, device)
    # With tied embeddings and gains of one sign, each token would mostly predict itself.
    norm = model.get_decoder().norm
    norm.weight[::2] = (-norm.weight[::2] - 2 * norm_offset(norm)).bfloat16()
    save(blueprint, model, folder, dtype)
    return quantize(blueprint.fp8, model, folder) if blueprint.fp8 else model, blueprint.processor


def write_fixture(shape: Shape, folder: Path) -> None:
    """Adds what published files hold and transformers does not write."""
    write_seeded(shape, folder, torch.float32 if isinstance(shape, Llama) else torch.bfloat16)
    file, hidden = folder / "model.safetensors", shape.text.hidden
    tensors = safetensors.torch.load(file.read_bytes())
    if isinstance(shape, Qwen35):
        for norm in ("pre_fc_norm_embedding", "norm", "layers.0.input_layernorm"):
            tensors[f"mtp.{norm}.weight"] = torch.ones(hidden).bfloat16()
        tensors["mtp.fc.weight"] = torch.ones(hidden, 2 * hidden).bfloat16()
    if isinstance(shape, MiniCPMV) and not shape.text.tied:
        # Were these rows read, one of them would win nearly every step.
        head = tensors["lm_head.weight"]
        tensors["lm_head.weight"] = torch.cat([head, 8 * head[: -len(head) % 64]])
    safetensors.torch.save_file(tensors, file, {"format": "pt"})


def write_weightless(shape: Shape, folder: Path) -> None:
    blueprint = shape.blueprint()
    blueprint.config.architectures = [blueprint.model_class.__name__]
    blueprint.config.dtype = torch.bfloat16
    blueprint.config.save_pretrained(folder)
    hf.GenerationConfig.from_model_config(blueprint.config).save_pretrained(folder)
    blueprint.processor.save_pretrained(folder)
    if blueprint.fp8:
        declare_fp8(blueprint.fp8, folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=[*TINY, *PUBLISHED])
    parser.add_argument("folder", type=Path, nargs="?", default=FIXTURES)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--experts", type=int)
    parser.add_argument("--no-weights", action="store_true")
    args = parser.parse_args()
    if args.shape in TINY:
        write_fixture(TINY[args.shape], args.folder / args.shape)
    elif args.folder == FIXTURES:
        parser.error("name a folder to write to")
    elif args.no_weights:
        write_weightless(cut(PUBLISHED[args.shape], args.layers, args.experts), args.folder)
    else:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        shape = cut(PUBLISHED[args.shape], args.layers, args.experts)
        write_seeded(shape, args.folder, device=device)


if __name__ == "__main__":
    main()
