"""Grouped products of PyTorch tensors, on the CPU or a GPU, with gradients.

Each group gets `alpha * a @ b + bias`, summed in f32 and rounded once. Work goes on PyTorch's
current stream without waiting for it, so a CUDA graph can capture any call, and `torch.compile`
traces it. Under autocast the factors are cast as those of `torch.mm` are.

Each function takes those of these keyword options that apply to it:

- `alpha`: scales the product, but not the bias.
- `out`: receives the result and is returned. It is not differentiable.
- `out_dtype`: the inputs' type, which is the default, or `torch.float32`.
- `accumulate`: adds to `out` instead of overwriting it.
- `keep_tail`: leaves the rows of `out` past the last offset alone instead of zeroing them.
- `batch_invariant`: makes each ragged row's bits independent of all other rows.
- `allow_tf32`: lets a GPU round f32 inputs to TF32. None follows PyTorch's own setting.
- `max_sms`: occupies at most this many of a GPU's multiprocessors.
- `rows_hint`: how many rows a non-empty group usually has. It only guides the choice of kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._autocast import cast as _cast
from ._block_layout import BlockLayout
from ._call import listed as _listed
from ._dispatch import run as _run
from ._fp8 import fp8_grouped_mm, quantize_fp8
from ._moe import moe
from ._segment_call import WeightPointers
from ._segments import lora, segment_mm
from ._sparse import dds, dsd, sdd

__all__ = [
    "BlockLayout",
    "Explanation",
    "WeightPointers",
    "dds",
    "dsd",
    "explain",
    "fp8_grouped_mm",
    "grouped_mm",
    "grouped_wgrad",
    "list_mm",
    "lora",
    "moe",
    "quantize_fp8",
    "sdd",
    "segment_mm",
]


def _operands(a: Any, b: Any, offs: Any, sizes: Any, bias: Any) -> tuple[Any, ...]:
    """As in PyTorch, one factor of a ragged depth may have more of it past the last offset."""
    are_matrices = isinstance(b, Tensor) and b.ndim == 2 and isinstance(a, Tensor) and a.ndim == 2
    if are_matrices and offs is not None and a.shape[1] != b.shape[0]:
        a, b = a[:, : b.shape[0]], b[: a.shape[1]]
    return a, b, offs, sizes, bias


def _either(name: str, given: Any, other_name: str, other: Any) -> Any:
    if given is not None and other is not None:
        raise TypeError(f"pass `{name}` or `{other_name}`, not both")
    return other if given is None else given


def grouped_mm(
    mat_a: Tensor | Sequence[Tensor] | None = None,
    mat_b: Tensor | Sequence[Tensor] | None = None,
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
        [M, T]    x [T, N]    -> [G, M, N]   ragged depth
        [G, M, K] x [K, T]    -> [M, T]      ragged columns

    `sizes` holds each group's length instead, and always means ragged rows, of `mat_a` [..., K].
    Either may be 32- or 64-bit, on the host or the device. With neither, both operands are 3-D and
    the product is batched.

    `bias` is [G, N], or [G, M] for ragged columns. Any stack of G may be a list instead. Pass
    `w.mT` for weights stored as `nn.Linear` stores them. Rows past the last group are zeros.

    `input` and `mat2` are the names that `torch._grouped_mm` has for `mat_a` and `mat_b`.
    """
    if input is not None or mat2 is not None:
        mat_a, mat_b = (
            _either("mat_a", mat_a, "input", input),
            _either("mat_b", mat_b, "mat2", mat2),
        )
    settings = alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint
    operands = _operands(mat_a, mat_b, offs, sizes, bias)
    result: Tensor = _run("grouped_mm", operands, (out, out_dtype), settings)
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
    settings = alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint
    return _run("grouped_wgrad", (x, dy, offs, sizes, None), (out, out_dtype), settings)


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
    settings = alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint
    operands = mats_a, mats_b, None, None, bias
    result: list[Tensor] = _run("list_mm", operands, (out, out_dtype), settings)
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
    mat_a: Tensor | Sequence[Tensor],
    mat_b: Tensor | Sequence[Tensor],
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
) -> Explanation:
    """Which kernel `grouped_mm` would run for these arguments, or with scales `fp8_grouped_mm`.

    Nothing is written.
    """
    settings = alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint
    operands = _operands(mat_a, mat_b, offs, sizes, bias)
    call = _listed("grouped_mm", operands, (out, out_dtype), settings)
    if scale_a is None and scale_b is None and scaling is None:
        return Explanation(*_native.explain(_cast(call)))
    return Explanation(*_native.explain(call, (scale_a, scale_b, scaling)))
