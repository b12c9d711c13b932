"""FP8 checkpoints and LoRA adapters, each against a float32 checkpoint of the values it stands for.

tests/reference checks both against transformers and peft.
"""

import json
import re
import shutil

import numpy as np
import pytest

import parity
from cluster import DEVICE, FIXTURES, Cluster, device_flags, run
from tensor_files import read_tensors, widen, write_tensors
from test_serve import failure

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the limits are float32's")

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CHANNEL = {"num_bits": 8, "type": "float", "strategy": "channel"}
UP = "model.layers.1.mlp.up_proj.weight"


def compressed(weights=CHANNEL, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}} | more


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, changes):
    """A change of None removes the tensor."""
    write_tensors(path, {k: v for k, v in (read_tensors(path) | changes).items() if v is not None})


def write_fp8(folder, quantization):
    """A wider tiny-llama. Returns the values that its tensors stand for."""
    shutil.copytree(FIXTURES / "tiny-llama", folder)
    edit(folder / "config.json", hidden_size=256, intermediate_size=384)
    edit(folder / "config.json", quantization_config=quantization)
    rng, stored, exact = np.random.default_rng(0), {}, {}
    side, suffix = (128, "_scale_inv") if quantization["quant_method"] == "fp8" else (1, "_scale")
    for name, old in read_tensors(folder / "model.safetensors").items():
        shape = [{64: 256, 104: 384}.get(n, n) for n in old.shape]
        stored[name] = exact[name] = rng.normal(0, 0.3, shape).astype("f4")
        if "_proj" in name:
            values = rng.integers(0, 0x50, shape, "u1") | rng.integers(0, 2, shape, "u1") << 7
            grid = (shape[0] // side, shape[1] // side if side > 1 else 1)
            scales = rng.uniform(0.01, 0.05, grid).astype("f4")
            stored |= {name: values, name + suffix: scales}
            exact[name] = widen(values) * scales.repeat(side, 0).repeat(side, 1)
    write_tensors(folder / "model.safetensors", stored)
    return exact


def logprobs(model, *flags):
    """The likeliest tokens' over a few steps, after a picture if the model takes one."""
    pictures = (model / "processor_config.json").exists()
    chat = parity.tiny_chats("tiny-smolvlm")["one picture" if pictures else "three turns"]
    request = chat.greedy_request(4) | {"logprobs": True, "top_logprobs": 5}
    with Cluster(model, *flags) as cluster:
        steps = cluster.call("/v1/chat/completions", request)["choices"][0]["logprobs"]["content"]
    return np.array([[top["logprob"] for top in step["top_logprobs"]] for step in steps])


def plain_twin(model, tensors):
    twin = shutil.copytree(model, model.with_name("twin"))
    edit(twin / "config.json", quantization_config=None)
    write_tensors(twin / "model.safetensors", tensors)
    return twin


@pytest.mark.parametrize("quantization", [BLOCKS, compressed()], ids=["blocks", "channels"])
def test_fp8_is_its_values_times_its_scales(tmp_path, quantization):
    model = tmp_path / "model"
    wanted = logprobs(plain_twin(model, write_fp8(model, quantization)))
    for ranks in (1, 2):
        assert abs(logprobs(model, "--tensor-parallel-size", ranks) - wanted).max() <= 1e-3


def test_dummy_fp8_takes_a_byte_a_weight_in_the_modules_that_are_listed(tmp_path):
    model = shutil.copytree(FIXTURES / "tiny-llama", tmp_path / "model")
    edit(model / "config.json", hidden_size=256, intermediate_size=8192)

    def mebibytes(quantization):
        edit(model / "config.json", quantization_config=quantization)
        with Cluster(model, "--load-format=dummy", "--max-num-batched-tokens=8") as cluster:
            return int(re.search(r"(\d+) MiB of weights", cluster.log)[1])

    plain = mebibytes(None)  # its six MLP matrices have 2 Mi weights each
    assert 12 <= plain - mebibytes(BLOCKS) <= 13
    assert 8 <= plain - mebibytes(BLOCKS | {"modules_to_not_convert": ["down_proj"]}) <= 9
    assert 6 <= plain - mebibytes(compressed(ignore=[r"re:.*layers\.1\."])) <= 7


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        (BLOCKS | {"weight_block_size": [64, 64]}, "weight_block_size is supported only as"),
        (BLOCKS | {"activation_scheme": "static"}, "activation_scheme is 'static'"),
        ({"quant_method": "fp8"}, "one scale a tensor is not supported"),
        (BLOCKS, "must be multiples of 128, and one is 64"),
        (compressed(), "must be multiples of 16, and one is 104"),
        (compressed(CHANNEL | {"num_bits": 4}), "group_0.weights.num_bits"),
        (compressed(CHANNEL | {"type": "int"}), "group_0.weights.type is 'int'"),
        (compressed(CHANNEL | {"strategy": "tensor"}), "strategy is 'tensor'"),
        (compressed(inputs={"dynamic": False}), "input_activations.dynamic is false"),
        (compressed(kv_cache_scheme=CHANNEL), "kv_cache_scheme is set"),
    ],
)
def test_other_quantization_is_refused_by_name(tmp_path, quantization, cause):
    model = shutil.copytree(FIXTURES / "tiny-llama", tmp_path / "model")
    edit(model / "config.json", quantization_config=quantization)
    assert cause in failure(model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{UP}_scale_inv": None}, f"{UP}_scale_inv is missing"),
        ({f"{UP}_scale_inv": np.ones((384, 1), "f4")}, "[384, 1], but config.json implies [3, 2]"),
        ({f"{UP}_scale_inv": np.full((3, 2), np.inf, "f2")}, "_inv holds a value that is not fin"),
        ({f"{UP}_scale_inv": np.full((3, 2), 256, "f4")}, f"{UP}_scale_inv holds the scale 256,"),
        ({f"{UP}_scale_inv": np.full((3, 2), -300, "f2")}, f"{UP}_scale_inv holds the scale -300,"),
        ({UP: np.eye(384, 256, -383, "u1") * 0x7F}, f"{UP} holds a value that is not finite"),
        ({UP: np.ones((384, 256), "f4")}, f"{UP} is F32, but is multiplied together with FP8"),
        ({"model.norm.weight": np.ones(256, "u1")}, "model.norm.weight is F8_E4M3, which only"),
    ],
)
def test_a_bad_fp8_tensor_is_named(tmp_path, changes, cause):
    write_fp8(tmp_path / "model", BLOCKS)
    edit_tensors(tmp_path / "model" / "model.safetensors", changes)
    assert cause in failure(tmp_path / "model")


@pytest.mark.parametrize("name", [UP.replace("up_", "down_"), "model.embed_tokens.weight"])
def test_an_fp8_nan_is_named_by_the_last_rank_whether_kept_or_widened(tmp_path, name):
    model = tmp_path / "model"
    values = np.ones(write_fp8(model, compressed())[name].shape, "u1")
    values[-1, -1] = 0xFF
    scales = np.ones((len(values), 1), "f4")
    edit_tensors(model / "model.safetensors", {name: values, f"{name}_scale": scales})
    done = run("tessera", "serve", model, "--port", 0, *device_flags(), "--tensor-parallel-size", 2)
    assert done.returncode == 1 and "is ready" not in done.stdout
    assert f"{name} holds a value that is not finite" in done.stderr.splitlines()[-1]


def write_adapter(folder, tensors, modules, **settings):
    """Of rank 4 and alpha 8. Returns each adapted tensor's B A."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_dora": False, "loftq_config": {}}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    rng, factors, products = np.random.default_rng(1), {}, {}
    for name in filter(re.compile(rf"({modules})\.weight").search, tensors):
        rows, cols = tensors[name].shape
        a, b = (rng.normal(0, 0.08, shape).astype("f4") for shape in ((4, cols), (rows, 4)))
        module = "base_model.model." + name.removesuffix(".weight")
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        products[name] = b @ a
    write_tensors(folder / "adapter_model.safetensors", factors)
    return products


@pytest.mark.parametrize("modules", ["language_model.*_proj(_qkv|_a)?", r"visual.*(qkv|fc\d)"])
def test_an_adapter_is_merged(tmp_path, modules):
    model, adapter = shutil.copytree(FIXTURES / "tiny-qwen3.5", tmp_path / "model"), tmp_path / "a"
    tensors = {k: widen(v) for k, v in read_tensors(model / "model.safetensors").items()}
    own = {"down_proj": 1, "linear_fc2": 1}
    products = write_adapter(adapter, tensors, modules, use_rslora=True, alpha_pattern=own)
    for name, product in products.items():
        tensors[name] += product * (own.get(name.split(".")[-2], 8) / 4**0.5)
    wanted = logprobs(plain_twin(model, tensors))
    got = logprobs(model, "--lora", adapter, "--tensor-parallel-size", 2)
    assert abs(got - wanted).max() <= 1e-3 < 0.05 < abs(logprobs(model) - wanted).max()


Q = "base_model.model.model.layers.0.self_attn.q_proj"
NORM = "base_model.model.model.norm"
LAST_IS_NAN = np.append(np.ones(1023), np.nan).astype("f4").reshape(256, 4)


@pytest.mark.parametrize(
    ("settings", "changes", "cause"),
    [
        ({"use_dora": True}, {}, "use_dora is set"),
        ({"alora_invocation_tokens": [5]}, {}, "alora_invocation_tokens is set"),
        ({"peft_type": "IA3"}, {}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights is 'pissa'"),
        ({"rank_pattern": {"q_proj": 8}}, {}, "q_proj does not have the rank 8"),
        ({"rank_pattern": {"(": 8}}, {}, "is broken"),
        ({}, {f"{Q}.lora_B.weight": None}, "q_proj.lora_B.weight is missing"),
        ({}, {f"{Q}.lora_A.weight": None}, "q_proj.lora_B.weight belongs to nothing"),
        ({}, {f"{Q}.lora_A.weight": np.ones((4, 8), "f4")}, "does not fit the model's [256, 64]"),
        ({}, {f"{Q}.lora_B.weight": np.ones((256, 4), "i4")}, "lora_B.weight is I32"),
        ({}, {f"{Q}.lora_B.weight": LAST_IS_NAN}, "lora_B.weight holds a value that is not finite"),
        ({}, {f"{NORM}.weight": np.ones(8, "f4")}, "does not fit the model's [64]"),
        (
            {},
            {
                f"{NORM}.lora_A.weight": np.ones((4, 1), "f4"),
                f"{NORM}.lora_B.weight": np.ones((64, 4), "f4"),
            },
            "norm.lora_A.weight belongs to nothing",
        ),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, settings, changes, cause):
    model, adapter = FIXTURES / "tiny-llama", tmp_path / "adapter"
    write_adapter(adapter, read_tensors(model / "model.safetensors"), "q_proj", **settings)
    edit_tensors(adapter / "adapter_model.safetensors", changes)
    last = failure(model, "--lora", adapter)
    assert "--lora" in last and cause in last


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (None, "readout.safetensors: No such file"),
        ({"weight": np.ones((26, 64), "f4")}, "[26, 64], but config.json implies [255, 64]"),
        ({"weight": np.ones((255, 64), "f4"), "bias": np.ones(255, "f4")}, "only `weight`"),
    ],
)
def test_a_bad_readout_is_named(tmp_path, tensors, cause):
    model = shutil.copytree(FIXTURES / "tiny-llama", tmp_path / "model")
    (model / "decision_config.json").write_text("{}")
    if tensors:
        write_tensors(model / "readout.safetensors", tensors)
    done = run("tessera-worker", model, "--router", f"ipc://{tmp_path}/nobody", *device_flags())
    assert done.returncode == 1 and cause in done.stderr
