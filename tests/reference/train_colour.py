"""Trains tests/fixtures/colour on the task in tests/e2e/colour_task.py, on one CPU thread.

PYTHONPATH=tests/e2e python tests/reference/train_colour.py
"""

import argparse
import io
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import checkpoints
import colour_task
from checkpoints import CommandA, Text, Tower
from colour_task import Picture, Task

SHAPE = CommandA(
    Text(layers=3, hidden=64, heads=4, kv_heads=2, head_dim=64, mlp=32, theta=50000.0),
    Tower(layers=1, width=72, heads=1, mlp=72, tile=32, patch=8, fold=2),
    experts=4,
    top_k=2,
    shared=2,
    window=48,
    projector=128,
    max_tiles=4,
    global_every=3,
)
IGNORED = -100


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    answer: list[int]
    tiles: list[torch.Tensor]


class Sampler:
    """Draws tasks over a pool of pictures, since processing one costs more than training on it."""

    def __init__(self, processor: Any, seed: int, pool: int) -> None:
        self.processor = processor
        self.rng = random.Random(seed)
        self.pictures = [self.new_picture() for _ in range(pool)]
        self.tiles = {p: self.cut(p) for p in self.pictures}

    def new_picture(self) -> Picture:
        picture = colour_task.random_picture(self.rng)
        if self.rng.random() < 0.3:
            return replace(picture, size=(self.rng.randint(12, 200), self.rng.randint(12, 200)))
        return picture

    def cut(self, picture: Picture) -> torch.Tensor:
        image = Image.open(io.BytesIO(picture.file()))
        tiles: torch.Tensor = self.processor.image_processor(
            image, return_tensors="pt"
        ).pixel_values
        return tiles

    def draw(self, counts: bool, n_pictures: int, answer_tokens: int | None = None) -> Sample:
        start = self.rng.choice(colour_task.COUNT_STARTS) if counts else None
        task = Task(self.rng.sample(self.pictures, n_pictures), start)
        tiles = [self.tiles[p] for p in task.pictures]
        counted = {"num_patches": [len(t) for t in tiles]}
        widened = "".join(self.processor.replace_image_token(counted, i) for i in range(n_pictures))
        # Clients put their text on either side of their pictures.
        content = widened + task.question if self.rng.random() < 0.7 else task.question + widened
        chat = [{"role": "user", "content": content}]
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        tokenizer = self.processor.tokenizer
        ids = tokenizer([prompt, task.answer + tokenizer.eos_token], add_special_tokens=False)
        return Sample(ids.input_ids[0], ids.input_ids[1][:answer_tokens], tiles)

    def batches(self) -> list[list[Sample]]:
        """Grouped by length. Only the start of a count needs the picture, so most are cut short."""
        return [
            [self.draw(False, n) for n in [0] + [1] * 7]
            + [self.draw(True, n, answer_tokens=9) for n in [0] + [1] * 7],
            [self.draw(False, 2) for _ in range(14)],
            [self.draw(True, int(self.rng.random() < 0.85)) for _ in range(2)],
        ]


def answer_logits(model: Any, batch: list[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits at every answer token of the batch, and those tokens."""
    length = max(len(s.prompt) + len(s.answer) for s in batch)
    ids = torch.zeros(len(batch), length, dtype=torch.long)
    wanted = torch.full_like(ids, IGNORED)
    for row, s in enumerate(batch):
        end = len(s.prompt) + len(s.answer)
        ids[row, :end] = torch.tensor(s.prompt + s.answer)
        wanted[row, len(s.prompt) - 1 : end - 1] = torch.tensor(s.answer)
    tiles = [t for s in batch for t in s.tiles]
    pixels = torch.cat(tiles).to(model.dtype) if tiles else None
    hidden = model.model(input_ids=ids, pixel_values=pixels, use_cache=False).last_hidden_state
    return model.lm_head(hidden[wanted != IGNORED]).float(), wanted[wanted != IGNORED]


def margins(logits: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """How far each right token's logit is above the best wrong one."""
    right = logits.gather(1, wanted[:, None])
    return right[:, 0] - logits.scatter(1, wanted[:, None], -torch.inf).amax(1)


def train(model: Any, sampler: Sampler, steps: int, rate: float) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0, fused=True)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 30, 1, 2 * (1 - step / steps))
        worst = []
        for batch in sampler.batches():
            logits, wanted = answer_logits(model, batch)
            margin = margins(logits, wanted)
            # Cross-entropy alone stops pushing once the answer is merely right.
            loss = torch.nn.functional.cross_entropy(logits, wanted)
            (loss + 0.1 * (10 - margin).relu().mean()).backward()
            worst.append(f"{loss.item():.3f} ({margin.min().item():.1f})")
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss (least margin)", *worst, flush=True)


def least_margin(folder: Path, rounds: int) -> float:
    """Of the saved model in bfloat16, over 32 tasks a round on pictures that it never saw."""
    blueprint = SHAPE.blueprint()
    model = blueprint.model_class.from_pretrained(folder, dtype=torch.bfloat16).requires_grad_(
        False
    )
    sampler = Sampler(blueprint.processor, seed=2, pool=20 * rounds)
    batches = (batch for _ in range(rounds) for batch in sampler.batches())
    return float(torch.cat([margins(*answer_logits(model, batch)) for batch in batches]).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=checkpoints.FIXTURES / "colour")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--rate", type=float, default=3e-3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    blueprint = SHAPE.blueprint()
    model = checkpoints.seeded_model(blueprint).requires_grad_()
    train(model, Sampler(blueprint.processor, seed=1, pool=3000), args.steps, args.rate)
    checkpoints.save(blueprint, model, args.folder, torch.bfloat16)
    print(f"least margin on held-out tasks: {least_margin(args.folder, rounds=50):.2f}")


if __name__ == "__main__":
    main()
