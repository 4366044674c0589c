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
    def of(cls, tensor: Tensor) -> _Layout:
        strides = tensor.stride()
        return cls(tensor.shape, len(strides) > 1 and 0 < strides[-2] < strides[-1])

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


def _cut_dimension(call: Call) -> str | None:
    """Which dimension of the result the groups cut, if any."""
    a, b, offs, sizes, _ = call[1]
    a_is_matrix, b_is_matrix = (isinstance(x, Tensor) and x.dim() == 2 for x in (a, b))
    if sizes is not None or (offs is not None and not b_is_matrix):
        return "rows"
    return "columns" if offs is not None and not a_is_matrix else None


def _layouts(operand: Operand) -> _Layout | list[_Layout]:
    return _Layout.of(operand) if isinstance(operand, Tensor) else [_Layout.of(x) for x in operand]


class Product(torch.autograd.Function):
    """Takes the call, and then the tensors of its a, b and bias for autograd to see."""

    @staticmethod
    def forward(ctx: Any, call: Call, *_inputs: Tensor) -> Any:
        result = _native.multiply(call)
        ctx.form, (a, b, offs, sizes, bias), _, ctx.settings = call
        ctx.counts = [len(tensors_of(operand)) for operand in (a, b, bias)]
        ctx.layouts = [
            _layouts(operand)
            if operand is not None and any(x.requires_grad for x in tensors_of(operand))
            else None
            for operand in (a, b, bias)
        ]
        ctx.are_lists = isinstance(a, list), isinstance(b, list)
        ctx.dtype = (tensors_of(a) or tensors_of(b))[0].dtype
        if ctx.layouts[2]:
            ctx.bias = _cut_dimension(call), tensors_of(bias)[0].dtype

        # A tensor is saved, so that a later change to it is caught. A list is copied.
        cuts = sizes if offs is None else offs
        ctx.are_sizes, is_saved = offs is None, isinstance(cuts, Tensor)
        ctx.cuts = None if is_saved else copy.copy(cuts)
        # Each factor is needed only for the other's gradient.
        ctx.saved_of_a = len(tensors_of(a)) if ctx.layouts[1] else 0
        ctx.save_for_backward(
            cuts if is_saved else None,
            *tensors_of(a if ctx.layouts[1] else None),
            *tensors_of(b if ctx.layouts[0] else None),
        )
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "groupmm has no double backward, so `create_graph` must be off"
            )
        saved_cuts, *factors = ctx.saved_tensors
        cuts = ctx.cuts if saved_cuts is None else saved_cuts
        offs, sizes = (None, cuts) if ctx.are_sizes else (cuts, None)
        dense = [_dense(dy).to(ctx.dtype) for dy in grads]
        dy = [_as_matrix(entry) for entry in dense] if ctx.form == "list_mm" else dense[0]
        passes = _Backward(ctx.form, offs, sizes, ctx.settings, dy)

        def factor(saved: list[Tensor], is_list: bool) -> Operand:
            return saved if is_list else saved[0]

        (like_a, like_b, like_bias), split = ctx.layouts, ctx.saved_of_a
        found = (
            like_a and passes.of_a(factor(factors[split:], ctx.are_lists[1]), like_a),
            like_b and passes.of_b(factor(factors[:split], ctx.are_lists[0]), like_b),
            like_bias and passes.of_bias(ctx.bias[0], like_bias, ctx.bias[1]),
        )
        padded = (each or [None] * count for each, count in zip(found, ctx.counts, strict=True))
        return None, *(grad for each in padded for grad in each)
