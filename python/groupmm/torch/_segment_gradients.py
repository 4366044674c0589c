"""The gradients of a call on segments. Each is made of further differentiable calls.

PyTorch's copy of a host table would wait for the GPU, and a graph could not capture it. A GEMM
takes its tables by value, so one of ones brings their values to the device instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._pytorch import dense
from ._call import Gemm, Options, as_matrix, mapped
from ._gemm import MULTIPLY
from ._op import Gradients
from ._rounding import allows_tf32, largest_of_rows, normalizer, rounded
from ._routing import Routing
from ._segment_call import (
    FROM_F32,
    INTO_16_BITS,
    Segmented,
    WeightPointers,
    packed,
    shape_of,
    turned,
    unpacked,
    with_weights,
)


def _times(sums: Tensor, scales: Tensor) -> Tensor:
    """What no row has used may be NaN, and its sums are zeros."""
    return sums * torch.where(sums == 0, scales.nan_to_num(), scales)


class _Backward(NamedTuple):
    """The backward pass of one call, whose one operand is `weights`."""

    multiply: Callable[[Segmented], Tensor]
    call: Segmented
    weights: Any

    def ones(self, *shape: int) -> Tensor:
        return torch.ones(shape, dtype=torch.float32, device=self.call.x.device)

    def looked_up(self, values: Tensor, rows: int, **tables: Any) -> Tensor:
        """Each row's entry of `values` [S, 1, N], within its rank and times its scale."""
        options = Options(allow_tf32=False, max_sms=self.call.options.max_sms)
        weights = packed("weights", values)
        return self.multiply(
            Segmented("n", self.ones(rows, 1), *weights, **tables, options=options)
        )

    def by_adapter(self, width: int, **tables: Tensor) -> Tensor:
        """[S, width]: each adapter's scale, or 1, as far as its rank."""
        count = shape_of(self.weights)[0]
        ends = torch.arange(1, count + 1, dtype=torch.int32, device=self.call.x.device)
        return self.looked_up(self.ones(count, 1, width), count, offs=ends, **tables)

    def row_ids(self, ids: Tensor, rows: int) -> Tensor:
        offs, device = self.call.offs, self.call.x.device
        if offs is None and not ids.is_cpu:
            return ids.unsqueeze(1)
        numbers = torch.arange(1, shape_of(self.weights)[0] + 1, dtype=torch.float32, device=device)
        return self.looked_up(numbers[:, None, None], rows, offs=offs, ids=ids).long() - 1

    def within_ranks(self, stack: Tensor) -> Tensor:
        """What lies past a rank may be NaN."""
        ranks, limits_n = self.call.ranks, self.call.kind == "n"
        if ranks is None:
            return stack
        width = stack.shape[2 if limits_n else 1]
        if ranks.is_cpu:
            is_within = self.by_adapter(width, ranks=ranks) != 0
        else:
            is_within = torch.arange(width, device=stack.device) < ranks.unsqueeze(1)
        return torch.where(is_within.unsqueeze(1 if limits_n else 2), stack, 0)

    def unscaled(self, dy: Tensor, options: Options) -> Tensor:
        """[S, K, N] in f32: the weights' gradient, but for their scales."""
        x, dy, offs = as_matrix(self.call.x), as_matrix(dy), self.call.offs
        if self.call.ids is not None:
            routing = Routing(self.row_ids(self.call.ids, x.shape[0]), shape_of(self.weights)[0])
            x, dy, offs = routing.gather(x), routing.gather(dy), routing.offs
        x = x.to(dy.dtype)
        call = Gemm("grouped_wgrad", x, dy, offs, out_dtype=torch.float32, options=options)
        return self.within_ranks(MULTIPLY.run(call))

    def of_x(self, dy: Tensor) -> Tensor:
        kind, weights = "k" if self.call.kind == "n" else "n", turned(self.weights)
        is_upcast = dy.dtype != self.call.x.dtype
        if is_upcast and isinstance(weights, WeightPointers):  # which cannot be upcast
            scales = normalizer(largest_of_rows(dy))
            changes = {"kind": kind, "x": (dy * scales).half(), "out_dtype": torch.float32}
            return self.multiply(with_weights(self.call, weights, **changes)) / scales
        weights = mapped(Tensor.float, weights) if is_upcast else weights
        return self.multiply(with_weights(self.call, weights, kind=kind, x=dy, out_dtype=None))

    def of_scales(self, unscaled: Tensor, scales: Any) -> Tensor:
        """If they are on the host, so is this, and it must wait."""
        weights = self.weights
        if isinstance(weights, WeightPointers):
            raise NotImplementedError("`scales` have no gradient with `WeightPointers`")
        if isinstance(weights, list):
            weights = torch.stack(mapped(as_matrix, weights)) if weights else unscaled
        return _times(unscaled, weights).sum((1, 2)).to(scales.device)

    def of_weights(self, stack: Tensor) -> list[Tensor]:
        if (scales := self.call.scales) is not None:
            scales = self.by_adapter(1, scales=scales) if scales.is_cpu else scales
            stack = _times(stack, scales.reshape(stack.shape[0], 1, 1))
        parts = stack.unbind() if isinstance(self.weights, list) else [stack]
        pairs = zip(parts, self.call.weights, strict=True)
        return [part.to(self.call.x.dtype).reshape_as(weight) for part, weight in pairs]


def backward(
    call: Segmented, wanted: list[str], dy: Tensor, multiply: Callable[[Segmented], Tensor]
) -> Gradients:
    call = call._replace(x=call.x.half()) if call.kind == FROM_F32 else call
    passes, dtype = _Backward(multiply, call, unpacked(call)[0]), call.x.dtype
    exact = dense(dy).to(dtype) if call.kind == INTO_16_BITS else dense(dy)
    dy = rounded(exact, dtype)

    if "scales" in wanted and exact.dtype != dtype:
        unscaled = passes.unscaled(exact, call.options._replace(allow_tf32=False))
    elif wanted != ["x"]:
        unscaled = passes.unscaled(dy, allows_tf32(call.options, dy.dtype, dtype))
    found: Gradients = {"x": passes.of_x(dy)} if "x" in wanted else {}
    if "weights" in wanted:
        found["weights"] = passes.of_weights(unscaled)
    if "scales" in wanted:
        found["scales"] = passes.of_scales(unscaled, call.scales)
    return found
