"""Time a whole `lora` call on Q, K and V, on a GPU. docs/performance.md has the method."""

import itertools

import torch
import triton_lora
from timing import Candidate, gpu_microseconds
from torch import Tensor

from groupmm.torch import lora

HIDDEN, ADAPTERS, RANKS, ROUNDS = 4096, 32, [8, 16, 32, 64], 40


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def candidates(rows: int) -> dict[str, Candidate]:
    rank_of = RANKS * (ADAPTERS // len(RANKS))
    ids = torch.randint(ADAPTERS, (rows,), device="cuda").sort().values
    offs, ranks = ids.bincount(minlength=ADAPTERS).cumsum(0), ids.new_tensor(rank_of)
    spans = list(itertools.pairwise([0, *offs.tolist()]))
    x, (a, b) = random(rows, HIDDEN), random(2, ADAPTERS, 3, max(RANKS), HIDDEN)
    expected = torch.cat(
        [
            (x[start:end] @ a[g, :, :rank].mT @ b[g, :, :rank]).transpose(0, 1)
            for g, ((start, end), rank) in enumerate(zip(spans, rank_of, strict=True))
        ]
    )

    def ours(order: Tensor, **tables: Tensor) -> Candidate:
        y, inputs, weights = torch.zeros_like(expected), x[order], (a.mT.unbind(1), b.unbind(1))

        def run() -> Tensor:
            lora(y.unbind(1), inputs, *weights, **tables, ranks=ranks)
            return y

        return Candidate(run, lambda: expected[order])

    shuffled, byte = torch.randperm(rows, device="cuda"), random(1)
    found = {"empty_launch": Candidate(byte.zero_, None)}
    for suffix, edges in ("", "0"), ("_with_edges", "1"):
        calls = {
            "groupmm": ours(torch.arange(rows, device="cuda"), offs=offs),
            "groupmm_unsorted": ours(shuffled, ids=ids[shuffled]),
        }
        for name, call in calls.items():
            found[name + suffix] = call.under(GROUPMM_PROGRAMMATIC_EDGES=edges)
    for config in triton_lora.CONFIGS:
        run = triton_lora.pair(torch.zeros_like(expected), x, a, b, spans, ranks, config)
        found[f"triton/{config}"] = Candidate(run, lambda: expected)
    return found


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in microseconds")
    torch.manual_seed(0)
    for rows in 64, 4096:
        times = gpu_microseconds(candidates(rows), ROUNDS)
        print(f"{rows:5} rows  " + "  ".join(f"{who} {us:.1f}" for who, us in times.items()))


if __name__ == "__main__":
    main()
