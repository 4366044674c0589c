"""Sends a call to the native module, through autograd only if it needs a gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _native
from ._autograd import Product
from ._call import Call, Form, Settings, listed, tensors_of

_differentiable: Any = Product.apply


class NotDifferentiableError(ValueError, RuntimeError):
    """A bad argument, which PyTorch's own operators report as a RuntimeError."""


def _needs_gradient(tensors: list[Tensor]) -> bool:
    wanted = (isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)
    return torch.is_grad_enabled() and any(wanted)


def _refuse_tangents(call: Call) -> None:
    a, b, _, _, bias = call[1]
    for tensor in tensors_of(a) + tensors_of(b) + tensors_of(bias):
        if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError("groupmm has no forward-mode differentiation")


def run(form: Form, operands: tuple[Any, ...], output: tuple[Any, Any], settings: Settings) -> Any:
    a, b, _, _, bias = operands
    if forward_ad._current_level >= 0:
        _refuse_tangents(listed(form, operands, output, settings))
    # The usual call skips the handling of lists, which would cost the host a tenth more.
    if bias is None and output[0] is None and isinstance(a, Tensor) and isinstance(b, Tensor):
        if (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
            return _differentiable((form, operands, output, settings), a, b)
        return _native.multiply((form, operands, output, settings))

    call = listed(form, operands, output, settings)
    _, (a, b, _, _, bias), (out, _), _ = call
    factors = tensors_of(a) + tensors_of(b)
    inputs = factors + tensors_of(bias)
    if factors and _needs_gradient(inputs + tensors_of(out)):
        if out is not None:
            raise NotDifferentiableError(
                "`out` does not support automatic differentiation, but an argument requires "
                "grad; call under `torch.no_grad()`, or without `out`"
            )
        result = _differentiable(call, *inputs)
        return list(result) if isinstance(result, tuple) else result
    result = _native.multiply(call)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result
