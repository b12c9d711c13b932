"""`--lora` through a real cluster, against the peft package running the adapter unmerged."""

import peft
import pytest
import torch

import checkpoints
import oracle
import parity
import test_logits
from checkpoints import TINY, TINY_FP8
from cluster import DEVICE, FIXTURES, Cluster

EVERY_PROJECTION = r".*(proj(_qkv|_z|_a|_b)?|qkv|fc\d|linear_\d)"


def adapt(model, folder, **settings):
    """Adapts the model in place, as if trained, and saves the adapter."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for name, weight in adapted.named_parameters():
        if weight.requires_grad:
            lora = "lora_B" in name or "lora_embedding_A" in name
            weight.data += torch.randn_like(weight) * (0.08 if lora else 0.02)
    adapted.requires_grad_(False).eval().save_pretrained(folder)


def check(name, shape, model, processor, folder, scratch, ranks=1):
    flags = ["--lora", scratch / "adapter"]
    if DEVICE == "cuda":
        model = model.to(test_logits.TORCH_DEVICE)
        test_logits.compare(name, shape, model, processor, folder, flags, scratch)
        return
    chats = parity.tiny_chats(name)
    chats = {title: chats[title] for title in ("three turns", "one picture") if title in chats}
    expected = {title: oracle.greedy(model, processor, chat, 4) for title, chat in chats.items()}
    with Cluster(folder, *flags, "--tensor-parallel-size", ranks) as cluster:
        print(f"{name}: largest error {parity.check(cluster, chats, expected):.6f}")
    with Cluster(folder) as cluster:
        errors = [parity.logprob_error(cluster, chats[title], expected[title]) for title in chats]
    assert max(errors) > parity.LIMIT, "the adapter changes too little to be tested"


def check_fixture(name, scratch, ranks=1, **settings):
    folder = FIXTURES / name
    model, processor = oracle.load_model(folder), oracle.load_processor(folder)
    adapt(model, scratch / "adapter", **settings)
    check(name, TINY[name], model, processor, folder, scratch, ranks)


@pytest.mark.parametrize("name", TINY)
def test_every_projection_of_every_family(name, tmp_path):
    ranks = 3 if name == "tiny-smolvlm" else 1 if name == "tiny-minicpm-4.6" else 2
    check_fixture(name, tmp_path, ranks, target_modules=EVERY_PROJECTION)


SETTINGS = {
    "patterns and rsLoRA": {
        "target_modules": ["q_proj", "v_proj", "down_proj", "linear_fc1"],
        "use_rslora": True,
        "rank_pattern": {"q_proj": 9, r"layers\.[12]\.mlp\.down_proj": 2},
        "alpha_pattern": {"v_proj": 1, "^model.visual.merger.linear_fc1": 3},
    },
    "tied embeddings": {"target_modules": ["embed_tokens"]},
    "tied head": {"target_modules": ["lm_head"]},
    "both, kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "whole modules": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "q_norm"]},
    "a convolution and a table": {"target_modules": ["patch_embed.proj", "pos_embed"]},
    "biases": {"target_modules": ["linear_fc2", "up_proj"], "bias": "all"},
}


@pytest.mark.parametrize("settings", SETTINGS)
def test_other_settings(settings, tmp_path):
    check_fixture("tiny-qwen3.5", tmp_path, 2, **SETTINGS[settings])


@pytest.mark.parametrize("name", ["tiny-qwen3.5-moe", "tiny-command-a"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": [], "target_parameters": ["experts.down_proj"]},
        {
            "target_modules": [],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"],
            "rank_pattern": {"experts.gate_up_proj": 6},
        },
    ],
)
def test_routed_experts(name, settings, tmp_path):
    check_fixture(name, tmp_path, 2, **settings)


def test_an_adapter_of_the_language_model_alone(tmp_path):
    """Its modules are named model.layers.N, without the language_model of the checkpoint."""
    folder = FIXTURES / "tiny-qwen3.5"
    text = oracle.hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    adapt(text, tmp_path / "adapter", target_modules=["k_proj", "gate_proj"])
    model, processor = oracle.load_model(folder), oracle.load_processor(folder)
    model.model.language_model.layers = text.model.layers
    check("tiny-qwen3.5", TINY["tiny-qwen3.5"], model, processor, folder, tmp_path)


def test_on_an_fp8_checkpoint(tmp_path):
    shape, folder = TINY_FP8["tiny-qwen3.5-fp8"], tmp_path / "model"
    model, processor = checkpoints.write_seeded(shape, folder)
    adapt(model, tmp_path / "adapter", target_modules=["up_proj", "v_proj", "in_proj_z"])
    check("tiny-qwen3.5", shape, model, processor, folder, tmp_path, 2)
