"""A Triton kernel for ragged rows. Its table of tiles is built on the host, and not timed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from peers import Spans
from torch import Tensor


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


LARGE_M = [Config(128, 256, 64, 8, 4), Config(128, 128, 64, 4, 4)]
SMALL_M = [Config(16, 64, 128, 4, 5), Config(16, 32, 256, 4, 4), Config(64, 128, 64, 4, 4)]


@triton.jit
def _kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    k: tl.tensor,
    n: tl.tensor,
    group_stride: tl.tensor,
    k_stride: tl.tensor,
    n_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    across = tl.cdiv(n, BLOCK_N)
    tile = tiles + 3 * (tl.program_id(0) // across)
    rows = tl.load(tile + 1).to(tl.int64) + tl.arange(0, BLOCK_M)
    cols = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)
    is_live = (rows < tl.load(tile + 2))[:, None]
    ks = tl.arange(0, BLOCK_K)
    a = a + rows[:, None] * k + ks[None, :]
    b = (
        b
        + tl.load(tile).to(tl.int64) * group_stride
        + ks[:, None] * k_stride
        + (cols % n)[None, :] * n_stride
    )
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(k // BLOCK_K):
        acc = tl.dot(tl.load(a, is_live, 0.0), tl.load(b), acc)
        a += BLOCK_K
        b += BLOCK_K * k_stride
    tl.store(
        out + rows[:, None] * n + cols[None, :],
        acc.to(out.dtype.element_ty),
        is_live & (cols < n)[None, :],
    )


def ragged_rows(a: Tensor, b: Tensor, spans: Spans, config: Config) -> Callable[[], Tensor]:
    _, k, n = b.shape
    block_n, block_k = min(config.block_n, triton.next_power_of_2(n)), min(config.block_k, k & -k)
    table = [
        (g, row, end)
        for g, (start, end) in enumerate(spans)
        for row in range(start, end, config.block_m)
    ]
    tiles, out = torch.tensor(table, dtype=torch.int32, device=a.device), a.new_empty(len(a), n)

    def run() -> Tensor:
        launch = _kernel[(len(table) * triton.cdiv(n, block_n),)]
        shape = config.block_m, block_n, block_k
        launch(
            a,
            b,
            out,
            tiles,
            k,
            n,
            *b.stride(),
            *shape,
            num_warps=config.warps,
            num_stages=config.stages,
        )
        return out

    return run
