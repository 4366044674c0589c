"""The candidates that each experiment times side by side, and the ratios that it reports."""

import importlib.util
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import stock_cutlass
import torch
from peers import mm_loop
from timing import Candidate, check
from torch import Tensor

from groupmm.torch import explain, grouped_mm, list_mm

Candidates = dict[str, Candidate]


class Case:
    """One pass of a layer whose weights are stored [G, N, K], on normal random values."""

    def __init__(self, workload: dict[str, Any], op: str, dtype: torch.dtype, device: str) -> None:
        self.op, self.suite, self.sizes = op, workload["suite"], workload["sizes"]
        ends = list(itertools.accumulate(self.sizes))
        groups, rows, k, n = len(ends), ends[-1], workload["k"], workload["n"]

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device)

        if op == "fwd":
            self.a, self.b = random(rows, k), random(groups, n, k).mT
        elif op == "dgrad":
            self.a, self.b = random(rows, n), random(groups, n, k)
        else:
            self.a, self.b = random(rows, n).T, random(rows, k)
        self.spans = list(itertools.pairwise([0, *ends]))
        self.offs = torch.tensor(ends, dtype=torch.int32, device=device)
        shape = (groups, n, k) if op == "wgrad" else (rows, self.b.shape[2])
        self.reference = mm_loop(self.a, self.b, self.spans, self.a.new_empty(shape))

    def checked(self, run: Callable[[], Any]) -> Candidate:
        return Candidate(run, lambda: self.reference)

    def ours(self) -> Candidate:
        return self.checked(lambda: grouped_mm(self.a, self.b, self.offs))

    def forcing(self, kernel: str, **options: Any) -> Candidate:
        run = self.checked(lambda: grouped_mm(self.a, self.b, self.offs, **options))
        return run.under(GROUPMM_KERNEL=kernel)

    def pytorch(self) -> Candidate:
        return self.checked(lambda: torch._grouped_mm(self.a, self.b, self.offs))

    def loop(self, streams: Sequence[torch.cuda.Stream] = ()) -> Candidate:
        out = torch.empty_like(self.reference)
        return self.checked(lambda: mm_loop(self.a, self.b, self.spans, out, streams))

    def aiter(self) -> Candidate:
        """Its Triton kernels, as version 0.1.7 has them."""
        from aiter.ops.triton.gmm import gmm, ptgmm

        multiply, sizes = ptgmm if self.op == "wgrad" else gmm, self.offs.new_tensor(self.sizes)
        return self.checked(lambda: multiply(self.a, self.b, sizes, self.a.dtype))

    def balanced(self) -> tuple[Tensor, Tensor]:
        """The same arithmetic in equal groups."""
        groups = len(self.sizes)
        if self.op == "wgrad":
            return self.a.T.unflatten(0, (groups, -1)).mT, self.b.unflatten(0, (groups, -1))
        return self.a.unflatten(0, (groups, -1)), self.b

    def dense(self) -> Candidate:
        a, b = self.balanced()
        return Candidate(lambda: torch.bmm(a, b), None)


def separate(stack: Tensor) -> list[Tensor]:
    return [entry.clone() for entry in stack]


def peers(case: Case) -> Candidates:
    import triton_peer  # Triton comes only with PyTorch's GPU builds

    found = {
        "groupmm": case.ours(),
        "torch": case.pytorch(),
        "cublas_loop": case.loop(),
        "cublas_4_streams": case.loop([torch.cuda.Stream() for _ in range(4)]),
    }
    if case.op != "wgrad":
        for config in triton_peer.LARGE_M if case.suite == "train" else triton_peer.SMALL_M:
            found[f"triton/{config}"] = case.checked(
                triton_peer.ragged_rows(case.a, case.b, case.spans, config)
            )
    if case.suite == "train":
        return found | {"dense": case.dense()}
    # Two references: a sum of as many bytes as the live weights have, and a launch with no work.
    live = sum(size > 0 for size in case.sizes) * case.b[0].numel()
    words, word = (case.b.new_zeros(count, dtype=torch.float32) for count in (live // 2, 1))
    return found | {"read": Candidate(words.sum, None), "empty": Candidate(word.zero_, None)}


def parity(case: Case) -> Candidates:
    """The peers of either vendor. One that fails on this GPU is named, and left out."""
    found, makers = {"groupmm": case.ours()}, {"torch": case.pytorch, "loop": case.loop}
    if torch.version.hip and importlib.util.find_spec("aiter"):
        makers["aiter"] = case.aiter
    for name, make in makers.items():
        try:
            check(name, candidate := make())
            found[name] = candidate
        except Exception as error:  # the other candidates are still worth their time
            print(f"    {name} FAILED: {type(error).__name__}: {error}")
    return found


def kernels(case: Case) -> Candidates:
    """Each tuned kernel that can serve the case, beside the library's choice."""
    choice = explain(case.a, case.b, case.offs)
    names = [choice.kernel, *re.findall(r"not ((?:sm|gfx)\w+): estimated", choice.report)]
    return {"groupmm": case.ours()} | {f"best_kernel/{name}": case.forcing(name) for name in names}


def one_long_group(case: Case) -> Candidates:
    """The same rows, of which the first group takes all but one for each other live group."""
    sizes = [min(size, 1) for size in case.sizes[1:]]
    ends = list(itertools.accumulate([sum(case.sizes) - sum(sizes), *sizes]))
    offs, spans = case.offs.new_tensor(ends), list(itertools.pairwise([0, *ends]))
    expected = mm_loop(case.a, case.b, spans, torch.empty_like(case.reference))
    return {
        "groupmm": Candidate(lambda: grouped_mm(case.a, case.b, offs), lambda: expected),
        "torch": Candidate(lambda: torch._grouped_mm(case.a, case.b, offs), lambda: expected),
        "even": case.ours(),
    }


def sm80(case: Case) -> Candidates:
    """The kernels of sm80, sm86, sm89 and sm120, on whichever GPU this is."""
    found = {
        "163_kib": case.forcing("sm80_bf16_128x256x64"),
        "99_kib": case.forcing("sm80_bf16_128x256x32"),
    }
    for name, is_large in ("stock_large", True), ("stock_small", False):
        out = torch.zeros_like(case.reference)
        found[name] = case.checked(stock_cutlass.gemm(case.a, case.b, case.spans, out, is_large))
    return found


def against_dense(case: Case) -> Candidates:
    return {"groupmm": case.ours(), "dense": case.dense()}


def options(case: Case) -> Candidates:
    a, b, offs = case.a, case.b, case.offs
    bias = torch.randn(len(offs), b.shape[-1], dtype=a.dtype, device=a.device)
    sizes = torch.tensor(case.sizes, device=a.device)

    def biased() -> Tensor:
        return case.reference + (
            bias[:, None] if case.op == "wgrad" else bias.repeat_interleave(sizes, 0)
        )

    entries = separate(case.reference if case.op == "wgrad" else b)
    return against_dense(case) | {
        "bias": Candidate(lambda: grouped_mm(a, b, offs, bias=bias), biased),
        "list": case.checked(
            lambda: (
                grouped_mm(a, b, offs, out=entries)
                if case.op == "wgrad"
                else grouped_mm(a, entries, offs)
            )
        ),
    }


def accumulation(case: Case) -> Candidates:
    a, b, offs = case.a, case.b, case.offs
    ours, theirs = (torch.zeros_like(case.reference, dtype=torch.float32) for _ in range(2))
    return {
        "groupmm": case.checked(lambda: grouped_mm(a, b, offs, out=ours, accumulate=True)),
        "torch_and_add": case.checked(lambda: theirs.add_(torch._grouped_mm(a, b, offs))),
        "plain": case.ours(),
    }


def batches(case: Case) -> Candidates:
    a, b = case.balanced()
    mats_a, mats_b, expected = separate(a), separate(b), torch.bmm(a, b)
    return {
        "batched": Candidate(lambda: grouped_mm(a, b), lambda: expected),
        "list": Candidate(lambda: list_mm(mats_a, mats_b), lambda: expected),
        "dense": case.dense(),
    }


def unit_stride(case: Case) -> Candidates:
    """The ragged dimension is contiguous: N or K. PyTorch needs 16-byte groups there."""
    offs = case.offs // 8 * 8
    a, b = (
        (case.a.contiguous(), case.b.T.contiguous().T)
        if case.op == "wgrad"
        else (case.b.mT, case.a.T)
    )
    spans, out = list(itertools.pairwise([0, *offs.tolist()])), torch.zeros_like(case.reference)
    expected = mm_loop(case.a, case.b, spans, out)
    expected = expected if case.op == "wgrad" else expected.T
    return {
        "groupmm": Candidate(lambda: grouped_mm(a, b, offs), lambda: expected),
        "torch": Candidate(lambda: torch._grouped_mm(a, b, offs), lambda: expected),
    }


def against_loop(case: Case) -> Candidates:
    """Both write to a given output, since a fresh one costs the CPU its page faults."""
    out = torch.empty_like(case.reference)
    return {
        "groupmm": case.checked(lambda: grouped_mm(case.a, case.b, case.offs, out=out)),
        "loop": case.loop(),
    }


def against_pytorch(case: Case) -> Candidates:
    return {"groupmm": case.ours(), "torch": case.pytorch()}


def recording_gradients(case: Case) -> Candidates:
    case.a.requires_grad_()
    case.b.requires_grad_()
    return against_pytorch(case)


@dataclass(frozen=True)
class Experiment:
    """Each pair of `ratios` reports the speed of its first candidate over its second."""

    candidates: Callable[[Case], Candidates]
    ratios: Sequence[tuple[str, str]]
    suite: str = "train"
    ops: Sequence[str] = ("fwd", "dgrad", "wgrad")
    dtype: torch.dtype = torch.bfloat16
    # "gpu" replays graphs, and "eager" waits for a run of calls. "host" does not wait for the GPU,
    # and "cpu" computes on the host.
    clock: str = "gpu"
    rounds: int = 40


PEERS = ["torch", "cublas_loop", "cublas_4_streams", "triton"]
_OVER_PEERS = [("groupmm", peer) for peer in [*PEERS, "best_peer"]]
_OVER_PARITY = [("groupmm", peer) for peer in ("loop", "torch", "aiter")]

EXPERIMENTS = {
    "train": Experiment(peers, [*_OVER_PEERS, ("groupmm", "dense")]),
    # A graph cannot capture `torch._grouped_mm` where that reads its offsets on the host.
    "parity": Experiment(parity, _OVER_PARITY, clock="eager", rounds=5),
    "parity-decode": Experiment(parity, _OVER_PARITY, "decode", ["fwd"], clock="eager", rounds=5),
    "portable": Experiment(
        sm80,
        list(itertools.product(("163_kib", "99_kib"), ("stock_large", "stock_small"))),
        rounds=20,
    ),
    "f16": Experiment(against_dense, [("groupmm", "dense")], dtype=torch.float16),
    "options": Experiment(options, [(name, "dense") for name in ("groupmm", "bias", "list")]),
    "accumulate": Experiment(
        accumulation, [("groupmm", "torch_and_add"), ("groupmm", "plain")], ops=["wgrad"]
    ),
    "batches": Experiment(batches, [("batched", "dense"), ("list", "dense")]),
    "unit-stride": Experiment(unit_stride, [("groupmm", "torch")]),
    "f32": Experiment(against_loop, [("groupmm", "loop")], dtype=torch.float32, rounds=3),
    "decode": Experiment(peers, [*_OVER_PEERS, ("groupmm", "read")], suite="decode", ops=["fwd"]),
    "lora": Experiment(peers, _OVER_PEERS, suite="lora", ops=["fwd"]),
    "skew": Experiment(
        one_long_group, [("groupmm", "torch"), ("groupmm", "even")], suite="decode", ops=["fwd"]
    ),
    "train-kernels": Experiment(kernels, [("groupmm", "best_kernel")], rounds=9),
    **{
        f"{suite}-kernels": Experiment(
            kernels, [("groupmm", "best_kernel")], suite, ["fwd"], rounds=9
        )
        for suite in ("decode", "lora")
    },
    "host": Experiment(
        against_pytorch, [("groupmm", "torch")], suite="lora", ops=["fwd"], clock="host", rounds=15
    ),
    "host-autograd": Experiment(
        recording_gradients,
        [("groupmm", "torch")],
        suite="lora",
        ops=["fwd"],
        clock="host",
        rounds=15,
    ),
    "cpu": Experiment(
        against_loop, [("groupmm", "loop")], dtype=torch.float32, clock="cpu", rounds=3
    ),
}
