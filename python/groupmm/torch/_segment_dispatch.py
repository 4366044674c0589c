"""Sends a call on segments to the native module: straight there, or as an operator if it needs a
gradient or something watches operators. Each gradient is made of further differentiable calls.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _native
from . import _dispatch, _operators
from ._call import Settings, as_matrix, mapped, tensors_of
from ._gradients import dense
from ._routing import route
from ._segment_call import (
    SegmentCall,
    Tables,
    shape_of,
    tensors_in,
    to_arguments,
    to_call,
    turned,
)

_ARGUMENTS = (
    "Tensor x, Tensor[] weights, Tensor? offs, Tensor? ids, Tensor? ranks, Tensor? scales, "
    f"SymInt[] layouts, str kind, ScalarType? out_dtype, {_operators.SETTINGS}"
)


def _fake(*arguments: Any) -> Tensor:
    _, x, [weights], _, (_, out_dtype), _ = to_call(arguments, [])
    return x.new_empty(*x.shape[:-1], shape_of(weights)[-1], dtype=out_dtype)


def _real(*arguments: Any) -> Any:
    return _native.segments(to_call(arguments, []))


def _real_into(out: list[Tensor], *arguments: Any) -> None:
    _native.segments(to_call(arguments, out))


_operators.define("segments", f"({_ARGUMENTS}) -> Tensor", _real, _fake)
_segments_into = _operators.define_writing("segments_into", _ARGUMENTS, _real_into, lambda *_: None)


def _row_ids(offs: Tensor | None, ids: Tensor, rows: int) -> Tensor:
    if offs is None:
        return ids
    ends = offs.to(ids.device, torch.int64).cummax(0).values
    segments = torch.searchsorted(ends, torch.arange(rows, device=ids.device), right=True)
    return functional.pad(ids, (0, 1), value=-1)[segments]


def _sums_by_adapter(call: SegmentCall, dy: Tensor) -> Tensor:
    """[S, K, N] in f32: the weights' gradient, but for their ranks and scales."""
    _, x, [weights], (offs, ids, _, _), _, settings = call
    x, dy = as_matrix(x), as_matrix(dy)
    if ids is not None:
        row_ids = _row_ids(offs, ids.to(x.device), x.shape[0])
        routing = route(row_ids.unsqueeze(1), shape_of(weights)[0])
        x, dy, offs = routing.gather(x), routing.gather(dy), routing.offs
    operands, output = (x, dy, offs, None, None), (None, torch.float32)
    sums: Tensor = _dispatch.multiply(("grouped_wgrad", operands, output, settings))
    return sums


def _within_ranks(stack: Tensor, ranks: Tensor | None, kind: str) -> Tensor:
    """What lies past a rank may be NaN."""
    if ranks is None:
        return stack
    places = torch.arange(stack.shape[2 if kind == "n" else 1], device=stack.device)
    is_within = places < ranks.to(stack.device).unsqueeze(1)
    return torch.where(is_within.unsqueeze(1 if kind == "n" else 2), stack, 0)


def _times(sums: Tensor, factors: Tensor) -> Tensor:
    """What no row has used may be NaN, and its sums are zeros."""
    return sums * torch.where(sums == 0, factors.nan_to_num(), factors)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], *inputs[2:6], *inputs[1])
    ctx.constants = inputs[6:]


def _gradients(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    x, offs, ids, ranks, scales, *tensors = ctx.saved_tensors
    call = to_call((x, tensors, offs, ids, ranks, scales, *ctx.constants), [])
    kind, _, [weights], tables, _, settings = call
    wants_x, wants_weights, _, _, _, wants_scales = ctx.needs_input_grad[:6]
    dy, dx, of_scales = dense(dy).to(x.dtype), None, None
    of_weights: list[Any] = [None] * len(tensors)
    if wants_x:
        other: Any = "k" if kind == "n" else "n"
        dx = multiply((other, dy, [turned(weights)], tables, (None, None), settings))
    if any(wants_weights) or wants_scales:
        sums = _within_ranks(_sums_by_adapter(call, dy), ranks, kind)
    if wants_scales:
        if isinstance(weights, tuple):
            raise NotImplementedError("`scales` have no gradient with `WeightPointers`")
        if isinstance(weights, list):
            stack = torch.stack(mapped(as_matrix, weights)) if weights else sums
        else:
            stack = weights
        of_scales = _times(sums, stack).sum((1, 2)).to(scales.device)
    if any(wants_weights):
        scaled = sums if scales is None else _times(sums, scales.to(x.device)[:, None, None])
        parts = scaled.unbind() if isinstance(weights, list) else [scaled]
        of_weights = [
            part.to(x.dtype).reshape_as(w) for part, w in zip(parts, tensors, strict=True)
        ]
    return dx, of_weights, None, None, None, of_scales, *[None] * len(ctx.constants)


torch.library.register_autograd("groupmm::segments", _gradients, setup_context=_save)


def _lora_with_gradients(call: SegmentCall) -> None:
    """Rounds as `lora` does. Nothing is added until every slice has been checked."""
    _, x, operands, tables, (ys, _), settings = call
    if any(tensor.is_leaf and tensor.requires_grad for tensor in tensors_of(ys)):
        raise _dispatch.NotDifferentiableError("`y` is a leaf that requires grad, but is added to")
    unscaled: Tables = (*tables[:3], None)
    plain: Settings = (1.0, *settings[1:])
    terms = []
    for y, a, b in zip(tensors_of(ys), operands[::2], operands[1::2], strict=True):
        shrunk = multiply(("n", x, [a], unscaled, (None, None), plain))
        terms.append(multiply(("k", shrunk, [b], tables, (None, torch.float32), settings)))
        if y.shape != terms[-1].shape:
            raise ValueError(f"`y` has shape {list(y.shape)}, but the result is {terms[-1].shape}")
    for y, term in zip(tensors_of(ys), terms, strict=True):
        # An older view of a tensor that the last addition gave a gradient would pass for a leaf.
        y.view_as(y).add_(term)


def multiply(call: SegmentCall) -> Any:
    """Ignores autocast, as a backward pass must."""
    kind, x, operands, tables, (out, _), _ = call
    outputs = tensors_of(out)
    tensors = [x, *outputs, *[table for table in tables if table is not None]]
    for weights in operands:
        tensors += tensors_in(weights)
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return _native.segments(call)  # which names it
    _dispatch.refuse_tangents(tensors)
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    is_plain = not _dispatch.needs_operator(tensors)
    if needs_gradient and kind == "lora":
        if is_plain:
            _native.check_segments(call)
        return _lora_with_gradients(call)
    if needs_gradient and out is not None:
        raise _dispatch.NotDifferentiableError(_dispatch.OUT_HAS_NO_GRADIENT)

    if is_plain and not needs_gradient:
        result = _native.segments(call)
        torch.autograd.graph.increment_version(outputs)
        return result
    if out is None:
        return torch.ops.groupmm.segments.default(*to_arguments(call))
    _segments_into(outputs, *to_arguments(call))
    return out
