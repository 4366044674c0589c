"""FP8 GEMMs, and the quantising of their activations. Neither has a gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .. import _native
from .._errors import NotDifferentiableError
from . import _gemm, _overrides
from ._call import Gemm, Options
from ._op import Op

_BLOCK = 128


def refuse_fp8(_: Any) -> NoReturn:
    raise NotDifferentiableError(
        "FP8 gradients are not supported, but an argument requires grad; call under "
        "`torch.no_grad()`"
    )


_MULTIPLY = Op(
    name="fp8_multiply",
    call=Gemm,
    arguments=f"Tensor scale_a, Tensor scale_b, str scaling, {_gemm.MULTIPLY.arguments}",
    returns="Tensor",
    native=lambda call: _native.multiply(call, True),
    results=lambda call: _gemm.results(call._replace(out_dtype=call.out_dtype or torch.bfloat16))[
        0
    ],
    host_tables=_gemm.MULTIPLY.host_tables,
    take_over=lambda call: _overrides.refuse("`fp8_grouped_mm`", call.a, call.b),
    differentiated=refuse_fp8,
)


class Quantize(NamedTuple):
    x: Tensor
    scaling: str
    dtype: torch.dtype
    options: Options


def _quantized(call: Quantize) -> tuple[Tensor, Tensor]:
    x, blocks = call.x, (call.x.shape[-1] + _BLOCK - 1) // _BLOCK
    shape = {"tensor": (), "row": (x.shape[0],)}.get(call.scaling, (x.shape[0], blocks))
    return x.new_empty(x.shape, dtype=call.dtype), x.new_empty(shape, dtype=torch.float32)


_QUANTIZE = Op(
    name="quantize",
    call=Quantize,
    arguments="Tensor x, str scaling, ScalarType dtype, int? max_sms",
    returns="(Tensor, Tensor)",
    native=lambda call: _native.quantize(call),
    results=_quantized,
    differentiated=refuse_fp8,
)


def fp8_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor | Sequence[Tensor],
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | Sequence[int] | None = None,
    *,
    scaling: str,
    sizes: Tensor | Sequence[int] | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    alpha: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    keep_tail: bool = False,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    rows_hint: int | None = None,
) -> Tensor:
    """Ragged rows in FP8: [T, K] x [G, K, N] gives [T, N], in bf16 unless it is f16 or f32.

    Both operands are `float8_e4m3fn`, or both `float8_e4m3fnuz`. An element stands for its value
    times its scale. Scales are f32, with any strides:

        scaling    scale_a           scale_b
        "tensor"   []                [G]
        "row"      [T]               [G, N]
        "block"    [T, ceil(K/128)]  [G, ceil(K/128), ceil(N/128)]

    Groups need no padding. FP8 units take `mat_b` stored as `nn.Linear` stores it, as `w.mT`.
    """
    options = Options(alpha, accumulate, keep_tail, batch_invariant, False, max_sms, rows_hint)
    scales = scale_a, scale_b, scaling
    call = Gemm("grouped_mm", mat_a, mat_b, offs, sizes, bias, out, out_dtype, options, *scales)
    result: Tensor = _MULTIPLY(_gemm.listed(call, "mat_a", "mat_b"))
    return result


def quantize_fp8(
    x: Tensor,
    *,
    scaling: str,
    dtype: torch.dtype = torch.float8_e4m3fn,
    max_sms: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`mat_a` and `scale_a` of `fp8_grouped_mm` for `x` of [T, K].

    A scale is the largest magnitude among its elements over the largest value of `dtype`, but at
    least f32's smallest normal one. Each element is divided by it, and rounded to nearest even.
    """
    result: tuple[Tensor, Tensor] = _QUANTIZE(Quantize(x, scaling, dtype, Options(max_sms=max_sms)))
    return result
