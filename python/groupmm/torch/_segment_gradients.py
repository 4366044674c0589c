"""The gradients of a call on segments. Each is made of further differentiable calls.

PyTorch's copy of a host table would wait for the GPU, and a graph could not capture it. A product
takes its tables by value, so one of ones brings their values to the device instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _dispatch
from ._call import Settings, as_matrix, mapped
from ._gradients import dense
from ._rounding import allows_tf32, largest_of_rows, normalizer, rounded
from ._routing import route
from ._segment_call import INTO_16_BITS, SegmentCall, Tables, shape_of, to_call, turned

_EXACT: Settings = 1.0, False, False, False, False, None, None


def _times(sums: Tensor, factors: Tensor) -> Tensor:
    """What no row has used may be NaN, and its sums are zeros."""
    return sums * torch.where(sums == 0, factors.nan_to_num(), factors)


class _Backward(NamedTuple):
    """The backward pass of one call."""

    multiply: Callable[[SegmentCall], Tensor]
    call: SegmentCall

    def ones(self, *shape: int) -> Tensor:
        return torch.ones(shape, dtype=torch.float32, device=self.call[1].device)

    def looked_up(self, values: Tensor, rows: int, tables: Tables) -> Tensor:
        """Each row's entry of `values` [S, 1, N], within its rank and times its scale."""
        settings: Settings = (*_EXACT[:5], self.call[5][5], None)
        return self.multiply(("n", self.ones(rows, 1), [values], tables, (None, None), settings))

    def by_adapter(self, width: int, ranks: Tensor | None, scales: Tensor | None) -> Tensor:
        """[S, width]: each adapter's scale, or 1, as far as its rank."""
        count = shape_of(self.call[2][0])[0]
        ends = torch.arange(1, count + 1, dtype=torch.int32, device=self.call[1].device)
        return self.looked_up(self.ones(count, 1, width), count, (ends, None, ranks, scales))

    def row_ids(self, ids: Tensor, rows: int) -> Tensor:
        _, x, [weights], (offs, *_), _, _ = self.call
        if offs is None and not ids.is_cpu:
            return ids.unsqueeze(1)
        numbers = torch.arange(1, shape_of(weights)[0] + 1, dtype=torch.float32, device=x.device)
        return self.looked_up(numbers[:, None, None], rows, (offs, ids, None, None)) - 1

    def within_ranks(self, stack: Tensor) -> Tensor:
        """What lies past a rank may be NaN."""
        kind, x, _, (_, _, ranks, _), _, _ = self.call
        if ranks is None:
            return stack
        width = stack.shape[2 if kind == "n" else 1]
        if ranks.is_cpu:
            is_within = self.by_adapter(width, ranks, None) != 0
        else:
            is_within = torch.arange(width, device=x.device) < ranks.unsqueeze(1)
        return torch.where(is_within.unsqueeze(1 if kind == "n" else 2), stack, 0)

    def sums(self, dy: Tensor, allow_tf32: bool | None) -> Tensor:
        """[S, K, N] in f32: the weights' gradient, but for their scales."""
        _, x, [weights], (offs, ids, _, _), _, settings = self.call
        x, dy = as_matrix(x), as_matrix(dy)
        if ids is not None:
            routing = route(self.row_ids(ids, x.shape[0]), shape_of(weights)[0])
            x, dy, offs = routing.gather(x), routing.gather(dy), routing.offs
        operands, output = (x.to(dy.dtype), dy, offs, None, None), (None, torch.float32)
        allowing: Settings = (*settings[:4], allow_tf32, *settings[5:])
        found = _dispatch.multiply_unasked(("grouped_wgrad", operands, output, allowing))
        return self.within_ranks(found)

    def of_x(self, dy: Tensor) -> Tensor:
        kind, x, [weights], tables, _, settings = self.call
        other: Any = "k" if kind == "n" else "n"
        if dy.dtype != x.dtype and isinstance(weights, tuple):  # which cannot be widened
            scales, output = normalizer(largest_of_rows(dy)), (None, torch.float32)
            rows = (dy * scales).half()
            return (
                self.multiply((other, rows, [turned(weights)], tables, output, settings)) / scales
            )
        if dy.dtype != x.dtype:
            weights = mapped(Tensor.float, weights)
        return self.multiply((other, dy, [turned(weights)], tables, (None, None), settings))

    def of_scales(self, sums: Tensor, scales: Tensor) -> Tensor:
        """If they are on the host, so is this, and it must wait."""
        weights = self.call[2][0]
        if isinstance(weights, tuple):
            raise NotImplementedError("`scales` have no gradient with `WeightPointers`")
        if isinstance(weights, list):
            weights = torch.stack(mapped(as_matrix, weights)) if weights else sums
        return _times(sums, weights).sum((1, 2)).to(scales.device)

    def of_weights(self, sums: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        _, x, [weights], (*_, scales), _, _ = self.call
        if scales is not None:
            scales = self.by_adapter(1, None, scales) if scales.is_cpu else scales
            sums = _times(sums, scales.reshape(sums.shape[0], 1, 1))
        parts = sums.unbind() if isinstance(weights, list) else [sums]
        return [part.to(x.dtype).reshape_as(w) for part, w in zip(parts, tensors, strict=True)]


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], *inputs[2:6], *inputs[1])
    ctx.constants = inputs[6:]


def gradients(ctx: Any, dy: Tensor, multiply: Callable[[SegmentCall], Tensor]) -> tuple[Any, ...]:
    x, offs, ids, ranks, scales, *tensors = ctx.saved_tensors
    call = to_call((x, tensors, offs, ids, ranks, scales, *ctx.constants), [])
    passes, dtype, allow_tf32 = _Backward(multiply, call), call[1].dtype, call[5][4]
    wants_x, wants_weights, _, _, _, wants_scales = ctx.needs_input_grad[:6]
    exact = dense(dy).to(dtype) if ctx.constants[1] == INTO_16_BITS else dense(dy)
    dy = rounded(exact, dtype)

    if wants_scales and exact.dtype != dtype:
        sums = passes.sums(exact, False)
    elif wants_scales or any(wants_weights):
        sums = passes.sums(dy, allows_tf32(allow_tf32, dy, dtype))
    of_x = passes.of_x(dy) if wants_x else None
    of_weights = passes.of_weights(sums, tensors) if any(wants_weights) else [None] * len(tensors)
    of_scales = passes.of_scales(sums, scales) if wants_scales else None
    return of_x, of_weights, None, None, None, of_scales, *[None] * len(ctx.constants)
