"""MiniCPM-V 4.6, and 4.7, which transformers 5.17 does not have."""

from dataclasses import dataclass

import torch
import transformers as hf

import vocabulary
from shapes.common import Blueprint, Tower, tower_settings
from shapes.qwen3_5 import Hybrid

TABLE_SIDE = 70
MARKERS = {
    "image_start_id": "<image>",
    "image_end_id": "</image>",
    "slice_start_id": "<slice>",
    "slice_end_id": "</slice>",
    "newline_id": "Ċ",
}


@dataclass(frozen=True)
class MiniCPMV:
    """The tower's `tile` is the side of a square with a crop's area."""

    text: Hybrid
    tower: Tower
    merge_after: int  # the index of the tower's layer
    max_slices: int = 9
    canvas: bool = False  # 4.7's positions

    def blueprint(self) -> Blueprint:
        tokenizer = vocabulary.minicpm_tokenizer(self.text.vocab)
        family = "MiniCPMV4_7" if self.canvas else "MiniCPMV4_6"
        markers = {key: tokenizer.convert_tokens_to_ids(token) for key, token in MARKERS.items()}
        config = getattr(hf, f"{family}Config")(
            text_config=self.text.settings(tokenizer, spare_rows=3, mrope=self.canvas),
            vision_config=tower_settings(self.tower)
            | {"image_size": TABLE_SIDE * self.tower.patch},
            insert_layer_id=self.merge_after,
            image_token_id=tokenizer.image_token_id,
            video_token_id=tokenizer.video_token_id,
            tie_word_embeddings=self.text.tied,
            **(markers | {"mrope_mode": "canvas"} if self.canvas else {}),
        )
        images = hf.MiniCPMV4_6ImageProcessor(
            scale_resolution=self.tower.tile,
            patch_size=self.tower.patch,
            max_slice_nums=self.max_slices,
        )
        processor = getattr(hf, f"{family}Processor")(
            images, hf.MiniCPMV4_6VideoProcessor(), tokenizer, vocabulary.MINICPM_TEMPLATE
        )
        model_class = getattr(hf, f"{family}ForConditionalGeneration")
        return Blueprint(model_class, config, processor, stacked_experts=True)


def crops(pixels: torch.Tensor, grids: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The processor's output, crop by crop. transformers 5.17 merges every crop of one call as if
    it had the first one's grid, so each needs a call of its own."""
    widths = (grids.prod(1) * pixels.shape[2]).tolist()
    return list(zip(torch.split(pixels, widths, -1), torch.split(grids, 1), strict=True))
