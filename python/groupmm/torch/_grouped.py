"""The public functions that make a `Gemm`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._errors import ArgumentTypeError, ArgumentValueError
from ._call import Gemm, Options
from ._gemm import autocast, listed, run
from ._quantized import QuantizedWeights

_DEFAULTS = Options()


def _with_equal_k(a: Any, b: Any) -> tuple[Any, Any]:
    """As in PyTorch, one operand of a ragged K may have more of it past the last offset."""
    are_matrices = isinstance(b, Tensor) and b.ndim == 2 and isinstance(a, Tensor) and a.ndim == 2
    if are_matrices and a.shape[1] != b.shape[0]:
        return a[:, : b.shape[0]], b[: a.shape[1]]
    return a, b


def _either(name: str, given: Any, other_name: str, other: Any) -> Any:
    if given is not None and other is not None:
        raise ArgumentTypeError(f"pass `{name}` or `{other_name}`, not both")
    return other if given is None else given


def grouped_mm(
    mat_a: Tensor | Sequence[Tensor] | QuantizedWeights | None = None,
    mat_b: Tensor | Sequence[Tensor] | QuantizedWeights | None = None,
    offs: Tensor | Sequence[int] | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    sizes: Tensor | Sequence[int] | None = None,
    alpha: float = 1.0,
    out: Tensor | Sequence[Tensor] | None = None,
    accumulate: bool = False,
    keep_tail: bool = False,
    batch_invariant: bool = False,
    allow_tf32: bool | None = None,
    max_sms: int | None = None,
    rows_hint: int | None = None,
    input: Tensor | None = None,
    mat2: Tensor | None = None,
) -> Tensor:
    """Multiply each group of `mat_a` by its own part of `mat_b`, as `torch._grouped_mm` does.

    `offs` holds where each group ends, and the ranks then select the form:

        [T, K]    x [G, K, N] -> [T, N]      ragged rows
        [M, T]    x [T, N]    -> [G, M, N]   ragged K
        [G, M, K] x [K, T]    -> [M, T]      ragged columns

    `sizes` holds each group's length instead, and always means ragged rows, of `mat_a` [..., K].
    Either may be 32- or 64-bit, on the host or the device. With neither, both operands are 3-D and
    the GEMM is batched.

    `bias` is [G, N], or [G, M] for ragged columns. Any stack of G may be a list instead. Pass
    `w.mT` for weights stored as `nn.Linear` stores them. Rows past the last group are zeros.

    The stack of ragged rows or columns, and the `mat_b` of a batch, may be `QuantizedWeights`.

    `input` and `mat2` are the names that `torch._grouped_mm` has for `mat_a` and `mat_b`.
    """
    if input is not None or mat2 is not None:
        mat_a, mat_b = (
            _either("mat_a", mat_a, "input", input),
            _either("mat_b", mat_b, "mat2", mat2),
        )
    options = _DEFAULTS  # making them would be a twentieth of the usual call
    has_flags = accumulate or keep_tail or batch_invariant or type(alpha) is not float
    if (
        has_flags
        or alpha != 1
        or not (allow_tf32 is None and max_sms is None and rows_hint is None)
    ):
        options = Options(
            alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint
        )
    if offs is not None and getattr(mat_b, "ndim", None) == 2:
        mat_a, mat_b = _with_equal_k(mat_a, mat_b)
    call = Gemm("grouped_mm", mat_a, mat_b, offs, sizes, bias, out, out_dtype, options)
    result: Tensor = run(call, ("mat_a", "mat_b"))
    return result


def grouped_wgrad(
    x: Tensor,
    dy: Tensor,
    offs: Tensor | Sequence[int] | None = None,
    *,
    sizes: Tensor | Sequence[int] | None = None,
    alpha: float = 1.0,
    out: Tensor | Sequence[Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    keep_tail: bool = False,
    batch_invariant: bool = False,
    allow_tf32: bool | None = None,
    max_sms: int | None = None,
    rows_hint: int | None = None,
) -> Any:
    """Each group's `x.T @ dy`: [..., K] and [..., N] give [G, K, N].

    An empty group gets zeros. `out` may be a list of G tensors, such as separate f32 gradients to
    accumulate into; the result is then that list.
    """
    options = Options(alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint)
    return run(
        Gemm("grouped_wgrad", x, dy, offs, sizes, None, out, out_dtype, options), ("x", "dy")
    )


def bias_gradient(
    dy: Tensor | Sequence[Tensor],
    offs: Tensor | Sequence[int] | None = None,
    *,
    sizes: Tensor | Sequence[int] | None = None,
    out_dtype: torch.dtype | None = None,
    max_sms: int | None = None,
) -> Any:
    """The sum of each group's rows, in f32 and in a fixed order: [..., N] gives [G, N].

    With neither `offs` nor `sizes`, `dy` is [G, M, N], or a list of [..., N] that gives a list of
    [N]. Autocast leaves it alone.
    """
    call = Gemm("column_sums", dy, [], offs, sizes, None, None, out_dtype, Options(max_sms=max_sms))
    return run(call, ("dy", "b"))


def list_mm(
    mats_a: Sequence[Tensor],
    mats_b: Sequence[Tensor],
    *,
    bias: Tensor | Sequence[Tensor] | None = None,
    alpha: float = 1.0,
    out: Sequence[Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    keep_tail: bool = False,
    batch_invariant: bool = False,
    allow_tf32: bool | None = None,
    max_sms: int | None = None,
    rows_hint: int | None = None,
) -> list[Tensor]:
    """Each `mats_a[g] @ mats_b[g]`, with a shape of its own: [..., K] x [K, N] gives [..., N].

    `bias` is a list of [N], or [G, N] if all widths are equal.
    """
    options = Options(alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint)
    call = Gemm("list_mm", mats_a, mats_b, None, None, bias, out, out_dtype, options)
    result: list[Tensor] = run(call, ("mats_a", "mats_b"))
    return result


@dataclass(frozen=True)
class Explanation:
    """Which kernel a call gets, and why. As a string it is `report`, which names the others too."""

    kernel: str
    reason: str
    is_tuned: bool
    is_fallback: bool
    workspace_bytes: int
    report: str

    def __str__(self) -> str:
        return self.report


def explain(
    mat_a: Tensor | Sequence[Tensor] | QuantizedWeights,
    mat_b: Tensor | Sequence[Tensor] | QuantizedWeights,
    offs: Tensor | Sequence[int] | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    sizes: Tensor | Sequence[int] | None = None,
    alpha: float = 1.0,
    out: Tensor | Sequence[Tensor] | None = None,
    accumulate: bool = False,
    keep_tail: bool = False,
    batch_invariant: bool = False,
    allow_tf32: bool | None = None,
    max_sms: int | None = None,
    rows_hint: int | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scaling: str | None = None,
    function: Callable[..., Any] = grouped_mm,
) -> Explanation:
    """Which kernel `grouped_mm` would run for these arguments, or with scales `fp8_grouped_mm`.

    `function` may be `grouped_wgrad` or `list_mm` instead, whose operands are then `mat_a` and
    `mat_b`. It refuses what the call would refuse, and writes nothing.
    """
    options = Options(alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint)
    has_scales = scale_a is not None or scale_b is not None or scaling is not None
    if function not in (grouped_mm, grouped_wgrad, list_mm):
        rule = "`function` is {}, but must be grouped_mm, grouped_wgrad or list_mm"
        raise ArgumentValueError(rule, repr(function))
    for name, is_refused in (
        ("`scaling` or scales", has_scales and function is not grouped_mm),
        ("`offs` or `sizes`", function is list_mm and (offs is not None or sizes is not None)),
        ("`bias`", function is grouped_wgrad and bias is not None),
    ):
        if is_refused:
            raise ArgumentValueError(f"`function` is {function.__name__}, which takes no {name}")
    if function is grouped_mm and offs is not None:
        mat_a, mat_b = _with_equal_k(mat_a, mat_b)
    form: Any = function.__name__
    call = Gemm(form, mat_a, mat_b, offs, sizes, bias, out, out_dtype, options)
    call = listed(
        call._replace(scale_a=scale_a, scale_b=scale_b, scaling=scaling), "mat_a", "mat_b"
    )
    return Explanation(*_native.explain(call if has_scales else autocast(call), has_scales))
