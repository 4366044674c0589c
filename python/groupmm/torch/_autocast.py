"""Autocast, by the rules that PyTorch has for its own GEMMs."""

from typing import Any

import torch
from torch import Tensor

from ._call import mapped


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which `tensor` is multiplied: that of autocast if it applies, else its own."""
    kind = tensor.device.type
    is_eligible = kind in ("cpu", "cuda") and tensor.is_floating_point()
    if is_eligible and tensor.dtype.itemsize in (2, 4) and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def may_cast(first: Any, *output_dtypes: torch.dtype | None) -> bool:
    """Autocast leaves a call alone if an output in another 16-bit type fixes its type."""
    if not isinstance(first, Tensor):
        return False
    return all(dtype in (None, torch.float32, compute_dtype(first)) for dtype in output_dtypes)


def cast_operand(operand: Any) -> Any:
    return mapped(lambda x: x.to(compute_dtype(x)), operand)


def cast_bias(bias: Any) -> Any:
    """A bias is added in f32, so rounding one of that type would gain nothing."""
    return mapped(lambda x: x if x.dtype == torch.float32 else x.to(compute_dtype(x)), bias)
