"""Sends a call to the native module, by the cheapest way that PyTorch can follow.

That is straight there, or through an autograd function if it needs a gradient. It becomes an
operator only while something watches operators, since that doubles the host's time.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _get_function_stack_at, _is_any_autocast_enabled, _len_torch_function_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext

from .. import _native
from . import _autocast, _gradients, _operators, _overrides
from ._call import PLAIN, Call, Form, Settings, is_traced, listed, tensors_of
from ._refusals import needs_gradient, refuse_out

_F = TypeVar("_F", bound=Callable[..., Any])


class _Product(torch.autograd.Function):
    """Takes the call, and then the tensors of its a, b and bias for autograd to see."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Tensor) -> Any:
        result = _native.multiply(call)
        _gradients.save(ctx, call)
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        of_a, of_b, of_bias = _gradients.gradients(ctx, grads, multiply_unasked)
        return None, *of_a, *of_b, *of_bias


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _gradients.save(ctx, _operators.to_call(inputs, []))
    # PyTorch takes an empty list of integers for one of tensors, and wants a list back.
    ctx.no_gradients = [[] if isinstance(x, list) and not x else None for x in inputs[3:]]


def _operator_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    return *_gradients.gradients(ctx, grads, multiply_unasked), *ctx.no_gradients


_operators.define_multiply(_operators.with_gradients(_operator_gradients, _save_operator))


def applying(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`Function.apply` wraps this for `torch.func`, which costs a tenth of a call."""
    apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def differentiable(*arguments: Any) -> Any:
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError("groupmm's gradients do not work under `torch.func`")
        return apply(*arguments)

    return differentiable


_differentiable = applying(_Product)


def _has_function_mode() -> bool:
    """The one behind `torch.set_default_device` watches no operator."""
    modes = map(_get_function_stack_at, range(_len_torch_function_stack()))
    return any(type(mode) is not DeviceContext for mode in modes)


def is_watched() -> bool:
    return is_traced() or bool(_len_torch_function_stack() and _has_function_mode())


def needs_operator(tensors: list[Tensor]) -> bool:
    return is_watched() or tensors[0].is_meta or not {type(x) for x in tensors}.issubset(PLAIN)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def without_gradients(function: _F) -> _F:
    """`torch.no_grad`, which `jit.trace` and `make_fx` do not record. They do record `detach`."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not is_dynamo_compiling() and is_watched():
            arguments = tuple(map(_detached, arguments))
            keywords = {name: _detached(value) for name, value in keywords.items()}
        with torch.no_grad():
            return function(*arguments, **keywords)

    return cast(_F, call)


def multiply(call: Call, asks: bool = True) -> Any:
    """Ignores autocast. It `asks` whatever may take over PyTorch's own product."""
    _, (a, b, offs, sizes, bias), (out, _), _ = call
    factors = tensors_of(a) + tensors_of(b)
    inputs = factors + tensors_of(bias)
    tensors = inputs + tensors_of(out)
    if not factors or not all(issubclass(kind, Tensor) for kind in {type(x) for x in tensors}):
        return _native.multiply(call)  # it has nothing to do, or an argument to refuse
    is_differentiated = needs_gradient(tensors)
    if is_differentiated and out is not None:
        refuse_out()

    if needs_operator(tensors + [cuts for cuts in (offs, sizes) if isinstance(cuts, Tensor)]):
        theirs = _overrides.product(call, multiply_unasked) if asks else None
        return _operators.multiply(call) if theirs is None else theirs
    if is_differentiated:
        result = _differentiable(call, *inputs)
        return list(result) if isinstance(result, tuple) else result
    result = _native.multiply(call)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result


def multiply_unasked(call: Call) -> Any:
    """For the steps of a call that nothing has taken over, such as its backward pass."""
    return multiply(call, False)


def run(form: Form, operands: tuple[Any, ...], output: tuple[Any, Any], settings: Settings) -> Any:
    """A call as the public functions get it."""
    a, b, offs, sizes, bias = operands
    if _is_any_autocast_enabled():
        # A cast may unwrap a subclass, so it is asked first.
        call = listed(form, operands, output, settings)
        is_plain = type(a) in PLAIN and type(b) in PLAIN and not _len_torch_function_stack()
        theirs = None if is_plain else _overrides.product(call, multiply_unasked)
        return multiply(_autocast.cast(call), False) if theirs is None else theirs
    cuts = sizes if offs is None else offs
    # The usual call skips the handling of lists, which would cost the host a tenth more.
    if (
        not is_watched()
        and bias is None
        and output[0] is None
        and type(a) in PLAIN
        and type(b) in PLAIN
        and type(cuts) is Tensor
        and not a.is_meta
        and forward_ad._current_level < 0
    ):
        if (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
            return _differentiable((form, operands, output, settings), a, b)
        return _native.multiply((form, operands, output, settings))
    return multiply(listed(form, operands, output, settings))
