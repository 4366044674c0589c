"""Time how work grows with tokens and with groups, on a GPU. docs/performance.md has the method."""

import argparse
import itertools
from functools import partial

import torch
from timing import Candidate, gpu_microseconds
from torch import Tensor

from groupmm.torch import explain, grouped_mm

ROUNDS = 20


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def measure(op: str, groups: int, rows: int, width: int) -> tuple[float, int]:
    """The time and the workspace size of one pass over even groups."""
    x, offs = random(groups * rows, width), torch.arange(1, groups + 1, device="cuda") * rows
    stacked = x.unflatten(0, (groups, rows))
    if op == "fwd":
        a, b = x, random(groups, width, width).mT
        expected = stacked @ b
    else:
        a, b = x.T, random(groups * rows, width)
        expected = stacked.mT @ b.view_as(stacked)
    ours = Candidate(lambda: grouped_mm(a, b, offs), lambda: expected)
    return gpu_microseconds({op: ours}, ROUNDS)[op], explain(a, b, offs).workspace_bytes


def series(title: str, problems: list[tuple[int, int, int]]) -> None:
    """Each problem has ten times the work of the one before."""
    for op in "fwd", "wgrad":
        results = [measure(op, *problem) for problem in problems]
        cells = [f"{us:.1f} µs, {workspace} B" for us, workspace in results]
        growth = [f"{new[0] / old[0]:.1f}x" for old, new in itertools.pairwise(results)]
        print(f"{title}, {op}:", *cells, "time grows", *growth, sep="  ", flush=True)


def mostly_empty(live: int = 64, rows: int = 128, width: int = 32) -> None:
    """The same work among ever more groups, so that finding it is all that grows."""
    x, cells = random(live * rows, width), []
    for groups in 64, 2048, 65_536, 2**20:
        w, step = random(groups, width, width).mT, groups // live
        offs = (torch.arange(groups, device="cuda") // step + 1) * rows
        expected = x.unflatten(0, (live, rows)) @ w[::step]
        ours = Candidate(partial(grouped_mm, x, w, offs, rows_hint=rows), expected.clone)
        cells.append(f"{groups}: {gpu_microseconds({'ours': ours}, ROUNDS)['ours']:.1f} µs")
    print(f"{live} groups with rows among", *cells, sep="  ", flush=True)


def one_long_group(rows: int = 500_000, width: int = 256) -> None:
    x, dy, offs = random(rows, width), random(rows, width), torch.tensor([rows], device="cuda")
    expected = x.T.float() @ dy.float()
    candidates = {
        "groupmm": Candidate(lambda: grouped_mm(x.T, dy, offs), lambda: expected),
        "mm": Candidate(lambda: x.T @ dy, lambda: expected),
    }
    us = gpu_microseconds(candidates, 2 * ROUNDS)
    print(
        f"a weight gradient of {rows} rows: {us['groupmm']:.1f} µs, and mm {us['mm']:.1f} "
        f"({us['mm'] / us['groupmm']:.3f}x), by {explain(x.T, dy, offs).kernel}"
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    series("64 groups of 100 to 10,000 rows", [(64, rows, 1024) for rows in (100, 1000, 10_000)])
    for rows in 1, 64:
        counts = 655, 6554, 65_536, 655_360
        series(f"655 to 655,360 groups of {rows}", [(count, rows, 32) for count in counts])
    mostly_empty()
    one_long_group()


if __name__ == "__main__":
    main()
