"""Converts other layouts of int4 weights to that of compressed-tensors, and back."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._errors import ArgumentTypeError, ArgumentValueError, UnsupportedOptionError
from .._pytorch import has_values
from ._packed import grouped, pack_nibbles, unpack_nibbles

# Of the eight columns in a word of AWQ's, the one that each nibble holds, and the inverse.
_AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def _require(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if tensor.shape != shape:
        found, wanted = list(tensor.shape), list(shape)
        raise ArgumentValueError(f"`{name}` has shape {found}, but must be {meaning} = {wanted}")


def check(qweight: Tensor, scales: Tensor, qzeros: Tensor, is_awq: bool) -> None:
    """What would otherwise fail in the conversion, or be reported in terms of its result."""
    for name, tensor in ("qweight", qweight), ("qzeros", qzeros):
        if tensor.dtype != torch.int32:
            raise ArgumentTypeError(f"`{name}` is {tensor.dtype}, but must be torch.int32")
    if qweight.dim() != 3:
        shape, meaning = list(qweight.shape), "[E, K, N/8]" if is_awq else "[E, K/8, N]"
        raise ArgumentValueError(f"`qweight` has shape {shape}, but must be a stack {meaning}")
    experts, rows, columns = qweight.shape
    k, n = (rows, 8 * columns) if is_awq else (8 * rows, columns)
    groups = scales.shape[1] if scales.dim() == 3 else 0
    if scales.shape != (experts, groups, n) or k % (8 if groups == 1 else 32 * groups or k + 1):
        raise ArgumentValueError(
            f"`scales` has shape {list(scales.shape)}, but must be [E, K/g, N] = "
            f"[{experts}, {k}/g, {n}], where g is a multiple of 32, or K"
        )
    _require("qzeros", qzeros, (experts, groups, -(-n // 8)), "[E, K/g, N/8]")


def groups_in_order(packed: Tensor, scales: Tensor) -> Tensor:
    """The `g_idx` of weights that were quantised without act-order."""
    experts, k = packed.shape[0], 8 * packed.shape[2]
    groups = torch.arange(k, device=packed.device) * scales.shape[2] // max(k, 1)
    return groups.repeat(experts, 1)


def refuse_act_order(g_idx: Tensor, in_order: Tensor) -> None:
    _require("g_idx", g_idx, in_order.shape, "[E, K]")
    if has_values(g_idx) and (g_idx != in_order.to(g_idx.device)).any():
        raise UnsupportedOptionError(
            "`g_idx` puts the groups out of order, but act-order (desc_act) is not supported"
        )


def _by_expert(convert: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    """Bounds the memory that unpacked codes take."""
    return torch.cat([convert(expert) for expert in torch.split(stack, 1)])


def _reordered(words: Tensor, order: list[int]) -> Tensor:
    return pack_nibbles(grouped(unpack_nibbles(words), 8)[..., order].flatten(-2), torch.int32)


def awq_words(words: Tensor, inverse: bool = False) -> Tensor:
    """Puts the nibbles of each word in their columns' order."""
    order = _AWQ_COLUMNS if inverse else _AWQ_NIBBLES
    return _by_expert(lambda part: _reordered(part, order), words)


def transposed_codes(words: Tensor) -> Tensor:
    """[E, K, N/8] gives [E, N, K/8], and the reverse."""
    return _by_expert(lambda part: pack_nibbles(unpack_nibbles(part).mT, torch.int32), words)


def plus(words: Tensor, number: int) -> Tensor:
    """Adds to each code, modulo 16."""
    return pack_nibbles((unpack_nibbles(words) + number % 16) & 15, torch.int32)


def packed_zero_points(zero_points: Tensor, shape: tuple[int, ...]) -> Tensor:
    """[E, N, K/g] gives [E, N/8, K/g]."""
    if zero_points.dtype.is_floating_point or zero_points.dtype == torch.bool:
        raise ArgumentTypeError(f"`zero_points` is {zero_points.dtype}, but must hold integers")
    _require("zero_points", zero_points, shape, "[E, N, K/g]")
    if has_values(zero_points) and ((zero_points < 0) | (zero_points > 15)).any():
        raise ArgumentValueError(
            f"`zero_points` ranges from {zero_points.min()} to {zero_points.max()}, but must hold "
            "unsigned codes from 0 to 15; add 8 to signed ones"
        )
    return pack_nibbles(zero_points.to(torch.uint8).mT, torch.int32).mT.contiguous()


def unpacked_zero_points(words: Tensor, n: int) -> Tensor:
    return unpack_nibbles(words.mT)[..., :n].mT.contiguous()
