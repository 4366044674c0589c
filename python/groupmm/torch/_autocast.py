"""Autocast, by the rules that PyTorch has for its own GEMMs."""

from typing import Any

import torch
from torch import Tensor

from ._call import mapped


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which `tensor` is multiplied: that of autocast if it applies, else its own."""
    # Making `tensor.device` would cost more than all the rest.
    kind, dtype = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None, tensor.dtype
    if kind and torch.is_autocast_enabled(kind) and dtype.is_floating_point:
        return torch.get_autocast_dtype(kind) if dtype.itemsize in (2, 4) else dtype
    return dtype


def may_cast(first: Any, *output_dtypes: torch.dtype | None) -> bool:
    """Autocast leaves a call alone if an output in another 16-bit type fixes its type."""
    if not isinstance(first, Tensor):
        return False
    fixed = set(output_dtypes) - {None, torch.float32}
    return not fixed or fixed == {compute_dtype(first)}


def _cast(tensor: Tensor) -> Tensor:
    dtype = compute_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def cast_operand(operand: Any) -> Any:
    return mapped(_cast, operand)


def cast_bias(bias: Any) -> Any:
    """A bias is added in f32, so rounding one of that type would gain nothing."""
    return mapped(lambda x: x if x.dtype == torch.float32 else _cast(x), bias)
