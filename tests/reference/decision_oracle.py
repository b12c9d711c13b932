"""What transformers, in float32, makes of decision requests. Run as a script, it rewrites
tests/fixtures/parity/decisions.json:

PYTHONPATH=tests/e2e python tests/reference/decision_oracle.py
"""

import base64
import io
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers as hf
from PIL import Image

import decision_tools as tools
from decision_tools import Body
from oracle import PICTURE_INPUTS


class Decider:
    """A bare Qwen3.5, asked one question at a time."""

    def __init__(self, folder: Path, max_pixels: int) -> None:
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        self.processor.image_processor.size = {"shortest_edge": 65536, "longest_edge": max_pixels}
        self.model, report = hf.Qwen3_5Model.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="sdpa", output_loading_info=True
        )
        assert not report["missing_keys"], report
        self.model.requires_grad_(False)

    def see_ahead(self) -> None:
        def unmask(_: object, args: Any, kwargs: Body) -> tuple[Any, Body]:
            length = kwargs["hidden_states"].shape[1]
            return args, kwargs | {"attention_mask": torch.ones(1, 1, length, length).bool()}

        for layer in self.model.language_model.layers:
            if hasattr(layer, "self_attn"):
                layer.self_attn.register_forward_pre_hook(unmask, with_kwargs=True)

    def adapt(self, adapter: Path) -> None:
        """Each branch stays apart from its weight, as PEFT runs it."""
        config = json.loads((adapter / "adapter_config.json").read_text())
        scale = config["lora_alpha"] / config["r"]
        tensors = safetensors.torch.load_file(adapter / "adapter_model.safetensors")
        for name in (name for name in tensors if ".lora_A." in name):
            path = name.removeprefix("base_model.model.model.").removesuffix(".lora_A.weight")
            path = f"language_model.{path}" if path.startswith("layers.") else path
            a, b = tensors[name], tensors[name.replace("lora_A", "lora_B")]
            self.model.get_submodule(path).register_forward_hook(
                lambda _, x, y, a=a, b=b: y + scale * (x[0] @ a.T @ b.T)
            )

    def last_state(self, prompt: str, urls: list[str]) -> tuple[torch.Tensor, int]:
        files = [io.BytesIO(base64.b64decode(url.partition(",")[2])) for url in urls]
        images = [np.array(Image.open(file).convert("RGB")) for file in files]
        encode = self.processor if images else self.processor.tokenizer
        inputs = encode(text=[prompt], return_tensors="pt", **{"images": images} if images else {})
        given = {key: inputs[key] for key in ["input_ids", *PICTURE_INPUTS] if key in inputs}
        self.model.rope_deltas = None
        states = self.model(**given, use_cache=False).last_hidden_state[0]
        return states[-1], len(states)

    def answer(self, prompts: dict[str, tuple[str, int]], urls: list[str], rows: Any) -> Body:
        """Each prompt comes with its number of options."""
        expected: Body = {"input_tokens": 0, "probabilities": {}}
        for key, (prompt, count) in prompts.items():
            state, length = self.last_state(prompt, urls)
            p = (rows[:count] @ state).softmax(0)
            expected["input_tokens"] += length
            expected["probabilities"][key] = [round(x, 6) for x in p.tolist()]
        return expected


def d3_expected(folder: Path) -> Body:
    config = json.loads((folder / "decision_config.json").read_text())
    rows = safetensors.torch.load_file(folder / "readout.safetensors")["weight"]
    decider = Decider(folder, 1638400)
    if config["attention_mode"] == "noncausal_full_attention":
        decider.see_ahead()
    return {
        name: decider.answer(
            {
                key: (tools.d3_prompt(body, q), len(tools.d3_options(q)))
                for key, q in body["questions"].items()
            },
            body.get("images", []),
            rows / config["temperature"],
        )
        for name, body in tools.d3_cases().items()
    }


def cua_expected(folder: Path, kind: str) -> Body:
    decider = Decider(folder / "base", 1 << 24)
    decider.adapt(folder / kind)
    letters = decider.processor.tokenizer.convert_tokens_to_ids(list(tools.LETTERS))
    return {
        name: decider.answer(
            {
                k: (tools.cua_prompt(body, q), len(q["criteria"]))
                for k, q in body["questions"].items()
            },
            tools.screenshot_of(body),
            decider.model.get_input_embeddings().weight[letters],
        )
        for name, body in tools.cua_cases(kind).items()
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        cua = tools.write_cua(Path(scratch, "cua"))
        expected = {"d3": d3_expected(tools.write_d3(Path(scratch, "d3")))}
        expected |= {kind: cua_expected(cua, kind) for kind in ("text", "multimodal")}
    lines = [f"{json.dumps(model)}: {json.dumps(cases)}" for model, cases in expected.items()]
    tools.STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
