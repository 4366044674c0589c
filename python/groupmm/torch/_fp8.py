"""FP8 products, and the quantising of their activations. Neither has a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from . import _dispatch, _operators, _overrides
from ._call import listed, tensors_of
from ._refusals import needs_gradient, refuse_fp8
from ._shapes import dry_run, empty_results

_BLOCK = 128


def _needs_operator(tensors: list[Any]) -> bool:
    """Leaves what is no tensor for the native module to name."""
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return False
    if needs_gradient(tensors):
        refuse_fp8()
    return _dispatch.needs_operator(tensors)


def _multiply(out: list[Tensor], *arguments: Any) -> Any:
    return _native.multiply(_operators.to_call(arguments[3:], out), arguments[:3])


def _multiply_into(out: list[Tensor], *arguments: Any) -> None:
    _multiply(out, *arguments)


def _fake_multiply(*arguments: Any) -> Tensor:
    return empty_results(_operators.to_call(arguments[3:], []), arguments[:3])[0]


def _fake_into(out: list[Tensor], *arguments: Any) -> None:
    empty_results(_operators.to_call(arguments[3:], out), arguments[:3])


def _fake_quantize(
    x: Tensor, scaling: str, dtype: torch.dtype, max_sms: int | None
) -> tuple[Tensor, ...]:
    dry_run(_native.quantize, x, scaling, dtype, max_sms)
    blocks = (x.shape[-1] + _BLOCK - 1) // _BLOCK
    shape = {"tensor": (), "row": (x.shape[0],)}.get(scaling, (x.shape[0], blocks))
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(shape, dtype=torch.float32)


_NO_GRADIENTS = _operators.when_differentiated(refuse_fp8)
_ARGUMENTS = f"Tensor scale_a, Tensor scale_b, str scaling, {_operators.ARGUMENTS}"
_operators.define(
    "fp8_multiply",
    f"({_ARGUMENTS}) -> Tensor",
    lambda *given: _multiply([], *given),
    _fake_multiply,
    _NO_GRADIENTS,
    has_tables=True,
)
_write = _operators.define_writing(
    "fp8_multiply_into", _ARGUMENTS, _multiply_into, _fake_into, refuse_fp8, has_tables=True
)
_operators.define(
    "quantize",
    "(Tensor x, str scaling, ScalarType dtype, int? max_sms) -> (Tensor, Tensor)",
    lambda *given: _native.quantize(*given),
    _fake_quantize,
    _NO_GRADIENTS,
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

    Both factors are `float8_e4m3fn`, or both `float8_e4m3fnuz`. An element stands for its value
    times its scale. Scales are f32, with any strides:

        scaling    scale_a           scale_b
        "tensor"   []                [G]
        "row"      [T]               [G, N]
        "block"    [T, ceil(K/128)]  [G, ceil(K/128), ceil(N/128)]

    Groups need no padding. FP8 units take `mat_b` stored as `nn.Linear` stores it, as `w.mT`.
    """
    settings = alpha, accumulate, keep_tail, batch_invariant, False, max_sms, rows_hint
    call = listed("grouped_mm", (mat_a, mat_b, offs, sizes, bias), (out, out_dtype), settings)
    _, (_, weights, _, _, biases), _, _ = call
    outputs, scales = tensors_of(out), (scale_a, scale_b, scaling)
    tensors = [mat_a, scale_a, scale_b, *tensors_of(weights), *tensors_of(biases), *outputs]
    tensors += [cuts for cuts in (offs, sizes) if isinstance(cuts, Tensor)]
    result: Tensor
    if not _needs_operator(tensors):
        result = _native.multiply(call, scales)
        torch.autograd.graph.increment_version(outputs)
    else:
        _overrides.refuse("`fp8_grouped_mm`", [mat_a], tensors_of(weights))
        if out is None:
            result = torch.ops.groupmm.fp8_multiply.default(*scales, *_operators.to_arguments(call))
        else:
            _write(outputs, *scales, *_operators.to_arguments(call))
            result = out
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
    quantize = torch.ops.groupmm.quantize.default if _needs_operator([x]) else _native.quantize
    result: tuple[Tensor, Tensor] = quantize(x, scaling, dtype, max_sms)
    return result
