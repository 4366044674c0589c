"""Time `GroupedLinear`, forward and backward, on a GPU. docs/performance.md has the method."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
import workloads
from timing import Candidate, eager_microseconds, gpu_microseconds
from torch import Tensor

from groupmm.compat.transformer_engine import GroupedLinear

ROUNDS, STREAMS = 20, 4
Step = Callable[[], list[Tensor]]


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def linear_step(layer: GroupedLinear, x: Tensor, dy: Tensor, sizes: list[int]) -> Step:
    x, m_splits = x.detach().requires_grad_(), torch.tensor(sizes, device=x.device)
    for weight in layer.parameters():
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    main_grads = [weight.main_grad for weight in layer.parameters()]

    def step() -> list[Tensor]:
        y = layer(x, m_splits)
        return [y.detach(), *torch.autograd.grad(y, x, dy), *main_grads]

    return step


def looped_step(weights: list[Tensor], x: Tensor, dy: Tensor, sizes: list[int]) -> Step:
    """The same work as Transformer Engine does it: each pass deals its groups to four streams."""
    y, dx = torch.empty_like(dy), torch.empty_like(x)
    main_grads = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
    xs, ys, dxs, dys = (tensor.split(sizes) for tensor in (x, y, dx, dy))
    weights_t, dys_t = [weight.T for weight in weights], [rows.T for rows in dys]
    streams = [torch.cuda.Stream() for _ in range(STREAMS)]
    passes = [
        lambda g: torch.mm(xs[g], weights_t[g], out=ys[g]),
        lambda g: torch.mm(dys[g], weights[g], out=dxs[g]),
        lambda g: torch.addmm(main_grads[g], dys_t[g], xs[g], torch.float32, out=main_grads[g]),
    ]
    groups = [group for group, size in enumerate(sizes) if size]

    def step() -> list[Tensor]:
        current = torch.cuda.current_stream()
        for multiply in passes:
            for first, stream in enumerate(streams):
                stream.wait_stream(current)
                with torch.cuda.stream(stream):
                    for group in groups[first::STREAMS]:
                        multiply(group)
            for stream in streams:
                current.wait_stream(stream)
        return [y, dx, *main_grads]

    return step


def flattened(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def time_grouped_linear(workload: dict[str, Any]) -> dict[str, dict[str, float]]:
    sizes, k, n = workload["sizes"], workload["k"], workload["n"]
    options = {"bias": False, "fuse_wgrad_accumulation": True, "params_dtype": torch.bfloat16}
    layer = GroupedLinear(len(sizes), k, n, init_method=torch.nn.init.normal_, **options)
    weights = [weight.detach() for weight in layer.parameters()]
    x, dy = random(sum(sizes), k), random(sum(sizes), n)
    ours, loop = linear_step(layer, x, dy, sizes), looped_step(weights, x, dy, sizes)
    # Each side has added to its own `main_grad` equally often whenever they are compared.
    candidates = {
        "groupmm": Candidate(ours, lambda: flattened(loop())),
        "loop": Candidate(loop, None),
    }
    graph = gpu_microseconds(candidates, ROUNDS)
    return {"graph": graph, "eager": eager_microseconds({"groupmm": ours, "loop": loop}, ROUNDS)}


def grouped_linear() -> None:
    ratios: dict[str, list[float]] = {"graph": [], "eager": []}
    for workload in workloads.read(workloads.DEFAULT, "train", "bf16"):
        line = f"  {workload['name']:24}"
        for clock, us in time_grouped_linear(workload).items():
            ratios[clock].append(us["loop"] / us["groupmm"])
            line += f"  {clock}: groupmm {us['groupmm']:.0f}  loop {us['loop']:.0f}"
        print(line, flush=True)
    for clock, found in ratios.items():
        mean = statistics.geometric_mean(found)
        print(f"{clock}: {mean:.3f}x the loop (from {min(found):.3f} to {max(found):.3f})")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in microseconds")
    torch.manual_seed(0)
    grouped_linear()


if __name__ == "__main__":
    main()
