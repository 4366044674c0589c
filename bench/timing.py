"""The timing method: check, capture, then replay all candidates in turn on a cold cache."""

import functools
import os
import random
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

WARM_UP_ROUNDS = 3
EAGER_STEPS = 5
PROFILED_ROUNDS = 7
FLUSH_BYTES = 256 << 20  # more than any GPU's last cache
CPU_CLOCKS = {"wall": time.perf_counter, "process": time.process_time}

# The relative error in the Frobenius norm that one rounding to 16 bits stays well under.
TOLERANCE = 1e-2


@dataclass
class Candidate:
    """`expected` gives what `run` must return. It is None if there is nothing to check."""

    run: Callable[[], Any]
    expected: Callable[[], Tensor] | None
    tolerance: float = TOLERANCE

    def under(self, **variables: str) -> "Candidate":
        """The same call, with these environment variables set while it is made."""
        return replace(self, run=mock.patch.dict(os.environ, variables)(self.run))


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
    check_close(name, found, candidate.expected(), candidate.tolerance)


def capture(candidate: Candidate) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        candidate.run()
    return graph


def gpu_microseconds(candidates: dict[str, Candidate], rounds: int) -> dict[str, float]:
    """The median of each. Of names that share what precedes a slash, only the best is kept."""
    graphs = {}
    for name, candidate in candidates.items():
        check(name, candidate)
        graphs[name] = capture(candidate)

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


def kernel_microseconds(candidate: Candidate) -> list[tuple[str, float, float]]:
    """The name, start and duration of each kernel, in the replay that took the median time.

    A kernel that is launched to overlap the one before it counts its wait in its duration.
    """
    graph, flush = capture(candidate), torch.zeros(FLUSH_BYTES // 4, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_ROUNDS):
            flush.sum()
            torch.cuda._sleep(1)  # its `spin_kernel` marks both ends of a replay
            graph.replay()
            torch.cuda._sleep(1)
        torch.cuda.synchronize()
    events = [it for it in profile.events() if it.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    marks = [i for i, event in enumerate(events) if "spin_kernel" in event.name]
    if len(marks) != 2 * PROFILED_ROUNDS:
        warnings.warn("the profiler missed some kernels, so none is listed", stacklevel=2)
        return []
    replays = [events[first + 1 : end] for first, end in zip(marks[::2], marks[1::2], strict=True)]
    replays.sort(key=lambda replay: replay[-1].time_range.end - replay[0].time_range.start)
    median = replays[len(replays) // 2]
    origin = median[0].time_range.start
    return [(it.name, it.time_range.start - origin, it.time_range.elapsed_us()) for it in median]


def eager_microseconds(steps: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median time for a step in a run of eager ones, until the GPU has finished them."""

    def run(step: Callable[[], Any]) -> None:
        for _ in range(EAGER_STEPS):
            step()
        torch.cuda.synchronize()

    runs = {name: Candidate(functools.partial(run, step), None) for name, step in steps.items()}
    return {name: us / EAGER_STEPS for name, us in wall_microseconds(runs, rounds).items()}


def cpu_microseconds(candidates: dict[str, Candidate], rounds: int, clock: str) -> dict[str, float]:
    """The least time of each on a cold cache, since the machine's other work only adds to it."""
    now, flush = CPU_CLOCKS[clock], torch.ones(FLUSH_BYTES // 4)
    least = dict.fromkeys(candidates, float("inf"))
    for _ in range(rounds):
        for name in random.sample(list(candidates), len(candidates)):
            flush.sum()
            start = now()
            candidates[name].run()
            least[name] = min(least[name], (now() - start) * 1e6)
    return least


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
