"""`triton.ops.blocksparse.matmul`, as Triton 2.3.1 had it."""

import torch
from torch import Tensor

from .. import UnsupportedOptionError, rename_operands
from ..torch import BlockLayout, dds, dsd, sdd

__all__ = ["matmul"]

_GEMMS = {"sdd": sdd, "dsd": dsd, "dds": dds}


class matmul:
    """`op(a) @ op(b)`, transposed if `trans_c`. `layout` describes the sparse tensor as stored.

    Without `device`, the layout follows the tensors of each call.
    """

    def __init__(
        self,
        layout: Tensor,
        block: int,
        mode: str,
        device: torch.device | str | int | None = None,
        trans_a: bool = False,
        trans_b: bool = False,
        trans_c: bool = False,
    ) -> None:
        if isinstance(device, bool):
            raise TypeError(
                f"`device` is {device}, but must be a device; pass `trans_a` and the rest by name"
            )
        if mode not in _GEMMS:
            raise UnsupportedOptionError("`mode` is {}, but must be sdd, dsd or dds", repr(mode))
        self.layout, self.block, self.mode = layout, block, mode
        self.trans_a, self.trans_b, self.trans_c = trans_a, trans_b, trans_c
        with rename_operands(mask="layout"):
            plan = BlockLayout.from_mask(layout, block)
        self._plan = plan if device is None else plan.to(device)
        # A graph may hold the address of any of them.
        self._plans = {self._plan.device: self._plan}

    def __call__(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        if (known := self._plans.get(a.device)) is None or known.device != a.device:
            # Loading with `map_location` moves a plan from under its key.
            self._plans[a.device] = self._plan.to(a.device)
        plan, (result, left, right) = self._plans[a.device], tuple(self.mode)
        operands = [
            (a, left, self.trans_a != self.trans_c),
            (b, right, self.trans_b != self.trans_c),
        ]
        if self.trans_c:  # the GEMM of the transposes, in the other order
            operands.reverse()
        if any(kind == "s" and is_turned for _, kind, is_turned in operands):
            plan = plan.mT
        x, y = (tensor.mT if is_turned else tensor for tensor, _, is_turned in operands)
        gemm = _GEMMS[result + operands[0][1] + operands[1][1]]

        with rename_operands(**({"a": "b", "b": "a"} if self.trans_c else {})):
            if out is None:
                return gemm(x, y, plan)
            if out.dim() != 4:
                raise ValueError(f"`out` has shape {[*out.shape]}, but the result is 4-D")
            if not (torch.is_grad_enabled() and any(t.requires_grad for t in (a, b, out))):
                return gemm(x, y, plan, out=out)
            values = gemm(x, y, plan, out_dtype=out.dtype)
        if values.shape != out.shape:
            raise ValueError(f"`out` has shape {[*out.shape]}, but the result is {[*values.shape]}")
        return out.copy_(values)
