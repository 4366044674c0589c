"""The LoRA operators of Punica 1.1, at any rank and width, on any device. See `ops`."""

from . import ops
from .ops import (
    add_lora_bgmv,
    add_lora_sgmv,
    add_lora_sgmv_custom_cutlass,
    add_lora_sgmv_cutlass,
    bgmv,
    sgmv,
    sgmv_cutlass,
)

__all__ = [
    "add_lora_bgmv",
    "add_lora_sgmv",
    "add_lora_sgmv_custom_cutlass",
    "add_lora_sgmv_cutlass",
    "bgmv",
    "ops",
    "sgmv",
    "sgmv_cutlass",
]
