"""The backward pass of a 16-bit layer whose result is f32. The core takes a 16-bit `dy` only.

`dy` is rounded, as the factor of a product is, for every gradient but that of `bias_out`.
Gradients are linear in it, so in f16 exact powers of two keep `dy`, and the rows that are made
from it, within range: one for each token, and for the sums over an expert's tokens one for each
expert.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._call import mapped, tensors_of
from ._moe_call import Layer
from ._rounding import largest_of_rows, normalizer
from ._routing import route

# The places of the inputs.
_X, _WEIGHTS, _W_IN, _W_OUT, _BIAS_IN, _BIAS_OUT = range(6)


def _of_bias_out(layer: Layer, dy: Tensor, experts: int) -> Tensor:
    (_, weights, *_), (ids, *_), _, _, settings = layer
    routing = route(ids, experts)
    rows = routing.gather(dy).mul_(weights.flatten()[routing.slots].unsqueeze(1))
    operands: Any = rows, [], routing.offs, None, None
    sums: Tensor = _native.multiply(("column_sums", operands, (None, None), settings))
    return sums


def _native_pass(layer: Layer, dy: Tensor, saved: Tensor, places: dict[int, Any]) -> None:
    _native.moe_backward(layer, (dy, saved), tuple(map(places.get, range(6))))


def _scaled_pass(
    layer: Layer, dy: Tensor, saved: Tensor, places: dict[int, Any], factors: list[Any]
) -> None:
    """`factors` are those of the routing weights, of each token's `dy`, and of each expert."""
    (x, weights, *rest), *others = layer
    of_weights, of_tokens, of_experts = factors
    scaled: Any = (x, weights * of_weights, *rest), *others
    found = {
        index: mapped(lambda like: torch.empty_like(like, dtype=torch.float32), place)
        for index, place in places.items()
    }
    _native_pass(scaled, dy, saved, found)
    for index, place in places.items():
        if isinstance(place, list):
            scales = of_experts.unbind()
        else:
            scales = [of_tokens if index < _W_IN else of_experts.view(-1, *[1] * (place.dim() - 1))]
        for out, sums, scale in zip(
            tensors_of(place), tensors_of(found[index]), scales, strict=True
        ):
            torch.div(sums, scale, out=out)


def _normalized_passes(layer: Layer, dy: Tensor, saved: Tensor, places: dict[int, Any]) -> None:
    largest = largest_of_rows(dy)
    of_tokens = normalizer(largest)
    part, sums = (dy * of_tokens).half(), {i: x for i, x in places.items() if i != _X}
    if sums.keys() <= {_WEIGHTS}:
        _scaled_pass(layer, part, saved, places, [1, of_tokens, None])
        return
    if _X in places:
        _scaled_pass(layer, part, saved, {_X: places[_X]}, [1, of_tokens, None])
    experts, ids = len(layer[0][2]), layer[1][0].long()
    ids = torch.where((ids >= 0) & (ids < experts), ids, experts)
    by_expert = largest.new_zeros(experts + 1)
    by_expert.scatter_reduce_(0, ids.flatten(), largest.expand_as(ids).flatten(), "amax")
    of_experts = normalizer(by_expert)
    of_weights = (of_experts[ids] / of_tokens).clamp_(max=1)  # only a row of zeros has more
    _scaled_pass(layer, part, saved, sums, [of_weights, of_tokens, of_experts[:-1]])


def backward(layer: Layer, dy: Tensor, saved: Tensor, gradients: tuple[Any, ...]) -> None:
    """`gradients` has a place, or None, for each of the layer's inputs."""
    places = {index: place for index, place in enumerate(gradients) if place is not None}
    if (of_bias_out := places.pop(_BIAS_OUT, None)) is not None:
        of_bias_out.copy_(_of_bias_out(layer, dy, len(of_bias_out)))
    if places and saved.dtype == torch.float16:
        _normalized_passes(layer, dy, saved, places)
    elif places:
        _native_pass(layer, dy.to(saved.dtype), saved, places)
