"""Trains a colour model of tests/fixtures on the task in tests/e2e/colour_task.py, on one thread.

PYTHONPATH=tests/e2e python tests/reference/train_colour.py colour
"""

import argparse
import functools
import io
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import checkpoints
import colour_task
from colour_models import COLOUR_MODELS, SIGHTS, Seen, Sight
from colour_task import Picture, Task

IGNORED = -100


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    answer: list[int]
    seen: list[Seen]


@functools.cache
def render(processor: Any, question: str, pictures: int, pictures_first: bool) -> list[str]:
    """The prompt, split at its placeholders."""
    parts = [{"type": "image"}] * pictures + [{"type": "text", "text": question}]
    chat = [{"role": "user", "content": parts if pictures_first else parts[::-1]}]
    prompt: str = processor.apply_chat_template(chat, add_generation_prompt=True)
    return prompt.split(processor.image_token)


class Sampler:
    """Draws tasks over a pool of pictures, since processing one costs more than training on it."""

    def __init__(self, sight: Sight, seed: int, pool: int) -> None:
        self.sight = sight
        self.rng = random.Random(seed)
        self.pictures = [self.new_picture() for _ in range(pool)]
        self.seen = {p: sight.see(Image.open(io.BytesIO(p.file()))) for p in self.pictures}

    def new_picture(self) -> Picture:
        picture = colour_task.random_picture(self.rng)
        if self.rng.random() < 0.3:
            return replace(picture, size=(self.rng.randint(12, 200), self.rng.randint(12, 200)))
        return picture

    def draw(self, counts: bool, n_pictures: int, answer_tokens: int | None = None) -> Sample:
        start = self.rng.choice(colour_task.COUNT_STARTS) if counts else None
        task = Task(self.rng.sample(self.pictures, n_pictures), start)
        seen, processor = [self.seen[p] for p in task.pictures], self.sight.processor
        # Clients put their text on either side of their pictures.
        prompt, *afters = render(processor, task.question, n_pictures, self.rng.random() < 0.7)
        prompt += "".join(self.sight.spell(seen[i], i) + after for i, after in enumerate(afters))
        tokenizer = processor.tokenizer
        ids = tokenizer([prompt, task.answer + tokenizer.eos_token], add_special_tokens=False)
        return Sample(ids.input_ids[0], ids.input_ids[1][:answer_tokens], seen)

    def batches(self) -> list[list[Sample]]:
        """Grouped by length. Only the start of a count needs the picture, so most are cut short."""
        return [
            [self.draw(False, n) for n in [0] + [1] * 7]
            + [self.draw(True, n, answer_tokens=9) for n in [0] + [1] * 7],
            [self.draw(False, 2) for _ in range(14)],
            [self.draw(True, int(self.rng.random() < 0.85)) for _ in range(2)],
        ]


def answer_logits(sight: Sight, batch: list[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits at every answer token of the batch, and those tokens."""
    length = max(len(s.prompt) + len(s.answer) for s in batch)
    ids = torch.zeros(len(batch), length, dtype=torch.long)
    wanted = torch.full_like(ids, IGNORED)
    for row, s in enumerate(batch):
        end = len(s.prompt) + len(s.answer)
        ids[row, :end] = torch.tensor(s.prompt + s.answer)
        wanted[row, len(s.prompt) - 1 : end - 1] = torch.tensor(s.answer)
    hidden = sight.hidden(ids, [seen for s in batch for seen in s.seen])
    return sight.model.lm_head(hidden[wanted != IGNORED]).float(), wanted[wanted != IGNORED]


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
            logits, wanted = answer_logits(sampler.sight, batch)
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


def least_margin(name: str, folder: Path, rounds: int) -> float:
    """Of the saved model in bfloat16, over 32 tasks a round on pictures that it never saw."""
    shape = COLOUR_MODELS[name]
    blueprint = shape.blueprint()
    model = blueprint.model_class.from_pretrained(folder, dtype=torch.bfloat16)
    sight = SIGHTS[type(shape)](model.requires_grad_(False), blueprint.processor)
    sampler = Sampler(sight, seed=2, pool=20 * rounds)
    batches = (batch for _ in range(rounds) for batch in sampler.batches())
    return float(torch.cat([margins(*answer_logits(sight, batch)) for batch in batches]).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=COLOUR_MODELS)
    parser.add_argument("--fixtures", type=Path, default=checkpoints.FIXTURES)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--rate", type=float, default=3e-3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    shape, folder = COLOUR_MODELS[args.name], args.fixtures / args.name
    blueprint = shape.blueprint()
    model = checkpoints.seeded_model(blueprint).requires_grad_()
    sight = SIGHTS[type(shape)](model, blueprint.processor)
    train(model, Sampler(sight, seed=1, pool=3000), args.steps, args.rate)
    checkpoints.save(blueprint, model, folder, torch.bfloat16)
    print(f"least margin on held-out tasks: {least_margin(args.name, folder, rounds=50):.2f}")


if __name__ == "__main__":
    main()
