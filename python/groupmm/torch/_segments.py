"""`segment_mm` and `lora`: products whose rows choose their weights among adapters."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from ._autocast import compute_dtype
from ._call import SEQUENCES, Settings, as_list, mapped, tensors_of
from ._segment_call import SegmentCall, Tables, WeightPointers, as_table, as_weights
from ._segment_dispatch import multiply, refuse_overrides

_Integers: TypeAlias = Tensor | Sequence[int] | None
_Weights: TypeAlias = Tensor | Sequence[Tensor] | WeightPointers


def _tables(x: Any, offs: Any, ids: Any, ranks: Any, scales: Any) -> Tables:
    return (
        as_table("offs", offs),
        as_table("ids", ids, x if offs is None else None),
        as_table("ranks", ranks),
        as_table("scales", scales),
    )


def _run(call: SegmentCall) -> Any:
    """Autocast leaves a call alone if pointers or an output fix its type."""
    kind, x, operands, tables, (out, out_dtype), settings = call
    if not torch._C._is_any_autocast_enabled() or not isinstance(x, Tensor):
        return multiply(call)
    refuse_overrides(call)  # before a cast can unwrap a subclass
    outputs = {out_dtype, *[getattr(y, "dtype", None) for y in tensors_of(out)]}
    is_free = outputs <= {None, torch.float32, compute_dtype(x)} and (kind == "lora" or out is None)
    if is_free and not any(isinstance(weights, tuple) for weights in operands):
        x, *operands = (mapped(lambda t: t.to(compute_dtype(t)), f) for f in (x, *operands))
    return multiply((kind, x, operands, tables, (out, out_dtype), settings), asks=False)


def segment_mm(
    x: Tensor,
    weights: _Weights,
    offs: _Integers = None,
    ids: _Integers = None,
    *,
    ranks: _Integers = None,
    rank_dim: Literal["n", "k"] = "n",
    scales: Tensor | Sequence[float] | None = None,
    alpha: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    keep_tail: bool = False,
    batch_invariant: bool = False,
    allow_tf32: bool | None = None,
    max_sms: int | None = None,
    rows_hint: int | None = None,
) -> Tensor:
    """Multiply each row of `x` [..., K] by its own adapter of `weights` [S, K, N].

    `offs` holds where each segment of rows ends, and segment i uses adapter `ids[i]`, or i without
    `ids`. Without `offs`, `ids` has one for each row, in any order. Rows with a negative id, or
    past the last segment, are zeros.

    `ranks` and f32 `scales` have a value for each adapter. A rank limits the columns if `rank_dim`
    is "n", and the rest are zeros; or the depth if it is "k". What lies past it is never read. Each
    of these four may be on the host or the device.
    """
    if rank_dim not in ("n", "k"):
        raise ValueError(f'`rank_dim` is {rank_dim!r}, but must be "n" or "k"')
    settings = alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint
    tables = _tables(x, offs, ids, ranks, scales)
    result: Tensor = _run(
        (rank_dim, x, [as_weights("weights", weights)], tables, (out, out_dtype), settings)
    )
    return result


def lora_call(
    y: Any, x: Tensor, lora_a: Any, lora_b: Any, tables: Tables, alpha: float
) -> SegmentCall:
    if not isinstance(y, (list, tuple)):
        y, lora_a, lora_b = [y], [lora_a], [lora_b]
    y = as_list("y", y)
    for name, slices in ("lora_a", lora_a), ("lora_b", lora_b):
        if not isinstance(slices, SEQUENCES) or len(slices) != len(y):
            raise ValueError(f"`y` is a sequence of {len(y)}, so `{name}` must be one too")
    operands = []
    for a, b in zip(lora_a, lora_b, strict=True):
        operands += [as_weights("lora_a", a), as_weights("lora_b", b)]
    settings: Settings = alpha, False, False, False, None, None, None
    return "lora", x, operands, tables, (y, None), settings


def lora(
    y: Tensor | Sequence[Tensor],
    x: Tensor,
    lora_a: _Weights | Sequence[_Weights],
    lora_b: _Weights | Sequence[_Weights],
    offs: _Integers = None,
    ids: _Integers = None,
    *,
    ranks: _Integers = None,
    scales: Tensor | Sequence[float] | None = None,
) -> Tensor | Sequence[Tensor]:
    """Add `scale * x @ a @ b` into `y`, with each row's own adapter, and return `y`.

    `lora_a` is [S, K, R] and `lora_b` [S, R, N], and `x @ a` is rounded to the type of `x`. For Q,
    K and V, those and `y` are sequences of equal length. The other arguments are those of
    `segment_mm`. Rows that have no adapter are left alone.
    """
    _run(lora_call(y, x, lora_a, lora_b, _tables(x, offs, ids, ranks, scales), 1.0))
    return y
