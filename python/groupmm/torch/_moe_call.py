"""A layer as the native module takes it, and as an operator's arguments."""

from typing import Any, TypeAlias, cast

import torch
from torch import Tensor

from ._call import Operand, Settings, refuse_tensor, tensors_of
from ._operators import SETTINGS

# x, expert_weights, w_in, w_out, bias_in, bias_out: all that have gradients
Inputs: TypeAlias = tuple[Tensor, Tensor, Operand, Operand, Tensor | None, Tensor | None]
# expert_ids, scale_in, scale_out
Constants: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None]
# activation, gate_alpha, gate_limit
Gate: TypeAlias = tuple[str, float | None, float | None]
# The fourth is `out_dtype`.
Layer: TypeAlias = tuple[Inputs, Constants, Gate, torch.dtype | None, Settings]

# Each input is a list of tensors, and one bit of `lists` says whether it is really a list.
ARGUMENTS = (
    "Tensor[] x, Tensor[] expert_weights, Tensor[] w_in, Tensor[] w_out, Tensor[] bias_in, "
    "Tensor[] bias_out, Tensor expert_ids, Tensor? scale_in, Tensor? scale_out, int lists, "
    f"str activation, float? gate_alpha, float? gate_limit, ScalarType? out_dtype, {SETTINGS}"
)
# How many arguments have gradients, and how many hold tensors.
INPUTS, TENSORS = 6, 9


def to_arguments(layer: Layer) -> tuple[Any, ...]:
    inputs, constants, gate, out_dtype, settings = layer
    refuse_tensor("gate_alpha", gate[1])
    refuse_tensor("gate_limit", gate[2])
    lists = sum(1 << bit for bit, given in enumerate(inputs) if isinstance(given, list))
    return *[tensors_of(given) for given in inputs], *constants, lists, *gate, out_dtype, *settings


def as_inputs(groups: Any, lists: int) -> Any:
    """Undoes what `to_arguments` does to the inputs, or to their gradients."""
    return tuple(
        list(tensors)
        if lists >> bit & 1 and tensors is not None
        else next(iter(tensors or ()), None)
        for bit, tensors in enumerate(groups)
    )


def to_layer(arguments: tuple[Any, ...]) -> Layer:
    lists, activation, alpha, limit, out_dtype, *settings = arguments[TENSORS:]
    layer = (
        as_inputs(arguments[:INPUTS], lists),
        arguments[INPUTS:TENSORS],
        (activation, alpha, limit),
        out_dtype,
        tuple(settings),
    )
    return cast(Layer, layer)
