"""What `ops.gmm` and `backend.gmm` share."""

from torch import Tensor

from ... import rename_operands
from ...torch import grouped_mm, grouped_wgrad


def gemm(
    a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool, c: Tensor | None
) -> Tensor:
    if trans_a and trans_b:
        raise ValueError("`trans_a` and `trans_b` cannot both be set")
    for name, operand, rank in ("a", a, 2), ("b", b, 2 if trans_a else 3):
        if not isinstance(operand, Tensor):
            raise TypeError(f"`{name}` is a {type(operand).__name__}, but must be a tensor")
        if operand.dim() != rank:
            raise ValueError(f"`{name}` has shape {list(operand.shape)}, but must be {rank}-D")
    if batch_sizes is None:
        raise TypeError("`batch_sizes` is None, but must hold each group's rows")

    if trans_a:
        with rename_operands(x="a", dy="b", sizes="batch_sizes", out="c"):
            stack: Tensor = grouped_wgrad(a, b, sizes=batch_sizes, out=c)
        return stack
    with rename_operands(mat_a="a", mat_b="b.mT" if trans_b else "b", sizes="batch_sizes", out="c"):
        weights = b.mT if trans_b else b
        return grouped_mm(a, weights, sizes=batch_sizes, out=c, keep_tail=c is not None)
