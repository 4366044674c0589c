"""Gradients. Each is one more grouped product, or a column sum for a bias."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from ._call import Call, Cuts, Form, Operand, Settings, tensors_of


class _Layout(NamedTuple):
    """What a gradient copies from its tensor, which need not be saved for that."""

    shape: torch.Size
    by_columns: bool

    @classmethod
    def of(cls, shape: torch.Size, strides: tuple[int, ...]) -> _Layout:
        return cls(shape, len(strides) > 1 and 0 < strides[-2] < strides[-1])

    def empty(self, like: Tensor) -> Tensor:
        if not self.by_columns:
            return like.new_empty(self.shape)
        return like.new_empty((*self.shape[:-2], self.shape[-1], self.shape[-2])).mT


def _flat_shape(shape: torch.Size) -> torch.Size:
    return torch.Size((math.prod(shape[:-1]), shape[-1]))


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(_flat_shape(tensor.shape))


def _transposed(operand: Operand) -> Operand:
    if isinstance(operand, Tensor):
        return operand.mT
    return [_as_matrix(entry).mT for entry in operand]


def _dense(dy: Tensor) -> Tensor:
    dy = dy.to_dense().resolve_neg()
    # A gradient of `sum()` has stride 0, which only the general kernels take.
    return dy.contiguous() if 0 in dy.stride() else dy


class _Backward(NamedTuple):
    """The backward pass of one call."""

    form: Form
    offs: Cuts
    sizes: Cuts
    settings: Settings
    dy: Operand

    def product(
        self, form: Form, a: Operand, b: Operand, like: _Layout | list[_Layout]
    ) -> list[Tensor]:
        """Gradients laid out as their tensors are, so that autograd need not copy them."""
        template = tensors_of(self.dy)[0]
        if isinstance(like, _Layout):
            out: Operand = like.empty(template)
        else:
            flat = (entry._replace(shape=_flat_shape(entry.shape)) for entry in like)
            out = [entry.empty(template) for entry in flat]
        _native.multiply((form, (a, b, self.offs, self.sizes, None), (out, None), self.settings))
        if isinstance(like, _Layout):
            return tensors_of(out)
        return [grad.reshape(entry.shape) for grad, entry in zip(out, like, strict=True)]

    def of_a(self, b: Operand, like: _Layout | list[_Layout]) -> list[Tensor]:
        if self.form == "grouped_wgrad":
            return self._by_rows(b, _transposed(self.dy), like)
        return self.product(self.form, self.dy, _transposed(b), like)

    def of_b(self, a: Operand, like: _Layout | list[_Layout]) -> list[Tensor]:
        if self.form == "grouped_wgrad":
            return self._by_rows(a, self.dy, like)
        if self.sizes is not None:
            return self.product("grouped_wgrad", a, self.dy, like)
        return self.product(self.form, _transposed(a), self.dy, like)

    def _by_rows(
        self, rows: Operand, weights: Operand, like: _Layout | list[_Layout]
    ) -> list[Tensor]:
        """Ragged rows of any rank. With `offs`, only a matrix would select that form."""
        assert isinstance(rows, Tensor)
        assert isinstance(like, _Layout)
        flat = like._replace(shape=_flat_shape(like.shape))
        return [self.product("grouped_mm", _as_matrix(rows), weights, flat)[0].reshape(like.shape)]

    def of_bias(
        self, cut: str | None, like: _Layout | list[_Layout], dtype: torch.dtype
    ) -> list[Tensor]:
        rows = _transposed(self.dy) if cut == "columns" else self.dy
        offs, sizes = (self.offs, self.sizes) if cut else (None, None)
        unscaled: Settings = (1.0, *self.settings[1:])
        sums = _native.multiply(
            ("column_sums", (rows, [], offs, sizes, None), (None, dtype), unscaled)
        )
        if isinstance(like, _Layout):
            return [torch.stack(sums) if isinstance(sums, list) else sums]
        return [row.view(entry.shape) for row, entry in zip(sums, like, strict=True)]


def _cut_dimension(offs: Cuts, sizes: Cuts, factors: list[_Layout | list[_Layout]]) -> str | None:
    """Which dimension of the result the groups cut, if any."""
    a_is_matrix, b_is_matrix = (isinstance(x, _Layout) and len(x.shape) == 2 for x in factors)
    if sizes is not None or (offs is not None and not b_is_matrix):
        return "rows"
    return "columns" if offs is not None and not a_is_matrix else None


class Product(torch.autograd.Function):
    """Takes the call, and then the tensors of its a, b and bias for autograd to see."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Tensor) -> Any:
        # The GPU may be waiting for the next launch, so all that can is left to `backward`.
        result = _native.multiply(call)
        form, (a, b, offs, sizes, bias), _, settings = call
        are_lists = isinstance(a, list), isinstance(b, list), isinstance(bias, list)
        b_start = len(a) if are_lists[0] else 1
        b_end = b_start + (len(b) if are_lists[1] else 1)

        # Each factor is needed only for the other's gradient. Saving the offsets catches a later
        # change to them, and a list of them is copied.
        wanted = ctx.needs_input_grad[1:]
        cuts = sizes if offs is None else offs
        is_saved = isinstance(cuts, Tensor)
        ctx.save_for_backward(
            *(inputs[:b_start] if True in wanted[b_start:b_end] else (None,) * b_start),
            *(inputs[b_start:b_end] if True in wanted[:b_start] else ()),
            cuts if is_saved else None,
        )
        ctx.groups = offs is None, None if is_saved else copy.copy(cuts)
        ctx.call = form, settings, are_lists, b_start, b_end
        ctx.inputs = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs]
        return tuple(result) if form == "list_mm" else result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("groupmm has no double backward; turn `create_graph` off")
        form, settings, are_lists, b_start, b_end = ctx.call
        (*factors, saved_cuts), (are_sizes, copied_cuts) = ctx.saved_tensors, ctx.groups
        cuts = copied_cuts if saved_cuts is None else saved_cuts
        offs, sizes = (None, cuts) if are_sizes else (cuts, None)
        (*_, input_dtype), (*_, bias_dtype) = ctx.inputs[0], ctx.inputs[-1]
        dense = [_dense(dy).to(input_dtype) for dy in grads]
        dy = [_as_matrix(entry) for entry in dense] if form == "list_mm" else dense[0]
        passes = _Backward(form, offs, sizes, settings, dy)

        a, b, bias = range(3)
        spans = slice(0, b_start), slice(b_start, b_end), slice(b_end, None)
        layouts = [_Layout.of(shape, strides) for shape, strides, _ in ctx.inputs]
        wanted = ctx.needs_input_grad[1:]

        def part(operand: int, items: list[Any]) -> Any:
            return items[spans[operand]] if are_lists[operand] else items[spans[operand]][0]

        found: list[Tensor | None] = [None] * len(layouts)
        if any(wanted[spans[a]]):
            found[spans[a]] = passes.of_a(part(b, factors), part(a, layouts))
        if any(wanted[spans[b]]):
            found[spans[b]] = passes.of_b(part(a, factors), part(b, layouts))
        if any(wanted[spans[bias]]):
            cut = _cut_dimension(offs, sizes, [part(a, layouts), part(b, layouts)])
            found[spans[bias]] = passes.of_bias(cut, part(bias, layouts), bias_dtype)
        return None, *found
