"""FP8 checkpoints through a real cluster, against transformers on the same weights in float32."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch

import checkpoints
import oracle
import parity
import test_logits
from checkpoints import TINY_FP8
from cluster import DEVICE, Cluster
from shapes.fp8 import COMMAND_A_CHANNELS, QWEN_BLOCKS, Fp8
from test_tensor_parallel import degree

SPARSE = TINY_FP8["tiny-qwen3.5-moe-fp8"]
SHAPES = TINY_FP8 | {
    "stacked experts": SPARSE,
    "plain shared expert": replace(
        SPARSE, fp8=replace(QWEN_BLOCKS, plain=(*QWEN_BLOCKS.plain, ".*shared_expert"))
    ),
    "channels in every module": replace(SPARSE, fp8=Fp8(False, ())),
}


def write(name, folder):
    shape = SHAPES[name]
    model, processor = checkpoints.write_seeded(shape, folder, stacked=name == "stacked experts")
    return shape, model, processor


@pytest.mark.parametrize("name", SHAPES)
def test_against_dequantised_weights(name, tmp_path):
    folder = tmp_path / "model"
    shape, model, processor = write(name, folder)
    assert b"F8_E4M3" in (folder / "model.safetensors").read_bytes()
    if DEVICE == "cuda":
        model = model.to(test_logits.TORCH_DEVICE)
        test_logits.compare(name, shape, model, processor, folder, [], tmp_path)
        return
    chats = parity.tiny_chats("tiny-command-a" if "command" in name else "tiny-qwen3.5")
    chats = {title: chats[title] for title in ("short text", "long text", "one picture")}
    expected = {title: oracle.greedy(model, processor, chat, 4) for title, chat in chats.items()}
    for ranks in (1, 2):
        with Cluster(folder, "--tensor-parallel-size", ranks) as cluster:
            print(f"{name}, {ranks}: largest error {parity.check(cluster, chats, expected):.6f}")


@pytest.mark.skipif(DEVICE != "cuda", reason="on the CPU, the test above has two ranks")
@pytest.mark.parametrize("name", TINY_FP8)
def test_two_ranks_against_dequantised_weights(name, tmp_path):
    shape, model, processor = write(name, tmp_path / "model")
    model, flags = model.to(test_logits.TORCH_DEVICE), [*degree(2), "--max-num-seqs", 8]
    flags += ["--max-num-batched-tokens", 256]
    test_logits.compare(name, shape, model, processor, tmp_path / "model", flags, tmp_path)


@pytest.mark.parametrize("name", ["tiny-qwen3.5-fp8", "tiny-qwen3.5-moe-fp8"])
def test_transformers_reads_the_blocks_as_the_reference_has_them(name, tmp_path):
    _, model, _ = write(name, tmp_path)
    theirs = oracle.load_model(tmp_path, dequantize=True).state_dict()
    assert all(torch.equal(theirs[key], weight) for key, weight in model.state_dict().items())


def test_compressed_tensors_reads_the_channels_as_the_reference_has_them(tmp_path):
    library = pytest.importorskip("compressed_tensors")
    _, model, _ = write("tiny-command-a-fp8", tmp_path)
    scheme = library.QuantizationConfig(**COMMAND_A_CHANNELS.config()).config_groups["group_0"]
    module = "model.language_model.layers.1.mlp.shared_experts.down_proj"
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    own = {key: stored[f"{module}.{key}"] for key in ("weight", "weight_scale")}
    own["weight_scale"] = own["weight_scale"].float()
    theirs = library.FloatQuantizationCompressor.decompress(own, scheme)["weight"]
    assert torch.equal(theirs, model.get_submodule(module).weight)
