"""Converts OCP's E4M3 to FNUZ, on any device. The core does the same on the host."""

import torch
from torch import Tensor

from .._errors import ArgumentTypeError, ArgumentValueError
from .._pytorch import has_values
from ._call import require_tensors

_E8M0 = torch.float8_e8m0fnu, torch.uint8
_FLOATS = torch.float32, torch.bfloat16, torch.float16


def _doubled(scales: Tensor) -> Tensor:
    if scales.dtype in _E8M0:
        exponents = scales.view(torch.uint8)
        doubled = (exponents + (exponents != 255)).view(scales.dtype)
        overflows = exponents == 254
    else:
        doubled = torch.where(scales.isnan(), scales, 2 * scales)
        overflows = doubled.isinf() & scales.isfinite()
    if has_values(scales) and overflows.any():
        rule = "`scales{}` is too large to be doubled in {}, as FNUZ needs"
        raise ArgumentValueError(rule, overflows.nonzero()[0].tolist(), scales.dtype)
    return doubled


def fp8_to_fnuz(weights: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """New weights in `float8_e4m3fnuz` and new scales, which stand for exactly the same values.

    `weights` are `float8_e4m3fn`, and `scales` are f32, bf16, f16, E8M0 or its uint8. Both have any
    shape, and keep their layout. Each code is halved and each scale doubled. NaN stays NaN, and -0
    becomes 0. It waits for the device, to refuse a scale that would overflow.
    """
    require_tensors(weights=weights, scales=scales)
    if weights.dtype != torch.float8_e4m3fn:
        raise ArgumentTypeError("`weights` is {}, but must be torch.float8_e4m3fn", weights.dtype)
    if scales.dtype not in _E8M0 + _FLOATS:
        raise ArgumentTypeError("`scales` is {}, but must be f32, bf16, f16 or E8M0", scales.dtype)
    doubled, given = _doubled(scales.detach()), weights.detach().view(torch.uint8)
    # The same bits stand for half the value, except that FNUZ has its NaN in the place of -0.
    codes = given.clone().masked_fill_(given == 0x80, 0).masked_fill_(given | 0x80 == 0xFF, 0x80)
    return codes.view(torch.float8_e4m3fnuz), doubled
