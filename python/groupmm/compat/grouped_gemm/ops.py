"""The differentiable GEMM."""

from torch import Tensor

from ._gemm import gemm as _gemm

__all__ = ["gmm"]


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """[T, K] x [G, K, N] gives [T, N]. With `trans_b`, `b` is [G, N, K].

    `batch_sizes` holds each group's rows, on the host or the device. Rows past them are zeros.
    """
    return _gemm(a, b, batch_sizes, False, trans_b, None)
