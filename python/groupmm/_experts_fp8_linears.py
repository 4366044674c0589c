"""The linear layers beside the experts of an FP8 checkpoint, where transformers has no kernel."""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import finegrained_fp8

from ._experts_frozen import refusing_gradients
from ._experts_weights import refuse_cast
from .torch import QuantizedWeights, grouped_mm


@functools.cache
def _has_fp8_kernel() -> bool:
    """Whether transformers can run its FP8 linear layers on this machine's GPU."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9):
        return False
    try:
        finegrained_fp8.load_finegrained_fp8_kernel()
    except Exception as error:  # it comes from the Hub, which has many ways to fail
        warnings.warn(f"groupmm runs the FP8 linear layers too: {error}", stacklevel=1)
        return False
    return True


def _as_stack(linear: Any) -> QuantizedWeights:
    refuse_cast("an FP8 layer's weight", linear.weight)
    return QuantizedWeights.fp8(linear.weight[None], linear.weight_scale_inv[None])


def _is_frozen(key: str) -> bool:
    return key.startswith("weight")


class FP8Linear(finegrained_fp8.FP8Linear):
    has_kernel = False

    def forward(self, input: Tensor) -> Tensor:
        if self.has_kernel and input.is_cuda and self.weight.dtype.itemsize == 1:
            return super().forward(input)
        bias = None if self.bias is None else self.bias[None]
        y = grouped_mm(input, _as_stack(self), sizes=[math.prod(input.shape[:-1])], bias=bias)
        return refusing_gradients(y, self, _is_frozen)


class FP8GroupedLinear(finegrained_fp8.FP8GroupedLinear):
    """A group's rows may begin within a block of scales, so the weights are widened."""

    has_kernel = False

    def forward(self, x: Tensor) -> Tensor:
        if self.has_kernel and x.is_cuda and self.weight.dtype.itemsize == 1:
            return super().forward(x)
        weight = _as_stack(self).dequantize(x.dtype)[0].mT.view(self.n_groups, -1, x.shape[-1])
        y = torch.einsum("...gk,gnk->...gn", x, weight)
        y = refusing_gradients(y, self, _is_frozen)
        return y if self.bias is None else y + self.bias.view(self.n_groups, -1)


_LINEARS = {kind.__base__: kind for kind in (FP8Linear, FP8GroupedLinear)}


def replace(model: nn.Module) -> None:
    """It comes before loading, since offloading keeps the `forward` that it finds."""
    for module in model.modules():
        if type(module) in _LINEARS:
            module.__class__ = _LINEARS[type(module)]


def finish(model: nn.Module) -> None:
    """The loader has made their weights require the gradients that they do not have."""
    for module in model.modules():
        if isinstance(module, FP8Linear | FP8GroupedLinear):
            module.has_kernel = _has_fp8_kernel()
            module.weight.requires_grad_(False)
            module.weight_scale_inv.requires_grad_(False)
