"""The colour models' shapes, and how each family's pictures reach its text model in training."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from shapes.command_a import CommandA
from shapes.common import Text, Tower
from shapes.minicpm_v import MiniCPMV, crops
from shapes.qwen3_5 import Hybrid, Qwen35

COLOUR_MODELS: dict[str, CommandA | Qwen35 | MiniCPMV] = {
    "colour": CommandA(
        Text(layers=3, hidden=64, heads=4, kv_heads=2, head_dim=64, mlp=32, theta=50000.0),
        Tower(layers=1, width=72, heads=1, mlp=72, tile=32, patch=8, fold=2),
        experts=4,
        top_k=2,
        shared=2,
        window=48,
        projector=128,
        max_tiles=4,
        global_every=3,
    ),
    "colour-qwen3.5": Qwen35(
        Hybrid(2, 64, heads=2, kv_heads=1, mlp=128, value_heads=2, attention_every=2),
        Tower(layers=1, width=64, heads=1, mlp=64, tile=32, patch=8, fold=2),
        rows=(4, 9),
    ),
    "colour-minicpm": MiniCPMV(
        Hybrid(2, 64, heads=2, kv_heads=1, mlp=128, attention_every=2),
        Tower(layers=1, width=64, heads=1, mlp=32, tile=32, patch=4, fold=4),
        merge_after=0,
        max_slices=2,
    ),
}


@dataclass(frozen=True)
class Seen:
    """A picture, taken as far as training leaves it unchanged."""

    text: str  # that replaces its placeholder
    values: torch.Tensor
    grid: torch.Tensor | None = None


class Sight:
    """Command A+, which is trained from the pixels on."""

    def __init__(self, model: Any, processor: Any) -> None:
        self.model, self.processor = model, processor

    def see(self, image: Image.Image) -> Seen:
        inputs = self.processor.image_processor(image, return_tensors="pt")
        return Seen(self.processor.replace_image_token(inputs, 0), inputs.pixel_values)

    def spell(self, seen: Seen, index: int) -> str:
        return seen.text

    def hidden(self, ids: torch.Tensor, seen: list[Seen]) -> Any:
        pixels = torch.cat([s.values for s in seen]).to(self.model.dtype) if seen else None
        return self.model.model(input_ids=ids, pixel_values=pixels, use_cache=False)[0]


class FrozenSight(Sight):
    """A tower that takes pictures one at a time is slow to train, so it keeps its seeded weights
    up to the last merger."""

    @property
    def merger(self) -> Any:
        raise NotImplementedError

    def positions(self, ids: torch.Tensor, seen: list[Seen]) -> Any:
        return None

    def merger_input(self, *calls: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        caught = []
        hook = self.merger.register_forward_pre_hook(lambda _, given: caught.append(given[0]))
        with hook, torch.no_grad():
            for arguments in calls:
                self.model.model.get_image_features(*arguments)
        return torch.cat(caught)

    def hidden(self, ids: torch.Tensor, seen: list[Seen]) -> Any:
        embeds = self.model.get_input_embeddings()(ids)
        if seen:
            rows = self.merger(torch.cat([s.values for s in seen]))
            embeds = embeds.masked_scatter(ids[..., None] == self.model.config.image_token_id, rows)
        positions = self.positions(ids, seen)
        decoder = self.model.get_decoder()
        return decoder(inputs_embeds=embeds, position_ids=positions, use_cache=False)[0]


class QwenSight(FrozenSight):
    @property
    def merger(self) -> Any:
        return self.model.model.visual.merger

    def see(self, image: Image.Image) -> Seen:
        inputs = self.processor.image_processor(image, return_tensors="pt")
        values = self.merger_input((inputs.pixel_values, inputs.image_grid_thw))
        return Seen(self.processor.replace_image_token(inputs, 0), values, inputs.image_grid_thw)

    def positions(self, ids: torch.Tensor, seen: list[Seen]) -> Any:
        if not seen:
            return None
        kinds = (ids == self.model.config.image_token_id).int()
        grids = torch.cat([s.grid for s in seen if s.grid is not None])
        return self.model.model.get_rope_index(ids, kinds, grids)[0]


class MiniCPMSight(FrozenSight):
    @property
    def merger(self) -> Any:
        return self.model.model.merger.mlp[0]

    def see(self, image: Image.Image) -> Seen:
        inputs = self.processor.image_processor(image, return_tensors="pt")
        text = self.processor.replace_image_token(inputs, 0, image_token_divisor=16)
        return Seen(text, self.merger_input(*crops(inputs.pixel_values, inputs.target_sizes)))

    def spell(self, seen: Seen, index: int) -> str:
        return f"<image_id>{index}</image_id>{seen.text}"


SIGHTS = {CommandA: Sight, Qwen35: QwenSight, MiniCPMV: MiniCPMSight}
