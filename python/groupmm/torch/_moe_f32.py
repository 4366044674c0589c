"""The backward pass of a 16-bit layer whose result is f32. The core takes a 16-bit `dy` only.

`dy` is rounded, as the operand of a GEMM is, for every gradient but that of `bias_out`.
Gradients are linear in it, so in f16 exact powers of two keep `dy`, and the rows that are made
from it, within range: one for each token, and for the sums over an expert's tokens one for each
expert.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native
from ._call import Gemm, Options, mapped, tensors_of
from ._moe_lora import FACTORS, stacked
from ._op import Gradients
from ._rounding import largest_of_rows, normalizer
from ._routing import Routing

if TYPE_CHECKING:
    from ._moe_op import Layer

# The inputs that have a row for each token. The others have an entry for each expert.
_BY_TOKEN = {"x", "expert_weights"}


def _experts_of_slots(call: Layer) -> Tensor:
    """Each slot's expert, or a negative number. Tables on the host reach the device by value."""
    experts, x, ones = len(call.w_in), call.x, call.dy.new_ones
    if call.expert_ids is not None:
        routing = Routing(call.expert_ids, experts, call.expert_map)
        ids = routing.row_experts[routing.row_of_slot]
        return ids.masked_fill_(ids == experts, -1)
    numbers = torch.arange(experts, device=x.device)
    if call.counts is None:
        stack, exact = (numbers + 1.0).float().view(-1, 1, 1), Options(allow_tf32=False)
        gemm = Gemm("grouped_mm", ones(len(x), 1), stack, call.offs, call.sizes, options=exact)
        found: Tensor = _native.multiply(gemm)
        return found.long() - 1
    counts = call.counts
    if not isinstance(counts, Tensor) or counts.device != x.device:
        counts = _native.multiply(
            Gemm("column_sums", ones(x.shape[:2]).view(-1, 1), [], None, counts)
        )
    is_used = torch.arange(x.shape[1], device=x.device) < counts.reshape(-1, 1)
    return torch.where(is_used, numbers.unsqueeze(1), -1)


def _is_plain(call: Layer) -> bool:
    has_both = call.expert_ids is not None and call.expert_weights is not None
    return has_both and call.combine and call.expert_map is None


def _plain(call: Layer) -> Layer:
    """The same pass with ids, weights and a sum, and without a map. Its rows keep their order."""
    if _is_plain(call):
        return call
    ids, x, dy = _experts_of_slots(call), call.x.flatten(0, -2), call.dy.flatten(0, -2)
    if not call.combine:
        x = x.repeat_interleave(ids.shape[1], 0)
    if not call.combine or call.expert_ids is None:
        ids = ids.reshape(-1, 1)
    given = call.expert_weights
    weights = dy.new_ones(ids.shape) if given is None else given.reshape(ids.shape)
    tables: dict[str, Any] = dict.fromkeys(["expert_map", "offs", "sizes", "counts"])
    return call._replace(x=x, dy=dy, expert_ids=ids, expert_weights=weights, combine=True, **tables)


def _of_bias_out(call: Layer) -> Tensor:
    routing = Routing(call.expert_ids, len(call.w_in))
    rows = routing.gather(call.dy, call.expert_weights)
    sums: Tensor = _native.multiply(
        Gemm("column_sums", rows, [], routing.offs, options=call.options)
    )
    return sums


def _scaled_pass(call: Layer, places: Gradients, of_tokens: Tensor, of_experts: Any = None) -> None:
    """Undoes the scale of each token's `dy`, or that of each expert, in the gradients."""
    found = {
        name: mapped(lambda like: torch.empty_like(like, dtype=torch.float32), place)
        for name, place in places.items()
    }
    _native.moe_backward(call, found)
    for name, place in places.items():
        if isinstance(place, list):
            scales = of_experts.unbind()
        else:
            scales = [
                of_tokens if name in _BY_TOKEN else of_experts.view(-1, *[1] * (place.dim() - 1))
            ]
        for out, sums, scale in zip(
            tensors_of(place), tensors_of(found[name]), scales, strict=True
        ):
            torch.div(sums, scale, out=out)


def _normalized_passes(call: Layer, places: Gradients) -> None:
    largest = largest_of_rows(call.dy)
    of_tokens = normalizer(largest)
    call = call._replace(dy=(call.dy * of_tokens).half())
    if places.keys() <= _BY_TOKEN:
        _scaled_pass(call, places, of_tokens)
        return
    if "x" in places:
        _scaled_pass(call, {"x": places.pop("x")}, of_tokens)
    experts, ids = len(call.w_in), call.expert_ids.long()
    ids = torch.where((ids >= 0) & (ids < experts), ids, experts)
    by_expert = largest.new_zeros(experts + 1)
    by_expert.scatter_reduce_(0, ids.flatten(), largest.expand_as(ids).flatten(), "amax")
    of_experts = normalizer(by_expert)
    of_weights = (of_experts[ids] / of_tokens).clamp_(max=1)  # only a row of zeros has more
    scaled = call._replace(expert_weights=call.expert_weights * of_weights)
    _scaled_pass(scaled, places, of_tokens, of_experts[:-1])


def _f16_passes(call: Layer, places: Gradients) -> None:
    # Each expert has its own scale, so it needs its own part of a shared factor's gradient.
    for name in FACTORS:
        if isinstance(place := places.get(name), Tensor) and len(place) != len(call.w_in):
            each = getattr(call, name).expand(len(call.w_in), -1, -1)
            parts = call.dy.new_empty(each.shape)
            _f16_passes(call._replace(**{name: each}), places | {name: parts})
            place.copy_(parts.sum(0, keepdim=True))
            return
    if _is_plain(call):
        _normalized_passes(call, places)
        return
    plain = _plain(call)
    given = {name: tensors_of(places[name])[0] for name in _BY_TOKEN & places.keys()}
    found = {name: call.dy.new_empty(getattr(plain, name).shape) for name in given}
    _normalized_passes(plain, places | found)
    for name, place in given.items():
        is_per_slot = name == "x" and not call.combine
        place.copy_(
            found[name].view(call.dy.shape).sum(1) if is_per_slot else found[name].view(place.shape)
        )


def backward(call: Layer, gradients: Gradients) -> None:
    """Writes to the tensors of `gradients`."""
    places = dict(gradients)
    if isinstance(of_bias_out := places.pop("bias_out", None), Tensor):
        of_bias_out.copy_(_of_bias_out(_plain(call)))
    if places and call.saved.dtype == torch.float16:
        experts = len(call.w_in)
        call = call._replace(**{x: stacked(x, getattr(call, x), experts) for x in FACTORS})
        _f16_passes(call, {x: stacked(x, place, experts) for x, place in places.items()})
    elif places:
        _native.moe_backward(call._replace(dy=call.dy.to(call.saved.dtype)), places)
