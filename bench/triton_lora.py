"""A Triton shrink and expand for Q, K and V, on rows that are sorted by adapter.

Its table of tiles is built on the host, and not timed. A split shrink adds with atomics.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from peers import Spans
from torch import Tensor


class Config(NamedTuple):
    rows: int
    depth: int
    splits: int
    cols: int


CONFIGS = [
    Config(16, 256, 1, 128),
    Config(16, 128, 4, 256),
    Config(32, 128, 1, 256),
    Config(64, 128, 1, 128),
    Config(64, 64, 2, 128),
]


@triton.jit
def _tile(tiles: tl.tensor, ranks: tl.tensor, ROWS: tl.constexpr, RANK: tl.constexpr) -> tl.tensor:
    tile = tiles + 3 * tl.program_id(0)
    adapter, rows = tl.load(tile), tl.load(tile + 1) + tl.arange(0, ROWS)[:, None]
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
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    adapter, rows, is_live, is_ranked = _tile(tiles, ranks, ROWS, RANK)
    which, cols = tl.program_id(2), tl.arange(0, RANK)[None, :]
    depths = tl.program_id(1) * (K // SPLITS) + tl.arange(0, DEPTH)
    x = x + rows * K + depths[None, :]
    a = a + ((adapter * 3 + which) * RANK + cols) * K + depths[:, None]
    sums = tl.zeros((ROWS, RANK), tl.float32)
    for step in range(0, K // SPLITS, DEPTH):
        sums = tl.dot(
            tl.load(x + step, is_live, 0.0), tl.load(a + step, is_ranked[None, :], 0.0), sums
        )
    h = h + (rows * 3 + which) * RANK + cols
    if SPLITS == 1:
        tl.store(h, sums, is_live)
    else:
        tl.atomic_add(h, sums, is_live & is_ranked[None, :], sem="relaxed")


@triton.jit
def _expand(
    h: tl.tensor,
    b: tl.tensor,
    y: tl.tensor,
    tiles: tl.tensor,
    ranks: tl.tensor,
    N: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    adapter, rows, is_live, is_ranked = _tile(tiles, ranks, ROWS, RANK)
    which, depths = tl.program_id(2), tl.arange(0, RANK)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    h = tl.load(h + (rows * 3 + which) * RANK + depths[None, :], is_live, 0.0)
    b = tl.load(
        b + ((adapter * 3 + which) * RANK + depths[:, None]) * N + cols, is_ranked[:, None], 0.0
    )
    y = y + (rows * 3 + which) * N + cols
    tl.store(y, tl.load(y, is_live) + tl.dot(h.to(b.dtype), b), is_live)


def pair(
    y: Tensor, x: Tensor, a: Tensor, b: Tensor, spans: Spans, ranks: Tensor, config: Config
) -> Callable[[], Tensor]:
    """`y` is [T, 3, N], `a` [S, 3, R, K] and `b` [S, 3, R, N]."""
    (*_, rank, k), n, (rows, depth, splits, cols) = a.shape, b.shape[-1], config
    table = [
        (g, row, end) for g, (start, end) in enumerate(spans) for row in range(start, end, rows)
    ]
    tiles = torch.tensor(table, dtype=torch.int32, device=x.device)
    h = x.new_empty(len(x), 3, rank, dtype=torch.float32)

    def run() -> Tensor:
        if splits > 1:
            h.zero_()
        _shrink[len(table), splits, 3](x, a, h, tiles, ranks, k, rank, rows, depth, splits)
        _expand[len(table), n // cols, 3](h, b, y, tiles, ranks, n, rank, rows, cols)
        return y

    return run
