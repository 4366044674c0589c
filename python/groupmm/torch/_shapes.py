"""The results of a call whose tensors have no data, and perhaps symbolic shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .. import _native
from ._call import Call, Operand, kind_of, matrix_shape, tensors_of


def _stack_shape(operand: Operand) -> Sequence[int]:
    if isinstance(operand, Tensor):
        return operand.shape
    return (len(operand), *(matrix_shape(operand[0].shape) if operand else (0, 0)))


def _result_shapes(call: Call) -> list[Sequence[int]]:
    a: Any
    b: Any
    kind, (a, b, offs, sizes, _) = kind_of(call), call[1]
    cuts: Any = sizes if offs is None else offs
    groups = None if cuts is None else cuts.shape[0] if isinstance(cuts, Tensor) else len(cuts)
    if kind == "list":
        return [(*left.shape[:-1], right.shape[-1]) for left, right in zip(a, b, strict=True)]
    if kind == "column_sums" and isinstance(a, list):
        return [entry.shape[-1:] for entry in a]
    if kind == "column_sums":
        return [(a.shape[0] if groups is None else groups, a.shape[-1])]
    left, width = _stack_shape(a), _stack_shape(b)[-1]
    if kind == "rows" or groups is None:
        return [(*left[:-1], width)]
    if kind == "columns":
        return [(left[-2], width)]
    return [(groups, left[-1 if kind == "wgrad" else 0], width)]


def check_devices(tensors: list[Tensor], tables: Sequence[Any] = ()) -> None:
    """Tables may be on the host too."""
    first, *others = tensors
    for other in others + [x for x in tables if isinstance(x, Tensor) and x.device.type != "cpu"]:
        if other.device != first.device:
            raise ValueError(f"one operand is on {first.device}, but another is on {other.device}")


def _is_symbolic(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        numbers = *leaf.shape, *leaf.stride(), leaf.storage_offset()
        return any(map(_is_symbolic, (*numbers, leaf.untyped_storage().nbytes())))
    return isinstance(leaf, torch.SymInt | torch.SymFloat)


def dry_run(real: Callable[..., Any], *arguments: Any) -> None:
    """Has the core refuse what it would on a device. Symbolic lengths wait for the real call."""
    if any(map(_is_symbolic, tree_leaves(arguments))):
        return
    try:
        _native.dry_run(lambda: real(*arguments))
    except ValueError as error:
        # That comes after every check, and the kernel may be one of the real call's device.
        if not str(error).startswith("GROUPMM_KERNEL"):
            raise


def empty_results(call: Call, scales: tuple[Any, ...] | None = None) -> list[Tensor]:
    """`scales` are those of an FP8 product, and then its scaling."""
    _, (a, b, offs, sizes, bias), (out, out_dtype), _ = call
    operands = a, b, bias, out, *(scales or ())[:2]
    tensors = [tensor for operand in operands for tensor in tensors_of(operand)]
    check_devices(tensors, (offs, sizes))
    dry_run(_native.multiply, call, scales)
    dtype = torch.bfloat16 if scales and out_dtype is None else out_dtype
    return [tensors[0].new_empty(shape, dtype=dtype) for shape in _result_shapes(call)]
