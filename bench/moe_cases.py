"""The operands of the layers that moe.py times, and the results that they should give."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from torch import Tensor

from groupmm.torch import QuantizedWeights, fp8_to_fnuz

DEFAULT = Path(__file__).with_name("moe.json")
# The suites with quantised weights beside bf16 tokens, and their formats.
FORMATS = {"mxfp4": "mxfp4", "nvfp4": "nvfp4", "int4": "int4", "fp8-weights": "fp8"}
SUITES = "bf16", "fp8", "training", *FORMATS
BLOCK = 128
RESULTS = "y", "dx", "d_expert_weights", "dw_in", "dw_out"

Forward = Callable[[], Tensor]


@dataclass
class Shape:
    """An entry of moe.json. `skew` is how strongly the router prefers some experts."""

    suite: str
    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    activation: str
    skew: float
    tokens: list[int]

    def __post_init__(self) -> None:
        for key, known in ("suite", SUITES), ("activation", ("swiglu", "gpt_oss")):
            if getattr(self, key) not in known:
                raise ValueError(f"`{key}` is {getattr(self, key)}, but must be one of {known}")


def read(path: Path) -> list[Shape]:
    try:
        return [Shape(**entry) for entry in json.loads(path.read_bytes())]
    except (TypeError, ValueError) as error:
        raise SystemExit(f"{path}: {error}") from None


class Projection:
    """The experts' weights for one GEMM, [E, N, K] as checkpoints store them."""

    def __init__(self, shape: Shape, n: int, k: int, device: str) -> None:
        weight = torch.empty(shape.experts, n, k, dtype=torch.bfloat16, device=device)
        self.scale: Tensor | None = None
        self.bias: Tensor | None = None
        self.quantized: QuantizedWeights | None = None
        if shape.suite == "fp8":
            self.weight = weight.normal_().to(torch.float8_e4m3fn)
            blocks = shape.experts, -(-n // BLOCK), -(-k // BLOCK)
            self.scale = (torch.rand(blocks, device=device) + 0.5) * k**-0.5
            if torch.version.hip and "gfx942" in torch.cuda.get_device_properties().gcnArchName:
                self.weight, self.scale = fp8_to_fnuz(self.weight, self.scale)
        elif shape.suite in FORMATS:
            stack = weight.normal_(std=k**-0.5).mT
            self.quantized = QuantizedWeights.quantize(stack, FORMATS[shape.suite])
            self.weight = self.quantized.dequantize().mT
        else:
            self.weight = weight.normal_(std=k**-0.5).requires_grad_()
        if shape.activation == "gpt_oss":
            self.bias = weight.new_empty(shape.experts, n).normal_(std=0.25)

    def stack(self) -> Tensor | QuantizedWeights:
        """As `moe` takes it."""
        return self.weight.mT if self.quantized is None else self.quantized

    def widened(self, expert: int) -> Tensor:
        weight = self.weight.detach()[expert].float()
        if self.scale is None:
            return weight
        scale = self.scale[expert].repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        return weight * scale[: weight.shape[0], : weight.shape[1]]

    def biased(self, rows: Tensor, expert: int | Tensor) -> Tensor:
        return rows if self.bias is None else rows + self.bias[expert]


class Experts:
    """A model's weights, which all of its cases share."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        self.up = Projection(shape, 2 * shape.intermediate, shape.hidden, device)
        self.down = Projection(shape, shape.hidden, shape.intermediate, device)

    def activate(self, h: Tensor) -> Tensor:
        if self.shape.activation == "gpt_oss":
            gate, up = h[:, ::2].clamp(max=7), h[:, 1::2].clamp(-7, 7)
            return gate * torch.sigmoid(1.702 * gate) * (up + 1)
        gate, up = h.chunk(2, 1)
        return torch.nn.functional.silu(gate) * up


def route(shape: Shape, tokens: int, device: str) -> tuple[Tensor, Tensor]:
    """Ids and routing weights. They are drawn on the host, so every GPU gets the same groups."""
    draw = numpy.random.default_rng(0).standard_normal
    logits = draw(shape.experts) * shape.skew + draw((tokens, shape.experts))
    best, ids = torch.from_numpy(logits).to(device).topk(shape.top_k)
    return ids.int(), best.softmax(1).float()


class Case:
    """A batch of tokens through a layer: forward, or forward and backward."""

    def __init__(self, experts: Experts, tokens: int, backward: bool) -> None:
        self.experts, self.shape, self.backward = experts, experts.shape, backward
        self.up, self.down = experts.up, experts.down
        self.ids, self.weights = route(self.shape, tokens, experts.device)
        self.x = torch.randn(tokens, self.shape.hidden, dtype=torch.bfloat16, device=experts.device)
        self.dy = torch.randn_like(self.x)
        self.x.requires_grad_(backward)
        self.weights.requires_grad_(backward)
        self.inputs = self.x, self.weights, self.up.weight, self.down.weight

    def live_bytes(self) -> int:
        """Of the weights of the experts that have rows."""
        nbytes = self.up.stack().nbytes + self.down.stack().nbytes
        return int(nbytes * self.ids.unique().numel() // self.shape.experts)

    def step(self, forward: Forward) -> list[Tensor]:
        """The first of `RESULTS`, or with a backward pass all of them."""
        with torch.set_grad_enabled(self.backward):
            y = forward()
        return [
            y.detach(),
            *(torch.autograd.grad(y, self.inputs, self.dy) if self.backward else ()),
        ]

    def expected(self) -> list[Tensor]:
        """What `step` should give, from a loop over the experts in f32."""
        like = (self.x, *self.inputs) if self.backward else (self.x,)
        results = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in like]
        ids, slots = self.ids.flatten().sort()
        live, counts = ids.unique_consecutive(return_counts=True)
        for expert, own in zip(live.tolist(), slots.split(counts.tolist()), strict=True):
            tokens = own // self.shape.top_k
            x, weights = self.x.detach()[tokens].float(), self.weights.detach().view(-1, 1)[own]
            w_in, w_out = self.up.widened(expert), self.down.widened(expert)
            leaves = [t.requires_grad_(self.backward) for t in (x, weights, w_in, w_out)]
            h = self.experts.activate(self.up.biased(x @ w_in.T, expert))
            y = self.down.biased(h @ w_out.T, expert) * weights
            results[0].index_add_(0, tokens, y.detach())
            if self.backward:
                dx, dweights, dw_in, dw_out = torch.autograd.grad(
                    y, leaves, self.dy[tokens].float()
                )
                results[1].index_add_(0, tokens, dx)
                results[2].view(-1, 1)[own] = dweights
                results[3][expert], results[4][expert] = dw_in, dw_out
        return results
