"""Sends a block-sparse product to the native module by the three ways of `_dispatch.py`. Each
gradient is one more such product.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from . import _dispatch, _operators
from ._call import refuse_tensor
from ._gradients import dense
from ._refusals import needs_gradient, refuse_out
from ._rounding import allows_tf32, rounded
from ._shapes import check_devices, dry_run


class Call(NamedTuple):
    """All but the tensors, in the order of the operators' arguments."""

    mode: str
    sizes: list[int]  # heads, rows, cols, block and blocks, before any transposing
    is_transposed: bool  # of the layout, and not of each block
    out_dtype: torch.dtype | None
    alpha: float
    allow_tf32: bool | None
    max_sms: int | None


def _result_shape(a: Tensor, b: Tensor, call: Call) -> tuple[int, ...]:
    """Of a valid call. For any other it gives something, and the core names the fault."""
    heads, rows, cols, block, blocks = call.sizes
    rows, cols = (cols, rows) if call.is_transposed else (rows, cols)
    batch = next((x.shape[:1] for x in (a, b) if x.dim() == 4), ())
    if call.mode == "sdd":
        return *batch, blocks, block, block
    leading = (*batch, heads) if batch else (b if call.mode == "dsd" else a).shape[:-2]
    if call.mode == "dsd":
        return *leading, rows * block, *b.shape[-1:]
    return *leading, *a.shape[-2:-1], cols * block


def _write(
    out: list[Tensor], accumulate: bool, a: Tensor, b: Tensor, table: Tensor, *rest: Any
) -> None:
    mode, sizes, is_transposed, _, alpha, allow_tf32, max_sms = rest
    settings = alpha, accumulate, False, False, allow_tf32, max_sms, None
    tensors = [a, b, out[0], table]
    if is_transposed:  # the core then transposes each block too
        place = ("dsd", "dds", "sdd").index(mode)
        tensors[place] = tensors[place].mT if tensors[place].dim() > 1 else tensors[place]
    _native.sparse_multiply(mode, tensors, sizes, is_transposed, settings)


def _multiply(a: Tensor, b: Tensor, table: Tensor, *rest: Any) -> Tensor:
    call = Call(*rest)
    shape = _result_shape(a, b, call)
    _native.check_result(shape)
    result = a.new_empty(shape, dtype=call.out_dtype)
    _write([result], False, a, b, table, *rest)
    return result


def _fake_multiply(a: Tensor, b: Tensor, table: Tensor, *rest: Any) -> Tensor:
    check_devices([a, b, table])
    dry_run(_multiply, a, b, table, *rest)
    call = Call(*rest)
    return a.new_empty(_result_shape(a, b, call), dtype=call.out_dtype)


def _fake_write(out: list[Tensor], accumulate: bool, *arguments: Any) -> None:
    check_devices([*arguments[:3], *out])
    dry_run(_write, out, accumulate, *arguments)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    a, b, table, *rest = inputs
    ctx.call, ctx.dtype = Call(*rest)._replace(out_dtype=None), a.dtype
    ctx.layouts = [(x.shape, x.stride(-2) == 1 and x.stride(-1) != 1) for x in (a, b)]
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None, table)


def _product_like(
    layout: tuple[torch.Size, bool], x: Tensor, y: Tensor, table: Tensor, call: Call
) -> Tensor:
    """A gradient has its input's layout, which autograd would otherwise copy it into."""
    shape, is_by_columns = layout
    if not is_by_columns:
        return multiply(x, y, table, call).reshape(shape)
    result, left, right = tuple(call.mode)
    call = call._replace(mode=result + right + left, is_transposed=not call.is_transposed)
    return multiply(y.mT, x.mT, table, call).mT.reshape(shape)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, table), call, dy = ctx.saved_tensors, ctx.call, rounded(dense(dy), ctx.dtype)
    if dy.dtype != ctx.dtype:
        call = call._replace(allow_tf32=allows_tf32(call.allow_tf32, dy, ctx.dtype))
        a, b = (None if x is None else x.float() for x in (a, b))
    result, left, right = tuple(call.mode)
    of_a = of_b = None
    if b is not None:
        is_transposed = call.is_transposed != (right == "s")
        backward = call._replace(mode=left + result + right, is_transposed=is_transposed)
        of_a = _product_like(ctx.layouts[0], dy, b.mT, table, backward)
    if a is not None:
        is_transposed = call.is_transposed != (left == "s")
        backward = call._replace(mode=right + left + result, is_transposed=is_transposed)
        of_b = _product_like(ctx.layouts[1], a.mT, dy, table, backward)
    return of_a, of_b, *[None] * (1 + len(call))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        result = _multiply(*arguments)
        _save(ctx, arguments)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, dy)


_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor table, str mode, int[] sizes, bool is_transposed, "
    "ScalarType? out_dtype, float alpha, bool? allow_tf32, int? max_sms"
)
_operators.define(
    "sparse_multiply",
    f"({_ARGUMENTS}) -> Tensor",
    _multiply,
    _fake_multiply,
    _operators.with_gradients(_gradients, _save),
)
_write_operator = _operators.define_writing(
    "sparse_multiply_into", f"bool accumulate, {_ARGUMENTS}", _write, _fake_write
)
_differentiable = _dispatch.applying(_Product)


def multiply(a: Tensor, b: Tensor, table: Tensor, call: Call) -> Tensor:
    run = _differentiable if needs_gradient([a, b]) else _multiply
    if _dispatch.needs_operator([a, b, table]):
        refuse_tensor("alpha", call.alpha)
        run = torch.ops.groupmm.sparse_multiply.default
    result: Tensor = run(a, b, table, *call)
    return result


def multiply_into(
    out: Tensor, accumulate: bool, a: Tensor, b: Tensor, table: Tensor, call: Call
) -> Tensor:
    if needs_gradient([a, b, out]):
        refuse_out()
    if _dispatch.needs_operator([a, b, table, out]):
        refuse_tensor("alpha", call.alpha)
        _write_operator([out], accumulate, a, b, table, *call)
    else:
        _write([out], accumulate, a, b, table, *call)
        torch.autograd.graph.increment_version(out)
    return out
