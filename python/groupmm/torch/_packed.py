"""Quantised weights as the operand of a call, and the order of the 4-bit codes in their words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_TRANSPOSED = ".mT"


@dataclass(eq=False)
class Packed:
    """The native module reads these fields. It stands for [E, K, N], or transposed [E, N, K]."""

    format: str
    packed: Tensor
    scales: Tensor
    global_scales: Tensor | None = None
    zero_points: Tensor | None = None
    is_transposed: bool = False

    @staticmethod
    def from_tensors(label: str, tensors: Sequence[Tensor]) -> Packed:
        """Undoes `label` and `tensors`."""
        format, extra = label.removesuffix(_TRANSPOSED), tensors[2] if len(tensors) > 2 else None
        global_scales, zero_points = (extra, None) if format == "nvfp4" else (None, extra)
        return Packed(format, tensors[0], tensors[1], global_scales, zero_points, format != label)

    @property
    def label(self) -> str:
        """All that its tensors do not say. Exported programs hold it."""
        return self.format + _TRANSPOSED if self.is_transposed else self.format

    @property
    def tensors(self) -> list[Tensor]:
        extra = self.zero_points if self.global_scales is None else self.global_scales
        return [self.packed, self.scales] if extra is None else [self.packed, self.scales, extra]

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, n, words = self.packed.shape
        k = words if self.format == "fp8" else 2 * self.packed.element_size() * words
        return (experts, n, k) if self.is_transposed else (experts, k, n)

    @property
    def mT(self) -> Packed:
        extras = self.global_scales, self.zero_points
        return Packed(self.format, self.packed, self.scales, *extras, not self.is_transposed)

    def dim(self) -> int:
        return 3

    def __len__(self) -> int:
        return self.packed.shape[0]


def grouped(tensor: Tensor, size: int, dim: int = -1) -> Tensor:
    """Divides a dimension into groups of that size."""
    return torch.unflatten(tensor, dim, (tensor.shape[dim] // size, size))


def unpack_nibbles(words: Tensor) -> Tensor:
    """The codes along the last dimension as uint8, from the lowest bits of each word up."""
    pairs = words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def pack_nibbles(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Undoes `unpack_nibbles`. Zeros fill the last word."""
    if spare := -codes.shape[-1] % (2 * dtype.itemsize):
        codes = torch.nn.functional.pad(codes, (0, spare))
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
    return grouped(pairs, dtype.itemsize).view(dtype).squeeze(-1)
