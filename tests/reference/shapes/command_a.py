"""Command A+."""

from dataclasses import dataclass

import transformers as hf

import vocabulary
from shapes.common import Blueprint, Text, Tower, text_settings, tower_settings
from shapes.fp8 import Fp8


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
    fp8: Fp8 | None = None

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
        return Blueprint(hf.Cohere2VisionForConditionalGeneration, config, processor, fp8=self.fp8)
