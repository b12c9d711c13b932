"""The two FP8 forms that the families are published in."""

import re
from dataclasses import dataclass
from typing import Any

import torch

BLOCK, LARGEST = 128, 448
STACKED = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True)
class Fp8:
    """transformers' 128 x 128 blocks, or else compressed-tensors' scale for each output."""

    blocks: bool
    plain: tuple[str, ...]  # patterns for the linear modules that stay bfloat16

    def config(self) -> dict[str, Any]:
        if self.blocks:
            return {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [BLOCK, BLOCK],
                "modules_to_not_convert": list(self.plain),
            }
        number = {"num_bits": 8, "type": "float", "symmetric": True}
        group = {
            "targets": ["Linear"],
            "weights": number | {"strategy": "channel", "dynamic": False},
            "input_activations": number | {"strategy": "token", "dynamic": True},
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": [f"re:{pattern}" for pattern in self.plain],
        }

    def covers(self, name: str, weight: torch.Tensor) -> bool:
        linear = name.endswith(STACKED) or (weight.ndim == 2 and "embed" not in name)
        module = name.removesuffix(".weight")
        return linear and not any(re.match(pattern, module) for pattern in self.plain)

    def scale_name(self, name: str) -> str:
        return name + ("_scale_inv" if self.blocks else "_scale")

    def spread(self, scales: torch.Tensor) -> torch.Tensor:
        """A scale for each value, or one that broadcasts to them."""
        if not self.blocks:
            return scales.float()
        return scales.float().repeat_interleave(BLOCK, -1).repeat_interleave(BLOCK, -2)

    def quantize(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Scales are up to four times what they need be, so that a wrong one shows."""
        size = weight.float().abs()
        if self.blocks:
            peaks = size.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK)).amax((-3, -1))
        else:
            peaks = size.amax(-1, keepdim=True)
        slack = 1.01 + 3 * torch.rand(peaks.shape, generator=torch.Generator().manual_seed(0))
        scales = (peaks * slack.to(peaks.device) / LARGEST).bfloat16()
        return (weight.float() / self.spread(scales)).to(torch.float8_e4m3fn), scales


QWEN_BLOCKS = Fp8(True, ("lm_head", r".*visual\.", r".*in_proj_[ab]$", r".*gate$"))
COMMAND_A_CHANNELS = Fp8(
    False, ("lm_head", ".*vision_tower", ".*multi_modal_projector", ".*self_attn", r".*gate$")
)
