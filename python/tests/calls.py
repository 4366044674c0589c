"""A small valid call of every public GEMM, for the tests that must hold for all of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from reference import integers

from groupmm.compat import grouped_gemm, punica
from groupmm.torch import (
    BlockLayout,
    QuantizedWeights,
    dds,
    dsd,
    fp8_grouped_mm,
    grouped_mm,
    grouped_wgrad,
    list_mm,
    lora,
    moe,
    quantize_fp8,
    sdd,
    segment_mm,
)

X, W, SQUARE, BLOCKS = (32, 16), (3, 16, 16), (32, 32), (3, 16, 16)
ADAPTERS = {"ranks": [[8, 3, 16], [16, 0, 5]], "scales": [[0.5, 2.0, -1.0], [1.0, 4.0, 0.25]]}
# Two settings of each table.
TABLES = ADAPTERS | {
    "offs": [[8, 8, 30], [1, 20, 32]],
    "sizes": [[8, 0, 22], [1, 19, 12]],
    "ids": [[2, -1, 0], [1, 1, 2]],
    "row_ids": [[0, 2, -1, 1] * 8, [2, 2, 0, 1] * 8],
}


class Case(NamedTuple):
    shapes: list[tuple[int, ...]]
    tables: list[str]
    function: Callable  # of the floating-point inputs, and then the tables
    is_differentiable: bool = True

    def leaves(self, device, grad=False, dtype=torch.bfloat16):
        return [integers(*shape, device=device, dtype=dtype, grad=grad) for shape in self.shapes]

    def values(self, device, setting=0):
        return [torch.tensor(TABLES[name][setting % 2], device=device) for name in self.tables]


def layout_beside(x):
    """Both blocks of the first row, and the first of the second."""
    places = torch.arange(3, device=x.device)
    return BlockLayout((2 * places).clamp(max=3), places % 2, (2, 2), 16)


def layer(x, w_in, w_out, weights, **options):
    ids = torch.arange(64, device=x.device).view(32, 2) % 4
    return moe(x, w_in, w_out, ids, weights, activation="relu", **options)


def layer_in_f32(x, w_in, w_out, *rest):
    weights, bias_in, bias_out = (tensor.float() for tensor in rest)
    return layer(
        x, w_in, w_out, weights, bias_in=bias_in, bias_out=bias_out, out_dtype=torch.float32
    )


def in_fp8(x, w, offs, **options):
    small, ones = w.to(torch.float8_e4m3fn), w.new_ones(3, dtype=torch.float32)
    return fp8_grouped_mm(
        x.to(small.dtype), small, ones[0], ones, offs, scaling="tensor", **options
    )


def fp8_layer(x, w_in, w_out, weights):
    small, ones = (
        (w.detach().to(torch.float8_e4m3fn) for w in (w_in, w_out)),
        w_in[:, :1, :1].float(),
    )
    return layer(x.detach(), *small, weights.detach(), scale_in=ones, scale_out=ones)


def in_nvfp4(beside):
    """Three matrices of 16 x 16."""
    packed = (torch.arange(384, device=beside.device) * 37 % 251).to(torch.uint8).view(3, 16, 8)
    # These bytes are 1 in E4M3. Triton cannot compile a constant of that type.
    ones = beside.new_full((3, 16, 1), 0x38, dtype=torch.uint8)
    return QuantizedWeights.nvfp4(packed, ones, beside.new_full((3,), 1 / 8, dtype=torch.float32))


def adding(function):
    def call(y, *rest):
        function(y := y.clone(), *rest)
        return y

    return call


SEGMENTS, ROWS = ["offs", "ids", *ADAPTERS], ["row_ids", *ADAPTERS]
CALLS = {
    "offs": Case([X, W, (3, 16)], ["offs"], lambda x, w, b, offs: grouped_mm(x, w, offs, b)),
    "sizes": Case([X, W], ["sizes"], lambda x, w, sizes: grouped_mm(x, list(w), sizes=sizes)),
    "wgrad": Case([X, X], ["offs"], grouped_wgrad),
    "list": Case([X, (16, 8)], [], lambda a, b: list_mm([a], [b])[0]),
    "gmm": Case([X, W], ["sizes"], grouped_gemm.ops.gmm),
    "segments": Case(
        [X, W], SEGMENTS, lambda x, w, o, i, r, s: segment_mm(x, w, o, i, ranks=r, scales=s)
    ),
    "rows": Case([X, W], ROWS, lambda x, w, i, r, s: segment_mm(x, w, ids=i, ranks=r, scales=s)),
    "lora": Case(
        [X, X, W, W],
        SEGMENTS,
        adding(lambda y, x, a, b, o, i, r, s: lora(y, x, a, b, o, i, ranks=r, scales=s)),
    ),
    "moe": Case([X, W, W, (32, 2)], [], layer),
    "moe in f32": Case([X, W, W, (32, 2), (3, 16), (3, 16)], [], layer_in_f32),
    "quantised": Case([X, (3, 16)], ["offs"], lambda x, b, o: grouped_mm(x, in_nvfp4(x), o, b)),
    "quantised moe": Case([X, W, (32, 2)], [], lambda x, w, p: layer(x, in_nvfp4(x), w, p)),
    "sdd": Case([SQUARE, SQUARE], [], lambda a, b: sdd(a, b, layout_beside(a))),
    "dsd": Case([BLOCKS, SQUARE], [], lambda a, b: dsd(a, b, layout_beside(a))),
    "dds": Case([SQUARE, BLOCKS], [], lambda a, b: dds(a, b, layout_beside(a))),
    "out": Case([X, X, W], ["offs"], adding(lambda y, x, w, o: grouped_mm(x, w, o, out=y)), False),
    "segments out": Case(
        [X, X, W], ["row_ids"], adding(lambda y, x, w, i: segment_mm(x, w, ids=i, out=y)), False
    ),
    "sparse out": Case(
        [SQUARE, BLOCKS, SQUARE],
        [],
        adding(lambda y, a, b: dsd(a, b, layout_beside(a), out=y)),
        False,
    ),
    "fp8": Case([X, W], ["offs"], in_fp8, False),
    "fp8 out": Case([X, X, W], ["offs"], adding(lambda y, *rest: in_fp8(*rest, out=y)), False),
    "fp8 moe": Case([X, W, W, (32, 2)], [], fp8_layer, False),
    "quantize": Case([X], [], lambda x: quantize_fp8(x, scaling="row")[1], False),
}
# These record no gradient, whatever their arguments need.
WITHOUT_GRADIENTS = {
    "backend.gmm": Case([X, W], ["sizes"], grouped_gemm.backend.gmm, False),
    "add_lora_bgmv": Case(
        [X, X, (3, 1, 16, 16)],
        ["row_ids"],
        adding(lambda y, x, w, ids: punica.add_lora_bgmv(y, x, w, w, ids, 0, 2.0)),
        False,
    ),
}
DIFFERENTIABLE = [name for name, case in CALLS.items() if case.is_differentiable]


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def result_and_gradients(function, leaves, tables):
    y = function(*leaves, *tables)
    if not y.requires_grad:
        return [y.clone()]
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).remainder(3).to(y.dtype)
    return [x.clone() for x in (y, *torch.autograd.grad(y, leaves, dy))]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
