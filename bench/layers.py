"""Time whole layers, forward and backward, on a GPU. docs/performance.md has the method."""

import argparse
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timing import Candidate, check_close, eager_microseconds, gpu_microseconds
from torch import Tensor

import groupmm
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
    workloads = json.loads(Path(__file__).with_name("workloads.json").read_bytes())
    ratios: dict[str, list[float]] = {"graph": [], "eager": []}
    for workload in (w for w in workloads if w["suite"] == "train"):
        line = f"  {workload['name']:24}"
        for clock, us in time_grouped_linear(workload).items():
            ratios[clock].append(us["loop"] / us["groupmm"])
            line += f"  {clock}: groupmm {us['groupmm']:.0f}  loop {us['loop']:.0f}"
        print(line, flush=True)
    for clock, found in ratios.items():
        mean = statistics.geometric_mean(found)
        print(f"{clock}: {mean:.3f}x the loop (from {min(found):.3f} to {max(found):.3f})")


def experts_steps(tokens: int) -> dict[str, Step]:
    """One experts layer of Qwen3-30B-A3B, under a random router that prefers some experts."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    groupmm.transformers.register()
    config = Qwen3MoeConfig(hidden_size=2048, moe_intermediate_size=768, num_experts=128)
    with torch.device("cuda"):
        experts = Qwen3MoeExperts(config).bfloat16()
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    x, dy = random(tokens, config.hidden_size).requires_grad_(), random(tokens, config.hidden_size)
    weights, ids = (random(tokens, 128) + random(128) / 2).softmax(1).topk(8)
    inputs = x, weights.requires_grad_(), *experts.parameters()

    def step(implementation: str, trains: bool) -> list[Tensor]:
        config._experts_implementation = implementation
        with torch.set_grad_enabled(trains):
            y = experts(x, ids, weights)
        return [y.detach(), *(torch.autograd.grad(y, inputs, dy) if trains else ())]

    return {
        f"{name}, {'training' if trains else 'forward'}": lambda n=name, t=trains: step(n, t)
        for trains, name in itertools.product((False, True), ("grouped_mm", "groupmm"))
    }


def peak_mib(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def transformers_experts() -> None:
    steps = experts_steps(8192)
    results = steps["groupmm, training"](), steps["grouped_mm, training"]()
    for found, expected in zip(*results, strict=True):
        check_close("groupmm", found, expected)
    for name, us in eager_microseconds(steps, ROUNDS).items():
        print(f"  {name:24}{us:8.0f}, with a peak of {peak_mib(steps[name]):.0f} MiB more")


def main() -> None:
    layers = {"grouped-linear": grouped_linear, "transformers": transformers_experts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="+", choices=layers)
    names = parser.parse_args().layers
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in microseconds")
    torch.manual_seed(0)
    for name in names:
        print(f"\n{name}")
        layers[name]()


if __name__ == "__main__":
    main()
