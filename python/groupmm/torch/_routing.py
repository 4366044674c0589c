"""Moves tokens to the rows that their experts multiply, and back.

Nothing here waits for the device or adds atomically, so a graph can capture it and the bits repeat.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Routing(NamedTuple):
    """T tokens have k slots each, which become T * k rows in the order of their experts.

    A slot whose id is negative or too large is not local. Its row lies past the last offset.
    """

    offs: Tensor  # [E], where each expert's rows end
    experts: Tensor  # [T * k], each row's expert, or E
    slots: Tensor  # [T * k], each row's slot
    rows: Tensor  # [T, k], each slot's row
    is_local: Tensor  # [T, k]

    def gather(self, x: Tensor) -> Tensor:
        """[T, H] to [T * k, H]."""
        rows: Tensor = _Gather.apply(x, self.slots, self.rows)  # type: ignore[no-untyped-call]
        return rows

    def combine(self, y: Tensor, weights: Tensor) -> Tensor:
        """[T * k, H] to [T, H]: each token's weighted sum, in f32. The tail of `y` is zeros."""
        y, weights = y.to(unweighted_dtype(y.dtype)), torch.where(self.is_local, weights, 0)
        sums: Tensor = _Combine.apply(y, weights, self.slots, self.rows)  # type: ignore[no-untyped-call]
        return sums


def unweighted_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of an expert's result until it is weighted, which may bring it into f16's range."""
    return torch.float32 if dtype == torch.float16 else dtype


def route(expert_ids: Tensor, experts: int) -> Routing:
    """`expert_ids` is [T, k]."""
    expert_ids = expert_ids.long()  # a narrow type may not hold `experts`
    is_local = (expert_ids >= 0) & (expert_ids < experts)
    # A radix sort takes time for each byte of its keys.
    keys = torch.where(is_local, expert_ids, experts).flatten().int()
    sorted_ids, slots = keys.sort(stable=True)
    bounds = torch.arange(experts, dtype=keys.dtype, device=keys.device)
    offs = torch.searchsorted(sorted_ids, bounds, right=True, out_int32=True)
    places = torch.arange(slots.shape[0], device=slots.device)
    rows = torch.empty_like(slots).scatter_(0, slots, places).view(expert_ids.shape)
    return Routing(offs, sorted_ids, slots, rows, is_local)


def _weighted_sums(y: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """One pass over `y`, with no copy of it in f32."""
    if torch.compiler.is_compiling():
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
