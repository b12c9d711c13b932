"""What every family's shape is made of."""

from dataclasses import dataclass
from typing import Any

from shapes.fp8 import Fp8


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
    stacked_experts: bool = False  # saved as two tensors a layer, not three an expert
    fp8: Fp8 | None = None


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
