"""Runs a product as Transformer Engine's environment variables ask."""

import os
import warnings
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ...torch._call import Call, Cuts, Form, Operand, Settings, as_matrix, tensors_of
from ...torch._dispatch import multiply

_WARNING_SWITCHES = "NVTE_CUTLASS_GROUPED_GEMM_WARN_FALLBACK", "NVTE_CK_GROUPED_GEMM_WARN_FALLBACK"
_reported_reasons: set[str] = set()

DEFAULTS: Settings = 1.0, False, False, False, None, None, None


def is_on(variable: str, default: bool) -> bool:
    value = os.environ.get(variable, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"{variable} is {value!r}, but must be 0 or 1")
    return value == "1" if value else default


def _is_grouped() -> bool:
    return is_on("NVTE_USE_CUTLASS_GROUPED_GEMM", True)


def _warns() -> bool:
    return any([is_on(variable, False) for variable in _WARNING_SWITCHES])  # noqa: C419, checks both


def is_traceable() -> bool:
    """Whether a launch is nothing but a product, which a compiler can follow."""
    return _is_grouped() and not _warns()


def _max_sms(device: torch.device) -> int | None:
    margin = os.environ.get("NVTE_EXT_MARGIN_SM", "").strip() or "0"
    if not margin.isdecimal():
        raise ValueError(f"NVTE_EXT_MARGIN_SM is {margin!r}, but must be a count")
    if int(margin) == 0 or device.type != "cuda":
        return None
    sms: int = torch.cuda.get_device_properties(device).multi_processor_count
    if int(margin) >= sms:
        raise ValueError(f"NVTE_EXT_MARGIN_SM is {margin}, but {device} has only {sms}")
    return sms - int(margin)


def _warn_of_fallback(call: Call) -> None:
    kernel, reason, is_tuned, is_fallback, _, _ = _native.explain(call)
    reason = (
        reason
        if is_fallback
        else f"no tuned kernel is in use for {tensors_of(call[1][0])[0].dtype}"
    )
    if is_tuned or kernel.startswith("cpu") or reason in _reported_reasons:
        return
    _reported_reasons.add(reason)
    # Scripts and tests look for Transformer Engine's words.
    warnings.warn(
        f'groupmm runs {kernel}, its "Fallback to cuBLAS grouped GEMM": {reason}', stacklevel=2
    )


def check(call: Call) -> None:
    """Refuses a bad call, its output included, and writes nothing."""
    _native.explain(call)


def _loop(call: Call) -> Any:
    """The same call, as a launch for each group."""
    a: Any
    b: Any
    out: Any
    form, (a, b, _, sizes, bias), (out, out_dtype), settings = call
    counts = sizes.tolist() if isinstance(sizes, Tensor) else sizes
    # Whatever is wrong with any group must be refused before the first one is written.
    check((form, (a, b, None, counts, bias), (out, out_dtype), settings))

    def groups(packed: Tensor) -> list[Tensor]:
        assert counts is not None
        return list(as_matrix(packed)[: sum(counts)].split_with_sizes(list(counts)))

    outputs = out
    if form == "grouped_mm":
        out = a.new_zeros(len(a), b[0].shape[1], dtype=out_dtype) if out is None else out
        a, outputs = groups(a), groups(out)
    elif form == "grouped_wgrad":
        a, b = [rows.T for rows in groups(a)], groups(b)
        if out is None:
            outputs = out = a[0].new_empty(len(a), len(a[0]), b[0].shape[1], dtype=out_dtype)
    for group, output in enumerate(outputs):
        operands = [a[group]], [b[group]], None, None, None if bias is None else [bias[group]]
        multiply(("list_mm", operands, ([output], None), settings))
    return out


def launch(
    form: Form,
    a: Operand,
    b: Operand,
    *,
    sizes: Cuts = None,
    bias: Operand | None = None,
    out: Operand | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
) -> Any:
    """There is at least one group. The rows of a given `out` past the last one are left alone."""
    keep_tail = form == "grouped_mm" and out is not None
    max_sms = _max_sms(tensors_of(a)[0].device)
    settings: Settings = 1.0, accumulate, keep_tail, False, None, max_sms, None
    call: Call = form, (a, b, None, sizes, bias), (out, out_dtype), settings
    if form == "column_sums":
        return multiply(call)
    if _warns():
        _warn_of_fallback(call)
    # The loop writes in place, so it cannot serve a backward pass that is itself differentiated.
    return multiply(call) if _is_grouped() or torch.is_grad_enabled() else _loop(call)
