"""Hunt for inputs on which groupmm is slower than PyTorch. docs/performance.md has the method."""

import argparse
import itertools
import json
import random
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import timing
import torch
from hunt_cases import candidates
from hunt_problems import CLIFFS, KINDS, Problem, draw

Row = dict[str, Any]

# A kind whose problems are all too quick must not hold up the others for ever.
MOST_DRAWS = 50
# No drawn problem should be under the first, and nine in ten should reach the second.
FLOOR, PAR = 0.8, 0.97


def measure(name: str, problem: Problem, arguments: argparse.Namespace) -> Row:
    """A wrong result or an error is recorded as a `failure`, and has no times."""
    problem = problem.shrunk(arguments.shrink) if arguments.shrink > 1 else problem
    row: Row = {"name": name, "problem": str(problem)}
    clock = timing.gpu_microseconds if arguments.device == "cuda" else timing.wall_microseconds
    try:
        found = candidates(problem, arguments.device, lambda it: it not in arguments.without)
        if (aligned := problem.aligned()) != problem and "aligned" not in arguments.without:
            alone = candidates(aligned, arguments.device, lambda it: it == "groupmm")
            found["aligned"] = alone["groupmm"]
        us = clock(found, arguments.rounds)
    except (AssertionError, RuntimeError, ValueError) as error:
        return row | {"failure": f"{type(error).__name__}: {error}"}
    peer = min(us.keys() - {"groupmm", "aligned"}, key=us.__getitem__)
    row |= {"us": us, "peer": peer, "speed": us[peer] / us["groupmm"]}
    return row | ({"over_aligned": us["groupmm"] / us["aligned"]} if "aligned" in us else {})


def cliffs(arguments: argparse.Namespace) -> Iterator[Row]:
    for name, problem in CLIFFS.items():
        if any(part in name for part in arguments.only):
            yield measure(name, problem, arguments)


def drawn(arguments: argparse.Namespace) -> Iterator[Row]:
    """The kinds take turns. A problem follows from its name alone, so that `--only` repeats it."""
    for index, (form, dtype) in zip(range(arguments.count), itertools.cycle(KINDS)):
        name = f"{form}.{dtype}.{index}"
        if not any(part in name for part in arguments.only):
            continue
        rng = random.Random(f"{arguments.seed} {name}")
        for _ in range(MOST_DRAWS):
            row = measure(name, draw(rng, form, dtype), arguments)
            if "failure" in row or row["us"]["groupmm"] > arguments.least_us:
                yield row
                break


def line(row: Row) -> str:
    if "failure" in row:
        return f"  {row['name']:20} FAILED: {row['failure']}  [{row['problem']}]"
    us, peer = row["us"], row["peer"]
    aligned = f", {row['over_aligned']:.2f}x the aligned time" if "over_aligned" in row else ""
    times = f"{us['groupmm']:.1f} against {us[peer]:.1f} of {peer}{aligned}"
    return f"  {row['name']:20} {row['speed']:5.2f}x  {times}  [{row['problem']}]"


def summary(rows: list[Row], worst: int) -> list[str]:
    timed = sorted((row for row in rows if "speed" in row), key=lambda row: row["speed"])
    if not timed:
        return []
    speeds = [row["speed"] for row in timed]
    lines = [
        f"{len(timed)} problems over PyTorch's best way: {statistics.geometric_mean(speeds):.3f}x "
        f"(from {speeds[0]:.3f} to {speeds[-1]:.3f})",
        f"{sum(speed < FLOOR for speed in speeds)} are under {FLOOR}x, and "
        f"{statistics.mean(speed >= PAR for speed in speeds):.1%} reach {PAR}x",
    ]
    if awkward := [row for row in timed if "over_aligned" in row]:
        most = max(awkward, key=lambda row: row["over_aligned"])
        lines.append(f"at most {most['over_aligned']:.2f}x the aligned time ({most['name']})")
    return [*lines, "the worst:", *map(line, timed[:worst])]


SUITES = {"cliffs": cliffs, "drawn": drawn}


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=500, help="of drawn problems")
    parser.add_argument("--least-us", type=float, default=20, help="a quicker one is drawn anew")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names to run")
    optional = ["aligned", "streams", "grouped_mm", "scaled_grouped_mm", "bsr_dense_mm"]
    parser.add_argument("--without", nargs="+", default=[], choices=optional)
    parser.add_argument("--shrink", type=int, default=1, help="divide the dimensions, for a CPU")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--worst", type=int, default=20, help="how many to list")
    parser.add_argument("--json", type=Path, help="write every time to this file too")
    arguments = parser.parse_args(given)

    on_gpu = arguments.device == "cuda"
    device = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{device}, PyTorch {torch.__version__}; times in microseconds")
    results: dict[str, list[Row]] = {}
    for suite in arguments.suites:
        print(f"\n{suite}")
        rows = results[suite] = []
        for row in SUITES[suite](arguments):
            rows.append(row)
            print(line(row), flush=True)
        print(*summary(rows, arguments.worst), sep="\n")
        if arguments.json:
            report = {"device": device, "torch": torch.__version__, "results": results}
            arguments.json.write_text(json.dumps(report))
    if failed := [row["name"] for rows in results.values() for row in rows if "failure" in row]:
        raise SystemExit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
