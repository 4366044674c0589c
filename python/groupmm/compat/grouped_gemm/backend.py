"""The GEMM without gradients."""

from torch import Tensor

from .._modes import without_gradients
from ._gemm import gemm as _gemm

__all__ = ["gmm"]

_without_gradients = without_gradients(_gemm)


def gmm(
    a: Tensor,
    b: Tensor,
    batch_sizes: Tensor,
    trans_a: bool = False,
    trans_b: bool = False,
    c: Tensor | None = None,
) -> Tensor:
    """As `ops.gmm`. With `trans_a`, [T, K] and [T, N] give each group's `a.T @ b`, as [G, K, N].

    A given `c` is overwritten and returned, but its rows past the last group are left alone.
    """
    result = _without_gradients(a, b, batch_sizes, trans_a, trans_b, c)
    return result if c is None else c
