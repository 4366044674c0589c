"""Time block-sparse GEMMs of 4096^3 in bf16, beside PyTorch's and beside the dense GEMM."""

import argparse
import itertools
import statistics

import torch
from timing import Candidate, gpu_microseconds
from torch import Tensor
from torch.sparse import _triton_ops as peers

from groupmm.torch import BlockLayout, dds, dsd, sdd

SIDE, ROUNDS = 4096, 20


def candidates(block: int, density: float, with_peers: bool) -> dict[str, Candidate]:
    """That share of the blocks is live, at random places."""
    places = torch.randperm((SIDE // block) ** 2, device="cuda").view(SIDE // block, -1)
    mask = places < density * places.numel()
    a, b = torch.randn(2, SIDE, SIDE, device="cuda", dtype=torch.bfloat16)
    masked = a * mask.repeat_interleave(block, 0).repeat_interleave(block, 1)
    bsr = masked.to_sparse_bsr(block)
    blocks, layout = bsr.values().contiguous(), BlockLayout.from_mask(mask, block)
    starts, columns = bsr.crow_indices(), bsr.col_indices()

    def sampled() -> Tensor:
        grid = (a @ b).view(len(mask), block, len(mask), block).transpose(1, 2)
        return grid[mask]

    found = {
        "dense": Candidate(lambda: a @ b, None),
        "dsd": Candidate(lambda: dsd(blocks, b, layout), lambda: masked @ b),
        "dds": Candidate(lambda: dds(b, blocks, layout), lambda: b @ masked),
        "sdd": Candidate(lambda: sdd(a, b, layout), sampled),
        "layout": Candidate(lambda: BlockLayout(starts, columns, mask.shape, block), None),
    }
    if with_peers:
        out = bsr.clone()
        found["bsr_dense_mm"] = Candidate(lambda: peers.bsr_dense_mm(bsr, b), lambda: masked @ b)
        found["sampled_addmm"] = Candidate(
            lambda: peers.sampled_addmm(out, a, b, beta=0, out=out).values(), sampled
        )
    return found


def report(block: int, density: float, with_peers: bool) -> dict[str, float]:
    times = gpu_microseconds(candidates(block, density, with_peers), ROUNDS)
    cells = (f"{name} {us:.1f} ({times['dense'] / us:.2f}x)" for name, us in times.items())
    print(f"block {block}, density {density}:", *cells, sep="  ", flush=True)
    return times


def crossover(block: int, mode: str) -> float:
    """The density at which the dense GEMM takes as long, by bisection."""
    low, high = 0.0, 1.0
    for _ in range(6):
        middle = (low + high) / 2
        pair = candidates(block, middle, with_peers=False)
        times = gpu_microseconds({name: pair[name] for name in ("dense", mode)}, ROUNDS // 2)
        low, high = (middle, high) if times[mode] < times["dense"] else (low, middle)
    return (low + high) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="leave out PyTorch's sparse GEMMs")
    parser.add_argument("--crossovers", action="store_true", help="find where dense wins")
    arguments, blocks = parser.parse_args(), (16, 32, 64, 128)
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; µs, and speed over dense")
    cases = itertools.product(blocks, (0.1, 0.5))
    results = [report(block, density, not arguments.alone) for block, density in cases]
    for ours, peer in (
        () if arguments.alone else (("dsd", "bsr_dense_mm"), ("sdd", "sampled_addmm"))
    ):
        ratios = [times[peer] / times[ours] for times in results]
        print(
            f"{ours} over {peer}: {statistics.geometric_mean(ratios):.2f}x "
            f"(from {min(ratios):.2f} to {max(ratios):.2f})"
        )
    for block in blocks if arguments.crossovers else ():
        cells = (f"{mode} {crossover(block, mode):.2f}" for mode in ("dsd", "dds", "sdd"))
        print(f"block {block}, dense wins from density:", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
