"""The derivatives that a call does not have. Each is an error, and never a silent zero."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

_NO_TANGENTS = "groupmm has no forward-mode differentiation"


class NotDifferentiableError(ValueError, RuntimeError):
    """A bad argument, which PyTorch's own operators report as a RuntimeError."""


def needs_gradient(tensors: list[Tensor]) -> bool:
    """Refuses tangents too."""
    for tensor in tensors if forward_ad._current_level >= 0 else ():
        if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError(_NO_TANGENTS)
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def refuse_dropped_tangents(tensors: list[Tensor]) -> None:
    """For an operator's kernel, which `torch.func.jvp` calls without them."""
    if eager_transforms.JVP_NESTING:
        raise NotImplementedError(_NO_TANGENTS)
    needs_gradient(tensors)


def refuse_out(*_: Any) -> NoReturn:
    raise NotDifferentiableError(
        "`out` does not support automatic differentiation, but an argument requires grad; call "
        "under `torch.no_grad()`, or without `out`"
    )


def refuse_fp8(*_: Any) -> NoReturn:
    raise NotDifferentiableError(
        "FP8 gradients are not supported, but an argument requires grad; call under "
        "`torch.no_grad()`"
    )
