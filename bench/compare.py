"""Time groupmm beside its peers, through the public calls. docs/performance.md has the method."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import torch
import workloads
from experiments import EXPERIMENTS, PEERS, Case, Experiment
from timing import check, eager_microseconds, gpu_microseconds, wall_microseconds

from groupmm.torch import explain

HOST_CALLS = 200
DTYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


def measure(experiment: Experiment, workload: dict[str, Any], op: str) -> dict[str, Any]:
    case = Case(workload, op, experiment.dtype, "cpu" if experiment.clock == "cpu" else "cuda")
    candidates = experiment.candidates(case)
    if experiment.clock == "gpu":
        times = gpu_microseconds(candidates, experiment.rounds)
    elif experiment.clock == "eager":
        check("groupmm", candidates["groupmm"])
        steps = {name: candidate.run for name, candidate in candidates.items()}
        times = eager_microseconds(steps, experiment.rounds)
    else:
        times = wall_microseconds(
            candidates, experiment.rounds, HOST_CALLS if experiment.clock == "host" else 1
        )
    if all(peer in times for peer in PEERS[:2]):
        times["best_peer"] = min(times[peer] for peer in PEERS if peer in times)
    choice = explain(case.a, case.b, case.offs)
    return {
        "name": workload["name"],
        "op": op,
        "flops": 2 * sum(case.sizes) * workload["k"] * workload["n"],
        "kernel": choice.kernel,
        "workspace_bytes": choice.workspace_bytes,
        "us": times,
    }


def summary(experiment: Experiment, rows: list[dict[str, Any]]) -> list[str]:
    lines = []
    for ours, theirs in experiment.ratios:
        ratios = [row["us"][theirs] / row["us"][ours] for row in rows if theirs in row["us"]]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            lines.append(
                f"{ours} over {theirs}: {mean:.3f}x (from {min(ratios):.3f} to {max(ratios):.3f})"
            )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--workloads", type=Path, default=workloads.DEFAULT)
    parser.add_argument("--only", default="", help="run the workloads whose name contains this")
    parser.add_argument("--json", type=Path, help="write every time to this file too")
    arguments = parser.parse_args()
    chosen = {
        name: workloads.read(arguments.workloads, it.suite, DTYPES[it.dtype], arguments.only)
        for name, it in EXPERIMENTS.items()
        if name in arguments.experiments
    }

    on_gpu = arguments.experiments != ["cpu"]
    device = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{device}, PyTorch {torch.__version__}; times in microseconds")
    results: dict[str, list[dict[str, Any]]] = {}
    for name in arguments.experiments:
        experiment, rows = EXPERIMENTS[name], results.setdefault(name, [])
        print(f"\n{name}")
        for workload in chosen[name]:
            for op in experiment.ops:
                rows.append(measure(experiment, workload, op))
                times = "  ".join(f"{who} {us:.1f}" for who, us in rows[-1]["us"].items())
                print(f"  {workload['name']:24} {op:5}  {times}", flush=True)
        print(*summary(experiment, rows), sep="\n")
        if arguments.json:
            arguments.json.write_text(
                json.dumps({"device": device, "torch": torch.__version__, "results": results})
            )


if __name__ == "__main__":
    main()
