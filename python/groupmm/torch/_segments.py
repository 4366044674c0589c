"""`segment_mm` and `lora`: GEMMs whose rows choose their weights among adapters."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _native, _pytorch
from .._errors import ArgumentValueError, NotDifferentiableError
from .._pytorch import PLAIN
from . import _overrides, _segment_gradients
from ._autocast import cast_operand, may_cast
from ._call import OPTIONS_SCHEMA, SEQUENCES, Integers, Options, as_list, tensors_of
from ._op import Gradients, Op, refuse_out
from ._segment_call import (
    FROM_F32,
    INTO_16_BITS,
    LAYOUT_LEN,
    POINTERS,
    Segmented,
    Weights,
    as_table,
    packed,
    shape_of,
    unpacked,
    with_weights,
)


def _run(call: Segmented) -> Any:
    return _native.segments(call._replace(x=call.x.half()) if call.kind == FROM_F32 else call)


def _result(call: Segmented) -> Tensor:
    n = shape_of(unpacked(call)[0])[-1]
    return call.x.new_empty(*call.x.shape[:-1], n, dtype=call.out_dtype)


def _refuse_overrides(call: Segmented) -> None:
    _overrides.refuse("`lora`" if call.kind == "lora" else "`segment_mm`", call.x, call.weights)


def _autocast(call: Segmented) -> Segmented:
    """Pointers fix a call's type, and so does the `out` of `segment_mm`."""
    is_fixed = POINTERS in call.layouts[::LAYOUT_LEN] or (
        call.kind != "lora" and call.out is not None
    )
    dtypes = [getattr(y, "dtype", None) for y in tensors_of(call.out)]
    if is_fixed or not may_cast(call.x, call.out_dtype, *dtypes):
        return call
    return call._replace(x=cast_operand(call.x), weights=cast_operand(call.weights))


def _gradients(ctx: Any, wanted: list[str], dy: Tensor) -> Gradients:
    return _segment_gradients.backward(_SEGMENTS.saved_call(ctx)[0], wanted, dy, _SEGMENTS.run)


def _check_lora(call: Segmented) -> None:
    """The two GEMMs that replace it do not check all that the whole call does."""
    if torch.compiler.is_dynamo_compiling() or _pytorch.is_jit_tracing():
        return
    tensors = _SEGMENTS.tensors(call)
    if all(type(tensor) in PLAIN and not tensor.is_meta for tensor in tensors):
        _native.dry_run(lambda: _native.segments(call))
    elif all(type(tensor) in (*PLAIN, _pytorch.FakeTensor) for tensor in tensors):
        _SEGMENTS.check(call)


def _write_with_gradients(call: Segmented) -> None:
    """Only `lora` can. It rounds as without them, and adds nothing until all has been checked."""
    if call.kind != "lora":
        refuse_out(call)
    _check_lora(call)
    ys, operands, terms = tensors_of(call.out), unpacked(call), []
    if any(y.is_leaf and y.requires_grad for y in ys):
        raise NotDifferentiableError("`y` is a leaf that requires grad, but is added to")
    expand = call._replace(out=None, out_dtype=torch.float32)
    shrink = expand._replace(kind="n", scales=None, options=call.options._replace(alpha=1.0))
    for y, a, b in zip(ys, operands[::2], operands[1::2], strict=True):
        needs_range = (call.x.dtype, y.dtype) == (torch.float16, torch.float32)
        x = _SEGMENTS.run(with_weights(shrink, a, out_dtype=y.dtype if needs_range else None))
        kind = FROM_F32 if needs_range else "k" if y.dtype == torch.float32 else INTO_16_BITS
        terms.append(term := _SEGMENTS.run(with_weights(expand, b, kind=kind, x=x)))
        if y.shape != term.shape:
            raise ArgumentValueError(
                f"`y` has shape {[*y.shape]}, but the result is {[*term.shape]}"
            )
    for y, term in zip(ys, terms, strict=True):
        # An older view of a tensor that the last addition gave a gradient would pass for a leaf.
        y.view_as(y).add_(term)


_SEGMENTS: Op = Op(
    name="segments",
    call=Segmented,
    arguments=(
        "Tensor x, Tensor[] weights, Tensor? offs, Tensor? ids, Tensor? ranks, Tensor? scales, "
        f"SymInt[] layouts, str kind, ScalarType? out_dtype, {OPTIONS_SCHEMA}"
    ),
    returns="Tensor",
    native=_run,
    results=_result,
    host_tables=("offs", "ids", "ranks", "scales"),
    take_over=_refuse_overrides,
    autocast=_autocast,
    inputs=("x", "weights", "scales"),
    save=lambda ctx, call, _: _SEGMENTS.save_call(ctx, call),
    backward=_gradients,
    differentiated=_write_with_gradients,
)


def _tables(x: Any, offs: Any, ids: Any, ranks: Any, scales: Any) -> tuple[Any, Any, Any, Any]:
    return (
        as_table("offs", offs),
        as_table("ids", ids, x if offs is None else None),
        as_table("ranks", ranks),
        as_table("scales", scales),
    )


def segment_mm(
    x: Tensor,
    weights: Weights,
    offs: Integers = None,
    ids: Integers = None,
    *,
    ranks: Integers = None,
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

    `ranks` and f32 `scales` have a value for each adapter. A rank limits N if `rank_dim` is "n",
    and the other columns are zeros; or K if it is "k". What lies past it is never read. Each
    of these four may be on the host or the device.
    """
    if rank_dim not in ("n", "k"):
        raise ArgumentValueError('`rank_dim` is {}, but must be "n" or "k"', repr(rank_dim))
    options = Options(alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint)
    tables = _tables(x, offs, ids, ranks, scales)
    call = Segmented(rank_dim, x, *packed("weights", weights), *tables, out, out_dtype, options)
    result: Tensor = _SEGMENTS(call)
    return result


def lora(
    y: Tensor | Sequence[Tensor],
    x: Tensor,
    lora_a: Weights | Sequence[Weights],
    lora_b: Weights | Sequence[Weights],
    offs: Integers = None,
    ids: Integers = None,
    *,
    ranks: Integers = None,
    scales: Tensor | Sequence[float] | None = None,
    alpha: float = 1.0,
) -> Tensor | Sequence[Tensor]:
    """Add `alpha * scale * x @ a @ b` into `y`, with each row's own adapter, and return `y`.

    `lora_a` is [S, K, R] and `lora_b` [S, R, N], and `x @ a` is rounded to the type of `x`. For Q,
    K and V, those and `y` are sequences of equal length. The other arguments are those of
    `segment_mm`. Rows that have no adapter are left alone.
    """
    tables = _tables(x, offs, ids, ranks, scales)
    out: Any = y
    pairs: Any = [(lora_a, lora_b)]
    if isinstance(y, (list, tuple)):
        out = y[0] if len(y) == 1 and isinstance(y[0], Tensor) else as_list("y", y)
        for name, given in ("lora_a", lora_a), ("lora_b", lora_b):
            if not isinstance(given, SEQUENCES) or len(given) != len(y):
                raise ArgumentValueError(
                    f"`y` is a sequence of {len(y)}, so `{name}` must be one too"
                )
        pairs = zip(lora_a, lora_b, strict=True)  # type: ignore[arg-type]
    weights, layouts = [], []
    for a, b in pairs:
        for tensors, layout in packed("lora_a", a), packed("lora_b", b):
            weights += tensors
            layouts += layout
    _SEGMENTS(Segmented("lora", x, weights, layouts, *tables, out, None, Options(alpha)))
    return y
