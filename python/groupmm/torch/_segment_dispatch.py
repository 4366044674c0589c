"""Sends a call on segments to the native module: straight there, or as an operator if it needs a
gradient or something watches operators.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .. import _native
from . import _dispatch, _operators, _overrides, _segment_gradients
from ._call import PLAIN, Settings, tensors_of
from ._refusals import NotDifferentiableError, needs_gradient, refuse_out
from ._segment_call import (
    FROM_F32,
    INTO_16_BITS,
    SegmentCall,
    Tables,
    shape_of,
    tensors_in,
    to_arguments,
    to_call,
)
from ._shapes import check_devices, dry_run

_ARGUMENTS = (
    "Tensor x, Tensor[] weights, Tensor? offs, Tensor? ids, Tensor? ranks, Tensor? scales, "
    f"SymInt[] layouts, str kind, ScalarType? out_dtype, {_operators.SETTINGS}"
)


def _matrices(call: SegmentCall) -> list[Tensor]:
    return [x for weights in call[2] if not isinstance(weights, tuple) for x in tensors_of(weights)]


def _check_without_memory(call: SegmentCall) -> None:
    _, x, operands, tables, (out, _), _ = call
    addresses = [weights[0] for weights in operands if isinstance(weights, tuple)]
    check_devices([x, *_matrices(call), *tensors_of(out)], [*tables, *addresses])
    dry_run(_native.segments, call)


def _fake(*arguments: Any) -> Tensor:
    _, x, [weights], _, (_, out_dtype), _ = call = to_call(arguments, [])
    _check_without_memory(call)
    return x.new_empty(*x.shape[:-1], shape_of(weights)[-1], dtype=out_dtype)


def _fake_into(out: list[Tensor], *arguments: Any) -> None:
    _check_without_memory(to_call(arguments, out))


def _real(*arguments: Any) -> Any:
    return _native.segments(to_call(arguments, []))


def _real_into(out: list[Tensor], *arguments: Any) -> None:
    _native.segments(to_call(arguments, out))


def _differentiated_into(out: list[Tensor], *arguments: Any) -> None:
    _multiply_unasked(to_call(arguments, out))


def _gradients(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    return _segment_gradients.gradients(ctx, dy, _multiply_unasked)


_AUTOGRAD = _operators.with_gradients(_gradients, _segment_gradients.save)
_operators.define("segments", f"({_ARGUMENTS}) -> Tensor", _real, _fake, _AUTOGRAD, has_tables=True)
_segments_into = _operators.define_writing(
    "segments_into", _ARGUMENTS, _real_into, _fake_into, _differentiated_into, has_tables=True
)


def _check_lora(call: SegmentCall, tensors: list[Tensor]) -> None:
    """The two products that replace it do not check all that the whole call does."""
    if torch.compiler.is_dynamo_compiling() or torch._C._is_tracing():
        return
    if all(type(tensor) in PLAIN and not tensor.is_meta for tensor in tensors):
        _native.dry_run(lambda: _native.segments(call))
    elif all(type(tensor) in (*PLAIN, FakeTensor) for tensor in tensors):
        _check_without_memory(call)


def _lora_with_gradients(call: SegmentCall) -> None:
    """Rounds as `lora` does. Nothing is added until every slice has been checked."""
    _, x, operands, tables, (ys, _), settings = call
    if any(tensor.is_leaf and tensor.requires_grad for tensor in tensors_of(ys)):
        raise NotDifferentiableError("`y` is a leaf that requires grad, but is added to")
    unscaled: Tables = (*tables[:3], None)
    plain: Settings = (1.0, *settings[1:])
    terms = []
    for y, a, b in zip(tensors_of(ys), operands[::2], operands[1::2], strict=True):
        is_wide = (x.dtype, y.dtype) == (torch.float16, torch.float32)
        between = None, torch.float32 if is_wide else None
        shrunk = _multiply_unasked(("n", x, [a], unscaled, between, plain))
        kind: Any = FROM_F32 if is_wide else "k" if y.dtype == torch.float32 else INTO_16_BITS
        expand = to_arguments((kind, shrunk, [b], tables, (None, torch.float32), settings))
        terms.append(torch.ops.groupmm.segments.default(*expand))
        if y.shape != terms[-1].shape:
            raise ValueError(f"`y` has shape {list(y.shape)}, but the result is {terms[-1].shape}")
    for y, term in zip(tensors_of(ys), terms, strict=True):
        # An older view of a tensor that the last addition gave a gradient would pass for a leaf.
        y.view_as(y).add_(term)


def refuse_overrides(call: SegmentCall) -> None:
    name = "`lora`" if call[0] == "lora" else "`segment_mm`"
    _overrides.refuse(name, [call[1]], _matrices(call))


def multiply(call: SegmentCall, asks: bool = True) -> Any:
    """Ignores autocast. It `asks` whatever may take over PyTorch's own product."""
    kind, x, operands, tables, (out, _), _ = call
    outputs = tensors_of(out)
    tensors = [x, *outputs, *[table for table in tables if table is not None]]
    for weights in operands:
        tensors += tensors_in(weights)
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return _native.segments(call)  # which names it
    is_differentiated, is_plain = needs_gradient(tensors), not _dispatch.needs_operator(tensors)
    if asks and not is_plain:
        refuse_overrides(call)
    if is_differentiated and kind == "lora":
        _check_lora(call, tensors)
        return _lora_with_gradients(call)
    if is_differentiated and out is not None:
        refuse_out()

    if is_plain and not is_differentiated:
        result = _native.segments(call)
        torch.autograd.graph.increment_version(outputs)
        return result
    if out is None:
        return torch.ops.groupmm.segments.default(*to_arguments(call))
    _segments_into(outputs, *to_arguments(call))
    return out


def _multiply_unasked(call: SegmentCall) -> Any:
    return multiply(call, False)
