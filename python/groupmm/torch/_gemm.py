"""The operation behind `grouped_mm`, `grouped_wgrad`, `list_mm` and `bias_gradient`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._pytorch import PLAIN, is_plain_eager
from . import _gemm_gradients, _overrides
from ._autocast import cast_bias, cast_operand, may_cast
from ._call import OPTIONS_SCHEMA, Gemm, as_list, kind_of, plain_operand, stack_shape, tensors_of
from ._op import Op, refuse_out
from ._quantized import as_operand

_UNLISTED = *PLAIN, type(None)


def _result_shapes(call: Gemm) -> list[Sequence[int]]:
    kind, a, b = kind_of(call), call.a, call.b
    table = call.sizes if call.offs is None else call.offs
    groups = None if table is None else table.shape[0] if isinstance(table, Tensor) else len(table)
    if kind == "list":
        return [(*left.shape[:-1], right.shape[-1]) for left, right in zip(a, b, strict=True)]
    if kind == "bias_gradient" and isinstance(a, list):
        return [entry.shape[-1:] for entry in a]
    if kind == "bias_gradient":
        return [(a.shape[0] if groups is None else groups, a.shape[-1])]
    left, n = stack_shape(a), stack_shape(b)[-1]
    if kind == "rows" or groups is None:
        return [(*left[:-1], n)]
    if kind == "columns":
        return [(left[-2], n)]
    return [(groups, left[-1 if kind == "wgrad" else 0], n)]


def results(call: Gemm) -> list[Tensor]:
    like = (tensors_of(plain_operand(call)) or MULTIPLY.tensors(call))[0]
    return [like.new_empty(shape, dtype=call.out_dtype) for shape in _result_shapes(call)]


def autocast(call: Gemm) -> Gemm:
    first = next(iter(tensors_of(plain_operand(call))), None)
    if call.out is not None or call.form == "column_sums" or not may_cast(first, call.out_dtype):
        return call
    return call._replace(a=cast_operand(call.a), b=cast_operand(call.b), bias=cast_bias(call.bias))


def _gives_list(call: Gemm) -> bool:
    return call.form == "list_mm" or (call.form == "column_sums" and isinstance(call.a, list))


MULTIPLY: Op = Op(
    name="multiply",
    call=Gemm,
    arguments=(
        "Tensor[] a, Tensor[] b, Tensor[] bias, Tensor? offs, Tensor? sizes, SymInt[]? host_offs, "
        f"SymInt[]? host_sizes, str form, int lists, ScalarType? out_dtype, {OPTIONS_SCHEMA}, "
        "str? formats=None"
    ),
    returns="Tensor[]",
    native=lambda call: _native.multiply(call),
    results=results,
    gives_list=_gives_list,
    host_tables=("offs", "sizes"),
    take_over=lambda call: _overrides.take_over(call, MULTIPLY.run),
    autocast=autocast,
    inputs=("a", "b", "bias"),
    save=_gemm_gradients.save,
    backward=lambda ctx, wanted, *grads: _gemm_gradients.backward(ctx, wanted, grads, run),
    differentiated=refuse_out,
)


def listed(call: Gemm, a_name: str, b_name: str) -> Gemm:
    """The call with lists for its sequences of tensors, and `Packed` for quantised weights."""
    a, b, bias, out = call.a, call.b, call.bias, call.out
    if type(a) in PLAIN and type(b) in PLAIN and type(bias) in _UNLISTED and type(out) in _UNLISTED:
        return call
    a, b = as_operand(a_name, a), as_operand(b_name, b)
    bias = None if bias is None else as_list("bias", bias)
    out = None if out is None else as_list("out", out)
    # `_replace` takes three times as long.
    return Gemm(call.form, a, b, call.offs, call.sizes, bias, out, *call[7:])


def run(call: Gemm, names: tuple[str, str] | None = None) -> Any:
    """A call of the user's, who has `names` for its operands, or else a step of another call.

    The usual eager call skips the dispatch of `Op`, which would cost the host a third more.
    """
    a, b = call.a, call.b
    if (
        call.bias is None
        and call.out is None
        and type(a) in PLAIN
        and type(b) in PLAIN
        and type(call.sizes if call.offs is None else call.offs) is Tensor
        and is_plain_eager()
        and not a.is_meta
    ):
        if (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
            return MULTIPLY.apply(call, (1, 1, 0), a, b)
        return _native.multiply(call)
    return MULTIPLY.run(call) if names is None else MULTIPLY(listed(call, *names))
