"""Moves tokens to the rows that their experts multiply, and back.

Nothing here waits for the device or adds atomically, so a graph can capture it and the bits repeat.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._errors import ArgumentTypeError, ArgumentValueError
from ._call import require_tensors


def _require_matrix(name: str, tensor: Tensor, lengths: Sequence[int] = ()) -> None:
    """Its shape begins with `lengths`. Symbolic ones may depend on data, so are not compared."""
    require_tensors(**{name: tensor})
    pairs = zip(tensor.shape[: len(lengths)], lengths, strict=True)
    if tensor.dim() != 2 or any(type(a) is type(b) is int and a != b for a, b in pairs):
        rule = f" and begin with {list(lengths)}" if lengths else ""
        raise ArgumentValueError(f"`{name}` has shape {list(tensor.shape)}, but must be 2-D{rule}")


class Routing:
    """A stable sort of the slots of `expert_ids` [T, top_k] by expert, with a row for each slot.

    `offs` [E] holds where each expert's rows end, as `grouped_mm` takes it. `row_experts`
    [T * top_k] holds each row's expert. A slot whose id is negative, or E or more, is not local:
    its row lies past the last offset, and has the expert E. Both are int32.
    """

    offs: Tensor
    row_experts: Tensor

    def __init__(self, expert_ids: Tensor, experts: int) -> None:
        _require_matrix("expert_ids", expert_ids)
        if expert_ids.is_floating_point():
            raise ArgumentTypeError(f"`expert_ids` is {expert_ids.dtype}, but must hold integers")
        if experts < 0:
            raise ArgumentValueError(f"`experts` is {experts}, but cannot be negative")
        expert_ids = expert_ids.long()  # a smaller type may not hold `experts`
        self._is_local = (expert_ids >= 0) & (expert_ids < experts)
        # A radix sort takes time for each byte of its keys.
        keys = torch.where(self._is_local, expert_ids, experts).flatten().int()
        self.row_experts, slots = keys.sort(stable=True)
        bounds = torch.arange(experts, dtype=keys.dtype, device=keys.device)
        self.offs = torch.searchsorted(self.row_experts, bounds, right=True, out_int32=True)
        places = torch.arange(slots.shape[0], device=slots.device)
        # Each row's slot, and each slot's row.
        self._slots = slots
        self._rows = torch.empty_like(slots).scatter_(0, slots, places).view(expert_ids.shape)

    def gather(self, x: Tensor) -> Tensor:
        """Each row's token: [T, H] gives [T * top_k, H]."""
        _require_matrix("x", x, self._rows.shape[:1])
        rows: Tensor = _Gather.apply(x, self._slots, self._rows)  # type: ignore[no-untyped-call]
        return rows

    def combine(self, y: Tensor, expert_weights: Tensor) -> Tensor:
        """Each token's weighted sum of its rows, accumulated in f32: [T * top_k, H] gives [T, H].

        Rows past the last offset add nothing, but must be finite, as a GEMM's zeros there are.
        """
        _require_matrix("y", y, self._slots.shape)
        _require_matrix("expert_weights", expert_weights, self._rows.shape)
        # The terms of the routing weights' gradient may lie outside the range of f16.
        rows = y.float() if y.dtype == torch.float16 else y
        weights = torch.where(self._is_local, expert_weights, 0)
        sums: Tensor = _Combine.apply(rows, weights, self._slots, self._rows)  # type: ignore[no-untyped-call]
        return sums.to(y.dtype)


def _weighted_sums(y: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """It reads `y` once, with no copy of it in f32."""
    if torch.compiler.is_compiling() or rows.shape[1] == 0:  # which `embedding_bag` refuses
        # A compiler fuses this. It would undo the rounding below, and export the `detach`.
        terms = y[rows].float()
        sums = (terms if weights is None else terms * weights.unsqueeze(2)).sum(1)
        # In PyTorch 2.11, a function's result gets no gradient if it aliases an earlier value.
        return sums.to(y.dtype, copy=True)
    y, weights = y.detach(), None if weights is None else weights.detach()
    if weights is not None and torch.promote_types(weights.dtype, y.dtype) == y.dtype:
        weights = weights.to(y.dtype)
    elif weights is not None:
        # The weights must have the rows' type, so each goes in as a rounded part and the rest.
        rounded = weights.to(y.dtype)
        parts = rounded, (weights - rounded).to(y.dtype)
        rows, weights = rows.repeat_interleave(2, 1), torch.stack(parts, 2).flatten(1)
    return functional.embedding_bag(rows, y, mode="sum", per_sample_weights=weights)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(slots, rows)
        return x.index_select(0, slots // rows.shape[1])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _Combine.apply(dy, None, *ctx.saved_tensors), None, None  # type: ignore[no-untyped-call]


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor | None, slots: Tensor, rows: Tensor) -> Tensor:
        trains_weights = weights is not None and weights.requires_grad
        ctx.save_for_backward(y if trains_weights else None, weights, slots, rows)
        return _weighted_sums(y, rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, weights, slots, rows = ctx.saved_tensors
        dy, of_weights = _Gather.apply(grad, slots, rows), None  # type: ignore[no-untyped-call]
        if y is not None:
            of_weights = (dy * y).sum(1, dtype=torch.float32)[rows].to(weights.dtype)
        if weights is not None:
            scales = weights.flatten()[slots].unsqueeze(1)
            dy = (dy * scales).to(dy.dtype) if torch.is_grad_enabled() else dy.mul_(scales)
        return dy, of_weights, None, None
