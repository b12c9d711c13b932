"""Seeded checkpoints of any shape, saved by transformers.

checkpoints.py fixtures                   rewrites the tiny ones in tests/fixtures
checkpoints.py command-a-plus DIR --layers 4 --experts 16
checkpoints.py command-a-plus DIR --layers 4 --no-weights     for --load-format dummy
checkpoints.py smolvlm-256m DIR           and smolvlm-2.2b
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import vocabulary

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


@dataclass(frozen=True)
class Text:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    theta: float
    vocab: int | None = None  # None: the tokenizer's own words
    context: int = 4096


@dataclass(frozen=True)
class Tower:
    layers: int
    width: int
    heads: int
    mlp: int
    tile: int
    patch: int
    fold: int

    @property
    def rows_a_side(self) -> int:
        return self.tile // self.patch // self.fold


@dataclass(frozen=True)
class Blueprint:
    """A checkpoint but for its weights. A text model's processor is its tokenizer."""

    model_class: Any
    config: Any
    processor: Any


def text_settings(text: Text, tokenizer: Any) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer),
        "num_hidden_layers": text.layers,
        "hidden_size": text.hidden,
        "num_attention_heads": text.heads,
        "num_key_value_heads": text.kv_heads,
        "head_dim": text.head_dim,
        "intermediate_size": text.mlp,
        "rope_theta": text.theta,
        "max_position_embeddings": text.context,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }


def tower_settings(tower: Tower) -> dict[str, Any]:
    return {
        "num_hidden_layers": tower.layers,
        "hidden_size": tower.width,
        "num_attention_heads": tower.heads,
        "intermediate_size": tower.mlp,
        "image_size": tower.tile,
        "patch_size": tower.patch,
    }


@dataclass(frozen=True)
class CommandA:
    text: Text
    tower: Tower
    experts: int
    top_k: int
    shared: int
    window: int
    projector: int
    max_tiles: int = 12
    global_every: int = 4

    def blueprint(self) -> Blueprint:
        tokenizer = vocabulary.command_a_tokenizer(self.text.vocab)
        config = hf.Cohere2VisionConfig(
            text_config={
                **text_settings(self.text, tokenizer),
                "model_type": "cohere2_moe",
                "num_experts": self.experts,
                "num_experts_per_tok": self.top_k,
                "num_shared_experts": self.shared,
                "expert_selection_fn": "sigmoid",
                "sliding_window": self.window,
                "sliding_window_pattern": self.global_every,
                "logit_scale": 1.0,
            },
            vision_config={**tower_settings(self.tower), "vision_use_head": False},
            downsample_factor=self.tower.fold,
            alignment_intermediate_size=self.projector,
            image_token_id=tokenizer.image_token_id,
        )
        images = hf.Cohere2VisionImageProcessor(
            size={"height": self.tower.tile, "width": self.tower.tile},
            max_patches=self.max_tiles,
            patch_size=self.tower.rows_a_side,
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
        )
        processor = hf.Cohere2VisionProcessor(images, tokenizer, vocabulary.COMMAND_A_TEMPLATE)
        return Blueprint(hf.Cohere2VisionForConditionalGeneration, config, processor)


@dataclass(frozen=True)
class SmolVLM:
    text: Text
    tower: Tower
    longest_edge: int

    def blueprint(self) -> Blueprint:
        tokenizer = vocabulary.smolvlm_tokenizer(self.text.vocab)
        config = hf.Idefics3Config(
            text_config={**text_settings(self.text, tokenizer), "rms_norm_eps": 1e-5},
            vision_config=tower_settings(self.tower),
            scale_factor=self.tower.fold,
            image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
            pad_token_id=tokenizer.pad_token_id,
        )
        images = hf.Idefics3ImageProcessor(
            size={"longest_edge": self.longest_edge},
            max_image_size={"longest_edge": self.tower.tile},
        )
        processor = hf.Idefics3Processor(
            images, tokenizer, self.tower.rows_a_side**2, vocabulary.SMOLVLM_TEMPLATE
        )
        return Blueprint(hf.Idefics3ForConditionalGeneration, config, processor)


@dataclass(frozen=True)
class Llama:
    text: Text

    def blueprint(self) -> Blueprint:
        tokenizer = vocabulary.llama_tokenizer(self.text.vocab)
        config = hf.LlamaConfig(**text_settings(self.text, tokenizer), tie_word_embeddings=True)
        return Blueprint(hf.LlamaForCausalLM, config, tokenizer)


Shape = CommandA | SmolVLM | Llama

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
}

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
}


def cut(shape: Shape, layers: int | None = None, experts: int | None = None) -> Shape:
    """The same widths with fewer text layers or routed experts."""
    if layers:
        shape = replace(shape, text=replace(shape.text, layers=layers))
    if experts and isinstance(shape, CommandA):
        shape = replace(shape, experts=experts)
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


def seeded_model(blueprint: Blueprint, device: str = "cpu", seed: int = 0) -> Any:
    """A float32 model whose weights bfloat16 holds exactly."""
    with torch.device(device):
        model = blueprint.model_class(blueprint.config).eval().requires_grad_(False)
    generator = torch.Generator(device).manual_seed(seed)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(0, 0.1, generator=generator)
        elif weight.ndim == 1:
            weight.normal_(1, 0.2, generator=generator)
        elif "position_embedding" in name:
            weight.normal_(0, 0.3, generator=generator)
        elif "embed_tokens" in name and weight is not model.lm_head.weight:
            weight.normal_(0, 2, generator=generator)  # steadies a deep stack
        else:
            inputs = weight[0].numel() if "patch_embedding" in name else weight.shape[-1]
            gain = next((g for part, g in GAINS.items() if f".{part}" in f".{name}"), 1.0)
            weight.normal_(0, gain / inputs**0.5, generator=generator)
        weight.copy_(weight.bfloat16())
    return model


def cast_weights(model: Any, dtype: torch.dtype) -> None:
    """Unlike model.to, leaves the RoPE frequencies alone."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)


def save(blueprint: Blueprint, model: Any, folder: Path, dtype: torch.dtype) -> None:
    cast_weights(model, dtype)
    model.save_pretrained(folder)
    cast_weights(model, torch.float32)
    blueprint.processor.save_pretrained(folder)


def write_seeded(
    shape: Shape, folder: Path, dtype: torch.dtype = torch.bfloat16, device: str = "cpu"
) -> tuple[Any, Any]:
    """Returns the model, in float32 on `device`, and its processor."""
    blueprint = shape.blueprint()
    model = seeded_model(blueprint, device)
    # With tied embeddings and gains of one sign, each token would mostly predict itself.
    model.get_decoder().norm.weight[::2] *= -1
    save(blueprint, model, folder, dtype)
    return model, blueprint.processor


def write_weightless(shape: Shape, folder: Path) -> None:
    blueprint = shape.blueprint()
    blueprint.config.architectures = [blueprint.model_class.__name__]
    blueprint.config.dtype = torch.bfloat16
    blueprint.config.save_pretrained(folder)
    hf.GenerationConfig.from_model_config(blueprint.config).save_pretrained(folder)
    blueprint.processor.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=["fixtures", *PUBLISHED])
    parser.add_argument("folder", type=Path, nargs="?", default=FIXTURES)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--experts", type=int)
    parser.add_argument("--no-weights", action="store_true")
    args = parser.parse_args()
    if args.shape == "fixtures":
        for name, shape in TINY.items():
            dtype = torch.float32 if isinstance(shape, Llama) else torch.bfloat16
            write_seeded(shape, args.folder / name, dtype)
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
