"""Qwen3.5, dense and with experts. MiniCPM-V has the same text model."""

from dataclasses import dataclass, field
from typing import Any

import transformers as hf

import vocabulary
from shapes.common import Blueprint, Text, Tower, text_settings
from shapes.fp8 import Fp8


@dataclass(frozen=True)
class Hybrid(Text):
    """DeltaNet layers with attention among them. With experts, `mlp` is the width of each."""

    head_dim: int = field(default=256, kw_only=True)
    mlp: int = field(kw_only=True)
    theta: float = field(default=1e7, kw_only=True)
    key_heads: int = 1
    value_heads: int = 1
    tied: bool = False
    experts: int = 0
    top_k: int = 0
    attention_every: int = 4

    def settings(self, tokenizer: Any, spare_rows: int, mrope: bool) -> dict[str, Any]:
        """By default the embedding table has `spare_rows` rows with no token."""
        settings = text_settings(self, tokenizer)
        rope = {"rope_type": "default", "rope_theta": settings.pop("rope_theta")}
        if mrope:
            rope |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
        settings |= {
            "model_type": "qwen3_5_moe_text" if self.experts else "qwen3_5_text",
            "vocab_size": self.vocab or len(tokenizer) + spare_rows,
            "rope_parameters": rope | {"partial_rotary_factor": 0.25},
            "full_attention_interval": self.attention_every,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "tie_word_embeddings": self.tied,
            # As published, this is not the token that ends a turn.
            "eos_token_id": tokenizer.convert_tokens_to_ids("<|endoftext|>"),
            "pad_token_id": None,
            "bos_token_id": None,
        }
        if self.experts:
            del settings["intermediate_size"]
            settings |= {
                "num_experts": self.experts,
                "num_experts_per_tok": self.top_k,
                "moe_intermediate_size": self.mlp,
                "shared_expert_intermediate_size": self.mlp,
            }
        return settings


@dataclass(frozen=True)
class Qwen35:
    """The tower's `tile` is the side of the picture that its position table fits unscaled."""

    text: Hybrid
    tower: Tower
    rows: tuple[int, int] = (64, 16384)  # the fewest and the most that a picture is resized to
    fp8: Fp8 | None = None

    def blueprint(self) -> Blueprint:
        tokenizer, tower = vocabulary.qwen_tokenizer(self.text.vocab), self.tower
        family = "Qwen3_5Moe" if self.text.experts else "Qwen3_5"
        config = getattr(hf, f"{family}Config")(
            text_config=self.text.settings(tokenizer, spare_rows=8, mrope=True),
            vision_config={
                "depth": tower.layers,
                "hidden_size": tower.width,
                "num_heads": tower.heads,
                "intermediate_size": tower.mlp,
                "patch_size": tower.patch,
                "num_position_embeddings": (tower.tile // tower.patch) ** 2,
                "out_hidden_size": self.text.hidden,
            },
            image_token_id=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
            video_token_id=tokenizer.convert_tokens_to_ids("<|video_pad|>"),
            vision_start_token_id=tokenizer.convert_tokens_to_ids("<|vision_start|>"),
            vision_end_token_id=tokenizer.convert_tokens_to_ids("<|vision_end|>"),
            tie_word_embeddings=self.text.tied,
        )
        least, most = (rows * (tower.patch * tower.fold) ** 2 for rows in self.rows)
        images = hf.Qwen2VLImageProcessor(
            size={"shortest_edge": least, "longest_edge": most},
            patch_size=tower.patch,
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
        )
        videos = hf.Qwen3VLVideoProcessor()
        processor = hf.Qwen3VLProcessor(images, tokenizer, videos, vocabulary.QWEN_TEMPLATE)
        model_class = getattr(hf, f"{family}ForConditionalGeneration")
        return Blueprint(model_class, config, processor, stacked_experts=not self.fp8, fp8=self.fp8)
