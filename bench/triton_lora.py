"""A Triton shrink and expand for Q, K and V, on rows that are sorted by adapter.

Its table of tiles is built on the host, and not timed. A split-K shrink adds with atomics.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from peers import Spans
from torch import Tensor


class Config(NamedTuple):
    block_m: int
    block_k: int
    split_k: int
    block_n: int


CONFIGS = [
    Config(16, 256, 1, 128),
    Config(16, 128, 4, 256),
    Config(32, 128, 1, 256),
    Config(64, 128, 1, 128),
    Config(64, 64, 2, 128),
]


@triton.jit
def _tile(
    tiles: tl.tensor, ranks: tl.tensor, BLOCK_M: tl.constexpr, RANK: tl.constexpr
) -> tl.tensor:
    tile = tiles + 3 * tl.program_id(0)
    adapter, rows = tl.load(tile), tl.load(tile + 1) + tl.arange(0, BLOCK_M)[:, None]
    return adapter, rows, rows < tl.load(tile + 2), tl.arange(0, RANK) < tl.load(ranks + adapter)


@triton.jit
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    h: tl.tensor,
    tiles: tl.tensor,
    ranks: tl.tensor,
    K: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    adapter, rows, is_live, is_ranked = _tile(tiles, ranks, BLOCK_M, RANK)
    which, cols = tl.program_id(2), tl.arange(0, RANK)[None, :]
    ks = tl.program_id(1) * (K // SPLIT_K) + tl.arange(0, BLOCK_K)
    x = x + rows * K + ks[None, :]
    a = a + ((adapter * 3 + which) * RANK + cols) * K + ks[:, None]
    acc = tl.zeros((BLOCK_M, RANK), tl.float32)
    for k_start in range(0, K // SPLIT_K, BLOCK_K):
        acc = tl.dot(
            tl.load(x + k_start, is_live, 0.0), tl.load(a + k_start, is_ranked[None, :], 0.0), acc
        )
    h = h + (rows * 3 + which) * RANK + cols
    if SPLIT_K == 1:
        tl.store(h, acc, is_live)
    else:
        tl.atomic_add(h, acc, is_live & is_ranked[None, :], sem="relaxed")


@triton.jit
def _expand(
    h: tl.tensor,
    b: tl.tensor,
    y: tl.tensor,
    tiles: tl.tensor,
    ranks: tl.tensor,
    N: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    adapter, rows, is_live, is_ranked = _tile(tiles, ranks, BLOCK_M, RANK)
    which, ks = tl.program_id(2), tl.arange(0, RANK)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    h = tl.load(h + (rows * 3 + which) * RANK + ks[None, :], is_live, 0.0)
    b = tl.load(
        b + ((adapter * 3 + which) * RANK + ks[:, None]) * N + cols, is_ranked[:, None], 0.0
    )
    y = y + (rows * 3 + which) * N + cols
    tl.store(y, tl.load(y, is_live) + tl.dot(h.to(b.dtype), b), is_live)


def pair(
    y: Tensor, x: Tensor, a: Tensor, b: Tensor, spans: Spans, ranks: Tensor, config: Config
) -> Callable[[], Tensor]:
    """`y` is [T, 3, N], `a` [S, 3, R, K] and `b` [S, 3, R, N]."""
    (*_, rank, k), n, (block_m, block_k, split_k, block_n) = a.shape, b.shape[-1], config
    table = [
        (g, row, end) for g, (start, end) in enumerate(spans) for row in range(start, end, block_m)
    ]
    tiles = torch.tensor(table, dtype=torch.int32, device=x.device)
    h = x.new_empty(len(x), 3, rank, dtype=torch.float32)

    def run() -> Tensor:
        if split_k > 1:
            h.zero_()
        _shrink[len(table), split_k, 3](x, a, h, tiles, ranks, k, rank, block_m, block_k, split_k)
        _expand[len(table), n // block_n, 3](h, b, y, tiles, ranks, n, rank, block_m, block_n)
        return y

    return run
