"""Whole rows of logits from a real cluster on TESSERA_TEST_DEVICE, against transformers in float32.

transformers is fed the cluster's tokens, so one near tie does not spoil the steps after it. Run
with -s to see each chat's figures. The published widths need a GPU of 80 GB and 13 GB of disk.
"""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

import checkpoints
import oracle
import parity
from checkpoints import PUBLISHED, TINY
from cluster import DEVICE, FIXTURES, Cluster
from scenes import write_scene
from shapes.command_a import CommandA
from shapes.qwen3_5 import Hybrid
from shapes.smolvlm import Llama

STEPS = 32
LEAST_COSINE = 0.996
NEAR_TIE = 0.15  # in standard deviations of the step's logits
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def four_layers(name, vocab=None):
    """Three of DeltaNet, one of attention. A whole untied vocabulary would be most of the file."""
    shape = checkpoints.cut(PUBLISHED[name], layers=4, experts=32)
    return replace(shape, text=replace(shape.text, vocab=vocab or shape.text.vocab))


WIDE = {
    "command-a-plus": checkpoints.cut(PUBLISHED["command-a-plus"], layers=4, experts=16),
    "smolvlm-256m": PUBLISHED["smolvlm-256m"],
    "smolvlm-2.2b": checkpoints.cut(PUBLISHED["smolvlm-2.2b"], layers=4),
    "qwen3.5-0.8b": four_layers("qwen3.5-0.8b"),
    "qwen3.5-27b": four_layers("qwen3.5-27b", vocab=16384),
    "qwen3.5-35b-a3b": four_layers("qwen3.5-35b-a3b", vocab=16384),
    "minicpm-v-4.6": four_layers("minicpm-v-4.6"),
}

torch.backends.cudnn.allow_tf32 = False


def make_chats(shape, folder):
    """Six chats, and one of them again with another picture."""
    chats = parity.text_chats(shape.window + 150 if isinstance(shape, CommandA) else 300)
    if isinstance(shape, Llama):
        return chats, None
    tile = shape.tower.tile
    small = write_scene(folder / "small.png", (tile - 1, tile - 3), 0)
    other = write_scene(folder / "other.png", (tile - 1, tile - 3), 1)
    across = 3 if isinstance(shape.text, Hybrid) else 2
    large = write_scene(folder / "large.jpg", (across * tile - 3, 2 * tile - 11), 2)
    wide = write_scene(folder / "wide.png", (2 * tile - 5, tile // 2), 3)
    swapped = parity.picture_chats(other, large, wide)["one picture"]
    return chats | parity.picture_chats(small, large, wide), swapped


def generate(model, flags, chats, folder):
    """Sends the chats at once. Returns each one's reply and logits."""
    ids = {name: name.replace(" ", "-") for name in chats}
    with Cluster(model, "--logits-dir", folder, *flags) as cluster:

        def ask(name):
            request = chats[name].greedy_request(STEPS)
            reply = cluster.post("/v1/chat/completions", request, {"X-Request-Id": ids[name]})
            assert reply.status == 200, reply.text
            return reply.json()

        with ThreadPoolExecutor(len(chats)) as pool:
            replies = dict(zip(chats, pool.map(ask, chats), strict=True))
    return {
        name: (reply, torch.from_numpy(np.fromfile(folder / f"{ids[name]}.f32", np.float32)))
        for name, reply in replies.items()
    }


def measure(model, processor, chat, reply, logits):
    """The least cosine, and how far the chosen tokens fall short of the reference's best."""
    inputs = oracle.process(processor, chat)
    tokens = reply["choices"][0]["token_ids"]
    assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    assert len(tokens) == STEPS
    wanted = oracle.forced_logits(model, inputs, tokens)
    got = logits.view(-1, wanted.shape[1])[:STEPS].to(wanted.device)
    shortfall = (wanted.amax(1) - wanted[range(STEPS), tokens]) / wanted.std(1)
    return float(torch.cosine_similarity(got, wanted).min()), shortfall


def compare(name, shape, model, processor, folder, flags, scratch):
    if isinstance(processor, hf.Idefics3Processor):
        # torchvision has no Lanczos before 0.27. Pillow's is within 3 levels of it.
        processor.image_processor = hf.Idefics3ImageProcessorPil.from_pretrained(folder)
    if isinstance(shape, CommandA) or getattr(shape.text, "experts", 0):
        model.set_experts_implementation("eager")
    chats, swapped = make_chats(shape, scratch)
    results = generate(folder, flags, chats, scratch)
    failed = []
    for title, chat in chats.items():
        cosine, shortfall = measure(model, processor, chat, *results[title])
        print(
            f"{name}, {title}: least cosine {cosine:.6f}; {int((shortfall > 0).sum())} of {STEPS}"
            f" tokens differ, by at most {shortfall.max():.3f} deviations"
        )
        if not (cosine >= LEAST_COSINE and shortfall.max() <= NEAR_TIE):
            failed.append(title)
    if swapped:
        cosine, _ = measure(model, processor, swapped, *results["one picture"])
        print(f"{name}, control with a swapped picture: least cosine {cosine:.6f}")
        if not cosine < LEAST_COSINE:
            failed.append("control")
    assert not failed


@pytest.mark.parametrize("name", TINY)
def test_tiny_checkpoints(name, tmp_path):
    folder = FIXTURES / name
    model, processor = oracle.load_model(folder).to(TORCH_DEVICE), oracle.load_processor(folder)
    compare(name, TINY[name], model, processor, folder, [], tmp_path)


@pytest.mark.skipif(DEVICE != "cuda", reason="the published widths need a GPU")
@pytest.mark.parametrize("name", WIDE)
def test_published_widths(name, tmp_path):
    gc.collect()
    folder = tmp_path / "model"
    try:
        model, processor = checkpoints.write_seeded(WIDE[name], folder, device=TORCH_DEVICE)
        torch.cuda.empty_cache()
        flags = ["--gpu-memory-utilization", 0.4, "--max-model-len", 8192, "--max-num-seqs", 8]
        compare(name, WIDE[name], model, processor, folder, flags, tmp_path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
