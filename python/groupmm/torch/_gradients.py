"""Gradients. Each is one more call, which is itself differentiable."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ._call import (
    Call,
    Cuts,
    Form,
    Kind,
    Operand,
    Settings,
    as_matrix,
    kind_of,
    mapped,
    matrix_shape,
    tensors_of,
    transposed,
)
from ._rounding import allows_tf32, rounded

# The shape and strides that a gradient copies from its tensor, which need not be saved for that.
_Layout: TypeAlias = tuple[torch.Size, tuple[int, ...]]
_Layouts: TypeAlias = _Layout | list[_Layout]
# An operand's layouts, whether it wants a gradient, and its type.
_Description: TypeAlias = tuple[_Layouts, bool, torch.dtype | None]
_ABSENT: _Description = [], False, None


def dense(dy: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return dy  # its layout is not known yet
    dy = dy if dy.layout == torch.strided else dy.to_dense()
    if dy._is_zerotensor():  # it has no memory
        return torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device)
    # A gradient of `sum()` has stride 0, which only the general kernels take.
    return dy.contiguous() if 0 in dy.stride() else dy


def _cast(operand: Any, dtype: torch.dtype) -> Any:
    """A list has one type, so the usual call looks at no other entry."""
    is_done = all(x.dtype == dtype for x in tensors_of(operand)[:1])
    return operand if is_done else mapped(lambda x: x.to(dtype), operand)


def _entries(like: _Layouts) -> list[_Layout]:
    return like if isinstance(like, list) else [like]


def _is_by_columns(like: _Layouts) -> bool:
    strides = _entries(like)[0][1]
    return len(strides) > 1 and strides[-2] == 1 and strides[-1] != 1


def _shaped(found: Operand, like: _Layouts) -> list[Tensor]:
    """One gradient for each tensor of `like`. Those of a list may be slices of one stack."""
    if isinstance(like, list):
        found = found if isinstance(found, list) else list(found.unbind())
    else:
        found = [torch.stack(found) if isinstance(found, list) else found]
    pairs = zip(found, _entries(like), strict=True)
    return [x if x.dim() == len(shape) else x.reshape(shape) for x, (shape, _) in pairs]


class _Backward(NamedTuple):
    """The backward pass of one call."""

    multiply: Callable[[Call], Any]
    kind: Kind
    offs: Cuts
    sizes: Cuts
    settings: Settings
    dy: Any

    def product(self, form: Form, a: Operand, b: Operand) -> Any:
        return self.multiply(
            (form, (a, b, self.offs, self.sizes, None), (None, None), self.settings)
        )

    def rows(self, x: Tensor, weights: Operand) -> Any:
        """With `offs`, only a matrix selects ragged rows."""
        return self.product("grouped_mm", as_matrix(x), weights)

    def weights(self, x: Tensor, dy: Tensor, by_columns: bool) -> Any:
        """Laid out as the weights are, so that autograd need not copy it."""
        if by_columns:
            return self.product("grouped_wgrad", dy, x).mT
        return self.product("grouped_wgrad", x, dy)

    def whole(self, a: Operand, b: Operand, by_columns: bool) -> Any:
        """Likewise, for the forms that no offsets cut."""
        form: Form = "list_mm" if self.kind == "list" else "grouped_mm"
        if by_columns:
            return transposed(self.product(form, transposed(b), transposed(a)))
        return self.product(form, a, b)

    def of_a(self, b: Any, like: _Layouts) -> Any:
        if self.kind == "rows":
            return self.rows(self.dy, transposed(b))
        if self.kind == "columns":
            return self.weights(self.dy.mT, b.mT, _is_by_columns(like))
        if self.kind == "wgrad":
            return self.rows(b, self.dy.mT)
        if self.kind == "depth":
            return self.rows(b, self.dy.mT).mT
        if self.kind == "column_sums":
            return self.spread(like)
        return self.whole(self.dy, transposed(b), _is_by_columns(like))

    def of_b(self, a: Any, like: _Layouts) -> Any:
        if self.kind == "rows":
            return self.weights(a, self.dy, _is_by_columns(like))
        if self.kind == "columns":
            return self.rows(self.dy.mT, a).mT
        if self.kind == "wgrad":
            return self.rows(a, self.dy)
        if self.kind == "depth":
            return self.rows(a.mT, self.dy)
        return self.whole(transposed(a), self.dy, _is_by_columns(like))

    def of_bias(self, dy: Any, dtype: torch.dtype) -> Any:
        """`dy` is not rounded."""
        rows = dy.mT if self.kind == "columns" else dy
        cuts = (self.offs, self.sizes) if self.kind in ("rows", "columns") else (None, None)
        unscaled: Settings = (1.0, *self.settings[1:])
        output = None, dtype if dtype == torch.float32 else None
        sums = self.multiply(("column_sums", (rows, [], *cuts, None), output, unscaled))
        return _cast(sums, dtype)

    def spread(self, like: _Layouts) -> Any:
        """Gives every row the gradient of its group's column sums."""
        if isinstance(like, list):
            return [dy.expand(shape) for dy, (shape, _) in zip(self.dy, like, strict=True)]
        if self.offs is None and self.sizes is None:
            return self.dy.unsqueeze(1).expand(like[0])
        # A product of zero depth is its bias.
        (rows, width), dy = matrix_shape(like[0]), self.dy
        operands = dy.new_empty(rows, 0), dy.new_empty(dy.shape[0], 0, width), self.offs, self.sizes
        return self.multiply(("grouped_mm", (*operands, dy), (None, None), self.settings))


def _describe(operand: Operand) -> _Description:
    if isinstance(operand, Tensor):
        return (operand.shape, operand.stride()), operand.requires_grad, operand.dtype
    if not operand:
        return _ABSENT
    layouts = [(entry.shape, entry.stride()) for entry in operand]
    return layouts, any(entry.requires_grad for entry in operand), operand[0].dtype


def _copied(cuts: Any) -> list[int] | None:
    """An entry may be a tensor, which can change too, and which a later read would wait for."""
    if cuts is None:
        return None
    are_numbers = set(map(type, cuts)) <= {int, torch.SymInt}
    return list(cuts if are_numbers else map(operator.index, cuts))


def save(ctx: Any, call: Call) -> None:
    """The GPU may be waiting for the next launch, so this leaves all that it can to `gradients`."""
    _, (a, b, offs, sizes, bias), _, settings = call
    ctx.operands = _describe(a), _describe(b), _ABSENT if bias is None else _describe(bias)
    (_, wants_a, _), (_, wants_b, _), _ = ctx.operands
    # Each factor is needed only for the other's gradient. Saving the offsets catches a later
    # change to them, and a list of them is copied.
    cuts = sizes if offs is None else offs
    is_saved = isinstance(cuts, Tensor)
    ctx.save_for_backward(
        cuts if is_saved else None,
        *(tensors_of(a) if wants_b else ()),
        *(tensors_of(b) if wants_a else ()),
    )
    ctx.call = kind_of(call), settings, offs is None, None if is_saved else _copied(cuts)


def _take(saved: list[Tensor], like: _Layouts) -> Operand:
    """Removes the first operand from `saved`."""
    count = len(_entries(like))
    taken, saved[:count] = saved[:count], []
    return taken if isinstance(like, list) else taken[0]


def gradients(
    ctx: Any, grads: Sequence[Tensor], multiply: Callable[[Call], Any]
) -> list[list[Tensor | None]]:
    """Those of a, b and the bias, with an entry for each of their tensors."""
    kind, settings, are_sizes, copied_cuts = ctx.call
    (a, wants_a, dtype), (b, wants_b, _), (bias, wants_bias, bias_dtype) = ctx.operands
    # Compiled autograd would make a starred target a tuple.
    factors = list(ctx.saved_tensors)
    saved_cuts = factors.pop(0)
    ctx.maybe_clear_saved_tensors()
    if kind != "column_sums" and (a == [] or b == []):  # no groups
        return [[grads[0].new_zeros(shape) for shape, _ in _entries(like)] for like in (a, b, bias)]

    cuts = copied_cuts if saved_cuts is None else saved_cuts
    offs, sizes = (None, cuts) if are_sizes else (cuts, None)
    exact: Any = [dense(entry) for entry in grads]
    if kind == "list":
        exact = mapped(as_matrix, exact)
    elif kind != "column_sums" or not isinstance(a, list):
        exact = exact[0]
    dy, working = exact, grads[0].dtype
    if kind == "column_sums":
        dy, working = _cast(exact, dtype), dtype
    elif working != dtype and (wants_a or wants_b):
        dy = mapped(lambda entry: rounded(entry, dtype), exact)
        first = tensors_of(dy)[0]
        working, tf32 = first.dtype, allows_tf32(settings[4], first, dtype)
        settings = *settings[:4], tf32, *settings[5:]
    passes = _Backward(multiply, kind, offs, sizes, settings, dy)

    found: list[list[Any]] = [[None] * len(_entries(like)) for like in (a, b, bias)]
    if wants_b:
        found[1] = _shaped(_cast(passes.of_b(_cast(_take(factors, a), working), b), dtype), b)
    # Unless the graph is retained, `a` is now freed, and its gradient can take its place.
    if wants_a:
        found[0] = _shaped(_cast(passes.of_a(_cast(_take(factors, b), working), a), dtype), a)
    if wants_bias:
        found[2] = _shaped(passes.of_bias(exact, bias_dtype), bias)
    return found
