"""Serve a batch whose rows have different LoRA adapters, and one row none, through a linear layer.

On a GPU the step is captured in a CUDA graph once, and replayed as the requests change.
"""

import torch
from torch import Tensor

from groupmm.torch import lora

HIDDEN, WIDTH, RANKS = 256, 512, [8, 64, 12]


class MultiLoraLinear(torch.nn.Linear):
    """Each adapter has room for the largest rank, of which only its own part is read."""

    def __init__(self, device: str) -> None:
        super().__init__(HIDDEN, WIDTH, bias=False, device=device, dtype=torch.bfloat16)
        self.lora_a = self.weight.new_empty(len(RANKS), max(RANKS), HIDDEN).normal_(std=0.1)
        self.lora_b = self.weight.new_empty(len(RANKS), max(RANKS), WIDTH).normal_(std=0.1)
        self.ranks = torch.tensor(RANKS, device=device)
        self.scales = 16 / self.ranks

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        y = super().forward(x)
        lora(y, x, self.lora_a.mT, self.lora_b, ids=ids, ranks=self.ranks, scales=self.scales)
        return y

    def merged_weight(self, adapter: int) -> Tensor:
        if adapter < 0:
            return self.weight.float()
        a, b = (stack[adapter, : RANKS[adapter]].float() for stack in (self.lora_a, self.lora_b))
        return self.weight + self.scales[adapter] * b.T @ a


@torch.inference_mode()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = MultiLoraLinear(device)
    x, ids = layer.weight.new_zeros(4, HIDDEN), torch.zeros(4, dtype=torch.int64, device=device)
    y, graph = layer(x, ids), None
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = layer(x, ids)

    for requests in [2, 0, -1, 1], [-1, 1, 1, 0]:
        x.normal_()
        ids.copy_(torch.tensor(requests))
        if graph:
            graph.replay()
        else:
            y = layer(x, ids)
        for row, adapter in enumerate(requests):
            expected = layer.merged_weight(adapter) @ x[row].float()
            # Three roundings to bf16.
            assert (y[row] - expected).norm() <= 1.5 * torch.finfo(y.dtype).eps * expected.norm()
        print(f"adapters {requests} match their merged weights, {'replayed' if graph else 'eager'}")


if __name__ == "__main__":
    main()
