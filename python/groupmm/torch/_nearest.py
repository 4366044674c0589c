"""Rounds weights to the nearest values of a format.

Each function takes f32 weights [1, N, K], the type that they had, and the size of a group along K.
It returns the arguments of that format's constructor. These run on any device. The core has its
own for the host, and `tests/conversions.txt` holds both to the same bytes.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._packed import grouped, pack_nibbles

_E2M1_MAX, _E4M3_MAX = 6.0, 448.0
_TINY = torch.finfo(torch.float32).tiny
_Rounding: TypeAlias = Callable[[Tensor, torch.dtype, int], tuple[Tensor, ...]]


def _divided(groups: Tensor, scales: Tensor) -> Tensor:
    """A scale may have been rounded to zero."""
    return (groups / scales.masked_fill(scales == 0, math.inf).unsqueeze(-1)).flatten(-2)


def _e2m1(values: Tensor) -> Tensor:
    """The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A tie goes to the even code."""
    size, codes = values.abs(), values.signbit().to(torch.uint8) << 3
    for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes += size >= midpoint if below % 2 else size > midpoint
    return pack_nibbles(codes, torch.uint8)


def _mxfp4(weights: Tensor, dtype: torch.dtype, size: int) -> tuple[Tensor, ...]:
    """The least power of two that clips nothing, unless a value could then overflow `dtype`."""
    groups = grouped(weights, size)
    fraction, exponent = groups.abs().amax(-1).clamp(min=_TINY).frexp()
    greatest = math.floor(math.log2(min(torch.finfo(dtype).max, 2**128) / _E2M1_MAX))
    exponent = (exponent - 3 + (fraction > _E2M1_MAX / 8)).clamp(-126, greatest)
    return _e2m1(_divided(groups, exponent.float().exp2())), (exponent + 127).to(torch.uint8)


def _nvfp4(weights: Tensor, _: torch.dtype, size: int) -> tuple[Tensor, ...]:
    groups = grouped(weights, size)
    exact = groups.abs().amax(-1) / _E2M1_MAX
    whole = (pad(exact.flatten(1), (0, 1)).amax(1) / _E4M3_MAX).clamp(min=_TINY).view(-1, 1, 1)
    scales = (exact / whole).clamp(max=_E4M3_MAX).to(torch.float8_e4m3fn)
    return _e2m1(_divided(groups, scales.float() * whole)), scales, whole.flatten()


def _int4(weights: Tensor, dtype: torch.dtype, size: int) -> tuple[Tensor, ...]:
    groups = grouped(weights, size)
    scales = torch.maximum(groups.amax(-1) / 7, groups.amin(-1) / -8).abs().to(dtype)
    codes = _divided(groups, scales.float()).round().clamp(-8, 7) + 8
    return pack_nibbles(codes.to(torch.uint8), torch.int32), scales


def _fp8(weights: Tensor, _: torch.dtype, size: int) -> tuple[Tensor, ...]:
    """Its blocks are square."""
    experts, n, k = weights.shape
    padded = weights.new_zeros(experts, n + -n % size, k + -k % size)
    padded[:, :n, :k] = weights
    blocks = grouped(grouped(padded, size), size, 1)
    scales = (blocks.abs().amax((2, 4), keepdim=True) / _E4M3_MAX).clamp(min=_TINY)
    values = (blocks / scales).clamp(-_E4M3_MAX, _E4M3_MAX).flatten(3).flatten(1, 2)
    return values[:, :n, :k].contiguous().to(torch.float8_e4m3fn), scales[:, :, 0, :, 0]


# Each format's function, and its sizes of a group, of which the first that divides K is usual.
FORMATS: dict[str, tuple[_Rounding, tuple[int, ...]]] = {
    "mxfp4": (_mxfp4, (32,)),
    "nvfp4": (_nvfp4, (16,)),
    "int4": (_int4, (128, 64, 32)),
    "fp8": (_fp8, (128,)),
}
