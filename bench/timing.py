"""The timing method: check, capture, then replay all candidates in turn on a cold cache."""

import functools
import os
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

WARM_UP_ROUNDS = 3
EAGER_STEPS = 5
FLUSH_BYTES = 256 << 20  # more than any GPU's last cache

# The relative error in the Frobenius norm that one rounding to 16 bits stays well under.
TOLERANCE = 1e-2


@dataclass
class Candidate:
    """`expected` gives what `run` must return. It is None if there is nothing to check."""

    run: Callable[[], Any]
    expected: Callable[[], Tensor] | None

    def under(self, **variables: str) -> "Candidate":
        """The same call, with these environment variables set while it is made."""
        return Candidate(mock.patch.dict(os.environ, variables)(self.run), self.expected)


def check_close(name: str, found: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    expected = expected.flatten().float()
    error = ((found.flatten().float() - expected).norm() / expected.norm()).item()
    if not error < tolerance:
        raise AssertionError(f"{name} is wrong: its relative error is {error}")


def check(name: str, candidate: Candidate) -> None:
    found = candidate.run()
    if candidate.expected is None:
        return
    if isinstance(found, list):
        found = torch.cat([part.flatten() for part in found])
    check_close(name, found, candidate.expected())


def gpu_microseconds(candidates: dict[str, Candidate], rounds: int) -> dict[str, float]:
    """The median of each. Of names that share what precedes a slash, only the best is kept."""
    graphs = {}
    for name, candidate in candidates.items():
        check(name, candidate)
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            candidate.run()

    flush = torch.zeros(FLUSH_BYTES // 4, device="cuda")
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {
        name: [] for name in graphs
    }
    for _ in range(WARM_UP_ROUNDS + rounds):
        # The chip is limited by power, so what ran just before matters.
        for name in random.sample(list(graphs), len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.sum()
            start.record()
            graphs[name].replay()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()

    best: dict[str, float] = {}
    for name, pairs in spans.items():
        median = 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs[WARM_UP_ROUNDS:])
        family = name.partition("/")[0]
        best[family] = min(median, best.get(family, median))
    return best


def eager_microseconds(steps: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median time for a step in a run of eager ones, until the GPU has finished them."""

    def run(step: Callable[[], Any]) -> None:
        for _ in range(EAGER_STEPS):
            step()
        torch.cuda.synchronize()

    runs = {name: Candidate(functools.partial(run, step), None) for name, step in steps.items()}
    return {name: us / EAGER_STEPS for name, us in wall_microseconds(runs, rounds).items()}


def wall_microseconds(
    candidates: dict[str, Candidate], rounds: int, calls: int = 1
) -> dict[str, float]:
    """The host's median time for an eager call, not waiting for a GPU."""
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for name, candidate in candidates.items():
        check(name, candidate)
    for _ in range(rounds):
        for name in random.sample(list(candidates), len(candidates)):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                candidates[name].run()
            times[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(samples) for name, samples in times.items()}
