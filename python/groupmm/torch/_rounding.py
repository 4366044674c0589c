"""Brings the gradient of an f32 result to a GEMM of 16-bit operands.

bf16 has the range of f32, so rounding is enough. f16 has not: it would make 1e5 infinite, and 1e-8
zero, though the gradients that follow from them may fit.
"""

import torch
from torch import Tensor

from ._call import Options

_F16 = torch.finfo(torch.float16)
# A value that is brought into range stays this many doublings from 1, on its own side.
_MARGIN = 4


def rounded(dy: Tensor, dtype: torch.dtype) -> Tensor:
    """`dy` for operands of `dtype`. For f16 it stays f32, and the operands must be upcast."""
    if (dy.dtype, dtype) != (torch.float32, torch.float16):
        return dy.to(dtype)
    size = dy.detach().abs()
    return torch.where((size >= _F16.smallest_normal) & (size <= _F16.max), dy.half(), dy)


def allows_tf32(options: Options, working: torch.dtype, dtype: torch.dtype) -> Options:
    """TF32 has the precision of f16 and the range of f32, so it suits operands that were upcast."""
    is_upcast = options.allow_tf32 is None and working != dtype
    return options._replace(allow_tf32=True) if is_upcast else options


def largest_of_rows(dy: Tensor) -> Tensor:
    """Each row's largest finite magnitude, as a column."""
    if dy.shape[-1] == 0:
        return dy.new_zeros(*dy.shape[:-1], 1)
    return dy.detach().abs().nan_to_num_(0, 0).amax(-1, keepdim=True)


def normalizer(largest: Tensor) -> Tensor:
    """For operands that are not upcast: a power of two that takes `largest` into the range of f16.

    It is 1 if that is within it, since a caller may have scaled the loss to suit the later rows.
    """
    exponent = torch.frexp(largest).exponent
    shift = torch.where(largest > _F16.max, _MARGIN - exponent, 0)
    shift = torch.where(
        (largest < _F16.smallest_normal) & (largest > 0), -_MARGIN - exponent, shift
    )
    return shift.clamp(-126, 126).float().exp2()
