"""Runs a GEMM as Transformer Engine's environment variables ask."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...torch import Explanation, bias_gradient, explain, grouped_mm, grouped_wgrad, list_mm
from .._modes import without_autocast

_WARNING_SWITCHES = "NVTE_CUTLASS_GROUPED_GEMM_WARN_FALLBACK", "NVTE_CK_GROUPED_GEMM_WARN_FALLBACK"
_reported_reasons: set[str] = set()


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
    """Whether a launch is nothing but a GEMM, which a compiler can follow."""
    return _is_grouped() and not _warns()


def _max_sms(device: torch.device) -> int | None:
    if not (margin := os.environ.get("NVTE_EXT_MARGIN_SM", "").strip()):
        return None
    if not margin.isdecimal():
        raise ValueError(f"NVTE_EXT_MARGIN_SM is {margin!r}, but must be a count")
    if int(margin) == 0 or device.type != "cuda":
        return None
    sms: int = torch.cuda.get_device_properties(device).multi_processor_count
    if int(margin) >= sms:
        raise ValueError(f"NVTE_EXT_MARGIN_SM is {margin}, but {device} has only {sms}")
    return sms - int(margin)


def _warn_of_fallback(choice: Explanation, dtype: torch.dtype) -> None:
    reason = choice.reason if choice.is_fallback else f"no tuned kernel is in use for {dtype}"
    if choice.is_tuned or choice.kernel.startswith("cpu") or reason in _reported_reasons:
        return
    _reported_reasons.add(reason)
    # Scripts and tests look for Transformer Engine's words.
    warnings.warn(
        f'groupmm runs {choice.kernel}, its "Fallback to cuBLAS grouped GEMM": {reason}',
        stacklevel=2,
    )


def _loop(function: Callable[..., Any], a: Any, b: Any, given: dict[str, Any]) -> Any:
    """The same call, as a launch for each group."""
    sizes, bias, out, dtype = (given.pop(x, None) for x in ("sizes", "bias", "out", "out_dtype"))
    counts = sizes.tolist() if isinstance(sizes, Tensor) else sizes
    # Whatever is wrong with any group must be refused before the first one is written.
    explain(a, b, None, bias, dtype, sizes=counts, out=out, function=function, **given)

    def groups(rows: Tensor) -> list[Tensor]:
        return list(rows[: sum(counts)].split_with_sizes(list(counts)))

    outputs = out
    if function is grouped_mm:
        out = a.new_zeros(len(a), b[0].shape[1], dtype=dtype) if out is None else out
        a, outputs = groups(a), groups(out)
    elif function is grouped_wgrad:
        a, b = [rows.T for rows in groups(a)], groups(b)
        if out is None:
            outputs = out = a[0].new_empty(len(a), len(a[0]), b[0].shape[1], dtype=dtype)
    for group, output in enumerate(outputs):
        added = None if bias is None else [bias[group]]
        list_mm([a[group]], [b[group]], bias=added, out=[output], **given)
    return out


def launch(function: Callable[..., Any], a: Any, b: Any, **given: Any) -> Any:
    """Calls `grouped_mm`, `grouped_wgrad` or `list_mm` on matrices of at least one group."""
    first = a[0] if isinstance(a, list) else a
    device = first.device
    given["max_sms"] = _max_sms(device)
    with without_autocast(device):
        if _warns():
            _warn_of_fallback(explain(a, b, function=function, **given), first.dtype)
        # The loop writes in place, so it cannot serve a backward pass that is differentiated.
        if _is_grouped() or torch.is_grad_enabled():
            return function(a, b, **given)
        return _loop(function, a, b, given)


def launch_bias_gradient(dy: Tensor | list[Tensor], **given: Any) -> Any:
    first = dy[0] if isinstance(dy, list) else dy
    return bias_gradient(dy, max_sms=_max_sms(first.device), **given)
