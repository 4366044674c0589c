"""Each form's tensors for `hunt.py`, its call, and the ways in which PyTorch would do the same.

The loops know the groups' sizes on the host, and their outputs exist already.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from hunt_problems import DENSITY, SPARSE_BLOCK, TOP_K, Problem, Storage
from peers import mm_loop
from timing import TOLERANCE, Candidate
from torch import Tensor

import groupmm.torch as ours

DTYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "tf32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
}
# TF32 or 16 bits anywhere would exceed it.
F32_TOLERANCE = 5e-5
STREAMS = 4

Runs = dict[str, Callable[[], Any]]


class Case:
    """A problem's tensors on a device. A method for each form gives its calls and their result."""

    def __init__(self, problem: Problem, device: str) -> None:
        self.problem, self.device, self.dtype = problem, device, DTYPES[problem.dtype]
        self.result_dtype = torch.bfloat16 if problem.dtype == "e4m3" else self.dtype
        self.generator = torch.Generator(device).manual_seed(problem.seed)

    @functools.cached_property
    def spans(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise([0, *itertools.accumulate(self.problem.sizes())]))

    @functools.cached_property
    def offs(self) -> Tensor:
        return torch.tensor([end for _, end in self.spans], dtype=torch.int32, device=self.device)

    def empty(self, storage: Storage, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """NaN lies between its elements, so that reading past a line spoils the result."""
        *outer, lines, length = shape
        lines, length = (length, lines) if storage.by_columns else (lines, length)
        end = storage.before + length * storage.step
        whole = torch.full(
            (*outer, lines, end + storage.after),
            torch.nan,
            dtype=dtype or self.result_dtype,
            device=self.device,
        )
        view = whole[..., storage.before : end : storage.step]
        return view.mT if storage.by_columns else view

    def random(self, storage: Storage, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device=self.device).mul_(scale)
        return self.empty(storage, *shape, dtype=self.dtype).copy_(values)

    def weights(self, k: int, n: int) -> Tensor:
        return self.random(self.problem.b, self.problem.groups, k, n, scale=k**-0.5)

    def tokens(self) -> Tensor:
        return self.random(self.problem.a, self.problem.rows, self.problem.k)

    def expected(self, a: Tensor, b: Tensor, *shape: int) -> Tensor:
        return mm_loop(a.float(), b.float(), self.spans, torch.empty(shape, device=self.device))

    def peers(self, a: Tensor, b: Tensor, *shape: int, is_transposed: bool = False) -> Runs:
        """Of ragged rows, or of ragged K if `b` is a matrix."""
        out = self.empty(self.problem.out, *shape)
        runs: Runs = {"loop": lambda: mm_loop(a, b, self.spans, out)}
        if self.device == "cuda":
            streams = [torch.cuda.Stream() for _ in range(STREAMS)]
            runs["streams"] = lambda: mm_loop(a, b, self.spans, out, streams)
        # In other types it waits for the host, and it asserts on the device if offsets cut a line.
        cuts_lines = a.stride(0) == 1 if b.dim() == 3 else a.stride(1) == 1 or b.stride(0) == 1
        if self.dtype == torch.bfloat16 and not cuts_lines and not is_transposed:
            runs["grouped_mm"] = self.stored(lambda: torch._grouped_mm(a, b, self.offs), out)
        return runs

    @staticmethod
    def stored(run: Callable[[], Tensor], out: Tensor) -> Callable[[], Tensor]:
        """For a call that has no `out`."""
        return run if out.is_contiguous() else lambda: out.copy_(run())

    def rows(self) -> tuple[Runs, Tensor]:
        if self.problem.dtype == "e4m3":
            return self.fp8()
        it, x = self.problem, self.tokens()
        w, out = self.weights(it.k, it.n), self.empty(it.out, it.rows, it.n)
        given: Tensor | list[Tensor] = w
        peers = self.peers(x, w, it.rows, it.n)
        if it.has_odd_entry:
            given = list(w)
            flat = w.new_empty(w[0].numel() + 4)[4 // w.element_size() :][: w[0].numel()]
            odd = flat.view(it.n, it.k).T if it.b.by_columns else flat.view(it.k, it.n)
            given[-1] = odd.copy_(w[-1])
            lefts, outs = ([whole[s:e] for s, e in self.spans] for whole in (x, out.clone()))
            peers = {"loop": functools.partial(_each_mm, lefts, given, outs)}
        runs = {"groupmm": lambda: ours.grouped_mm(x, given, self.offs, out=out), **peers}
        return runs, self.expected(x, w, it.rows, it.n)

    def fp8(self) -> tuple[Runs, Tensor]:
        it, x = self.problem, self.tokens()
        w, out = self.random(it.b, it.groups, it.k, it.n), self.empty(it.out, it.rows, it.n)
        of_x, of_w = (
            torch.rand(shape, generator=self.generator, device=self.device) + 0.5
            for shape in ((it.rows,), (it.groups, it.n))
        )
        theirs = self.empty(it.out, it.rows, it.n)

        def upcast() -> Tensor:
            a, b = x.bfloat16(), w.bfloat16()
            a.mul_(of_x.unsqueeze(1)), b.mul_(of_w.unsqueeze(1))
            return mm_loop(a, b, self.spans, theirs)

        def scaled() -> Tensor:
            a, b = x.contiguous(), w.mT.contiguous().mT
            return torch._scaled_grouped_mm(a, b, of_x, of_w, self.offs, out_dtype=out.dtype)

        runs: Runs = {
            "groupmm": lambda: ours.fp8_grouped_mm(
                x, w, of_x, of_w, self.offs, scaling="row", out=out
            ),
            "loop": upcast,
            "scaled_grouped_mm": self.stored(scaled, theirs),
        }
        scaled_x, scaled_w = x.float() * of_x.unsqueeze(1), w.float() * of_w.unsqueeze(1)
        return runs, self.expected(scaled_x, scaled_w, it.rows, it.n)

    def columns(self) -> tuple[Runs, Tensor]:
        """The transpose of `rows`, so its usual operands are stored by columns."""
        it, x = self.problem, self.tokens()
        w, out = self.weights(it.k, it.n), self.empty(it.out, it.rows, it.n)
        runs = {"groupmm": lambda: ours.grouped_mm(w.mT, x.T, self.offs, out=out.T).T}
        runs |= self.peers(x, w, it.rows, it.n, is_transposed=True)
        return runs, self.expected(x, w, it.rows, it.n)

    def wgrad(self) -> tuple[Runs, Tensor]:
        it, x = self.problem, self.tokens()
        dy, shape = self.random(it.b, it.rows, it.n), (it.groups, it.k, it.n)
        out = self.empty(it.out, *shape)
        runs = {"groupmm": lambda: ours.grouped_wgrad(x, dy, self.offs, out=out)}
        return runs | self.peers(x.T, dy, *shape), self.expected(x.T, dy, *shape)

    def batched(self) -> tuple[Runs, Tensor]:
        it, m = self.problem, self.problem.rows // self.problem.groups
        a, b = self.random(it.a, it.groups, m, it.k), self.weights(it.k, it.n)
        out, theirs = (self.empty(it.out, it.groups, m, it.n) for _ in range(2))
        runs: Runs = {
            "groupmm": lambda: ours.grouped_mm(a, b, out=out),
            "bmm": lambda: torch.bmm(a, b, out=theirs),
        }
        if it.groups == 1:
            runs["mm"] = lambda: torch.mm(a[0], b[0], out=theirs[0])
        return runs, a.float() @ b.float()

    def list_mm(self) -> tuple[Runs, Tensor]:
        """Its products differ in their rows, and every other one is a vector wider."""
        it = self.problem
        shapes = [(e - s, it.k, it.n + g % 2 * 16) for g, (s, e) in enumerate(self.spans)]
        shapes += [(4, 12, 8)] * it.has_odd_entry
        lefts = [self.random(it.a, m, k) for m, k, _ in shapes]
        rights = [self.random(it.b, k, n, scale=k**-0.5) for _, k, n in shapes]
        out, theirs = ([self.empty(it.out, m, n) for m, _, n in shapes] for _ in range(2))
        runs: Runs = {
            "groupmm": lambda: ours.list_mm(lefts, rights, out=out),
            "loop": functools.partial(_each_mm, lefts, rights, theirs),
        }
        products = (a.float() @ b.float() for a, b in zip(lefts, rights, strict=True))
        return runs, torch.cat([product.flatten() for product in products])

    def segments(self) -> tuple[Runs, Tensor]:
        it, x = self.problem, self.tokens()
        w, out = self.weights(it.k, it.n), self.empty(it.out, it.rows, it.n)
        runs = {"groupmm": lambda: ours.segment_mm(x, w, self.offs, out=out)}
        return runs | self.peers(x, w, it.rows, it.n), self.expected(x, w, it.rows, it.n)

    def lora(self) -> tuple[Runs, Tensor]:
        """Each call adds to its own `y`, so only its first result is the expected one."""
        it, x = self.problem, self.tokens()
        a, b = self.weights(it.k, it.n), self.weights(it.n, it.k)
        y, theirs = (self.empty(it.out, it.rows, it.k).zero_() for _ in range(2))

        def loop() -> Tensor:
            for group, (start, end) in enumerate(self.spans):
                if end > start:
                    theirs[start:end].addmm_(x[start:end] @ a[group], b[group])
            return theirs

        runs: Runs = {"groupmm": lambda: ours.lora(y, x, a, b, self.offs), "loop": loop}
        return runs, self.expected(self.expected(x, a, it.rows, it.n), b, it.rows, it.k)

    def moe(self) -> tuple[Runs, Tensor]:
        """The peers get their slots sorted already."""
        tokens = max(self.problem.rows // TOP_K, 1)
        it = self.problem = replace(self.problem, rows=tokens * TOP_K)
        x = self.random(it.a, tokens, it.k)
        out, theirs = (self.empty(it.out, tokens, it.k) for _ in range(2))
        w_in, w_out = self.weights(it.k, 2 * it.n), self.weights(it.n, it.k)
        rows = torch.arange(it.rows, device=self.device)
        slots = torch.randperm(it.rows, generator=self.generator, device=self.device)
        row_of_slot, token_of_row = slots.argsort(), slots // TOP_K
        ids = torch.bucketize(rows, self.offs, right=True)[row_of_slot].view(tokens, TOP_K)
        weights = torch.rand(ids.shape, generator=self.generator, device=self.device)

        def layer(multiply: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype) -> Tensor:
            gates, ups = multiply(x[token_of_row].to(dtype), w_in.to(dtype)).chunk(2, 1)
            results = multiply(torch.nn.functional.silu(gates) * ups, w_out.to(dtype))
            by_slot = results[row_of_slot].view(tokens, TOP_K, it.k)
            return (by_slot * weights.to(dtype).unsqueeze(2)).sum(1)

        def loop(a: Tensor, b: Tensor) -> Tensor:
            return mm_loop(a, b, self.spans, a.new_empty(it.rows, b.shape[2]))

        ways: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"loop": loop}
        if self.dtype == torch.bfloat16:
            ways["grouped_mm"] = lambda a, b: torch._grouped_mm(a, b, self.offs)
        runs: Runs = {"groupmm": lambda: ours.moe(x, w_in, w_out, ids, weights, out=out)}
        for name, multiply in ways.items():
            runs[name] = self.stored(functools.partial(layer, multiply, self.dtype), theirs)
        return runs, layer(loop, torch.float32)

    def dsd(self) -> tuple[Runs, Tensor]:
        it, block = self.problem, SPARSE_BLOCK
        grid = it.rows // block, it.k // block
        places = torch.randperm(grid[0] * grid[1], generator=self.generator, device=self.device)
        mask = places.view(grid) < DENSITY * len(places)
        blocks = self.random(it.a, int(mask.sum()), block, block)
        dense = blocks.new_zeros(*grid, block, block)
        dense[mask] = blocks
        dense = dense.transpose(1, 2).reshape(it.rows, it.k)
        b, layout = self.random(it.b, it.k, it.n), ours.BlockLayout.from_mask(mask, block)
        out, theirs = (self.empty(it.out, it.rows, it.n) for _ in range(2))
        runs: Runs = {
            "groupmm": lambda: ours.dsd(blocks, b, layout, out=out),
            "dense": lambda: torch.mm(dense, b, out=theirs),
        }
        if self.device == "cuda":
            from torch.sparse._triton_ops import bsr_dense_mm

            bsr = dense.to_sparse_bsr(block)
            runs["bsr_dense_mm"] = self.stored(lambda: bsr_dense_mm(bsr, b), theirs)
        return runs, dense.float() @ b.float()


def _each_mm(lefts: Sequence[Tensor], rights: Sequence[Tensor], outs: list[Tensor]) -> list[Tensor]:
    for a, b, out in zip(lefts, rights, outs, strict=True):
        torch.mm(a, b, out=out)
    return outs


def _is_refused(name: str, run: Callable[[], Any]) -> bool:
    """PyTorch's grouped and sparse calls take only some shapes, strides and devices."""
    if name not in ("grouped_mm", "scaled_grouped_mm", "bsr_dense_mm"):
        return False
    try:
        run()
    except (RuntimeError, ValueError, AssertionError, AttributeError):
        return True
    return False


def candidates(problem: Problem, device: str, names: Callable[[str], bool]) -> dict[str, Candidate]:
    """groupmm and each peer that takes the problem, among those `names`. It sets PyTorch's TF32."""
    torch.backends.cuda.matmul.allow_tf32 = False
    runs, expected = getattr(Case(problem, device), problem.form)()
    torch.backends.cuda.matmul.allow_tf32 = problem.dtype == "tf32"

    def tolerance(name: str) -> float:
        if name == "groupmm":
            return F32_TOLERANCE if problem.dtype == "f32" else TOLERANCE
        # A peer may round more often.
        return 2 * TOLERANCE

    return {
        name: Candidate(run, lambda: expected, tolerance(name))
        for name, run in runs.items()
        if names(name) and not _is_refused(name, run)
    }
