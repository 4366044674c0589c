"""Sends a layer to the native module by the three ways of `_dispatch.py`. The backward pass is one
more call, which has no gradient itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from . import _dispatch, _moe_f32, _operators, _overrides
from ._call import tensors_of
from ._gradients import dense
from ._moe_call import ARGUMENTS, INPUTS, TENSORS, Layer, as_inputs, to_arguments, to_layer
from ._refusals import needs_gradient, refuse_fp8
from ._shapes import check_devices, dry_run


def _tensors(layer: Layer) -> list[Tensor]:
    return [tensor for given in (*layer[0], *layer[1]) for tensor in tensors_of(given)]


def _forward(saves: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    y, saved = _native.moe(to_layer(arguments), saves)
    return y, y.new_empty(0, dtype=arguments[0][0].dtype) if saved is None else saved


def _fake_forward(saves: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    (x, _, w_in, *_), (ids, *_), _, out_dtype, _ = layer = to_layer(arguments)
    check_devices(_tensors(layer))
    dry_run(_native.moe, layer, saves)
    width = next((weights.shape[-1] for weights in tensors_of(w_in)), 0)
    saved = x.new_empty((ids.numel(), width) if saves else 0)
    return x.new_empty(x.shape, dtype=out_dtype), saved


def _places(wanted: list[bool], arguments: tuple[Any, ...]) -> list[list[Tensor] | None]:
    """Each gradient has its input's layout, which autograd would otherwise copy it into."""
    return [
        [torch.empty_like(tensor) for tensor in tensors] if is_wanted else None
        for is_wanted, tensors in zip(wanted, arguments[:INPUTS], strict=True)
    ]


def _flat(groups: Sequence[list[Any] | None]) -> list[Any]:
    return [entry for entries in groups for entry in entries or ()]


def _grouped(entries: Sequence[Any], counts: list[int]) -> list[list[Any]]:
    each = iter(entries)
    return [[next(each) for _ in range(count)] for count in counts]


def _backward(dy: Tensor, saved: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    places = _places(wanted, arguments)
    layer, gradients = to_layer(arguments), as_inputs(places, arguments[TENSORS])
    if dy.dtype == saved.dtype:
        _native.moe_backward(layer, (dy, saved), gradients)
    else:
        _moe_f32.backward(layer, dy, saved, gradients)
    return _flat(places)


def _fake_backward(dy: Tensor, saved: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return _flat(_places(wanted, arguments))


def _save(ctx: Any, saved: Tensor | None, arguments: Sequence[Any]) -> None:
    ctx.counts, ctx.rest = [len(tensors) for tensors in arguments[:INPUTS]], arguments[TENSORS:]
    ctx.save_for_backward(saved, *arguments[INPUTS:TENSORS], *_flat(arguments[:INPUTS]))


def _gradients(ctx: Any, dy: Tensor, needs: Sequence[list[bool]]) -> list[list[Tensor | None]]:
    """`needs` and the result have an entry for each tensor of each input."""
    saved, ids, scale_in, scale_out, *tensors = ctx.saved_tensors
    arguments = *_grouped(tensors, ctx.counts), ids, scale_in, scale_out, *ctx.rest
    if saved is None:  # it was traced without gradients
        saved = torch.ops.groupmm.moe.default(True, *arguments)[1]
    wanted, dy = [any(flags) for flags in needs], dense(dy)
    is_plain = not torch.is_grad_enabled() and not _dispatch.needs_operator([dy, saved])
    backward = _backward if is_plain else torch.ops.groupmm.moe_backward.default
    found = iter(backward(dy, saved, wanted, *arguments))
    return [
        [next(found) if is_wanted else None for _ in range(count)]
        for is_wanted, count in zip(wanted, ctx.counts, strict=True)
    ]


class _Layer(torch.autograd.Function):
    """Takes the layer, and then the tensors of its inputs for autograd to see."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, *inputs: Tensor) -> Tensor:
        y, saved = _native.moe(layer, True)
        _save(ctx, saved, to_arguments(layer))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_flat(_gradients(ctx, dy, _grouped(ctx.needs_input_grad[1:], ctx.counts)))


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    if inputs[TENSORS] is not None:  # scale_out
        refuse_fp8()
    _save(ctx, output[1] if inputs[0] else None, inputs[1:])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or the saved rows would get a gradient of zeros


def _operator_gradients(ctx: Any, dy: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
    needs = ctx.needs_input_grad[1 : 1 + INPUTS]
    found = [[None] * count for count in ctx.counts] if dy is None else _gradients(ctx, dy, needs)
    return None, *found, *[None] * (TENSORS - INPUTS + len(ctx.rest))


def _refuse_second_derivatives(*_: Any) -> None:
    raise NotImplementedError("`moe` has no second derivatives; `grouped_mm` does")


_operators.define(
    "moe",
    f"(bool saves, {ARGUMENTS}) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    _operators.with_gradients(_operator_gradients, _save_operator),
)
_operators.define(
    "moe_backward",
    f"(Tensor dy, Tensor saved, bool[] wanted, {ARGUMENTS}) -> Tensor[]",
    _backward,
    _fake_backward,
    _operators.with_gradients(_refuse_second_derivatives),
)
_differentiable = _dispatch.applying(_Layer)


def refuse_overrides(x: Any, w_in: Any, w_out: Any) -> None:
    _overrides.refuse("`moe`", [x], tensors_of(w_in) + tensors_of(w_out))


def run(layer: Layer, asks: bool) -> Any:
    inputs, (_, scale_in, scale_out), *_ = layer
    tensors = _tensors(layer)
    if not isinstance(inputs[0], Tensor) or not all(isinstance(x, Tensor) for x in tensors):
        return _native.moe(layer, False)  # which names it
    saves = needs_gradient(tensors)
    if saves and scale_in is not None and scale_out is not None:
        refuse_fp8()
    if _dispatch.needs_operator(tensors):
        if asks:
            refuse_overrides(inputs[0], *inputs[2:4])
        return torch.ops.groupmm.moe.default(saves, *to_arguments(layer))[0]
    if saves:
        return _differentiable(layer, *_flat([tensors_of(given) for given in inputs]))
    return _native.moe(layer, False)[0]
