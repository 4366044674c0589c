"""Time whole expert layers beside the installed peers. docs/performance.md has the method."""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import moe_cases
import moe_peers
import timing
import torch
from moe_cases import Case, Experts, Forward, Shape
from timing import Candidate

from groupmm.torch import moe

DEVICE = "cuda"
OURS = "groupmm"
# A plain sum of as many bytes as the live weights have, which shows the speed of memory.
READ = "read"
# In FP8 the input of each of the two GEMMs is rounded to three bits.
FP8_TOLERANCE = 2**-4
KERNEL_NAME_WIDTH = 140
# Right after the last layer's weights are freed, a short call takes up to 10 µs longer.
SETTLING_SECONDS = 0.3

Row = dict[str, Any]


def ours(case: Case) -> Forward:
    up, down = case.up, case.down
    options = {"activation": case.shape.activation, "bias_in": up.bias, "bias_out": down.bias}
    if up.scale is not None and down.scale is not None:
        options |= {"scale_in": up.scale.mT, "scale_out": down.scale.mT}
    # A view made earlier would tie the weights' gradients to a stream that no graph captures.
    return lambda: moe(case.x, up.stack(), down.stack(), case.ids, case.weights, **options)


def checked_candidates(
    case: Case, arguments: argparse.Namespace
) -> tuple[dict[str, Candidate], dict[str, str]]:
    """Those that give the right result, and what went wrong with the others."""
    expected = case.expected()
    tolerance = FP8_TOLERANCE if case.shape.suite == "fp8" else timing.TOLERANCE
    layers = [(OURS, ours, {})]
    layers += [(" ".join(map("=".join, it.items())), ours, it) for it in arguments.under]
    layers += [(name, moe_peers.PEERS[name], {}) for name in arguments.peers]
    candidates, failures = {}, {}
    for name, layer, variables in layers:
        try:
            if (forward := layer(case)) is None:
                continue
            candidate = Candidate(functools.partial(case.step, forward), None)
            candidate = candidate.under(**variables) if variables else candidate
            for i, found in enumerate(candidate.run()):
                timing.check_close(moe_cases.RESULTS[i], found, expected[i], tolerance)
            candidates[name] = candidate
        except Exception as error:  # the other candidates are still worth their time
            failures[name] = f"{type(error).__name__}: {error}"
    return candidates, failures


def kept_mib(forward: Forward) -> float:
    """What the forward pass leaves allocated, beside its result."""
    before = torch.cuda.memory_allocated()
    y = forward()
    return float(torch.cuda.memory_allocated() - before - y.nbytes) / 2**20


def measure(case: Case, arguments: argparse.Namespace) -> Row:
    candidates, failures = checked_candidates(case, arguments)
    if case.shape.suite in moe_cases.FORMATS:
        words = torch.ones(case.live_bytes() // 4, device=case.x.device)
        candidates[READ] = Candidate(words.sum, None)
    if arguments.cpu:
        times = timing.cpu_microseconds(candidates, arguments.rounds, arguments.cpu)
    elif arguments.eager:
        steps = {name: candidate.run for name, candidate in candidates.items()}
        times = timing.eager_microseconds(steps, arguments.rounds)
    else:
        times = timing.gpu_microseconds(candidates, arguments.rounds)
    row: Row = {"suite": case.shape.suite, "name": case.shape.name, "tokens": len(case.x)}
    row |= {"backward": case.backward, "us": times, "failures": failures}
    if READ in times:
        row["live_bytes"] = case.live_bytes()
    if case.backward and not arguments.cpu:
        layers = {OURS: ours, **moe_peers.PEERS}
        row["kept_mib"] = {name: kept_mib(layers[name](case)) for name in times if name in layers}
    if arguments.kernels:
        row["kernels"] = {name: timing.kernel_microseconds(it) for name, it in candidates.items()}
    return row


def measure_all(shape: Shape, arguments: argparse.Namespace) -> Iterator[Row]:
    torch.manual_seed(0)
    torch.cuda.empty_cache()
    experts = Experts(shape, "cpu" if arguments.cpu else DEVICE)
    time.sleep(SETTLING_SECONDS)
    for tokens in arguments.tokens or shape.tokens:
        for backward in (False, True) if shape.suite == "training" else (False,):
            yield measure(Case(experts, tokens, backward), arguments)


def label(row: Row) -> str:
    return f"{row['name']} x {row['tokens']}" + (" with backward" if row["backward"] else "")


def speedup(row: Row) -> float | None:
    """Over the best peer, if one ran beside groupmm."""
    peers = [us for name, us in row["us"].items() if name in moe_peers.PEERS]
    return min(peers) / row["us"][OURS] if peers and OURS in row["us"] else None


def describe(row: Row) -> Iterator[str]:
    line = f"  {label(row):35} " + "  ".join(f"{name} {us:.1f}" for name, us in row["us"].items())
    if ratio := speedup(row):
        line += f"  {ratio:.3f}x"
    if READ in row["us"] and (us := row["us"].get(OURS)):
        line += f"  {row['live_bytes'] / us / 1e6:.3g} TB/s, {row['us'][READ] / us:.0%} of {READ}"
    if kept := row.get("kept_mib"):
        line += "  keeps " + " / ".join(f"{mib:.0f}" for mib in kept.values()) + " MiB"
    yield line
    for name, failure in row["failures"].items():
        yield f"    {name} FAILED: {failure}"
    for name, kernels in row.get("kernels", {}).items():
        yield f"    {name}: start, duration, kernel"
        for kernel, start, duration in kernels:
            yield f"    {start:9.1f}{duration:9.1f}  {kernel[:KERNEL_NAME_WIDTH]}"


def summary(rows: list[Row]) -> Iterator[str]:
    for name in dict.fromkeys(name for row in rows for name in row["us"]):
        times = [row["us"][name] for row in rows if name in row["us"]]
        yield f"{name}: geometric mean {statistics.geometric_mean(times):.1f} of {len(times)} cases"
    if ratios := {label(row): ratio for row in rows if (ratio := speedup(row))}:
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        yield (
            f"{OURS} over the best peer: {mean:.3f}x in {len(ratios)} cases, "
            f"and at worst {ratios[worst]:.3f}x ({worst})"
        )


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def variables(text: str) -> dict[str, str]:
    return dict(setting.split("=", 1) for setting in text.split())


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=moe_cases.SUITES)
    add("--layers", type=Path, default=moe_cases.DEFAULT, help="the shapes, in moe.json's format")
    add("--only", default="", help="run the layers whose name contains this")
    add("--tokens", nargs="+", type=positive, help="in place of each layer's own counts")
    add("--rounds", type=positive, default=40)
    add(
        "--peers",
        nargs="*",
        choices=moe_peers.PEERS,
        default=moe_peers.installed(),
        help="by default all that are installed; name none to time groupmm alone",
    )
    add(
        "--under",
        action="append",
        type=variables,
        default=[],
        metavar="'NAME=VALUE ...'",
        help="time groupmm with these environment variables too; may be repeated",
    )
    add("--eager", action="store_true", help="time eager calls in place of graphs")
    add(
        "--cpu",
        choices=timing.CPU_CLOCKS,
        help="compute on the CPU, and take the least time by this clock; `process` suits one "
        "thread on a busy machine",
    )
    add("--kernels", action="store_true", help="print each kernel's time within a layer's graph")
    add("--json", type=Path, help="write every time to this file too")
    arguments = parser.parse_args(argv)
    if arguments.cpu and arguments.kernels:
        parser.error("--kernels lists a GPU's kernels, so it cannot go with --cpu")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    shapes = [
        shape
        for shape in moe_cases.read(arguments.layers)
        if shape.suite in arguments.suites and arguments.only in shape.name
    ]
    if not shapes:
        raise SystemExit(f"no layer of {arguments.suites} has `{arguments.only}` in its name")
    if arguments.cpu:
        device, clock = f"{torch.get_num_threads()} CPU threads", arguments.cpu
    else:
        device, clock = torch.cuda.get_device_name(), "eager" if arguments.eager else "graph"
    print(f"{device}, PyTorch {torch.__version__}; {clock} times in microseconds")
    rows: list[Row] = []
    report = {"device": device, "torch": torch.__version__, "clock": clock, "rows": rows}
    for suite in dict.fromkeys(arguments.suites):
        print(f"\n{suite}")
        for shape in (shape for shape in shapes if shape.suite == suite):
            for row in measure_all(shape, arguments):
                rows.append(row)
                print(*describe(row), sep="\n", flush=True)
                if arguments.json:
                    arguments.json.write_text(json.dumps(report))
        print(*summary([row for row in rows if row["suite"] == suite]), sep="\n")
    if failed := sorted({name for row in rows for name in row["failures"]}):
        raise SystemExit(f"these failed, and were left out where they did: {', '.join(failed)}")


if __name__ == "__main__":
    main()
