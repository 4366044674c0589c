"""Brings a stored state dict of `GroupedLinear` into the form of the module that loads it."""

from typing import Any

import torch
from torch import Tensor


def extra_state_name(index: int) -> str:
    """A distributed checkpoint of Megatron has one for each expert."""
    return f"_extra_state{index or ''}"


def is_empty(extra_state: Any) -> bool:
    return extra_state is None or (isinstance(extra_state, Tensor) and extra_state.numel() == 0)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.equal(a, b)
    return is_empty(a) and is_empty(b)


def merge_extra_states(state: dict[str, Any], prefix: str, count: int) -> None:
    """Leaves one entry, which is a list if the experts' states differ."""
    first = state.setdefault(prefix + extra_state_name(0), None)
    others = [state.pop(prefix + extra_state_name(index), first) for index in range(1, count)]
    if not all(other is first or _is_same(other, first) for other in others):
        state[prefix + extra_state_name(0)] = [first, *others]


def _plain_stack(stack: Any, kind: str) -> Any:
    if hasattr(stack, "split_into_quantized_tensors"):  # a `GroupedTensor`, which cannot be indexed
        members = stack.split_into_quantized_tensors()
        stack = torch.stack([x.dequantize() if hasattr(x, "quantize_") else x for x in members])
    # A `GroupedTensor` holds each bias as a matrix of one row.
    return stack.squeeze(1) if kind == "bias" and stack.dim() == 3 else stack


def convert(state: dict[str, Any], prefix: str, kind: str, count: int, is_stacked: bool) -> None:
    """Takes separate parameters for a stack, and the reverse. Of both, the module's form counts."""
    key, names = prefix + kind, [f"{prefix}{kind}{index}" for index in range(count)]
    has_entries = count > 0 and all(name in state for name in names)
    if is_stacked and (key in state or has_entries):
        entries = [state.pop(name, None) for name in names]
        state[key] = _plain_stack(state[key] if key in state else torch.stack(entries), kind)
    elif has_entries:
        state.pop(key, None)
    elif key in state and len(stack := _plain_stack(state[key], kind)) == count > 0:
        del state[key]
        state.update(zip(names, stack, strict=True))
