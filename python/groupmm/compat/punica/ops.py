"""Each function adds into `y` [B, H2] in place, from `x` [B, H1], and records no gradient.

For SGMV, segment i is rows `s[i]:s[i + 1]`. Each address is that of a contiguous stack of layers in
the type of `x`. For BGMV each row has an index, and a negative one adds nothing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import rename_operands
from ...torch import WeightPointers, lora, segment_mm
from .._modes import without_autocast, without_gradients

__all__ = [
    "add_lora_bgmv",
    "add_lora_sgmv",
    "add_lora_sgmv_custom_cutlass",
    "add_lora_sgmv_cutlass",
    "bgmv",
    "sgmv",
    "sgmv_cutlass",
]


def _layer_of(addresses: Tensor, layer: int, k: int, n: int, is_transposed: bool) -> WeightPointers:
    if layer < 0:
        raise ValueError(f"`layer_idx` is {layer}, but cannot be negative")
    strides = (1, k) if is_transposed else (n, 1)
    return WeightPointers(addresses, (k, n), strides, offset=layer * k * n)


def _length(name: str, values: Tensor | Sequence[int]) -> int:
    try:
        return values.numel() if isinstance(values, Tensor) else len(values)
    except (TypeError, OverflowError):
        raise TypeError(f"`{name}` must be a tensor or a sequence of integers") from None


def _segments(s: Tensor, name: str, addresses: Tensor) -> tuple[Tensor, Tensor | range]:
    """The offsets and ids. The rows before `s[0]` are one more segment, which has no adapter."""
    bounds, count = _length("s", s), _length(name, addresses)
    if bounds != count + 1:
        raise ValueError(f"`s` has {bounds} bounds, but {count} addresses need {count + 1}")
    if not isinstance(s, Tensor):
        return s, range(-1, count)
    return s, torch.arange(-1, count, dtype=torch.int32, device=s.device)


def _stacked_layer(name: str, stacks: Tensor, layer: int) -> Tensor:
    if stacks.dim() != 4:
        raise ValueError(f"`{name}` has shape {list(stacks.shape)}, but must be 4-D")
    if not 0 <= layer < stacks.shape[1]:
        raise ValueError(f"`layer_idx` is {layer}, but `{name}` has {stacks.shape[1]} layers")
    return stacks[:, layer].mT


@without_gradients
def _sgmv(y: Tensor, x: Tensor, w_ptr: Tensor, s: Tensor, layer: int, is_transposed: bool) -> None:
    weights = _layer_of(w_ptr, layer, x.shape[-1], y.shape[-1], is_transposed)
    with rename_operands(out="y", weights="w_ptr", addresses="w_ptr", offs="s"):
        segment_mm(x, weights, *_segments(s, "w_ptr", w_ptr), out=y, accumulate=True)


@without_gradients
def _add_lora_sgmv(
    y: Tensor,
    x: Tensor,
    addresses: tuple[Tensor, Tensor],
    s: Tensor,
    layer: int,
    rank: int,
    are_transposed: tuple[bool, bool],
) -> None:
    if rank < 0:
        raise ValueError(f"`lora_rank` is {rank}, but cannot be negative")
    a = _layer_of(addresses[0], layer, x.shape[-1], rank, are_transposed[0])
    b = _layer_of(addresses[1], layer, rank, y.shape[-1], are_transposed[1])
    with rename_operands(lora_a="wa_ptr", lora_b="wb_ptr", offs="s"):
        lora(y, x, a, b, *_segments(s, "wa_ptr", addresses[0]))


def sgmv_cutlass(y: Tensor, x: Tensor, w_ptr: Tensor, s: Tensor, layer_idx: int) -> None:
    """The stacks are [L, H1, H2]."""
    _sgmv(y, x, w_ptr, s, layer_idx, is_transposed=False)


def sgmv(y: Tensor, x: Tensor, w_ptr: Tensor, s: Tensor, layer_idx: int) -> None:
    """The stacks are [L, H2, H1]."""
    _sgmv(y, x, w_ptr, s, layer_idx, is_transposed=True)


def add_lora_sgmv_cutlass(
    y: Tensor, x: Tensor, wa_ptr: Tensor, wb_ptr: Tensor, s: Tensor, layer_idx: int, lora_rank: int
) -> None:
    """The stacks are [L, H1, R] and [L, R, H2]."""
    _add_lora_sgmv(y, x, (wa_ptr, wb_ptr), s, layer_idx, lora_rank, (False, False))


def add_lora_sgmv_custom_cutlass(
    y: Tensor, x: Tensor, wa_ptr: Tensor, wb_ptr: Tensor, s: Tensor, layer_idx: int, lora_rank: int
) -> None:
    """The stacks are [L, R, H1] and [L, R, H2]."""
    _add_lora_sgmv(y, x, (wa_ptr, wb_ptr), s, layer_idx, lora_rank, (True, False))


def add_lora_sgmv(
    y: Tensor, x: Tensor, wa_ptr: Tensor, wb_ptr: Tensor, s: Tensor, layer_idx: int, lora_rank: int
) -> None:
    """The stacks are [L, R, H1] and [L, H2, R], as `sgmv` takes them."""
    _add_lora_sgmv(y, x, (wa_ptr, wb_ptr), s, layer_idx, lora_rank, (True, True))


@without_gradients
def bgmv(
    y: Tensor, x: Tensor, w_T_all: Tensor, indicies: Tensor, layer_idx: int, scale: float
) -> None:
    """`w_T_all` is [count, L, H2, H1]."""
    weights = _stacked_layer("w_T_all", w_T_all, layer_idx)
    with rename_operands(out="y", weights="w_T_all", ids="indicies", alpha="scale"):
        segment_mm(x, weights, ids=indicies, alpha=scale, out=y, accumulate=True)


@without_gradients
def add_lora_bgmv(
    y: Tensor,
    x: Tensor,
    wa_T_all: Tensor,
    wb_T_all: Tensor,
    indicies: Tensor,
    layer_idx: int,
    scale: float,
) -> None:
    """The stacks are [count, L, R, H1] and [count, L, H2, R]."""
    a = _stacked_layer("wa_T_all", wa_T_all, layer_idx)
    b = _stacked_layer("wb_T_all", wb_T_all, layer_idx)
    names = rename_operands(lora_a="wa_T_all", lora_b="wb_T_all", ids="indicies", alpha="scale")
    with names, without_autocast(a.device):
        lora(y, x, a, b, ids=indicies, alpha=scale)
