"""Time FP8 GEMMs beside PyTorch's on a GPU. docs/performance.md has the method."""

import argparse
import itertools
import statistics
from pathlib import Path
from typing import Any

import torch
import workloads
from timing import Candidate, gpu_microseconds
from torch import Tensor

from groupmm.torch import fp8_grouped_mm

ROUNDS, BLOCK = 40, 128
SCALINGS = "row", "block"


def elements(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(torch.float8_e4m3fn)


def scales(*shape: int) -> Tensor:
    return torch.rand(shape, device="cuda") + 0.5


def spread(blocks: Tensor, dim: int, length: int) -> Tensor:
    return blocks.repeat_interleave(BLOCK, dim).narrow(dim, 0, length)


def candidates(workload: dict[str, Any]) -> dict[str, Candidate]:
    ends, k, n = list(itertools.accumulate(workload["sizes"])), workload["k"], workload["n"]
    groups, rows, spans = len(ends), ends[-1], list(itertools.pairwise([0, *ends]))
    a, b = elements(rows, k), elements(groups, n, k).mT
    offs = torch.tensor(ends, dtype=torch.int32, device="cuda")
    by_row = scales(rows), scales(groups, n)
    by_block = scales(rows, k // BLOCK), scales(groups, -(-n // BLOCK), k // BLOCK).mT

    def loop(of_a: Tensor, of_b: Any) -> Tensor:
        left = (a.float() * of_a).bfloat16()
        parts = (left[s:e] @ (b[g].float() * of_b(g)).bfloat16() for g, (s, e) in enumerate(spans))
        return torch.cat(list(parts))

    with_rows = loop(by_row[0].unsqueeze(1), lambda g: by_row[1][g])
    with_blocks = loop(
        spread(by_block[0], 1, k), lambda g: spread(spread(by_block[1][g], 0, k), 1, n)
    )
    return {
        "row": Candidate(
            lambda: fp8_grouped_mm(a, b, *by_row, offs, scaling="row"), lambda: with_rows
        ),
        "block": Candidate(
            lambda: fp8_grouped_mm(a, b, *by_block, offs, scaling="block"), lambda: with_blocks
        ),
        "torch": Candidate(
            lambda: torch._scaled_grouped_mm(a, b, *by_row, offs, out_dtype=torch.bfloat16),
            lambda: with_rows,
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=Path, default=workloads.DEFAULT)
    chosen = workloads.read(parser.parse_args().workloads, "train", "e4m3")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in microseconds")
    results = []
    for workload in (w for w in chosen if w["k"] % BLOCK == 0):
        us = gpu_microseconds(candidates(workload), ROUNDS)
        results.append((2e-6 * sum(workload["sizes"]) * workload["k"] * workload["n"], us))
        print(f"  {workload['name']:24}", *(f"{who} {t:.1f}" for who, t in us.items()), sep="  ")
    for scaling in SCALINGS:
        ratios = [us["torch"] / us[scaling] for _, us in results]
        rate = statistics.geometric_mean(work / us[scaling] for work, us in results)
        print(
            f"{scaling} scales over torch: {statistics.geometric_mean(ratios):.3f}x "
            f"(from {min(ratios):.3f} to {max(ratios):.3f}), {rate:.0f} TFLOP/s"
        )


if __name__ == "__main__":
    main()
