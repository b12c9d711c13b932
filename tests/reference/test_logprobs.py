"""The CPU backend, through a real cluster, against transformers in float32."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers as hf
from PIL import Image

import checkpoints
import oracle
import parity
from cluster import DEVICE, FIXTURES, Cluster
from parity import Chat

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="test_logits.py checks CUDA")


@pytest.mark.parametrize("name", parity.TINY_MODELS)
def test_tiny_checkpoints(name):
    print(f"{name}: largest error {parity.check_tiny(name, oracle.tiny_expected(name)):.6f}")


def check_folder(folder, chats, steps):
    model, processor = oracle.load_model(folder), oracle.load_processor(folder)
    expected = {name: oracle.greedy(model, processor, chat, steps) for name, chat in chats.items()}
    with Cluster(folder, "--max-num-batched-tokens", 48) as cluster:
        error = parity.check(cluster, chats, expected)
    return error, [processor.decode(case["tokens"]) for case in expected.values()]


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tiny-command-a", {"expert_selection_fn": "softmax"}),
        ("tiny-command-a", {"norm_topk_prob": False, "num_experts_per_tok": 2}),
        ("tiny-command-a", {"shared_expert_combination_strategy": "sum"}),
        ("tiny-command-a", {"rms_norm_eps": 1e-5, "logit_scale": 0.25}),
        ("tiny-command-a", {"layer_types": None, "sliding_window_pattern": 2}),
        ("tiny-qwen3.5", {"layer_types": None, "full_attention_interval": 4}),
        ("tiny-qwen3.5-moe", {"num_experts_per_tok": 1, "rms_norm_eps": 1e-2}),
        ("tiny-llama", {"rope_parameters": {"rope_theta": 5e5, **LLAMA3_ROPE}}),
        ("tiny-llama", {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE}),
        (
            "tiny-llama",
            {"rope_parameters": {"rope_theta": 1e4, "rope_type": "linear", "factor": 4.0}},
        ),
    ],
)
def test_other_settings(name, settings, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(settings)
    (folder / "config.json").write_text(json.dumps(config))
    assert check_folder(folder, parity.text_chats(150), 8)[0] <= parity.LIMIT


def test_the_tower_under_its_published_tensor_names(tmp_path):
    folder = shutil.copytree(FIXTURES / "tiny-command-a", tmp_path / "model")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    renamed = {
        k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in tensors.items()
    }
    assert renamed.keys() != tensors.keys()
    safetensors.torch.save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    assert check_folder(folder, parity.tiny_chats("tiny-command-a"), 8)[0] <= parity.LIMIT


def test_experts_stored_one_by_one(tmp_path):
    folder = shutil.copytree(FIXTURES / "tiny-qwen3.5-moe", tmp_path / "model")
    model = checkpoints.seeded_model(checkpoints.TINY["tiny-qwen3.5-moe"].blueprint())
    model.save_pretrained(folder)
    assert b"mlp.experts.7.gate_proj.weight" in (folder / "model.safetensors").read_bytes()
    assert check_folder(folder, parity.tiny_chats("tiny-qwen3.5-moe"), 8)[0] <= parity.LIMIT


@pytest.mark.parametrize("name", ["tiny-minicpm-4.6", "tiny-minicpm-4.7"])
def test_four_times_the_rows(name, tmp_path):
    folder = oracle.in_4x_mode(name, tmp_path / "model")
    assert check_folder(folder, parity.tiny_chats(name), 8)[0] <= parity.LIMIT


@pytest.mark.parametrize("name", ["tiny-qwen3.5", "tiny-qwen3.5-moe"])
def test_the_language_model_saved_alone(name, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(
        FIXTURES / name, dtype=torch.float32, use_kernels=False
    )
    model.save_pretrained(tmp_path)
    hf.AutoTokenizer.from_pretrained(FIXTURES / name).save_pretrained(tmp_path)
    assert oracle.read_config(tmp_path)["model_type"].endswith("_text")
    assert check_folder(tmp_path, parity.text_chats(150), 8)[0] <= parity.LIMIT


def photograph_chats(name, folder):
    """Few tiles, since each takes seconds on a CPU. The photographs come with scikit-image."""
    data = pytest.importorskip("skimage.data")
    if name == oracle.SMOLVLM:
        Image.fromarray(data.chelsea()[40:260]).save(folder / "cat.jpg")
        question = [folder / "cat.jpg", "What animal is this?"]
        return {"three tiles": Chat([question], {"size": {"longest_edge": 1024}})}
    Image.fromarray(data.coffee()).save(folder / "coffee.png")
    question = [folder / "coffee.png", "What is in the cup?"]
    return {"one tile": Chat([question], {"do_image_splitting": False})}


@pytest.mark.parametrize("name", [oracle.SMOLVLM, oracle.SMOLVLM2, oracle.SMOLLM2])
def test_published_checkpoints(name, tmp_path):
    folder = oracle.folder_of(name)
    chats = {
        "question": Chat([["What is the capital of France?"]]),
        "turns": parity.text_chats(0)["three turns"],
    }
    if not oracle.is_text_only(folder):
        chats |= photograph_chats(name, tmp_path)
    error, answers = check_folder(folder, chats, 8)
    print(f"{name}: largest error {error:.6f} in {answers}")
