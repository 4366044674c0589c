"""Train a small mixture-of-experts layer with groupmm, and check it against a plain PyTorch loop.

The routing is uneven, changes at every step and leaves some experts empty. On a GPU the whole
step is also captured once in a CUDA graph, and replayed with each new routing.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from groupmm.torch import grouped_mm

EXPERTS, TOP_K, TOKENS, HIDDEN, INNER, STEPS = 8, 2, 512, 128, 256, 20

Linear = Callable[[Tensor, Tensor, Tensor], Tensor]
Batch = tuple[Tensor, Tensor, Tensor]


def grouped_linear(rows: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    return grouped_mm(rows, weights.mT, offs)


def looped_linear(rows: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    groups = rows.tensor_split(offs[:-1].tolist())
    return torch.cat([group @ weight.T for group, weight in zip(groups, weights, strict=True)])


class Experts(nn.Module):
    """SwiGLU experts with f32 weights, whose GEMMs run in `dtype`."""

    def __init__(self, linear: Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.linear, self.dtype = linear, dtype
        generator = torch.Generator().manual_seed(0)
        self.w_in = nn.Parameter(
            torch.randn(EXPERTS, 2 * INNER, HIDDEN, generator=generator) / HIDDEN**0.5
        )
        self.w_out = nn.Parameter(
            torch.randn(EXPERTS, HIDDEN, INNER, generator=generator) / INNER**0.5
        )

    def forward(self, x: Tensor, expert_ids: Tensor) -> Tensor:
        # Sorting and counting stay on the device, so nothing waits for it.
        sorted_ids, order = expert_ids.flatten().sort(stable=True)
        offs = torch.searchsorted(sorted_ids, torch.arange(EXPERTS, device=x.device), right=True)
        rows = x.to(self.dtype)[order // TOP_K]
        gate, up = self.linear(rows, self.w_in.to(self.dtype), offs).chunk(2, dim=1)
        results = self.linear(functional.silu(gate) * up, self.w_out.to(self.dtype), offs)
        return results.float().index_select(0, order.argsort()).view(-1, TOP_K, HIDDEN).mean(1)


def make_batches(device: str) -> list[Batch]:
    generator, batches = torch.Generator().manual_seed(1), []
    teacher = torch.randn(HIDDEN, HIDDEN, generator=generator) / HIDDEN**0.5
    for _ in range(STEPS):
        x = torch.randn(TOKENS, HIDDEN, generator=generator)
        popularity = torch.rand(EXPERTS, generator=generator) ** 2 + 0.01
        popularity[torch.randperm(EXPERTS, generator=generator)[:2]] = 0
        expert_ids = torch.multinomial(popularity.expand(TOKENS, -1), TOP_K, generator=generator)
        batches.append((x.to(device), expert_ids.to(device), (x @ teacher).to(device)))
    return batches


def step(model: Experts, batch: Batch, learning_rate: float) -> Tensor:
    x, expert_ids, target = batch
    loss = functional.mse_loss(model(x, expert_ids), target)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    with torch.no_grad():
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.sub_(gradient, alpha=learning_rate)
    return loss.detach()


def train(model: Experts, batches: list[Batch], learning_rate: float) -> Tensor:
    return torch.stack([step(model, batch, learning_rate) for batch in batches])


def train_from_graph(model: Experts, batches: list[Batch], learning_rate: float) -> Tensor:
    x, expert_ids, target = batches[0]
    inputs = x.clone(), expert_ids.clone(), target.clone()
    graph, losses = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        loss = step(model, inputs, learning_rate)
    for batch in batches:
        for captured, new in zip(inputs, batch, strict=True):
            captured.copy_(new)
        graph.replay()
        losses.append(loss.clone())
    return torch.stack(losses)


def main() -> None:
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    batches, learning_rate = make_batches(device), 20.0
    losses = {
        "loop": train(Experts(looped_linear, dtype).to(device), batches, learning_rate),
        "groupmm": train(Experts(grouped_linear, dtype).to(device), batches, learning_rate),
    }
    if device == "cuda":
        losses["graph"] = train_from_graph(
            Experts(grouped_linear, dtype).to(device), batches, learning_rate
        )

    print(f"step{''.join(f'{name:>10}' for name in losses)}")
    for index in [*range(0, STEPS, 4), STEPS - 1]:
        print(f"{index:4}{''.join(f'{each[index]:10.5f}' for each in losses.values())}")
    for each in losses.values():
        torch.testing.assert_close(each, losses["loop"], rtol=1e-3, atol=0)
    print(f"The losses match, on {device} in {dtype}.")


if __name__ == "__main__":
    main()
