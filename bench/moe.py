"""Time whole expert layers of transformers on a GPU. docs/performance.md has the method."""

import argparse
import copy
import functools
from typing import Any

import torch
import transformers
from timing import Candidate, check_close, eager_microseconds, gpu_microseconds
from torch import Tensor
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import groupmm

ROUNDS, EDGE_ROUNDS = 12, 40
PEER = "grouped_mm"

# The module, its configuration and how many experts a token has.
MODELS: dict[str, tuple[Any, Any, int]] = {
    "qwen3-30b": (
        Qwen3MoeExperts,
        transformers.Qwen3MoeConfig(hidden_size=2048, moe_intermediate_size=768, num_experts=128),
        8,
    ),
    "mixtral-8x7b": (MixtralExperts, transformers.MixtralConfig(), 2),
    "gpt-oss-20b": (GptOssExperts, transformers.GptOssConfig(num_local_experts=32), 4),
}


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Layer:
    """One model's experts, under a random router that prefers some of them."""

    def __init__(self, model: str, tokens: int) -> None:
        kind, self.config, top_k = MODELS[model]
        with torch.device("cuda"):
            self.experts = kind(self.config).bfloat16()
        for weight in self.experts.parameters():
            torch.nn.init.normal_(weight, std=0.02)
        width, count = self.config.hidden_size, self.experts.num_experts
        self.x, self.dy = random(tokens, width), random(tokens, width)
        self.weights, self.ids = (random(tokens, count) + random(count) / 2).softmax(1).topk(top_k)
        self.inputs = self.x, self.weights, *self.experts.parameters()
        for tensor in self.inputs:
            tensor.requires_grad_()

    def forward(self, implementation: str) -> Any:
        self.config._experts_implementation = implementation
        return self.experts(self.x, self.ids, self.weights)

    def step(self, implementation: str, trains: bool) -> list[Tensor]:
        with torch.set_grad_enabled(trains):
            y = self.forward(implementation)
        return [y.detach(), *(torch.autograd.grad(y, self.inputs, self.dy) if trains else ())]

    def expected(self, trains: bool) -> list[Tensor]:
        """From the model's own loop in f32. The peer sums a bias's gradient in bf16."""
        twin = copy.copy(self)
        twin.experts, twin.x = copy.deepcopy(self.experts).float(), self.x.float()
        twin.config, twin.weights = twin.experts.config, self.weights.float()
        twin.inputs = twin.x, twin.weights, *twin.experts.parameters()
        return twin.step("eager", trains)

    def kept_mib(self, implementation: str) -> float:
        """What the forward pass leaves allocated, beside its result."""
        before = torch.cuda.memory_allocated()
        y = self.forward(implementation)
        return float(torch.cuda.memory_allocated() - before - y.nbytes) / 2**20


def compare(model: str, tokens: int, trains: bool) -> None:
    layer = Layer(model, tokens)
    steps = {name: functools.partial(layer.step, name, trains) for name in ("groupmm", PEER)}
    for found, expected in zip(steps["groupmm"](), layer.expected(trains), strict=True):
        check_close("groupmm", found, expected)
    graphs: dict[str, Candidate] = {name: Candidate(step, None) for name, step in steps.items()}
    line = f"  {model:14}{tokens:5} tokens, {'training' if trains else 'forward':8}"
    eager = eager_microseconds(dict(steps), ROUNDS)
    for clock, us in ("eager", eager), ("graph", gpu_microseconds(graphs, ROUNDS)):
        line += f"  {clock} {us['groupmm']:.0f} / {us[PEER]:.0f} = {us[PEER] / us['groupmm']:.2f}x"
    if trains:
        line += f"  keeps {layer.kept_mib('groupmm'):.0f} / {layer.kept_mib(PEER):.0f} MiB"
    print(line, flush=True)


def compare_edges(model: str, tokens: int) -> None:
    layer = Layer(model, tokens)
    plain = Candidate(functools.partial(layer.step, "groupmm", False), None)
    edged = plain.under(GROUPMM_PROGRAMMATIC_EDGES="1")
    for candidate in plain, edged:
        check_close("groupmm", candidate.run()[0], layer.expected(False)[0])
    without, with_edges = gpu_microseconds({"plain": plain, "edged": edged}, EDGE_ROUNDS).values()
    times = f"{without:.1f} / {with_edges:.1f} = {without / with_edges:.3f}x"
    print(f"  {model:14}{tokens:5} tokens, forward   graph {times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", action="store_true", help="time graphs with programmatic edges")
    times_edges = parser.parse_args().edges
    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    sides = "without edges / with them" if times_edges else f"groupmm / {PEER}"
    print(f"{torch.cuda.get_device_name()}, {versions}; microseconds, {sides}")
    groupmm.transformers.register()
    torch.manual_seed(0)
    for model in MODELS:
        if times_edges:
            for tokens in 1, 4, 16, 64:
                compare_edges(model, tokens)
            continue
        for tokens, trains in (8192, False), (8192, True), (64, False):
            compare(model, tokens, trains)


if __name__ == "__main__":
    main()
