"""The product without gradients."""

import torch
from torch import Tensor

from ._product import product as _product

__all__ = ["gmm"]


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
    with torch.no_grad():
        return _product(a, b, batch_sizes, trans_a, trans_b, c)
