"""The gradients of a `Gemm`. Each is one more, which is itself differentiable."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._pytorch import dense
from ._call import (
    Form,
    Gemm,
    Integers,
    Kind,
    Operand,
    Options,
    as_matrix,
    kind_of,
    mapped,
    matrix_shape,
    tensors_of,
    transposed,
)
from ._op import Gradients
from ._packed import Packed
from ._rounding import allows_tf32, rounded

# The shape and strides that a gradient copies from its tensor, which need not be saved for that.
_Layout: TypeAlias = tuple[torch.Size, tuple[int, ...]]
_Layouts: TypeAlias = _Layout | list[_Layout]


class _Quantized(NamedTuple):
    """In place of the layouts of a `Packed`, which has no gradient."""

    label: str
    tensors: int


def _cast(operand: Any, dtype: torch.dtype) -> Any:
    """A list has one type, so the usual call looks at no other entry."""
    first = operand[0] if isinstance(operand, list) and operand else operand
    return (
        operand
        if getattr(first, "dtype", dtype) == dtype
        else mapped(lambda x: x.to(dtype), operand)
    )


def _entries(like: _Layouts) -> list[_Layout]:
    return like if isinstance(like, list) else [like]


def _is_by_columns(like: _Layouts) -> bool:
    strides = _entries(like)[0][1]
    return len(strides) > 1 and strides[-2] == 1 and strides[-1] != 1


def _shaped(found: Operand, like: _Layouts) -> list[Tensor]:
    """One gradient for each tensor of `like`. Those of a list may be slices of one stack."""
    if not isinstance(like, list):
        whole = torch.stack(found) if isinstance(found, list) else found
        return [whole if whole.dim() == len(like[0]) else whole.reshape(like[0])]
    pairs = zip(found if isinstance(found, list) else found.unbind(), like, strict=True)
    return [x if x.dim() == len(shape) else x.reshape(shape) for x, (shape, _) in pairs]


class _Backward(NamedTuple):
    """The backward pass of one call."""

    multiply: Callable[[Gemm], Any]
    kind: Kind
    offs: Integers
    sizes: Integers
    options: Options
    dy: Any

    def gemm(self, form: Form, a: Operand, b: Operand, bias: Tensor | None = None) -> Any:
        return self.multiply(
            Gemm(form, a, b, self.offs, self.sizes, bias, None, None, self.options)
        )

    def rows(self, x: Tensor, weights: Operand) -> Any:
        """With `offs`, only a matrix selects ragged rows."""
        return self.gemm("grouped_mm", as_matrix(x), weights)

    def weights(self, x: Tensor, dy: Tensor, by_columns: bool) -> Any:
        """Laid out as the weights are, so that autograd need not copy it."""
        if by_columns:
            return self.gemm("grouped_wgrad", dy, x).mT
        return self.gemm("grouped_wgrad", x, dy)

    def whole(self, a: Operand, b: Operand, by_columns: bool) -> Any:
        """Likewise, for the forms that have no offsets."""
        form: Form = "list_mm" if self.kind == "list" else "grouped_mm"
        if by_columns and not isinstance(b, Packed):  # which a batch cannot have on the left
            return transposed(self.gemm(form, transposed(b), transposed(a)))
        return self.gemm(form, a, b)

    def of_a(self, b: Any, like: _Layouts) -> Any:
        if self.kind == "rows":
            return self.rows(self.dy, transposed(b))
        if self.kind == "columns":
            return self.weights(self.dy.mT, b.mT, _is_by_columns(like))
        if self.kind == "wgrad":
            return self.rows(b, self.dy.mT)
        if self.kind == "k":
            return self.rows(b, self.dy.mT).mT
        if self.kind == "bias_gradient":
            return self.spread(like)
        return self.whole(self.dy, transposed(b), _is_by_columns(like))

    def of_b(self, a: Any, like: _Layouts) -> Any:
        if self.kind == "rows":
            return self.weights(a, self.dy, _is_by_columns(like))
        if self.kind == "columns":
            return self.rows(self.dy.mT, a).mT
        if self.kind == "wgrad":
            return self.rows(a, self.dy)
        if self.kind == "k":
            return self.rows(a.mT, self.dy)
        return self.whole(transposed(a), self.dy, _is_by_columns(like))

    def of_bias(self, dy: Any, dtype: torch.dtype) -> Any:
        """`dy` is not rounded."""
        rows = dy.mT if self.kind == "columns" else dy
        groups = (self.offs, self.sizes) if self.kind in ("rows", "columns") else (None, None)
        out_dtype = dtype if dtype == torch.float32 else None
        options = self.options._replace(alpha=1.0)
        call = Gemm("column_sums", rows, [], *groups, out_dtype=out_dtype, options=options)
        return _cast(self.multiply(call), dtype)

    def spread(self, like: _Layouts) -> Any:
        """Gives every row the gradient of its group's sum."""
        if isinstance(like, list):
            return [dy.expand(shape) for dy, (shape, _) in zip(self.dy, like, strict=True)]
        if self.offs is None and self.sizes is None:
            return self.dy.unsqueeze(1).expand(like[0])
        # A GEMM with K = 0 gives its bias.
        (m, n), dy = matrix_shape(like[0]), self.dy
        return self.gemm("grouped_mm", dy.new_empty(m, 0), dy.new_empty(dy.shape[0], 0, n), dy)


def _describe(operand: Operand | Packed) -> tuple[Any, Any, bool, Sequence[Tensor]]:
    """An operand's layouts, its type, whether it wants a gradient, and its tensors."""
    if isinstance(operand, Tensor):
        return (operand.shape, operand.stride()), operand.dtype, operand.requires_grad, (operand,)
    if isinstance(operand, Packed):
        return _Quantized(operand.label, len(operand.tensors)), None, False, operand.tensors
    layouts, dtype = [(x.shape, x.stride()) for x in operand], operand[0].dtype if operand else None
    return layouts, dtype, any(x.requires_grad for x in operand), operand


def copied_table(table: Any) -> list[int] | None:
    """An entry may be a tensor, which can change too, and which a later read would wait for."""
    if table is None:
        return None
    are_numbers = set(map(type, table)) <= {int, torch.SymInt}
    return list(table if are_numbers else map(operator.index, table))


def save(ctx: Any, call: Gemm, _: Any) -> None:
    """The GPU may be waiting for the next launch, so this leaves all that it can to `backward`."""
    like_a, dtype, wants_a, a = _describe(call.a)
    like_b, dtype_of_b, wants_b, b = _describe(call.b)
    dtype = dtype_of_b if dtype is None else dtype
    ctx.bias = ([], None) if call.bias is None else _describe(call.bias)[:2]
    # Each operand is needed only for the other's gradient. Saving the offsets catches a later
    # change to them, and a list of them is copied.
    table = call.sizes if call.offs is None else call.offs
    table, copied = (table, None) if isinstance(table, Tensor) else (None, copied_table(table))
    ctx.state = kind_of(call), call.options, dtype, like_a, like_b, call.offs is None, copied
    ctx.save_for_backward(*(b if wants_a else ()), *(a if wants_b else ()), table)


def _take(saved: list[Tensor], like: _Layouts | _Quantized, is_last: bool) -> Any:
    """Removes an operand from either end, so that it is freed as soon as it has been used."""
    count = like.tensors if isinstance(like, _Quantized) else len(_entries(like))
    start = len(saved) - count if is_last else 0
    taken, saved[start : start + count] = saved[start : start + count], []
    if isinstance(like, _Quantized):
        return Packed.from_tensors(like.label, taken)
    return taken if isinstance(like, list) else taken[0]


def backward(
    ctx: Any, wanted: list[str], grads: Sequence[Tensor], multiply: Callable[[Gemm], Any]
) -> Gradients:
    (kind, options, dtype, a, b, has_sizes, copied), (bias, bias_dtype) = ctx.state, ctx.bias
    # Compiled autograd would make a starred target a tuple.
    saved = list(ctx.saved_tensors)
    table = saved.pop()
    ctx.maybe_clear_saved_tensors()
    if kind != "bias_gradient" and (a == [] or b == []):  # no groups
        likes = {"a": _entries(a), "b": _entries(b), "bias": _entries(bias)}
        return {name: [grads[0].new_zeros(shape) for shape, _ in likes[name]] for name in wanted}

    table = copied if table is None else table
    offs, sizes = (None, table) if has_sizes else (table, None)
    exact: Any = [dense(entry) for entry in grads]
    if kind == "list":
        exact = mapped(as_matrix, exact)
    elif kind != "bias_gradient" or not isinstance(a, list):
        exact = exact[0]
    dy, working = exact, grads[0].dtype
    if kind == "bias_gradient":
        dy, working = _cast(exact, dtype), dtype
    elif working != dtype and wanted != ["bias"]:
        dy = mapped(lambda entry: rounded(entry, dtype), exact)
        working = tensors_of(dy)[0].dtype
        options = allows_tf32(options, working, dtype)
    passes = _Backward(multiply, kind, offs, sizes, options, dy)

    found: Gradients = {}
    if "b" in wanted:
        found["b"] = _shaped(_cast(passes.of_b(_cast(_take(saved, a, True), working), b), dtype), b)
    # Unless the graph is retained, `a` is now freed, and its gradient can take its place.
    if "a" in wanted:
        found["a"] = _shaped(
            _cast(passes.of_a(_cast(_take(saved, b, False), working), a), dtype), a
        )
    if "bias" in wanted:
        found["bias"] = _shaped(passes.of_bias(exact, bias_dtype), bias)
    return found
