"""The forward and backward passes of `GroupedLinear`, each of them one grouped launch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ... import UnsupportedOptionError, rename_operands
from ..._pytorch import dense, foreach_zero_, version_of
from ...torch import grouped_mm, grouped_wgrad
from ._launch import launch, launch_bias_gradient

# Weights or biases: a list, or one stack.
Parameters: TypeAlias = Tensor | list[Tensor]
Splits: TypeAlias = Tensor | Sequence[int] | None

_ZERO_FLAGS = "zero_out_wgrad", "zero_tensor_dummy_wgrad"


class Request(NamedTuple):
    """A call's arguments."""

    weights: Parameters
    biases: Parameters | None
    m_splits: Splits
    out: Tensor | None
    dgrad_out: Tensor | None
    fuses_accumulation: bool
    is_first_microbatch: bool
    # Where the weights' gradients wait for `backward_dw`, if they do.
    delayed: deque[Callable[[], None]] | None
    delays_biases: bool


def tensors_of(operand: Parameters | None) -> list[Tensor]:
    return operand if isinstance(operand, list) else [] if operand is None else [operand]


def _like(operand: Parameters, tensors: Sequence[Tensor]) -> Parameters:
    return list(tensors) if isinstance(operand, list) else tensors[0]


def _cast(weights: Sequence[Tensor], x: Tensor, is_autocast: bool) -> Sequence[Tensor]:
    return [weight.to(x.dtype) for weight in weights] if is_autocast else weights


def _split_like(operand: Parameters, stack: Tensor) -> Sequence[Tensor]:
    return stack.unbind() if isinstance(operand, list) else [stack]


def _gradient_dtype(parameters: Parameters, dy: Tensor) -> torch.dtype:
    return dy.dtype if tensors_of(parameters)[0].dtype == dy.dtype else torch.float32


def _main_grad(index: int, weight: Any) -> Tensor:
    # Megatron's FSDP makes the buffer only when it is asked for.
    getter = getattr(weight, "get_main_grad", None)
    main_grad = getter() if getter else getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor):
        raise ValueError(f"`fuse_wgrad_accumulation` is set, but weight {index} has no `main_grad`")
    if getter:
        weight.main_grad = main_grad
    return main_grad


def _accumulate_into_main_grads(request: Request, x: Tensor, dy: Tensor) -> None:
    weights = tensors_of(request.weights)
    trained = {i: _main_grad(i, weight) for i, weight in enumerate(weights) if weight.requires_grad}
    overwritten = [
        main_grad
        for i, main_grad in trained.items()
        if request.is_first_microbatch or getattr(weights[i], "overwrite_main_grad", False)
    ]
    accumulate = len(overwritten) < len(trained)
    if accumulate and overwritten:
        foreach_zero_(overwritten)
    # A frozen weight among trained ones has no buffer, so its gradient is thrown away.
    some = next(iter(trained.values()))
    outputs = [trained[i] if i in trained else torch.empty_like(some) for i in range(len(weights))]
    out = _like(request.weights, outputs)
    with torch.no_grad(), rename_operands(out="main_grad"):
        launch(grouped_wgrad, dy, x, sizes=request.m_splits, out=out, accumulate=accumulate)


def _placeholders(weights: list[Tensor]) -> list[Tensor | None]:
    """Megatron reduces a `main_grad` in a hook, which fires only if autograd gets a gradient."""
    found: list[Tensor | None] = [None] * len(weights)
    unread = None
    for index, weight in enumerate(weights):
        if weight.requires_grad and hasattr(weight, "grad_added_to_main_grad"):
            weight.grad_added_to_main_grad = True
            if any(getattr(weight, flag, False) for flag in _ZERO_FLAGS):
                found[index] = torch.zeros_like(weight)
            else:
                # Autograd keeps an alias as it is, and would copy a tensor that it got twice.
                unread = torch.empty_like(weight) if unread is None else unread
                found[index] = unread.detach()
    return found


def _weight_gradients(request: Request, x: Tensor | None, dy: Tensor) -> list[Tensor | None]:
    """`x` is None if no weight is trained."""
    weights, sizes = request.weights, request.m_splits
    if x is not None and request.fuses_accumulation:
        _accumulate_into_main_grads(request, x, dy)
    elif x is not None:
        dtype = _gradient_dtype(weights, dy)
        stack = launch(grouped_wgrad, dy, x, sizes=sizes, out_dtype=dtype)
        return list(_split_like(weights, stack))
    return [None] * len(tensors_of(weights))


def _bias_gradients(request: Request, dy: Tensor) -> list[Tensor | None]:
    biases, sizes = request.biases, request.m_splits
    if biases is not None and any(bias.requires_grad for bias in tensors_of(biases)):
        stack = launch_bias_gradient(dy, sizes=sizes, out_dtype=_gradient_dtype(biases, dy))
        return list(_split_like(biases, stack))
    return [None] * len(tensors_of(biases))


def _delay(request: Request, x: Tensor | None, dy: Tensor) -> Callable[[], None]:
    """What `backward_dw` will do. The caller may reuse its `m_splits` before then."""
    biases = request.biases if request.delays_biases else None
    sizes = request.m_splits.clone() if isinstance(request.m_splits, Tensor) else request.m_splits
    request = request._replace(biases=biases, m_splits=sizes)
    x, dy = None if x is None else x.detach(), dy.detach()
    versions = [(tensor, version_of(tensor)) for tensor in (x, dy) if tensor is not None]

    def finish() -> None:
        if any(version_of(tensor) != version for tensor, version in versions):
            raise RuntimeError(
                "an input or an output's gradient was modified in place before `backward_dw`"
            )
        parameters = tensors_of(request.weights) + tensors_of(request.biases)
        grads = _weight_gradients(request, x, dy) + _bias_gradients(request, dy)
        for parameter, grad in zip(parameters, grads, strict=True):
            if grad is None or not parameter.requires_grad:
                continue
            if parameter.grad is None:
                parameter.grad = grad.to(parameter.dtype)
            else:
                parameter.grad.add_(grad)

    return finish


class Linear(torch.autograd.Function):
    """Takes `x` [T, K], the request, and then its weights and biases for autograd to see."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, request: Request, is_autocast: bool, *parameters: Tensor
    ) -> Tensor:
        weights, biases, sizes = tensors_of(request.weights), request.biases, request.m_splits
        if is_autocast and biases is not None:
            cast = [bias if bias.dtype == x.dtype else bias.float() for bias in tensors_of(biases)]
            biases = _like(biases, cast)
        b = _like(request.weights, [weight.mT for weight in _cast(weights, x, is_autocast)])
        out = {} if request.out is None else {"out": request.out, "keep_tail": True}
        with rename_operands(mat_a="inp", mat_b="weight", sizes="m_splits"):
            y: Tensor = launch(grouped_mm, x, b, sizes=sizes, bias=biases, **out)

        is_saved = isinstance(sizes, Tensor)
        ctx.save_for_backward(
            sizes if is_saved else None,
            x if any(weight.requires_grad for weight in weights) else None,
            *(weights if x.requires_grad else ()),
        )
        ctx.request = request._replace(m_splits=None if is_saved else sizes, out=None)
        ctx.is_autocast = is_autocast
        # The caller's buffer stays out of the graph, so that it can be used again.
        return y if request.out is None else y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved_sizes, x, *saved_weights = ctx.saved_tensors
        request, dy, dx = ctx.request, dense(dy), None
        if torch.is_grad_enabled() and (request.fuses_accumulation or request.delayed is not None):
            raise UnsupportedOptionError(
                "`create_graph` is not supported with `fuse_wgrad_accumulation` or "
                "`delay_wgrad_compute`, whose gradients autograd does not see"
            )
        if saved_sizes is not None:
            request = request._replace(m_splits=saved_sizes)
        if saved_weights:
            b = _like(request.weights, _cast(saved_weights, dy, ctx.is_autocast))
            out = {} if request.dgrad_out is None else {"out": request.dgrad_out, "keep_tail": True}
            with rename_operands(out="dgrad_out"):
                dx = launch(grouped_mm, dy, b, sizes=request.m_splits, **out)

        weights, biases = tensors_of(request.weights), tensors_of(request.biases)
        of_weights: list[Tensor | None] = [None] * len(weights)
        if request.delayed is None:
            of_weights = _weight_gradients(request, x, dy)
        elif any(parameter.requires_grad for parameter in weights + biases):
            request.delayed.append(_delay(request, x, dy))
        if request.fuses_accumulation:
            of_weights = _placeholders(weights)
        of_biases = [None] * len(biases) if request.delays_biases else _bias_gradients(request, dy)
        return dx, None, None, *of_weights, *of_biases
