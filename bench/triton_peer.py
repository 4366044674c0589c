"""A Triton kernel for ragged rows. Its table of tiles is built on the host, and not timed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from peers import Spans
from torch import Tensor


class Config(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int


LONG_GROUPS = [Config(128, 256, 64, 8, 4), Config(128, 128, 64, 4, 4)]
SHORT_GROUPS = [Config(16, 64, 128, 4, 5), Config(16, 32, 256, 4, 4), Config(64, 128, 64, 4, 4)]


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
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across = tl.cdiv(n, COLS)
    tile = tiles + 3 * (tl.program_id(0) // across)
    rows = tl.load(tile + 1).to(tl.int64) + tl.arange(0, ROWS)
    cols = tl.program_id(0) % across * COLS + tl.arange(0, COLS)
    is_live = (rows < tl.load(tile + 2))[:, None]
    depths = tl.arange(0, DEPTH)
    a = a + rows[:, None] * k + depths[None, :]
    b = (
        b
        + tl.load(tile).to(tl.int64) * group_stride
        + depths[:, None] * k_stride
        + (cols % n)[None, :] * n_stride
    )
    sums = tl.zeros((ROWS, COLS), tl.float32)
    for _ in range(k // DEPTH):
        sums = tl.dot(tl.load(a, is_live, 0.0), tl.load(b), sums)
        a += DEPTH
        b += DEPTH * k_stride
    tl.store(
        out + rows[:, None] * n + cols[None, :],
        sums.to(out.dtype.element_ty),
        is_live & (cols < n)[None, :],
    )


def ragged_rows(a: Tensor, b: Tensor, spans: Spans, config: Config) -> Callable[[], Tensor]:
    _, k, n = b.shape
    cols, depth = min(config.cols, triton.next_power_of_2(n)), min(config.depth, k & -k)
    table = [
        (g, row, end)
        for g, (start, end) in enumerate(spans)
        for row in range(start, end, config.rows)
    ]
    tiles, out = torch.tensor(table, dtype=torch.int32, device=a.device), a.new_empty(len(a), n)

    def run() -> Tensor:
        launch = _kernel[(len(table) * triton.cdiv(n, cols),)]
        shape = config.rows, cols, depth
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
