"""Refuses the gradients of quantised parameters, which a model may have been told to train."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from . import NotDifferentiableError


class _Zero(torch.autograd.Function):
    """Autograd reaches it only if it wants the gradient of one of those parameters."""

    @staticmethod
    def forward(ctx: Any, name: str, like: Tensor, *_: Tensor) -> Tensor:
        ctx.name_of_first = name
        return like.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotDifferentiableError(
            "{} requires grad, but quantised weights and their scales are frozen; call "
            "`requires_grad_(False)` on them, or load the model dequantised to train them",
            ctx.name_of_first,
        )


def refusing_gradients(y: Tensor, module: nn.Module, is_frozen: Callable[[str], bool]) -> Tensor:
    """The module's result. Its backward pass raises if it should reach a frozen parameter.

    The forward pass does not, since transformers' own FP8 parameters require grad by default.
    """
    if not torch.is_grad_enabled():
        return y
    parameters = module.named_parameters(recurse=False)
    if not (trained := {name: x for name, x in parameters if x.requires_grad and is_frozen(name)}):
        return y
    name = f"{type(module).__name__}.{next(iter(trained))}"
    zero: Tensor = _Zero.apply(name, y.detach(), *trained.values())  # type: ignore[no-untyped-call]
    return y + zero
